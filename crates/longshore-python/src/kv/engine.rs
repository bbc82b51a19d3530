//! What the serving engines' adapters call, beyond `longshore.kv`.

use std::sync::Arc;

use longshore::kv::{self, Rows};
use longshore::{Buffer, Device};
use longshore_runtime::internal::{ONE_PIECE, registered};
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::{HostPool, Named, Object, PoolMemory, Progress, arrays, nested_arrays, with_row};
use crate::array::Array;
use crate::error::OrRaise;
use crate::number::count;
use crate::torch;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(allocate_registered, module)?)?;
    module.add_function(wrap_pyfunction!(block_quota, module)?)?;
    module.add_function(wrap_pyfunction!(pool_over, module)?)
}

/// Zeroed host memory, pinned for the GPU that holds the array `beside`.
#[pyfunction]
fn allocate_registered(bytes: usize, beside: &Object<'_>, progress: Py<PyAny>) -> PyResult<PoolMemory> {
    let py = beside.py();
    let device = torch::device_for(py, [&Array::new(&"beside", beside)?], None)?;
    let progress = Progress::new(progress);
    let memory = py.detach(|| registered(device, "bytes", bytes, ONE_PIECE, &|ready| progress.report(ready, bytes)));
    progress.finish(memory.or_raise().map(PoolMemory::new))
}

#[pyfunction]
fn block_quota(pool: &HostPool) -> PyResult<u32> {
    Ok(pool.open()?.block_quota())
}

/// A pool whose slots are `host_layers`: views of `allocations`, each of shape (page, slot in page, row...).
#[pyfunction]
fn pool_over<'py>(
    layers: Vec<Object<'py>>,
    host_layers: Vec<Object<'py>>,
    allocations: &Object<'py>,
    page_slots: usize,
    quota: Option<&Object<'py>>,
) -> PyResult<HostPool> {
    let py = allocations.py();
    let quota = quota.map(|quota| count("block_quota", quota, 1)).transpose()?;
    let (layers, host_layers) = (nested_arrays("layers", &layers)?, nested_arrays("host_layers", &host_layers)?);
    let device = torch::device_for(py, layers.iter().flatten().map(|named| &named.array), None)?;
    let allocations: Vec<_> =
        arrays("allocations", allocations)?.iter().map(|named| named.allocation(device)).collect::<PyResult<_>>()?;

    let rows = |layer: &Vec<Named<'_>>| layer.iter().map(|named| named.writable_rows(device)).collect();
    let layers: Vec<Vec<Rows>> = layers.iter().map(rows).collect::<PyResult<_>>()?;
    let paged_rows = |layer: &Vec<Named<'_>>| layer.iter().map(|named| named.paged_rows(&allocations)).collect();
    let host_layers = host_layers.iter().map(paged_rows).collect::<PyResult<_>>()?;
    let pool = py.detach(|| kv::HostPool::over(&layers, host_layers, page_slots, quota)).or_raise()?;
    Ok(HostPool { pool: Mutex::new(Some(Arc::new(pool))) })
}

impl Named<'_> {
    fn allocation(&self, device: Device) -> PyResult<Buffer> {
        if !self.array.is_writable {
            return Err(self.invalid("it is read-only"));
        }
        Ok(self.array.buffer(&self.name, device)?.0)
    }

    /// Rows of the whole allocation that holds them, so that neighbouring layers can travel in one copy.
    fn paged_rows(&self, allocations: &[Buffer]) -> PyResult<Rows> {
        let Array { address, shape, strides, .. } = &self.array;
        let ([pages, page_slots, ..], [page_stride, slot_stride, ..]) = (&shape[..], &strides[..]) else {
            return Err(self.invalid("it has no axes for the pages and their slots"));
        };
        let offset_in = |buffer: &Buffer| address.wrapping_sub(buffer.address()) as usize;
        let holder = allocations.iter().find(|buffer| offset_in(buffer) < buffer.len());
        let holder = holder.ok_or_else(|| self.invalid("it lies in none of the allocations"))?;

        let layout = with_row(pages.saturating_mul(*page_slots), &self.array, 2).offset(offset_in(holder));
        let layout = match page_slots {
            1 => layout.slot_stride(*page_stride),
            _ => layout.slot_stride(*slot_stride).pages(*page_slots, *page_stride),
        };
        Rows::new(holder.clone(), layout).map_err(|cause| self.invalid(cause))
    }
}
