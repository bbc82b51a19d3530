//! The arrays that go into an operator.

use longshore::jagged::Element;
use longshore::jagged::internal::{Argument, Rows, View};
use longshore::{Device, Stream};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::Object;
use crate::array::Array;
use crate::error::OrRaise;
use crate::number::text;
use crate::torch;

/// An argument, or a contiguous copy of it.
pub struct Input<'py> {
    pub name: &'static str,
    /// All of its entries, as if it had one dimension.
    pub view: View,
    device: Device,
    pub array: Array<'py>,
}

impl<'py> Input<'py> {
    pub fn new(argument: Argument, object: &Object<'py>) -> PyResult<Self> {
        Self::with_dimensions(argument, object, 1)
    }

    /// An argument of two dimensions.
    pub fn rows(argument: Argument, object: &Object<'py>) -> PyResult<(Self, Rows)> {
        let input = Self::with_dimensions(argument, object, 2)?;
        let (View { address, element, .. }, shape) = (input.view, &input.array.shape);
        let rows = Rows { address, count: shape[0], width: shape[1], element };
        Ok((input, rows))
    }

    fn with_dimensions(argument: Argument, object: &Object<'py>, dimensions: usize) -> PyResult<Self> {
        let name = argument.name;
        let mut array = Array::new(&name, object)?;
        let element = match (array.is_index, array.item_bytes) {
            (true, 4) => Element::I32,
            (true, _) => Element::I64,
            _ => match &*array.dtype_name()? {
                "float16" => Element::F16,
                "bfloat16" => Element::Bf16,
                "float32" => Element::F32,
                "float64" => Element::F64,
                other => return Err(PyTypeError::new_err(format!("{name}: its type, {other}, is not supported"))),
            },
        };
        if array.shape.len() != dimensions {
            let expected = if dimensions == 1 { "one dimension" } else { "two dimensions" };
            return Err(PyValueError::new_err(format!("{name}: expected {expected}, found shape {:?}", array.shape)));
        }
        array.shape.iter().try_for_each(|&len| argument.check_len(len)).or_raise()?;
        let len = array.shape.iter().product();
        if !is_packed(&array) {
            // A clone of a transposed tensor is transposed too.
            let for_tensors = if dimensions == 1 { "clone" } else { "contiguous" };
            let copy = object.call_method0(if array.is_tensor { for_tensors } else { "copy" })?;
            array = check_made(name, &copy, &array.shape, &array.dtype, array.gpu)?;
        }
        let (view, device) = (View { address: array.address, len, element }, array.gpu.unwrap_or_else(Device::cpu));
        Ok(Self { name, view, device, array })
    }

    /// The current stream of the device that this and all `others` are on.
    pub fn stream_with(&self, others: &[&Self]) -> PyResult<Stream> {
        if let Some(other) = others.iter().find(|other| other.device != self.device) {
            let message = format!("{}: it is on {}, but {} is on {}", other.name, other.device, self.name, self.device);
            return Err(PyValueError::new_err(message));
        }
        torch::stream(self.array.object.py(), self.device, None)
    }
}

/// Whether its entries are aligned, and follow each other.
fn is_packed(array: &Array<'_>) -> bool {
    array.is_empty() || array.is_contiguous() && array.address.is_multiple_of(array.item_bytes as u64)
}

/// An array that argument `name` was asked to make. Its class, or a mode of torch's, may have answered with anything.
pub fn check_made<'py>(
    name: &str,
    made: &Object<'py>,
    shape: &[usize],
    dtype: &Object<'py>,
    gpu: Option<Device>,
) -> PyResult<Array<'py>> {
    const UNUSABLE: &str = "its class or a torch mode made an array that cannot be used";
    let array = Array::new(&format_args!("{name}: {UNUSABLE}"), made)?;
    if array.shape == shape && array.dtype.eq(dtype)? && array.gpu == gpu && array.is_writable && is_packed(&array) {
        return Ok(array);
    }
    let (dtype, device) = (text(dtype)?, gpu.unwrap_or_else(Device::cpu));
    let wanted = format!("writable, contiguous {dtype} of shape {shape:?} on {device}");
    Err(PyValueError::new_err(format!("{name}: {UNUSABLE}: expected {wanted}")))
}
