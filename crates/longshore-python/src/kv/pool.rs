//! What `longshore.kv.HostPool` wraps.

use std::sync::Arc;

use longshore::Device;
use longshore::kv::{self, PoolOptions, Rows};
use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::memory::{DroppedDetached, PinnedMemory};
use super::progress::Progress;
use super::rows::{Named, host_rows, indices, nested_arrays};
use super::{Object, Transfer, layer_number};
use crate::array::Array;
use crate::error::OrRaise;
use crate::number::{count, flag};
use crate::torch;

/// A pool's options, as `longshore.kv` gathers them.
#[derive(FromPyObject)]
struct Choices<'py> {
    page_slots: Object<'py>,
    layout: String,
    block_quota: Option<Object<'py>>,
    packed: Object<'py>,
    name: Option<String>,
    carrier: Option<String>,
}

impl Choices<'_> {
    fn added_to(self, options: PoolOptions) -> PyResult<PoolOptions> {
        let options = options
            .page_slots(count("page_slots", &self.page_slots, 1)?)
            .layout(self.layout.parse().or_raise()?)
            .packed(flag("packed", &self.packed)?);
        let quota = self.block_quota.map(|quota| count("block_quota", &quota, 1)).transpose()?;
        let carrier = self.carrier.map(|carrier| carrier.parse()).transpose().or_raise()?;
        let options = quota.into_iter().fold(options, PoolOptions::block_quota);
        let options = carrier.into_iter().fold(options, PoolOptions::carrier);
        Ok(self.name.into_iter().fold(options, PoolOptions::name))
    }
}

/// An engine's cache.
struct Cache<'py> {
    arrays: Vec<Vec<Named<'py>>>,
    rows: Vec<Vec<Rows>>,
    device: Device,
}

impl<'py> Cache<'py> {
    fn new(py: Python<'py>, layers: &[Object<'py>]) -> PyResult<Self> {
        let arrays = nested_arrays("layers", layers)?;
        let device = torch::device_for(py, arrays.iter().flatten().map(|named| &named.array), None)?;
        let rows = |layer: &Vec<Named<'_>>| layer.iter().map(|named| named.cache_rows(device)).collect();
        Ok(Self { rows: arrays.iter().map(rows).collect::<PyResult<_>>()?, arrays, device })
    }
}

#[pyclass(frozen, module = "longshore._native")]
pub struct HostPool {
    /// `None` once closed. A call under way has a clone, so closing never pulls the pool from under it.
    pool: Mutex<Option<Arc<kv::HostPool>>>,
    #[pyo3(get)]
    slots: usize,
    #[pyo3(get)]
    bytes: usize,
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
        progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let (py, progress) = (slots.py(), Progress::new(progress));
        let reporter = Arc::clone(&progress);
        let options = choices.added_to(PoolOptions::new(count("slots", slots, 1)?))?;
        let options = options.on_progress(move |ready, total| reporter.report(ready, total));
        progress.finish(Self::make(py, &Cache::new(py, &layers)?.rows, &options))
    }

    #[staticmethod]
    fn over<'py>(
        py: Python<'py>,
        layers: Vec<Object<'py>>,
        host_layers: Vec<Object<'py>>,
        choices: Choices<'py>,
    ) -> PyResult<Self> {
        let cache = Cache::new(py, &layers)?;
        let host_layers = host_rows(&nested_arrays("host_layers", &host_layers)?, &cache.arrays, cache.device)?;
        Self::make(py, &cache.rows, &choices.added_to(PoolOptions::over(host_layers))?)
    }

    #[staticmethod]
    fn slots_for<'py>(layers: Vec<Object<'py>>, nbytes: &Object<'py>, choices: Choices<'py>) -> PyResult<usize> {
        let (bytes, options) = (count("nbytes", nbytes, 0)?, choices.added_to(PoolOptions::new(0))?);
        kv::HostPool::slots_for(&Cache::new(nbytes.py(), &layers)?.rows, bytes, &options).or_raise()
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

    fn memory(&self) -> PyResult<Option<PinnedMemory>> {
        Ok(self.open()?.host_layers().iter().flatten().next().map(|rows| PinnedMemory::new(rows.buffer().clone())))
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
        Ok(self.open()?.host_layers().iter().flatten().map(place).collect())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let pool = self.pool.lock().take();
        py.detach(move || pool.map_or(Ok(()), |pool| pool.synchronize())).or_raise()
    }
}

impl HostPool {
    fn make(py: Python<'_>, layers: &[Vec<Rows>], options: &PoolOptions) -> PyResult<Self> {
        let pool = py.detach(|| kv::HostPool::new(layers, options)).or_raise()?;
        let (slots, bytes, block_quota) = (pool.slots(), pool.bytes(), pool.block_quota());
        Ok(Self { pool: Mutex::new(Some(Arc::new(pool))), slots, bytes, block_quota })
    }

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
