//! Pinned memory that Python's arrays can view.

use std::ops::Deref;

use longshore::Buffer;
use longshore_runtime::internal::{ONE_PIECE, registered};
use pyo3::prelude::*;

use super::Object;
use crate::array::Array;
use crate::detach::{call_back, detach, quietly};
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

/// Freeing pinned memory waits for the GPU, which other Python threads need not do.
pub struct DroppedDetached<T: Send>(Option<T>);

impl<T: Send> DroppedDetached<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for DroppedDetached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only when it is dropped")
    }
}

impl<T: Send> Drop for DroppedDetached<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            Python::try_attach(|py| quietly(py, move || drop(value)));
        }
    }
}
