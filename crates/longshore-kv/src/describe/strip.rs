//! Strips: rows as the copy engine sees them.

use super::{Place, Rows};

/// A run of `width` bytes that every slot has in one buffer: a row, or several rows side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Strip {
    /// The first pair in its route that has the same buffer on this side.
    pub buffer: usize,
    /// By the addresses that the buffer was allocated under.
    pub place: Place,
    pub width: u64,
    /// A code may want room in staging memory for bytes that it moves by itself.
    pub is_copied: bool,
}

impl Strip {
    /// `None` unless each row is one run of bytes, and the slots follow each other without overlap.
    pub fn of(rows: &Rows, buffer: usize) -> Option<Self> {
        let (place, width) = (Place::new(rows, 0), rows.row_bytes() as u64);
        let is_apart = place.slot_stride as i64 >= width as i64;
        (rows.layout.axes()?.len() == 1 && is_apart).then_some(Self { buffer, place, width, is_copied: true })
    }

    /// Whether slots that follow each other, within a page, are one run of bytes.
    pub fn is_gapless(&self) -> bool {
        self.width == self.place.slot_stride
    }
}
