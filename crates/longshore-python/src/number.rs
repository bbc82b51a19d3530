//! Arguments that are whole numbers.

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBool;

/// A whole number from `least` that fits in `T`.
pub fn count<T: TryFrom<u64>>(name: &str, object: &Bound<'_, PyAny>, least: u64) -> PyResult<T> {
    let value = object.extract::<u64>();
    let is_whole = value.as_ref().err().is_none_or(|cause| cause.is_instance_of::<PyOverflowError>(object.py()));
    if !is_whole || object.is_instance_of::<PyBool>() {
        return Err(PyTypeError::new_err(format!("{name}: expected an int, found {}", object.get_type())));
    }
    if value.as_ref().map_or_else(|_| object.lt(0), |&value| Ok(value < least))? {
        return Err(PyValueError::new_err(format!("{name}: it must be at least {least}, not {object}")));
    }
    let value = value.ok().and_then(|value| value.try_into().ok());
    value.ok_or_else(|| PyValueError::new_err(format!("{name}: {object} is too large")))
}
