//! Where rows lie in staging memory, on the GPU between a kernel and the copy engine.
//!
//! It mirrors the host. Strips that lie side by side there are joined, so that one copy carries them all.
//! The joined strips follow each other, each with the chunk's units in order.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::MIB;
use super::geometry::View;
use crate::describe::{LINE_BYTES, Place, Strip};

/// The most that the copy engine carries before it gives way, which takes it a quarter of a millisecond. A staging
/// buffer holds as much.
pub(crate) const BURST_BYTES: u64 = 12 * MIB;

/// Each direction's. The copies can go on for about a millisecond while a kernel waits for one of the model's.
pub(crate) const STAGING_BUFFERS: usize = 6;

/// The most buffers in a chunk. Between two long kernels of the model only one of ours may get in, and it has to
/// keep up with the link.
const MOST_BUFFERS: u64 = 3;

/// The most strips of a large chunk that lie far apart on the host. Each costs a translation of addresses, which a
/// running model has evicted, so a few long runs go faster than many short ones.
const MOST_FAR_STRIPS: usize = 8;

/// A strip's place in a chunk's staging memory: of the chunk's first unit, and from each unit to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct StagedPlace {
    pub offset: u32,
    pub pitch: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StagingLayout {
    pub pairs: Range<usize>,
    pub unit_slots: usize,
    /// The staging buffers that a chunk takes, side by side, and the most units in each.
    pub buffers: usize,
    pub buffer_units: usize,
    joined: Vec<(Strip, StagedPlace)>,
    /// Of each of the pairs' own strips, from the one numbered `first_strip`.
    pub places: Vec<StagedPlace>,
    pub first_strip: usize,
    /// Whether its copies take along bytes that are no row's.
    pub has_padding: bool,
}

impl StagingLayout {
    /// Adds a layout for `count` slots of these pairs, or several where they do not fit together. `None` if one alone does not.
    pub(super) fn cover(view: &View, pairs: Range<usize>, count: usize, layouts: &mut Vec<Self>) -> Option<()> {
        if let Some(layout) = Self::new(view, pairs.clone(), count).filter(|layout| !layout.is_scattered(count)) {
            layouts.push(layout);
            return Some(());
        }
        let middle = (pairs.len() > 1).then(|| pairs.start.midpoint(pairs.end))?;
        Self::cover(view, pairs.start..middle, count, layouts)?;
        Self::cover(view, middle..pairs.end, count, layouts)
    }

    /// `None` if not one unit of these pairs fits in a buffer.
    fn new(view: &View, pairs: Range<usize>, count: usize) -> Option<Self> {
        let own = view.starts[pairs.start]..view.starts[pairs.end];
        let Joined { strips, holders, has_padding } = Joined::new(view, own.clone());
        let pitch = |strip: &Strip| if strip.is_gapless() { strip.width } else { strip.width.next_multiple_of(16) };
        let room = BURST_BYTES.checked_sub(LINE_BYTES * strips.len() as u64)?;
        let buffer_units = room.checked_div(strips.iter().map(pitch).sum()).filter(|&units| units > 0)?;
        // The chunks will be alike, so each takes no more buffers than its share.
        let needed = ((count / view.unit_slots) as u64).div_ceil(buffer_units).max(1);
        let buffers = needed.div_ceil(needed.div_ceil(MOST_BUFFERS));

        let mut end = 0;
        let mut place = |strip: Strip| {
            // As far into a line as on the host, and so as well aligned.
            let offset = end + strip.place.base.wrapping_sub(end) % LINE_BYTES;
            end = offset + buffers * buffer_units * pitch(&strip);
            (strip, StagedPlace { offset: offset as u32, pitch: pitch(&strip) as u32 })
        };
        let joined: Vec<_> = strips.into_iter().map(&mut place).collect();
        let within_holder = |(strip, holder): (&Strip, usize)| {
            let (whole, place) = joined[holder];
            StagedPlace { offset: place.offset + (strip.place.base - whole.place.base) as u32, ..place }
        };
        let places = view.strips[own.clone()].iter().zip(holders).map(within_holder).collect();
        let (buffers, buffer_units) = (buffers as usize, buffer_units as usize);
        let (unit_slots, first_strip) = (view.unit_slots, own.start);
        Some(Self { pairs, unit_slots, buffers, buffer_units, joined, places, first_strip, has_padding })
    }

    /// Whether fewer pairs at a time would give longer runs, and hardly more chunks.
    fn is_scattered(&self, count: usize) -> bool {
        let lies_alone = |(strip, _): &&(Strip, StagedPlace)| strip.longest_plain_copy() >= count as u64;
        count > self.buffers * self.buffer_units * self.unit_slots
            && self.unit_slots == 1
            && self.copied().filter(lies_alone).count() > MOST_FAR_STRIPS
    }

    /// The joined strips that the copy engine carries.
    pub(super) fn copied(&self) -> impl Iterator<Item = &(Strip, StagedPlace)> {
        self.joined.iter().filter(|(strip, _)| strip.is_copied)
    }
}

struct Joined {
    strips: Vec<Strip>,
    /// For each of the view's strips, the joined one that holds it.
    holders: Vec<usize>,
    has_padding: bool,
}

impl Joined {
    fn new(view: &View, own: Range<usize>) -> Self {
        let mut order: Vec<usize> = own.clone().collect();
        order.sort_by_key(|&n| view.strips[n].place.base);
        let (mut strips, mut holders) = (Vec::<Strip>::new(), vec![0; own.len()]);
        let (mut gap, mut has_padding) = (0, false);
        for n in order {
            let strip = view.strips[n];
            let continues = |last: &mut Strip| {
                let place = Place { base: last.place.base + last.width + gap, ..last.place };
                strip == Strip { place, width: strip.width, ..*last }
                    && last.width + gap + strip.width <= place.slot_stride
            };
            let mut joined = match strips.pop_if(continues) {
                Some(last) => Strip { width: last.width + gap + strip.width, ..last },
                None => strip,
            };
            has_padding |= joined.width > strip.width && gap > 0;
            gap = view.padding[n];
            // With the padding at a slot's end, slots that follow each other are one copy.
            if gap > 0 && joined.width + gap == joined.place.slot_stride {
                (joined.width, has_padding) = (joined.place.slot_stride, true);
            }
            holders[n - own.start] = strips.len();
            strips.push(joined);
        }
        Self { strips, holders, has_padding }
    }
}
