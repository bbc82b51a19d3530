//! Arguments that are whole numbers or flags.

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

/// A whole number from `least` that fits in `T`.
pub fn count<T: TryFrom<u64>>(name: &str, object: &Bound<'_, PyAny>, least: u64) -> PyResult<T> {
    let value = object.extract::<u64>();
    let is_whole = value.as_ref().err().is_none_or(|cause| cause.is_instance_of::<PyOverflowError>(object.py()));
    if !is_whole || is_bool(object) {
        return Err(PyTypeError::new_err(format!("{name}: expected an int, found {}", object.get_type())));
    }
    if value.as_ref().map_or_else(|_| object.lt(0), |&value| Ok(value < least))? {
        return Err(PyValueError::new_err(format!("{name}: it must be at least {least}, not {object}")));
    }
    let value = value.ok().and_then(|value| value.try_into().ok());
    value.ok_or_else(|| PyValueError::new_err(format!("{name}: {object} is too large")))
}

/// Python's bools and torch's pass for 0 and 1, which would read a mask as a list of numbers.
pub fn is_bool(object: &Bound<'_, PyAny>) -> bool {
    let holds_bools = || object.getattr("dtype").is_ok_and(|dtype| dtype.to_string() == "torch.bool");
    object.is_instance_of::<PyBool>() || !object.is_instance_of::<PyInt>() && holds_bools()
}

pub fn flag(name: &str, object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.extract().map_err(|_| PyTypeError::new_err(format!("{name}: expected a bool, found {}", object.get_type())))
}
