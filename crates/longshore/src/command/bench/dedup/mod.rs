//! `longshore bench dedup`.

mod case;

use std::fmt;
use std::time::Instant;

use clap::Args;
use serde::Serialize;

use crate::jagged::{self, Array, Deduplicator, Options, Tables, Unique};
use crate::{Device, Error, Result, Stream};
use case::{Batch, Case};

#[derive(Args)]
pub struct Arguments {
    /// Run only this built-in case; may be repeated
    #[arg(long = "case", value_name = "NAME")]
    cases: Vec<String>,
}

#[derive(Serialize)]
pub struct Report {
    device: String,
    device_name: String,
    results: Vec<Measured>,
}

#[derive(Serialize)]
struct Measured {
    case: &'static str,
    ids: usize,
    unique: usize,
    sorted_us: f64,
    unsorted_us: f64,
    hash_sizes_us: f64,
    weights_us: f64,
    workspace_bytes: usize,
}

impl Arguments {
    pub fn run(&self, device: Device) -> Result<Report> {
        let (cases, stream) = (Case::built_in(&self.cases)?, Stream::new(device)?);
        let progress = super::progress(cases.len());
        let results = cases.iter().map(|case| {
            progress.inc(1);
            progress.set_message(case.name);
            measure(&stream, case)
        });
        let results = results.collect::<Result<_>>()?;
        Ok(Report { device: device.to_string(), device_name: device.properties().name.clone(), results })
    }
}

fn measure(stream: &Stream, case: &Case) -> Result<Measured> {
    let batch = case.batch();
    let array = |values: &[i64]| Array::from_slice(stream, values);
    let tables = Tables {
        hash_size_cumsum: array(&batch.hash_size_cumsum)?,
        hash_size_offsets: array(&batch.hash_size_offsets)?,
    };
    let (offsets, indices) = (array(&batch.offsets)?, array(&batch.indices)?);
    let weights = Array::from_slice(stream, &vec![1.0_f32; indices.len()])?;
    let mut deduplicator = Deduplicator::new(stream, tables, indices.len())?;

    let found = deduplicator.unique_indices(stream, &offsets, &indices, Options::default())?;
    if !is_right(stream, &batch, &found)? {
        return Err(Error::System(format!("{}: the unique ids came out wrong on {}", case.name, stream.device())));
    }
    let unique = found.unique.len();
    let mut time_unique =
        |options| microseconds(stream, || deduplicator.unique_indices(stream, &offsets, &indices, options));
    Ok(Measured {
        case: case.name,
        ids: indices.len(),
        unique,
        sorted_us: time_unique(Options::default())?,
        unsorted_us: time_unique(Options::default().unsorted(true))?,
        hash_sizes_us: microseconds(stream, || jagged::hash_size_cumsum(stream, &offsets, &indices, case.samples))?,
        weights_us: microseconds(stream, || jagged::acc_weights_and_counts(stream, &weights, &found.reverse, unique))?,
        workspace_bytes: deduplicator.workspace_bytes(),
    })
}

/// Whether each id's rank leads back to it, and the ranks stand for one key each, in ascending order.
fn is_right(stream: &Stream, batch: &Batch, found: &Unique) -> Result<bool> {
    let (unique, reverse) = (found.unique.to_vec::<i64>(stream)?, found.reverse.to_vec::<i64>(stream)?);
    let mut key_of = vec![None; unique.len()];
    let lead_back = reverse.iter().zip(&batch.indices).zip(&batch.keys).all(|((&rank, id), key)| {
        unique.get(rank as usize) == Some(id) && *key_of[rank as usize].get_or_insert(key) == key
    });
    Ok(lead_back && !key_of.contains(&None) && key_of.is_sorted_by(|a, b| a < b))
}

/// From the call to an idle stream.
fn microseconds<T>(stream: &Stream, mut call: impl FnMut() -> Result<T>) -> Result<f64> {
    let seconds = super::median_seconds(|| {
        let start = Instant::now();
        let _outputs = call()?;
        stream.synchronize().map(|()| start.elapsed())
    });
    Ok(1e6 * seconds?)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Index dedup on {} ({}), in microseconds a call\n", self.device, self.device_name)?;
        writeln!(
            f,
            "case                   ids     unique     sorted   unsorted  hash sizes    weights  workspace MiB"
        )?;
        for result in &self.results {
            let Measured { case, ids, unique, sorted_us, unsorted_us, hash_sizes_us, weights_us, .. } = result;
            write!(f, "{case:15}  {ids:>9}  {unique:>9}  {sorted_us:>9.0}  {unsorted_us:>9.0}")?;
            writeln!(f, "  {hash_sizes_us:>10.0}  {weights_us:>9.0}  {:>13}", result.workspace_bytes >> 20)?;
        }
        writeln!(f, "\nEvery sorted result was checked.")
    }
}
