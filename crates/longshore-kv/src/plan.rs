//! Every heuristic of a transfer, as pure functions. `docs/performance.md` has the measurements.

use std::ops::Range;

use longshore_runtime::internal::setting;
use longshore_runtime::{Error, Properties, Result};

const MIB: u64 = 1 << 20;

/// Each of the two halves of staging memory.
pub(crate) const STAGING_BYTES: u64 = 32 * MIB;

/// Which way rows travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// From the host to a GPU.
    Inward,
    /// From a GPU to the host.
    Outward,
    /// Within a GPU, or several ways at once.
    Other,
}

/// The block quota: the argument, else `LONGSHORE_BLOCK_QUOTA`, else what fills this device's link.
pub(crate) fn block_quota(argument: Option<u32>, device: &Properties) -> Result<u32> {
    let positive = |text: &str| text.parse().ok().filter(|&blocks| blocks > 0);
    match argument {
        Some(0) => Err(Error::invalid("block_quota", "it must be at least 1")),
        Some(blocks) => Ok(blocks),
        None => {
            Ok(setting("LONGSHORE_BLOCK_QUOTA", "a whole number from 1", positive)?
                .unwrap_or(device.blocks_to_fill_link))
        }
    }
}

/// The most that one launch may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
}

impl Grid {
    /// The blocks that a launch of `items` threads' work gets.
    pub fn blocks_for(self, items: u64) -> u64 {
        items.div_ceil(self.threads.into()).min(self.blocks.into())
    }
}

/// The grid of a kernel that does or does not write over the link, and does or does not pack.
///
/// Writes beyond what the link takes back up into the GPU's memory system, and stall the model by a
/// third or more; reads do not. So a kernel that writes to the host gets just the threads that fill
/// the link at the default quota. Packing takes twice as many.
pub(crate) fn grid(quota: u32, writes_to_host: bool, packs: bool) -> Grid {
    match (writes_to_host, packs) {
        (false, _) => Grid { blocks: quota, threads: 1024 },
        (true, false) => Grid { blocks: quota.div_ceil(2), threads: 512 },
        (true, true) => Grid { blocks: quota.div_ceil(2), threads: 1024 },
    }
}

/// How many threads share one column, each taking every so-manieth of `count` indices.
///
/// A thread that takes more indices looks up its column less often, but the last to finish then
/// leaves the others idle for longer. So it takes at least `depth`, and more only while each of the
/// `threads` still gets many turns.
pub(crate) fn index_step(count: u64, columns: u64, threads: u64, depth: u64) -> u64 {
    let batches = columns.saturating_mul(count) / (threads * depth * 8);
    count.div_ceil(depth << batches.clamp(1, 8).ilog2())
}

/// Whether the copy engine should carry a save of `bytes` that would take it `copies` copies.
///
/// It barely disturbs the model, but each copy has a fixed cost, and so has the gather before them.
/// Loads never use it: it would make the model's own small copies queue behind them.
pub(crate) fn prefers_copy_engine(bytes: u64, copies: u64) -> bool {
    bytes >= MIB && bytes / copies >= 128 << 10
}

/// Cuts a staged save's `count` slots into chunks. The first are small, so that the copy engine starts
/// early; they grow only so fast that a gather ends before the copy of the chunk before it.
pub(crate) fn staging_chunks(count: usize, slot_bytes: u64) -> impl Iterator<Item = Range<usize>> {
    let (mut start, mut bytes) = (0, 2 * MIB);
    std::iter::from_fn(move || {
        let chunk = start..count.min(start + (bytes / slot_bytes).max(1) as usize);
        (start, bytes) = (chunk.end, STAGING_BYTES.min(bytes + bytes / 2));
        (!chunk.is_empty()).then_some(chunk)
    })
}

/// Cuts a load of `count` slots into groups of layers, each a launch that the model can wait for.
///
/// The first is about a tenth, so that the model starts early. Later ones grow, up to the size
/// at which the pause between launches no longer shows and a slot's bytes make a long read. A
/// packed slot is read in three places, and so needs more.
pub(crate) fn layer_groups(
    layers: &[Range<usize>],
    row_bytes: impl Fn(usize) -> u64,
    count: u64,
    unpacks: bool,
) -> Vec<Range<usize>> {
    let bytes = |layer: usize| row_bytes(layer).saturating_mul(count);
    let mut left = layers.iter().cloned().flatten().map(bytes).fold(0, u64::saturating_add);
    let largest = (64 * MIB).max(count.saturating_mul(if unpacks { 32 << 10 } else { 4 << 10 }));
    let mut budget = (left / 10).clamp(4 * MIB, largest);
    let mut groups = Vec::new();
    for range in layers {
        let (mut start, mut filled) = (range.start, 0u64);
        for layer in range.clone() {
            // A small remainder is not worth a launch of its own.
            if filled > 0 && filled.saturating_add(bytes(layer)) > budget && left > budget / 2 {
                groups.push(start..layer);
                (start, filled, budget) = (layer, 0, largest.min(budget.saturating_mul(4)));
            }
            (filled, left) = (filled.saturating_add(bytes(layer)), left.saturating_sub(bytes(layer)));
        }
        groups.push(start..range.end);
    }
    groups
}

#[cfg(test)]
#[allow(clippy::single_range_in_vec_init)]
mod tests {
    use super::*;

    #[test]
    fn a_small_load_is_a_launch_or_two() {
        assert_eq!(layer_groups(&[0..80], |_| 512, 64, false), [0..80]);
        assert_eq!(layer_groups(&[0..32], |_| 4096, 64, false).len(), 2);
    }

    #[test]
    fn a_bulk_load_starts_with_a_tenth_at_most() {
        for (layers, row_bytes) in [(32, 4096), (80, 512), (36, 256), (61, 656)] {
            let groups = layer_groups(&[0..layers], |_| row_bytes, 8192, false);
            assert!(groups[0].len() * 10 <= layers, "{groups:?}");
            assert!(groups.into_iter().flatten().eq(0..layers));
        }
    }

    #[test]
    fn groups_never_span_layers_that_were_not_asked_for() {
        assert_eq!(layer_groups(&[1..3, 5..6], |_| 8, 1, false), [1..3, 5..6]);
    }

    #[test]
    fn long_runs_go_to_the_copy_engine() {
        assert!(prefers_copy_engine(512 * 16 * 40_960, 512));
        assert!(!prefers_copy_engine(8192 * 4096, 8192));
        assert!(!prefers_copy_engine(500_000, 1));
    }

    #[test]
    fn chunks_cover_the_slots_and_fit_in_staging() {
        for slot_bytes in [16, 40_960, STAGING_BYTES] {
            let chunks: Vec<_> = staging_chunks(5000, slot_bytes).collect();
            assert!(chunks.iter().all(|chunk| chunk.len() as u64 * slot_bytes <= STAGING_BYTES));
            assert!(chunks.into_iter().flatten().eq(0..5000));
        }
    }

    #[test]
    fn no_kernel_passes_its_quota() {
        for (writes_to_host, packs) in [(false, false), (true, false), (true, true)] {
            assert!(
                (1..100)
                    .all(|quota| (1..=quota.into()).contains(&grid(quota, writes_to_host, packs).blocks_for(u64::MAX)))
            );
        }
    }
}
