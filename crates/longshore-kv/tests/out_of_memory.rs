//! A pool or a transfer that runs out of memory half way leaves nothing behind.

use longshore_kv::{HostPool, PoolOptions, Rows, copy_rows};
use longshore_runtime::Stream;
use longshore_testing::{alone, gpu, on_device};
use longshore_virtual_gpu::VirtualGpu;

#[test]
fn each_allocation_fails_in_turn() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[], || {
        let stream = Stream::new(gpu).unwrap();
        let layers = [1u8, 2].map(|fill| [Rows::dense(on_device(&stream, &[fill; 4096]), 1024).unwrap()]);

        let private = PoolOptions::new(4).piece_bytes(4096);
        for options in [private.clone(), private.name(format!("out of memory {}", std::process::id()))] {
            assert!(rig.fail_each_allocation(gpu, || HostPool::new(&layers, &options)) > 2);
        }
        let copy = || {
            // SAFETY: `stream` outlives it. It starts with no room for arguments.
            let fresh = unsafe { Stream::from_raw(gpu, stream.as_raw()) };
            copy_rows(&layers[0], &[3, 0], &layers[1], &[1, 2], &fresh)?.synchronize()
        };
        assert!(rig.fail_each_allocation(gpu, copy) > 0);

        // A save that wants staging memory, and cannot have it, goes without.
        let cache = [[Rows::dense(on_device(&stream, &[7u8; 1 << 20]), 1024).unwrap()]];
        let (pool, run) = (HostPool::new(&cache, &PoolOptions::new(1024)).unwrap(), Vec::from_iter(0..1024));
        pool.load(&run, &run, &stream).unwrap().synchronize().unwrap();
        stream.fill(cache[0][0].buffer(), 7).unwrap();
        rig.fail_allocation(1);
        pool.save(&run, &run, &stream).unwrap();
        assert!(rig.disarm());
        assert!(stream.read::<u8>(pool.host_layers()[0][0].buffer()).unwrap() == [7; 1 << 20]);
    });
}
