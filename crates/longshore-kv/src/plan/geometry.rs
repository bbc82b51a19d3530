//! What the planner knows of a route.

use std::ops::Range;

use crate::describe::{Code, Direction, Strip};

/// One pair of buffers whose rows are not empty.
pub(crate) struct PairGeometry {
    pub layer: usize,
    /// What one slot's row takes on the link, at the least.
    pub link_bytes: u64,
    pub code: Code,
    /// Its strips on the host, if the copy engine can carry it.
    pub host: Option<Vec<Strip>>,
    /// Its strip in the cache, if a copy can reach its rows there as they are.
    pub cache: Option<Strip>,
}

pub(crate) struct Geometry {
    pub direction: Direction,
    /// The bytes of one slot's rows in each layer.
    pub layer_bytes: Vec<u64>,
    /// In order of layer.
    pub pairs: Vec<PairGeometry>,
    /// `None` if the copy engine cannot carry some pair.
    pub by_slot: Option<View>,
    /// Where the host keeps each pair's rows of a page as one run.
    pub by_page: Option<View>,
}

/// The host's side, as the copy engine sees it.
pub(crate) struct View {
    /// The slots that its strips take as one: a *unit*.
    pub unit_slots: usize,
    /// Every pair's, in order.
    pub strips: Vec<Strip>,
    /// Where each pair's strips start, and then where the last one's end.
    pub starts: Vec<usize>,
    /// After each strip, the unused bytes that a copy may take along.
    pub padding: Vec<u64>,
}

impl Geometry {
    /// `owns_padding` says that the host's bytes between the rows belong to nobody else.
    pub fn new(direction: Direction, layer_bytes: Vec<u64>, pairs: Vec<PairGeometry>, owns_padding: bool) -> Self {
        let by_slot = View::new(&pairs, 1, owns_padding, |strip| Some(*strip));
        let page_slots =
            by_slot.as_ref().and_then(|view| view.strips.first()).map_or(0, |strip| strip.place.page_slots);
        let by_page = (page_slots > 1)
            .then(|| View::new(&pairs, page_slots as usize, owns_padding, |strip| strip.by_page(page_slots)))
            .flatten();
        Self { direction, layer_bytes, pairs, by_slot, by_page }
    }

    pub fn has_code(&self, is_it: impl Fn(Code) -> bool) -> bool {
        self.pairs.iter().any(|pair| is_it(pair.code))
    }

    /// Of one slot.
    pub fn row_bytes(&self, layers: &Range<usize>) -> u64 {
        self.layer_bytes[layers.clone()].iter().copied().fold(0, u64::saturating_add)
    }

    /// Of one slot, at the least.
    pub fn link_bytes(&self, pairs: &Range<usize>) -> u64 {
        self.pairs[pairs.clone()].iter().map(|pair| pair.link_bytes).fold(0, u64::saturating_add)
    }

    pub fn pairs_of(&self, layers: &Range<usize>) -> Range<usize> {
        let first_from = |layer: usize| self.pairs.partition_point(|pair| pair.layer < layer);
        first_from(layers.start)..first_from(layers.end)
    }

    /// Cuts `pairs` so that each part has at most `bytes` in a slot, or is one pair.
    pub(super) fn cut_to_fit(&self, pairs: Range<usize>, bytes: u64) -> Vec<Range<usize>> {
        if pairs.len() == 1 || self.link_bytes(&pairs) <= bytes {
            return vec![pairs];
        }
        let middle = pairs.start.midpoint(pairs.end);
        [self.cut_to_fit(pairs.start..middle, bytes), self.cut_to_fit(middle..pairs.end, bytes)].concat()
    }

    /// A pair's strips on the host and in the cache, if copies can go straight between them.
    pub(super) fn direct_strips(&self, pair: usize) -> Option<(Strip, Strip)> {
        let PairGeometry { host, cache, .. } = &self.pairs[pair];
        Some((*host.as_ref()?.first()?, (*cache)?))
    }
}

impl View {
    fn new(
        pairs: &[PairGeometry],
        unit_slots: usize,
        owns_padding: bool,
        see: impl Fn(&Strip) -> Option<Strip>,
    ) -> Option<Self> {
        let (mut strips, mut starts) = (Vec::new(), vec![0]);
        for pair in pairs {
            pair.host.as_ref()?.iter().try_for_each(|strip| see(strip).map(|seen| strips.push(seen)))?;
            starts.push(strips.len());
        }
        let padding = if owns_padding { padding_after(&strips) } else { vec![0; strips.len()] };
        Some(Self { unit_slots, strips, starts, padding })
    }
}

/// From each strip to the next one in its slot, or else to the slot's end.
fn padding_after(strips: &[Strip]) -> Vec<u64> {
    let mut order: Vec<usize> = (0..strips.len()).filter(|&n| strips[n].is_copied).collect();
    order.sort_by_key(|&n| strips[n].place.base);
    let (mut padding, mut slot_end) = (vec![0; strips.len()], 0);
    for (rank, &n) in order.iter().enumerate() {
        let Strip { place, width, .. } = strips[n];
        if place.base >= slot_end {
            slot_end = place.base + place.slot_stride;
        }
        let next = order.get(rank + 1).map_or(slot_end, |&next| strips[next].place.base.min(slot_end));
        padding[n] = next - (place.base + width);
    }
    padding
}
