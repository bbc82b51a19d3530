//! Index dedup. A small batch spends most of its time here, so outputs are made straight from Rust.
//!
//! Nothing is held past a call: inputs, their copies and outputs all belong to torch's current stream,
//! and torch reuses memory only in that stream's order.

use std::sync::atomic::{AtomicUsize, Ordering};

use longshore::jagged::internal::{self as raw, Allocate, Argument, UniqueInputs, Verdict, View};
use longshore::jagged::{Element, Options};
use longshore::{Device, Error, Stream};
use longshore_runtime::internal::interrupt;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PySlice, PyTuple};

use crate::array::Array;
use crate::detach::{call_back, detach};
use crate::error::OrRaise;
use crate::number::{count, flag, text};
use crate::once::name;
use crate::torch::{self, Torch};

type Object<'py> = Bound<'py, PyAny>;

/// A one-dimensional argument, or a contiguous copy of it.
struct Input<'py> {
    name: &'static str,
    view: View,
    device: Device,
    array: Array<'py>,
}

impl<'py> Input<'py> {
    fn new(argument: Argument, object: &Object<'py>) -> PyResult<Self> {
        let name = argument.name;
        let mut array = Array::new(&name, object)?;
        let element = match (array.is_index, array.item_bytes) {
            (true, 4) => Element::I32,
            (true, _) => Element::I64,
            _ => match &*array.dtype_name()? {
                "float16" => Element::F16,
                "bfloat16" => Element::Bf16,
                "float32" => Element::F32,
                "float64" => Element::F64,
                other => return Err(PyTypeError::new_err(format!("{name}: its type, {other}, is not supported"))),
            },
        };
        let &[len] = &array.shape[..] else {
            let message = format!("{name}: expected one dimension, found shape {:?}", array.shape);
            return Err(PyValueError::new_err(message));
        };
        argument.check_len(len).or_raise()?;
        if !is_packed(&array) {
            let copy = object.call_method0(if array.is_tensor { "clone" } else { "copy" })?;
            array = check_made(name, &copy, &array.shape, &array.dtype, array.gpu)?;
        }
        let (view, device) = (View { address: array.address, len, element }, array.gpu.unwrap_or_else(Device::cpu));
        Ok(Self { name, view, device, array })
    }

    /// The current stream of the device that this and all `others` are on.
    fn stream_with(&self, others: &[&Self]) -> PyResult<Stream> {
        if let Some(other) = others.iter().find(|other| other.device != self.device) {
            let message = format!("{}: it is on {}, but {} is on {}", other.name, other.device, self.name, self.device);
            return Err(PyValueError::new_err(message));
        }
        torch::stream(self.array.object.py(), self.device, None)
    }
}

/// torch, if `object` is a tensor.
fn torch_of(object: &Object<'_>) -> PyResult<Option<&'static Torch>> {
    let Some(torch) = Torch::get(object.py())? else { return Ok(None) };
    Ok(object.is_instance(torch.tensor.bind(object.py()))?.then_some(torch))
}

/// Whether its entries are aligned, and follow each other.
fn is_packed(array: &Array<'_>) -> bool {
    let mut dimensions = array.shape.iter().zip(&array.strides).rev();
    let bytes = dimensions.try_fold(array.item_bytes, |bytes, (&len, &stride)| {
        (len < 2 || stride == bytes as isize).then_some(bytes.saturating_mul(len))
    });
    array.is_empty() || bytes.is_some() && array.address.is_multiple_of(array.item_bytes as u64)
}

/// An array that argument `name` was asked to make. Its class, or a mode of torch's, may have answered with anything.
fn check_made<'py>(
    name: &str,
    made: &Object<'py>,
    shape: &[usize],
    dtype: &Object<'py>,
    gpu: Option<Device>,
) -> PyResult<Array<'py>> {
    const UNUSABLE: &str = "its class or a torch mode made an array that cannot be used";
    let array = Array::new(&format_args!("{name}: {UNUSABLE}"), made)?;
    if array.shape == shape && array.dtype.eq(dtype)? && array.gpu == gpu && array.is_writable && is_packed(&array) {
        return Ok(array);
    }
    let (dtype, device) = (text(dtype)?, gpu.unwrap_or_else(Device::cpu));
    let wanted = format!("writable, contiguous {dtype} of shape {shape:?} on {device}");
    Err(PyValueError::new_err(format!("{name}: {UNUSABLE}: expected {wanted}")))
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
    made: Vec<Py<PyAny>>,
}

impl<'a> Outputs<'a> {
    fn like(input: &'a Input<'_>) -> PyResult<Self> {
        let Input { name, view, array: array @ Array { object, .. }, .. } = input;
        let (like, usual) = (object.as_unbound(), (view.element, array.dtype.as_unbound()));
        let torch = torch_of(object)?;
        let is_plain = torch.map_or(Ok(false), |torch| is_plain(torch, object))?;
        Ok(Self { name, like, torch, is_plain, usual, gpu: array.gpu, made: Vec::with_capacity(8) })
    }

    /// Returns its address.
    fn add(&mut self, py: Python<'_>, element: Element, len: usize) -> PyResult<u64> {
        // The only floats that come out are pairs of a sum and a count.
        let shape: &[usize] = if element == Element::F32 { &[len / 2, 2] } else { &[len] };
        // torch reads a number much faster than a tuple of one.
        let size = if shape.len() == 1 { len.into_bound_py_any(py)? } else { PyTuple::new(py, shape)?.into_any() };
        let is_usual = element == self.usual.0;
        let dtype = match self.torch {
            Some(_) if is_usual => self.usual.1.bind(py).clone(),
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
        self.made.push(output.unbind());
        Ok(address)
    }
}

fn shorten<'py>(array: &Object<'py>, len: usize) -> PyResult<Object<'py>> {
    let py = array.py();
    if torch_of(array)?.is_some() {
        // An operator's output may not be a view.
        return array.call_method1(name!(py, "resize_"), (len,));
    }
    array.get_item(PySlice::new(py, 0, len as isize, 1))
}

/// Runs `operator` without the GIL. Returns its result, and its outputs as arrays like `like`.
fn run<T: Send>(
    like: &Input<'_>,
    operator: impl FnOnce(Allocate) -> longshore::Result<T> + Send,
) -> PyResult<(T, Vec<Py<PyAny>>)> {
    let mut outputs = Outputs::like(like)?;
    // The error only stops the operator. The caller gets the exception.
    let mut allocate =
        |element, len| call_back(|py| outputs.add(py, element, len)).ok_or(Error::OutOfMemory(String::new()));
    let result = detach(like.array.object.py(), || operator(&mut allocate))?;
    Ok((result, outputs.made))
}

/// What a `Deduplicator` keeps between calls.
#[pyclass(frozen, module = "longshore._native")]
struct Workspace {
    /// A fork may leave it locked, so only calls on a GPU take it: a forked child's are refused before that.
    memory: Mutex<raw::Workspace>,
    bytes: AtomicUsize,
}

impl Workspace {
    /// Lends `call` the memory, if `device` needs any.
    fn lend<T>(
        &self,
        device: Device,
        call: impl FnOnce(Option<&mut raw::Workspace>) -> longshore::Result<T>,
    ) -> longshore::Result<T> {
        if device.is_cpu() {
            return call(None);
        }
        interrupt::until(|| Ok(!self.memory.is_locked()))?;
        let mut memory = self.memory.lock();
        let result = call(Some(&mut memory));
        self.bytes.store(memory.bytes(), Ordering::Relaxed);
        result
    }
}

#[pymethods]
impl Workspace {
    #[new]
    fn new(hash_size_cumsum: &Object<'_>, hash_size_offsets: &Object<'_>, max_ids: &Object<'_>) -> PyResult<Self> {
        let bases = Input::new(Argument::HASH_SIZE_CUMSUM, hash_size_cumsum)?;
        let groups = Input::new(Argument::HASH_SIZE_OFFSETS, hash_size_offsets)?;
        let (stream, tables, ids) =
            (bases.stream_with(&[&groups])?, [bases.view, groups.view], count("max_ids", max_ids, 0)?);
        let mut workspace = raw::Workspace::default();
        detach(max_ids.py(), || raw::reserve(&stream, &mut workspace, tables, ids))?;
        Ok(Self { bytes: workspace.bytes().into(), memory: Mutex::new(workspace) })
    }

    #[getter]
    fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }
}

/// Without `wait`, the status comes first and the outputs are padded.
#[pyfunction]
fn unique_indices<'py>(
    arrays: (Object<'py>, Object<'py>, Object<'py>, Object<'py>),
    sorted: &Object<'py>,
    counts: &Object<'py>,
    features: &Object<'py>,
    workspace: Option<&Workspace>,
    wait: bool,
) -> PyResult<Bound<'py, PyTuple>> {
    let py = arrays.0.py();
    let (bases, groups) =
        (Input::new(Argument::HASH_SIZE_CUMSUM, &arrays.0)?, Input::new(Argument::HASH_SIZE_OFFSETS, &arrays.1)?);
    let (offsets, ids) = (Input::new(Argument::OFFSETS, &arrays.2)?, Input::new(Argument::INDICES, &arrays.3)?);
    let stream = ids.stream_with(&[&bases, &groups, &offsets])?;
    let inputs = UniqueInputs {
        hash_size_cumsum: bases.view,
        hash_size_offsets: groups.view,
        offsets: offsets.view,
        indices: ids.view,
    };
    let options = Options::default()
        .unsorted(!flag("sorted", sorted)?)
        .counts(flag("return_counts", counts)?)
        .features(flag("return_features", features)?);
    let verdict = if wait { Verdict::Returned } else { Verdict::LeftOnDevice };
    let (len, mut outputs) = run(&ids, |allocate| {
        let mut call = |memory: Option<&mut raw::Workspace>| {
            // SAFETY: see the module.
            unsafe { raw::unique_indices(&stream, memory, inputs, options, verdict, allocate) }
        };
        match workspace {
            Some(workspace) => workspace.lend(stream.device(), call),
            None => call(None),
        }
    })?;
    // The outputs that go by unique id were made before their length was known.
    if len < ids.view.len {
        for place in std::iter::once(2).chain(4..outputs.len()) {
            outputs[place] = shorten(outputs[place].bind(py), len)?.unbind();
        }
    }
    PyTuple::new(py, outputs)
}

/// The number of unique ids, or the exception, that a status holds.
#[pyfunction]
fn read_status(status: Vec<i64>) -> PyResult<usize> {
    raw::read_status(&status).or_raise()
}

#[pyfunction]
fn hash_size_cumsum<'py>(
    offsets: &Object<'py>,
    indices: &Object<'py>,
    batch_size: &Object<'py>,
) -> PyResult<Bound<'py, PyTuple>> {
    let (offsets, ids) = (Input::new(Argument::OFFSETS, offsets)?, Input::new(Argument::INDICES, indices)?);
    let (stream, views, size) =
        (ids.stream_with(&[&offsets])?, (offsets.view, ids.view), count("batch_size", batch_size, 1)?);
    // SAFETY: see the module.
    let ((), outputs) =
        run(&ids, |allocate| unsafe { raw::hash_size_cumsum(&stream, views.0, views.1, size, allocate) })?;
    PyTuple::new(indices.py(), outputs)
}

#[pyfunction]
fn acc_weights_and_counts(weights: &Object<'_>, reverse: &Object<'_>, num_unique: &Object<'_>) -> PyResult<Py<PyAny>> {
    let (weights, reverse) = (Input::new(Argument::WEIGHTS, weights)?, Input::new(Argument::REVERSE, reverse)?);
    let (stream, views) = (weights.stream_with(&[&reverse])?, (weights.view, reverse.view));
    let unique = count("num_unique", num_unique, 0)?;
    // SAFETY: see the module.
    let add = |allocate: Allocate| unsafe { raw::acc_weights_and_counts(&stream, views.0, views.1, unique, allocate) };
    Ok(run(&weights, add)?.1.remove(0))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Workspace>()?;
    module.add_function(wrap_pyfunction!(acc_weights_and_counts, module)?)?;
    module.add_function(wrap_pyfunction!(hash_size_cumsum, module)?)?;
    module.add_function(wrap_pyfunction!(read_status, module)?)?;
    module.add_function(wrap_pyfunction!(unique_indices, module)?)
}
