//! The prelude's types of number, as Python's libraries name and hold them.

use std::fmt::Display;

use longshore_runtime::internal::Scalar;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt};

use super::Object;
use crate::error::wrong_type;
use crate::number::text;
use crate::torch::imported;

/// As torch and numpy spell it.
pub fn dtype_name(scalar: Scalar) -> String {
    match scalar {
        Scalar::Int { bits, signed } => return format!("{}int{bits}", if signed { "" } else { "u" }),
        Scalar::Bool => "bool",
        Scalar::Float => "float32",
        Scalar::Double => "float64",
        Scalar::F16 => "float16",
        Scalar::Bf16 => "bfloat16",
        Scalar::E4M3 => "float8_e4m3fn",
        Scalar::E5M2 => "float8_e5m2",
    }
    .into()
}

/// Its `DLDataType`: a code, the bits, and one lane.
pub fn dlpack_type(scalar: Scalar) -> u32 {
    let (code, bits) = match scalar {
        Scalar::Int { bits, signed } => (u8::from(!signed), bits),
        Scalar::Bool => (6, 8),
        Scalar::Float => (2, 32),
        Scalar::Double => (2, 64),
        Scalar::F16 => (2, 16),
        Scalar::Bf16 => (4, 16),
        Scalar::E4M3 => (10, 8),
        Scalar::E5M2 => (12, 8),
    };
    u32::from_le_bytes([code, bits, 1, 0])
}

/// `value` as a field of this type holds it.
pub fn bits(name: &dyn Display, scalar: Scalar, value: &Object<'_>) -> PyResult<u64> {
    let expected = match scalar {
        Scalar::Bool => "a bool",
        Scalar::Int { .. } => "an int",
        _ => "a float",
    };
    if !is_number(value)? || value.is_instance_of::<PyBool>() != (scalar == Scalar::Bool) && is_builtin(value) {
        return wrong_type(name, expected, value);
    }
    let float = || value.extract::<f64>();
    let narrow = |width, mantissa, highest| float().map(|value| narrow(value as f32, width, mantissa, highest).into());
    let bits = match scalar {
        Scalar::Bool => value.extract::<bool>().map(u64::from),
        Scalar::Int { bits, signed } => whole(value, bits, signed),
        Scalar::Float => float().map(|value| (value as f32).to_bits().into()),
        Scalar::Double => float().map(f64::to_bits),
        Scalar::F16 => narrow(16, 10, 0x7bff),
        Scalar::Bf16 => narrow(16, 7, 0x7f7f),
        Scalar::E4M3 => narrow(8, 3, 0x7e),
        Scalar::E5M2 => narrow(8, 2, 0x7b),
    };
    match bits {
        Err(cause) if cause.is_instance_of::<PyTypeError>(value.py()) => wrong_type(name, expected, value),
        Err(cause) if cause.is_instance_of::<PyOverflowError>(value.py()) => {
            Err(PyValueError::new_err(format!("{name}: {} does not fit in {}", text(value)?, dtype_name(scalar))))
        }
        other => other,
    }
}

fn is_builtin(value: &Object<'_>) -> bool {
    value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>()
}

/// Python's own or numpy's. A tensor of one element would convert too, and wait for its GPU to do so.
fn is_number(value: &Object<'_>) -> PyResult<bool> {
    if is_builtin(value) {
        return Ok(true);
    }
    let Some(numpy) = imported(value.py(), "numpy")? else { return Ok(false) };
    let classes = (numpy.getattr("integer")?, numpy.getattr("floating")?, numpy.getattr("bool_")?);
    value.is_instance(classes.into_pyobject(value.py())?.as_any())
}

fn whole(value: &Object<'_>, bits: u8, signed: bool) -> PyResult<u64> {
    let unused = 64 - u32::from(bits);
    let (word, fits) = if signed {
        value.extract::<i64>().map(|number| (number as u64, number << unused >> unused == number))?
    } else {
        value.extract::<u64>().map(|number| (number, number.leading_zeros() >= unused))?
    };
    if fits { Ok(word) } else { Err(PyOverflowError::new_err(())) }
}

/// The twin of `ls::floats::Format::narrow`.
fn narrow(value: f32, width: u32, mantissa: u32, highest: u32) -> u32 {
    let (sign, dropped) = (1 << (width - 1), 23 - mantissa);
    let (rebias, size) = (128 - (sign >> (mantissa + 1)), value.abs().to_bits());
    let rounded = if size < (rebias + 1) << 23 {
        let rounder = (rebias + 1 + dropped) << 23;
        (value.abs() + f32::from_bits(rounder)).to_bits() - rounder
    } else {
        ((size + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped) - (rebias << mantissa)
    };
    if value.is_nan() { sign - 1 } else { ((value.to_bits() >> 31) * sign) | rounded.min(highest + 1) }
}
