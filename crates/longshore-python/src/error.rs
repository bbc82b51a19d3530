//! Longshore's errors as Python's exceptions.

use longshore::Error;
use pyo3::PyResult;
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyRuntimeError, PyValueError};

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for longshore::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| match error {
            Error::Invalid(message) => PyValueError::new_err(message),
            Error::OutOfRange(message) => PyIndexError::new_err(message),
            Error::OutOfMemory(message) => PyMemoryError::new_err(message),
            other => PyRuntimeError::new_err(other.to_string()),
        })
    }
}
