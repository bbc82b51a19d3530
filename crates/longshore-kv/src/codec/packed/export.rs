//! A packed block is its slots' mantissas, nibbles and floors, and then the overflow of each tile that is wide.
//!
//! Any other tile's overflow is whatever an earlier row left there, so it must stay behind.

use longshore_runtime::internal::racy;

use super::tile::HIGHEST_FLOOR;
use super::{PART_BYTES, Parts};
use crate::codec::exporter::{Exporter, Writer, runs, scatter};
use crate::describe::Strip;

const OVERFLOW_BYTES: usize = PART_BYTES.overflow as usize;

/// Nearly all are narrow, and looking for the highest of many floors is quicker than looking at each.
fn has_wide(floors: &[u8]) -> bool {
    floors.iter().fold(0, |highest, &floor| floor.max(highest)) > HIGHEST_FLOOR
}

fn count_wide(floors: &[u8]) -> usize {
    if has_wide(floors) { floors.iter().filter(|&&floor| floor > HIGHEST_FLOOR).count() } else { 0 }
}

impl Parts<Strip> {
    fn record_bytes(&self) -> usize {
        (self.mantissas.width + self.nibbles.width + self.floors.width) as usize
    }

    /// The address and length of each wide tile's overflow, given the floors of `slots`.
    fn overflows(&self, slots: &[i64], floors: &[u8]) -> impl Iterator<Item = (u64, usize)> {
        let rows = slots.iter().zip(floors.chunks(self.floors.width as usize));
        rows.filter(|(_, floors)| has_wide(floors)).flat_map(|(&slot, floors)| {
            let addresses = (self.overflow.place.row(slot as u64)..).step_by(OVERFLOW_BYTES);
            addresses.zip(floors).filter(|&(_, &floor)| floor > HIGHEST_FLOOR).map(|(at, _)| (at, OVERFLOW_BYTES))
        })
    }
}

impl Exporter for Parts<Strip> {
    unsafe fn measure(&self, slots: &[i64]) -> usize {
        let tiles = self.floors.width as usize;
        let mut floors = vec![0u8; slots.len() * tiles];
        for (own, &slot) in floors.chunks_mut(tiles).zip(slots) {
            // SAFETY: the floors lie in the pool, and are as many.
            unsafe { racy::copy(own.as_mut_ptr() as u64, self.floors.place.row(slot as u64), tiles) };
        }
        slots.len() * self.record_bytes() + count_wide(&floors) * OVERFLOW_BYTES
    }

    unsafe fn export(&self, slots: &[i64], block: &mut Writer<'_>) -> Option<()> {
        // SAFETY: every part of every tile lies in the pool.
        unsafe {
            block.gather(runs(&self.mantissas, slots))?;
            block.gather(runs(&self.nibbles, slots))?;
            let floors = block.gather(runs(&self.floors, slots))?;
            block.gather(self.overflows(slots, floors)).map(drop)
        }
    }

    fn check(&self, count: usize, data: &[u8]) -> Option<usize> {
        let records = count * self.record_bytes();
        let floors = data.get(records - count * self.floors.width as usize..records)?;
        data.get(..records + count_wide(floors) * OVERFLOW_BYTES).map(<[u8]>::len)
    }

    unsafe fn import(&self, slots: &[i64], mut block: &[u8]) {
        // SAFETY: as above.
        unsafe {
            scatter(runs(&self.mantissas, slots), &mut block);
            scatter(runs(&self.nibbles, slots), &mut block);
            let floors = scatter(runs(&self.floors, slots), &mut block);
            scatter(self.overflows(slots, floors), &mut block);
        }
    }
}
