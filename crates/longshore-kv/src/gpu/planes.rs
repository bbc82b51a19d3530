//! The host side of a save as the copy engine sees it.
//!
//! A plane is rows that lie side by side in each host slot, so that one copy carries them all: the
//! whole slot in a page-first pool, one buffer's row in a layer-first one. Staging memory holds the
//! planes one after the other, each with the chunk's slots in order.

use longshore_runtime::Buffer;
use longshore_runtime::internal::CopyRange;

use crate::plan::STAGING_BYTES;
use crate::route::Leg;

pub(super) struct Plane {
    pub buffer: Buffer,
    /// Of slot 0, in the buffer.
    offset: u64,
    width: u64,
    slot_stride: u64,
    /// The staging bytes that the planes before it take for each slot.
    start: u64,
}

/// Where one strand lies in staging memory; the kernel's `Strand` has the same three fields.
#[derive(Clone, Copy, Default)]
pub(super) struct Seat {
    pub plane_start: u64,
    pub plane_width: u64,
    pub plane_offset: u64,
}

pub(super) struct Planes {
    pub planes: Vec<Plane>,
    /// By leg.
    pub seats: Vec<Seat>,
    /// The staging bytes that one slot takes.
    pub slot_bytes: u64,
}

impl Planes {
    /// `None` unless each destination row is one run of bytes, and a slot fits in staging memory.
    pub fn find(legs: &[Leg], owns_padding: bool) -> Option<Self> {
        let mut order: Vec<usize> = (0..legs.len()).collect();
        order.sort_by_key(|&n| legs[n].strand.dst.base);
        let (mut planes, mut members) = (Vec::<Plane>::new(), vec![(0, 0); legs.len()]);
        for n in order {
            let Leg { strand, packing, buffers: [buffer, _], .. } = &legs[n];
            // Packed strands all share one record.
            let (place, width) =
                (strand.dst, if packing.is_some() { strand.dst.slot_stride } else { strand.row_bytes() });
            let whole = strand.segments == 1 || place.segment_stride == strand.segment_bytes;
            if !whole || place.page_slots != 0 || (place.slot_stride as i64) < width as i64 {
                return None;
            }
            let offset = place.base - buffer.address();
            let continues = |plane: &&mut Plane| {
                let (end, same_buffer) = (plane.offset + plane.width, plane.buffer.address() == buffer.address());
                same_buffer
                    && (plane.buffer.len(), plane.slot_stride) == (buffer.len(), place.slot_stride)
                    && (offset == end || owns_padding && offset > end || packing.is_some() && offset == plane.offset)
                    && offset + width <= plane.offset + plane.slot_stride
            };
            match planes.last_mut().filter(continues) {
                Some(plane) => plane.width = offset + width - plane.offset,
                None => planes.push(Plane {
                    buffer: buffer.clone(),
                    offset,
                    width,
                    slot_stride: place.slot_stride,
                    start: 0,
                }),
            }
            members[n] = (planes.len() - 1, offset);
        }

        let mut slot_bytes = 0u64;
        for plane in &mut planes {
            if owns_padding {
                plane.width = plane.slot_stride;
            }
            plane.start = slot_bytes;
            slot_bytes = slot_bytes.saturating_add(plane.width.next_multiple_of(16));
        }
        let seat = |(plane, offset): (usize, u64)| {
            let plane = &planes[plane];
            Seat { plane_start: plane.start, plane_width: plane.width, plane_offset: offset - plane.offset }
        };
        let seats = members.into_iter().map(seat).collect();
        (1..=STAGING_BYTES).contains(&slot_bytes).then_some(Self { planes, seats, slot_bytes })
    }

    /// The copies that `slots` slots take, if they come in `runs` runs of consecutive ones.
    pub fn copies(&self, runs: u64, slots: u64) -> u64 {
        self.planes.iter().map(|plane| if plane.is_gapless() { runs } else { slots }).sum()
    }
}

impl Plane {
    fn is_gapless(&self) -> bool {
        self.width == self.slot_stride
    }

    /// The copies from staging memory, which holds a chunk of `slots`, to the plane's buffer.
    pub fn copies(&self, slots: &[i64]) -> impl Iterator<Item = CopyRange> {
        let mut src = self.start as usize * slots.len();
        slots.chunk_by(|slot, next| self.is_gapless() && slot + 1 == *next).map(move |run| {
            let dst = (self.offset + run[0] as u64 * self.slot_stride) as usize;
            let copy = CopyRange { dst, src, len: run.len() * self.width as usize };
            src += copy.len;
            copy
        })
    }
}
