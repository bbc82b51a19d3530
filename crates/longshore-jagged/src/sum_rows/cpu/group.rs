//! A stable sort of the ids' positions by row, in two steps that workers take with nothing shared.

use longshore_runtime::internal::vectors::{self, Refused};
use rayon::prelude::*;

use crate::cpu::{CHUNK, Index};

const MOST_PARTS: usize = 256;
const IDS_PER_PART: usize = 2048;

/// The ids of each chunk, arranged by the top bits of their rows.
pub struct Parts {
    /// A row's part is the row without this many low bits.
    shift: u32,
    /// A row and a position for each id.
    entries: Vec<[u32; 2]>,
    /// For each chunk: where each part starts in it, and where the last ends.
    starts: Vec<[u16; MOST_PARTS + 1]>,
}

impl Parts {
    /// There is at least one row, and `reverse` is within them.
    pub fn new<I: Index>(reverse: &[I], rows: usize) -> Result<Self, Refused> {
        let parts = (reverse.len() / IDS_PER_PART).clamp(1, MOST_PARTS);
        let shift = rows.div_ceil(parts).next_power_of_two().ilog2();
        let mut entries = vectors::zeros(reverse.len())?;
        let chunks = reverse.par_chunks(CHUNK).zip(entries.par_chunks_mut(CHUNK)).enumerate();
        let starts = vectors::par_collect(chunks.map(|(chunk, (reverse, entries))| {
            let mut starts = [0; MOST_PARTS + 1];
            reverse.iter().for_each(|row| starts[(row.unsigned() >> shift) + 1] += 1);
            (0..MOST_PARTS).for_each(|part| starts[part + 1] += starts[part]);
            let mut next = starts;
            for (position, row) in (chunk * CHUNK..).zip(reverse) {
                let place: &mut u16 = &mut next[row.unsigned() >> shift];
                entries[usize::from(*place)] = [row.unsigned() as u32, position as u32];
                *place += 1;
            }
            starts
        }))?;
        Ok(Self { shift, entries, starts })
    }

    pub fn rows_in_each(&self) -> usize {
        1 << self.shift
    }

    /// Returns where each of a part's `rows` starts among its positions and the last ends, and those positions.
    pub fn sort(&self, part: usize, rows: usize) -> Result<(Vec<u32>, Vec<u32>), Refused> {
        let chunks = self.entries.chunks(CHUNK).zip(&self.starts);
        let entries = chunks.flat_map(|(entries, starts)| &entries[starts[part].into()..starts[part + 1].into()]);
        let entries = entries.map(|&[row, position]| (row as usize - (part << self.shift), position));
        let mut starts = vectors::zeros::<u32>(rows + 1)?;
        entries.clone().for_each(|(row, _)| starts[row] += 1);
        (0..rows).for_each(|row| starts[row + 1] += starts[row]);
        let mut positions = vectors::zeros(starts[rows] as usize)?;
        entries.rev().for_each(|(row, position)| {
            starts[row] -= 1;
            positions[starts[row] as usize] = position;
        });
        Ok((starts, positions))
    }
}
