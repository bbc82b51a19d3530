//! On the CPU. Workers sort the ids' positions by row, and then add up one row after another.

mod float;
mod group;

use longshore_runtime::Result;
use longshore_runtime::internal::parallel;
use longshore_runtime::internal::vectors::{self, Refused};
use rayon::prelude::*;

use self::float::Float;
use self::group::Parts;
use crate::array::{Element, View};
use crate::cpu::{Index, check_reverse, for_index, prefer_huge_pages, prefetch};
use crate::rows::Rows;

/// The most rows, read and written, that are not shared with another worker.
const SHARE: usize = 4096;
/// How many rows ahead the next is fetched.
const AHEAD: usize = 8;

/// # Safety
/// As [`super::raw`].
pub unsafe fn sum_rows(values: Rows, reverse: View, sums: Rows) -> Result<()> {
    unsafe fn run<I: Index>(values: Rows, reverse: View, sums: Rows) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match values.element {
                Element::F16 => add_up::<half::f16, I>(values, reverse, sums),
                Element::Bf16 => add_up::<half::bf16, I>(values, reverse, sums),
                _ => add_up::<f32, I>(values, reverse, sums),
            }
        }
    }
    // SAFETY: as above.
    unsafe { for_index!(reverse.element, run(values, reverse, sums)) }
}

unsafe fn add_up<T: Float, I: Index>(values: Rows, reverse: View, sums: Rows) -> Result<()> {
    let Rows { count: rows, width, .. } = sums;
    // SAFETY: the caller vouches for the memory.
    let (values, reverse, sums) =
        unsafe { (values.view().as_slice::<T>(), reverse.as_slice::<I>(), sums.view().as_mut_slice::<T>()) };
    prefer_huge_pages(sums);
    parallel(|| {
        check_reverse(reverse, rows)?;
        if sums.is_empty() {
            return Ok(());
        }
        let parts = Parts::new(reverse, rows)?;
        let shares = sums.par_chunks_mut(parts.rows_in_each() * width).enumerate().with_max_len(1);
        Ok(shares.try_for_each(|(part, sums)| {
            let (starts, positions) = parts.sort(part, sums.len() / width)?;
            Sorted { values, width, positions: &positions }.store(&starts, sums)
        })?)
    })?
}

/// The values, with the positions of one part's ids in order of row.
struct Sorted<'a, T> {
    values: &'a [T],
    width: usize,
    positions: &'a [u32],
}

impl<T: Float> Sorted<'_, T> {
    /// `starts` says where in `positions` each row of `sums` starts, and where the last ends.
    fn store(&self, starts: &[u32], sums: &mut [T]) -> Result<(), Refused> {
        let rows = starts.len() - 1;
        if rows > 1 && rows + (starts[rows] - starts[0]) as usize > SHARE {
            let (low, high) = sums.split_at_mut(rows / 2 * self.width);
            let done = rayon::join(|| self.store(&starts[..=rows / 2], low), || self.store(&starts[rows / 2..], high));
            return done.0.and(done.1);
        }
        let mut sum = vectors::zeros(self.width)?;
        for (bounds, out) in starts.windows(2).zip(sums.chunks_exact_mut(self.width)) {
            self.add(bounds[0] as usize, bounds[1] as usize, &mut sum)?;
            T::round(&sum, out);
            sum.fill(0.0);
        }
        Ok(())
    }

    /// A hot row is halved by its length alone, so its sum does not depend on the workers.
    fn add(&self, begin: usize, end: usize, sum: &mut [f32]) -> Result<(), Refused> {
        if end - begin > SHARE {
            let (middle, mut rest) = (begin.midpoint(end), vectors::zeros(self.width)?);
            let done = rayon::join(|| self.add(begin, middle, sum), || self.add(middle, end, &mut rest));
            f32::add(&rest, sum);
            return done.0.and(done.1);
        }
        let row = |position: u32| &self.values[position as usize * self.width..][..self.width];
        for n in begin..end {
            if let Some(&later) = self.positions.get(n + AHEAD) {
                prefetch(row(later));
            }
            T::add(row(self.positions[n]), sum);
        }
        Ok(())
    }
}
