//! A pool or a transfer that runs out of memory half way leaves nothing behind.

use longshore_kv::{Carrier, Codec, HostPool, PoolOptions, Rows, copy_rows};
use longshore_runtime::Stream;
use longshore_testing::{alone, gpu, is_hip, on_device, skip};
use longshore_virtual_gpu::VirtualGpu;

#[test]
fn each_allocation_fails_in_turn() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    if is_hip(gpu, 7) {
        return skip("HIP 7.2 crashes when it runs out of memory for a stream");
    }
    alone(&[], || {
        let stream = Stream::new(gpu).unwrap();
        let layers =
            [1u8, 2].map(|fill| [Rows::dense(on_device(&stream, &[fill; 4096]), 1024).unwrap().holding_bf16()]);

        let private = PoolOptions::new(4).piece_bytes(4096);
        for options in [
            private.clone(),
            private.clone().codec(Codec::Exact),
            private.name(format!("out of memory {}", std::process::id())),
        ] {
            assert!(rig.fail_each_allocation(gpu, || HostPool::new(&layers, &options)) > 2);
        }
        let copy = || {
            // SAFETY: `stream` outlives it. It starts with no room for arguments.
            let fresh = unsafe { Stream::from_raw(gpu, stream.as_raw()) };
            copy_rows(&layers[0], &[3, 0], &layers[1], &[1, 2], &fresh)?.synchronize()
        };
        assert!(rig.fail_each_allocation(gpu, copy) > 0);
    });
}

#[test]
fn with_no_room_for_staging_memory_the_kernel_carries_everything_and_nobody_tries_again() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[("LONGSHORE_CARRIER", "copy_engine")], || {
        let (stream, run) = (Stream::new(gpu).unwrap(), Vec::from_iter(0..4));
        let cache = [Rows::dense(on_device(&stream, &[7u8; 4096]), 1024).unwrap()];
        let host = [Rows::dense(gpu.allocate_pinned(4096).unwrap(), 1024).unwrap()];
        let carriers = |pool: &HostPool| {
            let transfers = [
                pool.save(&run, &run, &stream),
                copy_rows(&host, &run, &cache, &run, &stream),
                pool.load(&run, &run, &stream),
            ];
            stream.synchronize().unwrap();
            transfers.map(|transfer| transfer.unwrap().carrier())
        };

        rig.refuse_sizes_from(8 << 20);
        let pool = HostPool::new(&[&cache], &PoolOptions::new(4)).unwrap();
        assert_eq!(carriers(&pool), [Carrier::Kernel; 3]);
        assert!(stream.read::<u8>(pool.host_layers()[0][0].buffer()).unwrap() == [7; 4096]);
        // Small allocations may still come, since a finished transfer gives its scratch memory back late.
        let tries = rig.refusals();
        assert!(tries > 0 && (0..20).all(|_| carriers(&pool) == [Carrier::Kernel; 3]));
        assert_eq!(rig.refusals(), tries);

        rig.refuse_sizes_from(u64::MAX);
        assert_eq!(carriers(&HostPool::new(&[&cache], &PoolOptions::new(4)).unwrap()), [Carrier::CopyEngine; 3]);
    });
}
