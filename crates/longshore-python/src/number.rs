//! Arguments that are whole numbers or flags.

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

use crate::error::wrong_type;

/// A whole number from `least` that fits in `T`.
pub fn count<T: TryFrom<u64>>(name: &str, object: &Bound<'_, PyAny>, least: u64) -> PyResult<T> {
    let value = match object.extract::<u64>() {
        Ok(value) => Some(value),
        Err(cause) if cause.is_instance_of::<PyOverflowError>(object.py()) => None,
        Err(cause) if cause.is_instance_of::<PyTypeError>(object.py()) => return wrong_type(&name, "an int", object),
        Err(other) => return Err(other),
    };
    if is_bool(object)? {
        return wrong_type(&name, "an int", object);
    }
    if value.map_or_else(|| object.lt(0), |value| Ok(value < least))? {
        return Err(PyValueError::new_err(format!("{name}: it must be at least {least}, not {}", text(object)?)));
    }
    match value.map(T::try_from) {
        Some(Ok(value)) => Ok(value),
        _ => Err(PyValueError::new_err(format!("{name}: {} is too large", text(object)?))),
    }
}

/// Python's bools and torch's pass for 0 and 1, which would read a mask as a list of numbers.
pub fn is_bool(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    if object.is_instance_of::<PyInt>() {
        return Ok(object.is_instance_of::<PyBool>());
    }
    object.getattr_opt("dtype")?.map_or(Ok(false), |dtype| Ok(text(&dtype)? == "torch.bool"))
}

pub fn flag(name: &str, object: &Bound<'_, PyAny>) -> PyResult<bool> {
    match object.extract::<bool>() {
        Err(cause) if cause.is_instance_of::<PyTypeError>(object.py()) => wrong_type(&name, "a bool", object),
        other => other,
    }
}

/// `str(object)`. It runs signal handlers, and `Display` would drop the `KeyboardInterrupt` that they raise.
pub fn text(object: &Bound<'_, PyAny>) -> PyResult<String> {
    object.str()?.extract()
}
