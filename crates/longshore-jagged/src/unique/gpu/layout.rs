//! Where everything lies in the workspace. Its size follows the ids, and never the tables' sizes.

use super::args::{Args, SortArgs};
use crate::output::Arena;

const CELL_BYTES: usize = 16;
/// As in `unique.cuh` and `sort.cuh`.
const SAMPLED: usize = 256;
const FINE: usize = 64;
/// The most keys that `sort_top` is given, where another level could spare it. Its time is quadratic.
const TOP_KEYS: usize = 8192;
/// No tile of a scan is shorter.
const SHORTEST_SCAN_TILE: usize = 512;

/// How many cells the bitmap may have. Each call clears and scans those in use, which at 64 MiB
/// takes about as long as the launches that hashing adds. The cap keeps a bit's number below 2^31.
fn cell_capacity(ids: usize) -> usize {
    ((ids << 10).min(64 << 20) + 2 * ids).clamp(4096, 256 << 20) / CELL_BYTES
}

/// A batch's arrays in the workspace.
pub struct Layout {
    /// The workspace's fields are set.
    pub args: Args,
    places: u64,
    /// Levels 1 and 2 of the sort, in order.
    sorted: [u64; 2],
    counters: u64,
    end: u64,
}

/// The launches of a sort: `sort_top`, and then each lower level with its most keys and buckets.
pub struct Sort {
    pub top: (SortArgs, usize),
    pub levels: Vec<(SortArgs, usize, usize)>,
}

fn bucket_entries(keys: usize) -> usize {
    (keys / SAMPLED + 1) * FINE + 1
}

fn scan_entries(entries: usize) -> usize {
    entries / SHORTEST_SCAN_TILE + 2
}

impl Layout {
    /// The bytes of the two parts of a workspace: any contents, and zeros.
    pub fn bytes(features: usize, ids: usize) -> (usize, usize) {
        (Self::new(0, 0, features, ids).end as usize, 8 * ids)
    }

    pub fn new(scratch: u64, zeros: u64, features: usize, ids: usize) -> Self {
        let mut arena = Arena(scratch);
        let (cells, samples) = (cell_capacity(ids), ids / SAMPLED + 1);
        let args = Args {
            state: arena.take(1, 24),
            tables: arena.take(features, 32),
            groups: arena.take(features, 8),
            first_samples: arena.take(features + 1, 4),
            first_ids: arena.take(features + 1, 4),
            first_cells: arena.take(features + 1, 4),
            first_hashed: arena.take(features + 1, 4),
            cells: arena.take(cells, CELL_BYTES),
            cell_scan: arena.take(scan_entries(cells), 4),
            codes: arena.take(ids, 4),
            slots: zeros,
            numbers: arena.take(ids, 4),
            owners: arena.take(ids, 4),
            samples: arena.take(samples, 8),
            ranks: arena.take(ids, 4),
            id_count: ids as u32,
            feature_count: features as u32,
            cell_capacity: cells as u32,
            ..Args::default()
        };
        let counters = [ids, samples].map(bucket_entries).map(|entries| entries + scan_entries(entries));
        Self {
            args,
            places: arena.take(ids, 4),
            sorted: [arena.take(samples, 8), arena.take(samples / SAMPLED, 8)],
            counters: arena.take(counters.iter().sum(), 4),
            end: arena.0,
        }
    }

    /// The sort of up to `keys` hashed keys, which are no more than the ids.
    pub fn sort(&self, batch: Args, keys: usize) -> Sort {
        let keys_at = |level: usize| keys / SAMPLED.pow(level as u32);
        let top = if keys_at(1) <= TOP_KEYS { 1 } else { 2 };
        let at_level = |level: usize| SortArgs {
            batch,
            level: level as u32,
            splitters: self.sorted.get(level).copied().unwrap_or(0),
            sorted: level.checked_sub(1).map_or(0, |below| self.sorted[below]),
            places: self.places,
            // The hash table has served its purpose, and the ranks are written after the buckets are read.
            bucketed_keys: batch.slots,
            buckets: batch.ranks,
            ..SortArgs::default()
        };
        let mut counter_count = 0;
        let mut take_counters = |count: usize| {
            counter_count += count;
            self.counters + 4 * (counter_count - count) as u64
        };
        let levels = (0..top).rev().map(|level| {
            let entries = bucket_entries(keys_at(level));
            let (starts, scan) = (take_counters(entries), take_counters(scan_entries(entries)));
            (SortArgs { starts, scan, ..at_level(level) }, keys_at(level), entries)
        });
        let levels = levels.collect();
        let top_args = SortArgs { counters: self.counters, counter_count: counter_count as u32, ..at_level(top) };
        Sort { top: (top_args, keys_at(top)), levels }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::workspace::with_room_to_grow;

    fn sizes() -> impl Iterator<Item = usize> {
        (0..31).flat_map(|power| [(1 << power) - 1, 1 << power, 3 << power >> 1]).chain([i32::MAX as usize])
    }

    #[test]
    fn the_workspace_is_at_most_32_bytes_an_id_and_128_mib() {
        for ids in sizes() {
            let (scratch, zeros) = Layout::bytes(100_000, ids);
            assert!(with_room_to_grow(scratch) + with_room_to_grow(zeros) <= 32 * ids + (128 << 20), "{ids} ids");
        }
    }

    #[test]
    fn the_sorts_counters_fit_and_its_top_level_is_small() {
        for ids in sizes() {
            let layout = Layout::new(0, 0, 1, ids);
            let (top, keys) = layout.sort(layout.args, ids).top;
            assert!(top.counters + 4 * u64::from(top.counter_count) <= layout.end, "{ids} ids");
            assert!(keys <= TOP_KEYS.max(ids >> 16));
        }
    }
}
