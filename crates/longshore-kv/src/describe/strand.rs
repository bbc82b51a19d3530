//! Strands: a pair of row sets in the flat form that the kernels and the CPU both copy.

use bytemuck::{Pod, Zeroable};

use super::{RowLayout, Rows, Sides};
use crate::error::TransferError;

/// A row that is scattered over more strands than this is refused.
const MAX_STRANDS_PER_PAIR: usize = 4096;

/// Where a strand's rows lie on one side. Strides wrap, so they may be negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Place {
    pub base: u64,
    pub slot_stride: u64,
    pub segment_stride: u64,
    /// 0 where there are no pages.
    pub page_slots: u64,
    pub page_stride: u64,
}

impl Place {
    pub fn new(rows: &Rows, segment_stride: isize) -> Self {
        let RowLayout { offset, slots, page, .. } = rows.layout;
        // Pages of one slot are no pages, and nor are pages that follow each other without a gap.
        let slot_stride = page.filter(|page| page.count == 1).map_or(slots.stride, |page| page.stride);
        let page = page.filter(|page| slot_stride.checked_mul(page.count as isize) != Some(page.stride));
        Self {
            base: rows.buffer.address().wrapping_add(offset as u64),
            slot_stride: slot_stride as u64,
            segment_stride: segment_stride as u64,
            page_slots: page.map_or(0, |page| page.count as u64),
            page_stride: page.map_or(0, |page| page.stride as u64),
        }
    }

    /// The address of a slot's first segment.
    pub fn row(&self, slot: u64) -> u64 {
        let (page, slot) = slot.checked_div(self.page_slots).map_or((0, slot), |page| (page, slot % self.page_slots));
        self.base.wrapping_add(page.wrapping_mul(self.page_stride)).wrapping_add(slot.wrapping_mul(self.slot_stride))
    }

    /// Has a low bit set for every power of two that some segment's address is no multiple of.
    pub fn alignment_bits(&self) -> u64 {
        self.base | self.slot_stride | self.segment_stride | self.page_stride
    }
}

/// Rows of `columns`, in segments that are contiguous on both sides. A column is a byte, until a
/// route's table counts them in larger units and lays its strands end to end as one wide row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Strand {
    /// In the wide row.
    pub first_column: u64,
    pub columns: u64,
    pub segment_columns: u64,
    pub dst: Place,
    pub src: Place,
    /// The first of its pair's strips on the host, and the bytes of that strip that lie before it.
    pub strip: u32,
    pub strip_offset: u32,
}

impl Strand {
    pub fn places(&self) -> Sides<Place> {
        Sides { dst: self.dst, src: self.src }
    }

    /// Where a column of `unit` bytes lies in the `row` of one of its places.
    #[inline(always)]
    pub fn column_in(&self, place: &Place, row: u64, column: u64, unit: u64) -> u64 {
        let segment = if column < self.segment_columns { 0 } else { column / self.segment_columns };
        row.wrapping_add(segment.wrapping_mul(place.segment_stride)) + (column - segment * self.segment_columns) * unit
    }
}

/// The strands that copy a row: one, unless it is cut along several axes. The rows are equally wide, and
/// not empty. `name` is the destination's.
pub(crate) fn strands(rows: Sides<&Rows>, name: &str) -> Result<Vec<Strand>, TransferError> {
    let mut axes = common_axes(rows).ok_or_else(|| TransferError::SegmentsDoNotNest { dst: name.into() })?;
    let segment_bytes = axes.remove(0).count;
    let longest = (0..axes.len()).rev().max_by_key(|&n| axes[n].count);
    let segments = longest.map_or(CommonAxis { count: 1, strides: Sides::default() }, |n| axes.remove(n));
    if axes.iter().map(|axis| axis.count).product::<usize>() > MAX_STRANDS_PER_PAIR {
        return Err(TransferError::RowTooScattered { dst: name.into(), most: MAX_STRANDS_PER_PAIR });
    }

    let Sides { dst, src } = rows.zip(segments.strides).map(|(rows, stride)| Place::new(rows, stride));
    let (columns, segment_columns) = ((segments.count * segment_bytes) as u64, segment_bytes as u64);
    let mut strands = vec![Strand { columns, segment_columns, dst, src, ..Strand::zeroed() }];
    for CommonAxis { count, strides } in axes {
        let moved = |n: usize, mut strand: Strand| {
            strand.dst.base = strand.dst.base.wrapping_add((n as isize).wrapping_mul(strides.dst) as u64);
            strand.src.base = strand.src.base.wrapping_add((n as isize).wrapping_mul(strides.src) as u64);
            strand
        };
        strands = (0..count).flat_map(|n| strands.iter().map(move |&strand| moved(n, strand))).collect();
    }
    Ok(strands)
}

struct CommonAxis {
    count: usize,
    strides: Sides<isize>,
}

/// Each side's axes from the bytes outward, cut where the other's end.
fn common_axes(rows: Sides<&Rows>) -> Option<Vec<CommonAxis>> {
    let Sides { dst, src } = rows.map(|rows| rows.layout.axes());
    let (mut dst, mut src, mut common) = (dst?.into_iter().peekable(), src?.into_iter().peekable(), Vec::new());
    while let (Some(to), Some(from)) = (dst.peek(), src.peek()) {
        let count = to.count.min(from.count);
        common.push(CommonAxis { count, strides: Sides { dst: to.stride, src: from.stride } });
        for side in [&mut dst, &mut src] {
            let axis = side.peek_mut().filter(|axis| axis.count.is_multiple_of(count))?;
            (axis.count, axis.stride) = (axis.count / count, axis.stride.wrapping_mul(count as isize));
            side.next_if(|axis| axis.count == 1);
        }
    }
    Some(common)
}
