//! The copies that carry a burst over the link, and what each costs.

use longshore_runtime::internal::vectors::{self, Refused};

use super::shares::runs;
use super::{Burst, Geometry, MIB, Plan};
use crate::describe::{Sides, Strip};

/// The bytes from which a copy pays: the copy engine then nearly fills the link, and the host keeps ahead of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CopyCosts {
    pub(super) plain: u64,
}

impl CopyCosts {
    /// A copy takes the host 0.6 µs in a batch, and several alone.
    pub const fn new(batches_copies: bool) -> Self {
        Self { plain: if batches_copies { 48 << 10 } else { 512 << 10 } }
    }

    /// Of evenly spaced rows, as a strided copy or one by one.
    pub(super) fn of_rows(self, rows: u64) -> u64 {
        (rows * self.plain).min(Self::strided(rows))
    }

    /// The link idles for 3 µs before each strided copy. Beside a model, rows of 16 KiB reach only two thirds of
    /// its rate.
    fn strided(rows: u64) -> u64 {
        (2 * MIB).max(rows * (32 << 10))
    }
}

/// Where a copy's rows lie on one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spot {
    /// The pair whose buffer they lie in, or `None` for staging memory, whose addresses start at 0.
    pub buffer: Option<usize>,
    pub address: u64,
    pub pitch: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkCopy {
    pub spots: Sides<Spot>,
    pub width: u64,
    pub rows: u64,
}

impl Plan {
    /// `slots` are the lists that the plan was made for, in its order.
    pub fn copies(
        &self,
        geometry: &Geometry,
        costs: CopyCosts,
        burst: &Burst,
        slots: Sides<Option<&[i64]>>,
    ) -> Result<Vec<LinkCopy>, Refused> {
        let (direction, chunk, mut copies) = (geometry.direction, &burst.chunk, Vec::new());
        let slots = slots.map(|list| list.map_or(&[][..], |list| &list[burst.positions.clone()]));
        let (host, cache) = (direction.host(slots), direction.cache(slots));
        let mut add = |host: Spot, gpu: Spot, width: u64, rows: u64| {
            let spots = direction.sides(host, gpu);
            if host.pitch == width && gpu.pitch == width {
                vectors::push(&mut copies, LinkCopy { spots, width: rows * width, rows: 1 })
            } else if chunk.layout.is_some() && CopyCosts::strided(rows) < rows * costs.plain {
                vectors::push(&mut copies, LinkCopy { spots, width, rows })
            } else {
                let row = |n: u64| spots.map(|spot| Spot { address: spot.address + n * spot.pitch, ..spot });
                (0..rows).try_for_each(|n| vectors::push(&mut copies, LinkCopy { spots: row(n), width, rows: 1 }))
            }
        };

        if let Some(layout) = self.layout_of(chunk) {
            let unit = |n: usize| host[n * layout.unit_slots] as u64 / layout.unit_slots as u64;
            let runs = vectors::collect(runs(host.len() / layout.unit_slots, |n| unit(n - 1) + 1 == unit(n)))?;
            let earlier = ((burst.positions.start - chunk.positions.start) / layout.unit_slots) as u64;
            for (strip, staged) in layout.copied() {
                for run in &runs {
                    let (mut n, pitch) = (run.start as u64, u64::from(staged.pitch));
                    while n < run.end as u64 {
                        let first = unit(n as usize);
                        let rows = (run.end as u64 - n).min(strip.rest_of_page(first));
                        let gpu =
                            Spot { buffer: None, address: u64::from(staged.offset) + (earlier + n) * pitch, pitch };
                        add(spot(strip, first), gpu, strip.width, rows)?;
                        n += rows;
                    }
                }
            }
        } else {
            let runs =
                vectors::collect(runs(host.len(), |n| (host[n - 1] + 1, cache[n - 1] + 1) == (host[n], cache[n])))?;
            for (on_host, in_cache) in chunk.pairs.clone().filter_map(|pair| geometry.direct_strips(pair)) {
                for run in &runs {
                    let mut n = run.start;
                    while n < run.end {
                        let (from, to) = (host[n] as u64, cache[n] as u64);
                        let rows =
                            ((run.end - n) as u64).min(on_host.rest_of_page(from)).min(in_cache.rest_of_page(to));
                        add(spot(&on_host, from), spot(&in_cache, to), on_host.width, rows)?;
                        n += rows as usize;
                    }
                }
            }
        }
        Ok(copies)
    }
}

fn spot(strip: &Strip, slot: u64) -> Spot {
    Spot { buffer: Some(strip.buffer), address: strip.place.row(slot), pitch: strip.place.slot_stride }
}
