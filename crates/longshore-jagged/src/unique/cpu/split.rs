//! Splitting ids by their top bits into parts, which workers rank with nothing shared between them.
//!
//! Ids are never moved far: each stretch of them is arranged part by part where it lies, and a part is a
//! list of runs in all the stretches.

use longshore_runtime::internal::vectors::{self, Refused};
use rayon::prelude::*;

use super::{crowd, part};
use crate::cpu::{CHUNK, Index, take};

const MOST_PARTS: usize = 256;
const IDS_PER_PART: usize = 1024;
/// A range this narrow is split only to share out a great many ids.
const NARROW: usize = 1 << 18;
/// A wide part with more ids than this is split again.
const CROWDED: usize = 4 * CHUNK;

/// Where each part starts in a stretch, and where the last ends.
pub type Starts = [u16; MOST_PARTS + 1];
/// The rank of each part's first distinct id.
pub type FirstRanks = [i64; MOST_PARTS];

#[derive(Clone, Copy)]
pub struct Split {
    /// An id's part is the id without this many low bits.
    shift: u32,
    parts: usize,
}

impl Split {
    /// For so many `ids` from 0 to `largest`, unless they are better left whole.
    pub fn new(ids: usize, largest: usize) -> Option<Self> {
        let wanted = ids / if largest < NARROW { CROWDED } else { IDS_PER_PART };
        let shift = (usize::BITS - largest.leading_zeros()).saturating_sub(wanted.clamp(1, MOST_PARTS).ilog2());
        (largest >> shift > 0).then_some(Self { shift, parts: (largest >> shift) + 1 })
    }

    pub fn part_of<I: Index>(self, id: I) -> u8 {
        (id.unsigned() >> self.shift) as u8
    }

    /// Copies a stretch's ids to `out`, part by part, and otherwise in their order.
    #[inline(always)]
    pub fn arrange<I: Index>(self, ids: &[I], out: &mut [i64]) -> Starts {
        let mut starts = [0; MOST_PARTS + 1];
        ids.iter().for_each(|&id| starts[usize::from(self.part_of(id))] += 1);
        let mut end = 0;
        for start in &mut starts {
            (*start, end) = (end, end + *start);
        }
        let mut next = starts;
        for &id in ids {
            let place = &mut next[usize::from(self.part_of(id))];
            out[usize::from(*place)] = id.get();
            *place += 1;
        }
        starts
    }

    /// Replaces each id in `arranged`, which is one stretch after another, by its rank in its part. Returns
    /// the distinct ids of each part.
    pub fn rank<'a>(
        self,
        arranged: impl Iterator<Item = &'a mut [i64]>,
        starts: &[Starts],
        sorted: bool,
    ) -> Result<Vec<Vec<i64>>, Refused> {
        let rows = 1 << self.shift;
        vectors::try_par_collect(self.runs(arranged, starts)?.into_par_iter().enumerate().map(|(part, mut runs)| {
            if rows > NARROW && part::len(&runs) > CROWDED {
                return crowd::rank(&mut runs, sorted);
            }
            part::rank(&mut runs, (part * rows) as i64, rows - 1, sorted)
        }))
    }

    /// Cuts `arranged` into the runs of each part.
    fn runs<'a>(
        self,
        mut arranged: impl Iterator<Item = &'a mut [i64]>,
        starts: &[Starts],
    ) -> Result<Vec<Vec<&'a mut [i64]>>, Refused> {
        let mut parts = vectors::with_capacity(self.parts)?;
        for _ in 0..self.parts {
            parts.push(vectors::with_capacity(starts.len())?);
        }
        let mut rest: &mut [i64] = &mut [];
        for starts in starts {
            for (runs, bounds) in parts.iter_mut().zip(starts.windows(2)) {
                let mut missing = usize::from(bounds[1] - bounds[0]);
                while missing > 0 {
                    if rest.is_empty() {
                        rest = arranged.next().expect("the starts count these ids");
                    }
                    let run = take(&mut rest, missing);
                    missing -= run.len();
                    vectors::push(runs, run)?;
                }
            }
        }
        Ok(parts)
    }
}

/// The ranks of parts that follow each other from `first`.
pub fn first_ranks(parts: &[Vec<i64>], mut first: usize) -> FirstRanks {
    let mut ranks = [0; MOST_PARTS];
    for (rank, part) in ranks.iter_mut().zip(parts) {
        *rank = first as i64;
        first += part.len();
    }
    ranks
}

/// Undoes [`Split::arrange`] for a stretch whose ids have become `ranks` in their parts. Given the part of
/// one id after another, in their first order, it gives that id's rank among all.
pub fn restorer(ranks: &[u32], starts: &Starts, first_ranks: &FirstRanks) -> impl FnMut(u8) -> i64 {
    let mut next = *starts;
    move |part| {
        let place = &mut next[usize::from(part)];
        let rank = ranks[usize::from(*place)];
        *place += 1;
        first_ranks[usize::from(part)] + i64::from(rank)
    }
}
