//! Pinned memory that Python's arrays can view.

use longshore::Buffer;
use longshore_runtime::internal::{ONE_PIECE, registered};
use pyo3::prelude::*;

use super::Object;
use crate::array::Array;
use crate::detach::{DroppedDetached, call_back, detach};
use crate::number::count;
use crate::torch;

/// Zeroed host memory, pinned for the GPU that holds the array `like`.
#[pyfunction]
pub fn pinned_zeros(elements: &Object<'_>, like: &Object<'_>, progress: Py<PyAny>) -> PyResult<PinnedMemory> {
    let (py, like) = (like.py(), Array::new(&"like", like)?);
    let bytes = like.item_bytes.saturating_mul(count("shape", elements, 0)?);
    let device = torch::device_for(py, [&like], None)?;
    let progress = |ready| report(&progress, ready, bytes);
    detach(py, || registered(device, "shape", bytes, ONE_PIECE, &progress)).map(PinnedMemory::new)
}

/// Tells a Python callable how far pinning has come.
pub fn report(progress: &Py<PyAny>, ready: usize, total: usize) {
    call_back(|py| progress.call1(py, (ready, total)).map(drop));
}

/// Keeps memory alive for the arrays that view it.
#[pyclass(frozen, module = "longshore._native")]
pub struct PinnedMemory {
    #[pyo3(get)]
    address: u64,
    #[pyo3(get)]
    bytes: usize,
    _buffer: DroppedDetached<Buffer>,
}

impl PinnedMemory {
    pub fn new(buffer: Buffer) -> Self {
        Self { address: buffer.address(), bytes: buffer.len(), _buffer: DroppedDetached::new(buffer) }
    }
}
