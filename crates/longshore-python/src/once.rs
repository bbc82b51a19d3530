//! Python objects that are looked up once.
//!
//! PyO3's `intern!` and `PyOnceLock` let go of the GIL with a lock held, and a thread that forks just then leaves
//! it held for good in the child. These keep the GIL for as long as they hold a lock.

use std::sync::OnceLock;

use pyo3::prelude::*;

/// An attribute's name.
macro_rules! name {
    ($py:expr, $text:literal) => {{
        static NAME: std::sync::OnceLock<pyo3::Py<pyo3::types::PyString>> = std::sync::OnceLock::new();
        NAME.get_or_init(|| pyo3::types::PyString::intern($py, $text).unbind()).bind($py)
    }};
}
pub(crate) use name;

/// `make` may run any Python code, and so perhaps runs on several threads.
pub fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> PyResult<T>) -> PyResult<&T> {
    cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
}

/// `from module import name`.
pub fn import<'a, 'py>(
    py: Python<'py>,
    cell: &'a OnceLock<Py<PyAny>>,
    module: &str,
    name: &str,
) -> PyResult<&'a Bound<'py, PyAny>> {
    Ok(once(cell, || Ok(py.import(module)?.getattr(name)?.unbind()))?.bind(py))
}
