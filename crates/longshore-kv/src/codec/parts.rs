//! Rows that a pool keeps in two parts: their codes, which stay aligned, and their *extras*, which are the rest.

use crate::describe::{Place, Rows, Sides, Strand, Strip, strands};
use crate::error::TransferError;

/// One span, in one direction. The pool's `Rows` describe the codes, and a strand's `segment_stride` there leads
/// to the extras.
#[derive(Clone, Copy)]
pub(super) struct Parts {
    /// Of the values that are coded together.
    pub raw_bytes: usize,
    /// Of their codes, and of their extras.
    pub bytes: [usize; 2],
    /// From the span's codes, in each page.
    pub to_extras: isize,
    pub saves: bool,
}

impl Parts {
    /// What `sides` has for the pool, and for the cache.
    pub fn pool_and_cache<T>(&self, sides: Sides<T>) -> (T, T) {
        if self.saves { (sides.dst, sides.src) } else { (sides.src, sides.dst) }
    }

    /// Where the extras lie, given where the codes do, of rows with `count` of each.
    pub fn extras(&self, codes: Place, count: u64) -> Place {
        let slot_stride = if codes.page_slots > 0 { count * self.bytes[1] as u64 } else { codes.slot_stride };
        Place { base: codes.base.wrapping_add(codes.segment_stride), slot_stride, segment_stride: 0, ..codes }
    }

    pub fn strands(&self, rows: Sides<&Rows>, name: &str) -> Result<Vec<Strand>, TransferError> {
        let (pool, cache) = self.pool_and_cache(rows);
        let (own, pool) = (strands(Sides { dst: cache, src: cache }, name)?[0], Place::new(pool, self.to_extras));
        Ok(vec![if self.saves { Strand { dst: pool, ..own } } else { Strand { src: pool, ..own } }])
    }

    pub fn link_bytes(&self, bytes: u64) -> u64 {
        bytes / self.raw_bytes as u64 * (self.bytes[0] + self.bytes[1]) as u64
    }

    pub fn strips(&self, rows: &Rows, buffer: usize) -> Option<[Strip; 2]> {
        let (codes, count) = (Strip::of(rows, buffer)?, (rows.row_bytes() / self.bytes[0]) as u64);
        let place = self.extras(Place::new(rows, self.to_extras), count);
        Some([codes, Strip { place, width: count * self.bytes[1] as u64, ..codes }])
    }
}
