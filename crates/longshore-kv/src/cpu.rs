//! Copying rows with the CPU's cores.

use std::ops::Range;

use longshore_runtime::internal::parallel;
use longshore_runtime::{Device, EventOptions, Result, Stream};
use rayon::prelude::*;

use crate::packing::{Packing, pack_row, unpack_row};
use crate::route::Leg;
use crate::strand::Strand;
use crate::transfer::{Sent, WideTiles};

/// Less than this is not worth waking another core for.
const TASK_BYTES: u64 = 256 << 10;

/// The slots that are copied for one strand before the next. Enough to stream through a page of one
/// buffer, and few enough that slots which hold many strands stay in the TLB.
const BATCH_SLOTS: usize = 32;

/// # Safety
/// The legs lie in host memory that is alive, and every index is one of their slots.
pub(crate) unsafe fn send(legs: &[&Leg], dst: &[i64], src: &[i64], layers: &[Range<usize>]) -> Result<Sent> {
    let (clock, timed) = (Stream::new(Device::cpu())?, EventOptions::default().timed());
    let start = clock.record_with(timed)?;

    let batches = dst.len().div_ceil(BATCH_SLOTS) * legs.len();
    let move_batch = |batch: usize| -> u64 {
        let (leg, first) = (legs[batch % legs.len()], batch / legs.len() * BATCH_SLOTS);
        let slots = dst[first..].iter().zip(&src[first..]).take(BATCH_SLOTS);
        // SAFETY: the caller vouches for both slots.
        slots.map(|(&dst, &src)| unsafe { move_row(leg, dst as u64, src as u64) }).sum()
    };
    let bytes = legs.iter().map(|leg| leg.strand.row_bytes()).sum::<u64>().saturating_mul(dst.len() as u64);
    let wide_tiles = match (bytes / TASK_BYTES) as usize {
        0 | 1 => (0..batches).map(move_batch).sum(),
        tasks => parallel(|| (0..batches).into_par_iter().with_min_len(batches / tasks).map(move_batch).sum())?,
    };

    let end = clock.record_with(timed)?;
    let arrivals = layers.iter().map(|range| (range.clone(), end.clone())).collect();
    Ok(Sent { start, arrivals, end, faults: None, wide_tiles: WideTiles::Counted(wide_tiles) })
}

/// Returns how many of the row's tiles were wide, if it is packed.
///
/// # Safety
/// As [`send`].
unsafe fn move_row(leg: &Leg, dst_slot: u64, src_slot: u64) -> u64 {
    // SAFETY: only a pool's own rows are packed ones, and it pairs them with packable rows alone.
    unsafe {
        match leg.packing {
            Some(Packing { share, is_save: true }) => return pack_row(&leg.strand, share, dst_slot, src_slot),
            Some(Packing { share, is_save: false }) => return unpack_row(&leg.strand, share, dst_slot, src_slot),
            None => copy_row(&leg.strand, dst_slot, src_slot),
        }
    }
    0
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
