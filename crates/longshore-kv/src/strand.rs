//! Strands: a pair of row sets in the flat form that the kernel and the CPU both copy.

use bytemuck::{Pod, Zeroable};

use crate::Rows;
use crate::rows::{Axis, RowLayout};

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
    fn new(rows: &Rows, segment_stride: isize) -> Self {
        let RowLayout { offset, slots, page, .. } = rows.layout;
        // Pages that follow each other without a gap are no pages.
        let page = page.filter(|page| slots.stride.checked_mul(page.count as isize) != Some(page.stride));
        Self {
            base: rows.buffer.address().wrapping_add(offset as u64),
            slot_stride: slots.stride as u64,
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

/// Rows of `segments` pieces of `segment_bytes`, each piece contiguous on both sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Strand {
    pub dst: Place,
    pub src: Place,
    pub segments: u64,
    pub segment_bytes: u64,
}

impl Strand {
    pub fn row_bytes(&self) -> u64 {
        self.segments * self.segment_bytes
    }
}

/// The strands that copy a row of `src` to a row of `dst`: one, unless the row is cut along several
/// axes. The rows are equally wide. An error is a cause that still lacks the argument's name.
pub(crate) fn strands(dst: &Rows, src: &Rows) -> Result<Vec<Strand>, String> {
    if dst.row_bytes() == 0 {
        return Ok(Vec::new());
    }
    let mut axes =
        common_axes(&dst.layout, &src.layout).ok_or("the two sides cut a row into segments that do not nest")?;
    let segment_bytes = axes.remove(0).0;
    let longest = (0..axes.len()).rev().max_by_key(|&n| axes[n].0);
    let (segments, dst_stride, src_stride) = longest.map_or((1, 0, 0), |n| axes.remove(n));
    if axes.iter().map(|axis| axis.0).product::<usize>() > MAX_STRANDS_PER_PAIR {
        return Err(format!("a row is scattered over more than {MAX_STRANDS_PER_PAIR} strided runs"));
    }

    let (dst, src) = (Place::new(dst, dst_stride), Place::new(src, src_stride));
    let mut strands = vec![Strand { dst, src, segments: segments as u64, segment_bytes: segment_bytes as u64 }];
    for (count, dst_stride, src_stride) in axes {
        let moved = |n: usize, mut strand: Strand| {
            strand.dst.base = strand.dst.base.wrapping_add((n as isize).wrapping_mul(dst_stride) as u64);
            strand.src.base = strand.src.base.wrapping_add((n as isize).wrapping_mul(src_stride) as u64);
            strand
        };
        strands = (0..count).flat_map(|n| strands.iter().map(move |&strand| moved(n, strand))).collect();
    }
    Ok(strands)
}

/// A row's axes from its bytes outward, merged wherever one continues the other.
fn axes(layout: &RowLayout) -> Option<Vec<Axis>> {
    let mut axes = vec![Axis { count: layout.segment_bytes()?, stride: 1 }];
    for &outer in layout.segments.iter().rev().filter(|axis| axis.count > 1) {
        match axes.last_mut() {
            Some(inner) if inner.stride.checked_mul(inner.count as isize) == Some(outer.stride) => {
                inner.count *= outer.count
            }
            _ => axes.push(outer),
        }
    }
    Some(axes)
}

/// `(count, dst stride, src stride)` from the bytes outward: each side's axes, cut where the other's end.
fn common_axes(dst: &RowLayout, src: &RowLayout) -> Option<Vec<(usize, isize, isize)>> {
    let mut sides = [axes(dst)?, axes(src)?].map(|axes| axes.into_iter().peekable());
    let mut common = Vec::new();
    while let [Some(dst), Some(src)] = sides.each_mut().map(|side| side.peek().copied()) {
        let count = dst.count.min(src.count);
        common.push((count, dst.stride, src.stride));
        for side in &mut sides {
            let axis = side.peek_mut().filter(|axis| axis.count.is_multiple_of(count))?;
            *axis = Axis { count: axis.count / count, stride: axis.stride.wrapping_mul(count as isize) };
            side.next_if(|axis| axis.count == 1);
        }
    }
    Some(common)
}
