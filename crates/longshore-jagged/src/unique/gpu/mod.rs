//! On a GPU. `kernels/unique.cuh` outlines the method.

mod args;
mod kernels;
mod layout;

use longshore_runtime::internal::{fill, interrupt, upload_to};
use longshore_runtime::{Buffer, Result, Stream};

use self::args::Args;
use self::kernels::{Kernels, Variant};
use self::layout::{Layout, Sort};
use super::raw::{UniqueJob, Verdict};
use crate::array::{Element, View};
use crate::fault::{STATUS_WORDS, read_status};
use crate::gpu::Workspace;
use crate::output::{Allocate, Output};

pub fn reserve(
    stream: &Stream,
    workspace: &mut Workspace,
    index: Element,
    features: usize,
    ids: usize,
    allocate: Allocate,
) -> Result<()> {
    let kernels = Kernels::of(stream.device(), Variant { index, offset: index, base: index, uneven: false });
    kernels.unique_steps().iter().try_for_each(|step| step.compile(stream.device()).map(drop))?;
    kernels.sort_steps().iter().try_for_each(|step| step.compile(stream.device()).map(drop))?;
    let lease = workspace.lease(stream, Layout::bytes(features, ids), true, allocate)?;
    // A capture cannot wait for work from before it.
    interrupt::synchronize(stream).map(|()| lease.finish())
}

/// # Safety
/// As [`super::raw::unique_indices`].
pub unsafe fn unique_indices(
    stream: &Stream,
    workspace: &mut Workspace,
    job: &UniqueJob,
    allocate: Allocate,
) -> Result<usize> {
    let UniqueJob { batch, options, .. } = job;
    let (index, ids, samples) = (batch.index(), batch.ids.len, batch.samples());
    let waits = job.verdict == Verdict::Returned;
    let mut lease = workspace.lease(stream, Layout::bytes(batch.features, ids), waits, allocate)?;
    let layout = Layout::new(lease.scratch, lease.zeros, batch.features, ids);
    if let Some(starts) = batch.first_samples.as_deref() {
        // SAFETY: the workspace has room for them, and the stream holds their source.
        unsafe {
            let place = Buffer::from_raw(stream.device(), layout.args.first_samples, size_of_val(starts), ())?;
            stream.hold(upload_to(stream, &place, starts)?)?;
        }
    }
    let args = Args {
        bases: job.bases.address,
        group_starts: job.group_starts.address,
        offsets: batch.offsets.address,
        ids: batch.ids.address,
        status: if waits {
            lease.mailbox.address_on_device
        } else {
            allocate(Output::Status, Element::I64, &[STATUS_WORDS])?
        },
        seed: fastrand::u64(..),
        sample_count: samples as u32,
        batch_size: batch.batch_size as u32,
        ranks: if options.unsorted { 0 } else { layout.args.ranks },
        padded: u32::from(!waits),
        ..layout.args
    };
    let uneven = batch.first_samples.is_some();
    let variant = Variant { index, offset: batch.offsets.element, base: job.bases.element, uneven };
    let mut call = Call { stream, kernels: Kernels::of(stream.device(), variant), layout, args, ids, samples };
    lease.mailbox.clear();
    call.count()?;

    call.args.out_lengths = allocate(Output::Lengths, variant.offset, &[samples])?;
    call.args.out_offsets = allocate(Output::Offsets, variant.offset, &[samples + 1])?;
    call.args.out_unique = allocate(Output::Unique, index, &[ids])?;
    call.args.out_reverse = allocate(Output::Reverse, Element::I64, &[ids])?;
    call.write_outputs()?;
    call.args.out_counts = if options.counts { allocate(Output::Counts, index, &[ids])? } else { 0 };
    call.args.out_features = if options.features { allocate(Output::Features, index, &[ids])? } else { 0 };

    // A host that waits launches only what this batch needs. Otherwise idle kernels return at once.
    let (unique, hashed) = if waits {
        let status = lease.mailbox.receive(stream)?;
        (read_status(&status), status[STATUS_WORDS - 1] as usize)
    } else {
        (Ok(ids), ids)
    };
    if hashed > 0 {
        if !options.unsorted {
            call.sort(hashed)?;
        }
        call.follow()?;
    }
    if let Ok(unique) = unique
        && (options.counts || options.features)
    {
        call.tally(index, unique)?;
    }
    lease.record()?;
    lease.finish();
    unique
}

/// It exists only within [`unique_indices`], whose caller vouches for the inputs and outputs in
/// `args`. The rest of `args` is the leased workspace, laid out for this batch.
struct Call<'a> {
    stream: &'a Stream,
    kernels: &'a Kernels,
    layout: Layout,
    args: Args,
    ids: usize,
    samples: usize,
}

impl Call<'_> {
    /// Blocks for a pass whose length only the GPU may know: enough to fill it, or to cover the `most`
    /// that there can be.
    fn blocks(&self, per_multiprocessor: usize, most: usize) -> usize {
        most.min(per_multiprocessor * self.stream.device().properties().multiprocessors as usize)
    }

    /// Everything up to the number of unique ids. It needs no outputs.
    fn count(&self) -> Result<()> {
        let Self { stream, kernels: Kernels { plan, mark, count, .. }, args, .. } = self;
        let cells = args.cell_capacity as usize;
        let sweepers = self.blocks(2, plan.tiles(cells));
        // SAFETY: see `Call`.
        unsafe {
            plan.launch(stream, 1 + sweepers, &Args { sweepers: sweepers as u32, ..*args })?;
            mark.launch(stream, mark.tiles(self.ids) + mark.tiles(self.samples + 1), args)?;
            count.launch(stream, self.blocks(4, count.tiles(cells)), args)
        }
    }

    fn write_outputs(&self) -> Result<()> {
        let write = &self.kernels.write_outputs;
        let sweepers = self.blocks(8, write.tiles(self.args.cell_capacity as usize));
        let blocks = sweepers + write.tiles(self.ids) + write.tiles(self.samples + 1);
        // SAFETY: see `Call`.
        unsafe { write.launch(self.stream, blocks, &Args { sweepers: sweepers as u32, ..self.args }) }
    }

    fn sort(&self, most_keys: usize) -> Result<()> {
        let Self {
            stream, kernels: Kernels { sort_top, sort_bucket, sort_scan, sort_scatter, sort_place, .. }, ..
        } = self;
        let Sort { top: (top, top_keys), levels } = self.layout.sort(self.args, most_keys);
        // A block of `sort_top` takes 32 keys. It also clears the counters.
        let top_blocks = top_keys.div_ceil(32).max(sort_top.tiles(top.counter_count as usize));
        // SAFETY: see `Call`.
        unsafe {
            sort_top.launch(stream, self.blocks(4, top_blocks), &top)?;
            for (args, keys, buckets) in levels {
                sort_bucket.launch(stream, self.blocks(2, sort_bucket.tiles(keys)), &args)?;
                sort_scan.launch(stream, self.blocks(4, sort_scan.tiles(buckets)), &args)?;
                sort_scatter.launch(stream, self.blocks(32, sort_scatter.tiles(keys)), &args)?;
                sort_place.launch(stream, self.blocks(32, sort_place.tiles(keys)), &args)?;
            }
        }
        Ok(())
    }

    fn follow(&self) -> Result<()> {
        let follow = &self.kernels.follow;
        // SAFETY: see `Call`.
        unsafe { follow.launch(self.stream, self.blocks(16, follow.tiles(self.ids)), &self.args) }
    }

    fn tally(&self, element: Element, len: usize) -> Result<()> {
        let Self { stream, kernels: Kernels { tally, .. }, args, .. } = self;
        // SAFETY: see `Call`; both outputs have room for as many entries as there are ids.
        unsafe {
            for (address, byte) in [(args.out_counts, 0), (args.out_features, 0xff)] {
                if address != 0 {
                    fill(stream, &View { address, len, element }.as_buffer(stream.device())?, byte)?;
                }
            }
            tally.launch(stream, tally.tiles(self.ids), args)
        }
    }
}
