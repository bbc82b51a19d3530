//! Bad input gets the same error on every device, and the next call works.

mod common;

use common::*;
use longshore_jagged::{Array, Deduplicator, Element, acc_weights_and_counts, hash_size_cumsum, unique_indices};
use longshore_runtime::{Device, Error, Stream};

/// A bitmap table that features 0 and 1 share, a hashed one, and a last one.
fn good() -> Batch {
    Batch::of(&[0, 0, 10, 1_000_000_010, 1_000_000_015], &[&[7, 3], &[3], &[9, 500, 9], &[4, 80]])
}

fn with(change: impl FnOnce(&mut Batch)) -> Batch {
    let mut batch = good();
    change(&mut batch);
    batch
}

fn invalid(message: &str) -> Error {
    Error::Invalid(message.into())
}

fn out_of_range(message: &str) -> Error {
    Error::OutOfRange(message.into())
}

fn bad_offsets() -> Vec<(Batch, Error)> {
    vec![
        (with(|b| b.offsets[0] = 1), invalid("offsets: it starts at 1, not at 0")),
        (with(|b| b.offsets[0] = -9), invalid("offsets: it starts at -9, not at 0")),
        (with(|b| b.offsets[4] = 7), invalid("offsets: it ends at 7, but there are 8 ids")),
        (with(|b| b.offsets[4] = 1 << 30), invalid("offsets: it ends at 1073741824, but there are 8 ids")),
        (with(|b| b.offsets[2] = 1), invalid("offsets: it falls from 2 to 1 at entry 2")),
        (with(|b| b.offsets[1] = 1 << 30), invalid("offsets: it falls from 1073741824 to 3 at entry 2")),
        (with(|b| b.offsets[3] = -5), invalid("offsets: it falls from 3 to -5 at entry 3")),
        (with(|b| b.offsets = vec![0, 1, 2, 5, 3, 4, 6, 7, 8]), invalid("offsets: it falls from 5 to 3 at entry 4")),
    ]
}

fn bad_values() -> Vec<(Batch, Error)> {
    let base = |cause: &str| invalid(&format!("hash_size_cumsum: {cause}; it must not be negative, or fall"));
    let group = |cause: &str| {
        invalid(&format!("hash_size_offsets: {cause}; groups must run in order from 0 to the 4 features"))
    };
    let id = |cause: &str| out_of_range(&format!("indices: feature {cause}"));
    let mut cases = vec![
        (with(|b| b.ids[0] = -1), id("0 has id -1, which is negative; its ids run from 0 to 9")),
        (with(|b| b.ids[4] = -2), id("2 has id -2, which is negative; its ids run from 0 to 999999999")),
        (with(|b| b.ids[1] = 10), id("0 has id 10, but its table has 10 rows")),
        (with(|b| b.ids[5] = 1_000_000_000), id("2 has id 1000000000, but its table has 1000000000 rows")),
        (with(|b| (b.ids[2], b.ids[7]) = (12, -1)), id("1 has id 12, but its table has 10 rows")),
        (with(|b| b.bases[0] = -1), base("entry 0 is -1, below 0")),
        (with(|b| b.bases[3] = 9), base("entry 3 is 9, below 10")),
        (with(|b| b.bases[4] = 0), base("entry 4 is 0, below 1000000010")),
        (with(|b| b.groups[0] = 1), group("entry 0 is 1")),
        (with(|b| b.groups[2] = 0), group("entry 2 is 0")),
        (with(|b| b.groups[1] = -3), group("entry 1 is -3")),
        (with(|b| b.groups[3] = 5), group("entry 3 is 5")),
        (with(|b| b.groups[4] = 3), group("entry 4 is 3")),
    ];
    cases.extend(bad_offsets());
    cases
}

#[test]
fn bad_values_are_named() {
    for stream in streams() {
        for ((batch, error), element) in bad_values().into_iter().flat_map(|case| TYPES.map(|t| (case.clone(), t))) {
            assert_eq!(batch.run(&stream, element, everything()), Err(error), "{} {element}", stream.device());
            good().check(&stream, element);
        }
    }
}

#[test]
fn a_key_that_overflows_is_an_error() {
    for stream in streams() {
        for (element, largest) in [(Element::I32, i64::from(i32::MAX) - 10), (Element::I64, i64::MAX - 10)] {
            let found = Batch::of(&[0, 10, 20], &[&[1], &[largest, largest + 1]]).run(&stream, element, everything());
            let cause = format!("whose key overflows the index type; the largest that fits is {largest}");
            assert_eq!(found, Err(Error::OutOfRange(format!("indices: feature 1 has id {}, {cause}", largest + 1))));
        }
    }
}

#[test]
fn enqueued_bad_input_leaves_its_error_and_harmless_outputs() {
    for stream in streams() {
        for (batch, error) in bad_values() {
            let [offsets, ids] = batch.arrays(&stream, Element::I64);
            let tables = batch.tables(&stream, Element::I64);
            let mut deduplicator = Deduplicator::new(&stream, tables.clone(), 0).unwrap();
            let enqueued = deduplicator.enqueue(&stream, &offsets, &ids, everything()).unwrap();
            assert_eq!(enqueued.count(&stream), Err(error));
            let found = Found::read(&stream, &enqueued.padded);
            assert!(
                [found.lengths, found.offsets, found.unique, found.reverse, found.counts]
                    .concat()
                    .iter()
                    .all(|&v| v == 0)
            );

            overwrite(&stream, &tables.hash_size_cumsum, &good().bases);
            overwrite(&stream, &tables.hash_size_offsets, &good().groups);
            let [offsets, ids] = good().arrays(&stream, Element::I64);
            let found = deduplicator.unique_indices(&stream, &offsets, &ids, everything()).unwrap();
            assert_eq!(Found::read(&stream, &found), good().expected());
        }
    }
}

#[test]
fn corrupted_batches_get_the_same_answer_on_a_gpu_as_on_the_cpu() {
    let Some(gpu) = longshore_testing::gpu() else { return };
    let streams = [Device::cpu(), gpu].map(|device| Stream::new(device).unwrap());
    let mut refused = 0;
    for seed in 0..40 {
        let (mut batch, mut rng) = (Batch::random(seed, Element::I64), fastrand::Rng::with_seed(seed));
        for _ in 0..rng.usize(1..4) {
            let array = rng.choice([&mut batch.bases, &mut batch.groups, &mut batch.offsets, &mut batch.ids]).unwrap();
            if let Some(entry) = rng.choice(array.iter_mut()) {
                *entry = rng.choice([i64::MIN, -1, 0, 1 << 32, i64::MAX, entry.wrapping_add(1 << 32)]).unwrap();
            }
        }
        let [on_cpu, on_gpu] = streams.each_ref().map(|stream| {
            let [offsets, ids] = batch.arrays(stream, Element::I64);
            let tables = hash_size_cumsum(stream, &offsets, &ids, batch.batch_size());
            (
                batch.run(stream, Element::I64, everything()),
                tables.map(|tables| values(stream, &tables.hash_size_cumsum)),
            )
        });
        assert!(on_cpu == on_gpu, "seed {seed}: {:?} and {:?}", on_cpu.0.err(), on_gpu.0.err());
        refused += usize::from(on_cpu.0.is_err());
    }
    assert!(refused >= 30);
}

#[test]
fn lengths_and_types_that_do_not_fit_are_named() {
    for stream in streams() {
        let message = |batch: Batch| batch.run(&stream, Element::I64, everything()).unwrap_err().to_string();
        assert!(message(with(|b| (b.bases, b.groups) = (vec![0], vec![0]))).contains("there is no table"));
        assert!(message(with(|b| b.groups.push(4))).contains("it has 6 entries, but hash_size_cumsum has 5"));
        assert!(message(with(|b| b.offsets.push(8))).contains("its 5 samples are not a multiple of the 4"));
        assert!(message(with(|b| b.offsets = vec![0])).contains("it ends at 0, but there are 8 ids"));
        assert!(message(with(|b| b.offsets = vec![])).contains("offsets: it has no entries"));

        let (tables, [offsets, ids]) = (good().tables(&stream, Element::I64), good().arrays(&stream, Element::I64));
        let floats = Array::from_slice(&stream, &[0.0_f32; 8]).unwrap();
        let error = |offsets, ids| unique_indices(&stream, &tables, offsets, ids, everything()).unwrap_err();
        assert_eq!(error(&floats, &ids), invalid("offsets: expected int32 or int64, found float32"));
        assert_eq!(error(&offsets, &floats), invalid("indices: expected int32 or int64, found float32"));
    }
}

#[test]
fn an_array_out_of_the_streams_reach_is_refused() {
    let Some(gpu) = longshore_testing::gpu() else { return };
    let [cpu, gpu] = [Device::cpu(), gpu].map(|device| Stream::new(device).unwrap());
    for (here, there) in [(&cpu, &gpu), (&gpu, &cpu)] {
        let ([offsets, _], [_, ids]) = (good().arrays(here, Element::I64), good().arrays(there, Element::I64));
        let error = unique_indices(here, &good().tables(here, Element::I64), &offsets, &ids, everything()).unwrap_err();
        assert!(
            error.to_string().starts_with("indices: it is") && error.to_string().contains("cannot reach"),
            "{error}"
        );
    }
}

#[test]
fn hash_sizes_refuse_bad_input() {
    for (stream, element) in streams().flat_map(|stream| TYPES.map(|element| (stream.clone(), element))) {
        let run = |batch: &Batch, batch_size| {
            let [offsets, ids] = batch.arrays(&stream, element);
            hash_size_cumsum(&stream, &offsets, &ids, batch_size)
                .map(|tables| values(&stream, &tables.hash_size_cumsum))
        };
        let max = if element == Element::I32 { i32::MAX.into() } else { i64::MAX };
        let id =
            |feature, id, cause: String| Error::OutOfRange(format!("indices: feature {feature} has id {id}, {cause}"));
        let overflow = |fits| format!("whose key overflows the index type; the largest that fits is {fits}");
        let bad_ids = [
            (with(|b| b.ids[2] = -1), id(1, -1, format!("which is negative; its ids run from 0 to {}", max - 9))),
            (with(|b| b.ids[2] = max - 8), id(1, max - 8, overflow(max - 9))),
            (with(|b| b.ids.fill(max)), id(0, max, overflow(max - 1))),
        ];
        for (batch, error) in bad_offsets().into_iter().chain(bad_ids) {
            assert_eq!(run(&batch, batch.batch_size()), Err(error));
            assert_eq!(run(&good(), 1), Ok(vec![0, 8, 12, 513, 594]));
        }
        assert_eq!(run(&with(|b| b.ids[7] = max - 514), 1), Ok(vec![0, 8, 12, 513, max]));
        assert_eq!(run(&good(), 0), Err(invalid("batch_size: 0 is not from 1 to the 4 samples")));
        assert_eq!(run(&good(), 5), Err(invalid("batch_size: 5 is not from 1 to the 4 samples")));
        assert_eq!(run(&good(), 3), Err(invalid("offsets: its 4 samples are not a multiple of the batch size, 3")));
    }
}

#[test]
fn weights_refuse_bad_input() {
    for stream in streams() {
        let weights = Array::from_slice(&stream, &[1.0_f32, 2.0, 4.0]).unwrap();
        let run = |reverse: &[i64], unique| {
            acc_weights_and_counts(&stream, &weights, &array(&stream, reverse, Element::I64), unique)?
                .to_vec::<f32>(&stream)
        };
        for bad in [-1, 2, 1 << 32] {
            let message = format!("reverse: entry 1 is {bad}, but there are 2 unique ids");
            assert_eq!(run(&[0, bad, 1], 2), Err(Error::OutOfRange(message)));
            assert_eq!(run(&[0, 1, 0], 2), Ok(vec![5.0, 2.0, 2.0, 1.0]));
        }
        assert_eq!(run(&[0, 0, 0], 0), Err(out_of_range("reverse: entry 0 is 0, but there are 0 unique ids")));
        assert_eq!(run(&[0, 0], 1), Err(invalid("weights: it has 3 entries, but reverse has 2")));
        assert!(
            run(&[0, 0, 0], 1 << 31).unwrap_err().to_string().starts_with("num_unique: 2147483648 unique ids are too")
        );
    }
}

#[test]
fn running_out_of_memory_at_any_point_leaves_the_next_call_right() {
    let Some(rig) = longshore_virtual_gpu::VirtualGpu::find() else { return };
    longshore_testing::alone(&[], || {
        let stream = Stream::new(longshore_testing::gpu().unwrap()).unwrap();
        good().check(&stream, Element::I64);
        let mut failures = 0;
        for nth in 1..=3 {
            // Each is larger than the last, so that both the workspace and the outputs need new memory.
            let ids: Vec<_> = (0..10_000 << nth).map(|n| (n + nth) % 900).collect();
            let batch = Batch::of(&[0, 1 << 50], &[&ids]);
            let (tables, [offsets, ids]) = (batch.tables(&stream, Element::I64), batch.arrays(&stream, Element::I64));
            rig.fail_allocation(nth as u64);
            let found = unique_indices(&stream, &tables, &offsets, &ids, everything());
            rig.disarm();
            failures += usize::from(matches!(found, Err(Error::OutOfMemory(_))));
            Batch { ids: batch.ids.iter().rev().copied().collect(), ..batch }.check(&stream, Element::I64);
        }
        assert_eq!(failures, 3);
    });
}
