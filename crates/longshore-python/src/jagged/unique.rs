//! `unique_indices`, and the workspace of a `Deduplicator`.

use std::sync::atomic::{AtomicUsize, Ordering};

use longshore::Device;
use longshore::jagged::Options;
use longshore::jagged::internal::{self as raw, Argument, Output, UniqueInputs, Verdict};
use longshore_runtime::internal::interrupt;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Object;
use super::input::Input;
use super::outputs::{run, shorten};
use crate::error::{OrRaise, wrong_type};
use crate::number::{count, flag};

/// What a `Deduplicator` keeps between calls.
#[pyclass(frozen, module = "longshore._native")]
pub struct Workspace {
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
        run(&bases, |allocate| raw::reserve(&stream, &mut workspace, tables, ids, allocate))?;
        Ok(Self { bytes: workspace.bytes().into(), memory: Mutex::new(workspace) })
    }

    #[getter]
    fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }
}

/// Without `wait`, the status comes first and the outputs are padded.
#[pyfunction]
#[pyo3(signature = (arrays, sorted, counts, features, workspace, wait, batch_sizes=None))]
pub fn unique_indices<'py>(
    arrays: (Object<'py>, Object<'py>, Object<'py>, Object<'py>),
    sorted: &Object<'py>,
    counts: &Object<'py>,
    features: &Object<'py>,
    workspace: Option<&Workspace>,
    wait: bool,
    batch_sizes: Option<&Object<'py>>,
) -> PyResult<Bound<'py, PyTuple>> {
    let py = arrays.0.py();
    let (bases, groups) =
        (Input::new(Argument::HASH_SIZE_CUMSUM, &arrays.0)?, Input::new(Argument::HASH_SIZE_OFFSETS, &arrays.1)?);
    let (offsets, ids) = (Input::new(Argument::OFFSETS, &arrays.2)?, Input::new(Argument::INDICES, &arrays.3)?);
    let stream = ids.stream_with(&[&bases, &groups, &offsets])?;
    let batch_sizes = batch_sizes.map(read_batch_sizes).transpose()?;
    let inputs = UniqueInputs {
        hash_size_cumsum: bases.view,
        hash_size_offsets: groups.view,
        offsets: offsets.view,
        indices: ids.view,
        batch_sizes: batch_sizes.as_deref(),
    };
    let options = Options::default()
        .unsorted(!flag("sorted", sorted)?)
        .counts(flag("return_counts", counts)?)
        .features(flag("return_features", features)?);
    let verdict = if wait { Verdict::Returned } else { Verdict::LeftOnDevice };
    let (len, mut outputs) = run(&ids, |allocate| {
        let mut call = |memory: Option<&mut raw::Workspace>| {
            // SAFETY: see the parent module.
            unsafe { raw::unique_indices(&stream, memory, inputs, options, verdict, allocate) }
        };
        match workspace {
            Some(workspace) => workspace.lend(stream.device(), call),
            None => call(None),
        }
    })?;
    if len < ids.view.len {
        for (_, output) in outputs.0.iter_mut().filter(|(name, _)| name.goes_by_unique_id()) {
            *output = shorten(output.bind(py), len)?.unbind();
        }
    }
    use Output::*;
    let in_order = [Status, Lengths, Offsets, Unique, Reverse, Counts, Features];
    PyTuple::new(py, Vec::from_iter(in_order.into_iter().filter_map(|name| outputs.optional(name))))
}

fn read_batch_sizes(sizes: &Object<'_>) -> PyResult<Vec<usize>> {
    if sizes.getattr_opt("__len__")?.is_none() {
        return wrong_type(&"batch_sizes", "a sequence of ints", sizes);
    }
    sizes.try_iter()?.map(|size| count("batch_sizes", &size?, 0)).collect()
}

/// The number of unique ids, or the exception, that a status holds.
#[pyfunction]
pub fn read_status(status: Vec<i64>) -> PyResult<usize> {
    raw::read_status(&status).or_raise()
}
