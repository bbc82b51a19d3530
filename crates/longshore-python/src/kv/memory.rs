//! Pinned memory that Python's arrays can view.

use longshore::Buffer;
use longshore_runtime::internal::{ONE_PIECE, registered};
use pyo3::prelude::*;

use super::Object;
use super::progress::Progress;
use crate::array::Array;
use crate::error::OrRaise;
use crate::number::count;
use crate::torch;

/// Zeroed host memory, pinned for the GPU that holds the array `like`.
#[pyfunction]
pub fn pinned_zeros(elements: &Object<'_>, like: &Object<'_>, progress: Py<PyAny>) -> PyResult<PinnedMemory> {
    let (py, like) = (like.py(), Array::new(&"like", like)?);
    let bytes = like.item_bytes.saturating_mul(count("shape", elements, 0)?);
    let device = torch::device_for(py, [&like], None)?;
    let progress = Progress::new(progress);
    let memory = py.detach(|| registered(device, "shape", bytes, ONE_PIECE, &|ready| progress.report(ready, bytes)));
    progress.finish(memory.or_raise().map(PinnedMemory::new))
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
        Self { address: buffer.address(), bytes: buffer.len(), _buffer: DroppedDetached(Some(buffer)) }
    }
}

/// Freeing pinned memory waits for the GPU, which other Python threads need not do.
pub struct DroppedDetached<T: Send>(pub Option<T>);

impl<T: Send> Drop for DroppedDetached<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            Python::try_attach(|py| py.detach(move || drop(value)));
        }
    }
}
