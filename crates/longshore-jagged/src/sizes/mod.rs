//! `hash_size_cumsum`.

mod cpu;
mod gpu;

use longshore_runtime::{Result, Stream};

use crate::array::View;
use crate::batch::Batch;
use crate::call::run;
use crate::cpu::on_cpu;
use crate::gpu::Workspace;
use crate::output::{Allocate, Output};
use crate::{Array, Tables};

/// FBGEMM's `jagged_hash_size_cumsum`: a table for each feature, just large enough for its ids.
///
/// It waits once, to learn whether the input was valid.
pub fn hash_size_cumsum(stream: &Stream, offsets: &Array, indices: &Array, batch_size: usize) -> Result<Tables> {
    let views = (offsets.view("offsets", stream.device())?, indices.view("indices", stream.device())?);
    // SAFETY: the views are of these arrays, which do not change, and which `run` holds with the outputs.
    let ((), mut outputs) =
        run(stream, &[offsets, indices], |allocate| unsafe { raw(stream, views.0, views.1, batch_size, allocate) })?;
    Ok(Tables {
        hash_size_cumsum: outputs.take(Output::HashSizeCumsum),
        hash_size_offsets: outputs.take(Output::HashSizeOffsets),
    })
}

/// [`hash_size_cumsum`] on borrowed memory. It makes `HashSizeCumsum` and `HashSizeOffsets`.
///
/// # Safety
/// As [`crate::internal`] says.
pub unsafe fn raw(stream: &Stream, offsets: View, indices: View, batch_size: usize, allocate: Allocate) -> Result<()> {
    let batch = Batch::of_size(offsets, indices, batch_size)?;
    // SAFETY: the caller vouches for the memory.
    unsafe {
        if stream.device().is_cpu() {
            return on_cpu(|| cpu::hash_size_cumsum(&batch, allocate));
        }
        Workspace::borrow(stream, |workspace| gpu::hash_size_cumsum(stream, workspace, &batch, allocate))
    }
}
