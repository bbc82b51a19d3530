//! One worker's job: ranking the ids of a narrow range, in memory that stays in its cache.

/// Up to here a bitmap takes less time than a hash table and a sort.
const ROWS_PER_ID: usize = 1024;
const MOST_ROWS: usize = 1 << 26;

/// Replaces each id in `runs` by its rank among the distinct ones, and returns those. All lie in
/// `first..=first + last_row`.
pub fn rank(runs: &mut [&mut [i64]], first: i64, last_row: usize, sorted: bool) -> Vec<i64> {
    match runs.iter().map(|run| run.len()).sum() {
        0 => Vec::new(),
        ids if last_row < MOST_ROWS.min(ids * ROWS_PER_ID) => by_bitmap(runs, first, last_row),
        ids => by_hashing(runs, ids, sorted),
    }
}

fn for_each(runs: &mut [&mut [i64]], mut visit: impl FnMut(&mut i64)) {
    runs.iter_mut().for_each(|run| run.iter_mut().for_each(&mut visit));
}

fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then_some(word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        bit
    })
}

fn by_bitmap(runs: &mut [&mut [i64]], first: i64, last_row: usize) -> Vec<i64> {
    let mut words = vec![0_u64; last_row / 64 + 1];
    // Most words may be empty. A bit for each spares a look at them all.
    let mut occupied = vec![0_u64; last_row / 4096 + 1];
    for_each(runs, |id| {
        let row = (*id - first) as usize;
        words[row / 64] |= 1 << (row % 64);
        occupied[row / 4096] |= 1 << (row / 64 % 64);
    });

    let (mut unique, mut ranks) = (Vec::new(), vec![0; words.len()]);
    for (group, &numbers) in occupied.iter().enumerate() {
        for number in set_bits(numbers).map(|number| 64 * group + number) {
            ranks[number] = unique.len() as u32;
            set_bits(words[number]).for_each(|bit| unique.push(first + (64 * number + bit) as i64));
        }
    }
    for_each(runs, |id| {
        let row = (*id - first) as usize;
        *id = (ranks[row / 64] + (words[row / 64] & ((1 << (row % 64)) - 1)).count_ones()).into();
    });
    unique
}

fn by_hashing(runs: &mut [&mut [i64]], ids: usize, sorted: bool) -> Vec<i64> {
    // A slot holds an id's number in order of arrival, plus one.
    let (mut slots, mut arrivals) = (vec![0_u32; 2 * ids], Vec::<(i64, u32)>::new());
    let seed = fastrand::u64(..);
    for_each(runs, |id| {
        let mut slot = (((scramble(*id as u64, seed) >> 32) * slots.len() as u64) >> 32) as usize;
        while slots[slot] != 0 && arrivals[slots[slot] as usize - 1].0 != *id {
            slot = if slot + 1 == slots.len() { 0 } else { slot + 1 };
        }
        if slots[slot] == 0 {
            arrivals.push((*id, arrivals.len() as u32));
            slots[slot] = arrivals.len() as u32;
        }
        *id = (slots[slot] - 1).into();
    });
    if sorted {
        arrivals.sort_unstable_by_key(|arrival| arrival.0);
        let mut ranks = slots;
        arrivals.iter().zip(0..).for_each(|(arrival, rank)| ranks[arrival.1 as usize] = rank);
        for_each(runs, |number| *number = ranks[*number as usize].into());
    }
    arrivals.iter().map(|arrival| arrival.0).collect()
}

/// The finaliser of SplitMix64, whose top bits are all that is used. The seed is random, so no
/// fixed set of ids collides.
fn scramble(id: u64, seed: u64) -> u64 {
    let x = id.wrapping_add(seed);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb)
}
