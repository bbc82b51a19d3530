//! A plain block is each slot's row in turn, with its bytes in the row's own order.

use crate::codec::exporter::{Exporter, Strips, Writer, scatter};
use crate::describe::{Place, Rows, Strip};

pub(super) fn exporter(rows: &Rows) -> Box<dyn Exporter> {
    match Strip::of(rows, 0) {
        Some(strip) => Box::new(Strips(vec![strip])),
        None => Box::new(Scattered(rows.clone())),
    }
}

/// Rows in the caller's memory that are cut into segments, or whose slots run backwards.
struct Scattered(Rows);

impl Scattered {
    fn runs(&self, slots: &[i64]) -> impl Iterator<Item = (u64, usize)> {
        let (place, axes) = (Place::new(&self.0, 0), self.0.layout.axes().expect("segments divide their row"));
        let (bytes, segments) = (axes[0].count, self.0.row_bytes() / axes[0].count);
        let rows = slots.iter().map(move |&slot| place.row(slot as u64));
        rows.flat_map(move |row| (0..segments).map(move |segment| (row, segment))).map(move |(mut address, mut n)| {
            for axis in &axes[1..] {
                address = address.wrapping_add_signed((n % axis.count) as i64 * axis.stride as i64);
                n /= axis.count;
            }
            (address, bytes)
        })
    }
}

impl Exporter for Scattered {
    unsafe fn measure(&self, slots: &[i64]) -> usize {
        slots.len() * self.0.row_bytes()
    }

    unsafe fn export(&self, slots: &[i64], block: &mut Writer<'_>) -> Option<()> {
        // SAFETY: each segment of a valid slot lies in its buffer.
        unsafe { block.gather(self.runs(slots)) }.map(drop)
    }

    fn check(&self, count: usize, data: &[u8]) -> Option<usize> {
        data.get(..count * self.0.row_bytes()).map(<[u8]>::len)
    }

    unsafe fn import(&self, slots: &[i64], mut block: &[u8]) {
        // SAFETY: as above.
        unsafe { scatter(self.runs(slots), &mut block) };
    }
}
