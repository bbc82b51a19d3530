//! Host memory that is refused is an error, or the transfer does without it.

mod common;

use common::{Memory, Shadowed, on_gpu, pick};
use fastrand::Rng;
use longshore_kv::{Carrier, HostPool, Indices, PoolOptions};
use longshore_runtime::Stream;
use longshore_testing::{WatchedHeap, alone, devices};

#[global_allocator]
static HEAP: WatchedHeap = WatchedHeap::new();

#[test]
fn a_transfer_survives_any_refusal() {
    const COUNT: usize = 1100;
    alone(&[("RAYON_NUM_THREADS", "1")], || {
        for (device, carrier) in
            devices().into_iter().flat_map(|device| [(device, Carrier::Kernel), (device, Carrier::CopyEngine)])
        {
            let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(0));
            let mut cache = Shadowed::dense(&stream, Memory::Device, 2 * COUNT, 16, random);
            let pool = HostPool::new(&[[cache.rows.clone()]], &PoolOptions::new(COUNT).carrier(carrier)).unwrap();
            let (slots, host) = (pick(random, 2 * COUNT, 2 * COUNT, 1), pick(random, COUNT, COUNT, 4));
            let (from, to) = slots.split_at(COUNT);
            let narrow = Vec::from_iter(host.iter().map(|&slot| slot as i32));
            let lists: [Indices; 2] = [from.into(), on_gpu(&stream, to)];
            HEAP.refusing_each(|| pool.save(&lists[0], &host, &stream)?.synchronize()).unwrap();
            HEAP.refusing_each(|| pool.load(&lists[1], &narrow, &stream)?.synchronize()).unwrap();
            from.iter().zip(to).for_each(|(&from, &to)| cache.expect_row(to, &cache.row(from)));
            cache.check(&stream, carrier);
        }
    });
}
