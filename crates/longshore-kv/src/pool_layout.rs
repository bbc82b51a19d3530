//! Where a pool puts each buffer's rows.

use std::str::FromStr;

use longshore_runtime::{Error, Result};

use crate::RowLayout;
use crate::packing::{Format, Share, TILE_BYTES};
use crate::rows::Contents;

/// The size of the GPU's reads over the link. Reads that straddle two cost far more.
const LINE: usize = 256;

/// The order of a pool's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// A slot's rows of all layers lie together, so a page is one run. Saves are fastest this way.
    #[default]
    PageFirst,
    /// Each buffer of each layer lies by itself, as on the GPU.
    LayerFirst,
}

/// Reads `page_first` or `layer_first`.
impl FromStr for Layout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "page_first" => Ok(Self::PageFirst),
            "layer_first" => Ok(Self::LayerFirst),
            _ => Err(Error::invalid("layout", format!("expected \"page_first\" or \"layer_first\", found {text:?}"))),
        }
    }
}

impl Layout {
    /// As [`Self::arrange`] for the plain buffers, with the packed ones' records after them.
    pub(crate) fn arrange_with_packing(
        self,
        row_bytes: &[usize],
        is_packed: &[bool],
        slots: usize,
    ) -> Option<(Vec<(RowLayout, Contents)>, usize)> {
        let buffers = || row_bytes.iter().copied().zip(is_packed.iter().copied());
        let plain: Vec<_> = buffers().filter(|&(_, is_packed)| !is_packed).map(|(width, _)| width).collect();
        let (plain, plain_bytes) = self.arrange(&plain, slots)?;
        let raw_bytes =
            buffers().filter(|&(_, is_packed)| is_packed).try_fold(0usize, |sum, (width, _)| sum.checked_add(width))?;
        let (format, packed_bytes) = Format::new(raw_bytes, slots)?;
        let records = plain_bytes.checked_next_multiple_of(if raw_bytes > 0 { LINE } else { 1 })?;

        let (mut plain, mut first_tile) = (plain.into_iter(), 0);
        let place = |(width, is_packed): (usize, bool)| {
            if !is_packed {
                return Some((plain.next()?, Contents::Any));
            }
            let share = Share { format, first_tile };
            first_tile += width / TILE_BYTES;
            Some((
                RowLayout::new(slots, width).offset(records).slot_stride(format.record_bytes as isize),
                Contents::Packed(share),
            ))
        };
        Some((buffers().map(place).collect::<Option<_>>()?, records.checked_add(packed_bytes)?))
    }

    /// The place of each buffer's rows, and the pool's bytes. `None` if they overflow.
    fn arrange(self, row_bytes: &[usize], slots: usize) -> Option<(Vec<RowLayout>, usize)> {
        // A row is as aligned as its width allows, so that an odd row does not slow its neighbours.
        let alignment = |width: usize| 1usize << (width | 16).trailing_zeros();
        let (mut layouts, mut end) = (Vec::new(), 0usize);
        for &width in row_bytes {
            let (start, len) = match self {
                Self::PageFirst => (end.checked_next_multiple_of(alignment(width))?, width),
                Self::LayerFirst => (end.checked_next_multiple_of(LINE)?, width.checked_mul(slots)?),
            };
            layouts.push(RowLayout::new(slots, width).offset(start));
            end = start.checked_add(len)?;
        }
        if self == Self::LayerFirst {
            return Some((layouts, end));
        }
        // Slots start on a line wherever that wastes under 7%.
        let widest = row_bytes.iter().map(|&width| alignment(width)).max().unwrap_or(1);
        let stride = end.checked_next_multiple_of(if end >= 16 * LINE { LINE } else { widest })?;
        let bytes = stride.checked_mul(slots).filter(|&bytes| isize::try_from(bytes).is_ok())?;
        Some((layouts.into_iter().map(|layout| layout.slot_stride(stride as isize)).collect(), bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(layout: Layout, row_bytes: &[usize]) -> (Vec<(usize, isize)>, usize) {
        let (layouts, bytes) = layout.arrange(row_bytes, 10).unwrap();
        (layouts.iter().map(|layout| (layout.offset, layout.slots.stride)).collect(), bytes)
    }

    #[test]
    fn odd_rows_leave_their_neighbours_aligned() {
        assert_eq!(places(Layout::PageFirst, &[1, 32, 2]), (vec![(0, 64), (16, 64), (48, 64)], 640));
        assert_eq!(places(Layout::LayerFirst, &[1, 32, 2]), (vec![(0, 1), (256, 32), (768, 2)], 788));
    }

    #[test]
    fn wide_slots_start_on_a_line() {
        assert_eq!(places(Layout::PageFirst, &[656; 61]).1, 401_920);
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        assert!(Layout::PageFirst.arrange(&[4096], 1 << 60).is_none());
        assert!(Layout::LayerFirst.arrange(&[4096], 1 << 60).is_none());
    }
}
