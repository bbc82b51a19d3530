//! What the user has chosen for transfers, and the grids that follow from it.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use longshore_runtime::internal::setting;
use longshore_runtime::{Error, Properties, Result};

use super::{CopyCosts, Geometry, MIB};
use crate::describe::Direction;

/// What takes a transfer's rows over the link. It prints as `kernel`, `copy_engine`, `both` or `cpu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Carrier {
    /// A kernel, which reads or writes host memory. It takes any rows, and holds some multiprocessors meanwhile.
    Kernel,
    /// The GPU's copy engine, which holds none. It needs long runs, and host indices that the host can read.
    CopyEngine,
    /// The copy engine for the long runs, and the kernel for the rest.
    Both,
    /// The CPU's cores, where no rows are on a GPU.
    Cpu,
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kernel => "kernel",
            Self::CopyEngine => "copy_engine",
            Self::Both => "both",
            Self::Cpu => "cpu",
        })
    }
}

/// Reads the two that can be asked for: `kernel` and `copy_engine`.
impl FromStr for Carrier {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || Error::invalid("carrier", format!("expected \"kernel\" or \"copy_engine\", found {text:?}"));
        [Self::Kernel, Self::CopyEngine].into_iter().find(|carrier| carrier.to_string() == text).ok_or_else(unknown)
    }
}

/// The user's choices, and the device's facts that stand in for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Policy {
    /// The most blocks of a kernel that crosses the link.
    pub block_quota: u32,
    /// A quota that the user has set bounds every kernel.
    pub is_users_quota: bool,
    /// The one to use wherever it can be, or `None` for the better one.
    pub carrier: Option<Carrier>,
    pub copy_costs: CopyCosts,
}

/// The most that one launch may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
}

impl Policy {
    /// Each choice is its argument, else its environment variable, else left to the device's facts.
    pub fn resolve(block_quota: Option<u32>, carrier: Option<Carrier>, device: &Properties) -> Result<Self> {
        let positive = |text: &str| text.parse().ok().filter(|&blocks| blocks > 0);
        let block_quota = match block_quota {
            Some(0) => return Err(Error::invalid("block_quota", "it must be at least 1")),
            Some(blocks) => Some(blocks),
            None => setting("LONGSHORE_BLOCK_QUOTA", "a whole number from 1", positive)?,
        };
        let carrier = match carrier {
            Some(carrier) => Some(carrier.to_string().parse()?),
            None => setting("LONGSHORE_CARRIER", "kernel or copy_engine", |text| text.parse().ok())?,
        };
        Ok(Self {
            block_quota: block_quota.unwrap_or(device.blocks_to_fill_link),
            is_users_quota: block_quota.is_some(),
            carrier,
            copy_costs: CopyCosts::new(device.batches_copies),
        })
    }

    pub(super) fn forces_copies(self) -> bool {
        self.carrier == Some(Carrier::CopyEngine)
    }

    pub fn with_kernel_alone(self) -> Self {
        Self { carrier: Some(Carrier::Kernel), ..self }
    }

    /// For transfers whose kernels stay within the GPU, and so need no quota but the user's.
    pub fn off_the_link(self) -> Self {
        Self { block_quota: if self.is_users_quota { self.block_quota } else { u32::MAX }, ..self.with_kernel_alone() }
    }

    /// Whether the copy engine is worth considering for `count` slots. A kernel starts some 20 µs sooner,
    /// but beside a model it saves at half the link's rate.
    pub fn may_copy(self, geometry: &Geometry, layers: &[Range<usize>], count: u64) -> bool {
        let least = match self.carrier {
            Some(Carrier::CopyEngine) => 1,
            Some(_) => return false,
            None if geometry.direction == Direction::Outward => MIB / 4,
            None => 8 * MIB + 1,
        };
        let bytes = layers.iter().map(|layers| geometry.row_bytes(layers)).fold(0, u64::saturating_add);
        geometry.by_slot.is_some() && bytes.saturating_mul(count) >= least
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

    /// For a kernel that crosses the link with a quarter or a half of the bytes that it works on. It cannot write
    /// faster than the link takes, so it gets the whole quota both ways.
    pub fn coding_grid(self) -> Grid {
        self.link_grid(Direction::Inward)
    }

    /// For a kernel between the cache and staging memory. It disturbs the model least as many small blocks,
    /// which fill whatever multiprocessors are free and are gone in microseconds.
    pub fn staging_grid(self) -> Grid {
        match self.is_users_quota {
            true => Grid { blocks: self.block_quota, threads: 1024 },
            false => Grid { blocks: u32::MAX, threads: 256 },
        }
    }
}

impl Grid {
    /// The blocks that a launch of `items` threads' work gets.
    pub fn blocks_for(self, items: u64) -> u64 {
        items.div_ceil(self.threads.into()).min(self.blocks.into())
    }

    /// How many threads share one of `columns`. With `n` of them, each takes every `n`th of the `count` indices.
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
