//! The operators on borrowed memory: check the arguments, then go to the CPU or the GPU.
//!
//! # Safety
//! Every view, and all that `allocate` returns, is aligned memory of the stream's device that stays
//! valid until the stream has passed the call, even if it fails. Until then nothing else writes
//! it, and outputs overlap nothing.

use std::panic::{AssertUnwindSafe, catch_unwind};

use longshore_runtime::{Result, Stream};

use crate::array::{Element, View};
use crate::batch::{self, Batch};
use crate::gpu::{self, Workspace};
use crate::{Options, cpu};

/// Gives the address of a new output of this type and length. An operator asks for its outputs in
/// the order in which it returns them, and only once the GPU has something to do meanwhile.
pub type Allocate<'a> = &'a mut dyn FnMut(Element, usize) -> Result<u64>;

/// The arguments of FBGEMM's `jagged_unique_indices`.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct UniqueInputs {
    pub hash_size_cumsum: View,
    pub hash_size_offsets: View,
    pub offsets: View,
    pub indices: View,
}

/// Where the number of unique ids, or an error, goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// The host waits for it.
    Returned,
    /// Into a status, which comes before the other outputs. Those are padded to their full length.
    LeftOnDevice,
}

/// Outputs: lengths, offsets, unique ids, the reverse index, and any counts and features. Returns
/// how many entries of those that go by unique id are to be used. Without a `workspace`, it borrows
/// one of the device's.
///
/// # Safety
/// See the module.
pub unsafe fn unique_indices(
    stream: &Stream,
    workspace: Option<&mut Workspace>,
    inputs: UniqueInputs,
    options: Options,
    verdict: Verdict,
    allocate: Allocate,
) -> Result<usize> {
    let (bases, group_starts) = (inputs.hash_size_cumsum, inputs.hash_size_offsets);
    let batch = Batch::of_tables(bases, group_starts, inputs.offsets, inputs.indices)?;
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
pub fn reserve(stream: &Stream, workspace: &mut Workspace, tables: [View; 2], ids: usize) -> Result<()> {
    let features = batch::check_tables(tables[0], tables[1])?;
    batch::check_count("max_ids", ids, "ids")?;
    if stream.device().is_cpu() || ids == 0 {
        return Ok(());
    }
    gpu::reserve(stream, workspace, tables[0].element, features, ids)
}

/// Outputs: `hash_size_cumsum` and `hash_size_offsets`.
///
/// # Safety
/// See the module.
pub unsafe fn hash_size_cumsum(
    stream: &Stream,
    offsets: View,
    indices: View,
    batch_size: usize,
    allocate: Allocate,
) -> Result<()> {
    let batch = Batch::of_size(offsets, indices, batch_size)?;
    // SAFETY: the caller vouches for the memory.
    unsafe {
        if stream.device().is_cpu() {
            return on_cpu(|| cpu::hash_size_cumsum(&batch, allocate));
        }
        Workspace::borrow(stream, |workspace| gpu::hash_size_cumsum(stream, workspace, &batch, allocate))
    }
}

/// Output: a sum and a count for each unique id.
///
/// # Safety
/// See the module.
pub unsafe fn acc_weights_and_counts(
    stream: &Stream,
    weights: View,
    reverse: View,
    num_unique: usize,
    allocate: Allocate,
) -> Result<()> {
    batch::check_weights(weights, reverse, num_unique)?;
    let totals = View { address: allocate(Element::F32, 2 * num_unique)?, len: 2 * num_unique, element: Element::F32 };
    // SAFETY: the caller vouches for the memory.
    unsafe {
        if stream.device().is_cpu() {
            return on_cpu(|| cpu::acc_weights_and_counts(weights, reverse, totals));
        }
        Workspace::borrow(stream, |workspace| gpu::acc_weights_and_counts(stream, workspace, weights, reverse, totals))
    }
}

/// A Python thread can break the rule against writing the inputs, and must not meet a panic.
fn on_cpu<T>(operator: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(operator)).unwrap_or_else(|_| Err(cpu::changed_meanwhile()))
}
