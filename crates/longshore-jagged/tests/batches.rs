//! Batches as they come from a trainer: of several sizes, of none, and of mixed types.

mod common;

use common::*;
use longshore_jagged::Element::{I32, I64};
use longshore_jagged::{Deduplicator, hash_size_cumsum, unique_indices, unique_indices_with_batch_sizes};
use longshore_runtime::{Result, Stream};

fn run(stream: &Stream, batch: &Batch, sizes: &[usize]) -> Result<Found> {
    let ([offsets, ids], tables) = (batch.arrays(stream, I64), batch.tables(stream, I64));
    unique_indices_with_batch_sizes(stream, &tables, &offsets, &ids, sizes, everything())
        .map(|found| Found::read(stream, &found))
}

fn three_and_one() -> Batch {
    Batch { offsets: vec![0, 1, 2, 3, 4], ..Batch::of(&[0, 10, 20], &[&[1, 2, 3], &[3]]) }
}

#[test]
fn each_feature_may_have_its_own_batch_size() {
    for stream in streams() {
        let found = run(&stream, &three_and_one(), &[3, 1]).unwrap();
        assert_eq!((found.unique, found.lengths), (vec![1, 2, 3, 3], vec![1; 4]));
        for seed in 0..12 {
            // Each feature's ids are cut into samples anew.
            let (batch, mut rng) = (Batch::random(seed, I64), fastrand::Rng::with_seed(seed));
            let (mut offsets, mut sizes) = (vec![0], vec![]);
            for ids in (0..batch.bases.len() - 1).map(|feature| batch.ids_of(feature).len() as i64) {
                let (first, size) = (offsets[offsets.len() - 1], rng.choice([usize::from(ids > 0), 2, 700]).unwrap());
                offsets.extend((1..=size as i64).map(|n| first + ids * n / size as i64));
                sizes.push(size);
            }
            let batch = Batch { offsets, ..batch };
            assert!(run(&stream, &batch, &sizes).unwrap() == batch.expected_with(&sizes), "seed {seed}");
        }
    }
}

#[test]
fn a_deduplicator_keeps_its_batch_sizes_until_they_are_set_again() {
    for stream in streams() {
        let [offsets, ids] = three_and_one().arrays(&stream, I64);
        let mut deduplicator = Deduplicator::new(&stream, three_and_one().tables(&stream, I64), 4).unwrap();
        for (sizes, unique) in [(Some(vec![3, 1]), 4), (Some(vec![0, 4]), 3), (None, 3)] {
            deduplicator.set_batch_sizes(sizes);
            let found = deduplicator.enqueue(&stream, &offsets, &ids, everything()).unwrap();
            assert_eq!(found.count(&stream), Ok(unique));
        }
    }
}

#[test]
fn batch_sizes_that_do_not_fit_are_named() {
    let shared = Batch { bases: vec![0, 0, 10], ..three_and_one() };
    for stream in streams() {
        let message = |sizes: &[usize]| run(&stream, &shared, sizes).unwrap_err().to_string();
        assert_eq!(message(&[4]), "batch_sizes: it has 1 entries, but there are 2 features");
        assert_eq!(message(&[3, 2]), "batch_sizes: they add up to 5, but offsets has 4 samples");
        assert!(message(&[usize::MAX, 5]).starts_with("batch_sizes: they add up to 18446744073709551620"));
        assert!(message(&[4, 0]).starts_with("batch_sizes: the table of feature 1 has ids, but"));
        assert_eq!(run(&stream, &shared, &[0, 4]), Ok(shared.expected_with(&[0, 4])));
    }
}

#[test]
fn no_samples_give_empty_outputs() {
    let batch = Batch { offsets: vec![0], ..Batch::of(&[0, 10, 1 << 40], &[&[], &[]]) };
    for stream in streams() {
        let nothing = Ok(Found { offsets: vec![0], ..Found::default() });
        assert_eq!(batch.run(&stream, I64, everything()), nothing);
        assert_eq!(run(&stream, &batch, &[0, 0]), nothing);
        let error = Batch { offsets: vec![3], ..batch.clone() }.run(&stream, I64, everything()).unwrap_err();
        assert_eq!(error.to_string(), "offsets: it starts at 3, not at 0");
    }
}

#[test]
fn tables_offsets_and_ids_each_have_a_type_of_their_own() {
    let most = i64::from(i32::MAX);
    // Keys pass 2^31 in both: they have the wider type of the tables and the ids.
    let short_ids = Batch::of(&[0, 9, 1 << 40, 1 << 41], &[&[3, 3], &[most, 5, most], &[most, 0]]);
    let short_tables = Batch::of(&[0, 9, most - 1, most], &[&[3, 3], &[1 << 30, 5], &[1 << 40, 0, 1 << 40]]);
    for stream in streams() {
        for (batch, base, offset, index) in [(&short_ids, I64, I64, I32), (&short_tables, I32, I32, I64)] {
            let (offsets, ids) = (array(&stream, &batch.offsets, offset), array(&stream, &batch.ids, index));
            let found = unique_indices(&stream, &batch.tables(&stream, base), &offsets, &ids, everything()).unwrap();
            assert_eq!([&found.lengths, &found.offsets, &found.unique].map(|a| a.element()), [offset, offset, index]);
            assert_eq!(Found::read(&stream, &found), batch.expected());
        }
        let (offsets, ids) = (array(&stream, &short_tables.offsets, I32), array(&stream, &short_tables.ids, I64));
        let tables = hash_size_cumsum(&stream, &offsets, &ids, 1).unwrap();
        assert_eq!(values(&stream, &tables.hash_size_cumsum), starts([4, (1 << 30) + 1, (1 << 40) + 1]));
    }
}
