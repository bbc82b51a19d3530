//! `HostPool` against plain indexing, on every device.

mod common;

use std::sync::mpsc;

use common::{LAYOUTS, Memory, Rig, any_carrier, any_form, on_gpu, pick, rows_of};
use fastrand::Rng;
use longshore_kv::{HostPool, Indices, Layout, PoolOptions, Rows, copy_rows};
use longshore_runtime::internal::interrupt;
use longshore_runtime::{Device, Error, Stream};
use longshore_testing::{alone, devices, gpu, on_device};

#[test]
fn any_sequence_of_saves_and_loads_matches_plain_indexing() {
    for device in devices() {
        for seed in 0..48 {
            let random = &mut Rng::with_seed(seed);
            let layer =
                |_| (0..random.usize(1..3)).map(|_| [1, 6, 16, 128, 128, 256, 584, 656][random.usize(..8)]).collect();
            let widths: Vec<Vec<_>> = (0..1 + seed as usize % 11).map(layer).collect();
            let options =
                PoolOptions::new(70).layout(LAYOUTS[seed as usize % 3]).page_slots([1, 3, 4][random.usize(..3)]);
            let options = any_carrier(options, random).piece_bytes([8192, 1 << 20][random.usize(..2)]);
            let mut rig = Rig::new(Stream::new(device).unwrap(), &widths, 50, &options, random);
            for step in 0..6 {
                let count = random.usize(..=50);
                let run = [4, 70][random.usize(..2)];
                let (slots, host) = (pick(random, 50, count, 4), pick(random, 70, count, run));
                let layers: Vec<_> = (0..widths.len()).rev().filter(|_| random.usize(..4) > 0).collect();
                let lists = [&slots, &host].map(|slots| any_form(&rig.stream, slots, random));
                if step == 0 || random.bool() {
                    rig.pool.save_layers(&lists[0], &lists[1], layers.clone(), &rig.stream).unwrap();
                    rig.expect_save(&slots, &host, layers);
                } else {
                    rig.pool.load_layers(&lists[0], &lists[1], layers.clone(), &rig.stream).unwrap();
                    rig.expect_load(&slots, &host, layers);
                }
            }
            rig.check(seed);
        }
    }
}

/// Large enough for the copy engine, and for a load by the kernel in several groups.
fn large_rig(stream: Stream, layout: Layout, random: &mut Rng) -> (Rig, Vec<i64>, Vec<i64>) {
    let options = PoolOptions::new(512).page_slots(64).layout(layout).piece_bytes(3 << 20);
    let rig = Rig::new(stream, &[vec![4096, 2048], vec![4096], vec![4112, 4096], vec![4096]], 384, &options, random);
    (rig, pick(random, 384, 320, 64), pick(random, 512, 320, 64))
}

#[test]
fn a_large_save_and_load_cross_registrations_and_groups() {
    for device in devices() {
        for layout in LAYOUTS {
            let random = &mut Rng::with_seed(4);
            let (mut rig, slots, host) = large_rig(Stream::new(device).unwrap(), layout, random);
            let saved = rig.pool.save(on_gpu(&rig.stream, &slots), &host, &rig.stream).unwrap();
            rig.expect_save(&slots, &host, 0..4);

            // Each layer is read on another stream, ordered by nothing but `wait_layer`.
            let (model, elsewhere) = (Stream::new(device).unwrap(), pick(random, 384, 320, 1));
            let loaded = rig.pool.load(&elsewhere, on_gpu(&model, &host), &rig.stream).unwrap();
            rig.expect_load(&elsewhere, &host, 0..4);
            for (n, layer) in rig.cache.iter().enumerate() {
                loaded.wait_layer(n, &model).unwrap();
                layer.iter().for_each(|buffer| buffer.check(&model, layout));
            }
            rig.check(layout);
            for transfer in [saved, loaded] {
                assert_eq!((transfer.done(), transfer.bytes()), (Ok(true), 320 * 22_544));
                assert!(!transfer.elapsed().unwrap().unwrap().is_zero());
            }
        }
    }
}

#[test]
fn indices_and_rows_are_read_in_stream_order() {
    for device in devices() {
        for memory in [Memory::Device, Memory::Pinned] {
            let stream = Stream::new(device).unwrap();
            let (cache, list) = (on_device(&stream, &[[0u8; 16]; 4]), memory.holding(&stream, &[0; 8]));
            let pool = HostPool::new(&[[Rows::dense(cache.clone(), 16).unwrap()]], &PoolOptions::new(4)).unwrap();
            let (slow, late) = (device.allocate(64 << 20).unwrap(), on_device(&stream, &[3i64]));

            stream.fill(&slow, 0).unwrap();
            stream.fill(&cache, 9).unwrap();
            stream.copy(&list, &late).unwrap();
            pool.save(&[1], Indices::in_buffer::<i64>(list).unwrap(), &stream).unwrap();
            let host = stream.read::<[u8; 16]>(pool.host_layers()[0][0].buffer()).unwrap();
            assert_eq!(host, [[0; 16], [0; 16], [0; 16], [9; 16]], "{device} {memory:?}");
        }
    }
}

#[test]
fn a_failure_nobody_asked_about_reaches_the_pool_on_any_thread() {
    let Some(gpu) = gpu() else { return };
    let rig = Rig::new(Stream::new(gpu).unwrap(), &[vec![16]], 4, &PoolOptions::new(4), &mut Rng::with_seed(6));
    let fail = || drop(rig.pool.load(&[0], on_gpu(&rig.stream, &[-7]), &rig.stream).unwrap());
    std::thread::scope(|scope| scope.spawn(fail).join().unwrap());
    assert!(
        matches!(rig.pool.synchronize(), Err(Error::OutOfRange(message)) if message.contains("host_indices holds -7"))
    );
    assert_eq!(rig.pool.synchronize(), Ok(()));
    rig.check(());
}

#[test]
fn a_failure_stays_with_its_pool() {
    let Some(gpu) = gpu() else { return };
    let random = &mut Rng::with_seed(8);
    let [sick, healthy] =
        [(); 2].map(|()| Rig::new(Stream::new(gpu).unwrap(), &[vec![16]], 4, &PoolOptions::new(4), random));
    let (stream, rows) = (&sick.stream, rows_of(&healthy.cache[0]));
    sick.pool.load(&[0], on_gpu(stream, &[-7]), stream).unwrap();
    copy_rows(&rows, on_gpu(stream, &[9]), &rows, &[0], stream).unwrap();
    stream.synchronize().unwrap();

    assert_eq!(healthy.pool.save(&[0], &[0], stream).unwrap().synchronize(), Ok(()));
    assert!(copy_rows(&rows, &[1], &rows, &[0], stream).unwrap_err().to_string().contains("dst_indices holds 9"));
    assert!(sick.pool.save(&[0], &[0], stream).unwrap_err().to_string().contains("host_indices holds -7"));
}

#[test]
fn making_a_pool_reports_progress_and_can_be_interrupted() {
    alone(&[("RAYON_NUM_THREADS", "2")], || {
        for device in devices() {
            let (heard, reports) = mpsc::channel();
            let options = PoolOptions::new(1024).piece_bytes(32_768);
            let options = options.on_progress(move |ready, total| heard.send((ready >> 16, total >> 16)).unwrap());
            let cache = [[Rows::dense(device.allocate(256).unwrap(), 256).unwrap()]];
            HostPool::new(&cache, &options).unwrap();
            assert_eq!(Vec::from_iter(reports.try_iter()), [(1, 4), (2, 4), (3, 4), (4, 4)]);

            assert!(interrupt::listening(|| true, || HostPool::new(&cache, &options)).is_err());
            assert_eq!(reports.try_iter().count(), 0);
        }
    });
}

#[test]
fn slots_for_gives_the_most_whole_pages_that_fit() {
    let random = &mut Rng::with_seed(9);
    for n in 0..60 {
        let rows = |width| Rows::dense(Device::cpu().allocate(width).unwrap(), width).unwrap().holding_bf16();
        let layers: Vec<_> = (0..random.usize(1..12)).map(|_| [rows([2, 128, 656][random.usize(..3)])]).collect();
        let (page, bytes) = ([1, 5, 16][random.usize(..3)], random.usize(..200_000));
        let options = |slots| PoolOptions::new(slots).page_slots(page).layout(LAYOUTS[n % 3]).packed(n % 2 == 0);
        let slots = HostPool::slots_for(&layers, bytes, &options(0)).unwrap();
        let size = |slots| HostPool::new(&layers, &options(slots)).map(|pool| (pool.slots(), pool.bytes())).unwrap();
        assert!(slots.is_multiple_of(page) && (slots == 0 || size(slots).1 <= bytes), "{n}");
        assert!(matches!(size(slots + page), (found, more) if found == slots + page && more > bytes), "{n}");
    }
}
