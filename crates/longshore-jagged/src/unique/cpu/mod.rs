//! On the CPU. Tables are worked on side by side, and a large one by several workers.

mod crowd;
mod distinct;
mod part;
mod split;

use std::ops::Range;

use longshore_runtime::Result;
use longshore_runtime::internal::parallel;
use longshore_runtime::internal::vectors::{self, Refused};
use rayon::prelude::*;

use self::distinct::Distinct;
use super::Options;
use super::raw::{UniqueJob, Verdict};
use crate::array::{Element, View};
use crate::batch::Batch;
use crate::cpu::{Index, check_offsets, for_index, largest, output, take};
use crate::fault::{Fault, Kind, STATUS_WORDS};
use crate::output::{Allocate, Output};

/// # Safety
/// As [`super::raw::unique_indices`].
pub unsafe fn unique_indices(job: &UniqueJob, allocate: Allocate) -> Result<usize> {
    // SAFETY: the caller vouches for the memory.
    unsafe { for_index!(job.batch.index(), job.batch.offsets.element, run(job, allocate)) }
}

unsafe fn run<I: Index, O: Index>(job: &UniqueJob, allocate: Allocate) -> Result<usize> {
    let UniqueJob { batch, options, .. } = job;
    // SAFETY: the caller vouches for the inputs.
    let inputs = unsafe {
        let (bases, group_starts) = (widened(job.bases)?, widened(job.group_starts)?);
        let largest_key = if job.bases.element == Element::I64 { i64::MAX } else { I::MAX };
        Inputs::<I, O> {
            bases,
            group_starts,
            offsets: batch.offsets.as_slice(),
            ids: batch.ids.as_slice(),
            batch,
            largest_key,
        }
    };
    let ids = inputs.ids;
    let padded = job.verdict == Verdict::LeftOnDevice;
    // SAFETY: the caller vouches for `allocate`.
    let (status, mut out) = unsafe {
        let status = if padded { output(allocate, Output::Status, STATUS_WORDS)? } else { &mut [] };
        let out = Outputs {
            lengths: output(allocate, Output::Lengths, batch.samples())?,
            offsets: output(allocate, Output::Offsets, batch.samples() + 1)?,
            unique: output(allocate, Output::Unique, ids.len())?,
            reverse: output(allocate, Output::Reverse, ids.len())?,
            counts: if options.counts { output(allocate, Output::Counts, ids.len())? } else { &mut [] },
            features: if options.features { output(allocate, Output::Features, ids.len())? } else { &mut [] },
        };
        (status, out)
    };
    let found = match parallel(|| inputs.deduplicate(*options, &mut out))? {
        Ok(unique) => Ok(unique),
        Err(Failure::Input(fault)) => Err(fault),
        Err(Failure::Memory(refused)) => return Err(refused.into()),
    };
    if !padded {
        return Ok(found?);
    }

    status.copy_from_slice(&found.map_or_else(Fault::status, |unique| [unique as i64, 0, 0, 0, 0, 0]));
    if found.is_err() {
        out.lengths.fill(O::of(0));
        out.offsets.fill(O::of(0));
        out.reverse.fill(0);
    }
    for (array, padding) in [(out.unique, 0), (out.counts, 0), (out.features, usize::MAX)] {
        array.iter_mut().skip(found.unwrap_or(0)).for_each(|entry| *entry = I::of(padding));
    }
    Ok(ids.len())
}

/// A copy of one of the tables' arrays.
///
/// # Safety
/// As [`View::as_slice`].
unsafe fn widened(array: View) -> Result<Vec<i64>, Refused> {
    unsafe fn run<I: Index>(array: View) -> Result<Vec<i64>, Refused> {
        // SAFETY: the caller vouches for the memory.
        vectors::collect(unsafe { array.as_slice::<I>() }.iter().map(|entry| entry.get()))
    }
    // SAFETY: as above.
    unsafe { for_index!(array.element, run(array)) }
}

struct Inputs<'a, I, O> {
    bases: Vec<i64>,
    group_starts: Vec<i64>,
    offsets: &'a [O],
    ids: &'a [I],
    batch: &'a Batch,
    largest_key: i64,
}

/// `counts` and `features` are empty unless they were asked for.
struct Outputs<'a, I, O> {
    lengths: &'a mut [O],
    offsets: &'a mut [O],
    unique: &'a mut [I],
    reverse: &'a mut [i64],
    counts: &'a mut [I],
    features: &'a mut [I],
}

struct Table {
    features: Range<usize>,
    distinct: Distinct,
}

/// Only bad input has a place in a status.
enum Failure {
    Input(Fault),
    Memory(Refused),
}

impl From<Refused> for Failure {
    fn from(refused: Refused) -> Self {
        Self::Memory(refused)
    }
}

impl<I: Index, O: Index> Inputs<'_, I, O> {
    /// Returns the number of unique ids.
    fn deduplicate(&self, options: Options, out: &mut Outputs<I, O>) -> Result<usize, Failure> {
        self.check_tables().and_then(|()| check_offsets(self.offsets, self.ids.len())).map_err(Failure::Input)?;
        self.check_groups().map_err(Failure::Input)?;
        let tables = self.find_distinct(options, out.reverse)?;
        Ok(self.write(&tables, out)?)
    }

    fn feature_count(&self) -> usize {
        self.bases.len() - 1
    }

    fn positions(&self, features: &Range<usize>) -> Range<usize> {
        let start = |feature: usize| self.offsets[self.batch.first_sample(feature)].unsigned();
        start(features.start)..start(features.end)
    }

    fn check_tables(&self) -> Result<(), Fault> {
        let features = self.feature_count();
        let before = |array: &[i64], entry: usize| entry.checked_sub(1).map_or(0, |before| array[before]);
        if let Some(place) = (0..=features).find(|&t| self.bases[t] < before(&self.bases, t)) {
            let (value, limit) = (self.bases[place], before(&self.bases, place));
            return Err(Fault { kind: Kind::BadBase, place, value, limit });
        }
        let limit = features as i64;
        let valid_starts = |g| match g {
            0 => 0..=0,
            _ if g == features => limit..=limit,
            _ => before(&self.group_starts, g)..=limit,
        };
        match (0..=features).find(|&g| !valid_starts(g).contains(&self.group_starts[g])) {
            Some(place) => Err(Fault { kind: Kind::BadGroup, place, value: self.group_starts[place], limit }),
            None => Ok(()),
        }
    }

    fn group_of(&self, feature: usize) -> Range<usize> {
        let next = self.group_starts.partition_point(|start| start.unsigned() <= feature);
        self.group_starts[next - 1].unsigned()..self.group_starts[next].unsigned()
    }

    /// The features of each table.
    fn tables(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        self.bases[..self.feature_count()].chunk_by(i64::eq).map(move |sharers| {
            end += sharers.len();
            end - sharers.len()..end
        })
    }

    /// A table's ids go to the samples of its last feature's group, so that must have some.
    fn check_groups(&self) -> Result<(), Fault> {
        let is_stranded = |features: &Range<usize>| {
            let Range { start, end } = self.group_of(features.end - 1);
            self.batch.first_sample(start) == self.batch.first_sample(end) && !self.positions(features).is_empty()
        };
        match self.batch.first_samples.as_ref().and_then(|_| self.tables().find(is_stranded)) {
            Some(features) => {
                Err(Fault { kind: Kind::GroupWithoutSamples, place: features.end - 1, value: 0, limit: 0 })
            }
            None => Ok(()),
        }
    }

    /// Returns the largest id of the table of these features.
    fn check_ids(&self, features: &Range<usize>) -> Result<usize, Fault> {
        let base = self.bases[features.start];
        let (limit, too_large) = if features.end == self.feature_count() {
            (self.largest_key - base, Kind::KeyOverflow)
        } else {
            (self.bases[features.end] - base - 1, Kind::IdPastTable)
        };
        let largest = largest(&self.ids[self.positions(features)]).unwrap_or(0);
        let first_fault = |place: usize| {
            let value =
                self.ids[self.positions(&(place..place + 1))].iter().find(|id| id.unsigned() > limit as usize)?;
            let kind = if value.get() < 0 { Kind::NegativeId } else { too_large };
            Some(Fault { kind, place, value: value.get(), limit })
        };
        if largest > limit as usize { features.clone().find_map(first_fault).map_or(Ok(0), Err) } else { Ok(largest) }
    }

    fn find_distinct(&self, options: Options, mut reverse: &mut [i64]) -> Result<Vec<Table>, Failure> {
        let sharers = self.tables().map(|features| (take(&mut reverse, self.positions(&features).len()), features));
        let sharers = vectors::collect(sharers)?;
        vectors::try_par_collect(sharers.into_par_iter().with_max_len(1).map(|(reverse, features)| {
            let largest = self.check_ids(&features).map_err(Failure::Input)?;
            let distinct = Distinct::new(&self.ids[self.positions(&features)], largest, !options.unsorted, reverse)?;
            Ok(Table { features, distinct })
        }))
    }

    /// Returns the number of unique ids.
    fn write(&self, tables: &[Table], out: &mut Outputs<I, O>) -> Result<usize, Refused> {
        // By feature: how many unique ids the tables before its own have.
        let mut unique_before = vectors::with_capacity(self.bases.len())?;
        let mut total = 0;
        let (mut unique, mut reverse) = (&mut *out.unique, &mut *out.reverse);
        let (mut counts, mut features) = (&mut *out.counts, &mut *out.features);
        let shares = vectors::collect(tables.iter().map(|table| {
            let len = table.distinct.len();
            unique_before.resize(table.features.end, total);
            total += len;
            let by_unique_id = [&mut unique, &mut counts, &mut features].map(|rest| take(rest, len));
            (by_unique_id, take(&mut reverse, self.positions(&table.features).len()))
        }))?;
        unique_before.push(total);
        let shares = tables.par_iter().zip(shares).with_max_len(1);
        let write_ids = || {
            shares.try_for_each(|(table, ([unique, counts, features], reverse))| {
                let first = unique_before[table.features.start];
                table.distinct.write(&self.ids[self.positions(&table.features)], first, unique, reverse)?;
                self.tally(&table.features, first, reverse, counts, features);
                Ok(())
            })
        };
        let written = rayon::join(write_ids, || self.write_lengths(&unique_before, out.lengths, out.offsets));
        written.0.and(written.1)?;
        Ok(total)
    }

    /// All of the slices are one table's parts.
    fn tally(&self, features: &Range<usize>, first: usize, mut reverse: &[i64], counts: &mut [I], lowest: &mut [I]) {
        if !counts.is_empty() {
            counts.fill(I::of(0));
            for &rank in reverse {
                let count = &mut counts[rank as usize - first];
                *count = I::of(count.unsigned() + 1);
            }
        }
        if !lowest.is_empty() {
            for feature in features.clone().rev() {
                let own;
                (reverse, own) = reverse.split_at(reverse.len() - self.positions(&(feature..feature + 1)).len());
                own.iter().for_each(|&rank| lowest[rank as usize - first] = I::of(feature));
            }
        }
    }

    /// A group's unique ids are dealt evenly to its samples, the first of which get one more.
    fn write_lengths(
        &self,
        unique_before: &[usize],
        mut lengths: &mut [O],
        mut offsets: &mut [O],
    ) -> Result<(), Refused> {
        offsets[lengths.len()] = O::of(unique_before[self.feature_count()]);
        let first_sample = |feature| self.batch.first_sample(feature);
        let shares = vectors::collect((0..self.feature_count()).map(|feature| {
            let samples = first_sample(feature + 1) - first_sample(feature);
            (take(&mut lengths, samples), take(&mut offsets, samples))
        }))?;
        shares.into_par_iter().enumerate().for_each(|(feature, (lengths, offsets))| {
            let Range { start, end } = self.group_of(feature);
            let (unique, samples) =
                (unique_before[end] - unique_before[start], first_sample(end) - first_sample(start));
            let (each, spare) = (unique / samples.max(1), unique % samples.max(1));
            for (n, (length, offset)) in
                (first_sample(feature) - first_sample(start)..).zip(lengths.iter_mut().zip(offsets))
            {
                *length = O::of(each + usize::from(n < spare));
                *offset = O::of(unique_before[start] + n * each + n.min(spare));
            }
        });
        Ok(())
    }
}
