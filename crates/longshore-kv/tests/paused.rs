//! With the virtual GPU held still, a call that waited for it would never return.

mod common;

use std::sync::Arc;

use common::{Memory, Rig, Shadowed, on_gpu};
use fastrand::Rng;
use longshore_kv::{Carrier, HostPool, Indices, PoolOptions, Rows, Transfer, copy_rows};
use longshore_runtime::{Buffer, Device, Stream};
use longshore_testing::{alone, gpu, on_device};
use longshore_virtual_gpu::VirtualGpu;

#[test]
fn transfers_never_wait_and_keep_what_the_caller_drops() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[], || queue_while_paused(rig, gpu));
}

fn queue_while_paused(rig: VirtualGpu, gpu: Device) {
    let (stream, model, random) = (Stream::new(gpu).unwrap(), Stream::new(gpu).unwrap(), &mut Rng::with_seed(0));
    let mut cache = Shadowed::dense(&stream, Memory::Device, 9, 1 << 18, random);
    let pool = HostPool::new(&[[cache.rows.clone()]], &PoolOptions::new(4).page_slots(4)).unwrap();
    let (first, second) = ([0i64, 1, 2, 3], [7i64, 6, 5, 4]);

    let run = |cache: &Rows, owner: Arc<()>, while_paused: bool| {
        let memory = on_device(&stream, &second);
        // SAFETY: the owner holds the memory.
        let foreign = unsafe { Buffer::from_raw(gpu, memory.address(), memory.len(), (memory, owner)) }.unwrap();
        let (own, pinned) = (on_gpu(&stream, &first), Memory::Pinned.holding(&stream, &[0; 8]));
        let cache = std::slice::from_ref(cache);

        let lent = Memory::Pinned.holding(&stream, &[0; 8]);
        // SAFETY: the owner holds the memory.
        let lent = unsafe { Buffer::from_raw(gpu, lent.address(), 8, lent.clone()) }.unwrap();

        let paused = while_paused.then(|| rig.pause());
        // The stream is still idle, but nothing says that someone else's pinned memory is coherent.
        copy_rows(cache, &[8], cache, Indices::in_buffer::<i64>(lent).unwrap(), &stream).unwrap();
        pool.save(own, &first, &stream).unwrap();
        let load = pool.load(Indices::in_buffer::<i64>(foreign).unwrap(), &first, &stream).unwrap();
        load.wait_layer(0, &model).unwrap();
        let copy = copy_rows(cache, &[8], cache, Indices::in_buffer::<i64>(pinned).unwrap(), &stream).unwrap();
        (copy, paused)
    };
    // HIP itself waits when it first uses a queue or one of its own kernels.
    run(&cache.rows, Arc::default(), false).0.synchronize().unwrap();

    let owner = Arc::new(());
    let (last, paused) = run(&cache.rows, owner.clone(), true);
    assert_eq!((last.done(), last.elapsed(), Arc::strong_count(&owner)), (Ok(false), Ok(None), 2));
    drop(paused);
    last.synchronize().unwrap();
    assert_eq!(Arc::strong_count(&owner), 1);
    for (to, from) in second.into_iter().zip(first).chain([(8, 0)]) {
        let row = cache.row(from);
        cache.expect_row(to, &row);
    }
    cache.check(&stream, ());
}

#[test]
fn a_load_waits_for_no_other_stream_and_a_save_takes_its_turn() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[("LONGSHORE_CARRIER", "")], || {
        let (random, other) = (&mut Rng::with_seed(1), Stream::new(gpu).unwrap());
        let mut pool = Rig::new(Stream::new(gpu).unwrap(), &[vec![3 << 20]], 12, &PoolOptions::new(12), random);
        let (own, slots) = (pool.stream.clone(), [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]);
        let each = |send: &dyn Fn(&[i64; 4], &Stream) -> Transfer| {
            [(&slots[0], &own), (&slots[1], &own), (&slots[2], &other)]
                .map(|(slots, stream)| send(slots, stream).carrier())
        };
        let save = |slots: &[i64; 4], stream: &Stream| pool.pool.save(slots, slots, stream).unwrap();
        let load = |slots: &[i64; 4], stream: &Stream| pool.pool.load(slots, slots, stream).unwrap();
        for _ in 0..2 {
            // HIP itself waits when it first uses a queue.
            _ = (each(&save), each(&load), gpu.synchronize());
        }

        let paused = rig.pause();
        assert_eq!(each(&save), [Carrier::CopyEngine; 3]);
        assert_eq!(each(&load), [Carrier::CopyEngine, Carrier::CopyEngine, Carrier::Kernel]);
        drop(paused);
        gpu.synchronize().unwrap();
        pool.expect_save(slots.as_flattened(), slots.as_flattened(), [0]);
        pool.check(());
    });
}
