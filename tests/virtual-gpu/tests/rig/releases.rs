//! What differs in releases of ROCm other than the one beneath.

use longshore_runtime::internal::{CopyBatch, CopyRange};
use longshore_runtime::{Buffer, Platform, Stream, Vendor};
use longshore_testing::{Graph, on_device, skip};
use longshore_virtual_gpu::VirtualGpu;

use crate::amd;
use crate::other_hip::{ask, with_hip_library};

/// HIP 5 numbers its answers otherwise, so it cannot pass for a later release.
fn can_pass_for_hip_7() -> bool {
    let is_too_old = VirtualGpu::is_present() && Platform::get(Vendor::Amd).unwrap().version().major == 5;
    if is_too_old {
        skip("HIP 5 cannot pass for HIP 7");
    }
    !is_too_old && VirtualGpu::find().is_some()
}

/// In the child, that question would load HIP too soon.
fn as_hip(version: u32, source: &str, variables: &[(&str, &str)], check: impl FnOnce()) {
    if longshore_testing::is_child() || can_pass_for_hip_7() {
        let source = format!("int hipRuntimeGetVersion(int* version) {{ *version = {version}; return 0; }} {source}");
        with_hip_library(&source, true, variables, check);
    }
}

#[test]
fn of_two_loaded_copies_the_first_is_taken() {
    let Some(_) = VirtualGpu::find() else { return };
    with_hip_library("int hipInit(unsigned flags) { return real(hipInit)(flags); }", true, &[], || {
        assert!(Platform::get(Vendor::Amd).unwrap().library().ends_with("libamdhip64.so.other"));
    });
}

/// It counts its calls, and refuses what has crashed a driver: thousands of copies, or a host address that
/// is another on the device. Where the real library has the call, that does the copying.
const BATCHES: &str = "
    typedef unsigned long size_t;
    int hipMemcpyAsync(void*, const void*, size_t, int, void*), hipHostGetDevicePointer(void**, void*, unsigned);
    static int calls;
    int batches() { return calls; }
    int hipMemcpyBatchAsync(void** to, void** from, size_t* bytes, size_t count, void* attributes, size_t* firsts,
                            size_t attribute_count, size_t* failed, void* stream) {
      calls++;
      void* on_device;
      if (count > 4096 || hipHostGetDevicePointer(&on_device, from[0], 0) || on_device != from[0]) return 700;
      if (auto batch = real(hipMemcpyBatchAsync))
        return batch(to, from, bytes, count, attributes, firsts, attribute_count, failed, stream);
      for (size_t n = 0; n < count; n++)
        if (int error = hipMemcpyAsync(to[n], from[n], bytes[n], 4, stream)) return error;
      return 0;
    }";

/// Reverses `count` words on their way from registered memory to the GPU, and returns how many batches that took.
fn batches_for(count: usize) -> i32 {
    let (stream, words) = (Stream::new(amd(0)).unwrap(), Vec::from_iter(0..count as u64));
    let (host, own) = (amd(0).allocate_registered(8 * count).unwrap(), on_device(&stream, &words));
    stream.write(&host, &words).unwrap();
    let mut batch = CopyBatch::new(&stream);
    for n in 0..count {
        batch.add(&own, &host, CopyRange { dst: 8 * (count - 1 - n), src: 8 * n, len: 8 }).unwrap();
    }
    // SAFETY: both buffers outlive the wait below.
    unsafe { batch.queue() }.unwrap();
    assert!(stream.read::<u64>(&own).unwrap().iter().rev().eq(&words));
    ask("batches")
}

#[test]
fn copies_go_in_batches_from_hip_7_14() {
    as_hip(71_400_000, BATCHES, &[("VGPU_SVM", "1")], || {
        assert!(amd(0).properties().batches_copies);
        assert_eq!(batches_for(4100), 5);
    });
}

#[test]
fn before_that_a_batch_is_only_a_loop() {
    as_hip(71_300_000, BATCHES, &[("VGPU_SVM", "1")], || {
        assert!(!amd(0).properties().batches_copies);
        assert_eq!(batches_for(3), 0);
    });
}

#[test]
fn memory_that_has_another_address_on_the_device_is_never_in_a_batch() {
    as_hip(71_400_000, BATCHES, &[("VGPU_SVM", "0"), ("VGPU_OTHER_ADDRESS", "1")], || assert_eq!(batches_for(3), 0));
}

/// While any stream captures, it refuses both questions about an event, whatever the thread's mode.
const DEAF_TO_RELAXED_MODE: &str = "
    static bool is_capturing;
    int hipStreamBeginCapture(void* stream, int mode) {
      is_capturing = true;
      return real(hipStreamBeginCapture)(stream, mode);
    }
    int hipStreamEndCapture(void* stream, void** graph) {
      is_capturing = false;
      return real(hipStreamEndCapture)(stream, graph);
    }
    int hipInit(unsigned flags) { return real(hipInit)(flags); }
    int hipEventQuery(void* event) { return is_capturing ? 900 : real(hipEventQuery)(event); }
    int hipEventSynchronize(void* event) { return is_capturing ? 900 : real(hipEventSynchronize)(event); }";

#[test]
fn on_hip_7_1_events_are_awaited_and_memory_is_freed_during_another_threads_capture() {
    as_hip(70_125_424, DEAF_TO_RELAXED_MODE, &[], || {
        let (rig, [stream, captured]) = (VirtualGpu::find().unwrap(), [(); 2].map(|()| Stream::new(amd(0)).unwrap()));
        let fill = |buffer: Buffer| stream.fill(&buffer, 7).and_then(|()| stream.record()).unwrap();
        fill(amd(0).allocate_registered(64).unwrap()).synchronize().unwrap();
        amd(0).synchronize().unwrap();
        let (before, buffer) = (rig.live().registrations, amd(0).allocate_registered(64).unwrap());
        let beside = || {
            let paused = rig.pause();
            let filled = fill(buffer);
            assert_eq!(filled.is_complete(), Ok(false));
            drop(paused);
            filled.synchronize().unwrap();
            // An allocation frees what finished work held.
            drop(amd(0).allocate(8).unwrap());
            assert_eq!(rig.live().registrations, before);
        };
        Graph::capture(&captured, || std::thread::scope(|threads| threads.spawn(beside).join().unwrap()));
    });
}
