//! torch's devices and streams, if the program has imported torch. We never import it.

use std::sync::OnceLock;

use longshore::{Device, Stream, Vendor};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::Array;
use crate::error::OrRaise;
use crate::number::text;
use crate::once::{self, name, once};

/// A module that the program has imported.
pub fn imported<'py>(py: Python<'py>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
    static MODULES: OnceLock<Py<PyAny>> = OnceLock::new();
    Ok(once::import(py, &MODULES, "sys", "modules")?
        .cast::<PyDict>()?
        .get_item(name)?
        .filter(|module| !module.is_none()))
}

/// What we use of torch, looked up once.
pub struct Torch {
    pub module: Py<PyAny>,
    pub tensor: Py<PyAny>,
    pub int32: Py<PyAny>,
    pub int64: Py<PyAny>,
    /// ROCm's torch calls its GPUs "cuda" too.
    vendor: Vendor,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static TORCH: OnceLock<Torch> = OnceLock::new();
        if let Some(torch) = TORCH.get() {
            return Ok(Some(torch));
        }
        let Some(module) = imported(py, "torch")? else { return Ok(None) };
        let torch = Self {
            tensor: module.getattr("Tensor")?.unbind(),
            int32: module.getattr("int32")?.unbind(),
            int64: module.getattr("int64")?.unbind(),
            vendor: if module.getattr("version")?.getattr("hip")?.is_none() { Vendor::Nvidia } else { Vendor::Amd },
            module: module.unbind(),
        };
        Ok(Some(TORCH.get_or_init(|| torch)))
    }

    pub fn gpu(&self, ordinal: u32) -> PyResult<Device> {
        Device::gpu(self.vendor, ordinal).or_raise()
    }

    fn cuda<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.module.bind(py).getattr(name!(py, "cuda"))
    }

    /// The GPU of a `torch.cuda.Stream`.
    fn gpu_of(&self, stream: &Bound<'_, PyAny>) -> PyResult<Device> {
        let py = stream.py();
        if !stream.is_instance(&self.cuda(py)?.getattr(name!(py, "Stream"))?)? {
            return Err(not_a_stream(stream));
        }
        self.gpu(stream.getattr(name!(py, "device_index"))?.extract()?)
    }
}

fn not_a_stream(found: &Bound<'_, PyAny>) -> PyErr {
    match text(&found.get_type()) {
        Ok(found) => PyTypeError::new_err(format!("stream: expected a torch.cuda.Stream or None, found {found}")),
        Err(other) => other,
    }
}

/// The GPU that a call on these arrays involves: theirs, the stream's, or the one whose work may be
/// writing them if they are pinned. The CPU if torch has not started a GPU, so that none is started.
pub fn device_for<'a, 'py: 'a>(
    py: Python<'py>,
    arrays: impl IntoIterator<Item = &'a Array<'py>>,
    stream: Option<&Bound<'py, PyAny>>,
) -> PyResult<Device> {
    if let Some(gpu) = arrays.into_iter().find_map(|array| array.gpu) {
        return Ok(gpu);
    }
    match (Torch::get(py)?, stream) {
        (Some(torch), Some(stream)) => torch.gpu_of(stream),
        (Some(torch), None) if torch.cuda(py)?.call_method0(name!(py, "is_initialized"))?.is_truthy()? => {
            torch.gpu(torch.cuda(py)?.call_method0(name!(py, "current_device"))?.extract()?)
        }
        _ => Ok(Device::cpu()),
    }
}

/// The stream that was given, or else torch's current one on `device`.
pub fn stream(py: Python<'_>, device: Device, given: Option<&Bound<'_, PyAny>>) -> PyResult<Stream> {
    // What torch's own compiled kernels call; `torch.cuda.current_stream` takes twenty times as long.
    static CURRENT: OnceLock<Py<PyAny>> = OnceLock::new();
    let (device, handle) = match given {
        Some(stream) => {
            let torch = Torch::get(py)?.ok_or_else(|| not_a_stream(stream))?;
            (torch.gpu_of(stream)?, stream.getattr(name!(py, "cuda_stream"))?)
        }
        None if device.is_cpu() => return Stream::new(device).or_raise(),
        None => {
            (device, once::import(py, &CURRENT, "torch._C", "_cuda_getCurrentRawStream")?.call1((device.ordinal(),))?)
        }
    };
    // SAFETY: the handle is torch's for that device, and torch never destroys a stream. Whoever lends
    // torch an `ExternalStream` has promised it to keep that alive, and we use it only during the call.
    Ok(unsafe { Stream::from_raw(device, handle.extract()?) })
}

/// Tells autograd that these tensors were written, so that a backward pass that needs their old values fails.
pub fn note_written(tensors: &Bound<'_, PyTuple>) -> PyResult<()> {
    static INCREMENT: OnceLock<Py<PyAny>> = OnceLock::new();
    static TAKES_MANY: OnceLock<bool> = OnceLock::new();
    if tensors.is_empty() {
        return Ok(());
    }
    let py = tensors.py();
    let increment = once::import(py, &INCREMENT, "torch.autograd.graph", "increment_version")?;
    let takes_many = || match increment.call1((PyTuple::empty(py),)) {
        Err(cause) if cause.is_instance_of::<PyRuntimeError>(py) => Ok(false),
        other => other.map(|_| true),
    };
    if *once(&TAKES_MANY, takes_many)? {
        return increment.call1((tensors,)).map(drop);
    }
    // Before 2.5, torch takes one, and refuses those that have no version.
    for tensor in tensors {
        if !tensor.call_method0(name!(py, "is_inference"))?.is_truthy()? {
            increment.call1((tensor,))?;
        }
    }
    Ok(())
}
