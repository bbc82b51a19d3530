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
use crate::cpu::{Index, check_offsets, for_index, largest, output, take};
use crate::fault::{Fault, Kind, STATUS_WORDS};
use crate::output::{Allocate, Output};

/// # Safety
/// As [`super::raw::unique_indices`].
pub unsafe fn unique_indices(job: &UniqueJob, allocate: Allocate) -> Result<usize> {
    // SAFETY: the caller vouches for the memory.
    unsafe { for_index!(job.batch.index(), run(job, allocate)) }
}

unsafe fn run<I: Index>(job: &UniqueJob, allocate: Allocate) -> Result<usize> {
    let UniqueJob { batch, options, .. } = job;
    // SAFETY: the caller vouches for the inputs.
    let [bases, group_starts, offsets, ids] =
        [job.bases, job.group_starts, batch.offsets, batch.ids].map(|view| unsafe { view.as_slice::<I>() });
    let inputs = Inputs { bases, group_starts, offsets, ids, batch_size: batch.batch_size };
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
        out.lengths.fill(I::of(0));
        out.offsets.fill(I::of(0));
        out.reverse.fill(0);
    }
    for (array, padding) in [(out.unique, 0), (out.counts, 0), (out.features, usize::MAX)] {
        array.iter_mut().skip(found.unwrap_or(0)).for_each(|entry| *entry = I::of(padding));
    }
    Ok(ids.len())
}

struct Inputs<'a, I> {
    bases: &'a [I],
    group_starts: &'a [I],
    offsets: &'a [I],
    ids: &'a [I],
    batch_size: usize,
}

/// `counts` and `features` are empty unless they were asked for.
struct Outputs<'a, I> {
    lengths: &'a mut [I],
    offsets: &'a mut [I],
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

impl<I: Index> Inputs<'_, I> {
    /// Returns the number of unique ids.
    fn deduplicate(&self, options: Options, out: &mut Outputs<I>) -> Result<usize, Failure> {
        self.check_tables().and_then(|()| check_offsets(self.offsets, self.ids.len())).map_err(Failure::Input)?;
        let tables = self.find_distinct(options, out.reverse)?;
        Ok(self.write(&tables, out)?)
    }

    fn feature_count(&self) -> usize {
        self.bases.len() - 1
    }

    fn positions(&self, features: &Range<usize>) -> Range<usize> {
        let start = |feature: usize| self.offsets[feature * self.batch_size].unsigned();
        start(features.start)..start(features.end)
    }

    fn check_tables(&self) -> Result<(), Fault> {
        let features = self.feature_count();
        let before = |array: &[I], entry: usize| entry.checked_sub(1).map_or(0, |before| array[before].get());
        if let Some(place) = (0..=features).find(|&t| self.bases[t].get() < before(self.bases, t)) {
            let (value, limit) = (self.bases[place].get(), before(self.bases, place));
            return Err(Fault { kind: Kind::BadBase, place, value, limit });
        }
        let limit = features as i64;
        let valid_starts = |g| match g {
            0 => 0..=0,
            _ if g == features => limit..=limit,
            _ => before(self.group_starts, g)..=limit,
        };
        match (0..=features).find(|&g| !valid_starts(g).contains(&self.group_starts[g].get())) {
            Some(place) => Err(Fault { kind: Kind::BadGroup, place, value: self.group_starts[place].get(), limit }),
            None => Ok(()),
        }
    }

    /// Returns the largest id of the table of these features.
    fn check_ids(&self, features: &Range<usize>) -> Result<usize, Fault> {
        let base = self.bases[features.start].get();
        let (limit, too_large) = if features.end == self.feature_count() {
            (I::MAX - base, Kind::KeyOverflow)
        } else {
            (self.bases[features.end].get() - base - 1, Kind::IdPastTable)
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
        let (mut sharers, mut end) = (vectors::with_capacity(self.feature_count())?, 0);
        for run in self.bases[..self.feature_count()].chunk_by(I::eq) {
            let features = end..end + run.len();
            end = features.end;
            sharers.push((take(&mut reverse, self.positions(&features).len()), features));
        }
        vectors::try_par_collect(sharers.into_par_iter().with_max_len(1).map(|(reverse, features)| {
            let largest = self.check_ids(&features).map_err(Failure::Input)?;
            let distinct = Distinct::new(&self.ids[self.positions(&features)], largest, !options.unsorted, reverse)?;
            Ok(Table { features, distinct })
        }))
    }

    /// Returns the number of unique ids.
    fn write(&self, tables: &[Table], out: &mut Outputs<I>) -> Result<usize, Refused> {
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
        shares.try_for_each(|(table, ([unique, counts, features], reverse))| {
            let first = unique_before[table.features.start];
            table.distinct.write(&self.ids[self.positions(&table.features)], first, unique, reverse)?;
            self.tally(&table.features, first, reverse, counts, features);
            Ok(())
        })?;
        self.write_lengths(&unique_before, out.lengths, out.offsets);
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
    fn write_lengths(&self, unique_before: &[usize], lengths: &mut [I], offsets: &mut [I]) {
        offsets[lengths.len()] = I::of(unique_before[self.feature_count()]);
        let features = lengths.par_chunks_mut(self.batch_size).zip(offsets.par_chunks_mut(self.batch_size));
        features.enumerate().for_each(|(feature, (lengths, offsets))| {
            let next_group = self.group_starts.partition_point(|start| start.unsigned() <= feature);
            let [begin, end] = [next_group - 1, next_group].map(|group| self.group_starts[group].unsigned());
            let (unique, samples) = (unique_before[end] - unique_before[begin], (end - begin) * self.batch_size);
            let (each, spare) = (unique / samples, unique % samples);
            for (n, (length, offset)) in ((feature - begin) * self.batch_size..).zip(lengths.iter_mut().zip(offsets)) {
                *length = I::of(each + usize::from(n < spare));
                *offset = I::of(unique_before[begin] + n * each + n.min(spare));
            }
        });
    }
}
