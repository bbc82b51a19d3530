//! What `longshore.kv` calls.

mod engine;
mod progress;

use std::fmt::Display;
use std::sync::Arc;

use longshore::kv::{self, Indices, PoolOptions, RowLayout, Rows};
use longshore::{Buffer, Device};
use parking_lot::Mutex;
use pyo3::exceptions::{PyIndexError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use self::progress::Progress;
use crate::array::Array;
use crate::error::OrRaise;
use crate::number::{count, flag, is_bool};
use crate::torch;

type Object<'py> = Bound<'py, PyAny>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(copy_rows, module)?)?;
    engine::register(module)?;
    module.add_class::<HostPool>()?;
    module.add_class::<PoolMemory>()?;
    module.add_class::<Transfer>()
}

/// An array with the name that errors call it.
struct Named<'py> {
    name: String,
    array: Array<'py>,
}

/// One array, or each of a list or tuple of them.
fn arrays<'py>(name: &str, object: &Object<'py>) -> PyResult<Vec<Named<'py>>> {
    let named = |name: String, object: &Object<'py>| Ok(Named { array: Array::new(&name, object)?, name });
    if !(object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()) {
        return Ok(vec![named(name.into(), object)?]);
    }
    object.try_iter()?.enumerate().map(|(n, item)| named(format!("{name}[{n}]"), &item?)).collect()
}

/// The arrays of each layer.
fn nested_arrays<'py>(name: &str, layers: &[Object<'py>]) -> PyResult<Vec<Vec<Named<'py>>>> {
    layers.iter().enumerate().map(|(n, layer)| arrays(&format!("{name}[{n}]"), layer)).collect()
}

/// `slots` rows, each made of the axes of `array` from `first_axis` on.
fn with_row(slots: usize, array: &Array<'_>, first_axis: usize) -> RowLayout {
    let axes = || array.shape.iter().zip(&array.strides).skip(first_axis);
    let row_bytes = axes().fold(array.item_bytes, |bytes, (&count, _)| bytes.saturating_mul(count));
    let segments = axes().filter(|(count, _)| **count > 1);
    segments.fold(RowLayout::new(slots, row_bytes), |layout, (&count, &stride)| layout.segments(count, stride))
}

impl Named<'_> {
    fn invalid(&self, cause: impl Display) -> PyErr {
        PyValueError::new_err(format!("{}: {cause}", self.name))
    }

    /// The first axis is the slot, and the others are the row.
    fn rows(&self, device: Device) -> PyResult<Rows> {
        let &slots = self.array.shape.first().ok_or_else(|| self.invalid("it has no axis for the slots"))?;
        let (buffer, offset) = self.array.buffer(&self.name, device)?;
        let mut layout = with_row(slots, &self.array, 1).offset(offset);
        // The stride of an axis of one element means nothing, and may be anything.
        if slots > 1 {
            layout = layout.slot_stride(self.array.strides[0]);
        }
        Rows::new(buffer, layout).map_err(|cause| self.invalid(cause))
    }

    fn writable_rows(&self, device: Device) -> PyResult<Rows> {
        if self.array.is_writable { self.rows(device) } else { Err(self.invalid("it is read-only")) }
    }

    /// As a pool takes them.
    fn cache_rows(&self, device: Device) -> PyResult<Rows> {
        Ok(self.writable_rows(device)?.holding(&self.array.dtype_name(), &self.array.shape[1..]))
    }

    fn check_matches(&self, src: &Self) -> PyResult<()> {
        let (ours, theirs) = (&self.array, &src.array);
        if !ours.dtype.is(&theirs.dtype) && ours.dtype_name() != theirs.dtype_name() {
            let cause = format!("it holds {}, but {} holds {}", ours.dtype_name(), src.name, theirs.dtype_name());
            return Err(PyTypeError::new_err(format!("{}: {cause}", self.name)));
        }
        match (ours.shape.get(1..), theirs.shape.get(1..)) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                Err(self
                    .invalid(format_args!("its rows have shape {ours:?}, but those of {} have {theirs:?}", src.name)))
            }
            _ => Ok(()),
        }
    }
}

fn indices(name: &str, array: &Array<'_>, device: Device) -> PyResult<Indices<'static>> {
    if !array.is_index {
        return Err(PyTypeError::new_err(format!("{name}: expected int32 or int64, found {}", array.dtype_name())));
    }
    let (&[len], &[stride]) = (&array.shape[..], &array.strides[..]) else {
        return Err(PyValueError::new_err(format!("{name}: expected one axis, found shape {:?}", array.shape)));
    };
    let (buffer, offset) = array.buffer(&name, device)?;
    let strided = if array.item_bytes == 8 { Indices::strided::<i64> } else { Indices::strided::<i32> };
    strided(buffer, offset, if len > 1 { stride } else { 0 }, len).or_raise()
}

fn layer_number(name: &str, object: &Object<'_>) -> PyResult<usize> {
    if !object.hasattr(intern!(object.py(), "__index__"))? || is_bool(object) {
        return Err(PyTypeError::new_err(format!("{name}: expected a layer's number, found {object:?}")));
    }
    object.extract().map_err(|_| PyIndexError::new_err(format!("{name}: there is no layer {object}")))
}

#[pyfunction]
fn copy_rows<'py>(
    dst: &Object<'py>,
    dst_indices: &Object<'py>,
    src: &Object<'py>,
    src_indices: &Object<'py>,
    block_quota: Option<&Object<'py>>,
    stream: Option<&Object<'py>>,
) -> PyResult<Transfer> {
    let py = dst.py();
    let quota = block_quota.map(|quota| count("block_quota", quota, 1)).transpose()?;
    let (dst, src) = (arrays("dst", dst)?, arrays("src", src)?);
    let lists = [Array::new(&"dst_indices", dst_indices)?, Array::new(&"src_indices", src_indices)?];
    let device = torch::device_for(py, dst.iter().chain(&src).map(|named| &named.array).chain(&lists), stream)?;
    dst.iter().zip(&src).try_for_each(|(dst, src)| dst.check_matches(src))?;
    let dst: Vec<_> = dst.iter().map(|named| named.writable_rows(device)).collect::<PyResult<_>>()?;
    let src: Vec<_> = src.iter().map(|named| named.rows(device)).collect::<PyResult<_>>()?;
    let (dst_indices, src_indices) =
        (indices("dst_indices", &lists[0], device)?, indices("src_indices", &lists[1], device)?);
    let stream = torch::stream(py, device, stream)?;
    let transfer = py.detach(|| kv::copy_rows_with_quota(&dst, dst_indices, &src, src_indices, quota, &stream));
    Ok(Transfer { transfer: transfer.or_raise()?, device })
}

#[pyclass(frozen, module = "longshore._native")]
struct HostPool {
    /// `None` once closed. A call under way has a clone, so closing never pulls the pool from under it.
    pool: Mutex<Option<Arc<kv::HostPool>>>,
}

#[pymethods]
impl HostPool {
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new<'py>(
        layers: Vec<Object<'py>>,
        slots: &Object<'py>,
        page_slots: &Object<'py>,
        layout: &str,
        block_quota: Option<&Object<'py>>,
        packed: &Object<'py>,
        name: Option<String>,
        progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let (py, progress) = (slots.py(), Progress::new(progress));
        let reporter = Arc::clone(&progress);
        let mut options = PoolOptions::new(count("slots", slots, 1)?)
            .page_slots(count("page_slots", page_slots, 1)?)
            .layout(layout.parse().or_raise()?)
            .packed(flag("packed", packed)?)
            .on_progress(move |ready, total| reporter.report(ready, total));
        if let Some(quota) = block_quota {
            options = options.block_quota(count("block_quota", quota, 1)?);
        }
        let layers = nested_arrays("layers", &layers)?;
        let device = torch::device_for(py, layers.iter().flatten().map(|named| &named.array), None)?;
        if let Some(name) = name {
            options = options.name(name);
        }
        let rows = |layer: &Vec<Named<'_>>| layer.iter().map(|named| named.cache_rows(device)).collect();
        let layers: Vec<Vec<Rows>> = layers.iter().map(rows).collect::<PyResult<_>>()?;
        let pool = py.detach(|| kv::HostPool::new(&layers, &options)).or_raise();
        progress.finish(pool.map(|pool| Self { pool: Mutex::new(Some(Arc::new(pool))) }))
    }

    fn send<'py>(
        &self,
        is_save: bool,
        device_indices: &Object<'py>,
        host_indices: &Object<'py>,
        layers: Option<&Object<'py>>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<Transfer> {
        let (py, pool) = (device_indices.py(), self.open()?);
        let lists = [Array::new(&"device_indices", device_indices)?, Array::new(&"host_indices", host_indices)?];
        let device = if pool.device().is_cpu() { torch::device_for(py, &lists, stream)? } else { pool.device() };
        let (on_device, on_host) =
            (indices("device_indices", &lists[0], device)?, indices("host_indices", &lists[1], device)?);
        let layers = chosen_layers(layers, pool.host_layers().len())?;
        let stream = torch::stream(py, device, stream)?;
        let send = if is_save { kv::HostPool::save_layers } else { kv::HostPool::load_layers };
        let transfer = py.detach(move || send(&pool, on_device, on_host, layers, &stream));
        Ok(Transfer { transfer: transfer.or_raise()?, device })
    }

    fn memory(&self) -> PyResult<Option<PoolMemory>> {
        Ok(self.open()?.host_layers().iter().flatten().next().map(|rows| PoolMemory::new(rows.buffer().clone())))
    }

    /// Each buffer's offset and slot stride in the memory.
    fn places(&self) -> PyResult<Vec<(usize, isize)>> {
        Ok(self.open()?.host_layers().iter().flatten().map(|rows| (rows.offset(), rows.slot_stride())).collect())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let pool = self.pool.lock().take();
        py.detach(move || pool.map_or(Ok(()), |pool| pool.synchronize())).or_raise()
    }
}

impl HostPool {
    fn open(&self) -> PyResult<Arc<kv::HostPool>> {
        self.pool.lock().clone().ok_or_else(|| PyValueError::new_err("the pool is closed"))
    }
}

impl Drop for HostPool {
    fn drop(&mut self) {
        drop(DroppedDetached(self.pool.get_mut().take()));
    }
}

fn chosen_layers(layers: Option<&Object<'_>>, count: usize) -> PyResult<Vec<usize>> {
    let Some(layers) = layers else { return Ok((0..count).collect()) };
    let expected =
        |_| PyTypeError::new_err(format!("layers: expected layers' numbers or None, found {}", layers.get_type()));
    let mut chosen = Vec::new();
    for layer in layers.try_iter().map_err(expected)? {
        chosen.push(layer_number("layers", &layer?)?);
        // The pool will refuse this one, so a huge range need not be read to its end.
        if chosen[chosen.len() - 1] >= count {
            break;
        }
    }
    Ok(chosen)
}

/// Keeps a pool's memory alive for the arrays that view it.
#[pyclass(frozen, module = "longshore._native")]
struct PoolMemory {
    #[pyo3(get)]
    address: u64,
    #[pyo3(get)]
    bytes: usize,
    _buffer: DroppedDetached<Buffer>,
}

impl PoolMemory {
    fn new(buffer: Buffer) -> Self {
        Self { address: buffer.address(), bytes: buffer.len(), _buffer: DroppedDetached(Some(buffer)) }
    }
}

/// Freeing pinned memory waits for the GPU, which other Python threads need not do.
struct DroppedDetached<T: Send>(Option<T>);

impl<T: Send> Drop for DroppedDetached<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            Python::try_attach(|py| py.detach(move || drop(value)));
        }
    }
}

/// Rows on their way. Dropping it neither waits nor cancels.
#[pyclass(frozen, module = "longshore.kv")]
struct Transfer {
    transfer: kv::Transfer,
    device: Device,
}

#[pymethods]
impl Transfer {
    /// Makes the stream that is current now wait until `layer` has arrived. The host does not wait.
    fn wait_layer(&self, layer: &Object<'_>) -> PyResult<()> {
        let stream = torch::stream(layer.py(), self.device, None)?;
        self.transfer.wait_layer(layer_number("layer", layer)?, &stream).or_raise()
    }

    /// Whether the transfer has ended. It does not wait, and raises if the transfer has failed.
    fn done(&self) -> PyResult<bool> {
        self.transfer.done().or_raise()
    }

    /// Waits for the transfer to end, and raises if it has failed.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.transfer.synchronize()).or_raise()
    }

    /// The bytes of the rows that it moves.
    #[getter]
    fn bytes(&self) -> u64 {
        self.transfer.bytes()
    }

    /// The bytes that crossed the link for them, which only a packed pool makes differ; or None until it has ended.
    #[getter]
    fn link_bytes(&self) -> PyResult<Option<u64>> {
        self.transfer.link_bytes().or_raise()
    }

    /// Its time from its turn on the stream to its end, or None until it has ended.
    #[getter]
    fn seconds(&self) -> PyResult<Option<f64>> {
        Ok(self.transfer.elapsed().or_raise()?.map(|time| time.as_secs_f64()))
    }
}
