//! The safe interface.

use std::fmt;

use longshore_runtime::internal::scratch;
use longshore_runtime::{Result, Stream};

use crate::fault::read_status;
use crate::gpu::Workspace;
use crate::raw::{self, Allocate, UniqueInputs, Verdict};
use crate::{Array, Options};

/// The embedding tables of `T` features. Both arrays have `T + 1` entries of the indices' type.
#[derive(Clone, Debug)]
pub struct Tables {
    /// Each feature's first key, and the end of the last table. Features that share a table have
    /// the same first key. The last table may hold ids past its end.
    pub hash_size_cumsum: Array,
    /// Where each group of features starts, from 0 to `T`. Spare groups are empty.
    pub hash_size_offsets: Array,
}

/// A batch without its repeats. Every array but `reverse` has the indices' type.
///
/// Their memory is reused as soon as they are dropped, so hold them (`Stream::hold`) for a kernel of your own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unique {
    /// Each group's unique ids, dealt evenly to its samples.
    pub lengths: Array,
    /// The running sum of `lengths`, from 0.
    pub offsets: Array,
    /// The ids of the distinct keys, in ascending order of key.
    pub unique: Array,
    /// For each id, its place in `unique`, as `i64`.
    pub reverse: Array,
    /// With [`Options::counts`], how often each unique id occurs.
    pub counts: Option<Array>,
    /// With [`Options::features`], the lowest feature that holds each unique id.
    pub features: Option<Array>,
}

/// FBGEMM's `jagged_unique_indices`. Feature `t` has samples `t * B` to `(t + 1) * B` of `offsets`,
/// and an id's key is its feature's first key plus the id.
///
/// It waits once, for the number of unique ids. The outputs are ready when `stream` is.
pub fn unique_indices(
    stream: &Stream,
    tables: &Tables,
    offsets: &Array,
    indices: &Array,
    options: Options,
) -> Result<Unique> {
    Ok(deduplicate(stream, None, tables, [offsets, indices], options, Verdict::Returned)?.0)
}

/// Deduplicates batches for one set of tables, in a workspace of its own.
pub struct Deduplicator {
    tables: Tables,
    workspace: Workspace,
}

impl Deduplicator {
    /// Makes room for batches of up to `max_ids` on `stream`'s device. A larger batch makes the
    /// workspace grow, unless a graph is being captured.
    pub fn new(stream: &Stream, tables: Tables, max_ids: usize) -> Result<Self> {
        let mut workspace = Workspace::default();
        let bases = tables.hash_size_cumsum.view("hash_size_cumsum", stream.device())?;
        let group_starts = tables.hash_size_offsets.view("hash_size_offsets", stream.device())?;
        raw::reserve(stream, &mut workspace, [bases, group_starts], max_ids)?;
        Ok(Self { tables, workspace })
    }

    /// As [`unique_indices`].
    pub fn unique_indices(
        &mut self,
        stream: &Stream,
        offsets: &Array,
        indices: &Array,
        options: Options,
    ) -> Result<Unique> {
        let workspace = Some(&mut self.workspace);
        Ok(deduplicate(stream, workspace, &self.tables, [offsets, indices], options, Verdict::Returned)?.0)
    }

    /// As [`unique_indices`], but the host never waits, so it can be captured in a graph.
    pub fn enqueue(&mut self, stream: &Stream, offsets: &Array, indices: &Array, options: Options) -> Result<Enqueued> {
        let workspace = Some(&mut self.workspace);
        let (padded, status) =
            deduplicate(stream, workspace, &self.tables, [offsets, indices], options, Verdict::LeftOnDevice)?;
        Ok(Enqueued { padded, status: status.expect("a status was asked for") })
    }

    /// The device memory that it holds.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }
}

impl fmt::Debug for Deduplicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deduplicator").field("tables", &self.tables).finish_non_exhaustive()
    }
}

/// What [`Deduplicator::enqueue`] leaves on the device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Enqueued {
    /// `unique`, `counts` and `features` are as long as the indices, and padded with 0, 0 and -1.
    /// After bad input they are all padding, and the other arrays are zeros.
    pub padded: Unique,
    /// `i64` words. The first is the number of unique ids; the second is 0 unless the input was bad.
    pub status: Array,
}

impl Enqueued {
    /// Waits for `stream`, and returns the number of unique ids or what was wrong with the input.
    pub fn count(&self, stream: &Stream) -> Result<usize> {
        read_status(&self.status.to_vec(stream)?)
    }
}

fn deduplicate(
    stream: &Stream,
    workspace: Option<&mut Workspace>,
    tables: &Tables,
    [offsets, indices]: [&Array; 2],
    options: Options,
    verdict: Verdict,
) -> Result<(Unique, Option<Array>)> {
    let device = stream.device();
    let inputs = UniqueInputs {
        hash_size_cumsum: tables.hash_size_cumsum.view("hash_size_cumsum", device)?,
        hash_size_offsets: tables.hash_size_offsets.view("hash_size_offsets", device)?,
        offsets: offsets.view("offsets", device)?,
        indices: indices.view("indices", device)?,
    };
    let arrays = [&tables.hash_size_cumsum, &tables.hash_size_offsets, offsets, indices];
    // SAFETY: the views are of these arrays, which do not change, and which `run` holds with the outputs.
    let (len, mut outputs) = run(stream, &arrays, |allocate| unsafe {
        raw::unique_indices(stream, workspace, inputs, options, verdict, allocate)
    })?;
    let status = (verdict == Verdict::LeftOnDevice).then(&mut outputs);
    let found = Unique {
        lengths: outputs(),
        offsets: outputs(),
        unique: outputs().first(len)?,
        reverse: outputs(),
        counts: options.counts.then(|| outputs().first(len)).transpose()?,
        features: options.features.then(|| outputs().first(len)).transpose()?,
    };
    Ok((found, status))
}

/// FBGEMM's `jagged_hash_size_cumsum`: a table for each feature, just large enough for its ids.
///
/// It waits once, to learn whether the input was valid.
pub fn hash_size_cumsum(stream: &Stream, offsets: &Array, indices: &Array, batch_size: usize) -> Result<Tables> {
    let views = (offsets.view("offsets", stream.device())?, indices.view("indices", stream.device())?);
    // SAFETY: the views are of these arrays, which do not change, and which `run` holds with the outputs.
    let ((), mut outputs) = run(stream, &[offsets, indices], |allocate| unsafe {
        raw::hash_size_cumsum(stream, views.0, views.1, batch_size, allocate)
    })?;
    Ok(Tables { hash_size_cumsum: outputs(), hash_size_offsets: outputs() })
}

/// FBGEMM's `jagged_acc_weights_and_counts`: for each unique id, the sum of its weights and then its
/// count, as `f32`.
///
/// A count is exact, and rounded once. A sum of `n` weights is within `n * 2^-24` times the sum of
/// their magnitudes, and on a GPU its last bits may differ from run to run. It waits once, to learn
/// whether `reverse` was in range.
pub fn acc_weights_and_counts(stream: &Stream, weights: &Array, reverse: &Array, num_unique: usize) -> Result<Array> {
    let views = (weights.view("weights", stream.device())?, reverse.view("reverse", stream.device())?);
    // SAFETY: the views are of these arrays, which do not change, and which `run` holds with the outputs.
    let ((), mut outputs) = run(stream, &[weights, reverse], |allocate| unsafe {
        raw::acc_weights_and_counts(stream, views.0, views.1, num_unique, allocate)
    })?;
    Ok(outputs())
}

/// Runs `operator` once its inputs are written, and keeps its arrays until the stream has passed it.
/// The function that it returns gives one output after another.
fn run<T, F>(stream: &Stream, inputs: &[&Array], operator: F) -> Result<(T, impl FnMut() -> Array + use<T, F>)>
where
    F: FnOnce(Allocate) -> Result<T>,
{
    // Asking refuses a GPU in a forked child, before any lock that the fork may have left held.
    let (device, capturing) = (stream.device(), stream.is_capturing()?);
    inputs.iter().try_for_each(|input| input.order_before(stream))?;
    let mut outputs = Vec::new();
    let result = operator(&mut |element, len| {
        // Freeing an allocation would wait for the GPU; scratch memory is reused instead.
        let bytes = len * element.bytes();
        let buffer = if device.is_cpu() { device.allocate(bytes) } else { scratch(device, bytes) }?;
        let address = buffer.address();
        // SAFETY: only this operator writes it, and its readers wait for `written`.
        outputs.push(unsafe { Array::from_buffer(buffer, element) }?);
        Ok(address)
    });
    stream.hold(inputs.iter().copied().chain(&outputs).cloned().collect::<Vec<_>>())?;
    let result = result?;
    let written = (!capturing).then(|| stream.record()).transpose()?;
    outputs.iter_mut().for_each(|output| output.written = written.clone());
    let mut outputs = outputs.into_iter();
    Ok((result, move || outputs.next().expect("the operator allocated it")))
}
