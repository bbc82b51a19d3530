//! The jagged operators, on a table that gets a bitmap and on one that is hashed.

use fastrand::Rng;
use half::{bf16, f16};

use super::{Outcome, Trial};
use crate::jagged::{self, Array, Deduplicator, Options, Scalar, Tables, Unique};
use crate::{Result, Stream};

/// Of each feature's table. The first two share theirs.
const ROWS: [i64; 3] = [5000, 5000, 1 << 40];

struct Batch {
    tables: Tables,
    offsets: Array,
    indices: Array,
    samples: usize,
}

pub fn trials(size: usize) -> Vec<Trial> {
    type Operator = fn(&Stream, &Batch) -> Outputs;
    let operators: [(&str, Operator); 7] = [
        ("unique_indices", sorted),
        ("unique_indices, unsorted", unsorted),
        ("unique_indices, enqueued", enqueued),
        ("hash_size_cumsum", hash_sizes),
        ("acc_weights_and_counts", weights),
        ("expand", expand),
        ("sum_rows", sum_rows),
    ];
    let trial = |(name, operator): (&str, Operator)| {
        Trial::new(name, move |stream| {
            let outputs = operator(stream, &Batch::new(stream, 64 * size)?)?.into_iter();
            let outputs = outputs.map(|(name, words)| (name.into(), bytemuck::cast_slice(&words).to_vec())).collect();
            Ok(Outcome { outputs, ..Outcome::default() })
        })
    };
    operators.map(trial).into()
}

impl Batch {
    fn new(stream: &Stream, samples: usize) -> Result<Self> {
        let (mut random, mut offsets, mut indices) = (Rng::with_seed(0), vec![0], Vec::new());
        for rows in ROWS.into_iter().flat_map(|rows| std::iter::repeat_n(rows, samples)) {
            // Few enough different ids that most come again, spread over the table.
            indices.extend((0..random.usize(..=16)).map(|_| random.i64(0..4 * samples as i64) * 0x9e37_79b9 % rows));
            offsets.push(indices.len() as i64);
        }
        let array = |values: &[i64]| Array::from_slice(stream, values);
        let tables = Tables {
            hash_size_cumsum: array(&[0, 0, ROWS[1], ROWS[1] + ROWS[2]])?,
            hash_size_offsets: array(&[0, 2, 2, 3])?,
        };
        Ok(Self { tables, offsets: array(&offsets)?, indices: array(&indices)?, samples })
    }

    fn unique(&self, stream: &Stream, options: Options) -> Result<Unique> {
        jagged::unique_indices(stream, &self.tables, &self.offsets, &self.indices, options)
    }
}

type Outputs = Result<Vec<(&'static str, Vec<i64>)>>;

fn everything() -> Options {
    Options::default().counts(true).features(true)
}

fn read(stream: &Stream, found: Unique) -> Outputs {
    let Unique { lengths, offsets, unique, reverse, counts, features, .. } = found;
    let names = ["lengths", "offsets", "unique", "reverse", "counts", "features"];
    let arrays = [lengths, offsets, unique, reverse].into_iter().chain(counts).chain(features);
    names.into_iter().zip(arrays).map(|(name, array)| Ok((name, array.to_vec(stream)?))).collect()
}

fn sorted(stream: &Stream, batch: &Batch) -> Outputs {
    read(stream, batch.unique(stream, everything())?)
}

/// Each device has its own order, so only what does not depend on the order is compared.
fn unsorted(stream: &Stream, batch: &Batch) -> Outputs {
    let found = batch.unique(stream, Options::default().unsorted(true))?;
    let (mut unique, reverse) = (found.unique.to_vec::<i64>(stream)?, found.reverse.to_vec::<i64>(stream)?);
    let restored = reverse.iter().map(|&rank| unique.get(rank as usize).copied().unwrap_or(-1)).collect();
    unique.sort();
    Ok(vec![("lengths", found.lengths.to_vec(stream)?), ("unique, once sorted", unique), ("unique[reverse]", restored)])
}

fn enqueued(stream: &Stream, batch: &Batch) -> Outputs {
    let mut deduplicator = Deduplicator::new(stream, batch.tables.clone(), batch.indices.len())?;
    let found = deduplicator.enqueue(stream, &batch.offsets, &batch.indices, everything())?;
    let count = ("the count", vec![found.count(stream)? as i64]);
    Ok([vec![count], read(stream, found.padded)?].concat())
}

fn hash_sizes(stream: &Stream, batch: &Batch) -> Outputs {
    let tables = jagged::hash_size_cumsum(stream, &batch.offsets, &batch.indices, batch.samples)?;
    Ok(vec![
        ("hash_size_cumsum", tables.hash_size_cumsum.to_vec(stream)?),
        ("hash_size_offsets", tables.hash_size_offsets.to_vec(stream)?),
    ])
}

/// The weights are small whole numbers, whose sums are the same in any order.
fn weights(stream: &Stream, batch: &Batch) -> Outputs {
    let (mut random, count) = (Rng::with_seed(1), batch.indices.len());
    let reverse = Array::from_slice(stream, &Vec::from_iter((0..count).map(|_| random.i64(0..batch.samples as i64))))?;
    let weights = Array::from_slice(stream, &Vec::from_iter((0..count).map(|_| f32::from(random.u8(1..16)))))?;
    let sums = jagged::acc_weights_and_counts(stream, &weights, &reverse, batch.samples)?.to_vec::<f32>(stream)?;
    Ok(vec![("sums and counts", sums.into_iter().map(|sum| sum.to_bits().into()).collect())])
}

fn expand(stream: &Stream, batch: &Batch) -> Outputs {
    on_rows(stream, batch, |rows, width, reverse| jagged::expand(stream, rows, width, reverse))
}

fn sum_rows(stream: &Stream, batch: &Batch) -> Outputs {
    on_rows(stream, batch, |values, width, reverse| jagged::sum_rows(stream, values, width, reverse, batch.samples))
}

/// Gives `operator` a row for each id, in each type, and ids of which a few are hot. The values are small whole
/// numbers too.
fn on_rows(stream: &Stream, batch: &Batch, operator: impl Fn(&Array, usize, &Array) -> Result<Array>) -> Outputs {
    fn typed<T: Scalar + From<u8>>(
        stream: &Stream,
        len: usize,
        operator: impl Fn(&Array) -> Result<Array>,
    ) -> Result<Vec<i64>> {
        let mut random = Rng::with_seed(2);
        let rows = Array::from_slice(stream, &Vec::from_iter((0..len).map(|_| T::from(random.u8(..16)))))?;
        let found = operator(&rows)?.to_vec::<T>(stream)?;
        Ok(bytemuck::cast_slice::<T, u16>(&found).iter().map(|&bits| bits.into()).collect())
    }
    let (mut random, count) = (Rng::with_seed(3), batch.indices.len());
    let reverse = (0..count).map(|_| random.i64(0..batch.samples as i64) >> random.u32(..12));
    let reverse = Array::from_slice(stream, &Vec::from_iter(reverse))?;
    Ok(vec![
        ("float32", typed::<f32>(stream, count * 12, |rows| operator(rows, 12, &reverse))?),
        ("bfloat16", typed::<bf16>(stream, count * 16, |rows| operator(rows, 16, &reverse))?),
        ("float16", typed::<f16>(stream, count * 3, |rows| operator(rows, 3, &reverse))?),
    ])
}
