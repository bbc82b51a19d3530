//! Strips: rows as the copy engine sees them.

use super::{Place, Rows};

/// A run of `width` bytes that every slot has in one buffer: a row, or several rows side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Strip {
    /// Its buffer, as the number of a pair in the route that has it. Strips of one host buffer name the same pair.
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

    /// The most slots that are evenly spaced.
    pub fn longest_run(&self) -> u64 {
        self.rest_of_page(0)
    }

    /// The most slots that are one run of bytes.
    pub fn longest_plain_copy(&self) -> u64 {
        if self.is_gapless() { self.longest_run() } else { 1 }
    }

    /// The slots from this one to the end of its page.
    pub fn rest_of_page(&self, slot: u64) -> u64 {
        slot.checked_rem(self.place.page_slots).map_or(u64::MAX, |within| self.place.page_slots - within)
    }

    /// The same bytes with a page of `page_slots` as the slot, if such a page is one run of bytes.
    pub fn by_page(&self, page_slots: u64) -> Option<Self> {
        let place = Place { slot_stride: self.place.page_stride, page_slots: 0, page_stride: 0, ..self.place };
        let width = self.width.checked_mul(page_slots)?;
        let is_apart = i64::try_from(place.slot_stride).is_ok() && place.slot_stride >= width;
        (self.place.page_slots == page_slots && self.is_gapless() && is_apart).then_some(Self { place, width, ..*self })
    }
}
