//! The codes: how a pool keeps rows. Each has a folder, with its sizes, its kernels and their twin for the CPU.

#[cfg(test)]
mod accesses;
mod exact;
mod exporter;
mod launch;
mod lossy;
mod packed;
mod parts;
mod plain;
mod spans;
mod tally;

use std::sync::Arc;

pub(crate) use exact::{Admission, Annex, Reserve, ReserveCell, ReserveSize};
pub(crate) use exporter::{Exporter, Writer};
pub(crate) use launch::{IndexList, Launch, Program, Shift, Staged, Task, Variant};
use longshore_runtime::{Device, Result};
pub(crate) use packed::Region;
pub(crate) use tally::{Overflow, Tallies, Tally};

use crate::describe::{Code, Codec, Rows, Sides, Span, Strand, Strip, strands};
use crate::error::TransferError;

/// Moves rows in one code, one way.
pub(crate) trait Coder: Send + Sync {
    fn code(&self) -> Code;

    /// The strands of a pair that is not empty. `name` is the destination's.
    fn strands(&self, rows: Sides<&Rows>, name: &str) -> Result<Vec<Strand>, TransferError> {
        strands(rows, name)
    }

    /// The bytes of a column. `alignment_bits` is the bitwise or of a strand's addresses, strides and lengths.
    fn unit(&self, alignment_bits: u64) -> u64;

    /// What rows of `bytes` take on the link, at the least.
    fn link_bytes(&self, bytes: u64) -> u64;

    /// What the copy engine carries of `rows`, which are the host's and lie in the route's `buffer`. `before`
    /// is the bytes of a slot that this coder's earlier pairs have.
    fn strips(&self, rows: &Rows, buffer: usize, before: u64) -> Option<Vec<Strip>>;

    /// How `rows`, which are the host's, are exported and imported. `before` is as for [`Self::strips`].
    fn exporter(&self, rows: &Rows, before: u64) -> Box<dyn Exporter>;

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

pub(crate) fn plain() -> Arc<dyn Coder> {
    Arc::new(plain::Plain)
}

/// One span's coder for each direction.
#[derive(Clone)]
pub(crate) struct Coders {
    pub saver: Arc<dyn Coder>,
    pub loader: Arc<dyn Coder>,
    /// For a code with a reserve: a saver that writes nothing, and only tallies.
    pub gauge: Option<Arc<dyn Coder>>,
}

impl Coders {
    pub fn plain() -> Self {
        Self { saver: plain(), loader: plain(), gauge: None }
    }
}

/// How a pool with these choices keeps `rows`; or why it keeps them plain against the caller's wish.
pub(crate) fn spans(codec: Option<Codec>, is_packed: bool, rows: &Rows) -> Result<Vec<Span>, String> {
    let whole = |code| vec![Span::whole(rows.row_bytes(), code)];
    match codec {
        Some(codec) => spans::spans(codec, rows),
        None if is_packed => packed::objection(rows).map_or_else(|| Ok(whole(Code::Packed)), Err),
        None => Ok(whole(Code::Plain)),
    }
}

/// Runs `work`, with all that is inlined into it, in vector instructions that a portable build may not assume.
#[inline(always)]
fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: this CPU has them.
        return unsafe { with_avx2(work) };
    }
    work()
}
