//! On the CPU.

use longshore_runtime::Result;
use longshore_runtime::internal::parallel;
use rayon::prelude::*;

use crate::array::{Element, Scalar, View};
use crate::cpu::{Index, check_reverse, for_index, prefer_huge_pages, prefetch};
use crate::rows::Rows;

/// How much a worker writes at a time: a huge page, so that workers seldom wait for the same one.
const SHARE_BYTES: usize = 2 << 20;
/// How many rows ahead the next is fetched.
const AHEAD: usize = 8;

/// # Safety
/// As [`super::raw`].
pub unsafe fn expand(rows: Rows, reverse: View, out: Rows) -> Result<()> {
    unsafe fn run<I: Index>(rows: Rows, reverse: View, out: Rows) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match rows.element {
                Element::F16 => copy::<half::f16, I>(rows, reverse, out),
                Element::Bf16 => copy::<half::bf16, I>(rows, reverse, out),
                _ => copy::<f32, I>(rows, reverse, out),
            }
        }
    }
    // SAFETY: as above.
    unsafe { for_index!(reverse.element, run(rows, reverse, out)) }
}

unsafe fn copy<T: Scalar + Send + Sync, I: Index>(rows: Rows, reverse: View, out: Rows) -> Result<()> {
    let (Rows { count, width, .. }, share) = (rows, SHARE_BYTES.div_ceil(rows.row_bytes().max(1)));
    // SAFETY: the caller vouches for the memory.
    let (rows, reverse, out) =
        unsafe { (rows.view().as_slice::<T>(), reverse.as_slice::<I>(), out.view().as_mut_slice::<T>()) };
    let row = |index: &I| &rows[index.unsigned() * width..][..width];
    prefer_huge_pages(out);
    parallel(|| {
        check_reverse(reverse, count)?;
        out.par_chunks_mut((share * width).max(1)).zip(reverse.par_chunks(share)).for_each(|(out, reverse)| {
            for (n, (out, index)) in out.chunks_exact_mut(width).zip(reverse).enumerate() {
                if let Some(later) = reverse.get(n + AHEAD) {
                    prefetch(row(later));
                }
                out.copy_from_slice(row(index));
            }
        });
        Ok(())
    })?
}
