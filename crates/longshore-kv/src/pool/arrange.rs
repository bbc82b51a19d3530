//! Where a format puts each span of each buffer's rows.

use std::cmp::Reverse;

use crate::codec::{Coders, Region, ReserveCell, ReserveSize};
use crate::describe::{Code, Codec, Format, LINE_BYTES, Layout, RowFormat, RowLayout, Span};

const LINE: usize = LINE_BYTES as usize;

/// What each page of a pool with no reserve keeps free at its end, for a checksum.
pub(super) const CHECKSUM_BYTES: usize = 16;

pub(super) struct Arrangement {
    /// For each span of each buffer. Of a packed one it says only where the records lie, and of a coded one where
    /// the codes do.
    pub places: Vec<(RowLayout, Coders)>,
    pub bytes: usize,
    /// For a pool with the exact code. It lies apart, and is not among the bytes.
    pub reserve: Option<(ReserveSize, ReserveCell)>,
}

impl Arrangement {
    /// `None` if it would be larger than any memory.
    pub fn of(format: &Format) -> Option<Self> {
        let arranged = if format.codec.is_some() { Self::in_whole_pages(format) } else { Self::by_layout(format) };
        arranged.filter(|arranged| isize::try_from(arranged.bytes).is_ok())
    }

    /// What a new pool takes.
    pub fn all_bytes(&self) -> usize {
        self.bytes + self.reserve.as_ref().map_or(0, |(size, _)| size.first_bytes())
    }

    /// First the plain rows, in the format's layout, and then the packed ones' records.
    fn by_layout(format: &Format) -> Option<Self> {
        let packed: Vec<_> = format.spans().filter(|span| span.code == Code::Packed).map(Span::bytes).collect();
        let (plain, mut bytes) = arrange_plain(format)?;
        let mut records = None;
        if !packed.is_empty() {
            let row_bytes = packed.into_iter().try_fold(0, usize::checked_add)?;
            let (start, region) = (bytes.checked_next_multiple_of(LINE)?, Region::new(row_bytes, format.slots)?);
            bytes = start.checked_add(region.bytes)?;
            records = Some((start, region));
        }

        let mut plain = plain.into_iter();
        let places = format.spans().map(|span| match records.as_ref().filter(|_| span.code == Code::Packed) {
            None => Some((plain.next()?, Coders::plain())),
            Some((start, region)) => {
                let place = RowLayout::new(format.slots, span.bytes()).offset(*start);
                Some((place.slot_stride(region.record_bytes as isize), region.coders.clone()))
            }
        });
        Some(Self { places: places.collect::<Option<_>>()?, bytes, reserve: None })
    }

    /// A page has all that its slots hold, band after band, so that a load's groups are runs of it. Within a band
    /// the best aligned runs come first, which leaves no gaps.
    pub fn in_whole_pages(format: &Format) -> Option<Self> {
        let widths = |span: &Span| match span.code {
            Code::Exact(cell) => cell.widths(span.bytes()).into(),
            Code::Lossy(tiling) => tiling.widths(span.bytes()).into(),
            _ => vec![span.bytes()],
        };
        let (mut starts, mut end) = (Vec::new(), 0usize);
        for band in format.bands() {
            let spans = band.iter().flatten().flat_map(|rows| &rows.spans);
            let runs: Vec<_> =
                spans.flat_map(widths).map(|width| width.checked_mul(format.page_slots)).collect::<Option<_>>()?;
            let mut order = Vec::from_iter(runs.into_iter().zip(starts.len()..));
            starts.resize(starts.len() + order.len(), 0);
            order.sort_by_key(|&(len, _)| Reverse(alignment(len)));
            for (len, n) in order {
                starts[n] = end.checked_next_multiple_of(alignment(len))?;
                end = starts[n].checked_add(len)?;
            }
        }
        // Pages start on a line wherever that wastes under 1%, or under 0.1% where a reserve has better use for it.
        let (checksum, lines) = if format.codec == Some(Codec::Exact) { (0, 1024) } else { (CHECKSUM_BYTES, 128) };
        let page = end.checked_add(checksum)?.checked_next_multiple_of(if end >= lines * LINE { LINE } else { 16 })?;

        let (mut starts, reserve) = (starts.into_iter(), ReserveCell::default());
        let places = format.spans().map(|span| {
            let start = starts.next()?;
            let coders = match span.code {
                Code::Exact(cell) => cell.coders(starts.next()?.wrapping_sub(start) as isize, &reserve),
                Code::Lossy(tiling) => tiling.coders(starts.next()?.wrapping_sub(start) as isize),
                _ => Coders::plain(),
            };
            Some((rows_in_pages(format, widths(span)[0], start, page as isize), coders))
        });
        let (places, bytes) =
            (places.collect::<Option<_>>()?, page.checked_mul(format.slots.div_ceil(format.page_slots))?);
        Some(Self { places, bytes, reserve: ReserveSize::of(format, bytes).map(|size| (size, reserve)) })
    }
}

/// The place of each plain buffer's rows, and their bytes in all.
fn arrange_plain(format: &Format) -> Option<(Vec<RowLayout>, usize)> {
    let Format { slots, page_slots, ref layers, .. } = *format;
    let plain_widths = |layers: &[Vec<RowFormat>]| {
        let spans = layers.iter().flatten().flat_map(|rows| &rows.spans);
        Vec::from_iter(spans.filter(|span| span.code == Code::Plain).map(Span::bytes))
    };
    // The widths of the buffers that share their pages.
    let blocks = match format.layout {
        Layout::LayerFirst => plain_widths(layers).into_iter().map(|width| vec![width]).collect(),
        Layout::PageMajor if page_slots == 1 => format.bands().map(plain_widths).collect(),
        Layout::PageFirst | Layout::PageMajor => vec![plain_widths(layers)],
    };

    let (mut places, mut end) = (Vec::new(), 0usize);
    for widths in blocks {
        let runs: Vec<_> = widths.iter().map(|width| width.checked_mul(page_slots)).collect::<Option<_>>()?;
        let (offsets, page_bytes) =
            if format.layout == Layout::LayerFirst { (vec![0], runs[0]) } else { side_by_side(&runs)? };
        let (start, stride) = (end.checked_next_multiple_of(LINE)?, isize::try_from(page_bytes).ok()?);
        end = start.checked_add(page_bytes.checked_mul(slots.div_ceil(page_slots))?)?;
        let rows = |(width, offset)| rows_in_pages(format, width, start + offset, stride);
        places.extend(widths.into_iter().zip(offsets).map(rows));
    }
    Some((places, end))
}

fn rows_in_pages(format: &Format, width: usize, offset: usize, page_stride: isize) -> RowLayout {
    let rows = RowLayout::new(format.slots, width).offset(offset);
    if format.page_slots > 1 { rows.pages(format.page_slots, page_stride) } else { rows.slot_stride(page_stride) }
}

/// A run is as aligned as its length allows, so that an odd one does not slow its neighbours.
fn alignment(len: usize) -> usize {
    1 << (len | 16).trailing_zeros()
}

/// Where each of these runs of bytes starts in a page, and the page's bytes.
fn side_by_side(runs: &[usize]) -> Option<(Vec<usize>, usize)> {
    let (mut offsets, mut end) = (Vec::new(), 0usize);
    for &len in runs {
        offsets.push(end.checked_next_multiple_of(alignment(len))?);
        end = offsets[offsets.len() - 1].checked_add(len)?;
    }
    // Pages start on a line wherever that wastes under 7%.
    let widest = runs.iter().map(|&len| alignment(len)).max().unwrap_or(1);
    Some((offsets, end.checked_next_multiple_of(if end >= 16 * LINE { LINE } else { widest })?))
}

/// If a place in these tests changes, so must the format's version.
#[cfg(test)]
mod tests {
    use longshore_runtime::Device;

    use super::*;
    use crate::describe::Rows;

    /// Each width is a layer. Returns where each starts, how far its next page is, and the pool's bytes.
    fn arranged(
        layout: Layout,
        slots: usize,
        page_slots: usize,
        widths: &[usize],
    ) -> Option<(Vec<(usize, isize)>, usize)> {
        let layer = |&width: &usize| [Rows::dense(Device::cpu().allocate(width).unwrap(), width).unwrap()];
        let layers = Format::describe(&Vec::from_iter(widths.iter().map(layer)), |rows| {
            vec![Span::whole(rows.row_bytes(), Code::Plain)]
        });
        let pool =
            Arrangement::of(&Format { slots, layout, codec: None, page_slots, layers, contents: String::new() })?;
        let place = |(rows, _): &(RowLayout, _)| (rows.offset, rows.page.unwrap_or(rows.slots).stride);
        Some((pool.places.iter().map(place).collect(), pool.bytes))
    }

    #[test]
    fn odd_rows_leave_their_neighbours_aligned() {
        let places = |layout, page_slots| arranged(layout, 10, page_slots, &[1, 32, 2]).unwrap();
        assert_eq!(places(Layout::PageFirst, 1), (vec![(0, 64), (16, 64), (48, 64)], 640));
        assert_eq!(places(Layout::LayerFirst, 1), (vec![(0, 1), (256, 32), (768, 2)], 788));
        assert_eq!(places(Layout::PageMajor, 4), (vec![(0, 160), (16, 160), (144, 160)], 480));
    }

    #[test]
    fn pages_of_one_slot_lie_in_eight_bands() {
        let (places, bytes) = arranged(Layout::PageMajor, 4, 1, &[32; 16]).unwrap();
        assert!(places.into_iter().eq((0..16).map(|layer| (layer / 2 * 256 + layer % 2 * 32, 64))));
        assert_eq!(bytes, 2048);
    }

    #[test]
    fn wide_slots_start_on_a_line() {
        assert_eq!(arranged(Layout::PageFirst, 10, 1, &[656; 61]).unwrap().1, 401_920);
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        for layout in [Layout::PageFirst, Layout::LayerFirst, Layout::PageMajor] {
            assert!(arranged(layout, 1 << 60, 1, &[4096]).is_none());
        }
        assert!(arranged(Layout::PageMajor, 1, 1 << 60, &[4096]).is_none());
    }
}
