//! What `longshore.kv` calls.

mod export;
mod memory;
mod open;
mod pages;
mod pool;
mod rows;
mod slots;
mod transfer;

use longshore::kv;
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use self::rows::{Named, entries, tensors};
use self::slots::Slots;
use self::transfer::Transfer;
use crate::detach::detach;
use crate::number::{count, is_bool};
use crate::once::name;
use crate::torch;

type Object<'py> = Bound<'py, PyAny>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(copy_rows, module)?)?;
    module.add_function(wrap_pyfunction!(memory::pinned_zeros, module)?)?;
    module.add_class::<pool::HostPool>()?;
    module.add_class::<pages::PageFormat>()?;
    module.add_class::<memory::PinnedMemory>()?;
    module.add_class::<Transfer>()
}

fn layer_number(name: &str, object: &Object<'_>) -> PyResult<usize> {
    let py = object.py();
    let shown = || object.repr()?.extract::<String>();
    if !object.hasattr(name!(py, "__index__"))? || is_bool(object)? {
        return Err(PyTypeError::new_err(format!("{name}: expected a layer's number, found {}", shown()?)));
    }
    match object.extract::<usize>() {
        Err(cause) if cause.is_instance_of::<PyOverflowError>(py) || cause.is_instance_of::<PyTypeError>(py) => {
            Err(PyIndexError::new_err(format!("{name}: there is no layer {}", shown()?)))
        }
        other => other,
    }
}

#[pyfunction]
fn copy_rows<'py>(
    dst: &Object<'py>,
    dst_indices: &Object<'py>,
    src: &Object<'py>,
    src_indices: &Object<'py>,
    block_quota: Option<&Object<'py>>,
    stream: Option<&Object<'py>>,
) -> PyResult<Transfer> {
    let py = dst.py();
    let quota = block_quota.map(|quota| count("block_quota", quota, 1)).transpose()?;
    let (dst, src) = (entries("dst", dst)?, entries("src", src)?);
    if let Some(n) = dst.iter().zip(&src).position(|(dst, src)| dst.len() != src.len()) {
        let (ours, theirs) = (dst[n].len(), src[n].len());
        return Err(PyValueError::new_err(format!("dst[{n}]: it has {ours} buffers, but src[{n}] has {theirs}")));
    }
    let [dst, src] = [dst, src].map(|entries| Vec::from_iter(entries.into_iter().flatten()));
    let lists = [Slots::new("dst_indices", dst_indices)?, Slots::new("src_indices", src_indices)?];
    let arrays = dst.iter().chain(&src).map(|named| &named.array).chain(lists.iter().filter_map(Slots::array));
    let device = torch::device_for(py, arrays, stream)?;
    dst.iter().zip(&src).try_for_each(|(dst, src)| dst.check_matches(1, src))?;
    let [dst, src] = [dst, src].map(|side| side.into_iter().map(Named::without_gaps).collect::<PyResult<Vec<_>>>());
    let [dst, src] = [dst?, src?].map(|side| Vec::from_iter(side.into_iter().flatten()));
    let dst_rows: Vec<_> = dst.iter().map(|named| named.writable_rows(device)).collect::<PyResult<_>>()?;
    let src_rows: Vec<_> = src.iter().map(|named| named.rows(device)).collect::<PyResult<_>>()?;
    let (to, from, stream) = (lists[0].indices(device)?, lists[1].indices(device)?, torch::stream(py, device, stream)?);
    let transfer = detach(py, || kv::copy_rows_with_quota(&dst_rows, to, &src_rows, from, quota, &stream))?;
    torch::note_written(&tensors(py, &dst)?)?;
    Ok(Transfer { transfer, device })
}
