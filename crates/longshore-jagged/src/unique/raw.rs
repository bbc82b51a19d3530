//! `unique_indices` on borrowed memory: check the arguments, then go to the CPU or the GPU.

use longshore_runtime::{Result, Stream};

use super::{Options, cpu, gpu};
use crate::array::View;
use crate::batch::{self, Batch};
use crate::cpu::on_cpu;
use crate::gpu::Workspace;
use crate::output::Allocate;

/// The arguments of FBGEMM's `jagged_unique_indices`, and each feature's number of samples.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct UniqueInputs<'a> {
    pub hash_size_cumsum: View,
    pub hash_size_offsets: View,
    pub offsets: View,
    pub indices: View,
    pub batch_sizes: Option<&'a [usize]>,
}

/// Where the number of unique ids, or an error, goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// The host waits for it.
    Returned,
    /// Into `Status`. The other outputs are padded to their full length.
    LeftOnDevice,
}

/// Makes `Lengths`, `Offsets`, `Unique`, `Reverse`, and any `Counts` and `Features`. Returns how many entries of those
/// that go by unique id are to be used. Without a `workspace`, it borrows one of the device's.
///
/// # Safety
/// As [`crate::internal`] says.
pub unsafe fn unique_indices(
    stream: &Stream,
    workspace: Option<&mut Workspace>,
    inputs: UniqueInputs,
    options: Options,
    verdict: Verdict,
    allocate: Allocate,
) -> Result<usize> {
    let (bases, group_starts) = (inputs.hash_size_cumsum, inputs.hash_size_offsets);
    let batch = Batch::of_features(
        inputs.offsets,
        inputs.indices,
        batch::check_tables(bases, group_starts)?,
        inputs.batch_sizes,
    )?;
    let job = UniqueJob { bases, group_starts, batch, options, verdict };
    // SAFETY: the caller vouches for the memory.
    unsafe {
        match workspace {
            _ if stream.device().is_cpu() => on_cpu(|| cpu::unique_indices(&job, allocate)),
            Some(workspace) => gpu::unique_indices(stream, workspace, &job, allocate),
            None => Workspace::borrow(stream, |workspace| gpu::unique_indices(stream, workspace, &job, allocate)),
        }
    }
}

pub(crate) struct UniqueJob {
    pub bases: View,
    pub group_starts: View,
    pub batch: Batch,
    pub options: Options,
    pub verdict: Verdict,
}

/// Checks the tables' types and lengths, and makes room in `workspace` for batches of up to `ids`.
pub fn reserve(
    stream: &Stream,
    workspace: &mut Workspace,
    tables: [View; 2],
    ids: usize,
    allocate: Allocate,
) -> Result<()> {
    let features = batch::check_tables(tables[0], tables[1])?;
    batch::check_count("max_ids", ids, "ids")?;
    if stream.device().is_cpu() || ids == 0 {
        return Ok(());
    }
    gpu::reserve(stream, workspace, tables[0].element, features, ids, allocate)
}
