//! What the user has chosen for transfers, and the grids that follow from it.

use longshore_runtime::internal::setting;
use longshore_runtime::{Error, Properties, Result};

use crate::describe::Direction;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Policy {
    /// The most blocks of a kernel.
    pub block_quota: u32,
}

/// The most that one launch may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
}

impl Policy {
    /// The quota is the argument, else `LONGSHORE_BLOCK_QUOTA`, else what fills this device's link.
    pub fn resolve(block_quota: Option<u32>, device: &Properties) -> Result<Self> {
        let positive = |text: &str| text.parse().ok().filter(|&blocks| blocks > 0);
        let block_quota = match block_quota {
            Some(0) => return Err(Error::invalid("block_quota", "it must be at least 1")),
            Some(blocks) => Some(blocks),
            None => setting("LONGSHORE_BLOCK_QUOTA", "a whole number from 1", positive)?,
        };
        Ok(Self { block_quota: block_quota.unwrap_or(device.blocks_to_fill_link) })
    }

    /// For a kernel that may cross the link.
    ///
    /// Writes beyond what the link takes back up into the GPU's memory system, and stall the model by a
    /// third or more; reads do not. So a kernel that writes to the host gets just the threads that fill
    /// the link at the default quota.
    pub fn link_grid(self, direction: Direction) -> Grid {
        match direction {
            Direction::Outward => Grid { blocks: self.block_quota.div_ceil(2), threads: 512 },
            Direction::Inward | Direction::Other => Grid { blocks: self.block_quota, threads: 1024 },
        }
    }

    /// For a kernel between the cache and staging memory.
    pub fn staging_grid(self) -> Grid {
        Grid { blocks: self.block_quota, threads: 1024 }
    }
}

impl Grid {
    /// The blocks that a launch of `items` threads' work gets.
    pub fn blocks_for(self, items: u64) -> u64 {
        items.div_ceil(self.threads.into()).min(self.blocks.into())
    }

    /// How many threads share one of `columns`, each taking every so-manieth of `count` indices.
    ///
    /// A thread that takes more indices looks up its column less often, but the last to finish then
    /// leaves the others idle for longer. So it takes at least `depth`, and more only while each thread
    /// of the grid still gets many turns.
    pub fn index_step(self, count: u64, columns: u64, depth: u64) -> u64 {
        let threads = u64::from(self.blocks) * u64::from(self.threads);
        let batches = columns.saturating_mul(count) / (threads * depth * 8);
        count.div_ceil(depth << batches.clamp(1, 8).ilog2())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_kernel_passes_its_quota() {
        for block_quota in 1..100 {
            let policy = Policy { block_quota };
            let grids = [Direction::Inward, Direction::Outward].map(|direction| policy.link_grid(direction));
            for grid in grids.into_iter().chain([policy.staging_grid()]) {
                assert!((1..=block_quota.into()).contains(&grid.blocks_for(u64::MAX)));
            }
        }
    }
}
