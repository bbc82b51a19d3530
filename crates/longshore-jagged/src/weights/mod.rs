//! `acc_weights_and_counts`.

mod cpu;
mod gpu;

use longshore_runtime::{Error, Result, Stream};

use crate::array::{Array, Element, View};
use crate::batch::{Argument, check_count, check_index_type};
use crate::call::run;
use crate::cpu::on_cpu;
use crate::gpu::Workspace;
use crate::output::{Allocate, Output};

/// FBGEMM's `jagged_acc_weights_and_counts`: for each unique id, the sum of its weights and then its
/// count, as `f32`.
///
/// A count is exact, and rounded once. A sum of `n` weights is within `n * 2^-24` times the sum of
/// their magnitudes, and on a GPU its last bits may differ from run to run. It waits once, to learn
/// whether `reverse` was in range.
pub fn acc_weights_and_counts(stream: &Stream, weights: &Array, reverse: &Array, num_unique: usize) -> Result<Array> {
    let views = (weights.view("weights", stream.device())?, reverse.view("reverse", stream.device())?);
    // SAFETY: the views are of these arrays, which do not change, and which `run` holds with the outputs.
    let ((), mut outputs) =
        run(stream, &[weights, reverse], |allocate| unsafe { raw(stream, views.0, views.1, num_unique, allocate) })?;
    Ok(outputs.take(Output::Totals))
}

/// [`acc_weights_and_counts`] on borrowed memory. It makes `Totals`.
///
/// # Safety
/// As [`crate::internal`] says.
pub unsafe fn raw(stream: &Stream, weights: View, reverse: View, num_unique: usize, allocate: Allocate) -> Result<()> {
    check(weights, reverse, num_unique)?;
    let address = allocate(Output::Totals, Element::F32, &[num_unique, 2])?;
    let totals = View { address, len: 2 * num_unique, element: Element::F32 };
    // SAFETY: the caller vouches for the memory.
    unsafe {
        if stream.device().is_cpu() {
            return on_cpu(|| cpu::acc_weights_and_counts(weights, reverse, totals));
        }
        Workspace::borrow(stream, |workspace| {
            gpu::acc_weights_and_counts(stream, workspace, weights, reverse, totals, allocate)
        })
    }
}

fn check(weights: View, reverse: View, unique: usize) -> Result<()> {
    if weights.element.is_index() {
        return Err(Error::invalid("weights", format!("expected floats, found {}", weights.element)));
    }
    check_index_type("reverse", reverse)?;
    if weights.len != reverse.len {
        return Err(Error::invalid(
            "weights",
            format!("it has {} entries, but reverse has {}", weights.len, reverse.len),
        ));
    }
    Argument::REVERSE.check_len(reverse.len)?;
    check_count("num_unique", unique, "unique ids")
}
