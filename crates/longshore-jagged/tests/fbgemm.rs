//! What FBGEMM's CUDA operators returned for 60 inputs.

mod common;

use common::*;
use longshore_jagged::{Array, Element, Options, acc_weights_and_counts, hash_size_cumsum};
use serde_json::{Value, from_value};

fn integers(value: &Value) -> Vec<i64> {
    from_value(value.clone()).unwrap()
}

#[test]
fn all_three_operators_return_what_fbgemm_does() {
    let lines = include_str!("data/fbgemm-results.jsonl").lines();
    let cases: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(cases.len(), 60);
    for stream in streams() {
        for (number, case) in cases.iter().enumerate() {
            let context = format!("case {number} on {}", stream.device());
            let element = if case["dtype"] == "int32" { Element::I32 } else { Element::I64 };
            let [bases, groups, offsets, ids] =
                ["hash_size_cumsum", "hash_size_offsets", "offsets", "indices"].map(|name| integers(&case[name]));
            let batch = Batch { bases, groups, offsets, ids };

            let [lengths, offsets, unique, reverse] =
                ["output_lengths", "output_offsets", "unique_indices", "reverse_index"]
                    .map(|name| integers(&case["jagged_unique_indices"][name]));
            let expected = Found { lengths, offsets, unique, reverse, ..Found::default() };
            assert_eq!(batch.run(&stream, element, Options::default()).unwrap(), expected, "{context}");
            assert_eq!(
                Found { counts: vec![], features: vec![], ..batch.expected() },
                expected,
                "the oracle, {context}"
            );

            // Some cases have no results from the other two operators.
            if let Some(sizes) = case.get("jagged_hash_size_cumsum") {
                let [offsets, ids] = batch.arrays(&stream, element);
                let tables = hash_size_cumsum(&stream, &offsets, &ids, batch.batch_size()).unwrap();
                let found = [&tables.hash_size_cumsum, &tables.hash_size_offsets].map(|array| values(&stream, array));
                assert_eq!(
                    found,
                    ["hash_size_cumsum", "hash_size_offsets"].map(|name| integers(&sizes[name])),
                    "{context}"
                );
            }
            // The weights are quarters, so their sums are exact in any order.
            if let Some(totals) = case.get("jagged_acc_weights_and_counts") {
                let totals: Vec<[f32; 2]> = from_value(totals.clone()).unwrap();
                let weights =
                    Array::from_slice(&stream, &from_value::<Vec<f32>>(case["weights"].clone()).unwrap()).unwrap();
                let reverse = array(&stream, &expected.reverse, element);
                let found = acc_weights_and_counts(&stream, &weights, &reverse, totals.len()).unwrap();
                assert_eq!(found.to_vec::<f32>(&stream).unwrap(), totals.concat(), "{context}");
            }
        }
    }
}
