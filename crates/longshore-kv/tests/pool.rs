//! `HostPool` against plain indexing, on every device.

mod common;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use common::{Memory, Shadowed, any_form, on_gpu, pick, rows_of};
use fastrand::Rng;
use longshore_kv::{HostPool, Indices, Layout, PoolOptions, Rows, copy_rows};
use longshore_runtime::{Error, Stream};
use longshore_testing::{devices, gpu, on_device};

/// A cache and its pool, beside a map of what the pool should hold.
struct Rig {
    stream: Stream,
    cache: Vec<Vec<Shadowed>>,
    pool: HostPool,
    /// By layer, buffer and host slot.
    saved: HashMap<(usize, usize, i64), Vec<u8>>,
}

impl Rig {
    fn new(stream: Stream, widths: &[Vec<usize>], slots: usize, options: &PoolOptions, random: &mut Rng) -> Self {
        let mut layer = |widths: &Vec<usize>| {
            widths.iter().map(|&width| Shadowed::dense(&stream, Memory::Device, slots, width, random)).collect()
        };
        let cache: Vec<Vec<_>> = widths.iter().map(&mut layer).collect();
        let pool = HostPool::new(&Vec::from_iter(cache.iter().map(|layer| rows_of(layer))), options).unwrap();
        Self { stream, cache, pool, saved: HashMap::new() }
    }

    fn expect_save(&mut self, device: &[i64], host: &[i64], layers: impl IntoIterator<Item = usize>) {
        for layer in layers {
            for (n, buffer) in self.cache[layer].iter().enumerate() {
                self.saved.extend(device.iter().zip(host).map(|(&from, &to)| ((layer, n, to), buffer.row(from))));
            }
        }
    }

    fn expect_load(&mut self, device: &[i64], host: &[i64], layers: impl IntoIterator<Item = usize>) {
        for layer in layers {
            for (n, buffer) in self.cache[layer].iter_mut().enumerate() {
                let never_saved = vec![0; buffer.shape.row_bytes()];
                for (&to, &from) in device.iter().zip(host) {
                    buffer.expect_row(to, self.saved.get(&(layer, n, from)).unwrap_or(&never_saved));
                }
            }
        }
    }

    #[track_caller]
    fn check(&self, context: impl std::fmt::Debug) {
        self.cache.iter().flatten().for_each(|buffer| buffer.check(&self.stream, &context));
        let memory = self.stream.read::<u8>(self.pool.host_layers()[0][0].buffer()).unwrap();
        for (layer, buffers) in self.pool.host_layers().iter().enumerate() {
            for (n, rows) in buffers.iter().enumerate() {
                for slot in 0..rows.slots() {
                    let found = &memory[rows.offset() + slot * rows.slot_stride() as usize..][..rows.row_bytes()];
                    let right = self
                        .saved
                        .get(&(layer, n, slot as i64))
                        .map_or(found.iter().all(|&byte| byte == 0), |row| row == found);
                    assert!(right, "host slot {slot} of layers[{layer}][{n}] on {}, {context:?}", self.stream.device());
                }
            }
        }
    }
}

#[test]
fn any_sequence_of_saves_and_loads_matches_plain_indexing() {
    for device in devices() {
        for seed in 0..16 {
            let random = &mut Rng::with_seed(seed);
            let layer =
                |_| (0..random.usize(1..3)).map(|_| [1, 6, 16, 128, 128, 256, 584, 656][random.usize(..8)]).collect();
            let widths: Vec<Vec<_>> = (0..1 + seed as usize % 5).map(layer).collect();
            let layout = [Layout::PageFirst, Layout::LayerFirst][seed as usize % 2];
            let options = PoolOptions::new(70).layout(layout).piece_bytes([8192, 1 << 20][random.usize(..2)]);
            let mut rig = Rig::new(Stream::new(device).unwrap(), &widths, 50, &options, random);
            for step in 0..6 {
                let count = random.usize(..=50);
                let (slots, host) = (pick(random, 50, count, 4), pick(random, 70, count, 4));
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

/// Large enough for the copy engine, in three chunks, and for a load in several groups.
fn large_rig(stream: Stream, layout: Layout, random: &mut Rng) -> (Rig, Vec<i64>, Vec<i64>) {
    let options = PoolOptions::new(512).page_slots(64).layout(layout).piece_bytes(3 << 20);
    let rig = Rig::new(stream, &[vec![4096, 2048], vec![4096], vec![4112, 4096], vec![4096]], 384, &options, random);
    (rig, pick(random, 384, 320, 64), pick(random, 512, 320, 64))
}

#[test]
fn a_large_save_and_load_cross_registrations_and_groups() {
    for device in devices() {
        for layout in [Layout::PageFirst, Layout::LayerFirst] {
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
fn a_bad_gpu_index_skips_its_row_in_a_staged_save() {
    let Some(gpu) = gpu() else { return };
    let (mut rig, mut slots, host) = large_rig(Stream::new(gpu).unwrap(), Layout::PageFirst, &mut Rng::with_seed(5));
    let (slots, host) = (&mut slots[..64], &host[..64]);
    rig.pool.save(&*slots, host, &rig.stream).unwrap();
    rig.expect_save(slots, host, 0..4);

    slots.reverse();
    slots[0] = 384;
    let failure = rig.pool.save(on_gpu(&rig.stream, slots), host, &rig.stream).unwrap().synchronize().unwrap_err();
    assert_eq!(failure.to_string(), "device_indices holds 384, but there are 384 slots; that row was skipped");
    rig.expect_save(&slots[1..], &host[1..], 0..4);
    rig.check(());
}

#[test]
fn staged_saves_from_many_threads_take_turns() {
    let Some(gpu) = gpu() else { return };
    std::thread::scope(|scope| {
        for seed in 0..3 {
            scope.spawn(move || {
                let random = &mut Rng::with_seed(seed);
                let mut rig = Rig::new(Stream::new(gpu).unwrap(), &[vec![65_536]], 20, &PoolOptions::new(40), random);
                for start in [0, 20] {
                    let (slots, host) = (pick(random, 20, 20, 1), Vec::from_iter(start..start + 20));
                    rig.pool.save(&slots, &host, &rig.stream).unwrap();
                    rig.expect_save(&slots, &host, [0]);
                }
                rig.check(seed);
            });
        }
    });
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
fn making_a_pool_reports_progress() {
    for device in devices() {
        let (calls, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
        let heard = (calls.clone(), most.clone());
        let options = PoolOptions::new(1024).piece_bytes(65_536).on_progress(move |ready, total| {
            assert_eq!(total, 1024 * 256);
            heard.0.fetch_add(1, Relaxed);
            heard.1.fetch_max(ready, Relaxed);
        });
        Rig::new(Stream::new(device).unwrap(), &[vec![256]], 1, &options, &mut Rng::with_seed(7));
        assert_eq!((calls.load(Relaxed), most.load(Relaxed)), (4, 1024 * 256));
    }
}
