//! A part with too many ids for one worker. Its own range is split again, as often as it takes.
//!
//! The ids stay in their runs, so each round takes only a byte an id: the part that it went to.

use longshore_runtime::internal::vectors::{self, Refused};
use rayon::prelude::*;

use super::part;
use super::split::{Split, first_ranks, restorer};
use crate::cpu::{CHUNK, largest, take};

type Runs<'a> = [&'a mut [i64]];

/// As [`part::rank`].
pub fn rank(runs: &mut Runs, sorted: bool) -> Result<Vec<i64>, Refused> {
    let first = runs.par_iter().filter_map(|run| run.iter().copied().min()).min().unwrap_or(0);
    let last_row = runs.par_iter().filter_map(|run| largest(run)).max().unwrap_or(0) - first as usize;
    let Some(split) = Split::new(part::len(runs), last_row) else { return part::rank(runs, first, last_row, sorted) };

    let mut stretches = stretches(runs)?;
    let mut parts_of_ids = vectors::collect(stretches.iter().map(|_| Vec::new()))?;
    let starts = vectors::try_par_collect(stretches.par_iter_mut().zip(&mut parts_of_ids).map(|(stretch, parts)| {
        let rows = gather(stretch, |id| id - first)?;
        *parts = vectors::collect(rows.iter().map(|&row| split.part_of(row)))?;
        let mut arranged = vectors::zeros(rows.len())?;
        let starts = split.arrange(&rows, &mut arranged);
        scatter(stretch, &arranged, |row| row);
        Ok::<_, Refused>(starts)
    }))?;
    let arranged = stretches.iter_mut().flat_map(|stretch| stretch.iter_mut().map(|run| &mut **run));
    let parts = split.rank(arranged, &starts, sorted)?;

    let first_ranks = first_ranks(&parts, 0);
    stretches.into_par_iter().zip(parts_of_ids).zip(&starts).try_for_each(|((stretch, parts), starts)| {
        gather(stretch, |rank| rank as u32)
            .map(|ranks| scatter(stretch, &parts, restorer(&ranks, starts, &first_ranks)))
    })?;
    let mut unique = vectors::with_capacity(parts.iter().map(Vec::len).sum())?;
    parts.into_iter().for_each(|rows| unique.extend(rows.into_iter().map(|row| first + row)));
    Ok(unique)
}

/// Joins neighbouring runs until they have a chunk's worth of ids. Splitting each short run by itself would
/// multiply their number in every round.
fn stretches<'a, 'b>(mut runs: &'a mut Runs<'b>) -> Result<Vec<&'a mut Runs<'b>>, Refused> {
    let mut stretches = Vec::new();
    while !runs.is_empty() {
        let mut ids = 0;
        let last = runs.iter().position(|run| {
            ids += run.len();
            ids >= CHUNK
        });
        vectors::push(&mut stretches, take(&mut runs, last.map_or(usize::MAX, |last| last + 1)))?;
    }
    Ok(stretches)
}

fn gather<T>(runs: &Runs, convert: impl Fn(i64) -> T) -> Result<Vec<T>, Refused> {
    let mut values = vectors::with_capacity(part::len(runs))?;
    runs.iter().for_each(|run| values.extend(run.iter().map(|&entry| convert(entry))));
    Ok(values)
}

fn scatter<T: Copy>(runs: &mut Runs, values: &[T], mut convert: impl FnMut(T) -> i64) {
    let mut values = values.iter();
    runs.iter_mut().for_each(|run| run.iter_mut().zip(&mut values).for_each(|(out, &value)| *out = convert(value)));
}
