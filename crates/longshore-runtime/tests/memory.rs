//! Buffers, copies and streams, on every device.

use std::sync::Arc;

use longshore_runtime::internal::{CopyBatch, CopyRange, Repeat, registered};
use longshore_runtime::{Buffer, Device, Error, EventOptions, Stream};
use longshore_testing::{all_gpus, alone, devices, gpu, is_hip, on_device};
use longshore_virtual_gpu::VirtualGpu;

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251) as u8).collect()
}

#[test]
fn bytes_survive_a_trip_through_every_kind_of_memory() {
    for device in devices() {
        let (stream, bytes) = (Stream::new(device).unwrap(), pattern(100_003));
        let mut last = on_device(&stream, &bytes);
        for allocate in [Device::allocate_pinned, Device::allocate, Device::allocate_registered, Device::allocate] {
            let next = allocate(device, bytes.len()).unwrap();
            stream.copy(&next, &last).unwrap();
            last = next;
        }
        assert!(stream.read::<u8>(&last).unwrap() == bytes, "{device}");
    }
}

#[test]
fn a_copy_may_span_registrations() {
    for device in devices() {
        let (stream, bytes) = (Stream::new(device).unwrap(), pattern(20_000));
        let host = registered(device, "len", 24_000, 4096, &|_| ()).unwrap().slice(1000, bytes.len()).unwrap();
        // SAFETY: the clone keeps the memory pinned.
        let foreign = unsafe { Buffer::from_raw(device, host.address(), host.len(), host.clone()) }.unwrap();
        assert_eq!(foreign.kind(), host.kind());
        let back = device.allocate(bytes.len()).unwrap();
        stream.copy(&host, &on_device(&stream, &bytes)).unwrap();
        stream.copy(&back, &foreign).unwrap();
        assert!(stream.read::<u8>(&back).unwrap() == bytes, "{device}");
    }
}

#[test]
fn a_strided_copy_may_span_registrations_and_end_with_its_buffer() {
    for device in devices() {
        for (len, pitch) in [(512, 1024), (100, 300), (7, 1001)] {
            let (stream, rows) = (Stream::new(device).unwrap(), 20);
            let (bytes, span) = (pattern(rows * len), (rows - 1) * pitch + len);
            let host = registered(device, "len", 24_576, 4096, &|_| ()).unwrap().slice(24_576 - span, span).unwrap();
            let (out, back) = (on_device(&stream, &bytes), device.allocate(bytes.len()).unwrap());
            let copy = |dst: &Buffer, src: &Buffer, rows, dst_pitch, src_pitch| {
                let mut batch = CopyBatch::new(&stream);
                batch.add_strided(dst, src, CopyRange::first(len), Repeat { rows, dst_pitch, src_pitch })?;
                // SAFETY: the buffers outlive the reads below.
                unsafe { batch.queue() }
            };
            copy(&host, &out, rows, pitch, len).and_then(|()| copy(&back, &host, rows, len, pitch)).unwrap();
            assert!(matches!(copy(&host, &out, rows, pitch + 1, len), Err(Error::OutOfRange(_))));

            let mut expected = vec![0; span];
            expected.chunks_mut(pitch).zip(bytes.chunks(len)).for_each(|(to, row)| to[..len].copy_from_slice(row));
            assert!(stream.read::<u8>(&host).unwrap() == expected && stream.read::<u8>(&back).unwrap() == bytes);
        }
    }
}

#[test]
fn fill_sets_its_slice_alone() {
    for device in devices() {
        let stream = Stream::new(device).unwrap();
        let buffer = on_device(&stream, &[1u8; 8]);
        stream.fill(&buffer.slice(3, 2).unwrap(), 7).unwrap();
        assert_eq!(stream.read::<u8>(&buffer).unwrap(), [1, 1, 1, 7, 7, 1, 1, 1]);
    }
}

#[test]
fn wrong_sizes_are_refused() {
    for device in devices() {
        let (stream, buffer) = (Stream::new(device).unwrap(), device.allocate(10).unwrap());
        assert!(matches!(buffer.slice(8, 3), Err(Error::OutOfRange(_))));
        assert!(matches!(buffer.slice(usize::MAX, 2), Err(Error::OutOfRange(_))));
        assert!(matches!(stream.copy(&buffer, &buffer.slice(0, 9).unwrap()), Err(Error::Invalid(_))));
        assert!(matches!(stream.write(&buffer, &[0u32; 3]), Err(Error::Invalid(_))));
        assert!(matches!(stream.read::<u32>(&buffer), Err(Error::Invalid(_))));
        assert!(device.allocate_registered(1 << 50).unwrap_err().to_string().contains("are available"));
        assert_eq!(stream.read::<u8>(&device.allocate(0).unwrap()).unwrap(), []);
    }
}

#[test]
fn foreign_memory_is_held_until_the_work_ends_and_no_longer() {
    let Some(gpu) = gpu() else { return };
    // Another thread's call might be the one that drops the owner, a moment later.
    alone(&[], || {
        let (stream, owner) = (Stream::new(gpu).unwrap(), Arc::new(()));
        let memory = gpu.allocate(64).unwrap();
        // SAFETY: `memory` outlives the work.
        let foreign = unsafe { Buffer::from_raw(gpu, memory.address(), 64, owner.clone()) }.unwrap();
        stream.fill(&foreign, 1).unwrap();
        drop(foreign);
        assert!(Arc::strong_count(&owner) == 2 || stream.is_idle().unwrap());
        gpu.synchronize().unwrap();
        assert_eq!(Arc::strong_count(&owner), 1);
    });
}

#[test]
fn a_buffer_that_is_dropped_outlives_the_work_queued_on_it() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[], || {
        let (stream, out) = (Stream::new(gpu).unwrap(), gpu.allocate(4096).unwrap());
        let (own, registered) = (gpu.allocate(4096).unwrap(), gpu.allocate_registered(4096).unwrap());
        stream.fill(&own, 7).unwrap();
        let paused = rig.pause();
        stream.copy(&registered, &own).unwrap();
        stream.copy(&out, &registered).unwrap();
        let before = rig.live();
        drop((own, registered));
        assert_eq!(rig.live(), before);

        drop(paused);
        gpu.synchronize().unwrap();
        assert_eq!(rig.live().device, before.device - 1);
        // HIP 5 keeps registrations of its own.
        assert!(is_hip(gpu, 5) || rig.live().registrations == before.registrations - 1);
        assert!(stream.read::<u8>(&out).unwrap() == [7; 4096]);
    });
}

#[test]
fn threads_that_race_on_one_buffer_leave_only_bytes_that_were_written() {
    let (stream, len) = (Stream::new(Device::cpu()).unwrap(), 1 << 16);
    let (buffer, threes) = (on_device(&stream, &vec![1u8; len]), on_device(&stream, &vec![3u8; len]));
    std::thread::scope(|threads| {
        threads.spawn(|| (0..500).for_each(|_| stream.fill(&buffer, 2).unwrap()));
        threads.spawn(|| (0..500).for_each(|_| stream.copy(&buffer, &threes).unwrap()));
        assert!((0..20).all(|_| stream.read::<u8>(&buffer).unwrap().iter().all(|byte| (1..=3).contains(byte))));
    });
}

#[test]
fn an_event_orders_two_streams_and_times_them() {
    for device in devices() {
        let (first, second) = (Stream::new(device).unwrap(), Stream::new(device).unwrap());
        let (buffer, timed) = (device.allocate(1 << 22).unwrap(), EventOptions::default().timed());
        let start = first.record_with(timed).unwrap();
        first.fill(&buffer, 9).unwrap();
        let end = first.record_with(timed).unwrap();
        second.wait(&end).unwrap();
        assert!(second.read::<u8>(&buffer).unwrap().iter().all(|&byte| byte == 9));
        assert!(end.is_complete().unwrap());
        assert!(!end.elapsed_since(&start).unwrap().is_zero());
        assert!(first.record().unwrap().elapsed_since(&start).is_err());
    }
}

#[test]
fn the_first_call_on_a_new_thread_works() {
    for gpu in all_gpus() {
        let stream = Stream::new(gpu).unwrap();
        let buffer = on_device(&stream, &[5u32]);
        assert_eq!(std::thread::spawn(move || stream.read::<u32>(&buffer)).join().unwrap(), Ok(vec![5]));
    }
}

#[test]
fn a_gpu_that_is_asked_for_is_never_the_cpu() {
    for name in ["cuda:99", "hip:99", "gpu:99"] {
        assert!(matches!(name.parse::<Device>(), Err(Error::Unavailable(_))), "{name}");
    }
    assert!(matches!("tpu".parse::<Device>(), Err(Error::Invalid(_))));
    for device in devices() {
        assert_eq!(device.to_string().parse(), Ok(device));
    }
}

#[test]
fn an_event_still_orders_while_its_stream_is_being_dropped() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[], || {
        let [first, second] = [(); 2].map(|()| Stream::new(gpu).unwrap());
        let [src, dst] = [64; 2].map(|len| gpu.allocate(len).unwrap());
        // HIP itself waits when it first uses a queue or one of its own kernels.
        first.fill(&src, 1).and(first.synchronize()).and(second.copy(&dst, &src)).and(second.synchronize()).unwrap();

        let paused = rig.pause();
        [1, 1, 1, 1, 1, 1, 1, 1, 7].into_iter().for_each(|byte| first.fill(&src, byte).unwrap());
        let filled = first.record().unwrap();
        // The sleeps only make the bad order likely; every order must give the right bytes.
        let after = |milliseconds| std::thread::sleep(std::time::Duration::from_millis(milliseconds));
        std::thread::scope(|scope| {
            scope.spawn(|| drop(first));
            scope.spawn(|| (after(400), drop(paused)));
            after(200);
            second.wait(&filled).and(second.copy(&dst, &src)).unwrap();
        });
        assert_eq!(second.read::<u8>(&dst).unwrap(), [7; 64]);
    });
}
