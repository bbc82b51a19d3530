//! Lists of slots, as callers give them.

use longshore::Device;
use longshore::kv::Indices;
use longshore_runtime::internal::vectors;
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyRange;

use super::Object;
use super::rows::is_listed;
use crate::array::Array;
use crate::error::{OrRaise, wrong_type};
use crate::number::{is_bool, text};

pub enum Slots<'py> {
    Array(&'static str, Array<'py>),
    Numbers(Vec<i64>),
}

impl<'py> Slots<'py> {
    /// An array; or a list, tuple or range of ints.
    pub fn new(name: &'static str, object: &Object<'py>) -> PyResult<Self> {
        if !is_listed(object) && !object.is_instance_of::<PyRange>() {
            return Ok(Self::Array(name, Array::new(&name, object)?));
        }
        Indices::check_len(name, object.len()?).or_raise()?;
        let mut numbers = vectors::with_capacity(object.len()?).map_err(Into::into).or_raise()?;
        for (position, item) in object.try_iter()?.enumerate() {
            let (py, item) = (object.py(), item?);
            numbers.push(match item.extract::<i64>() {
                Ok(number) if !is_bool(&item)? => number,
                Err(cause) if cause.is_instance_of::<PyOverflowError>(py) => {
                    return Err(PyIndexError::new_err(format!(
                        "{name}[{position}] is {}, which is no slot",
                        text(&item)?
                    )));
                }
                Err(cause) if !cause.is_instance_of::<PyTypeError>(py) => return Err(cause),
                _ => return wrong_type(&format_args!("{name}[{position}]"), "an int", &item),
            });
        }
        Ok(Self::Numbers(numbers))
    }

    pub fn array(&self) -> Option<&Array<'py>> {
        if let Self::Array(_, array) = self { Some(array) } else { None }
    }

    pub fn indices(&self, device: Device) -> PyResult<Indices<'_>> {
        let (name, array) = match self {
            Self::Array(name, array) => (name, array),
            Self::Numbers(numbers) => return Ok(numbers.into()),
        };
        if !array.is_index {
            return Err(PyTypeError::new_err(format!(
                "{name}: expected int32 or int64, found {}",
                array.dtype_name()?
            )));
        }
        let (&[len], &[stride]) = (&array.shape[..], &array.strides[..]) else {
            return Err(PyValueError::new_err(format!("{name}: expected one axis, found shape {:?}", array.shape)));
        };
        let (buffer, offset) = array.buffer(name, device)?;
        let strided = if array.item_bytes == 8 { Indices::strided::<i64> } else { Indices::strided::<i32> };
        strided(buffer, offset, if len > 1 { stride } else { 0 }, len).or_raise()
    }
}
