//! Work without the GIL that still hears Ctrl-C, and can call back into Python.

use std::cell::RefCell;
use std::ops::Deref;

use longshore_runtime::internal::interrupt;
use pyo3::prelude::*;

use crate::error::OrRaise;

thread_local! {
    /// What a signal's handler or a callback has raised during this thread's call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    /// What was dropped during this thread's call, or `None` outside one.
    static DROPPED: RefCell<Option<Vec<Py<PyAny>>>> = const { RefCell::new(None) };
    /// Python runs signal handlers on no other thread, so the others can wait in the driver.
    static IS_MAIN: bool = rustix::thread::gettid() == rustix::process::getpid();
}

/// Runs `work` without the GIL. If anything was raised meanwhile, that is its outcome.
pub fn detach<T: Send>(py: Python<'_>, work: impl FnOnce() -> longshore::Result<T> + Send) -> PyResult<T> {
    let is_interrupted = || call_back(|py| py.check_signals()).is_none();
    // Results are dropped here too, since that may wait for the GPU.
    quietly(py, || {
        let result = if IS_MAIN.with(|&is_main| is_main) { interrupt::listening(is_interrupted, work) } else { work() };
        RAISED.take().map_or_else(|| result.or_raise(), Err)
    })
}

/// For [`detach`]'s work, on its own thread. `None` if this call has raised, or an earlier one.
pub fn call_back<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Option<T> {
    if RAISED.with_borrow(Option::is_some) {
        return None;
    }
    Python::attach(call).map_err(|exception| RAISED.set(Some(exception))).ok()
}

/// As [`detach`], for work that neither calls back nor hears Ctrl-C.
pub fn quietly<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    let outer = DROPPED.replace(Some(Vec::new()));
    let result = py.detach(work);
    drop(DROPPED.replace(outer));
    result
}

/// Python objects that may be dropped without the GIL. PyO3 would take a lock for that, which a fork could leave held.
pub struct Owners(pub Vec<Py<PyAny>>);

impl Drop for Owners {
    fn drop(&mut self) {
        let _ = DROPPED.try_with(|dropped| dropped.borrow_mut().as_mut().map(|dropped| dropped.append(&mut self.0)));
    }
}

/// A value that is dropped without the GIL, since its drop waits for the GPU and other Python threads need not.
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
