//! The operators on the CPU.

mod crowd;
mod distinct;
mod part;
mod sizes;
mod split;
mod unique;
mod weights;

use longshore_runtime::{Error, Result};
use rayon::prelude::*;

pub(crate) use self::sizes::{explain_sizes, hash_size_cumsum};
pub(crate) use self::unique::unique_indices;
pub(crate) use self::weights::{acc_weights_and_counts, explain_reverse};
use crate::Scalar;
use crate::fault::{Fault, Kind};
use crate::raw::Allocate;

/// How many ids a worker takes at a time.
const CHUNK: usize = 16 << 10;

/// `i32` or `i64`.
trait Index: Scalar + Ord + Into<i64> + Send + Sync {
    const MAX: i64;

    /// `value` must fit.
    fn of(value: usize) -> Self;

    fn get(self) -> i64 {
        self.into()
    }

    /// Negative values become larger than any limit.
    fn unsigned(self) -> usize {
        self.get() as usize
    }
}

impl Index for i32 {
    const MAX: i64 = i32::MAX as i64;

    fn of(value: usize) -> Self {
        value as Self
    }
}

impl Index for i64 {
    const MAX: i64 = i64::MAX;

    fn of(value: usize) -> Self {
        value as Self
    }
}

/// Calls a function that is generic over [`Index`].
macro_rules! for_index {
    ($element:expr, $function:ident $arguments:tt) => {
        if $element == $crate::Element::I32 { $function::<i32> $arguments } else { $function::<i64> $arguments }
    };
}
use for_index;

/// # Safety
/// `allocate` gives host memory that nothing else uses during `'a`.
unsafe fn output<'a, T: Scalar>(allocate: Allocate, len: usize) -> Result<&'a mut [T]> {
    let address = allocate(T::ELEMENT, len)?;
    // SAFETY: the caller vouches for the memory. An empty array's address may be anything.
    Ok(if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(address as *mut T, len) } })
}

fn check_offsets<I: Index>(offsets: &[I], ids: usize) -> std::result::Result<(), Fault> {
    let fault = |kind, place: usize, limit| Err(Fault { kind, place, value: offsets[place].get(), limit });
    let samples = offsets.len() - 1;
    if offsets[0].get() != 0 {
        return fault(Kind::BadFirstOffset, 0, ids as i64);
    }
    if offsets[samples].unsigned() != ids {
        return fault(Kind::BadLastOffset, samples, ids as i64);
    }
    match offsets.par_windows(2).with_min_len(CHUNK).position_first(|pair| pair[1] < pair[0]) {
        Some(before) => fault(Kind::FallingOffset, before + 1, offsets[before].get()),
        None => Ok(()),
    }
}

/// The largest of `ids` as [`Index::unsigned`] sees them.
fn largest<I: Index>(ids: &[I]) -> Option<usize> {
    ids.par_chunks(CHUNK).map(|chunk| chunk.iter().fold(0, |most, id| id.unsigned().max(most))).max()
}

/// Splits off the next `len` entries, or all that are left.
fn take<'a, T>(rest: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    rest.split_off_mut(..len.min(rest.len())).unwrap_or_default()
}

/// For a fault that was met once, but that was gone when it was looked for.
pub(crate) fn changed_meanwhile() -> Error {
    Error::Invalid("the input changed during the call".into())
}
