//! Reading a numpy array.

use std::fmt::Display;
use std::ops::Range;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::{Array, extent, glance};
use crate::number::text;
use crate::once::name;
use crate::torch::imported;

pub fn is_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = object.py();
    imported(py, "numpy")?.map_or(Ok(false), |numpy| object.is_instance(&numpy.getattr(name!(py, "ndarray"))?))
}

pub fn read<'py>(name: &dyn Display, array: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
    let py = array.py();
    let dtype = array.getattr(name!(py, "dtype"))?;
    if dtype.getattr(name!(py, "hasobject"))?.is_truthy()? {
        return Err(PyTypeError::new_err(format!(
            "{name}: its elements ({}) are references, not plain bytes",
            text(&dtype)?
        )));
    }
    let (address, is_read_only): (u64, bool) =
        array.getattr(name!(py, "__array_interface__"))?.get_item(name!(py, "data"))?.extract()?;
    let item_bytes = dtype.getattr(name!(py, "itemsize"))?.extract()?;
    let is_integer = dtype.getattr(name!(py, "kind"))?.eq("i")? && dtype.getattr(name!(py, "isnative"))?.is_truthy()?;
    if let Some(base) = base(array)? {
        let (own, whole) = (span(array)?, span(&base)?);
        if !own.is_empty() && (own.start < whole.start || own.end > whole.end) {
            return Err(PyValueError::new_err(format!("{name}: it lies outside the array that it is a view of")));
        }
    }
    Ok(Array {
        address,
        shape: array.getattr(name!(py, "shape"))?.extract()?,
        strides: array.getattr(name!(py, "strides"))?.extract()?,
        item_bytes,
        is_index: is_integer && matches!(item_bytes, 4 | 8),
        dtype,
        is_writable: !is_read_only,
        gpu: None,
        is_tensor: false,
        object: array.clone(),
        owner: array.clone(),
    })
}

/// The array that `view` was cut from, if any.
pub fn base<'py>(view: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let parent = view.getattr(name!(view.py(), "base"))?;
    if parent.is_none() || !is_array(&parent)? {
        return Ok(None);
    }
    Ok(Some(base(&parent)?.unwrap_or(parent)))
}

/// The addresses from its lowest element to the end of its highest.
pub fn span(array: &Bound<'_, PyAny>) -> PyResult<Range<u64>> {
    glance::at_numpy(array, |found| {
        let axes = found.shape.iter().zip(found.strides).map(|(&count, &stride)| (count as usize, stride));
        let (before, len) = extent(axes, found.traits[0] as usize);
        let start = found.address.wrapping_sub(before as u64);
        start..start.saturating_add(len as u64)
    })
}

/// Whether its elements have gaps between their fields that may hold other data, as those of `a[["x", "z"]]` do.
/// Gaps that its own memory was made with, or that only align the fields, are nobody's.
pub fn hides_fields(array: &Array<'_>) -> PyResult<bool> {
    let (py, dtype) = (array.object.py(), &array.dtype);
    let has_fields = |dtype: &Bound<'_, PyAny>| dtype.getattr(name!(py, "names")).map(|names| !names.is_none());
    if array.is_tensor || !has_fields(dtype)? {
        return Ok(false);
    }
    let packed = py.import("numpy.lib.recfunctions")?.call_method1("repack_fields", (dtype, false, true))?;
    if packed.getattr("itemsize")?.eq(array.item_bytes)? {
        return Ok(false);
    }
    let whole = base(&array.object)?.unwrap_or_else(|| array.object.clone());
    let of_whole = whole.getattr("dtype")?;
    if of_whole.eq(dtype)? && whole.getattr("flags")?.getattr("owndata")?.is_truthy()? {
        return Ok(false);
    }
    Ok(has_fields(&of_whole)? && of_whole.ne(dtype)? || !dtype.getattr("isalignedstruct")?.is_truthy()?)
}
