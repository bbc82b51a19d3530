//! Where a format puts each buffer's rows: first the plain ones, in its layout, and then the coded ones' records.

use std::sync::Arc;

use crate::codec::{self, Codec};
use crate::describe::{BANDS, Code, Format, LINE_BYTES, Layout, RowFormat, RowLayout, even_parts};

const LINE: usize = LINE_BYTES as usize;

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
        let coded: Vec<_> = format.buffers().filter(|rows| rows.code != Code::Plain).collect();
        let (plain, mut bytes) = arrange_plain(format)?;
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
fn arrange_plain(format: &Format) -> Option<(Vec<RowLayout>, usize)> {
    let Format { slots, page_slots, ref layers, .. } = *format;
    let plain_widths = |layers: &[Vec<RowFormat>]| {
        Vec::from_iter(layers.iter().flatten().filter(|rows| rows.code == Code::Plain).map(|rows| rows.bytes))
    };
    // The widths of the buffers that share their pages.
    let blocks = match format.layout {
        Layout::LayerFirst => plain_widths(layers).into_iter().map(|width| vec![width]).collect(),
        Layout::PageMajor if page_slots == 1 => {
            let layer_bytes =
                |layer: &Vec<RowFormat>| layer.iter().map(|rows| rows.bytes as u64).fold(0, u64::saturating_add);
            let bands = even_parts(&Vec::from_iter(layers.iter().map(layer_bytes)), BANDS);
            bands.into_iter().map(|band| plain_widths(&layers[band])).collect()
        }
        Layout::PageFirst | Layout::PageMajor => vec![plain_widths(layers)],
    };

    let (mut places, mut end) = (Vec::new(), 0usize);
    for widths in blocks {
        let runs: Vec<_> = widths.iter().map(|width| width.checked_mul(page_slots)).collect::<Option<_>>()?;
        let (offsets, page_bytes) =
            if format.layout == Layout::LayerFirst { (vec![0], runs[0]) } else { side_by_side(&runs)? };
        let (start, stride) = (end.checked_next_multiple_of(LINE)?, isize::try_from(page_bytes).ok()?);
        end = start.checked_add(page_bytes.checked_mul(slots.div_ceil(page_slots))?)?;
        places.extend(widths.into_iter().zip(offsets).map(|(width, offset)| {
            let rows = RowLayout::new(slots, width).offset(start + offset);
            if page_slots > 1 { rows.pages(page_slots, stride) } else { rows.slot_stride(stride) }
        }));
    }
    isize::try_from(end).is_ok().then_some((places, end))
}

/// Where each of these runs of bytes starts in a page, and the page's bytes.
fn side_by_side(runs: &[usize]) -> Option<(Vec<usize>, usize)> {
    // A run is as aligned as its length allows, so that an odd one does not slow its neighbours.
    let alignment = |len: usize| 1usize << (len | 16).trailing_zeros();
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
        let layers = Format::describe(&Vec::from_iter(widths.iter().map(layer)), |_| Code::Plain);
        let pool = Arrangement::of(&Format { slots, layout, page_slots, layers, contents: String::new() })?;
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
