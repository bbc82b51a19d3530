//! On a GPU. `kernels/group.cuh` outlines the method.

mod add;
mod group;

use longshore_runtime::{Result, Stream};

use crate::array::View;
use crate::gpu::strays;
use crate::output::Allocate;
use crate::rows::Rows;

/// The size of `Entry` in `group.cuh`.
const ENTRY_BYTES: usize = 8;

/// # Safety
/// As [`super::raw`].
pub unsafe fn sum_rows(stream: &Stream, values: Rows, reverse: View, rows: usize, allocate: Allocate) -> Result<()> {
    let strays = strays(stream.device())?;
    // SAFETY: the caller vouches for the memory, and the entries are those of these values and rows.
    unsafe {
        let entries = group::by_row(stream, reverse, rows, strays, allocate)?;
        let sums = values.allocate(rows, allocate)?;
        add::add_up(stream, entries, values, sums, allocate)
    }
}
