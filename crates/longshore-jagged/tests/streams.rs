//! Calls on several streams, with the virtual GPU held still so that they are sure to overlap.

mod common;

use std::time::{Duration, Instant};

use common::*;
use longshore_jagged::{Deduplicator, Element, unique_indices};
use longshore_runtime::Stream;
use longshore_testing::{alone, gpu};
use longshore_virtual_gpu::VirtualGpu;

#[test]
fn a_result_is_whole_before_another_stream_reads_it() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[], || {
        let [first, second] = [(); 2].map(|()| Stream::new(gpu).unwrap());
        let mut deduplicators = [&first, &second].map(|stream| {
            Deduplicator::new(stream, Batch::of(&[0, 9], &[&[]]).tables(stream, Element::I64), 4).unwrap()
        });
        // HIP itself waits when it first uses a queue, so the first round is not paused.
        for (ids, ranks, pause) in [([1, 1, 1, 1], [0, 0, 0, 0], false), ([7, 3, 7, 5], [2, 0, 2, 1], true)] {
            let [offsets, ids] = Batch::of(&[0, 9], &[&ids]).arrays(&first, Element::I64);
            let paused = pause.then(|| rig.pause());
            // It leaves the first stream behind the second.
            deduplicators[0].enqueue(&first, &offsets, &ids, everything()).unwrap();
            let once = deduplicators[0].enqueue(&first, &offsets, &ids, everything()).unwrap().padded;
            let twice = deduplicators[1].enqueue(&second, &offsets, &once.reverse, everything()).unwrap().padded;
            drop(paused);
            assert_eq!(values(&first, &twice.reverse), ranks);
        }
    });
}

#[test]
fn the_shared_workspaces_are_no_more_than_the_calls_that_overlapped() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[], || {
        let streams = [(); 3].map(|()| Stream::new(gpu).unwrap());
        let batch = Batch::of(&[0, 9], &[&[7, 3, 7]]);
        let (tables, [offsets, ids]) =
            (batch.tables(&streams[0], Element::I64), batch.arrays(&streams[0], Element::I64));
        let call = |stream| {
            let found = unique_indices(stream, &tables, &offsets, &ids, everything()).unwrap();
            assert_eq!(Found::read(stream, &found), batch.expected());
        };
        call(&streams[0]);
        let with_one = rig.live().device;
        streams.iter().for_each(call);
        assert_eq!(rig.live().device, with_one);

        // A workspace is two allocations.
        let with_three = with_one + 4;
        let call_at_once = |until_all_have_one: bool| {
            std::thread::scope(|scope| {
                let (paused, start) = (until_all_have_one.then(|| rig.pause()), Instant::now());
                streams.iter().for_each(|stream| _ = scope.spawn(|| call(stream)));
                while rig.live().device < with_three && start.elapsed() < Duration::from_secs(60) {
                    std::thread::sleep(Duration::from_millis(1));
                }
                drop(paused);
            });
            rig.live().device
        };
        assert_eq!([true, false, false, false].map(call_at_once), [with_three; 4]);
    });
}
