//! Index dedup. A small batch spends most of its time here, so outputs are made straight from Rust.
//!
//! Nothing is held past a call: inputs, their copies and outputs all belong to torch's current stream,
//! and torch reuses memory only in that stream's order.

use longshore::jagged::internal::{self as raw, Allocate, Argument, UniqueInputs, Verdict, View};
use longshore::jagged::{Element, Options};
use longshore::{Device, Error, Stream};
use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PySlice, PyTuple};

use crate::array::Array;
use crate::error::OrRaise;
use crate::number::{count, flag};
use crate::torch::{self, Torch};

type Object<'py> = Bound<'py, PyAny>;

/// A one-dimensional argument, or a contiguous copy of it.
struct Input<'py> {
    name: &'static str,
    object: Object<'py>,
    view: View,
    device: Device,
    _array: Array<'py>,
}

impl<'py> Input<'py> {
    fn new(argument: Argument, object: &Object<'py>) -> PyResult<Self> {
        let name = argument.name;
        let array = Array::new(&name, object)?;
        let element = match (array.is_index, array.item_bytes) {
            (true, 4) => Element::I32,
            (true, _) => Element::I64,
            _ => match array.dtype_name().as_str() {
                "float16" => Element::F16,
                "bfloat16" => Element::Bf16,
                "float32" => Element::F32,
                "float64" => Element::F64,
                other => return Err(PyTypeError::new_err(format!("{name}: its type, {other}, is not supported"))),
            },
        };
        let (&[len], &[stride]) = (&array.shape[..], &array.strides[..]) else {
            return Err(PyValueError::new_err(format!(
                "{name}: expected one dimension, found shape {:?}",
                array.shape
            )));
        };
        let is_packed = len < 2 || stride == element.bytes() as isize;
        let is_aligned = len == 0 || array.address.is_multiple_of(element.bytes() as u64);
        argument.check_len(len).or_raise()?;
        if !(is_packed && is_aligned) {
            return Self::new(argument, &object.call_method0(if is_tensor(object)? { "clone" } else { "copy" })?);
        }
        let (view, device) = (View { address: array.address, len, element }, array.gpu.unwrap_or_else(Device::cpu));
        Ok(Self { name, object: object.clone(), view, device, _array: array })
    }

    /// The current stream of the device that this and all `others` are on.
    fn stream_with(&self, others: &[&Self]) -> PyResult<Stream> {
        if let Some(other) = others.iter().find(|other| other.device != self.device) {
            let message = format!("{}: it is on {}, but {} is on {}", other.name, other.device, self.name, self.device);
            return Err(PyValueError::new_err(message));
        }
        torch::stream(self.object.py(), self.device, None)
    }
}

fn is_tensor(object: &Object<'_>) -> PyResult<bool> {
    Torch::get(object.py())?.map_or(Ok(false), |torch| object.is_instance(torch.tensor.bind(object.py())))
}

/// An uninitialised array of the kind, and on the device, of `like`, whose type is `usual`.
fn empty<'py>(like: &Object<'py>, usual: Element, element: Element, len: usize) -> PyResult<(Object<'py>, u64)> {
    let py = like.py();
    // The only floats that come out are pairs of a sum and a count.
    let shape = if element == Element::F32 { PyTuple::new(py, [len / 2, 2]) } else { PyTuple::new(py, [len]) }?;
    let Some(torch) = Torch::get(py)?.filter(|_| is_tensor(like).unwrap_or(false)) else {
        let array = py.import("numpy")?.call_method1("empty", (shape, element.to_string()))?;
        let address = Array::new(&"output", &array)?.address;
        return Ok((array, address));
    };
    let other_type = || [(intern!(py, "dtype"), torch.module.getattr(py, element.to_string())?)].into_py_dict(py);
    let keywords = (element != usual).then(other_type).transpose()?;
    let tensor = like.call_method(intern!(py, "new_empty"), (shape,), keywords.as_ref())?;
    let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    Ok((tensor, address))
}

fn shorten<'py>(array: &Object<'py>, len: usize) -> PyResult<Object<'py>> {
    let py = array.py();
    if is_tensor(array)? {
        // An operator's output may not be a view.
        return array.call_method1(intern!(py, "resize_"), (len,));
    }
    array.get_item(PySlice::new(py, 0, len as isize, 1))
}

/// Runs `operator` without the GIL. Returns its result, and its outputs as arrays like `like`.
fn run<T: Send>(
    like: &Input<'_>,
    operator: impl FnOnce(Allocate) -> longshore::Result<T> + Send,
) -> PyResult<(T, Vec<Py<PyAny>>)> {
    let (object, usual) = (like.object.as_unbound(), like.view.element);
    let (mut outputs, mut raised) = (Vec::with_capacity(8), None);
    let result = like.object.py().detach(|| {
        operator(&mut |element, len| {
            Python::attach(|py| match empty(object.bind(py), usual, element, len) {
                Ok((output, address)) => {
                    outputs.push(output.unbind());
                    Ok(address)
                }
                Err(exception) => Err(Error::OutOfMemory(raised.insert(exception).to_string())),
            })
        })
    });
    raised.map_or_else(|| Ok((result.or_raise()?, outputs)), Err)
}

/// What a `Deduplicator` keeps between calls.
#[pyclass(frozen, module = "longshore._native")]
struct Workspace(Mutex<raw::Workspace>);

#[pymethods]
impl Workspace {
    #[new]
    fn new(hash_size_cumsum: &Object<'_>, hash_size_offsets: &Object<'_>, max_ids: &Object<'_>) -> PyResult<Self> {
        let bases = Input::new(Argument::HASH_SIZE_CUMSUM, hash_size_cumsum)?;
        let groups = Input::new(Argument::HASH_SIZE_OFFSETS, hash_size_offsets)?;
        let (stream, tables, ids) =
            (bases.stream_with(&[&groups])?, [bases.view, groups.view], count("max_ids", max_ids, 0)?);
        let mut workspace = raw::Workspace::default();
        max_ids.py().detach(|| raw::reserve(&stream, &mut workspace, tables, ids)).or_raise()?;
        Ok(Self(Mutex::new(workspace)))
    }

    #[getter]
    fn bytes(&self, py: Python<'_>) -> usize {
        py.detach(|| self.0.lock().bytes())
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
        let mut workspace = workspace.map(|workspace| workspace.0.lock());
        // SAFETY: see the module.
        unsafe { raw::unique_indices(&stream, workspace.as_deref_mut(), inputs, options, verdict, allocate) }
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
