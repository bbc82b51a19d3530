//! On the CPU.

use longshore_runtime::Result;
use longshore_runtime::internal::parallel;
use rayon::prelude::*;

use crate::array::View;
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
        let (count, row_bytes) = (rows.count, rows.row_bytes());
        // SAFETY: the caller vouches for the memory.
        let (rows, reverse, out) = unsafe { (rows.as_bytes(), reverse.as_slice::<I>(), out.as_mut_bytes()) };
        let (copy, share) = (copier(row_bytes), SHARE_BYTES.div_ceil(row_bytes.max(1)));
        prefer_huge_pages(out);
        parallel(|| {
            check_reverse(reverse, count)?;
            let shares = out.par_chunks_mut((share * row_bytes).max(1)).zip(reverse.par_chunks(share));
            shares.for_each(|(out, reverse)| copy(rows, reverse, out));
            Ok(())
        })?
    }
    // SAFETY: as above.
    unsafe { for_index!(reverse.element, run(rows, reverse, out)) }
}

/// A short row takes less time to copy than `memcpy` takes to call, unless the compiler knows its length.
fn copier<I: Index>(row_bytes: usize) -> fn(&[u8], &[I], &mut [u8]) {
    match row_bytes {
        2 => copy_short::<I, 2>,
        4 => copy_short::<I, 4>,
        8 => copy_short::<I, 8>,
        16 => copy_short::<I, 16>,
        32 => copy_short::<I, 32>,
        64 => copy_short::<I, 64>,
        _ => copy_any,
    }
}

fn copy_short<I: Index, const BYTES: usize>(rows: &[u8], reverse: &[I], out: &mut [u8]) {
    let rows = rows.as_chunks::<BYTES>().0;
    out.as_chunks_mut().0.iter_mut().zip(reverse).for_each(|(out, index)| *out = rows[index.unsigned()]);
}

fn copy_any<I: Index>(rows: &[u8], reverse: &[I], out: &mut [u8]) {
    let bytes = out.len() / reverse.len();
    let row = |index: &I| &rows[index.unsigned() * bytes..][..bytes];
    for (n, (out, index)) in out.chunks_exact_mut(bytes).zip(reverse).enumerate() {
        if let Some(later) = reverse.get(n + AHEAD) {
            prefetch(row(later));
        }
        out.copy_from_slice(row(index));
    }
}
