//! Copying rows with the CPU's cores.

use std::ops::Range;

use longshore_runtime::internal::parallel;
use longshore_runtime::{Device, EventOptions, Result, Stream};
use rayon::prelude::*;

use crate::strand::Strand;
use crate::transfer::Sent;

/// Less than this is not worth waking another core for.
const TASK_BYTES: u64 = 256 << 10;

/// The slots that are copied for one strand before the next. Enough to stream through a page of one
/// buffer, and few enough that slots which hold many strands stay in the TLB.
const TILE_SLOTS: usize = 32;

/// # Safety
/// The strands lie in host memory that is alive, and every index is one of their slots.
pub(crate) unsafe fn send(strands: &[Strand], dst: &[i64], src: &[i64], layers: &[Range<usize>]) -> Result<Sent> {
    let (clock, timed) = (Stream::new(Device::cpu())?, EventOptions::default().timed());
    let start = clock.record_with(timed)?;

    let tiles = dst.len().div_ceil(TILE_SLOTS) * strands.len();
    let copy_tile = |tile: usize| {
        let (strand, first) = (&strands[tile % strands.len()], tile / strands.len() * TILE_SLOTS);
        for (&dst, &src) in dst[first..].iter().zip(&src[first..]).take(TILE_SLOTS) {
            // SAFETY: the caller vouches for both slots.
            unsafe { copy_row(strand, dst as u64, src as u64) };
        }
    };
    let bytes = strands.iter().map(Strand::row_bytes).sum::<u64>().saturating_mul(dst.len() as u64);
    match (bytes / TASK_BYTES) as usize {
        0 | 1 => (0..tiles).for_each(copy_tile),
        tasks => parallel(|| (0..tiles).into_par_iter().with_min_len(tiles / tasks).for_each(copy_tile))?,
    }

    let end = clock.record_with(timed)?;
    let arrivals = layers.iter().map(|range| (range.clone(), end.clone())).collect();
    Ok(Sent { start, arrivals, end, faults: None })
}

/// # Safety
/// As [`send`].
unsafe fn copy_row(strand: &Strand, dst_slot: u64, src_slot: u64) {
    let (mut dst, mut src) = (strand.dst.row(dst_slot), strand.src.row(src_slot));
    for _ in 0..strand.segments {
        // SAFETY: each segment of a valid slot lies in its buffer. The two may overlap.
        unsafe { std::ptr::copy(src as *const u8, dst as *mut u8, strand.segment_bytes as usize) };
        (dst, src) = (dst.wrapping_add(strand.dst.segment_stride), src.wrapping_add(strand.src.segment_stride));
    }
}
