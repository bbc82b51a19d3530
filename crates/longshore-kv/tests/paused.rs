//! With the virtual GPU held still, a call that waited for it would never return.

mod common;

use std::sync::Arc;

use common::{Memory, Shadowed, on_gpu};
use fastrand::Rng;
use longshore_kv::{HostPool, Indices, PoolOptions, Rows, copy_rows};
use longshore_runtime::{Buffer, Stream};
use longshore_testing::{gpu, on_device};
use longshore_virtual_gpu::VirtualGpu;

// The pause is the whole process's, so this file has one test.
#[test]
fn transfers_never_wait_and_keep_what_the_caller_drops() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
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
