//! `expand`.

mod cpu;
mod gpu;

use longshore_runtime::{Result, Stream};

use crate::array::{Array, View};
use crate::batch::Argument;
use crate::call::run;
use crate::cpu::on_cpu;
use crate::output::{Allocate, Output};
use crate::rows::Rows;

/// Gives each id its row again: row `i` of the result is row `reverse[i]` of `rows`. A row is `width` entries of
/// `f32`, `f16` or `bf16`.
///
/// It never waits, so it can be captured in a graph. An entry of `reverse` that is out of range is an error at
/// once on the CPU. On a GPU it gives a row of zeros, and once the GPU has met it, the next call of this or of
/// [`sum_rows`](crate::sum_rows()) on that GPU returns the error and does nothing else.
///
/// ```
/// use longshore_jagged::{Array, expand, sum_rows};
/// use longshore_runtime::{Device, Stream};
///
/// let stream = Stream::new(Device::default())?;
/// let rows = Array::from_slice(&stream, &[1.0_f32, 2.0, 3.0, 4.0])?;
/// let reverse = Array::from_slice(&stream, &[1_i64, 0, 1])?;
///
/// let each = expand(&stream, &rows, 2, &reverse)?;
/// assert_eq!(each.to_vec::<f32>(&stream)?, [3.0, 4.0, 1.0, 2.0, 3.0, 4.0]);
/// assert_eq!(sum_rows(&stream, &each, 2, &reverse, 2)?.to_vec::<f32>(&stream)?, [1.0, 2.0, 6.0, 8.0]);
/// # Ok::<(), longshore_runtime::Error>(())
/// ```
pub fn expand(stream: &Stream, rows: &Array, width: usize, reverse: &Array) -> Result<Array> {
    let views = (Rows::of(Argument::ROWS, rows, width, stream.device())?, reverse.view("reverse", stream.device())?);
    // SAFETY: the views are of these arrays, which do not change, and which `run` holds with the outputs.
    let ((), mut outputs) =
        run(stream, &[rows, reverse], |allocate| unsafe { raw(stream, views.0, views.1, allocate) })?;
    Ok(outputs.take(Output::Rows))
}

/// [`expand()`] on borrowed memory. It makes `Rows`.
///
/// # Safety
/// As [`crate::internal`] says.
pub unsafe fn raw(stream: &Stream, rows: Rows, reverse: View, allocate: Allocate) -> Result<()> {
    rows.check(Argument::ROWS, reverse)?;
    let out = rows.allocate(reverse.len, allocate)?;
    // SAFETY: the caller vouches for the memory.
    unsafe {
        if stream.device().is_cpu() {
            return on_cpu(|| cpu::expand(rows, reverse, out));
        }
        gpu::expand(stream, rows, reverse, out)
    }
}
