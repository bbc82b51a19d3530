//! The ways in which the virtual GPU is harsher than a real one.

use std::sync::mpsc;
use std::time::Duration;

use longshore_runtime::{Buffer, Device, Error, EventOptions, Launch, Platform, Result, Scope, Stream, Vendor};
use longshore_testing::{alone, child, is_child, on_device, skip};
use longshore_virtual_gpu::{FenceScope, Live, VirtualGpu};

use crate::{amd, launch, log, output};

fn hip_major() -> u32 {
    Platform::get(Vendor::Amd).unwrap().version().major
}

#[test]
fn new_memory_holds_garbage_however_large() {
    let Some(_) = VirtualGpu::find() else { return };
    let (stream, huge) = (Stream::new(amd(0)).unwrap(), amd(0).allocate(5 << 30).unwrap());
    let tail = huge.slice(huge.len() - 4096, 4096).unwrap();
    for buffer in [tail, amd(0).allocate(100).unwrap(), amd(0).allocate_pinned(100).unwrap()] {
        assert!(!stream.read::<u8>(&buffer).unwrap().contains(&0));
    }
}

#[test]
fn shared_memory_holds_garbage_in_every_block() {
    let Some(_) = VirtualGpu::find() else { return };
    let body = "__shared__ volatile u64 word; args.out[blockIdx.x] = word; word = 0;";
    assert!(!output(body, Launch::new(4, 1), 4, 0).contains(&0));
}

#[test]
fn the_seed_decides_the_order_of_blocks_and_lanes() {
    let Some(_) = VirtualGpu::find() else { return };
    if is_child() {
        let turns = output("args.out[1 + args.out[0]++] = ls::grid_thread();", Launch::new(8, 8), 65, 0);
        return turns[1..].iter().for_each(|thread| println!("\nthread {thread}"));
    }
    let order = |seed| -> Vec<u64> {
        let log = log(&child().env("VGPU_SEED", seed).output().unwrap());
        log.lines().filter_map(|line| line.strip_prefix("thread ")?.parse().ok()).collect()
    };
    assert!(order("0").into_iter().eq(0..64));
    let shuffled = order("5");
    assert!(!shuffled[..8].is_sorted() && !shuffled.iter().map(|thread| thread / 8).is_sorted());
    assert_eq!(shuffled, order("5"));
    assert_ne!(shuffled, order("6"));
}

#[test]
fn both_views_of_registered_memory_hold_the_same() {
    let Some(_) = VirtualGpu::find() else { return };
    let check = |other_address| {
        let words = amd(0).allocate_registered(8 * 2000).unwrap();
        let host = words.host_pointer().unwrap().cast::<u64>();
        assert_eq!(words.address_on(amd(0)).unwrap() != host as u64, other_address);
        for round in 1..3 {
            // SAFETY: no work is using the buffer.
            (0..2000).for_each(|i| unsafe { host.add(i).write(round * i as u64) });
            let body = "for (u64 i = 2 * threadIdx.x; i < args.count; i += 2 * blockDim.x) args.out[i] += 9;";
            launch(body, Launch::new(1, 64), &words, 0);
            // SAFETY: the kernel has ended.
            let found = (0..2000).map(|i| unsafe { host.add(i).read() });
            assert!(found.eq((0..2000).map(|i| round * i + if i % 2 == 0 { 9 } else { 0 })));
        }
    };
    if !is_child() {
        check(true);
    }
    if hip_major() == 5 {
        return skip("its second half would abort HIP 5.2, which unregisters a shared address twice");
    }
    alone(&[("VGPU_OTHER_ADDRESS", "0")], || check(false));
}

#[test]
fn a_kernel_reaches_past_4_gib() {
    let Some(_) = VirtualGpu::find() else { return };
    let (stream, huge) = (Stream::new(amd(0)).unwrap(), amd(0).allocate(5 << 30).unwrap());
    launch("args.out[args.count - 1] = 7;", Launch::new(1, 1), &huge, 0);
    assert_eq!(stream.read::<u64>(&huge.slice(huge.len() - 8, 8).unwrap()).unwrap(), [7]);
}

#[test]
fn a_fill_of_any_alignment_and_length_is_exact() {
    let Some(_) = VirtualGpu::find() else { return };
    let stream = Stream::new(amd(0)).unwrap();
    for (start, len) in (0..17).flat_map(|start| (1..35).map(move |len| (start, len))) {
        let buffer = on_device(&stream, &[1u8; 64]);
        stream.fill(&buffer.slice(start, len).unwrap(), 7).unwrap();
        let expected = (0..64).map(|i| if (start..start + len).contains(&i) { 7 } else { 1 });
        assert!(stream.read::<u8>(&buffer).unwrap().into_iter().eq(expected), "{len} bytes at {start}");
    }
}

#[test]
fn data_moves_between_two_gpus() {
    let Some(_) = VirtualGpu::find() else { return };
    let (first, second) = (Stream::new(amd(0)).unwrap(), Stream::new(amd(1)).unwrap());
    let (source, copy) = (on_device(&first, &[1u64, 2, 3]), amd(1).allocate(24).unwrap());
    let between = amd(0).allocate_registered(24).unwrap();
    first.copy(&between, &source).unwrap();
    second.wait(&first.record().unwrap()).unwrap();
    second.copy(&copy, &between).unwrap();
    assert_eq!(second.read::<u64>(&copy).unwrap(), [1, 2, 3]);
}

#[test]
fn each_allocation_can_fail_and_all_are_counted() {
    let Some(rig) = VirtualGpu::find() else { return };
    type Kind = (fn(Device, usize) -> Result<Buffer>, fn(Live) -> u64);
    let kinds: [Kind; 4] = [
        (Device::allocate, |live| live.device),
        (Device::allocate_pinned, |live| live.pinned),
        (Device::allocate_managed, |live| live.managed),
        // Only shared memory has no other way to go when its registration fails.
        (|gpu, len| gpu.open_shared(&format!("counted {}", std::process::id()), len, ""), |live| live.registrations),
    ];
    alone(&[], || {
        let gpu = amd(0);
        for (allocate, count) in kinds {
            let settled = || gpu.synchronize().map(|()| count(rig.live())).unwrap();
            drop(allocate(gpu, 4096).unwrap());
            let mut before = settled();
            for nth in 1.. {
                rig.fail_allocation(nth);
                let result = allocate(gpu, 4096);
                if !rig.disarm() {
                    assert!(nth > 1 && result.is_ok());
                    assert_eq!(settled(), before + 1);
                    break;
                }
                assert!(matches!(result, Err(Error::OutOfMemory(_))), "allocation {nth}: {result:?}");
                // HIP 5.2 keeps what it had made for the other GPU, and returns nothing to free it by.
                if hip_major() == 5 {
                    before = settled();
                }
                assert_eq!(settled(), before, "allocation {nth}: {result:?}");
            }
            assert_eq!(settled(), before);
        }
    });
}

#[test]
fn nothing_runs_while_paused() {
    let Some(rig) = VirtualGpu::find() else { return };
    alone(&[], || {
        let stream = Stream::new(amd(0)).unwrap();
        let buffer = on_device(&stream, &[0u8; 4]);
        stream.synchronize().unwrap();

        let paused = rig.pause();
        stream.fill(&buffer, 7).unwrap();
        let (event, (finished, wait)) = (stream.record().unwrap(), mpsc::channel());
        std::thread::spawn(move || finished.send(event.synchronize()));
        assert!(wait.recv_timeout(Duration::from_millis(100)).is_err());
        drop(paused);
        wait.recv().unwrap().unwrap();
        assert_eq!(stream.read::<u8>(&buffer).unwrap(), [7; 4]);
    });
}

#[test]
fn the_scope_of_an_event_reaches_its_packet() {
    let Some(rig) = VirtualGpu::find() else { return };
    alone(&[], || {
        let (stream, buffer) = (Stream::new(amd(0)).unwrap(), amd(0).allocate(64).unwrap());
        let released = |scope| {
            stream.fill(&buffer, 0).unwrap();
            rig.release_scope_of(|| drop(stream.record_with(EventOptions::default().scope(scope)).unwrap()))
        };
        assert_eq!(released(Scope::System), Some(FenceScope::System));
        assert_eq!(released(Scope::Device) < Some(FenceScope::System), hip_major() > 5);
    });
}
