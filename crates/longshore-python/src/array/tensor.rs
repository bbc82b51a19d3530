//! Reading a torch tensor.

use std::fmt::Display;

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::Array;
use crate::number::text;
use crate::once::name;
use crate::torch::Torch;

pub fn read<'py>(name: &dyn Display, torch: &Torch, tensor: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
    let py = tensor.py();
    let refuse = |cause: &dyn Display| PyTypeError::new_err(format!("{name}: {cause}"));
    let gpu = if tensor.getattr(name!(py, "is_cuda"))?.is_truthy()? {
        Some(torch.gpu(tensor.call_method0(name!(py, "get_device"))?.extract()?)?)
    } else if tensor.getattr(name!(py, "is_cpu"))?.is_truthy()? {
        None
    } else {
        return Err(refuse(&format_args!("tensors on {} are not supported", text(&tensor.getattr("device")?)?)));
    };
    if tensor.call_method0(name!(py, "is_conj"))?.is_truthy()?
        || tensor.call_method0(name!(py, "is_neg"))?.is_truthy()?
    {
        return Err(refuse(&"its memory does not hold its values; call resolve_conj() or resolve_neg()"));
    }
    if tensor.getattr(name!(py, "is_quantized"))?.is_truthy()? {
        return Err(refuse(&"it is quantized, so its memory alone does not hold its values; call int_repr()"));
    }
    let plain = |method| match tensor.call_method0(method) {
        Err(cause) if cause.is_instance_of::<PyRuntimeError>(py) => {
            Err(refuse(&format_args!("it is not a plain strided tensor: {}", text(cause.value(py))?)))
        }
        other => other,
    };
    let (dtype, item_bytes) = (tensor.getattr(name!(py, "dtype"))?, tensor.getattr(name!(py, "itemsize"))?.extract()?);
    let strides: Vec<isize> = plain(name!(py, "stride"))?.extract()?;
    let array = Array {
        address: plain(name!(py, "data_ptr"))?.extract()?,
        shape: tensor.getattr(name!(py, "shape"))?.extract()?,
        strides: strides.into_iter().map(|stride| stride.wrapping_mul(item_bytes as isize)).collect(),
        item_bytes,
        is_index: dtype.is(&torch.int64) || dtype.is(&torch.int32),
        dtype,
        is_writable: true,
        gpu,
        is_tensor: true,
        object: tensor.clone(),
        owner: plain(name!(py, "untyped_storage"))?,
    };
    // A storage can be shrunk under its tensors, as offloading does.
    let ask = |method| array.owner.call_method0(method)?.extract::<u64>();
    let (start, (_, len)) = (ask(name!(py, "data_ptr"))?, array.extent());
    if len > 0 && (start == 0 || i128::from(array.address) + len > (start + ask(name!(py, "nbytes"))?).into()) {
        return Err(PyValueError::new_err(format!("{name}: its storage is too small for its shape")));
    }
    Ok(array)
}
