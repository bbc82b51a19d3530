//! A torch tensor or a numpy array, as an address with a shape and strides.
//!
//! Each library is asked directly. DLPack would cost microseconds an array, and cannot carry
//! numpy's bf16 and fp8, or strides that are no multiple of an element.

use std::cmp::Reverse;
use std::fmt::Display;
use std::ops::Range;

use longshore::{Buffer, Device};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::torch::{Torch, imported};

pub struct Array<'py> {
    /// Of the first element.
    pub address: u64,
    pub shape: Vec<usize>,
    /// In bytes.
    pub strides: Vec<isize>,
    pub item_bytes: usize,
    pub dtype: Bound<'py, PyAny>,
    /// Whether the elements are int32 or int64, in this machine's byte order.
    pub is_index: bool,
    pub is_writable: bool,
    pub gpu: Option<Device>,
    /// What keeps the memory alive. For torch it is the storage, which `tensor.set_` cannot take away.
    owner: Bound<'py, PyAny>,
}

impl<'py> Array<'py> {
    /// `name` is the argument's, for errors.
    pub fn new(name: &dyn Display, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        if let Some(torch) = Torch::get(py)?
            && object.is_instance(torch.tensor.bind(py))?
        {
            return Self::from_torch(name, torch, object);
        }
        if let Some(numpy) = imported(py, "numpy")?
            && object.is_instance(&numpy.getattr(intern!(py, "ndarray"))?)?
        {
            return Self::from_numpy(name, object);
        }
        Err(PyTypeError::new_err(format!(
            "{name}: expected a torch tensor or a numpy array, found {}",
            object.get_type()
        )))
    }

    fn from_torch(name: &dyn Display, torch: &Torch, tensor: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let refuse = |cause: &dyn Display| PyTypeError::new_err(format!("{name}: {cause}"));
        let gpu = if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            Some(torch.gpu(tensor.call_method0(intern!(py, "get_device"))?.extract()?)?)
        } else if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            None
        } else {
            return Err(refuse(&format_args!("tensors on {} are not supported", tensor.getattr("device")?)));
        };
        if tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?
            || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
        {
            return Err(refuse(&"its memory does not hold its values; call resolve_conj() or resolve_neg()"));
        }
        if tensor.getattr(intern!(py, "is_quantized"))?.is_truthy()? {
            return Err(refuse(&"it is quantized, so its memory alone does not hold its values; call int_repr()"));
        }
        let plain = |method| {
            tensor
                .call_method0(method)
                .map_err(|cause| refuse(&format_args!("it is not a plain strided tensor: {cause}")))
        };
        let (dtype, item_bytes) =
            (tensor.getattr(intern!(py, "dtype"))?, tensor.getattr(intern!(py, "itemsize"))?.extract()?);
        let strides: Vec<isize> = plain(intern!(py, "stride"))?.extract()?;
        let array = Self {
            address: plain(intern!(py, "data_ptr"))?.extract()?,
            shape: tensor.getattr(intern!(py, "shape"))?.extract()?,
            strides: strides.into_iter().map(|stride| stride.wrapping_mul(item_bytes as isize)).collect(),
            item_bytes,
            is_index: dtype.is(&torch.int64) || dtype.is(&torch.int32),
            dtype,
            is_writable: true,
            gpu,
            owner: plain(intern!(py, "untyped_storage"))?,
        };
        // A storage can be shrunk under its tensors, as offloading does.
        let ask = |method| array.owner.call_method0(method)?.extract::<u64>();
        let (start, (_, len)) = (ask(intern!(py, "data_ptr"))?, array.extent());
        if len > 0 && (start == 0 || i128::from(array.address) + len > (start + ask(intern!(py, "nbytes"))?).into()) {
            return Err(PyValueError::new_err(format!("{name}: its storage is too small for its shape")));
        }
        Ok(array)
    }

    fn from_numpy(name: &dyn Display, array: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = array.py();
        let dtype = array.getattr(intern!(py, "dtype"))?;
        if dtype.getattr(intern!(py, "hasobject"))?.is_truthy()? {
            return Err(PyTypeError::new_err(format!(
                "{name}: its elements ({dtype}) are references, not plain bytes"
            )));
        }
        let (address, is_read_only): (u64, bool) =
            array.getattr(intern!(py, "__array_interface__"))?.get_item(intern!(py, "data"))?.extract()?;
        let item_bytes = dtype.getattr(intern!(py, "itemsize"))?.extract()?;
        let is_integer =
            dtype.getattr(intern!(py, "kind"))?.eq("i")? && dtype.getattr(intern!(py, "isnative"))?.is_truthy()?;
        Ok(Self {
            address,
            shape: array.getattr(intern!(py, "shape"))?.extract()?,
            strides: array.getattr(intern!(py, "strides"))?.extract()?,
            item_bytes,
            is_index: is_integer && matches!(item_bytes, 4 | 8),
            dtype,
            is_writable: !is_read_only,
            gpu: None,
            owner: array.clone(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0) || self.item_bytes == 0
    }

    /// The element type as both libraries spell it: `bfloat16`.
    pub fn dtype_name(&self) -> String {
        self.dtype.to_string().trim_start_matches("torch.").into()
    }

    /// The bytes before the first element, and from the lowest element to the end of the highest.
    fn extent(&self) -> (i128, i128) {
        if self.is_empty() {
            return (0, 0);
        }
        let reaches =
            self.shape.iter().zip(&self.strides).map(|(&count, &stride)| (count as i128 - 1) * stride as i128);
        let before = reaches.clone().map(|reach| -reach.min(0)).fold(0, i128::saturating_add);
        (before, reaches.map(i128::abs).fold(self.item_bytes as i128, i128::saturating_add).min(u64::MAX.into()))
    }

    /// The addresses from the lowest element to the end of the highest.
    fn span(&self, name: &dyn Display) -> PyResult<Range<u64>> {
        let (before, len) = self.extent();
        if before > self.address.into() || len > isize::MAX as i128 {
            return Err(PyValueError::new_err(format!("{name}: its strides lead outside any memory")));
        }
        let start = self.address - before as u64;
        Ok(start..start.saturating_add(len as u64))
    }

    /// The bytes of its span, and where the first element lies in them. `device` is the GPU that host memory
    /// may be pinned for.
    pub fn buffer(&self, name: &dyn Display, device: Device) -> PyResult<(Buffer, usize)> {
        let span = self.span(name)?;
        let offset = (self.address - span.start) as usize;
        Ok((wrap(self.gpu.unwrap_or(device), span, vec![self.owner.clone().unbind()])?, offset))
    }
}

/// As [`Array::buffer`] for each of these, but arrays whose spans overlap get one buffer over them all.
pub fn joint_buffers<'a, 'py: 'a>(
    arrays: impl Iterator<Item = (&'a str, &'a Array<'py>)>,
    device: Device,
) -> PyResult<Vec<(Buffer, usize)>> {
    let spanned = arrays.enumerate().map(|(n, (name, array))| Ok((n, array, array.span(&name)?)));
    let mut rest: Vec<_> = spanned.collect::<PyResult<_>>()?;
    rest.sort_by_key(|(.., span)| Reverse(span.start));
    let mut buffers = Vec::new();
    while let Some((n, first, mut span)) = rest.pop() {
        let mut members = vec![(n, first)];
        while let Some((n, array, own)) = rest.pop_if(|(.., next)| next.start < span.end) {
            span.end = span.end.max(own.end);
            members.push((n, array));
        }
        let owners = members.iter().map(|(_, array)| array.owner.clone().unbind()).collect();
        let buffer = wrap(first.gpu.unwrap_or(device), span.clone(), owners)?;
        buffers
            .extend(members.into_iter().map(|(n, array)| (n, (buffer.clone(), (array.address - span.start) as usize))));
    }
    buffers.sort_by_key(|&(n, _)| n);
    Ok(buffers.into_iter().map(|(_, buffer)| buffer).collect())
}

/// `span` is that of an array of each owner, or of several that overlap.
fn wrap(device: Device, span: Range<u64>, owners: Vec<Py<PyAny>>) -> PyResult<Buffer> {
    // SAFETY: an array's elements lie in one allocation, which its owner keeps unless the program resizes it
    // under running work, as the manual forbids. Rust makes no references to them, and callers check
    // `is_writable` before they write.
    unsafe { Buffer::from_raw(device, span.start, (span.end - span.start) as usize, owners) }.or_raise()
}
