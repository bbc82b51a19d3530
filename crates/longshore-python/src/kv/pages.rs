//! What `longshore.kv.PageFormat` wraps, and the pages that a caller gives a pool.

use longshore::kv::{self, PoolOptions};
use longshore::{Buffer, Device};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::Object;
use super::pool::{Cache, Choices};
use super::rows::Named;
use crate::array::Array;
use crate::detach::detach;
use crate::error::{OrRaise, wrong_type};

#[pyclass(frozen, module = "longshore._native")]
pub struct PageFormat(kv::PageFormat);

#[pymethods]
impl PageFormat {
    #[new]
    fn new<'py>(py: Python<'py>, layers: Vec<Object<'py>>, choices: Choices<'py>) -> PyResult<Self> {
        let options = choices.added_to(PoolOptions::new(0))?;
        kv::PageFormat::new(&Cache::new(py, &layers, &choices)?.rows, &options).map(Self).or_raise()
    }

    #[getter]
    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    #[getter]
    fn identity(&self) -> String {
        format!("{:032x}", self.0.identity())
    }

    fn seal<'py>(&self, py: Python<'py>, pages: Vec<Object<'py>>, keys: Vec<Object<'py>>) -> PyResult<()> {
        let (pages, keys) = (buffers(&pages, true)?, key_bytes(&keys)?);
        detach(py, || self.0.seal(&pages, &keys))
    }

    fn verify<'py>(&self, py: Python<'py>, pages: Vec<Object<'py>>, keys: Vec<Object<'py>>) -> PyResult<Vec<bool>> {
        let (pages, keys) = (buffers(&pages, false)?, key_bytes(&keys)?);
        detach(py, || self.0.verify(&pages, &keys))
    }
}

/// Puts the pool of `cache` in the rows of `pages`.
pub fn in_pages<'py>(
    options: PoolOptions,
    cache: &Cache<'py>,
    pages: &Object<'py>,
) -> PyResult<(PoolOptions, Named<'py>)> {
    let (pages, bytes) =
        (of_bytes("pages".into(), pages, 2, true)?, kv::PageFormat::new(&cache.rows, &options).or_raise()?.bytes());
    let Array { shape, strides, .. } = &pages.array;
    if shape[1] != bytes {
        return Err(PyValueError::new_err(format!("pages: its rows have {} bytes, but a page has {bytes}", shape[1])));
    }
    let stride = if shape[0] > 1 { usize::try_from(strides[0]).unwrap_or(0) } else { bytes };
    Ok((options.pages(pages.array.buffer(&pages.name, cache.device)?.0, stride), pages))
}

/// An array with so many axes, the last of which is one run of bytes.
fn of_bytes<'py>(name: String, object: &Object<'py>, axes: usize, is_written: bool) -> PyResult<Named<'py>> {
    let array = Array::new(&name, object)?;
    let cause = if array.item_bytes != 1 {
        return Err(PyTypeError::new_err(format!("{name}: expected bytes, found {}", array.dtype_name()?)));
    } else if array.shape.len() != axes {
        format!("expected {axes}-dimensional bytes, found shape {:?}", array.shape)
    } else if array.strides[axes - 1] != 1 && !array.is_empty() {
        "a page's bytes must follow each other".into()
    } else if is_written && !array.is_writable {
        "it is read-only".into()
    } else {
        return Ok(Named { name, array });
    };
    Err(PyValueError::new_err(format!("{name}: {cause}")))
}

fn buffers(pages: &[Object<'_>], is_written: bool) -> PyResult<Vec<Buffer>> {
    let buffer = |(n, page)| {
        let Named { name, array } = of_bytes(format!("pages[{n}]"), page, 1, is_written)?;
        Ok(array.buffer(&name, Device::cpu())?.0)
    };
    pages.iter().enumerate().map(buffer).collect()
}

fn key_bytes<'a>(keys: &'a [Object<'_>]) -> PyResult<Vec<&'a [u8]>> {
    let bytes = |(n, key): (usize, &'a Object<'_>)| match key.cast::<PyBytes>() {
        Ok(key) => Ok(key.as_bytes()),
        Err(_) => wrong_type(&format_args!("keys[{n}]"), "bytes", key),
    };
    keys.iter().enumerate().map(bytes).collect()
}
