//! How much host memory the operators take, and what they do when it is refused.

mod common;

use common::*;
use longshore_jagged::{
    Array, Deduplicator, Element, acc_weights_and_counts, hash_size_cumsum, sum_rows, unique_indices,
};
use longshore_runtime::{Device, Error, Stream};
use longshore_testing::{WatchedHeap, alone};

#[global_allocator]
static HEAP: WatchedHeap = WatchedHeap::new();

const LARGE: usize = WatchedHeap::LARGE;

fn on_the_cpu(threads: &str, test: impl FnOnce(&Stream)) {
    alone(&[("RAYON_NUM_THREADS", threads)], || test(&Stream::new(Device::cpu()).unwrap()));
}

fn many_tables() -> Batch {
    Batch::of(&starts([3; 1000]), &[&[2, 0, 2][..]; 1000])
}

/// The most that `unique_indices` holds at once. Its outputs are not the allocator's.
fn working_bytes(stream: &Stream, batch: &Batch) -> usize {
    let (tables, [offsets, ids]) = (batch.tables(stream, Element::I64), batch.arrays(stream, Element::I64));
    HEAP.peak_of(|| unique_indices(stream, &tables, &offsets, &ids, everything()).unwrap())
}

#[test]
fn any_ids_take_at_most_32_bytes_each() {
    const LEN: i64 = 1 << 20;
    let patterns: [fn(i64) -> i64; 8] = [
        |n| if n < 63 { 1 << n } else { n % 1000 },
        |n| if n < 63 { 1 << n } else { n },
        |n| if n < 63 { 1 << n } else { n << 12 },
        |n| (n % 15) << 58 | if n < 15 * 54 { 1 << (n / 15) } else { n }, // many crowds, thin in every chunk
        |n| n << (n % 43),
        |n| n << 42,
        |n| if n == 0 { (1 << 34) - 1 } else { n << 10 }, // full parts, as sparse as a bitmap may be
        |_| 1 << 62,
    ];
    on_the_cpu("2", |stream| {
        for (number, pattern) in patterns.into_iter().enumerate() {
            let bytes = working_bytes(stream, &Batch::of(&[0, 1], &[&(0..LEN).map(pattern).collect::<Vec<_>>()]));
            assert!(bytes <= 32 * LEN as usize, "pattern {number} takes {} bytes an id", bytes / LEN as usize);
        }
    });
}

#[test]
fn a_feature_takes_at_most_256_bytes() {
    const FEATURES: usize = 20_000;
    on_the_cpu("2", |stream| {
        let bytes = working_bytes(stream, &Batch::of(&starts([1; FEATURES]), &[&[][..]; FEATURES]));
        assert!(bytes <= 256 * FEATURES, "{} bytes a feature", bytes / FEATURES);
    });
}

#[test]
fn unique_indices_survives_any_refusal() {
    let ids = |len, id: fn(i64) -> i64| (0..len).map(id).collect::<Vec<_>>();
    let (bitmap, hashed) = (ids(3000, |n| n * 50), ids(3000, |n| n << 30));
    let crowd = ids(70_000, |n| if n < 3 { 1 << (20 * n + 19) } else { n % 1000 });
    on_the_cpu("1", |stream| {
        for batch in [many_tables(), Batch::of(&[0, 1 << 20, 1 << 50, 1 << 60], &[&bitmap, &hashed, &crowd])] {
            let (tables, [offsets, ids]) = (batch.tables(stream, Element::I64), batch.arrays(stream, Element::I64));
            let found = HEAP.refusing_each(|| unique_indices(stream, &tables, &offsets, &ids, everything())).unwrap();
            assert!(Found::read(stream, &found) == batch.expected());

            // It is no fault of the input's, so it does not go into the status.
            let mut deduplicator = Deduplicator::new(stream, tables, 0).unwrap();
            let enqueued =
                HEAP.refusing_each(|| deduplicator.enqueue(stream, &offsets, &ids, everything().unsorted(true)));
            assert_eq!(enqueued.unwrap().count(stream), Ok(found.unique.len()));
        }
    });
}

#[test]
fn the_other_operators_survive_any_refusal() {
    on_the_cpu("1", |stream| {
        let batch = many_tables();
        let [offsets, ids] = batch.arrays(stream, Element::I64);
        let tables = HEAP.refusing_each(|| hash_size_cumsum(stream, &offsets, &ids, 1)).unwrap();
        assert_eq!(values(stream, &tables.hash_size_cumsum), batch.bases);

        let weights = Array::from_slice(stream, &vec![0.5_f32; ids.len()]).unwrap();
        let totals = HEAP.refusing_each(|| acc_weights_and_counts(stream, &weights, &ids, 1000)).unwrap();
        assert_eq!(totals.to_vec::<f32>(stream).unwrap()[..2], [500.0, 1000.0]);
        let sums = HEAP.refusing_each(|| sum_rows(stream, &weights, 1, &ids, 1000)).unwrap();
        assert_eq!(sums.to_vec::<f32>(stream).unwrap()[..3], [500.0, 0.0, 1000.0]);
    });
}

#[test]
fn reading_an_array_survives_a_refusal() {
    alone(&[], || {
        for stream in streams() {
            let sevens = Array::from_slice(&stream, &[7_i32; LARGE]).unwrap();
            assert_eq!(HEAP.refusing_each(|| sevens.to_vec::<i32>(&stream)).unwrap(), [7; LARGE]);
        }
    });
}

/// The host reads the input to say what the GPU has found.
#[test]
fn naming_a_fault_survives_any_refusal() {
    let Some(gpu) = longshore_testing::gpu() else { return };
    alone(&[], || {
        let stream = &Stream::new(gpu).unwrap();
        let [offsets, ids] = Batch::of(&[0, 1], &[&[-1; LARGE]]).arrays(stream, Element::I64);
        let weights = Array::from_slice(stream, &[0.5_f32; LARGE]).unwrap();
        assert!(matches!(
            HEAP.refusing_each(|| hash_size_cumsum(stream, &offsets, &ids, 1)),
            Err(Error::OutOfRange(_))
        ));
        let totals = HEAP.refusing_each(|| acc_weights_and_counts(stream, &weights, &ids, 1));
        assert!(matches!(totals, Err(Error::OutOfRange(_))));
    });
}
