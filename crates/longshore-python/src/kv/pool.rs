//! What `longshore.kv.HostPool` wraps.

use std::ffi::CString;
use std::sync::Arc;

use longshore::kv::{self, PoolOptions, Rows};
use longshore::{Device, Stream};
use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyUserWarning, PyValueError};
use pyo3::prelude::*;

use super::memory::{PinnedMemory, report};
use super::open::OpenPool;
use super::pages::in_pages;
use super::rows::{Named, host_rows, nested_arrays};
use super::slots::Slots;
use super::{Object, Transfer, export, layer_number};
use crate::detach::{call_back, detach};
use crate::error::{OrRaise, wrong_type};
use crate::number::{count, flag};
use crate::torch;

/// A pool's options, as `longshore.kv` gathers them.
#[derive(FromPyObject)]
pub struct Choices<'py> {
    page_slots: Object<'py>,
    layout: String,
    block_quota: Option<Object<'py>>,
    packed: Object<'py>,
    name: Option<String>,
    carrier: Option<String>,
    codec: Option<String>,
    /// For each array of each layer, or empty.
    fields: Vec<Vec<Option<String>>>,
}

impl Choices<'_> {
    pub fn added_to(&self, options: PoolOptions) -> PyResult<PoolOptions> {
        let options = options
            .page_slots(count("page_slots", &self.page_slots, 1)?)
            .layout(self.layout.parse().or_raise()?)
            .packed(flag("packed", &self.packed)?);
        let quota = self.block_quota.as_ref().map(|quota| count("block_quota", quota, 1)).transpose()?;
        let carrier = self.carrier.as_deref().map(str::parse).transpose().or_raise()?;
        let codec = self.codec.as_deref().map(str::parse).transpose().or_raise()?;
        let options = quota.into_iter().fold(options, PoolOptions::block_quota);
        let options = carrier.into_iter().fold(options, PoolOptions::carrier);
        let options = codec.into_iter().fold(options, PoolOptions::codec);
        Ok(self.name.iter().fold(options, PoolOptions::name))
    }
}

/// An engine's cache.
pub struct Cache<'py> {
    arrays: Vec<Vec<Named<'py>>>,
    pub rows: Vec<Vec<Rows>>,
    pub device: Device,
}

impl<'py> Cache<'py> {
    pub fn new(py: Python<'py>, layers: &[Object<'py>], choices: &Choices<'_>) -> PyResult<Self> {
        let arrays = nested_arrays("layers", layers)?;
        let device = torch::device_for(py, arrays.iter().flatten().map(|named| &named.array), None)?;
        let rows = |(n, layer): (usize, &Vec<Named<'_>>)| {
            let fields = |array: usize| choices.fields.get(n)?.get(array)?.as_deref();
            layer.iter().enumerate().map(|(array, named)| named.cache_rows(device, fields(array))).collect()
        };
        Ok(Self { rows: arrays.iter().enumerate().map(rows).collect::<PyResult<_>>()?, arrays, device })
    }
}

#[pyclass(frozen, module = "longshore._native")]
pub struct HostPool {
    /// `None` once closed. A call under way has a clone, so closing never pulls the pool from under it.
    pool: Mutex<Option<Arc<OpenPool>>>,
    #[pyo3(get)]
    slots: usize,
    first_bytes: usize,
    #[pyo3(get)]
    block_quota: u32,
}

#[pymethods]
impl HostPool {
    #[new]
    fn new<'py>(
        layers: Vec<Object<'py>>,
        slots: &Object<'py>,
        choices: Choices<'py>,
        pages: Option<&Object<'py>>,
        progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let (py, options) = (slots.py(), choices.added_to(PoolOptions::new(count("slots", slots, 1)?))?);
        let options = options.on_progress(move |ready, total| report(&progress, ready, total)).on_warning(warn);
        let cache = Cache::new(py, &layers, &choices)?;
        let Some(pages) = pages else { return Self::make(py, &cache, None, &options) };
        let (options, pages) = in_pages(options, &cache, pages)?;
        Self::make(py, &cache, Some(&[vec![pages]]), &options)
    }

    #[staticmethod]
    fn over<'py>(
        py: Python<'py>,
        layers: Vec<Object<'py>>,
        host_layers: Vec<Object<'py>>,
        choices: Choices<'py>,
    ) -> PyResult<Self> {
        let (cache, host_layers) = (Cache::new(py, &layers, &choices)?, nested_arrays("host_layers", &host_layers)?);
        let options = choices.added_to(PoolOptions::over(host_rows(&host_layers, &cache.arrays, cache.device)?))?;
        Self::make(py, &cache, Some(&host_layers), &options)
    }

    #[staticmethod]
    fn slots_for<'py>(layers: Vec<Object<'py>>, nbytes: &Object<'py>, choices: Choices<'py>) -> PyResult<usize> {
        let (bytes, options) = (count("nbytes", nbytes, 0)?, choices.added_to(PoolOptions::new(0))?);
        kv::HostPool::slots_for(&Cache::new(nbytes.py(), &layers, &choices)?.rows, bytes, &options).or_raise()
    }

    fn send<'py>(
        &self,
        is_save: bool,
        device_indices: &Object<'py>,
        host_indices: &Object<'py>,
        layers: Option<&Object<'py>>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<Transfer> {
        let (py, open) = (device_indices.py(), self.open()?);
        let pool = &*open.pool;
        let lists = [Slots::new("device_indices", device_indices)?, Slots::new("host_indices", host_indices)?];
        let device = match pool.device() {
            cpu if cpu.is_cpu() => torch::device_for(py, lists.iter().filter_map(Slots::array), stream)?,
            gpu => gpu,
        };
        let (on_device, on_host, count) =
            (lists[0].indices(device)?, lists[1].indices(device)?, pool.host_layers().len());
        let chosen = layers.map(|layers| chosen_layers(layers, count)).transpose()?;
        let (layers, stream) =
            (chosen.clone().unwrap_or_else(|| (0..count).collect()), torch::stream(py, device, stream)?);
        // Last, since reading the arguments may have run any code.
        open.check(py)?;
        let send = if is_save { kv::HostPool::save_layers } else { kv::HostPool::load_layers };
        let transfer = detach(py, || send(pool, on_device, on_host, layers, &stream))?;
        open.note_written(py, is_save, chosen.as_deref())?;
        Ok(Transfer { transfer, device })
    }

    fn export_slots<'py>(&self, host_indices: &Object<'py>, stream: Option<&Object<'py>>) -> PyResult<Object<'py>> {
        let (py, slots) = (host_indices.py(), Slots::new("host_indices", host_indices)?);
        let (open, indices, stream) = self.open_for(py, &slots, stream)?;
        export::to_bytes(py, &open.pool, indices, &stream)
    }

    fn import_slots<'py>(&self, host_indices: &Object<'py>, data: &[u8], stream: Option<&Object<'py>>) -> PyResult<()> {
        let (py, slots) = (host_indices.py(), Slots::new("host_indices", host_indices)?);
        let (open, indices, stream) = self.open_for(py, &slots, stream)?;
        let pool = &*open.pool;
        detach(py, || pool.import_slots(indices, data, &stream))?;
        open.note_written(py, true, None)
    }

    /// Takes note of the views that were made from `memory` and `places`.
    fn note_views<'py>(&self, py: Python<'py>, host_layers: Vec<Object<'py>>) -> PyResult<()> {
        self.open()?.note_host_layers(py, &nested_arrays("host_layers", &host_layers)?)
    }

    fn memory(&self) -> PyResult<Option<PinnedMemory>> {
        Ok(self.open()?.pool.host_layers().iter().flatten().next().map(|rows| PinnedMemory::new(rows.buffer().clone())))
    }

    /// Each buffer's offset in the memory, and the lengths and strides of its axes of pages and of slots.
    #[allow(clippy::type_complexity)]
    fn places(&self) -> PyResult<Vec<(usize, Vec<usize>, Vec<isize>)>> {
        let place = |rows: &Rows| match rows.pages() {
            Some((slots, stride)) => {
                (rows.offset(), vec![rows.slots().div_ceil(slots), slots], vec![stride, rows.slot_stride()])
            }
            None => (rows.offset(), vec![rows.slots()], vec![rows.slot_stride()]),
        };
        Ok(self.open()?.pool.host_layers().iter().flatten().map(place).collect())
    }

    #[getter]
    fn bytes(&self) -> usize {
        self.open().map_or(self.first_bytes, |open| open.pool.bytes())
    }

    #[getter]
    fn is_closed(&self) -> bool {
        self.pool.lock().is_none()
    }

    /// If its wait is interrupted, the pool stays open.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Ok(open) = self.open() else { return Ok(()) };
        let outcome = detach(py, || Ok(open.pool.settle()))?;
        self.pool.lock().take();
        outcome.or_raise()
    }
}

impl HostPool {
    fn make<'py>(
        py: Python<'py>,
        cache: &Cache<'py>,
        host_layers: Option<&[Vec<Named<'py>>]>,
        options: &PoolOptions,
    ) -> PyResult<Self> {
        let rows = &cache.rows;
        let open = OpenPool::new(py, &cache.arrays, host_layers, || detach(py, || kv::HostPool::new(rows, options)))?;
        let (slots, bytes, block_quota) = (open.pool.slots(), open.pool.bytes(), open.pool.block_quota());
        Ok(Self { pool: Mutex::new(Some(Arc::new(open))), slots, first_bytes: bytes, block_quota })
    }

    /// For a call that touches the host's side alone.
    fn open_for<'a, 'py>(
        &self,
        py: Python<'py>,
        slots: &'a Slots<'py>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<(Arc<OpenPool>, kv::Indices<'a>, Stream)> {
        let open = self.open()?;
        let device = match open.pool.device() {
            cpu if cpu.is_cpu() => torch::device_for(py, slots.array(), stream)?,
            gpu => gpu,
        };
        let (indices, stream) = (slots.indices(device)?, torch::stream(py, device, stream)?);
        open.check(py).map(|()| (open, indices, stream))
    }

    fn open(&self) -> PyResult<Arc<OpenPool>> {
        self.pool.lock().clone().ok_or_else(|| PyValueError::new_err("the pool is closed"))
    }
}

/// Warns at the line that called `longshore.kv`.
fn warn(message: &str) {
    call_back(|py| PyErr::warn(py, &py.get_type::<PyUserWarning>(), &CString::new(message)?, 2));
}

fn chosen_layers(layers: &Object<'_>, count: usize) -> PyResult<Vec<usize>> {
    let numbers = match layers.try_iter() {
        Err(cause) if cause.is_instance_of::<PyTypeError>(layers.py()) => {
            return wrong_type(&"layers", "layers' numbers or None", layers);
        }
        other => other?,
    };
    let mut chosen = Vec::new();
    for layer in numbers {
        chosen.push(layer_number("layers", &layer?)?);
        // The pool will refuse this one, so a huge range need not be read to its end.
        if chosen[chosen.len() - 1] >= count {
            break;
        }
    }
    Ok(chosen)
}
