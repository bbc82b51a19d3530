//! What `longshore.kv` calls.

mod memory;
mod pool;
mod progress;
mod rows;
mod transfer;

use longshore::kv;
use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;

use self::rows::{arrays, indices};
use self::transfer::Transfer;
use crate::array::Array;
use crate::error::OrRaise;
use crate::number::{count, is_bool};
use crate::torch;

type Object<'py> = Bound<'py, PyAny>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(copy_rows, module)?)?;
    module.add_function(wrap_pyfunction!(memory::pinned_zeros, module)?)?;
    module.add_class::<pool::HostPool>()?;
    module.add_class::<memory::PinnedMemory>()?;
    module.add_class::<Transfer>()
}

fn layer_number(name: &str, object: &Object<'_>) -> PyResult<usize> {
    if !object.hasattr(intern!(object.py(), "__index__"))? || is_bool(object) {
        return Err(PyTypeError::new_err(format!("{name}: expected a layer's number, found {object:?}")));
    }
    object.extract().map_err(|_| PyIndexError::new_err(format!("{name}: there is no layer {object}")))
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
    let (dst, src) = (arrays("dst", dst)?, arrays("src", src)?);
    let lists = [Array::new(&"dst_indices", dst_indices)?, Array::new(&"src_indices", src_indices)?];
    let device = torch::device_for(py, dst.iter().chain(&src).map(|named| &named.array).chain(&lists), stream)?;
    dst.iter().zip(&src).try_for_each(|(dst, src)| dst.check_matches(1, src))?;
    let dst: Vec<_> = dst.iter().map(|named| named.writable_rows(device)).collect::<PyResult<_>>()?;
    let src: Vec<_> = src.iter().map(|named| named.rows(device)).collect::<PyResult<_>>()?;
    let (dst_indices, src_indices) =
        (indices("dst_indices", &lists[0], device)?, indices("src_indices", &lists[1], device)?);
    let stream = torch::stream(py, device, stream)?;
    let transfer = py.detach(|| kv::copy_rows_with_quota(&dst, dst_indices, &src, src_indices, quota, &stream));
    Ok(Transfer { transfer: transfer.or_raise()?, device })
}
