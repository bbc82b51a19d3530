//! Index dedup. A small batch spends most of its time here, so outputs are made straight from Rust.
//!
//! Nothing is held past a call: inputs, their copies and outputs all belong to torch's current stream,
//! and torch reuses memory only in that stream's order.

mod input;
mod outputs;
mod unique;

use longshore::jagged::internal::{self as raw, Allocate, Argument, Output};
use pyo3::prelude::*;

use self::input::Input;
use self::outputs::run;
use crate::number::count;

type Object<'py> = Bound<'py, PyAny>;

#[pyfunction]
fn hash_size_cumsum<'py>(
    offsets: &Object<'py>,
    indices: &Object<'py>,
    batch_size: &Object<'py>,
) -> PyResult<(Py<PyAny>, Py<PyAny>)> {
    let (offsets, ids) = (Input::new(Argument::OFFSETS, offsets)?, Input::new(Argument::INDICES, indices)?);
    let (stream, views, size) =
        (ids.stream_with(&[&offsets])?, (offsets.view, ids.view), count("batch_size", batch_size, 1)?);
    // SAFETY: see the module.
    let ((), mut outputs) =
        run(&ids, |allocate| unsafe { raw::hash_size_cumsum(&stream, views.0, views.1, size, allocate) })?;
    Ok((outputs.take(Output::HashSizeCumsum), outputs.take(Output::HashSizeOffsets)))
}

#[pyfunction]
fn acc_weights_and_counts(weights: &Object<'_>, reverse: &Object<'_>, num_unique: &Object<'_>) -> PyResult<Py<PyAny>> {
    let (weights, reverse) = (Input::new(Argument::WEIGHTS, weights)?, Input::new(Argument::REVERSE, reverse)?);
    let (stream, views) = (weights.stream_with(&[&reverse])?, (weights.view, reverse.view));
    let unique = count("num_unique", num_unique, 0)?;
    // SAFETY: see the module.
    let add = |allocate: Allocate| unsafe { raw::acc_weights_and_counts(&stream, views.0, views.1, unique, allocate) };
    Ok(run(&weights, add)?.1.take(Output::Totals))
}

#[pyfunction]
fn expand(rows: &Object<'_>, reverse: &Object<'_>) -> PyResult<Py<PyAny>> {
    let ((like, rows), reverse) = (Input::rows(Argument::ROWS, rows)?, Input::new(Argument::REVERSE, reverse)?);
    let (stream, view) = (like.stream_with(&[&reverse])?, reverse.view);
    // SAFETY: see the module.
    Ok(run(&like, |allocate| unsafe { raw::expand(&stream, rows, view, allocate) })?.1.take(Output::Rows))
}

#[pyfunction]
fn sum_rows(values: &Object<'_>, reverse: &Object<'_>, num_unique: &Object<'_>) -> PyResult<Py<PyAny>> {
    let ((like, values), reverse) = (Input::rows(Argument::VALUES, values)?, Input::new(Argument::REVERSE, reverse)?);
    let (stream, view, unique) = (like.stream_with(&[&reverse])?, reverse.view, count("num_unique", num_unique, 0)?);
    // SAFETY: see the module.
    Ok(run(&like, |allocate| unsafe { raw::sum_rows(&stream, values, view, unique, allocate) })?.1.take(Output::Rows))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<unique::Workspace>()?;
    module.add_function(wrap_pyfunction!(acc_weights_and_counts, module)?)?;
    module.add_function(wrap_pyfunction!(expand, module)?)?;
    module.add_function(wrap_pyfunction!(sum_rows, module)?)?;
    module.add_function(wrap_pyfunction!(hash_size_cumsum, module)?)?;
    module.add_function(wrap_pyfunction!(unique::read_status, module)?)?;
    module.add_function(wrap_pyfunction!(unique::unique_indices, module)?)
}
