//! What the operators share on the CPU.

use std::panic::{AssertUnwindSafe, catch_unwind};

use longshore_runtime::{Error, Result};
use rayon::prelude::*;
use rustix::mm::{Advice, madvise};

use crate::array::{Scalar, View};
use crate::fault::{Fault, Kind};
use crate::output::{Allocate, Output};

/// How many ids a worker takes at a time.
pub const CHUNK: usize = 16 << 10;

/// `i32` or `i64`.
pub trait Index: Scalar + Ord + Into<i64> + Send + Sync {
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

/// Calls a function that is generic over one [`Index`], or over two.
macro_rules! for_index {
    ($element:expr, $function:ident $(::<$first:ty>)? ($($argument:expr),*)) => {
        if $element == $crate::Element::I32 {
            $function::<$($first,)? i32>($($argument),*)
        } else {
            $function::<$($first,)? i64>($($argument),*)
        }
    };
    ($first:expr, $second:expr, $function:ident $arguments:tt) => {
        if $first == $crate::Element::I32 {
            for_index!($second, $function::<i32> $arguments)
        } else {
            for_index!($second, $function::<i64> $arguments)
        }
    };
}
pub(crate) use for_index;

/// # Safety
/// `allocate` gives host memory that nothing else uses during `'a`.
pub unsafe fn output<'a, T: Scalar>(allocate: Allocate, name: Output, len: usize) -> Result<&'a mut [T]> {
    let view = View { address: allocate(name, T::ELEMENT, &[len])?, len, element: T::ELEMENT };
    // SAFETY: the caller vouches for the memory.
    let output = unsafe { view.as_mut_slice() };
    prefer_huge_pages(output);
    Ok(output)
}

pub fn check_offsets<I: Index>(offsets: &[I], ids: usize) -> std::result::Result<(), Fault> {
    let fault = |kind, place: usize, limit| Err(Fault { kind, place, value: offsets[place].get(), limit });
    let samples = offsets.len() - 1;
    if offsets[0].get() != 0 {
        return fault(Kind::BadFirstOffset, 0, ids as i64);
    }
    if offsets[samples].unsigned() != ids {
        return fault(Kind::BadLastOffset, samples, ids as i64);
    }
    // Looking at all without a branch is many times as fast as stopping at the first.
    let falls = |(starts, ends): (&[I], &[I])| {
        with_newer_instructions(
            #[inline(always)]
            || starts.iter().zip(ends).fold(false, |falls, (start, end)| falls | (end < start)),
        )
    };
    if !offsets.par_chunks(4 * CHUNK).zip(offsets[1..].par_chunks(4 * CHUNK)).any(falls) {
        return Ok(());
    }
    match offsets.windows(2).position(|pair| pair[1] < pair[0]) {
        Some(before) => fault(Kind::FallingOffset, before + 1, offsets[before].get()),
        None => Ok(()),
    }
}

/// The largest of `ids` as [`Index::unsigned`] sees them.
pub fn largest<I: Index>(ids: &[I]) -> Option<usize> {
    let of_chunk = |chunk: &[I]| {
        with_newer_instructions(
            #[inline(always)]
            || chunk.iter().fold(0, |most, id| id.unsigned().max(most)),
        )
    };
    ids.par_chunks(CHUNK).map(of_chunk).max()
}

/// Refuses the first entry of `reverse` that is none of the `rows`.
pub fn check_reverse<I: Index>(reverse: &[I], rows: usize) -> Result<()> {
    if largest(reverse).is_none_or(|largest| largest < rows) {
        return Ok(());
    }
    let place = reverse.iter().position(|row| row.unsigned() >= rows).ok_or_else(changed_meanwhile)?;
    Err(Error::OutOfRange(format!("reverse: entry {place} is {}, but there are {rows} rows", reverse[place].get())))
}

/// Runs `work`, compiled for the wider vectors and the bit counts and shifts of x86-64 since 2013 if the processor has
/// them. That reaches only what is inlined into it.
#[inline(always)]
pub fn with_newer_instructions<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        fn newer<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if has!("avx2") && has!("bmi1") && has!("bmi2") && has!("popcnt") {
            // SAFETY: the processor has them.
            return unsafe { newer(work) };
        }
    }
    work()
}

/// Starts to fetch a row that is needed soon. The processor cannot guess where the next one lies.
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch<T>(row: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for line in row.chunks(64 / size_of::<T>()).take(8) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, and it cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
}

/// Asks for huge pages under a large output, as numpy does. Faulting in small ones takes longer than writing them.
pub fn prefer_huge_pages<T>(output: &mut [T]) {
    const HUGE: usize = 2 << 20;
    let bytes = output.as_mut_ptr_range();
    let (start, end) = (bytes.start.addr().next_multiple_of(HUGE), bytes.end.addr() / HUGE * HUGE);
    if start < end {
        // SAFETY: the pages lie within the output, and the advice changes no byte. It may be refused.
        let _ = unsafe { madvise(bytes.start.with_addr(start).cast(), end - start, Advice::LinuxHugepage) };
    }
}

/// Splits off the next `len` entries, or all that are left.
pub fn take<'a, T>(rest: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    rest.split_off_mut(..len.min(rest.len())).unwrap_or_default()
}

/// For a fault that was met once, but that was gone when it was looked for.
pub fn changed_meanwhile() -> Error {
    Error::Invalid("the input changed during the call".into())
}

/// A Python thread can break the rule against writing the inputs, and must not meet a panic.
pub fn on_cpu<T>(operator: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(operator)).unwrap_or_else(|_| Err(changed_meanwhile()))
}
