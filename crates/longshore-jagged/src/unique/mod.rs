//! `unique_indices`.

mod cpu;
mod gpu;
pub(crate) mod raw;

use std::fmt;

use longshore_runtime::{Result, Stream};

use self::raw::{UniqueInputs, Verdict};
use crate::call::{no_pool, run};
use crate::fault::read_status;
use crate::gpu::Workspace;
use crate::output::Output;
use crate::{Array, Tables};

/// What [`unique_indices`] gives beyond FBGEMM's results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub(crate) unsorted: bool,
    pub(crate) counts: bool,
    pub(crate) features: bool,
}

impl Options {
    /// Lets each table's unique ids come in any order, which is faster for very large tables. The
    /// tables stay in order.
    pub fn unsorted(self, unsorted: bool) -> Self {
        Self { unsorted, ..self }
    }

    /// Also says how often each unique id occurs.
    pub fn counts(self, counts: bool) -> Self {
        Self { counts, ..self }
    }

    /// Also gives the lowest feature that holds each unique id.
    pub fn features(self, features: bool) -> Self {
        Self { features, ..self }
    }
}

/// A batch without its repeats. `lengths` and `offsets` have the type of the batch's offsets, and the other arrays
/// but `reverse` that of its indices.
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
    Ok(deduplicate(stream, None, tables, [offsets, indices], None, options, Verdict::Returned)?.0)
}

/// As [`unique_indices`], where feature `t` has `batch_sizes[t]` samples, which follow those of the feature before.
pub fn unique_indices_with_batch_sizes(
    stream: &Stream,
    tables: &Tables,
    offsets: &Array,
    indices: &Array,
    batch_sizes: &[usize],
    options: Options,
) -> Result<Unique> {
    Ok(deduplicate(stream, None, tables, [offsets, indices], Some(batch_sizes), options, Verdict::Returned)?.0)
}

/// Deduplicates batches for one set of tables, in a workspace of its own.
pub struct Deduplicator {
    tables: Tables,
    batch_sizes: Option<Vec<usize>>,
    workspace: Workspace,
}

impl Deduplicator {
    /// Makes room for batches of up to `max_ids` on `stream`'s device. A larger batch makes the
    /// workspace grow, unless a graph is being captured.
    pub fn new(stream: &Stream, tables: Tables, max_ids: usize) -> Result<Self> {
        let mut workspace = Workspace::default();
        let bases = tables.hash_size_cumsum.view("hash_size_cumsum", stream.device())?;
        let group_starts = tables.hash_size_offsets.view("hash_size_offsets", stream.device())?;
        raw::reserve(stream, &mut workspace, [bases, group_starts], max_ids, &mut |_, _, _| Err(no_pool()))?;
        Ok(Self { tables, batch_sizes: None, workspace })
    }

    /// Gives each feature of the later batches this many samples, as [`unique_indices_with_batch_sizes`] does. With
    /// `None` all have the same number again.
    pub fn set_batch_sizes(&mut self, batch_sizes: Option<Vec<usize>>) {
        self.batch_sizes = batch_sizes;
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
        Ok(deduplicate(
            stream,
            workspace,
            &self.tables,
            [offsets, indices],
            self.batch_sizes.as_deref(),
            options,
            Verdict::Returned,
        )?
        .0)
    }

    /// As [`unique_indices`], but the host never waits, so it can be captured in a graph.
    pub fn enqueue(&mut self, stream: &Stream, offsets: &Array, indices: &Array, options: Options) -> Result<Enqueued> {
        let workspace = Some(&mut self.workspace);
        let (padded, status) = deduplicate(
            stream,
            workspace,
            &self.tables,
            [offsets, indices],
            self.batch_sizes.as_deref(),
            options,
            Verdict::LeftOnDevice,
        )?;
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
    batch_sizes: Option<&[usize]>,
    options: Options,
    verdict: Verdict,
) -> Result<(Unique, Option<Array>)> {
    let device = stream.device();
    let inputs = UniqueInputs {
        hash_size_cumsum: tables.hash_size_cumsum.view("hash_size_cumsum", device)?,
        hash_size_offsets: tables.hash_size_offsets.view("hash_size_offsets", device)?,
        offsets: offsets.view("offsets", device)?,
        indices: indices.view("indices", device)?,
        batch_sizes,
    };
    let arrays = [&tables.hash_size_cumsum, &tables.hash_size_offsets, offsets, indices];
    // SAFETY: the views are of these arrays, which do not change, and which `run` holds with the outputs.
    let (len, mut outputs) = run(stream, &arrays, |allocate| unsafe {
        raw::unique_indices(stream, workspace, inputs, options, verdict, allocate)
    })?;
    for (_, output) in outputs.0.iter_mut().filter(|(name, _)| name.goes_by_unique_id()) {
        *output = output.first(len)?;
    }
    let found = Unique {
        lengths: outputs.take(Output::Lengths),
        offsets: outputs.take(Output::Offsets),
        unique: outputs.take(Output::Unique),
        reverse: outputs.take(Output::Reverse),
        counts: outputs.optional(Output::Counts),
        features: outputs.optional(Output::Features),
    };
    Ok((found, outputs.optional(Output::Status)))
}
