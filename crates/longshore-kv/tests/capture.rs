//! Engines capture graphs at start-up, while pools come and go.

mod common;

use common::{LAYOUTS, Rig, on_gpu};
use fastrand::Rng;
use longshore_kv::PoolOptions;
use longshore_runtime::Stream;
use longshore_testing::{Graph, alone, gpu};

#[test]
fn pools_are_made_used_and_dropped_beside_a_capture() {
    let Some(gpu) = gpu() else { return };
    alone(&[], || {
        let (captured, random) = (Stream::new(gpu).unwrap(), &mut Rng::with_seed(0));
        let mut used = |stream: Stream| {
            let options = PoolOptions::new(8).layout(LAYOUTS[2]).page_slots(4);
            let mut rig = Rig::new(stream, &[vec![1 << 18], vec![1 << 18]], 8, &options, random);
            let slots = [0, 1, 2, 3];
            // With the cache's indices on the GPU, it goes through staging memory.
            rig.pool.save(on_gpu(&rig.stream, &slots), &slots, &rig.stream).unwrap();
            rig.expect_save(&slots, &slots, 0..2);
            rig
        };
        let earlier = [Stream::new(gpu).unwrap(), captured.clone()].map(&mut used);
        Graph::capture(&captured, || {
            earlier.into_iter().for_each(|rig| rig.pool.settle().unwrap());
            let rig = used(Stream::new(gpu).unwrap());
            rig.check(());
            let load = rig.pool.load(&[4], &[0], &rig.stream).unwrap();
            load.synchronize().unwrap();
            load.wait_layer(1, &captured).unwrap();
        });
    });
}
