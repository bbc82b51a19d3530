//! Each allocation of each call fails in turn, and nothing may be left behind.

mod common;

use common::{Checksum, checksums, zeros};
use longshore_runtime::internal::{Shared, pieces, pinned_scratch, registered, scratch};
use longshore_runtime::{ArgumentHint, Device, Error, Sampler, SamplerOptions, Stream};
use longshore_testing::{alone, gpu, is_hip, skip};
use longshore_virtual_gpu::VirtualGpu;

fn on_the_rig(test: impl FnOnce(VirtualGpu, Device)) {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[("LONGSHORE_KERNEL_ARGUMENTS", "auto")], || test(rig, gpu));
}

#[test]
fn memory_and_samplers() {
    on_the_rig(|rig, gpu| {
        for allocate in [Device::allocate, Device::allocate_pinned, Device::allocate_registered] {
            assert!(rig.fail_each_allocation(gpu, || allocate(gpu, 1 << 16)) >= 1);
        }
        let name = format!("out of memory {}", std::process::id());
        assert!(rig.fail_each_allocation(gpu, || gpu.open_shared(&name, 1 << 16, "")) >= 1);
        assert!(rig.fail_each_allocation(gpu, || Ok((scratch(gpu, 64)?, pinned_scratch(gpu, 64)?))) >= 2);
        let stream = Stream::new(gpu).unwrap();
        assert!(rig.fail_each_allocation(gpu, || Sampler::new(&stream, &[1.0; 64], 8, SamplerOptions::default())) >= 1);
    });
}

#[test]
fn managed_memory() {
    on_the_rig(|rig, gpu| {
        if is_hip(gpu, 5) {
            return skip("HIP 5.2 keeps a range of its own after this failure, and does not say where");
        }
        assert!(rig.fail_each_allocation(gpu, || gpu.allocate_managed(1 << 16)) >= 1);
    });
}

#[test]
fn memory_that_is_pinned_in_pieces() {
    on_the_rig(|rig, gpu| {
        let name = format!("pieces {}", std::process::id());
        assert!(rig.fail_each_allocation(gpu, || registered(gpu, "len", 3 << 16, 1 << 16, &|_| ())) >= 3);
        let shared = || Shared::open(gpu, &name, "", "len", 3 << 16, 0)?.pin(gpu, 0..3 << 16, 1 << 16, &|_| ());
        assert!(rig.fail_each_allocation(gpu, shared) >= 3);
    });
}

#[test]
fn large_memory_is_one_registration_unless_the_driver_refuses_that() {
    on_the_rig(|rig, gpu| {
        let registrations = || pieces(&gpu.allocate_registered(300 << 20).unwrap(), gpu).unwrap().len();
        assert_eq!(registrations(), 1);
        rig.refuse_sizes_from(257 << 20);
        assert_eq!(registrations(), 2);
    });
}

#[test]
fn launches() {
    on_the_rig(|rig, gpu| {
        let (stream, kernel) = (Stream::new(gpu).unwrap(), Checksum::<512>::new(gpu).unwrap());
        for (hint, allocations) in [(ArgumentHint::Heavy, 1), (ArgumentHint::ForceGlobal, 2)] {
            let out = zeros(&stream, 1);
            let launch = || {
                stream.write(&out, &[0u64])?;
                // SAFETY: `stream` outlives it. It starts with no room for arguments.
                let fresh = unsafe { Stream::from_raw(gpu, stream.as_raw()) };
                let expected = kernel.launch(&fresh, hint, &out, 0)?;
                assert_eq!(checksums(&stream, &out), [expected]);
                Ok(())
            };
            assert!(rig.fail_each_allocation(gpu, launch) >= allocations);
        }
    });
}

#[test]
fn kernels_streams_and_events() {
    on_the_rig(|rig, gpu| {
        rig.fail_each_allocation(gpu, || Checksum::<512>::new(gpu));
        if is_hip(gpu, 7) {
            return skip("HIP 7.2 crashes when it runs out of memory for a stream");
        }
        rig.fail_each_allocation(gpu, || Stream::new(gpu)?.record()?.synchronize());
    });
}

#[test]
fn asking_for_too_much_leaves_the_gpu_usable() {
    let Some(gpu) = gpu() else { return };
    alone(&[], || {
        let (stream, kernel) = (Stream::new(gpu).unwrap(), Checksum::<512>::new(gpu).unwrap());
        let out = zeros(&stream, 3);
        let launch = |n| {
            let expected = kernel.launch(&stream, ArgumentHint::ForceGlobal, &out, n).unwrap();
            assert!(matches!(gpu.allocate(1 << 50), Err(Error::OutOfMemory(_))));
            expected
        };
        let expected = [0, 1, 2].map(launch);
        assert_eq!(checksums(&stream, &out), expected);
    });
}
