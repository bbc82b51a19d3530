//! On a GPU.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{Result, Stream};

use super::cpu;
use crate::Element;
use crate::batch::Batch;
use crate::gpu::{Step, Workspace, step, type_name, variant};
use crate::output::{Allocate, Output};

/// `SizeArgs` in `sizes.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct SizeArgs {
    offsets: u64,
    ids: u64,
    out_bases: u64,
    out_groups: u64,
    verdict: u64,
    sizes: u64,
    id_count: u32,
    feature_count: u32,
    batch_size: u32,
    run: u32,
}

fn kernels((index, offset): (Element, Element)) -> [Step<SizeArgs>; 2] {
    [step!("sizes_find", ["offsets.cuh", "sizes.cuh"], index, 256, 4), step!("sizes_sum", ["sizes.cuh"], index, 512, 1)]
        .map(|step| step.define("OFFSET", type_name(offset)))
}

/// # Safety
/// As [`super::raw`].
pub unsafe fn hash_size_cumsum(
    stream: &Stream,
    workspace: &mut Workspace,
    batch: &Batch,
    allocate: Allocate,
) -> Result<()> {
    let [sizes_find, sizes_sum] = variant(stream.device(), (batch.index(), batch.offsets.element), kernels);
    let mut lease = workspace.lease(stream, (0, 8 * (batch.features + 1)), true, allocate)?;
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
        args.out_bases = allocate(Output::HashSizeCumsum, batch.index(), &[batch.features + 1])?;
        args.out_groups = allocate(Output::HashSizeOffsets, batch.index(), &[batch.features + 1])?;
        sizes_sum.launch(stream, 1, &args)?;
    }
    lease.record()?;
    let valid = lease.mailbox.receive(stream)?[0] == 0;
    lease.finish();
    // SAFETY: the caller vouches for the inputs.
    if valid { Ok(()) } else { Err(unsafe { cpu::explain_sizes(stream, batch) }) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_compiles_for_every_architecture() {
        [(Element::I32, Element::I64), (Element::I64, Element::I32)]
            .into_iter()
            .flat_map(kernels)
            .for_each(|step| step.compile_everywhere());
    }
}
