//! The three ways that a kernel's arguments travel.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use common::{Bytes, Checksum, checksums, zeros};
use longshore_runtime::ArgumentHint::{self, ForceGlobal, Heavy, Light};
use longshore_runtime::{Device, Kernel, Launch, Source, Stream};
use longshore_testing::{Graph, alone, compile_everywhere, gpu, is_hip};
use longshore_virtual_gpu::VirtualGpu;

const BY_SIZE: ArgumentHint = ArgumentHint::None;
const VALUE: u64 = 0;
const CONSTANT: u64 = 1;
const GLOBAL: u64 = 2;
const AUTO: (&str, &str) = ("LONGSHORE_KERNEL_ARGUMENTS", "auto");

/// Checks that the arguments arrive, and returns the way that they took.
fn path<const BYTES: usize>(gpu: Device, hint: ArgumentHint) -> u64 {
    let (stream, kernel) = (Stream::new(gpu).unwrap(), Checksum::<BYTES>::new(gpu).unwrap());
    let out = zeros(&stream, 1);
    let expected = kernel.launch(&stream, hint, &out, 0).unwrap();
    assert_eq!(checksums(&stream, &out), [expected], "{BYTES} bytes, {hint:?}");
    stream.read::<u64>(&out).unwrap()[0] % 4
}

#[test]
fn every_way_compiles_for_every_architecture() {
    compile_everywhere::<Bytes<512>>(&Checksum::<512>::source());
    compile_everywhere::<Bytes<32_768>>(&Checksum::<32_768>::source());
}

#[test]
fn arguments_arrive_on_both_sides_of_each_threshold() {
    let Some(gpu) = gpu() else { return };
    alone(&[AUTO], || {
        assert_eq!([path::<511>(gpu, BY_SIZE), path::<512>(gpu, BY_SIZE)], [VALUE, CONSTANT]);
        assert_eq!([path::<4095>(gpu, Light), path::<4096>(gpu, Light)], [VALUE, GLOBAL]);
        assert_eq!([path::<32_767>(gpu, BY_SIZE), path::<32_768>(gpu, BY_SIZE)], [CONSTANT, GLOBAL]);
        assert_eq!([path::<511>(gpu, Heavy), path::<32_767>(gpu, Heavy)], [CONSTANT, CONSTANT]);
        assert_eq!([path::<32_768>(gpu, Heavy), path::<511>(gpu, ForceGlobal)], [GLOBAL, GLOBAL]);
        assert_eq!(path::<{ 1 << 20 }>(gpu, BY_SIZE), GLOBAL);
    });
}

#[test]
fn the_variable_forces_global_memory() {
    let Some(gpu) = gpu() else { return };
    alone(&[("LONGSHORE_KERNEL_ARGUMENTS", "global")], || {
        assert_eq!([BY_SIZE, Light, Heavy].map(|hint| path::<511>(gpu, hint)), [GLOBAL; 3]);
    });
}

#[test]
fn a_value_that_is_not_understood_is_refused() {
    alone(&[("LONGSHORE_KERNEL_ARGUMENTS", "glob")], || {
        let refusal = Device::cpu().allocate_pinned(1).unwrap_err().to_string();
        assert_eq!(refusal, r#"LONGSHORE_KERNEL_ARGUMENTS: expected auto or global, found "glob""#);
    });
}

#[test]
fn threads_and_streams_never_see_each_others_arguments() {
    let Some(gpu) = gpu() else { return };
    let (kernel, shared) = (Checksum::<512>::new(gpu).unwrap(), Stream::new(gpu).unwrap());
    let launch_many = |stream: Stream| {
        let out = zeros(&stream, 300);
        let launch = |n: usize| {
            // A borrowed stream, which is dropped with its launch still queued.
            // SAFETY: `stream` outlives it.
            let borrowed = unsafe { Stream::from_raw(gpu, stream.as_raw()) };
            let on = if n.is_multiple_of(5) { &borrowed } else { &stream };
            kernel.launch(on, [Light, Heavy, ForceGlobal][n % 3], &out, n).unwrap()
        };
        let expected: Vec<_> = (0..300).map(launch).collect();
        assert_eq!(checksums(&stream, &out), expected);
    };
    std::thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| launch_many(Stream::new(gpu).unwrap()));
            threads.spawn(|| launch_many(shared.clone()));
        }
    });
}

#[test]
fn arguments_of_mixed_sizes_share_a_stream() {
    let Some(gpu) = gpu() else { return };
    let (small, large) = (Checksum::<511>::new(gpu).unwrap(), Checksum::<32_767>::new(gpu).unwrap());
    let stream = Stream::new(gpu).unwrap();
    let out = zeros(&stream, 400);
    let launch = |n| match n {
        300.. if n % 3 == 0 => large.launch(&stream, ForceGlobal, &out, n).unwrap(),
        _ => small.launch(&stream, ForceGlobal, &out, n).unwrap(),
    };
    let expected: Vec<_> = (0..400).map(launch).collect();
    assert_eq!(checksums(&stream, &out), expected);
}

#[test]
fn no_launch_waits_for_the_gpu() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[AUTO], || {
        let (kernel, streams) = (Checksum::<512>::new(gpu).unwrap(), [(); 2].map(|()| Stream::new(gpu).unwrap()));
        let (warm_up, out) = (zeros(&streams[0], 24), zeros(&streams[0], 24));
        let launch_all = |out| {
            let launch = |n: usize| kernel.launch(&streams[n % 2], [Light, Heavy, ForceGlobal][n % 3], out, n).unwrap();
            (0..24).map(launch).collect::<Vec<_>>()
        };
        launch_all(&warm_up);
        gpu.synchronize().unwrap();

        let paused = rig.pause();
        let expected = launch_all(&out);
        assert!(!streams[0].is_idle().unwrap());
        drop(paused);
        gpu.synchronize().unwrap();
        assert_eq!(checksums(&streams[0], &out), expected);
    });
}

#[test]
fn a_long_run_of_launches_reuses_its_memory() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[], || {
        let (kernel, stream) = (Checksum::<32_768>::new(gpu).unwrap(), Stream::new(gpu).unwrap());
        let out = zeros(&stream, 1);
        let live_after = |launches| {
            for _ in 0..launches {
                kernel.launch(&stream, BY_SIZE, &out, 0).unwrap();
                stream.synchronize().unwrap();
            }
            (rig.live().device, rig.live().pinned)
        };
        assert_eq!(live_after(100), live_after(100));
    });
}

#[test]
fn a_graph_keeps_its_own_arguments() {
    let Some(gpu) = gpu() else { return };
    alone(&[AUTO], || {
        let (kernel, hints) = (Checksum::<512>::new(gpu).unwrap(), [Light, Heavy, ForceGlobal]);
        let (stream, other) = (Stream::new(gpu).unwrap(), Stream::new(gpu).unwrap());
        let (out, beside) = (zeros(&stream, 3), zeros(&stream, 60));
        if is_hip(gpu, 5) {
            let refused =
                |hint| kernel.launch(&stream, hint, &out, 0).is_err_and(|why| why.to_string().contains("ROCm 6"));
            Graph::capture(&stream, || assert!(hints.into_iter().all(refused)));
            return;
        }
        // The constant buffer has a user from before the capture, and two modules are not yet loaded.
        let mut expected_beside = vec![kernel.launch(&stream, Heavy, &beside, 0).unwrap()];

        let mut expected = [0; 3];
        let graph = Graph::capture(&stream, || {
            expected = [0, 1, 2].map(|n| kernel.launch(&stream, hints[n], &out, n).unwrap());
            // Each would spoil the capture if it reached the driver.
            assert!(stream.synchronize().is_err() && stream.read::<u8>(&out).is_err());
            assert!(stream.record().unwrap().is_complete().is_err());
        });
        for n in 1..60 {
            if n % 15 == 0 {
                graph.replay(&stream);
            }
            expected_beside.push(kernel.launch(&other, hints[n % 3], &beside, n).unwrap());
        }
        gpu.synchronize().unwrap();
        let three_replays = [(0, VALUE), (1, GLOBAL), (2, GLOBAL)].map(|(n, path)| 3 * (expected[n] * 4 + path));
        assert_eq!(stream.read::<u64>(&out).unwrap(), three_replays);
        assert_eq!(checksums(&stream, &beside), expected_beside);
    });
}

#[test]
fn parameters_that_were_not_checked_cannot_be_launched() {
    let Some(gpu) = gpu() else { return };
    let bare = Source::new("bare", r#"extern "C" __global__ void bare(int a, float* b) {}"#);
    assert!(Kernel::<u32>::compile(gpu, &bare).err().unwrap().to_string().contains("define it with LS_KERNEL"));
}

struct Counting;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's conditions are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's conditions are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_launch_by_value_allocates_nothing() {
    let Some(gpu) = gpu() else { return };
    alone(&[AUTO], || {
        let kernel = Kernel::compile(gpu, &Source::new("nothing", "LS_KERNEL(nothing, u64, 1) {}")).unwrap();
        let (stream, before) = (Stream::new(gpu).unwrap(), ALLOCATIONS.get());
        assert!(before > 0);
        for n in 0..100u64 {
            // SAFETY: the kernel touches nothing.
            unsafe { kernel.launch(&stream, Launch::new(1, 1), &n) }.unwrap();
        }
        assert_eq!(ALLOCATIONS.get(), before);
    });
}
