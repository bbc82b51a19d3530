//! `sum_rows`.

mod cpu;
mod gpu;

use longshore_runtime::{Error, Result, Stream};

use crate::array::{Array, View};
use crate::batch::{Argument, check_count};
use crate::call::run;
use crate::cpu::on_cpu;
use crate::output::{Allocate, Output};
use crate::rows::Rows;

/// The gradient of [`expand`](crate::expand()): row `u` of the result is the sum of the rows `i` of `values` whose
/// `reverse[i]` is `u`, or zeros. A row is `width` entries of `f32`, `f16` or `bf16`.
///
/// Sums are kept in `f32` and rounded once, and a device gives the same bits in every run. It never waits. An entry
/// of `reverse` that is out of range is reported as `expand` reports it, and adds to nothing.
pub fn sum_rows(stream: &Stream, values: &Array, width: usize, reverse: &Array, num_unique: usize) -> Result<Array> {
    let device = stream.device();
    let views = (Rows::of(Argument::VALUES, values, width, device)?, reverse.view("reverse", device)?);
    // SAFETY: the views are of these arrays, which do not change, and which `run` holds with the outputs.
    let ((), mut outputs) =
        run(stream, &[values, reverse], |allocate| unsafe { raw(stream, views.0, views.1, num_unique, allocate) })?;
    Ok(outputs.take(Output::Rows))
}

/// [`sum_rows()`] on borrowed memory. It makes `Rows`, and on a GPU `Scratch`.
///
/// # Safety
/// As [`crate::internal`] says.
pub unsafe fn raw(stream: &Stream, values: Rows, reverse: View, num_unique: usize, allocate: Allocate) -> Result<()> {
    values.check(Argument::VALUES, reverse)?;
    check_count("num_unique", num_unique, "unique ids")?;
    if values.count != reverse.len {
        let cause = format!("it has {} rows, but reverse has {} entries", values.count, reverse.len);
        return Err(Error::invalid("values", cause));
    }
    // SAFETY: the caller vouches for the memory.
    unsafe {
        if stream.device().is_cpu() {
            let sums = values.allocate(num_unique, allocate)?;
            return on_cpu(|| cpu::sum_rows(values, reverse, sums));
        }
        gpu::sum_rows(stream, values, reverse, num_unique, allocate)
    }
}
