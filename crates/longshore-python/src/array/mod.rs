//! A torch tensor or a numpy array, as an address with a shape and strides.
//!
//! Each library is asked directly. A DLPack capsule would cost microseconds an array, and cannot carry
//! numpy's bf16 and fp8, or strides that are no multiple of an element.

mod glance;
mod numpy;
mod tensor;
mod watch;

use std::cmp::Reverse;
use std::fmt::Display;
use std::ops::Range;

use longshore::{Buffer, Device};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

pub use self::glance::{Dlpack, Glance};
pub use self::numpy::{has_gaps, hides_fields};
pub use self::watch::Watch;
use crate::detach::Owners;
use crate::error::{OrRaise, wrong_type};
use crate::number::text;
use crate::torch::Torch;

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
    pub is_tensor: bool,
    pub object: Bound<'py, PyAny>,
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
            return tensor::read(name, torch, object);
        }
        if numpy::is_array(object)? {
            return numpy::read(name, object);
        }
        wrong_type(name, "a torch tensor or a numpy array", object)
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0) || self.item_bytes == 0
    }

    /// The element type as both libraries spell it: `bfloat16`.
    pub fn dtype_name(&self) -> PyResult<String> {
        Ok(text(&self.dtype)?.trim_start_matches("torch.").into())
    }

    pub fn is_contiguous(&self) -> bool {
        is_contiguous(self.axes(), self.item_bytes)
    }

    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + Clone {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    fn extent(&self) -> (i128, i128) {
        extent(self.axes(), self.item_bytes)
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

/// Whether the elements follow each other, `step` apart. An axis is its length and its stride.
pub fn is_contiguous(axes: impl DoubleEndedIterator<Item = (usize, isize)>, step: usize) -> bool {
    let next =
        |step: usize, (length, stride)| (length < 2 || stride == step as isize).then(|| step.saturating_mul(length));
    axes.rev().try_fold(step, next).is_some()
}

/// The bytes before the first element, and from the lowest element to the end of the highest. An axis is its
/// length and its stride.
fn extent(axes: impl Iterator<Item = (usize, isize)> + Clone, item_bytes: usize) -> (i128, i128) {
    if item_bytes == 0 || axes.clone().any(|(count, _)| count == 0) {
        return (0, 0);
    }
    let reaches = axes.map(|(count, stride)| (count as i128 - 1) * stride as i128);
    let before = reaches.clone().map(|reach| -reach.min(0)).fold(0, i128::saturating_add);
    (before, reaches.map(i128::abs).fold(item_bytes as i128, i128::saturating_add).min(u64::MAX.into()))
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
    unsafe { Buffer::from_raw(device, span.start, (span.end - span.start) as usize, Owners(owners)) }.or_raise()
}
