//! Batches that outgrow a grid, a round of a scan, or a level of the sort.

mod common;

use common::*;
use longshore_jagged::{Array, Deduplicator, Element, acc_weights_and_counts, hash_size_cumsum};
use longshore_runtime::{Device, Stream, Vendor};

/// The items of the longest tile of any kernel that goes over ids or samples.
const TILE: i64 = 2048;

/// One block more than ROCm's cap lets a launch have. Other devices cap nothing this small.
fn blocks_past_the_cap(stream: &Stream) -> i64 {
    let properties = stream.device().properties();
    64 * if properties.vendor == Some(Vendor::Amd) { i64::from(properties.multiprocessors) } else { 1 } + 1
}

#[test]
fn every_kernel_over_ids_or_samples_takes_a_second_stride() {
    for stream in streams() {
        // Two features share a bitmap table, after an empty group; two share a hashed one, before another.
        let batch_size = blocks_past_the_cap(&stream) * TILE / 4;
        let batch = Batch {
            bases: vec![0, 0, 70_001, 70_001, 1 << 60],
            groups: vec![0, 0, 2, 4, 4],
            offsets: starts((0..4 * batch_size).map(|sample| [2, 0, 1, 1][sample as usize % 4])),
            ids: (0..4 * batch_size).map(|n| n * 7919 % 50_021).collect(),
        };
        batch.check(&stream, Element::I64);

        let [offsets, ids] = batch.arrays(&stream, Element::I64);
        let tables = hash_size_cumsum(&stream, &offsets, &ids, batch.batch_size()).unwrap();
        let sizes = (0..4).map(|feature| batch.ids_of(feature).iter().max().unwrap() + 1);
        assert_eq!(values(&stream, &tables.hash_size_cumsum), starts(sizes));

        let weights = Array::from_slice(&stream, &vec![0.5_f32; ids.len()]).unwrap();
        let mut expected = vec![[0.0; 2]; 50_021];
        batch
            .ids
            .iter()
            .for_each(|&id| expected[id as usize] = [0, 1].map(|n| expected[id as usize][n] + [0.5, 1.0][n]));
        let totals = acc_weights_and_counts(&stream, &weights, &ids, expected.len()).unwrap();
        assert!(totals.to_vec::<f32>(&stream).unwrap() == expected.concat());

        let mut falling = batch.clone();
        let place = falling.offsets.len() - 2;
        falling.offsets[place] = 0;
        let [offsets, ids] = falling.arrays(&stream, Element::I64);
        let error = falling.run(&stream, Element::I64, everything()).unwrap_err();
        assert!(error.to_string().ends_with(&format!("to 0 at entry {place}")));
        assert_eq!(hash_size_cumsum(&stream, &offsets, &ids, batch.batch_size()).unwrap_err(), error);
    }
}

#[test]
fn a_bitmap_of_several_rounds_of_tiles() {
    let ids: Vec<_> = (0..30_000).map(|n| n * 1_000_003 % 120_000_000).collect();
    streams().for_each(|stream| Batch::of(&[0, 120_000_000], &[&ids]).check(&stream, Element::I32));
}

#[test]
fn the_cpu_splits_a_crowd_within_a_crowd() {
    let id = |n: i64| match n % 8 {
        0 => n << 40,
        1 => (1 << 59) + (n << 20),
        2 | 3 => 77 << 50,
        _ => (1 << 59) + n * n % 100_003,
    };
    let stream = Stream::new(Device::cpu()).unwrap();
    Batch::of(&[0, 1 << 60], &[&(0..300_000).map(id).collect::<Vec<_>>()]).check(&stream, Element::I64);
}

/// Sorts `len` ids with `keys` different values, which crowd towards the low end.
fn check_sort(stream: &Stream, len: i64, keys: i64) {
    let ranks: Vec<_> = (0..len).map(|n| n * 1_000_003 % keys).collect();
    let id = |rank: i64| rank * rank;
    let batch = Batch::of(&[0, 1 << 50], &[&ranks.iter().copied().map(id).collect::<Vec<_>>()]);
    let [offsets, ids] = batch.arrays(stream, Element::I64);
    let mut deduplicator = Deduplicator::new(stream, batch.tables(stream, Element::I64), 0).unwrap();
    let enqueued = deduplicator.enqueue(stream, &offsets, &ids, Default::default()).unwrap();
    assert_eq!(enqueued.count(stream), Ok(keys as usize));
    assert!(values(stream, &enqueued.padded.reverse) == ranks);
    assert!(values(stream, &enqueued.padded.unique).into_iter().take(keys as usize).eq((0..keys).map(id)));
}

#[test]
fn every_kernel_of_the_sort_takes_a_second_stride() {
    for stream in streams() {
        // Their grids are far below the cap. The first to run out of work has four blocks of 8,192 keys.
        let keys = blocks_past_the_cap(&stream) * 700;
        check_sort(&stream, keys, keys);
    }
}

/// `enqueue` takes it above 2^21 ids, however few keys they have.
#[test]
fn the_sort_takes_a_second_level() {
    const LEN: i64 = (1 << 21) + 999;
    for stream in streams() {
        check_sort(&stream, LEN, 140_000);
        if stream.device().is_cpu() || !longshore_virtual_gpu::VirtualGpu::is_present() {
            check_sort(&stream, LEN, LEN);
            check_sort(&stream, LEN, 100);
        }
    }
}
