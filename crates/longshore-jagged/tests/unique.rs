//! `unique_indices` and `Deduplicator` on valid input.

mod common;

use common::*;
use longshore_jagged::{Deduplicator, Element, Options, unique_indices};
use longshore_runtime::Stream;

#[test]
fn random_batches_match_a_sorted_map() {
    for stream in streams() {
        for (seed, element) in (0..40).zip(TYPES.into_iter().cycle()) {
            Batch::random(seed, element).check(&stream, element);
        }
    }
}

#[test]
fn unsorted_output_is_a_reordering_within_each_table() {
    for stream in streams() {
        for (seed, element) in (100..112).zip(TYPES.into_iter().cycle()) {
            let batch = Batch::random(seed, element);
            let (found, sorted) = (batch.run(&stream, element, everything().unsorted(true)).unwrap(), batch.expected());
            assert_eq!((&found.lengths, &found.offsets), (&sorted.lengths, &sorted.offsets));
            assert_eq!(found.unique.len(), sorted.unique.len());
            for (&rank, &sorted_rank) in found.reverse.iter().zip(&sorted.reverse) {
                let entry = |of: &Found, rank: i64| [&of.unique, &of.counts, &of.features].map(|v| v[rank as usize]);
                assert_eq!(entry(&found, rank), entry(&sorted, sorted_rank), "seed {seed}");
            }
            assert!(found.features.iter().map(|&feature| batch.bases[feature as usize]).is_sorted(), "seed {seed}");
        }
    }
}

#[test]
fn no_ids_give_zero_lengths() {
    for stream in streams() {
        let found = Batch::of(&[0, 10, 20], &[&[], &[]]).run(&stream, Element::I64, everything()).unwrap();
        assert_eq!(found, Found { lengths: vec![0, 0], offsets: vec![0, 0, 0], ..Found::default() });
    }
}

#[test]
fn ids_past_the_last_table_are_kept() {
    for (stream, element) in streams().flat_map(|stream| TYPES.map(|element| (stream.clone(), element))) {
        let found = Batch::of(&[0, 100, 200], &[&[50], &[180]]).run(&stream, element, Options::default()).unwrap();
        assert_eq!((found.lengths, found.unique), (vec![1, 1], vec![50, 180]));
        Batch::of(&[0, 10, 10], &[&[9], &[7, 0, 7]]).check(&stream, element);
        Batch::of(&[0, 10, 10, 15], &[&[9], &[700, 4, 5], &[5, 0, 700, 6]]).check(&stream, element);
    }
}

#[test]
fn keys_reach_the_top_of_their_type() {
    for stream in streams() {
        let half = 1 << 62;
        Batch::of(&[0, half, i64::MAX], &[&[half - 1, 0, half - 1], &[half - 1, 0, 5]]).check(&stream, Element::I64);
        Batch::of(&[5, 6, 7], &[&[0], &[i64::from(i32::MAX) - 6, 0]]).check(&stream, Element::I32);
    }
}

#[test]
fn awkward_distributions_in_a_huge_table() {
    let patterns: [fn(i64) -> i64; 5] = [
        |_| 1 << 40,
        |n| n,
        |n| (6000 - n) << 32,
        |n| ((n % 7) << 55) + n / 7,   // tight clusters, far apart
        |n| (1 << (n % 60)) + n % 997, // every scale
    ];
    for stream in streams() {
        for pattern in patterns {
            let ids: Vec<_> = (0..6000).map(pattern).collect();
            Batch::of(&[0, 1 << 61, 1 << 62], &[&ids, &ids[..1000]]).check(&stream, Element::I64);
        }
    }
}

#[test]
fn more_features_than_a_block_has_threads() {
    let sizes = (0..2500).map(|t| [0, 50, 1 << 40, 0, 0, 7][t % 6]);
    let ids: Vec<_> = (0..2500).map(|t| vec![t as i64 % 7; t % 4]).collect();
    let batch = Batch::of(&starts(sizes), &ids.iter().map(Vec::as_slice).collect::<Vec<_>>());
    streams().for_each(|stream| batch.check(&stream, Element::I64));
}

#[test]
fn tables_may_change_in_place_between_calls() {
    let ids: [&[i64]; 2] = [&[3, 1, 3], &[1, 2]];
    for stream in streams() {
        let first = Batch::of(&[0, 10, 20], &ids);
        let (tables, [offsets, indices]) = (first.tables(&stream, Element::I64), first.arrays(&stream, Element::I64));
        for bases in [[0, 10, 20], [0, 1 << 50, 1 << 51], [0, 0, 4], [0, 10, 20]] {
            overwrite(&stream, &tables.hash_size_cumsum, &bases);
            let found = unique_indices(&stream, &tables, &offsets, &indices, everything()).unwrap();
            assert_eq!(Found::read(&stream, &found), Batch::of(&bases, &ids).expected());
        }
    }
}

#[test]
fn enqueued_outputs_are_padded_and_the_count_stays_on_the_device() {
    for stream in streams() {
        for (seed, element) in (200..210).zip(TYPES.into_iter().cycle()) {
            let batch = Batch::random(seed, element);
            let [offsets, ids] = batch.arrays(&stream, element);
            let mut deduplicator = Deduplicator::new(&stream, batch.tables(&stream, element), 0).unwrap();
            let enqueued = deduplicator.enqueue(&stream, &offsets, &ids, everything()).unwrap();

            let mut expected = batch.expected();
            assert_eq!(enqueued.count(&stream), Ok(expected.unique.len()));
            expected.unique.resize(ids.len(), 0);
            expected.counts.resize(ids.len(), 0);
            expected.features.resize(ids.len(), -1);
            assert_eq!(Found::read(&stream, &enqueued.padded), expected, "seed {seed}");
        }
    }
}

#[test]
fn one_workspace_serves_several_streams_and_grows() {
    let Some(gpu) = longshore_testing::gpu() else { return };
    let streams = [(); 2].map(|()| Stream::new(gpu).unwrap());
    let batches = [10, 5000, 4000, 300].map(|len| {
        let ids: Vec<_> = (0..len).map(|n| n * n % 1009).collect();
        Batch::of(&[0, 1009, 1 << 60], &[&ids, &ids])
    });
    let arrays = batches.each_ref().map(|batch| batch.arrays(&streams[0], Element::I64));
    let mut deduplicator = Deduplicator::new(&streams[0], batches[0].tables(&streams[0], Element::I64), 20).unwrap();
    let small = deduplicator.workspace_bytes();

    let calls = || arrays.iter().zip(streams.iter().cycle());
    let found = calls().map(|([offsets, ids], stream)| deduplicator.unique_indices(stream, offsets, ids, everything()));
    for ((found, batch), (_, stream)) in found.collect::<Vec<_>>().into_iter().zip(&batches).zip(calls()) {
        assert!(Found::read(stream, &found.unwrap()) == batch.expected());
    }
    assert!(0 < small && small < 100_000 && small < deduplicator.workspace_bytes());
}

#[test]
fn threads_do_not_disturb_each_other() {
    for device in longshore_testing::devices() {
        std::thread::scope(|scope| {
            for seed in 300..304 {
                scope.spawn(move || {
                    Batch::random(seed, Element::I64).check(&Stream::new(device).unwrap(), Element::I64)
                });
            }
        });
    }
}
