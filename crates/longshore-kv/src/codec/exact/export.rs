//! Exported rows are their slots' codes, then their extras, and then each cell's blocks in turn.
//!
//! A block's name says where it lay in one pool, so the extras have zeros there.

use longshore_runtime::internal::racy;

use super::{BLOCK_BYTES, NAME_BYTES, ReserveCell};
use crate::codec::exporter::{Exporter, Writer, runs, scatter};
use crate::describe::{Cell, Strip};

pub(super) struct Records {
    pub cell: Cell,
    pub codes: Strip,
    pub extras: Strip,
    pub reserve: ReserveCell,
}

impl Records {
    fn bytes(&self, count: usize) -> usize {
        count * (self.codes.width + self.extras.width) as usize
    }

    fn count_blocks(&self, extras: &[u8]) -> usize {
        extras.chunks(self.cell.extra_bytes()).map(|extras| self.cell.marked_blocks(extras)).sum()
    }

    /// # Safety
    /// The pool has these slots.
    unsafe fn read_extras(&self, slots: &[i64]) -> Vec<u8> {
        let (mut extras, mut filled) = (vec![0; slots.len() * self.extras.width as usize], 0);
        for (address, bytes) in runs(&self.extras, slots) {
            // SAFETY: the run lies in the pool, and the runs add up to the vector.
            unsafe { racy::copy(extras[filled..].as_mut_ptr() as u64, address, bytes) };
            filled += bytes;
        }
        extras
    }
}

impl Exporter for Records {
    unsafe fn measure(&self, slots: &[i64]) -> usize {
        // SAFETY: the caller's conditions are the same.
        self.bytes(slots.len()) + self.count_blocks(&unsafe { self.read_extras(slots) }) * BLOCK_BYTES
    }

    unsafe fn export(&self, slots: &[i64], exported: &mut Writer<'_>) -> Option<()> {
        // SAFETY: as above.
        let (mut extras, mut blocks) = (unsafe { self.read_extras(slots) }, Vec::new());
        for extras in extras.chunks_mut(self.cell.extra_bytes()) {
            let count = self.cell.marked_blocks(extras);
            for name in extras.as_chunks_mut::<NAME_BYTES>().0.iter_mut().rev().take(count) {
                blocks.extend(self.reserve.opened().read(u32::from_le_bytes(std::mem::take(name))));
            }
        }
        let copies = [&extras, &blocks].map(|bytes| (bytes.as_ptr() as u64, bytes.len()));
        // SAFETY: the codes lie in the pool, and the rest in those vectors.
        unsafe { exported.gather(runs(&self.codes, slots).chain(copies)) }.map(drop)
    }

    fn check(&self, count: usize, data: &[u8]) -> Option<usize> {
        let extras = data.get(count * self.codes.width as usize..self.bytes(count))?;
        data.get(..self.bytes(count) + self.count_blocks(extras) * BLOCK_BYTES).map(<[u8]>::len)
    }

    fn reserve_bytes(&self, count: usize, exported: &[u8]) -> usize {
        exported.len() - self.bytes(count)
    }

    unsafe fn import(&self, slots: &[i64], mut exported: &[u8]) {
        // SAFETY: the runs lie in the pool.
        let extras = unsafe {
            scatter(runs(&self.codes, slots), &mut exported);
            scatter(runs(&self.extras, slots), &mut exported)
        };
        let mut blocks = exported.as_chunks().0.iter();
        for (&slot, row) in slots.iter().zip(extras.chunks(self.extras.width as usize)) {
            let addresses = (self.extras.place.row(slot as u64)..).step_by(self.cell.extra_bytes());
            for (address, extras) in addresses.zip(row.chunks(self.cell.extra_bytes())) {
                for (nth, block) in blocks.by_ref().take(self.cell.marked_blocks(extras)).enumerate() {
                    // SAFETY: the name lies in the cell's extras.
                    unsafe { self.reserve.opened().write(block, address + self.cell.name_at(nth) as u64) };
                }
            }
        }
    }
}
