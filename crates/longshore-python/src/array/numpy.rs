//! Reading a numpy array.

use std::fmt::Display;
use std::ops::Range;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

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
    if let Some(base) = owner(array)? {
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

/// The array whose memory `view` lies in, which `resize` can free. `None` if that is itself, or none that we can find.
pub fn owner<'py>(view: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    // Chains are short, but a stranger's `base` could lead anywhere.
    const MOST_STEPS: usize = 64;
    let (py, mut object) = (view.py(), view.clone());
    for _ in 0..MOST_STEPS {
        let link = if object.is_instance_of::<PyMemoryView>() { name!(py, "obj") } else { name!(py, "base") };
        match object.getattr_opt(link)?.filter(|parent| !parent.is_none()) {
            Some(parent) => object = parent,
            None => break,
        }
    }
    Ok((!object.is(view) && is_array(&object)?).then_some(object))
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

/// Whether its elements have bytes that belong to none of their fields.
pub fn has_gaps(array: &Array<'_>) -> PyResult<bool> {
    if array.is_tensor || !has_fields(&array.dtype)? {
        return Ok(false);
    }
    let functions = array.object.py().import("numpy.lib.recfunctions")?;
    functions.call_method1("repack_fields", (&array.dtype, false, true))?.getattr("itemsize")?.ne(array.item_bytes)
}

/// Whether its gaps may hold other data, as those of `a[["x", "z"]]` do. Those that its own memory was made with are
/// nobody's, and so are those that only align the fields in plain bytes.
pub fn hides_fields(array: &Array<'_>) -> PyResult<bool> {
    if !has_gaps(array)? {
        return Ok(false);
    }
    let whole = owner(&array.object)?.unwrap_or_else(|| array.object.clone());
    let of_whole = whole.getattr("dtype")?;
    if of_whole.ne(&array.dtype)? && has_fields(&of_whole)? {
        return Ok(true);
    }
    let is_own = has_fields(&of_whole)? && whole.getattr("flags")?.getattr("owndata")?.is_truthy()?;
    Ok(!is_own && !array.dtype.getattr("isalignedstruct")?.is_truthy()?)
}

fn has_fields(dtype: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(!dtype.getattr(name!(dtype.py(), "names"))?.is_none())
}
