//! The launches of `hash_size_cumsum`.

use longshore_runtime::{Result, Stream};

use super::Workspace;
use super::args::SizeArgs;
use super::kernels::Kernels;
use crate::batch::Batch;
use crate::cpu;
use crate::raw::Allocate;

/// # Safety
/// As [`crate::raw::hash_size_cumsum`].
pub unsafe fn hash_size_cumsum(
    stream: &Stream,
    workspace: &mut Workspace,
    batch: &Batch,
    allocate: Allocate,
) -> Result<()> {
    let Kernels { sizes_find, sizes_sum, .. } = Kernels::of(stream.device(), batch.index());
    let mut lease = workspace.lease(stream, (0, 8 * (batch.features + 1)), true)?;
    let tiles = sizes_find.tiles(batch.ids.len);
    let run = tiles.div_ceil(8 * stream.device().properties().multiprocessors as usize).max(1);
    let mut args = SizeArgs {
        offsets: batch.offsets.address,
        ids: batch.ids.address,
        verdict: lease.mailbox.address_on_device,
        sizes: lease.zeros,
        id_count: batch.ids.len as u32,
        feature_count: batch.features as u32,
        batch_size: batch.batch_size as u32,
        run: run as u32,
        ..SizeArgs::default()
    };
    lease.mailbox.clear();
    // SAFETY: the caller vouches for the inputs and outputs, and the rest is leased.
    unsafe {
        sizes_find.launch(stream, tiles.div_ceil(run) + sizes_find.tiles(batch.samples()), &args)?;
        args.out_bases = allocate(batch.index(), batch.features + 1)?;
        args.out_groups = allocate(batch.index(), batch.features + 1)?;
        sizes_sum.launch(stream, 1, &args)?;
    }
    lease.record()?;
    let valid = lease.mailbox.receive(stream)?[0] == 0;
    lease.finish();
    // SAFETY: the caller vouches for the inputs.
    if valid { Ok(()) } else { Err(unsafe { cpu::explain_sizes(stream, batch) }) }
}
