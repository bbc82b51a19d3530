//! Moving rows with the CPU's cores.

use std::ops::Range;

use longshore_runtime::internal::parallel;
use longshore_runtime::{Device, EventOptions, Result, Stream};
use rayon::prelude::*;

use crate::codec::Overflow;
use crate::describe::Sides;
use crate::plan::Carrier;
use crate::route::Route;
use crate::transfer::Queued;

/// Less than this is not worth waking another core for.
const TASK_BYTES: u64 = 256 << 10;

/// The slots that are copied for one strand before the next. Enough to stream through a page of one
/// buffer, and few enough that slots which hold many strands stay in the TLB.
const BATCH_SLOTS: usize = 32;

/// # Safety
/// The route lies in host memory, and every index is one of its slots.
pub(crate) unsafe fn run(route: &Route, layers: &[Range<usize>], slots: Sides<&[i64]>) -> Result<Queued> {
    let (clock, timed) = (Stream::new(Device::cpu())?, EventOptions::default().timed());
    let start = clock.record_with(timed)?;

    let mut strands = Vec::new();
    for pairs in layers.iter().map(|layers| route.geometry.pairs_of(layers)) {
        for class in &route.table.classes {
            strands.extend(class.strands_of(&pairs).0.iter().map(|strand| (class, strand)));
        }
    }
    let batches = slots.dst.len().div_ceil(BATCH_SLOTS) * strands.len();
    let move_batch = |batch: usize| -> u64 {
        let ((class, strand), first) = (strands[batch % strands.len()], batch / strands.len() * BATCH_SLOTS);
        let rows = slots.dst[first..].iter().zip(&slots.src[first..]).take(BATCH_SLOTS);
        let rows = rows.map(|(&dst, &src)| Sides { dst: dst as u64, src: src as u64 });
        // SAFETY: the route keeps its rows alive, and the caller vouches for both slots.
        rows.map(|slots| unsafe { class.coder.move_row(strand, class.variant.unit, slots) }).sum()
    };
    let row_bytes: u64 = strands.iter().map(|(class, strand)| strand.columns * class.variant.unit).sum();
    let overflow = match (row_bytes.saturating_mul(slots.dst.len() as u64) / TASK_BYTES) as usize {
        0 | 1 => (0..batches).map(move_batch).sum(),
        tasks => parallel(|| (0..batches).into_par_iter().with_min_len(batches / tasks).map(move_batch).sum())?,
    };

    let end = clock.record_with(timed)?;
    let arrivals = layers.iter().map(|range| (range.clone(), end.clone())).collect();
    Ok(Queued { start, arrivals, end, faults: None, overflow: Overflow::Counted(overflow), carrier: Carrier::Cpu })
}
