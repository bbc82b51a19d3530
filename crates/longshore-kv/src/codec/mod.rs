//! The codes: how a pool keeps rows. Each has a folder, with its sizes, its kernels and their twin for the CPU.

mod launch;
mod packed;
mod plain;

use std::sync::Arc;

pub(crate) use launch::{IndexList, Launch, Program, Shift, Staged, Task, Variant};
use longshore_runtime::{Device, Result};

use crate::describe::{Code, Rows, Sides, Strand, Strip};

/// Moves rows in one code, one way.
pub(crate) trait Codec: Send + Sync {
    fn code(&self) -> Code;

    /// The bytes of a column, for a strand whose addresses and lengths have these bits between them.
    fn unit(&self, alignment_bits: u64) -> u64;

    /// What rows of `bytes` take on the link, at the least.
    fn link_bytes(&self, bytes: u64) -> u64;

    /// What the copy engine carries of `rows`, which are the host's and lie in the route's `buffer`. `before`
    /// is the bytes of a slot that this codec's earlier pairs have.
    fn strips(&self, rows: &Rows, buffer: usize, before: u64) -> Option<Vec<Strip>>;

    /// Moves one row with the CPU, and returns the bytes that it took beyond [`Self::link_bytes`].
    ///
    /// # Safety
    /// The strand is in columns of `unit` bytes, its rows are alive and on the host, and both slots are valid.
    unsafe fn move_row(&self, strand: &Strand, unit: u64, slots: Sides<u64>) -> u64;

    /// Loads what [`Self::launch`] will need.
    fn load_kernels(&self, device: Device, variant: Variant) -> Result<()>;

    /// # Safety
    /// All that `launch` names stays alive until the work ends, and is as its fields say.
    unsafe fn launch(&self, launch: Launch<'_>) -> Result<()>;
}

pub(crate) fn plain() -> Arc<dyn Codec> {
    Arc::new(plain::Plain)
}

/// The part of a pool that holds all of its buffers in one code, a record for each slot.
pub(crate) struct Region {
    pub bytes: usize,
    pub record_bytes: usize,
    pub saver: Arc<dyn Codec>,
    pub loader: Arc<dyn Codec>,
}

impl Code {
    /// Why this code cannot keep `rows`, which then stay plain.
    pub(crate) fn objection(self, rows: &Rows) -> Option<String> {
        match self {
            Self::Plain => None,
            Self::Packed => packed::objection(rows),
        }
    }

    /// For slots with `bytes` of rows. `None` if it would be larger than any memory, and for the plain code,
    /// whose rows follow the pool's layout.
    pub(crate) fn region(self, bytes: usize, slots: usize) -> Option<Region> {
        match self {
            Self::Plain => None,
            Self::Packed => packed::region(bytes, slots),
        }
    }
}
