//! Where a format puts each buffer's rows: first the plain ones, in its layout, and then the coded ones' records.

use std::sync::Arc;

use crate::codec::{self, Codec};
use crate::describe::{Code, Format, Layout, RowLayout};

/// The size of the GPU's reads over the link. Reads that straddle two cost far more.
const LINE: usize = 256;

#[derive(Clone)]
pub(super) struct Codecs {
    pub saver: Arc<dyn Codec>,
    pub loader: Arc<dyn Codec>,
}

impl Codecs {
    pub fn plain() -> Self {
        Self { saver: codec::plain(), loader: codec::plain() }
    }
}

pub(super) struct Arrangement {
    /// For each buffer of each layer. Of a coded one, it says only where the records lie.
    pub places: Vec<(RowLayout, Codecs)>,
    pub bytes: usize,
}

impl Arrangement {
    /// `None` if it would be larger than any memory.
    pub fn of(format: &Format) -> Option<Self> {
        let (plain, coded): (Vec<_>, Vec<_>) = format.buffers().partition(|rows| rows.code == Code::Plain);
        let (plain, mut bytes) =
            arrange(format.layout, &Vec::from_iter(plain.iter().map(|rows| rows.bytes)), format.slots)?;
        let mut records = None;
        if let Some(first) = coded.first() {
            let row_bytes = coded.iter().try_fold(0usize, |sum, rows| sum.checked_add(rows.bytes))?;
            let (start, region) = (bytes.checked_next_multiple_of(LINE)?, first.code.region(row_bytes, format.slots)?);
            bytes = start.checked_add(region.bytes)?;
            records = Some((start, region));
        }

        let mut plain = plain.into_iter();
        let places = format.buffers().map(|rows| match records.as_ref().filter(|_| rows.code != Code::Plain) {
            None => Some((plain.next()?, Codecs::plain())),
            Some((start, region)) => {
                let place =
                    RowLayout::new(format.slots, rows.bytes).offset(*start).slot_stride(region.record_bytes as isize);
                Some((place, Codecs { saver: region.saver.clone(), loader: region.loader.clone() }))
            }
        });
        Some(Self { places: places.collect::<Option<_>>()?, bytes })
    }
}

/// The place of each plain buffer's rows, and their bytes in all.
fn arrange(layout: Layout, row_bytes: &[usize], slots: usize) -> Option<(Vec<RowLayout>, usize)> {
    // A row is as aligned as its width allows, so that an odd row does not slow its neighbours.
    let alignment = |width: usize| 1usize << (width | 16).trailing_zeros();
    let (mut layouts, mut end) = (Vec::new(), 0usize);
    for &width in row_bytes {
        let (start, len) = match layout {
            Layout::PageFirst => (end.checked_next_multiple_of(alignment(width))?, width),
            Layout::LayerFirst => (end.checked_next_multiple_of(LINE)?, width.checked_mul(slots)?),
        };
        layouts.push(RowLayout::new(slots, width).offset(start));
        end = start.checked_add(len)?;
    }
    if layout == Layout::LayerFirst {
        return Some((layouts, end));
    }
    // Slots start on a line wherever that wastes under 7%.
    let widest = row_bytes.iter().map(|&width| alignment(width)).max().unwrap_or(1);
    let stride = end.checked_next_multiple_of(if end >= 16 * LINE { LINE } else { widest })?;
    let bytes = stride.checked_mul(slots).filter(|&bytes| isize::try_from(bytes).is_ok())?;
    Some((layouts.into_iter().map(|layout| layout.slot_stride(stride as isize)).collect(), bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(layout: Layout, row_bytes: &[usize]) -> (Vec<(usize, isize)>, usize) {
        let (layouts, bytes) = arrange(layout, row_bytes, 10).unwrap();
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
        assert!(arrange(Layout::PageFirst, &[4096], 1 << 60).is_none());
        assert!(arrange(Layout::LayerFirst, &[4096], 1 << 60).is_none());
    }
}
