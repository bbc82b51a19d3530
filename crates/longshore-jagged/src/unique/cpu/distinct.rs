//! The distinct ids of one table.
//!
//! The reverse index is the scratch space: each chunk of it holds its own ids, part by part, then their
//! ranks in their parts, and at last the result.

use longshore_runtime::internal::vectors::{self, Refused};
use rayon::prelude::*;

use super::part;
use super::split::{Split, Starts, first_ranks, restorer};
use crate::cpu::{CHUNK, Index, take, with_newer_instructions};

pub struct Distinct {
    /// With each chunk's starts. Without it there is one part, whose ids stay in their order.
    split: Option<(Split, Vec<Starts>)>,
    /// The distinct ids of each part.
    parts: Vec<Vec<i64>>,
}

impl Distinct {
    /// No id is negative or above `largest`.
    pub fn new<I: Index>(ids: &[I], largest: usize, sorted: bool, reverse: &mut [i64]) -> Result<Self, Refused> {
        let Some(split) = Split::new(ids.len(), largest) else {
            reverse.iter_mut().zip(ids).for_each(|(out, id)| *out = id.get());
            let whole = part::rank(&mut [reverse], 0, largest, sorted)?;
            return Ok(Self { split: None, parts: vectors::collect(std::iter::once(whole))? });
        };
        let chunks = ids.par_chunks(CHUNK).zip(reverse.par_chunks_mut(CHUNK));
        let starts = vectors::par_collect(chunks.map(|(ids, out)| {
            with_newer_instructions(
                #[inline(always)]
                || split.arrange(ids, out),
            )
        }))?;
        let parts = split.rank(reverse.chunks_mut(CHUNK), &starts, sorted)?;
        Ok(Self { split: Some((split, starts)), parts })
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
        let places = vectors::collect(self.parts.iter().map(|part| take(&mut unique, part.len())))?;
        places.into_par_iter().zip(&self.parts).with_min_len(16).for_each(|(place, part)| {
            place.iter_mut().zip(part).for_each(|(out, &id)| *out = I::of(id as usize));
        });

        let Some((split, starts)) = &self.split else {
            reverse.iter_mut().for_each(|rank| *rank += first as i64);
            return Ok(());
        };
        let first_ranks = first_ranks(&self.parts, first);
        let chunks = ids.par_chunks(CHUNK).zip(reverse.par_chunks_mut(CHUNK)).zip(starts);
        chunks.try_for_each(|((ids, reverse), starts)| {
            let ranks = vectors::collect(reverse.iter().map(|&rank| rank as u32))?;
            let (split, mut rank_of_next) = (*split, restorer(&ranks, starts, &first_ranks));
            with_newer_instructions(
                #[inline(always)]
                || reverse.iter_mut().zip(ids).for_each(|(out, &id)| *out = rank_of_next(split.part_of(id))),
            );
            Ok(())
        })
    }
}
