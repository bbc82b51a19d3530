//! A child that is forked while another thread runs the operators.

mod common;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use common::*;
use longshore_jagged::{Array, Element, acc_weights_and_counts, hash_size_cumsum, unique_indices};
use longshore_runtime::Error;
use longshore_testing::{alone, in_fork, skip};

#[test]
fn the_child_works_on_the_cpu_and_is_refused_a_gpu() {
    if std::env::var_os("VGPU_ASAN").is_some() {
        return skip("ASan's allocator does not survive a fork while another thread is in it");
    }
    alone(&[], || {
        for stream in streams() {
            let batch = Batch::of(&[0, 9], &[&[7, 3, 7]]);
            let (tables, [offsets, ids]) = (batch.tables(&stream, Element::I64), batch.arrays(&stream, Element::I64));
            // Empty arrays are not refused for where they lie.
            let (weights, reverse) =
                (Array::from_slice::<f32>(&stream, &[]).unwrap(), array(&stream, &[], Element::I64));
            let errors = || {
                [
                    unique_indices(&stream, &tables, &offsets, &ids, everything()).err(),
                    hash_size_cumsum(&stream, &offsets, &ids, 1).err(),
                    acc_weights_and_counts(&stream, &weights, &reverse, 1).err(),
                ]
            };
            let is_right = |error: Option<Error>| match error {
                Some(error) => !stream.device().is_cpu() && error.to_string().contains("was forked"),
                None => stream.device().is_cpu(),
            };
            assert_eq!(errors(), [None, None, None]);

            let stop = AtomicBool::new(false);
            std::thread::scope(|scope| {
                let (started, start) = std::sync::mpsc::channel();
                scope.spawn(|| {
                    drop(started);
                    while !stop.load(Relaxed) {
                        assert_eq!(errors(), [None, None, None]);
                    }
                });
                // A thread that is still starting holds locks of the standard library's.
                let _: Result<(), _> = start.recv();
                let children_were_right = (0..20).all(|_| in_fork(|| errors().into_iter().all(is_right)));
                stop.store(true, Relaxed);
                assert!(children_were_right, "{}", stream.device());
            });
        }
    });
}
