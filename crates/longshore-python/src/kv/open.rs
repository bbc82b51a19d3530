//! A pool that is open, with the arrays that it was made from.

use std::sync::OnceLock;

use longshore::kv;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::rows::{Named, tensors};
use crate::array::Watch;
use crate::detach::DroppedDetached;
use crate::torch::note_written;

type Layers<'a, 'py> = &'a [Vec<Named<'py>>];

pub struct OpenPool {
    pub pool: DroppedDetached<kv::HostPool>,
    /// With the name of each.
    watches: Vec<(String, Watch)>,
    cache: Tensors,
    /// The caller's, or our views once they have been asked for.
    host: OnceLock<Tensors>,
}

/// What autograd must hear of when one side is written.
struct Tensors {
    all: Py<PyTuple>,
    of_layers: Vec<Py<PyTuple>>,
}

impl Tensors {
    fn new<'py>(py: Python<'py>, layers: Layers<'_, 'py>) -> PyResult<Self> {
        let of_layers = layers.iter().map(|layer| Ok(tensors(py, layer)?.unbind())).collect::<PyResult<_>>()?;
        Ok(Self { all: tensors(py, layers.iter().flatten())?.unbind(), of_layers })
    }
}

impl OpenPool {
    /// `make` makes the pool, during which other threads may change the arrays.
    pub fn new<'py>(
        py: Python<'py>,
        layers: Layers<'_, 'py>,
        host_layers: Option<Layers<'_, 'py>>,
        make: impl FnOnce() -> PyResult<kv::HostPool>,
    ) -> PyResult<Self> {
        let arrays = layers.iter().chain(host_layers.unwrap_or_default()).flatten();
        let watches =
            arrays.map(|named| Ok((named.name.clone(), Watch::new(&named.array)?))).collect::<PyResult<_>>()?;
        let (cache, pool) = (Tensors::new(py, layers)?, DroppedDetached::new(make()?));
        let open = Self { pool, watches, cache, host: OnceLock::new() };
        host_layers.map_or(Ok(()), |host_layers| open.note_host_layers(py, host_layers)).map(|()| open)
    }

    pub fn note_host_layers<'py>(&self, py: Python<'py>, host_layers: Layers<'_, 'py>) -> PyResult<()> {
        Tensors::new(py, host_layers).map(|tensors| _ = self.host.set(tensors))
    }

    /// Refuses to go on if what the pool knows of any array is no longer true.
    pub fn check(&self, py: Python<'_>) -> PyResult<()> {
        let mut words = Vec::with_capacity(16);
        for (name, watch) in &self.watches {
            if watch.has_changed(py, &mut words)? {
                return Err(PyValueError::new_err(format!(
                    "layers: a tensor's memory was resized or moved after the pool was made, or its shape, strides \
                     or type changed ({name}); make a new pool"
                )));
            }
        }
        Ok(())
    }

    /// After a transfer of these layers, or of all.
    pub fn note_written(&self, py: Python<'_>, is_save: bool, layers: Option<&[usize]>) -> PyResult<()> {
        let Some(side) = (if is_save { self.host.get() } else { Some(&self.cache) }) else { return Ok(()) };
        let Some(layers) = layers else { return note_written(side.all.bind(py)) };
        let chosen = layers.iter().filter_map(|&layer| side.of_layers.get(layer)).flat_map(|own| own.bind(py));
        note_written(&PyTuple::new(py, Vec::from_iter(chosen))?)
    }
}
