//! The arrays that come out of an operator.

use longshore::jagged::Element;
use longshore::jagged::internal::{Allocate, Made, Output};
use longshore::{Device, Error};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PySlice, PyTuple};

use super::Object;
use super::input::{Input, check_made};
use crate::array::Array;
use crate::detach::{call_back, detach};
use crate::once::name;
use crate::torch::Torch;

/// torch, if `object` is a tensor.
fn torch_of(object: &Object<'_>) -> PyResult<Option<&'static Torch>> {
    let Some(torch) = Torch::get(object.py())? else { return Ok(None) };
    Ok(object.is_instance(torch.tensor.bind(object.py()))?.then_some(torch))
}

/// Whether torch's own code answers `tensor`'s methods, with no subclass or mode in between.
fn is_plain(torch: &Torch, tensor: &Object<'_>) -> PyResult<bool> {
    let py = tensor.py();
    let Some(core) = torch.module.bind(py).getattr_opt(name!(py, "_C"))? else { return Ok(false) };
    let has_none =
        |modes| core.getattr_opt(modes)?.map_or(Ok(false), |count| count.call0()?.is_truthy().map(|any| !any));
    Ok(tensor.get_type().is(&torch.tensor)
        && has_none(name!(py, "_len_torch_function_stack"))?
        && has_none(name!(py, "_len_torch_dispatch_stack"))?)
}

/// Makes a call's outputs: uninitialised arrays of the kind, and on the device, of one of its arguments.
struct Outputs<'a> {
    name: &'static str,
    like: &'a Py<PyAny>,
    torch: Option<&'static Torch>,
    /// Then an output that has an address is as it was asked for, which spares a microsecond of checks on each.
    is_plain: bool,
    /// The argument's type, as we and its library know it.
    usual: (Element, &'a Py<PyAny>),
    gpu: Option<Device>,
    made: Made<Py<PyAny>>,
}

impl<'a> Outputs<'a> {
    fn like(input: &'a Input<'_>) -> PyResult<Self> {
        let Input { name, view, array: array @ Array { object, .. }, .. } = input;
        let (like, usual) = (object.as_unbound(), (view.element, array.dtype.as_unbound()));
        let torch = torch_of(object)?;
        let is_plain = torch.map_or(Ok(false), |torch| is_plain(torch, object))?;
        Ok(Self { name, like, torch, is_plain, usual, gpu: array.gpu, made: Made::default() })
    }

    /// Returns its address.
    fn add(&mut self, py: Python<'_>, name: Output, element: Element, shape: &[usize]) -> PyResult<u64> {
        // torch reads a number much faster than a tuple of one.
        let size = if let [len] = shape { len.into_bound_py_any(py)? } else { PyTuple::new(py, shape)?.into_any() };
        let is_usual = element == self.usual.0;
        let dtype = match self.torch {
            _ if is_usual => self.usual.1.bind(py).clone(),
            Some(torch) => torch.module.bind(py).getattr(element.to_string())?,
            None => element.to_string().into_bound_py_any(py)?,
        };
        let output = if self.torch.is_some() {
            let keywords = (!is_usual).then(|| [(name!(py, "dtype"), &dtype)].into_py_dict(py)).transpose()?;
            self.like.bind(py).call_method(name!(py, "new_empty"), (size,), keywords.as_ref())?
        } else {
            py.import("numpy")?.call_method1("empty", (size, &dtype))?
        };
        let address = match self.is_plain.then(|| output.call_method0(name!(py, "data_ptr"))?.extract()).transpose()? {
            None | Some(0) => check_made(self.name, &output, shape, &dtype, self.gpu)?.address,
            Some(address) => address,
        };
        self.made.0.push((name, output.unbind()));
        Ok(address)
    }
}

pub fn shorten<'py>(array: &Object<'py>, len: usize) -> PyResult<Object<'py>> {
    let py = array.py();
    if torch_of(array)?.is_some() {
        // An operator's output may not be a view.
        return array.call_method1(name!(py, "resize_"), (len,));
    }
    array.get_item(PySlice::new(py, 0, len as isize, 1))
}

/// Runs `operator` without the GIL. Returns its result, and its outputs as arrays like `like`.
pub fn run<T: Send>(
    like: &Input<'_>,
    operator: impl FnOnce(Allocate) -> longshore::Result<T> + Send,
) -> PyResult<(T, Made<Py<PyAny>>)> {
    let mut outputs = Outputs::like(like)?;
    // The error only stops the operator. The caller gets the exception.
    let mut allocate = |name, element, shape: &[usize]| {
        let add = |py: Python<'_>| match outputs.add(py, name, element, shape) {
            // The driver's refusal stands, as a `MemoryError`. torch's own is a `RuntimeError`.
            Err(refusal) if name == Output::Workspace && refusal.is_instance_of::<PyRuntimeError>(py) => {
                Err(PyMemoryError::new_err(format!("there is no room for the workspace: {}", refusal.value(py))))
            }
            added => added,
        };
        call_back(add).ok_or(Error::OutOfMemory(String::new()))
    };
    let result = detach(like.array.object.py(), || operator(&mut allocate))?;
    Ok((result, outputs.made))
}
