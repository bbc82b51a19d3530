//! Filling a kernel's argument struct from Python's values, each checked against its field.

use std::fmt::Display;

use longshore::{Buffer, Device, Error, Stream};
use longshore_runtime::internal::{Field, FieldKind, Scalar};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFloat, PyInt, PyList, PyTuple};

use super::sampler::Sampler;
use super::tensor::{self, Seen};
use super::{Object, scalar};
use crate::array::Array;
use crate::error::{OrRaise, wrong_type};

pub struct Filler<'a, 'py> {
    stream: &'a Stream,
    /// The `torch.cuda.Stream`, unless it is the current one.
    given: Option<&'a Object<'py>>,
    first: Option<Glimpse<'a, 'py>>,
    /// Zeros, at the start.
    pub bytes: &'a mut [u8],
    /// The arrays that torch will not keep for the stream.
    pub buffers: Vec<Buffer>,
    pub samplers: Vec<Object<'py>>,
}

impl<'a, 'py> Filler<'a, 'py> {
    pub fn new(
        stream: &'a Stream,
        given: Option<&'a Object<'py>>,
        first: Option<Glimpse<'a, 'py>>,
        bytes: &'a mut [u8],
    ) -> Self {
        Self { stream, given, first, bytes, buffers: Vec::new(), samplers: Vec::new() }
    }

    pub fn fill(&mut self, field: &Field, value: &Object<'py>) -> PyResult<()> {
        let Field { name, offset, bytes, .. } = field;
        let Some(count) = field.count else { return self.fill_element(name, field, *offset, value) };
        let Some(items) = items(value) else { return wrong_type(name, &format!("a list or tuple of {count}"), value) };
        if items.len() != count {
            return Err(PyValueError::new_err(format!("{name}: expected {count} values, found {}", items.len())));
        }
        let mut items = items.iter().enumerate();
        items.try_for_each(|(n, item)| self.fill_element(&format_args!("{name}[{n}]"), field, offset + n * bytes, item))
    }

    fn fill_element(&mut self, name: &dyn Display, field: &Field, offset: usize, value: &Object<'py>) -> PyResult<()> {
        let place = offset..offset + field.bytes;
        match field.kind {
            FieldKind::Number(scalar) => {
                self.bytes[place].copy_from_slice(&scalar::bits(name, scalar, value)?.to_le_bytes()[..field.bytes]);
            }
            FieldKind::Pointer { .. } if value.is_none() => {}
            FieldKind::Pointer { to, alignment, is_const } => {
                let address = match self.lend_tensor(value, to, alignment)? {
                    Some(address) => address,
                    None => self.hold_array(name, value, to, alignment, is_const)?,
                };
                self.bytes[place].copy_from_slice(&address.to_le_bytes());
            }
            FieldKind::Sampler => {
                let Ok(sampler) = value.cast::<Sampler>() else {
                    return wrong_type(name, "a longshore.Sampler", value);
                };
                self.check_gpu(name, sampler.get().device)?;
                self.bytes[place].copy_from_slice(bytemuck::bytes_of(&sampler.get().handle()));
                self.samplers.push(value.clone());
            }
            FieldKind::Other => match value.cast::<PyBytes>().map(|bytes| bytes.as_bytes()) {
                Ok(bytes) if bytes.len() == field.bytes => self.bytes[place].copy_from_slice(bytes),
                Ok(bytes) => {
                    let message = format!("{name}: expected {} bytes, found {}", field.bytes, bytes.len());
                    return Err(PyValueError::new_err(message));
                }
                Err(_) => return wrong_type(name, &format!("its {} bytes", field.bytes), value),
            },
        }
        Ok(())
    }

    /// The quick way, for a usual tensor that fits its field. It leaves every refusal to [`Self::hold_array`].
    fn lend_tensor(&self, value: &Object<'py>, to: Option<Scalar>, alignment: u32) -> PyResult<Option<u64>> {
        let seen = match self.first {
            Some((first, seen)) if first.is(value) => Some(seen),
            _ => tensor::look(value)?,
        };
        let Some(seen) = seen else { return Ok(None) };
        let fits = seen.gpu == self.stream.device()
            && to.is_none_or(|to| scalar::dlpack_type(to) == seen.dlpack_type)
            && seen.address.is_multiple_of(alignment.into());
        Ok((fits && tensor::lend(value, seen, self.stream, self.given)?).then_some(seen.address))
    }

    fn hold_array(
        &mut self,
        name: &dyn Display,
        value: &Object<'py>,
        to: Option<Scalar>,
        alignment: u32,
        is_const: bool,
    ) -> PyResult<u64> {
        let refuse = |cause: &dyn Display| PyValueError::new_err(format!("{name}: {cause}"));
        let (array, device) = (Array::new(name, value)?, self.stream.device());
        let found = array.dtype_name()?;
        if let Some(expected) = to.map(scalar::dtype_name).filter(|expected| *expected != found) {
            return Err(PyTypeError::new_err(format!("{name}: expected an array of {expected}, found one of {found}")));
        }
        self.check_gpu(name, array.gpu.unwrap_or(device))?;
        if array.is_empty() {
            return Ok(0);
        }
        if !array.is_contiguous() {
            return Err(refuse(&"it is not contiguous, and the kernel gets only its address"));
        }
        if !is_const && !array.is_writable {
            return Err(refuse(&"it is read-only, but the field points at no const"));
        }
        let (buffer, _) = array.buffer(name, device)?;
        let address = match buffer.address_on(device) {
            Err(Error::Invalid(cause)) => return Err(refuse(&cause)),
            other => other.or_raise()?,
        };
        if !address.is_multiple_of(alignment.into()) {
            return Err(refuse(&format_args!("its address is no multiple of {alignment}, as the field's type needs")));
        }
        self.buffers.push(buffer);
        Ok(address)
    }

    fn check_gpu(&self, name: &dyn Display, found: Device) -> PyResult<()> {
        match self.stream.device() {
            device if device == found => Ok(()),
            device => Err(PyValueError::new_err(format!("{name}: it is on {found}, but the launch is on {device}"))),
        }
    }
}

/// A tensor, and what a look at it has shown.
type Glimpse<'a, 'py> = (&'a Object<'py>, Seen);

/// The GPU of the first of `values` that has one. If that is a usual tensor, it need not be looked at again.
pub fn first_gpu<'a, 'py>(
    values: impl Iterator<Item = &'a Object<'py>>,
) -> PyResult<Option<(Device, Option<Glimpse<'a, 'py>>)>> {
    for value in values {
        if let Some(seen) = tensor::look(value)? {
            return Ok(Some((seen.gpu, Some((value, seen)))));
        }
        let gpu = match items(value) {
            Some(items) => items.iter().find_map(|item| gpu_of(item).transpose()).transpose()?,
            None => gpu_of(value)?,
        };
        if let Some(gpu) = gpu {
            return Ok(Some((gpu, None)));
        }
    }
    Ok(None)
}

fn gpu_of(value: &Object<'_>) -> PyResult<Option<Device>> {
    match value.cast_exact::<Sampler>() {
        Ok(sampler) => Ok(Some(sampler.get().device)),
        Err(_) if value.is_instance_of::<PyInt>() || value.is_exact_instance_of::<PyFloat>() => Ok(None),
        Err(_) => tensor::gpu_of(value),
    }
}

fn items<'py>(value: &Object<'py>) -> Option<Vec<Object<'py>>> {
    let of_tuple = || value.cast::<PyTuple>().ok().map(|tuple| tuple.iter().collect());
    value.cast::<PyList>().ok().map(|list| list.iter().collect()).or_else(of_tuple)
}
