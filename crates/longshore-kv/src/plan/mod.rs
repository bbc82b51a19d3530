//! Every choice in a transfer: a pure function from facts and a request to a list of steps.
//!
//! A kernel can move any rows, but it holds multiprocessors for as long as the link takes, and a model's kernels
//! are sized to use them all. The copy engine holds none, but needs long runs. So it carries what lies in long runs
//! on the host, and where those are not long runs of the cache too, a short kernel takes the last step.
//!
//! `docs/performance.md` has the measurements behind the numbers.

mod copies;
mod geometry;
mod groups;
mod policy;
mod shares;
mod staging;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use copies::{CopyCosts, LinkCopy, Spot};
pub(crate) use geometry::{Geometry, PairGeometry};
pub use policy::Carrier;
pub(crate) use policy::{Grid, Policy};
use shares::{Share, Way};
#[cfg(test)]
pub(crate) use staging::StagedPlace;
pub(crate) use staging::{BURST_BYTES, STAGING_BUFFERS, StagingLayout};

use crate::describe::{Code, Direction, Sides};

const MIB: u64 = 1 << 20;

/// A code's kernel takes 30 to 60 µs for this many bytes of rows, which is more than another chunk costs.
const SLOW_CHUNK_BYTES: u64 = 32 * MIB;

/// The share of a slow chunk that is split off, as a divisor. Its copies last about as long as the rest's kernel.
const SHORT_CHUNK: usize = 6;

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

/// As much of a chunk as the copy engine carries before it gives way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Burst {
    pub chunk: Chunk,
    pub positions: Range<usize>,
    /// Whether the caller's stream has nothing to do meanwhile, so that it could go there and save a hand-over.
    pub inline: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// A kernel moves the rows all the way.
    Kernel(Chunk),
    /// A kernel moves the rows from the cache to staging memory, for the next copies.
    Gather(Chunk),
    /// The copy engine carries the rows over the link.
    Copy(Burst),
    /// A kernel moves the rows of the last copies from staging memory to the cache.
    Scatter(Chunk),
    /// These layers have arrived.
    Signal(Range<usize>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    /// In order. The last is a signal, unless there are no layers.
    pub steps: Vec<Step>,
    pub layouts: Vec<StagingLayout>,
    /// If the steps take the slots in another order than the caller's: the caller's position for each of theirs.
    pub order: Option<Vec<u32>>,
    /// Whether it should wait for the copy engine if another stream's transfer is using that. If not, the
    /// kernel then carries it, since the other stream may be held up for any time.
    pub waits_its_turn: bool,
}

impl Step {
    pub fn chunk(&self) -> Option<&Chunk> {
        match self {
            Self::Kernel(chunk) | Self::Gather(chunk) | Self::Scatter(chunk) => Some(chunk),
            Self::Copy(burst) => Some(&burst.chunk),
            Self::Signal(_) => None,
        }
    }
}

impl Plan {
    pub fn new(geometry: &Geometry, policy: Policy, request: Request<'_>) -> Self {
        let (count, mut plan) = (request.count as u64, Self::default());
        let by_copy_engine = policy.may_copy(geometry, request.layers, count).then(|| {
            let groups = groups::for_copy_engine(geometry, policy.copy_costs, request);
            Some((shares::divide(geometry, policy, request, &groups, &mut plan)?, groups))
        });
        let (shares, groups) = by_copy_engine.flatten().unwrap_or_else(|| {
            (vec![Share { positions: 0..request.count, way: Way::Kernel }], groups::for_kernel(geometry, request))
        });
        for layers in groups {
            shares.iter().for_each(|share| plan.add(geometry, share, geometry.pairs_of(&layers)));
            plan.steps.push(Step::Signal(layers));
        }
        plan.shorten_exposed_chunk(geometry);
        plan.mark_inline_copy();
        plan.waits_its_turn = geometry.direction == Direction::Outward || policy.forces_copies();
        plan
    }

    /// What crosses the link.
    pub fn carrier(&self) -> Carrier {
        let copies = self.steps.iter().any(|step| matches!(step, Step::Copy(_)));
        match self.steps.iter().any(|step| matches!(step, Step::Kernel(_))) {
            true if copies => Carrier::Both,
            false if copies => Carrier::CopyEngine,
            _ => Carrier::Kernel,
        }
    }

    pub fn layout_of(&self, chunk: &Chunk) -> Option<&StagingLayout> {
        chunk.layout.map(|n| &self.layouts[n])
    }

    /// The lowest of the pairs that it moves.
    pub fn first_pair(&self) -> Option<usize> {
        self.steps.iter().find_map(Step::chunk).map(|chunk| chunk.pairs.start)
    }

    /// Adds the steps that move one share of `pairs`.
    fn add(&mut self, geometry: &Geometry, share: &Share, pairs: Range<usize>) {
        if pairs.is_empty() || share.positions.is_empty() {
            return;
        }
        let whole = |pairs| Chunk { pairs, positions: share.positions.clone(), layout: None };
        match &share.way {
            Way::Kernel => self.steps.push(Step::Kernel(whole(pairs))),
            Way::Direct => {
                for pairs in geometry.cut_to_fit(pairs, BURST_BYTES) {
                    let slots = (BURST_BYTES / geometry.link_bytes(&pairs)).max(1);
                    self.steps.extend(bursts(&whole(pairs), 1, slots as usize));
                }
            }
            Way::Staged { layouts } => {
                for n in layouts.clone().filter(|&n| pairs.contains(&self.layouts[n].pairs.start)) {
                    let StagingLayout { ref pairs, unit_slots, buffers, buffer_units, .. } = self.layouts[n];
                    for positions in evenly(&share.positions, unit_slots, buffers * buffer_units) {
                        let chunk = Chunk { pairs: pairs.clone(), positions, layout: Some(n) };
                        self.steps.extend(staged_steps(chunk, &self.layouts[n], geometry.direction));
                    }
                }
            }
        }
    }

    /// The link is idle during a save's first gather and a load's last scatter. Where a code makes that slow, it gets a
    /// short chunk of its own.
    fn shorten_exposed_chunk(&mut self, geometry: &Geometry) {
        let ([Step::Gather(chunk), ..] | [.., Step::Scatter(chunk), Step::Signal(_)]) = &self.steps[..] else { return };
        let Some(layout) = self.layout_of(chunk) else { return };
        let (Range { start, end }, pairs) = (chunk.positions.clone(), &geometry.pairs[chunk.pairs.clone()]);
        let bytes = geometry.row_bytes(&(pairs[0].layer..pairs[pairs.len() - 1].layer + 1)) * (end - start) as u64;
        let short = (end - start) / layout.unit_slots / SHORT_CHUNK * layout.unit_slots;
        if short == 0 || bytes < SLOW_CHUNK_BYTES || pairs.iter().all(|pair| pair.code == Code::Plain) {
            return;
        }

        let cut = if geometry.direction == Direction::Outward { start + short } else { end - short };
        let steps_for = |positions| staged_steps(Chunk { positions, ..chunk.clone() }, layout, geometry.direction);
        let parts = [start..cut, cut..end].map(steps_for).concat();
        let is_its = |step: &&Step| step.chunk() == Some(chunk);
        let first = self.steps.iter().take_while(|step| !is_its(step)).count();
        self.steps.splice(first..first + self.steps.iter().filter(is_its).count(), parts);
    }

    /// It is the last copy where gathers come before them, and else the first.
    fn mark_inline_copy(&mut self) {
        let gathers = self.steps.iter().any(|step| matches!(step, Step::Gather(_)));
        let mut marks = self.steps.iter_mut().filter_map(|step| match step {
            Step::Copy(burst) => Some(&mut burst.inline),
            _ => None,
        });
        if let Some(inline) = if gathers { marks.next_back() } else { marks.next() } {
            *inline = true;
        }
    }
}

/// A chunk's copies, with the gather before them or the scatter after.
fn staged_steps(chunk: Chunk, layout: &StagingLayout, direction: Direction) -> Vec<Step> {
    let copies = bursts(&chunk, layout.unit_slots, layout.buffer_units);
    match direction {
        Direction::Outward => [vec![Step::Gather(chunk)], copies].concat(),
        _ => [copies, vec![Step::Scatter(chunk)]].concat(),
    }
}

fn bursts(chunk: &Chunk, unit: usize, units: usize) -> Vec<Step> {
    let burst = |positions| Step::Copy(Burst { chunk: chunk.clone(), positions, inline: false });
    evenly(&chunk.positions, unit, units).map(burst).collect()
}

/// Cuts whole units of `unit` positions into as few parts of at most `capacity` units as will do, all much alike.
fn evenly(positions: &Range<usize>, unit: usize, capacity: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let (start, units) = (positions.start, positions.len() / unit);
    let parts = units.div_ceil(capacity);
    let edge = move |n: usize| start + units * n / parts * unit;
    (0..parts).map(move |n| edge(n)..edge(n + 1))
}
