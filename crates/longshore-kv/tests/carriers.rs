//! The copy engine's paths, against plain indexing.

mod common;

use common::{LAYOUTS, Rig, on_gpu, pick};
use fastrand::Rng;
use longshore_kv::{Carrier, HostPool, Layout, PoolOptions, Rows};
use longshore_runtime::{Device, Stream};
use longshore_testing::{alone, child, gpu, is_child, on_device};

fn by_copy_engine(slots: usize) -> PoolOptions {
    PoolOptions::new(slots).carrier(Carrier::CopyEngine)
}

#[test]
fn a_transfer_tells_its_carrier() {
    let Some(gpu) = gpu() else { return };
    for (device, asked, expected) in [
        (gpu, Carrier::Kernel, Carrier::Kernel),
        (gpu, Carrier::CopyEngine, Carrier::CopyEngine),
        (Device::cpu(), Carrier::CopyEngine, Carrier::Cpu),
    ] {
        for layout in LAYOUTS {
            let options = PoolOptions::new(8).page_slots(4).layout(layout).carrier(asked);
            let Rig { pool, stream, .. } =
                Rig::new(Stream::new(device).unwrap(), &[vec![48, 6], vec![1]], 8, &options, &mut Rng::with_seed(0));
            let (slots, host) = (on_gpu(&stream, &[0, 1, 2, 3, 4]), [7, 0, 1, 2, 3]);
            let transfers = [pool.save(&slots, &host, &stream), pool.load_layers(&slots, &host, [1], &stream)];
            assert_eq!(transfers.map(|transfer| transfer.unwrap().carrier()), [expected; 2], "{layout:?}");
            // The host cannot tell the copy engine what only the GPU knows.
            let unknown = pool.load(&host, &slots, &stream).unwrap();
            assert_eq!(unknown.carrier(), if device.is_cpu() { Carrier::Cpu } else { Carrier::Kernel });
        }
    }
}

#[test]
fn the_environment_sets_the_default_carrier() {
    let device = gpu().unwrap_or_else(Device::cpu);
    if !is_child() {
        let passes = |value| child().env("LONGSHORE_CARRIER", value).output().unwrap().status.success();
        return assert!(passes("copy_engine") && passes("both"));
    }
    let stream = Stream::new(device).unwrap();
    let layers = [[Rows::dense(on_device(&stream, &[0u8; 8]), 8).unwrap()]];
    let carrier = |options| HostPool::new(&layers, &options)?.save(&[0], &[0], &stream).map(|saved| saved.carrier());
    let on_gpu = |carrier| Ok(if device.is_cpu() { Carrier::Cpu } else { carrier });
    assert_eq!(carrier(PoolOptions::new(1).carrier(Carrier::Kernel)), on_gpu(Carrier::Kernel));
    assert!(
        carrier(PoolOptions::new(1).carrier(Carrier::Both)).unwrap_err().to_string().starts_with("carrier: expected")
    );
    match std::env::var("LONGSHORE_CARRIER").unwrap().as_str() {
        "both" => assert!(carrier(PoolOptions::new(1)).unwrap_err().to_string().starts_with("LONGSHORE_CARRIER: ")),
        _ => assert_eq!(carrier(PoolOptions::new(1)), on_gpu(Carrier::CopyEngine)),
    }
}

/// Alone, since a load goes by the kernel while another stream's is using the copy engine.
#[test]
fn long_runs_go_by_the_copy_engine_and_the_rest_by_the_kernel() {
    let Some(gpu) = gpu() else { return };
    alone(&[("LONGSHORE_CARRIER", "")], || {
        let random = &mut Rng::with_seed(1);
        let options = PoolOptions::new(700).layout(Layout::PageMajor).page_slots(64);
        let mut rig = Rig::new(Stream::new(gpu).unwrap(), &[vec![16384, 8192], vec![8208]], 400, &options, random);
        let host: Vec<i64> = [690..691, 61..260, 600..603, 320..448, 5..6].into_iter().flatten().collect();
        for on_host in [false, true] {
            let [from, to] = [(); 2].map(|()| pick(random, 400, host.len(), 1));
            let [from_list, to_list] =
                [&from, &to].map(|slots| if on_host { slots.into() } else { on_gpu(&rig.stream, slots) });
            let transfers = [rig.pool.save(from_list, &host, &rig.stream), rig.pool.load(to_list, &host, &rig.stream)];
            assert_eq!(transfers.map(|transfer| transfer.unwrap().carrier()), [Carrier::Both; 2]);
            rig.expect_save(&from, &host, 0..2);
            rig.expect_load(&to, &host, 0..2);
            rig.check(on_host);
        }
        // A bad index is found wherever the plan has put it.
        for position in [0, 100] {
            let mut to = pick(random, 400, host.len(), 1);
            to[position] = -3;
            let failure = rig.pool.load(on_gpu(&rig.stream, &to), &host, &rig.stream).unwrap().synchronize();
            assert!(failure.unwrap_err().to_string().starts_with("device_indices holds -3"));
            let without = |slots: &[i64]| [&slots[..position], &slots[position + 1..]].concat();
            rig.expect_load(&without(&to), &without(&host), 0..2);
            rig.check(position);
        }
    });
}

/// More than staging memory holds, in chunks of two bursts, and in eight groups of layers, which in a page-first pool are strided.
#[test]
fn each_layer_of_a_bulk_load_is_there_when_it_says() {
    let Some(gpu) = gpu() else { return };
    let random = &mut Rng::with_seed(2);
    let [stream, model] = [(); 2].map(|()| Stream::new(gpu).unwrap());
    let (slots, width) = (256, 52 << 10);
    let rows: Vec<Vec<u8>> =
        (0..8).map(|_| Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(slots * width))).collect();
    let cache: Vec<_> = rows.iter().map(|layer| [Rows::dense(on_device(&stream, layer), width).unwrap()]).collect();
    let all: Vec<i64> = (0..slots as i64).collect();
    for (layout, staged) in [(Layout::PageFirst, true), (Layout::PageMajor, true), (Layout::PageMajor, false)] {
        let pool = HostPool::new(&cache, &by_copy_engine(slots).layout(layout).piece_bytes(31 << 20)).unwrap();
        let (host, list) =
            (pick(random, slots, slots, 128), if staged { on_gpu(&stream, &all) } else { (&all).into() });
        pool.save(&list, &host, &stream).unwrap();
        cache.iter().for_each(|[layer]| stream.fill(layer.buffer(), 0).unwrap());
        let loaded = pool.load(&list, &host, &stream).unwrap();
        for (n, [layer]) in cache.iter().enumerate() {
            loaded.wait_layer(n, &model).unwrap();
            assert!(model.read::<u8>(layer.buffer()).unwrap() == rows[n], "{layout:?}, layer {n}");
        }
    }
}

#[test]
fn a_slot_that_is_larger_than_a_staging_buffer_travels_in_parts() {
    let Some(gpu) = gpu() else { return };
    let random = &mut Rng::with_seed(3);
    let mut rig = Rig::new(Stream::new(gpu).unwrap(), &[vec![7 << 20, 6 << 20]], 2, &by_copy_engine(2), random);
    let saved = rig.pool.save(on_gpu(&rig.stream, &[0]), &[1], &rig.stream).unwrap();
    let loaded = rig.pool.load(on_gpu(&rig.stream, &[1]), &[1], &rig.stream).unwrap();
    assert_eq!([saved.carrier(), loaded.carrier()], [Carrier::CopyEngine; 2]);
    rig.expect_save(&[0], &[1], [0]);
    rig.expect_load(&[1], &[1], [0]);
    rig.check(());
}

#[test]
fn a_bad_gpu_index_skips_its_row() {
    let Some(gpu) = gpu() else { return };
    for layout in LAYOUTS {
        let (random, options) = (&mut Rng::with_seed(4), by_copy_engine(16).layout(layout).page_slots(4));
        let mut rig = Rig::new(Stream::new(gpu).unwrap(), &[vec![64, 6], vec![656]], 24, &options, random);
        let (mut slots, host) = (pick(random, 24, 8, 1), Vec::from_iter(4..12));
        rig.pool.save(&slots, &host, &rig.stream).unwrap();
        rig.expect_save(&slots, &host, 0..2);

        slots.reverse();
        slots[0] = 24;
        let failure =
            rig.pool.save(on_gpu(&rig.stream, &slots), &host, &rig.stream).unwrap().synchronize().unwrap_err();
        assert_eq!(failure.to_string(), "device_indices holds 24, but there are 24 slots; that row was skipped");
        rig.expect_save(&slots[1..], &host[1..], 0..2);

        slots.rotate_left(1);
        assert_eq!(rig.pool.load(on_gpu(&rig.stream, &slots), &host, &rig.stream).unwrap().synchronize(), Err(failure));
        rig.expect_load(&slots[..7], &host[..7], 0..2);
        rig.check(layout);
    }
}

#[test]
fn no_other_pools_rows_land_in_a_pools_padding() {
    let Some(gpu) = gpu() else { return };
    let (stream, random, slots) = (Stream::new(gpu).unwrap(), &mut Rng::with_seed(5), Vec::from_iter(0..8));
    let [mut padded, dense] =
        [vec![4001, 100], vec![4352]].map(|widths| Rig::new(stream.clone(), &[widths], 8, &by_copy_engine(8), random));
    let ones = [[Rows::dense(on_device(&stream, &[0x3f80u16; 8 * 64]), 128).unwrap().holding_bf16()]];
    let packed = HostPool::new(&ones, &by_copy_engine(8).packed(true)).unwrap();
    let save = |pool: &HostPool| drop(pool.save(on_gpu(&stream, &slots), &slots, &stream).unwrap());
    for pool in [&padded.pool, &packed, &padded.pool] {
        // Often enough to fill every staging buffer.
        (0..8).for_each(|_| save(&dense.pool));
        (0..8).for_each(|_| save(pool));
    }
    padded.expect_save(&slots, &slots, [0]);
    padded.check(());
    let record = [&[0; 64][..], &[0xff; 32], &[0; 32], &[112], &[0; 63]].concat();
    assert!(stream.read::<u8>(packed.memory().unwrap()).unwrap()[..8 * 192] == record.repeat(8));
}

#[test]
fn transfers_from_many_threads_take_turns() {
    let Some(gpu) = gpu() else { return };
    std::thread::scope(|scope| {
        for seed in 0..3 {
            scope.spawn(move || {
                let random = &mut Rng::with_seed(seed);
                let mut rig = Rig::new(Stream::new(gpu).unwrap(), &[vec![4096]], 20, &by_copy_engine(200), random);
                for host in (0..200).step_by(20).map(|start| Vec::from_iter(start..start + 20)) {
                    let [from, to] = [(); 2].map(|()| pick(random, 20, 20, 1));
                    let [from_list, to_list] = [&from, &to].map(|slots| on_gpu(&rig.stream, slots));
                    rig.pool.save(from_list, &host, &rig.stream).unwrap();
                    rig.pool.load(to_list, &host, &rig.stream).unwrap();
                    rig.expect_save(&from, &host, [0]);
                    rig.expect_load(&to, &host, [0]);
                }
                rig.check(seed);
            });
        }
    });
}
