//! `longshore._native`. It turns arrays into buffers and errors into exceptions, and decides nothing.

mod array;
mod detach;
mod error;
mod jagged;
mod kernel;
mod kv;
mod number;
mod once;
mod torch;

use std::ffi::OsString;
use std::path::PathBuf;

use longshore::{Device, MemoryKind};
use longshore_runtime::internal::running_platforms;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::OrRaise;

/// Which memory `array` lies in: "host", "pinned", "device" or "managed". Asking starts no GPU.
#[pyfunction]
fn memory_kind(array: &Bound<'_, PyAny>) -> PyResult<String> {
    let array = Array::new(&"array", array)?;
    // Host memory may have been pinned by any library, and torch need not know.
    let running = || running_platforms().next().map(|platform| Device::gpu(platform.vendor(), 0));
    let kind = match array.gpu.map(Ok).or_else(running).transpose().or_raise()? {
        Some(_) if array.gpu.is_some() && array.is_empty() => MemoryKind::Device,
        Some(gpu) => gpu.pointer(array.address).or_raise()?.kind,
        None => MemoryKind::Host,
    };
    Ok(kind.to_string())
}

/// Also looks for vendors' libraries in `folder`.
#[pyfunction]
fn add_search_folder(folder: PathBuf) {
    longshore_runtime::internal::add_search_folder(folder);
}

/// Runs the `longshore` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| longshore::command::run(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    longshore::command::log_warnings();
    module.add("__version__", longshore::VERSION)?;
    module.add_function(wrap_pyfunction!(add_search_folder, module)?)?;
    module.add_function(wrap_pyfunction!(memory_kind, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    jagged::register(module)?;
    kernel::register(module)?;
    kv::register(module)
}
