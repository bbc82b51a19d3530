//! A packed pool gives back every bit, on every device.

mod common;

use std::collections::HashMap;

use common::{LAYOUTS, Memory, Shadowed, Shape, any_carrier, any_form, on_gpu, pick};
use fastrand::Rng;
use longshore_kv::{Carrier, HostPool, PoolOptions, Rows};
use longshore_runtime::{Device, Stream};
use longshore_testing::{devices, gpu};

const SPECIALS: [u16; 10] = [0, 0x8000, 1, 0x807f, 0x7f80, 0xff80, 0x7fc1, 0xffff, 0x7f7f, 0x0080];

/// Like real KV, with exponents near `scale`; or one of the kinds of data that packs badly.
fn value(kind: usize, scale: u16, channel: usize, random: &mut Rng) -> u16 {
    let near = |scale: u16, random: &mut Rng| {
        random.u16(..) & 0x807f | scale.saturating_sub(random.u16(..).trailing_zeros().min(15) as u16) << 7
    };
    match kind {
        1 => random.u16(..),
        2 if random.usize(..40) == 0 => SPECIALS[random.usize(..SPECIALS.len())],
        3 if channel % 100 == 7 => near(255, random),
        4 => SPECIALS[scale as usize % SPECIALS.len()],
        _ => near(scale, random),
    }
}

/// Gives each row new values of one of `kinds`.
fn refill(buffer: &mut Shadowed, stream: &Stream, kinds: std::ops::Range<usize>, random: &mut Rng) {
    for slot in 0..buffer.shape.slots as i64 {
        let (kind, scale) = (random.usize(kinds.clone()), random.u16(..256));
        let row: Vec<_> = (0..buffer.shape.row_bytes())
            .step_by(2)
            .flat_map(|n| value(kind, scale, n / 2, random).to_le_bytes())
            .collect();
        buffer.expect_row(slot, &row[..buffer.shape.row_bytes()]);
    }
    stream.write(buffer.rows.buffer(), &buffer.expected).unwrap();
}

/// Each buffer is a layer.
fn packed_pool(cache: &[Shadowed], options: PoolOptions) -> HostPool {
    let layers: Vec<[Rows; 1]> = cache.iter().map(|buffer| [buffer.rows.clone().holding_bf16()]).collect();
    HostPool::new(&layers, &options.packed(true)).unwrap()
}

fn all(count: usize) -> Vec<i64> {
    (0..count as i64).collect()
}

#[test]
fn all_65536_patterns_come_back_in_order_and_shuffled() {
    for device in devices() {
        let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(0));
        let mut patterns: Vec<u16> = (0..=u16::MAX).collect();
        // In order, every tile has one exponent; shuffled, none packs.
        for (tile_bytes, carrier) in [(97, Carrier::CopyEngine), (129, Carrier::CopyEngine), (129, Carrier::Kernel)] {
            let mut cache = [Shadowed::dense(&stream, Memory::Device, 64, 2048, random)];
            cache[0].expected = bytemuck::cast_slice(&patterns).to_vec();
            stream.write(cache[0].rows.buffer(), &patterns).unwrap();
            let pool = packed_pool(&cache, PoolOptions::new(64).carrier(carrier));
            let saved = pool.save(&all(64), &all(64), &stream).unwrap();
            stream.fill(cache[0].rows.buffer(), 0x55).unwrap();
            let loaded = pool.load(&all(64), &all(64), &stream).unwrap();
            cache[0].check(&stream, tile_bytes);
            assert_eq!(
                [saved.link_bytes(), loaded.link_bytes()],
                [Ok(Some(1024 * tile_bytes)), Ok(Some(1024 * tile_bytes))]
            );
            random.shuffle(&mut patterns);
        }
    }
}

#[test]
fn any_sequence_of_saves_and_loads_matches_plain_indexing() {
    let by_head = Shape {
        segments: 4,
        segment_bytes: 128,
        segment_stride: 128 * 5,
        page_slots: 5,
        page_stride: 4 * 128 * 5,
        ..Shape::strided(30, 0, 128)
    };
    let misaligned = Shape { offset: 2, ..Shape::strided(30, 128, 128) };
    let shapes = [128, 256, 1152, 2048, 160, 7].map(|width| Shape::strided(30, width, width));
    let shapes = [&shapes[..], &[by_head, misaligned, Shape::strided(30, 384, 400)]].concat();
    for device in devices() {
        for seed in 0..24 {
            let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(seed));
            let mut cache: Vec<_> = (0..1 + seed % 5)
                .map(|_| Shadowed::new(&stream, Memory::Device, shapes[random.usize(..shapes.len())], random))
                .collect();
            let options = PoolOptions::new(40).layout(LAYOUTS[random.usize(..3)]).page_slots([1, 4][random.usize(..2)]);
            let pool =
                packed_pool(&cache, any_carrier(options, random).piece_bytes([8192, 1 << 20][random.usize(..2)]));
            let mut saved = HashMap::new();
            for step in 0..6 {
                let count = random.usize(..=30);
                let (slots, host) = (pick(random, 30, count, 4), pick(random, 40, count, 4));
                let layers: Vec<_> = (0..cache.len()).filter(|_| random.usize(..4) > 0).collect();
                let lists = [&slots, &host].map(|slots| any_form(&stream, slots, random));
                let pairs = || {
                    layers
                        .iter()
                        .flat_map(|&layer| slots.iter().zip(&host).map(move |(&slot, &host)| (layer, slot, host)))
                };
                if step % 3 < 2 {
                    cache.iter_mut().for_each(|buffer| refill(buffer, &stream, 0..5, random));
                    pool.save_layers(&lists[0], &lists[1], layers.clone(), &stream).unwrap();
                    saved.extend(pairs().map(|(layer, slot, host)| ((layer, host), cache[layer].row(slot))));
                } else {
                    pool.load_layers(&lists[0], &lists[1], layers.clone(), &stream).unwrap();
                    for (layer, slot, host) in pairs() {
                        let never_saved = vec![0; cache[layer].shape.row_bytes()];
                        cache[layer].expect_row(slot, saved.get(&(layer, host)).unwrap_or(&never_saved));
                    }
                    cache.iter().for_each(|buffer| buffer.check(&stream, seed));
                }
            }
        }
    }
}

/// Large enough for the copy engine, with a plain buffer among the packed ones.
fn large_cache(stream: &Stream, random: &mut Rng) -> Vec<Shadowed> {
    let mut cache =
        Vec::from([8192, 1152, 4000, 8192].map(|width| Shadowed::dense(stream, Memory::Device, 192, width, random)));
    cache.iter_mut().for_each(|buffer| refill(buffer, stream, 0..5, random));
    cache
}

#[test]
fn what_one_device_packs_another_unpacks() {
    for (n, saver) in devices().into_iter().enumerate() {
        let options = PoolOptions::new(256).piece_bytes(1 << 20).name(format!("packed {} {n}", std::process::id()));
        let (stream, random) = (Stream::new(saver).unwrap(), &mut Rng::with_seed(1));
        let (source, host) = (large_cache(&stream, random), pick(random, 256, 192, 64));
        let pool = packed_pool(&source, options.clone());
        let saved = pool.save(on_gpu(&stream, &all(192)), &host, &stream).unwrap();
        saved.synchronize().unwrap();

        for loader in devices() {
            let (stream, slots) = (Stream::new(loader).unwrap(), pick(random, 192, 192, 1));
            let mut target = large_cache(&stream, random);
            let loaded = packed_pool(&target, options.clone()).load(&slots, &host, &stream).unwrap();
            assert_eq!(loaded.link_bytes(), saved.link_bytes());
            for (target, source) in target.iter_mut().zip(&source) {
                target.expect_copy(&slots, source, &all(192));
                target.check(&stream, saver);
            }
        }
        let plain: Vec<_> = source.iter().map(|buffer| [buffer.rows.clone()]).collect();
        assert!(HostPool::new(&plain, &options).err().unwrap().to_string().contains("(8192 bytes packed in format 1)"));
    }
}

#[test]
fn a_bad_gpu_index_skips_its_row() {
    let Some(gpu) = gpu() else { return };
    for (count, carrier) in [(64, Carrier::CopyEngine), (5, Carrier::Kernel)] {
        let (stream, random) = (Stream::new(gpu).unwrap(), &mut Rng::with_seed(2));
        let mut cache = large_cache(&stream, random);
        let pool = packed_pool(&cache, PoolOptions::new(64).carrier(carrier));
        let mut slots: Vec<i64> = (100..100 + count as i64).collect();
        pool.save(&all(count), &all(count), &stream).unwrap();
        slots[3] = -1;
        assert!(pool.save(on_gpu(&stream, &slots), &all(count), &stream).unwrap().synchronize().is_err());
        assert!(pool.load(&[190, 191, 0], on_gpu(&stream, &[3, 4, 64]), &stream).unwrap().synchronize().is_err());
        assert!(pool.load(on_gpu(&stream, &[189, 192]), &[2, 1], &stream).unwrap().synchronize().is_err());
        for buffer in &mut cache {
            [(190, 3), (191, 104), (189, 102)]
                .into_iter()
                .for_each(|(to, from)| buffer.expect_row(to, &buffer.row(from)));
            buffer.check(&stream, count);
        }
    }
}

#[test]
fn a_damaged_pool_changes_only_the_rows_that_are_loaded() {
    let load_damaged = |device: Device| {
        let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(3));
        let mut cache = [Shadowed::new(&stream, Memory::Device, Shape::strided(20, 1152, 1200), random)];
        let pool = packed_pool(&cache, PoolOptions::new(9));
        let mut garbage = vec![0; pool.memory().unwrap().len()];
        random.fill(&mut garbage);
        stream.write(pool.memory().unwrap(), &garbage).unwrap();

        let slots = pick(random, 20, 9, 1);
        pool.load(&slots, &all(9), &stream).unwrap();
        let found = stream.read::<u8>(cache[0].rows.buffer()).unwrap();
        slots.iter().for_each(|&slot| cache[0].expect_row(slot, &found[slot as usize * 1200..][..1152]));
        cache[0].check(&stream, ());
        found
    };
    // Even what garbage unpacks to is part of the format.
    let on_cpu = load_damaged(Device::cpu());
    assert!(devices().into_iter().all(|device| load_damaged(device) == on_cpu));
}

#[test]
fn only_bf16_is_packed() {
    for device in devices() {
        let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(4));
        let mut cache = [(); 2].map(|()| Shadowed::dense(&stream, Memory::Device, 4, 256, random));
        cache.iter_mut().for_each(|buffer| refill(buffer, &stream, 0..1, random));
        let layers = [[cache[0].rows.clone().holding_bf16(), cache[1].rows.clone()]];
        let pool = HostPool::new(&layers, &PoolOptions::new(4).packed(true)).unwrap();
        let saved = pool.save(&[1], &[2], &stream).unwrap();
        saved.synchronize().unwrap();
        assert_eq!((saved.bytes(), saved.link_bytes()), (512, Ok(Some(2 * 97 + 256))));
        assert!(pool.host_layers()[0].is_empty());
    }
}
