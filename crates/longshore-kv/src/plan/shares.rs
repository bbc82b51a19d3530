//! Dividing a transfer's slots between the copy engine and the kernel, by the length of their runs.

use std::ops::Range;

use longshore_runtime::internal::vectors;

use super::geometry::View;
use super::{Geometry, MIB, Plan, Policy, Request, StagingLayout};
use crate::describe::Direction;

/// What a gather or a scatter adds to a transfer beside a model, as bytes on the link: about 40 µs.
const KERNEL_COST: u64 = 2 * MIB;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Kernel,
    /// By the copy engine, straight between the host and the cache.
    Direct,
    /// By the copy engine and through staging memory, in these of the plan's layouts.
    Staged {
        layouts: Range<usize>,
    },
}

/// Positions that travel one way.
pub(super) struct Share {
    pub positions: Range<usize>,
    pub way: Way,
}

/// The copy engine's shares, and then the kernel's. It gives `plan` their layouts and their order, unless it
/// returns `None`: then the copy engine should carry nothing, or the host has no memory to find out.
pub(super) fn divide(
    geometry: &Geometry,
    policy: Policy,
    request: Request<'_>,
    groups: &[Range<usize>],
    plan: &mut Plan,
) -> Option<Vec<Share>> {
    let direction = geometry.direction;
    let host = direction.host(request.slots)?;
    let pairs: Vec<_> = groups.iter().map(|layers| geometry.pairs_of(layers)).filter(|own| !own.is_empty()).collect();
    let (staged, rest) = sort_runs(geometry, policy, host, &pairs)?;

    // Going straight spares the kernel, and the model a thirtieth of its speed. That is worth some more copies,
    // each of which takes the link about half as long as the shortest copy that pays.
    let bytes = pairs.iter().map(|pairs| geometry.link_bytes(pairs)).sum::<u64>().saturating_mul(host.len() as u64);
    let staged_cost = if rest.is_empty() { staged.iter().map(|staged| staged.cost).sum() } else { u64::MAX };
    let is_cheaper = |cost: u64| cost.saturating_sub(staged_cost) / 2 <= KERNEL_COST + bytes / 32;
    if direct_cost(geometry, request, &pairs, policy).is_some_and(is_cheaper)
        && request.slots.dst.is_some_and(are_distinct)
    {
        return Some(vec![Share { positions: 0..host.len(), way: Way::Direct }]);
    }

    let copied = host.len() - rest.iter().map(Range::len).sum::<usize>();
    if !policy.may_copy(geometry, request.layers, copied as u64)
        || direction == Direction::Outward && !are_distinct(host)
    {
        return None;
    }
    let (mut shares, mut order) = (Vec::new(), vectors::with_capacity(host.len()).ok()?);
    let mut share = |runs: Vec<Range<usize>>, way: Way| {
        let start = order.len();
        order.extend(runs.into_iter().flatten().map(|position| position as u32));
        shares.extend((order.len() > start).then_some(Share { positions: start..order.len(), way }));
    };
    for StagedRuns { layouts, mut runs, cost, .. } in staged {
        // A model evicts the GPU's translations of host addresses. Short copies need their neighbours' too.
        if cost > bytes / 4 {
            runs.sort_unstable_by_key(|run| host[run.start]);
        }
        share(runs, Way::Staged { layouts: plan.layouts.len()..plan.layouts.len() + layouts.len() });
        plan.layouts.extend(layouts);
    }
    share(rest, Way::Kernel);
    plan.order = (!order.is_sorted()).then_some(order);
    Some(shares)
}

/// Cuts the host's slots into runs, and offers each to staging memory: its whole pages first, and then its ends.
/// Returns those that were taken, and the positions of the rest.
fn sort_runs(
    geometry: &Geometry,
    policy: Policy,
    host: &[i64],
    pairs: &[Range<usize>],
) -> Option<(Vec<StagedRuns>, Vec<Range<usize>>)> {
    let staged = |view: &Option<View>| StagedRuns::new(geometry, view.as_ref()?, pairs, host.len(), policy);
    let (mut by_page, mut by_slot, mut rest) = (staged(&geometry.by_page), staged(&geometry.by_slot), Vec::new());
    for run in runs(host.len(), |n| host[n - 1] + 1 == host[n]) {
        let pages = by_page.as_mut().and_then(|by_page| by_page.offer(host[run.start], run.clone()));
        let ends = pages.map_or([run.clone(), 0..0], |pages| [run.start..pages.start, pages.end..run.end]);
        for end in ends.into_iter().filter(|end| !end.is_empty()) {
            if by_slot.as_mut().and_then(|by_slot| by_slot.offer(host[end.start], end.clone())).is_none() {
                vectors::push(&mut rest, end).ok()?;
            }
        }
    }
    Some(([by_page, by_slot].into_iter().flatten().filter(|staged| !staged.runs.is_empty()).collect(), rest))
}

/// The runs that go through staging memory in one view of the host.
struct StagedRuns {
    layouts: Vec<StagingLayout>,
    runs: Vec<Range<usize>>,
    cost: u64,
    policy: Policy,
    unit_slots: usize,
    /// The most units that one copy can take, where the host's pages cut them.
    longest_run: u64,
    /// Of one unit: its bytes, and the copies' strips that have no gap to the next unit's, and that have one.
    bytes: u64,
    gapless: u64,
    gapped: u64,
}

impl StagedRuns {
    fn new(geometry: &Geometry, view: &View, pairs: &[Range<usize>], count: usize, policy: Policy) -> Option<Self> {
        let mut layouts = Vec::new();
        pairs.iter().try_for_each(|pairs| StagingLayout::cover(view, pairs.clone(), count, &mut layouts))?;
        let strips = || layouts.iter().flat_map(StagingLayout::copied).map(|(strip, _)| strip);
        let gapless = strips().filter(|strip| strip.is_gapless()).count() as u64;
        Some(Self {
            runs: Vec::new(),
            cost: 0,
            policy,
            unit_slots: view.unit_slots,
            longest_run: strips().map(|strip| strip.longest_run()).min()?,
            bytes: pairs.iter().map(|pairs| geometry.link_bytes(pairs)).sum::<u64>() * view.unit_slots as u64,
            gapless,
            gapped: strips().count() as u64 - gapless,
            layouts,
        })
    }

    /// Takes the whole units in a run of slots from `first`, if their copies pay, and returns their positions.
    fn offer(&mut self, first: i64, run: Range<usize>) -> Option<Range<usize>> {
        let start = run.start + (first as usize).next_multiple_of(self.unit_slots) - first as usize;
        let units = (run.end.checked_sub(start)? / self.unit_slots) as u64;
        let rows = Some(units.min(self.longest_run)).filter(|&rows| rows > 0)?;
        let cost = self.gapless * self.policy.copy_costs.plain + self.gapped * self.policy.copy_costs.of_rows(rows);
        let taken = (self.policy.forces_copies() || cost <= rows * self.bytes)
            .then(|| start..start + units as usize * self.unit_slots)?;
        vectors::push(&mut self.runs, taken.clone()).ok()?;
        self.cost += cost * units.div_ceil(rows);
        Some(taken)
    }
}

/// What the copies straight between the two sides would cost, if there can be such copies and each of them pays.
fn direct_cost(geometry: &Geometry, request: Request<'_>, pairs: &[Range<usize>], policy: Policy) -> Option<u64> {
    let costs = policy.copy_costs;
    let (dst, src) = (request.slots.dst?, request.slots.src?);
    let lengths = runs(dst.len(), |n| (dst[n - 1] + 1, src[n - 1] + 1) == (dst[n], src[n])).map(|run| run.len() as u64);
    let (count, shortest) = lengths.fold((0, u64::MAX), |(count, shortest), length| (count + 1, shortest.min(length)));
    let cost_of = |pair: usize| {
        let (host, cache) = geometry.direct_strips(pair)?;
        let longest = host.longest_plain_copy().min(cache.longest_plain_copy());
        let pays = policy.forces_copies() || shortest.min(longest).saturating_mul(host.width) >= costs.plain;
        pays.then(|| (dst.len() as u64).div_ceil(longest).max(count) * costs.plain)
    };
    pairs.iter().cloned().flatten().try_fold(0u64, |sum, pair| Some(sum.saturating_add(cost_of(pair)?)))
}

/// Cuts `count` positions before each one that does not continue its predecessor.
pub(super) fn runs(count: usize, continues: impl Fn(usize) -> bool) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let run = (start < count).then(|| start..(start + 1..count).find(|&n| !continues(n)).unwrap_or(count))?;
        start = run.end;
        Some(run)
    })
}

/// The drivers leave it undefined what overlapping copies in one batch do.
fn are_distinct(slots: &[i64]) -> bool {
    let Ok(mut runs) = vectors::collect(slots.chunk_by(|slot, next| slot + 1 == *next)) else { return false };
    runs.sort_unstable_by_key(|run| run[0]);
    runs.windows(2).all(|pair| pair[0][0] + pair[0].len() as i64 <= pair[1][0])
}
