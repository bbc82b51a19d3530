//! Arrays as rows.

use std::fmt::Display;
use std::ops::Range;

use longshore::kv::{RowLayout, Rows};
use longshore::{Buffer, Device};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::Object;
use crate::array::{self, Array};

/// An array with the name that errors call it.
pub struct Named<'py> {
    pub name: String,
    pub array: Array<'py>,
}

pub fn is_listed(object: &Object<'_>) -> bool {
    object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()
}

/// One array, or each of a list or tuple of them.
fn arrays<'py>(name: &str, object: &Object<'py>) -> PyResult<Vec<Named<'py>>> {
    let named = |name: String, object: &Object<'py>| Ok(Named { array: Array::new(&name, object)?, name });
    if !is_listed(object) {
        return Ok(vec![named(name.into(), object)?]);
    }
    object.try_iter()?.enumerate().map(|(n, item)| named(format!("{name}[{n}]"), &item?)).collect()
}

/// The arrays of each layer.
pub fn nested_arrays<'py>(name: &str, layers: &[Object<'py>]) -> PyResult<Vec<Vec<Named<'py>>>> {
    layers.iter().enumerate().map(|(n, layer)| arrays(&format!("{name}[{n}]"), layer)).collect()
}

/// As [`nested_arrays`], or one array by itself.
pub fn entries<'py>(name: &str, object: &Object<'py>) -> PyResult<Vec<Vec<Named<'py>>>> {
    if is_listed(object) { nested_arrays(name, &object.extract::<Vec<_>>()?) } else { Ok(vec![arrays(name, object)?]) }
}

/// Those that are torch's.
pub fn tensors<'a, 'py: 'a>(
    py: Python<'py>,
    arrays: impl IntoIterator<Item = &'a Named<'py>>,
) -> PyResult<Bound<'py, PyTuple>> {
    let tensors = arrays.into_iter().filter(|named| named.array.is_tensor).map(|named| &named.array.object);
    PyTuple::new(py, Vec::from_iter(tensors))
}

impl Named<'_> {
    /// The array, or its fields if there are gaps between them, which may hold other data.
    pub fn without_gaps(self) -> PyResult<Vec<Self>> {
        if !array::has_gaps(&self.array)? {
            return Ok(vec![self]);
        }
        let mut fields = Vec::new();
        for field in self.array.dtype.getattr("names")?.try_iter()? {
            let array = Array::new(&self.name, &self.array.object.get_item(field?)?)?;
            fields.extend(Self { name: self.name.clone(), array }.without_gaps()?);
        }
        Ok(fields)
    }

    fn invalid(&self, cause: impl Display) -> PyErr {
        PyValueError::new_err(format!("{}: {cause}", self.name))
    }

    /// The first axis is the slot, and the others are the row.
    pub fn rows(&self, device: Device) -> PyResult<Rows> {
        self.rows_in(self.array.buffer(&self.name, device)?, 1)
    }

    /// The array starts at `offset` in `buffer`. With two `slot_axes`, the first is the page.
    fn rows_in(&self, (buffer, offset): (Buffer, usize), slot_axes: usize) -> PyResult<Rows> {
        let Array { shape, strides, item_bytes, .. } = &self.array;
        let (slots, row) =
            shape.split_at_checked(slot_axes).ok_or_else(|| self.invalid("it has no axis for the slots"))?;
        let product =
            |counts: &[usize], first: usize| counts.iter().fold(first, |product, &count| product.saturating_mul(count));
        // The stride of an axis of one element means nothing, and may be anything.
        let axes = |axes: Range<usize>| axes.filter(|&axis| shape[axis] > 1).map(|axis| (shape[axis], strides[axis]));
        let layout = RowLayout::new(product(slots, 1), product(row, *item_bytes)).offset(offset);
        let layout = match Vec::from_iter(axes(0..slot_axes))[..] {
            [(_, page_stride), (page_slots, stride)] => layout.slot_stride(stride).pages(page_slots, page_stride),
            [(_, stride)] => layout.slot_stride(stride),
            _ => layout,
        };
        let layout =
            axes(slot_axes..shape.len()).fold(layout, |layout, (count, stride)| layout.segments(count, stride));
        Rows::new(buffer, layout).map_err(|cause| self.invalid(cause))
    }

    fn check_writable(&self) -> PyResult<()> {
        if !self.array.is_writable {
            return Err(self.invalid("it is read-only"));
        }
        if array::hides_fields(&self.array)? {
            return Err(self.invalid("the gaps between its fields may hold other data; give each field as an array"));
        }
        Ok(())
    }

    pub fn writable_rows(&self, device: Device) -> PyResult<Rows> {
        self.check_writable().and_then(|()| self.rows(device))
    }

    /// As a pool takes them.
    pub fn cache_rows(&self, device: Device, fields: Option<&str>) -> PyResult<Rows> {
        let rows = self.writable_rows(device)?.holding(&self.array.dtype_name()?, &self.array.shape[1..]);
        fields.into_iter().try_fold(rows, Rows::made_of).map_err(|cause| self.invalid(cause))
    }

    /// Its own rows start after `slot_axes`, and those of `src` after one.
    pub fn check_matches(&self, slot_axes: usize, src: &Self) -> PyResult<()> {
        let (ours, theirs) = (&self.array, &src.array);
        if !ours.dtype.is(&theirs.dtype) && ours.dtype_name()? != theirs.dtype_name()? {
            let cause = format!("it holds {}, but {} holds {}", ours.dtype_name()?, src.name, theirs.dtype_name()?);
            return Err(PyTypeError::new_err(format!("{}: {cause}", self.name)));
        }
        match (ours.shape.get(slot_axes..), theirs.shape.get(1..)) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                Err(self
                    .invalid(format_args!("its rows have shape {ours:?}, but those of {} have {theirs:?}", src.name)))
            }
            _ => Ok(()),
        }
    }
}

/// Each of `host_layers` as rows that match its array in `layers`: (slot, row...), or (page, slot in page, row...).
pub fn host_rows(
    host_layers: &[Vec<Named<'_>>],
    layers: &[Vec<Named<'_>>],
    device: Device,
) -> PyResult<Vec<Vec<Rows>>> {
    if !host_layers.iter().map(Vec::len).eq(layers.iter().map(Vec::len)) {
        return Err(PyValueError::new_err("host_layers: it does not have one array for each array of layers"));
    }
    // Rows travel in one copy only if they have one buffer, so arrays that interleave get the same.
    let mut buffers =
        array::joint_buffers(host_layers.iter().flatten().map(|host| (&*host.name, &host.array)), device)?.into_iter();
    let mut rows = |(host, cache): (&Named<'_>, &Named<'_>)| {
        let slot_axes = if host.array.shape.len() == cache.array.shape.len() + 1 { 2 } else { 1 };
        host.check_matches(slot_axes, cache)?;
        host.check_writable()?;
        host.rows_in(buffers.next().expect("there is one for each array"), slot_axes)
    };
    host_layers.iter().zip(layers).map(|(hosts, caches)| hosts.iter().zip(caches).map(&mut rows).collect()).collect()
}
