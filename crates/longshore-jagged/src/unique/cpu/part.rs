//! One worker's job: ranking the ids of a narrow range, in memory that stays in its cache.

use longshore_runtime::internal::vectors::{self, Refused};

use crate::cpu::with_newer_instructions;

/// Up to here a bitmap takes less time than a hash table and a sort.
const ROWS_PER_ID: usize = 1024;
/// Such a bitmap takes about as much memory as the largest hash table: a little over 3 MiB.
const MOST_ROWS: usize = 1 << 24;

/// Replaces each id in `runs` by its rank among the distinct ones, and returns those. All lie in
/// `first..=first + last_row`.
pub fn rank(runs: &mut [&mut [i64]], first: i64, last_row: usize, sorted: bool) -> Result<Vec<i64>, Refused> {
    match len(runs) {
        0 => Ok(Vec::new()),
        ids if last_row < MOST_ROWS.min(ids * ROWS_PER_ID) => with_newer_instructions(
            #[inline(always)]
            || by_bitmap(runs, ids, first, last_row),
        ),
        ids => by_hashing(runs, ids, sorted),
    }
}

pub fn len(runs: &[&mut [i64]]) -> usize {
    runs.iter().map(|run| run.len()).sum()
}

#[inline(always)]
fn for_each(runs: &mut [&mut [i64]], mut visit: impl FnMut(&mut i64)) {
    for run in runs {
        for id in run.iter_mut() {
            visit(id);
        }
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then_some(word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        bit
    })
}

/// A bit for each byte, which is 0 or 1. The product gathers eight of them in its top byte.
fn as_bits(bytes: &[u8; 64]) -> u64 {
    let gather = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    bytes.as_chunks().0.iter().rev().fold(0, |bits, eight| bits << 8 | gather(eight))
}

#[inline(always)]
fn by_bitmap(runs: &mut [&mut [i64]], ids: usize, first: i64, last_row: usize) -> Result<Vec<i64>, Refused> {
    let mut words = vectors::zeros::<u64>(last_row / 64 + 1)?;
    // Most words may be empty. A byte for each spares a branch on them all.
    let mut occupied = vectors::zeros::<u8>(words.len().next_multiple_of(64))?;
    let (bits, flags) = (&mut words[..], &mut occupied[..=last_row / 64]);
    for_each(runs, move |id| {
        let row = (*id - first) as usize;
        bits[row / 64] |= 1 << (row % 64);
        flags[row / 64] = 1;
    });

    // Counting the bits is worth its time only where there are many ids to a word.
    let most = if ids > 4 * words.len() { words.iter().map(|word| word.count_ones() as usize).sum() } else { ids };
    let (mut unique, mut ranks) = (vectors::with_capacity(most)?, vectors::zeros(words.len())?);
    for (group, bytes) in occupied.as_chunks().0.iter().enumerate() {
        for number in set_bits(as_bits(bytes)).map(|number| 64 * group + number) {
            ranks[number] = unique.len() as u32;
            set_bits(words[number]).for_each(|bit| unique.push(first + (64 * number + bit) as i64));
        }
    }
    for_each(runs, |id| {
        let row = (*id - first) as usize;
        *id = (ranks[row / 64] + (words[row / 64] & ((1 << (row % 64)) - 1)).count_ones()).into();
    });
    Ok(unique)
}

fn by_hashing(runs: &mut [&mut [i64]], ids: usize, sorted: bool) -> Result<Vec<i64>, Refused> {
    // Distinct ids are numbered from 1 as they arrive, and an empty slot holds 0. Each id is put at
    // that number too, so only a collision takes a branch.
    let (mut slots, mut by_number) =
        (vectors::zeros::<u32>((4 * ids).min(u32::MAX as usize))?, vectors::zeros(ids + 1)?);
    let (seed, mut next) = (fastrand::u64(..), 1);
    for_each(runs, |id| {
        let mut slot = (((scramble(*id as u64, seed) >> 32) * slots.len() as u64) >> 32) as usize;
        (by_number[0], by_number[next as usize]) = (*id, *id);
        while by_number[slots[slot] as usize] != *id {
            slot = if slot + 1 == slots.len() { 0 } else { slot + 1 };
        }
        let is_new = u32::from(slots[slot] == 0);
        slots[slot] += is_new * next;
        next += is_new;
        *id = (slots[slot] - 1).into();
    });
    let arrivals = &by_number[1..next as usize];
    if !sorted {
        return vectors::collect(arrivals.iter().copied());
    }
    let mut numbered = vectors::collect(arrivals.iter().copied().zip(0..next))?;
    numbered.sort_unstable_by_key(|&(id, _)| id);
    let mut ranks = slots;
    numbered.iter().zip(0..).for_each(|(&(_, number), rank)| ranks[number as usize] = rank);
    for_each(runs, |number| *number = ranks[*number as usize].into());
    vectors::collect(numbered.iter().map(|&(id, _)| id))
}

/// The finaliser of SplitMix64, whose top bits are all that is used. The seed is random, so no
/// fixed set of ids collides.
fn scramble(id: u64, seed: u64) -> u64 {
    let x = id.wrapping_add(seed);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb)
}
