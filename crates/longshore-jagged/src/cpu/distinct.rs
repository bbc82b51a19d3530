//! The distinct ids of one table.
//!
//! The ids are split by their top bits into parts, which workers rank with nothing shared between
//! them. The reverse index is the scratch space: each chunk of it holds its own ids, part by part,
//! then their ranks in their parts, and at last the result.

use rayon::prelude::*;

use super::{CHUNK, Index, largest, part, take};
use crate::host::{self, Refused};

const MOST_PARTS: usize = 256;
const IDS_PER_PART: usize = 1024;
/// A range this narrow is split only to share out a great many ids.
const NARROW: usize = 1 << 18;

/// A wide part with more ids than this is split again.
const CROWDED: usize = 4 * CHUNK;

/// Where each part starts in a chunk.
type Starts = [u16; MOST_PARTS];

pub struct Distinct {
    /// An id's part is the id without this many low bits.
    shift: u32,
    /// By chunk. It is empty if there is only one part, whose ids stay in their order.
    starts: Vec<Starts>,
    /// The distinct ids of each part.
    parts: Vec<Vec<i64>>,
}

impl Distinct {
    /// No id is negative or above `largest`.
    pub fn new<I: Index>(ids: &[I], largest: usize, sorted: bool, reverse: &mut [i64]) -> Result<Self, Refused> {
        let wanted = ids.len() / if largest < NARROW { CROWDED } else { IDS_PER_PART };
        let shift = (usize::BITS - largest.leading_zeros()).saturating_sub(wanted.clamp(1, MOST_PARTS).ilog2());
        if largest >> shift == 0 {
            reverse.iter_mut().zip(ids).for_each(|(out, id)| *out = id.get());
            let parts = host::collect([part::rank(&mut [reverse], 0, largest, sorted)?].into_iter())?;
            return Ok(Self { shift, starts: Vec::new(), parts });
        }

        let chunks = ids.par_chunks(CHUNK).zip(reverse.par_chunks_mut(CHUNK));
        let starts = host::par_collect(chunks.map(|(ids, out)| split(ids, shift, out)))?;
        let mut runs = host::with_capacity((largest >> shift) + 1)?;
        for _ in 0..=largest >> shift {
            runs.push(host::with_capacity(starts.len())?);
        }
        for (mut chunk, starts) in reverse.chunks_mut(CHUNK).zip(&starts) {
            for (part, runs) in runs.iter_mut().enumerate() {
                let len = starts.get(part + 1).map_or(CHUNK, |next| (next - starts[part]).into());
                runs.push(take(&mut chunk, len));
            }
        }
        let parts = runs.into_par_iter().enumerate();
        let parts = parts.map(|(part, mut runs)| {
            if 1_usize << shift > NARROW && runs.iter().map(|run| run.len()).sum::<usize>() > CROWDED {
                return split_again(&mut runs, sorted);
            }
            part::rank(&mut runs, (part << shift) as i64, (1 << shift) - 1, sorted)
        });
        Ok(Self { shift, starts, parts: host::try_par_collect(parts)? })
    }

    pub fn len(&self) -> usize {
        self.parts.iter().map(Vec::len).sum()
    }

    /// Completes the table's share of both outputs. Its first unique id has rank `first`.
    pub fn write<I: Index>(
        &self,
        ids: &[I],
        first: usize,
        mut unique: &mut [I],
        reverse: &mut [i64],
    ) -> Result<(), Refused> {
        let (mut first_ranks, mut rank) = ([0; MOST_PARTS], first);
        let places = self.parts.iter().zip(&mut first_ranks).map(|(part, first_rank)| {
            *first_rank = rank as i64;
            rank += part.len();
            take(&mut unique, part.len())
        });
        host::collect(places)?.into_par_iter().zip(&self.parts).with_min_len(16).for_each(|(place, part)| {
            place.iter_mut().zip(part).for_each(|(out, &id)| *out = I::of(id as usize));
        });

        if self.starts.is_empty() {
            reverse.iter_mut().for_each(|rank| *rank += first as i64);
            return Ok(());
        }
        let chunks = ids.par_chunks(CHUNK).zip(reverse.par_chunks_mut(CHUNK)).zip(&self.starts);
        chunks.try_for_each(|((ids, reverse), starts)| {
            let (ranks, mut next) = (host::collect(reverse.iter().map(|&rank| rank as u32))?, *starts);
            for (out, &id) in reverse.iter_mut().zip(ids) {
                let part = part_of(id, self.shift);
                *out = first_ranks[part] + i64::from(ranks[usize::from(next[part])]);
                next[part] += 1;
            }
            Ok(())
        })
    }
}

/// As [`part::rank`], for ids that crowd together: their own range is treated as a table.
fn split_again(runs: &mut [&mut [i64]], sorted: bool) -> Result<Vec<i64>, Refused> {
    let smallest = runs.par_iter().filter_map(|run| run.iter().copied().min()).min().unwrap_or(0);
    let mut rows = host::with_capacity(runs.iter().map(|run| run.len()).sum())?;
    runs.iter().for_each(|run| rows.extend(run.iter().map(|id| id - smallest)));
    let mut ranks = host::zeros(rows.len())?;
    let distinct = Distinct::new(&rows, largest(&rows).unwrap_or(0), sorted, &mut ranks)?;
    let mut unique = host::zeros(distinct.len())?;
    distinct.write(&rows, 0, &mut unique, &mut ranks)?;

    let mut ranks = &mut ranks[..];
    runs.iter_mut().for_each(|run| run.copy_from_slice(take(&mut ranks, run.len())));
    unique.iter_mut().for_each(|row| *row += smallest);
    Ok(unique)
}

fn part_of<I: Index>(id: I, shift: u32) -> usize {
    (id.unsigned() >> shift) % MOST_PARTS
}

/// Copies a chunk's ids to `out`, part by part, and otherwise in their order.
fn split<I: Index>(ids: &[I], shift: u32, out: &mut [i64]) -> Starts {
    let mut starts = [0; MOST_PARTS];
    ids.iter().for_each(|&id| starts[part_of(id, shift)] += 1);
    let mut end = 0;
    for start in &mut starts {
        (*start, end) = (end, end + *start);
    }
    let mut next = starts;
    for &id in ids {
        let place = &mut next[part_of(id, shift)];
        out[usize::from(*place)] = id.get();
        *place += 1;
    }
    starts
}
