//! Caches whose layers share buffers, have buffers with no rows, or cannot be packed.

mod common;

use std::sync::Mutex;

use common::{LAYOUTS, Memory, Shadowed, any_carrier, pick};
use fastrand::Rng;
use longshore_kv::{HostPool, PoolOptions, RowLayout, Rows, copy_rows};
use longshore_runtime::{Device, Error, Stream};
use longshore_testing::devices;

const SLOTS: usize = 12;

fn no_rows(device: Device) -> Rows {
    Rows::dense(device.allocate(0).unwrap(), 132).unwrap()
}

#[test]
fn a_buffer_moves_once_with_any_layer_that_has_it() {
    for (device, seed) in devices().into_iter().flat_map(|device| (0..24).map(move |seed| (device, seed))) {
        let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(seed));
        let mut buffers =
            [128, 256, 20, 384, 128].map(|width| Shadowed::dense(&stream, Memory::Device, SLOTS, width, random));
        // The number past the last buffer stands for one with no rows.
        let mut earlier = |layer: usize| if random.bool() { random.usize(..=layer) } else { 5 };
        let layers = Vec::from_iter((0..5).map(|layer| [earlier(layer), layer, earlier(layer)]));
        let rows = |n: usize| buffers.get(n).map_or(no_rows(device), |buffer| buffer.rows.clone().holding_bf16());
        let options = PoolOptions::new(SLOTS).layout(LAYOUTS[random.usize(..3)]).page_slots(2).packed(random.bool());
        let cache = Vec::from_iter(layers.iter().map(|layer| layer.map(rows)));
        let pool = HostPool::new(&cache, &any_carrier(options, random)).unwrap();

        let (slots, host) = (pick(random, SLOTS, 8, 2), pick(random, SLOTS, 4, 2));
        let (from, to) = slots.split_at(4);
        assert_eq!(pool.save(from, &host, &stream).unwrap().bytes(), 4 * 916);
        let chosen = Vec::from_iter((0..5).filter(|_| random.bool()));
        let load = pool.load_layers(to, &host, chosen.clone(), &stream).unwrap();
        assert!((0..6).all(|layer| load.wait_layer(layer, &stream).is_ok() == chosen.contains(&layer)));

        let mut bytes = 0;
        for (n, buffer) in buffers.iter_mut().enumerate() {
            if chosen.iter().any(|&layer| layers[layer].contains(&n)) {
                from.iter().zip(to).for_each(|(&from, &to)| buffer.expect_row(to, &buffer.row(from)));
                bytes += 4 * buffer.rows.row_bytes() as u64;
            }
            buffer.check(&stream, (seed, &layers, &chosen));
        }
        assert_eq!(load.bytes(), bytes);
    }
}

#[test]
fn a_pool_keeps_a_shared_buffer_once_unless_the_caller_has_two_places_for_it() {
    let (cpu, stream) = (Device::cpu(), Stream::new(Device::cpu()).unwrap());
    let [shared, own, first, second] = [(); 4].map(|()| Rows::dense(cpu.allocate(4 * 256).unwrap(), 256).unwrap());
    let layers = [[shared.clone(), no_rows(cpu)], [shared.clone(), own]];
    let pool = HostPool::new(&layers, &PoolOptions::new(10)).unwrap();
    let places = pool.host_layers().iter().flatten().map(|rows| (rows.slots(), rows.offset()));
    assert_eq!((pool.bytes(), Vec::from_iter(places)), (5120, vec![(10, 0), (0, 0), (10, 0), (10, 256)]));
    assert_eq!(HostPool::slots_for(&layers, 5120, &PoolOptions::new(0)), Ok(10));

    for (other, bytes) in [(first.clone(), 256), (second, 512)] {
        let host_layers = vec![vec![first.clone(), no_rows(cpu)], vec![other]];
        let layers = [vec![shared.clone(), no_rows(cpu)], vec![shared.clone()]];
        let pool = HostPool::new(&layers, &PoolOptions::over(host_layers)).unwrap();
        assert_eq!((pool.slots(), pool.save(&[0], &[3], &stream).unwrap().bytes()), (4, bytes));
    }
}

#[test]
fn one_buffer_can_hold_each_layer_in_turn() {
    let stream = Stream::new(Device::cpu()).unwrap();
    let scratch = Device::cpu().allocate(4).unwrap();
    let pool = HostPool::new(&vec![[Rows::dense(scratch.clone(), 4).unwrap()]; 3], &PoolOptions::new(1)).unwrap();
    for layer in 0..3 {
        stream.fill(&scratch, layer as u8 + 1).unwrap();
        pool.save_layers(&[0], &[0], [layer], &stream).unwrap();
    }
    pool.load_layers(&[0], &[0], [1], &stream).unwrap();
    assert_eq!(stream.read::<u8>(&scratch).unwrap(), [2; 4]);
}

#[test]
fn copy_rows_skips_only_a_pair_with_no_rows_on_either_side() {
    let (cpu, stream) = (Device::cpu(), Stream::new(Device::cpu()).unwrap());
    let some = Rows::dense(cpu.allocate(4 * 132).unwrap(), 132).unwrap();
    let copy = |dst: &[Rows], src: &[Rows]| copy_rows(dst, &[0], src, &[1], &stream).map(|transfer| transfer.bytes());
    let mixed = [some.clone(), no_rows(cpu)];
    assert_eq!(copy(&mixed, &mixed), Ok(132));
    assert!(matches!(copy(&mixed, &[some.clone(), some]), Err(Error::OutOfRange(_))));
    assert!(matches!(copy(&mixed[1..], &mixed[1..]), Err(Error::OutOfRange(_))));
}

#[test]
fn a_buffer_that_stays_plain_is_named_with_the_reason() {
    static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let options = PoolOptions::new(1).packed(true).on_warning(|text| WARNINGS.lock().unwrap().push(text.into()));
    let rows = |layout| Rows::new(Device::cpu().allocate(1 << 14).unwrap(), layout).unwrap();
    let (whole, good) = (RowLayout::new(2, 1280).slot_stride(4096), rows(RowLayout::new(2, 128)).holding_bf16());
    for (odd, reason) in [
        (rows(whole.clone()).holding_bf16(), None),
        (rows(whole.clone()), Some("is not said to hold bf16")),
        (rows(whole.clone()).holding("float16", &[640]), Some("holds float16, not bfloat16")),
        (rows(RowLayout::new(2, 160)).holding_bf16(), Some("has rows of 160 bytes, which is no multiple of 128")),
        (rows(whole.clone().segments(8, 256)).holding_bf16(), Some("has rows in runs of 160 bytes")),
        (rows(whole.clone().offset(2)).holding_bf16(), Some("has rows that are not aligned to 16 bytes")),
    ] {
        HostPool::new(&[[good.clone(), odd]], &options).unwrap();
        let expected = reason.map(|reason| format!("packed: 1 of 2 buffers will not be packed; layers[0][1] {reason}"));
        let found = WARNINGS.lock().unwrap().pop();
        assert!(
            found.is_some() == expected.is_some()
                && found.as_ref().zip(expected).is_none_or(|(found, start)| found.starts_with(&start)),
            "{found:?}"
        );
    }
}

#[test]
fn a_row_that_is_too_scattered_is_refused_before_any_memory_is_pinned() {
    let layout = RowLayout::new(1, 65 * 65 * 65).segments(65, 1 << 16).segments(65, 256).segments(65, 2);
    let cache = [[Rows::new(Device::cpu().allocate(65 << 16).unwrap(), layout).unwrap()]];
    let refusal = HostPool::new(&cache, &PoolOptions::new(4).on_progress(|_, _| panic!("it was pinned"))).unwrap_err();
    assert!(refusal.to_string().ends_with("a row is scattered over more than 4096 strided runs"), "{refusal}");
}
