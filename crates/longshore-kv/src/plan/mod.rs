//! Every choice in a transfer: a pure function from facts and a request to a list of steps.
//!
//! `docs/performance.md` has the measurements behind the numbers.

mod copies;
mod geometry;
mod groups;
mod policy;
mod staging;

use std::ops::Range;

pub(crate) use copies::Spot;
pub(crate) use geometry::{Geometry, PairGeometry};
pub(crate) use policy::{Grid, Policy};
#[cfg(test)]
pub(crate) use staging::StagedPlace;
pub(crate) use staging::{STAGING_BUFFER_BYTES, StagingLayout};

use crate::describe::{Direction, Sides};

const MIB: u64 = 1 << 20;

/// What is known beyond the route and the request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    pub has_staging: bool,
}

/// One transfer along a route.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    /// Ascending and apart.
    pub layers: &'a [Range<usize>],
    /// Whether early layers should arrive, and be announced, before late ones.
    pub layer_by_layer: bool,
    /// The length of each list of slots.
    pub count: usize,
    /// The lists that the host can read.
    pub slots: Sides<Option<&'a [i64]>>,
}

/// Some of a route's pairs, for some positions in the lists of slots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Chunk {
    pub pairs: Range<usize>,
    pub positions: Range<usize>,
    /// If it passes through staging memory: which of the plan's layouts it has there.
    pub layout: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// A kernel moves the rows all the way.
    Kernel(Chunk),
    /// A kernel moves the rows from the cache to staging memory, for the next copy.
    Gather(Chunk),
    /// The copy engine carries the rows over the link.
    Copy(Chunk),
    /// These layers have arrived.
    Signal(Range<usize>),
}

/// A transfer's steps, in order. It ends with a signal, unless there are no layers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    pub steps: Vec<Step>,
    pub layouts: Vec<StagingLayout>,
}

impl Plan {
    pub fn new(geometry: &Geometry, facts: Facts, request: Request<'_>) -> Self {
        Self::by_copy_engine(geometry, facts, request).unwrap_or_else(|| Self::by_kernel(geometry, request))
    }

    pub fn uses_copy_engine(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Copy(_)))
    }

    /// The lowest of the pairs that it moves.
    pub fn first_pair(&self) -> Option<usize> {
        self.steps.iter().find_map(|step| match step {
            Step::Kernel(chunk) | Step::Gather(chunk) | Step::Copy(chunk) => chunk.pairs.clone().next(),
            Step::Signal(_) => None,
        })
    }

    fn by_kernel(geometry: &Geometry, request: Request<'_>) -> Self {
        let groups = match request.layer_by_layer {
            true => groups::for_kernel(geometry, request.layers, request.count as u64),
            false => request.layers.to_vec(),
        };
        let mut plan = Self::default();
        for layers in groups {
            let chunk = Chunk { pairs: geometry.pairs_of(&layers), positions: 0..request.count, layout: None };
            plan.steps.extend((request.count > 0).then_some(Step::Kernel(chunk)));
            plan.steps.push(Step::Signal(layers));
        }
        plan
    }

    /// A save of whole slots, in long runs. Each copy has a fixed cost, and so has the gather before them.
    fn by_copy_engine(geometry: &Geometry, facts: Facts, request: Request<'_>) -> Option<Self> {
        let (slots, [layers]) = (request.slots.dst?, request.layers) else { return None };
        if !facts.has_staging || geometry.direction != Direction::Outward || layers.len() < geometry.layer_bytes.len() {
            return None;
        }
        let layout = StagingLayout::new(geometry.by_slot.as_ref()?, geometry.pairs_of(layers))?;
        let runs = slots.chunk_by(|slot, next| slot + 1 == *next).count();
        let copies: usize = layout.copied().map(|(strip, _)| if strip.is_gapless() { runs } else { slots.len() }).sum();
        let bytes = layout.copied().map(|(strip, _)| strip.width).sum::<u64>() * slots.len() as u64;
        if bytes < MIB || bytes / (copies as u64) < 128 << 10 || !are_distinct(slots) {
            return None;
        }
        // The first chunks are small, so that the copy engine starts early.
        let (mut steps, mut start, mut size) = (Vec::new(), 0, layout.capacity.div_ceil(16));
        while start < slots.len() {
            let positions = start..slots.len().min(start + size);
            (start, size) = (positions.end, layout.capacity.min(size + size.div_ceil(2)));
            let chunk = Chunk { pairs: layout.pairs.clone(), positions, layout: Some(0) };
            steps.extend([Step::Gather(chunk.clone()), Step::Copy(chunk)]);
        }
        steps.push(Step::Signal(layers.clone()));
        Some(Self { steps, layouts: vec![layout] })
    }
}

/// The drivers leave it undefined what overlapping copies in one batch do.
fn are_distinct(slots: &[i64]) -> bool {
    let mut runs: Vec<_> = slots.chunk_by(|slot, next| slot + 1 == *next).collect();
    runs.sort_unstable_by_key(|run| run[0]);
    runs.windows(2).all(|pair| pair[0][0] + pair[0].len() as i64 <= pair[1][0])
}

#[cfg(test)]
mod tests {
    use super::are_distinct;

    #[test]
    fn a_slot_in_two_runs_is_found() {
        assert!(are_distinct(&[4, 5, 6, 1, 2, 3, 9]));
        assert!(!are_distinct(&[4, 5, 6, 2, 3, 4]));
        assert!(!are_distinct(&[7, 7]));
    }
}
