//! Tells a Python callable how far pinning has come.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;

pub struct Progress {
    callable: Py<PyAny>,
    /// Pinning cannot be stopped, so what the callable raises, Ctrl-C included, waits for its end.
    raised: Mutex<Option<PyErr>>,
}

impl Progress {
    pub fn new(callable: Py<PyAny>) -> Arc<Self> {
        Arc::new(Self { callable, raised: Mutex::default() })
    }

    /// From any thread that does not hold the GIL.
    pub fn report(&self, ready: usize, total: usize) {
        Python::attach(|py| {
            if let Err(exception) = self.callable.call1(py, (ready, total)) {
                self.raised.lock().get_or_insert(exception);
            }
        });
    }

    /// The outcome of the pinning, unless the callable raised.
    pub fn finish<T>(&self, outcome: PyResult<T>) -> PyResult<T> {
        let raised = self.raised.lock().take();
        raised.map_or(outcome, Err)
    }
}
