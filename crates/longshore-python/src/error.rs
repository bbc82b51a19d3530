//! Longshore's errors as Python's exceptions.

use std::fmt::Display;

use longshore::Error;
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::number::text;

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

/// The `TypeError` for an argument `name` that is not what was `expected`.
pub fn wrong_type<T>(name: &dyn Display, expected: &str, value: &Bound<'_, PyAny>) -> PyResult<T> {
    Err(PyTypeError::new_err(format!("{name}: expected {expected}, found {}", text(&value.get_type())?)))
}
