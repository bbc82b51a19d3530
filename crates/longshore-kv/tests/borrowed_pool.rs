//! A pool over memory that an engine has laid out, against plain indexing, on every device.

mod common;

use common::{Memory, Shadowed, Shape, any_form, on_gpu, pick, rows_of};
use fastrand::Rng;
use longshore_kv::{Carrier, HostPool, PoolOptions, RowLayout, Rows};
use longshore_runtime::{Device, Stream};
use longshore_testing::devices;

#[test]
fn rows_land_where_the_engine_wants_them_and_the_gaps_stay_as_they_were() {
    let padded = Shape::strided(32, 576, 640);
    let page_major = Shape { page_slots: 4, page_stride: 3 * 4 * 64, ..Shape::strided(32, 64, 64) };
    let by_heads = Shape { segments: 2, segment_stride: 4 * 64, ..page_major };
    let random = &mut Rng::with_seed(1);
    for stream in devices().into_iter().map(|device| Stream::new(device).unwrap()) {
        let shapes = [padded, page_major, by_heads].into_iter();
        for (shape, carrier) in shapes.flat_map(|shape| [(shape, Carrier::Kernel), (shape, Carrier::CopyEngine)]) {
            let mut cache = [Shadowed::dense(&stream, Memory::Device, 16, shape.row_bytes(), random)];
            let mut host = [Shadowed::new(&stream, Memory::Pieces, shape, random)];
            let pool =
                HostPool::new(&[rows_of(&cache)], &PoolOptions::over(vec![rows_of(&host)]).carrier(carrier)).unwrap();
            assert_eq!((pool.slots(), pool.bytes()), (32, 32 * shape.row_bytes()));

            let (tokens, slots) = (pick(random, 16, 8, 4), pick(random, 32, 8, 4));
            pool.save(any_form(&stream, &tokens, random), &slots, &stream).unwrap();
            host[0].expect_copy(&slots, &cache[0], &tokens);
            let (tokens, slots) = (pick(random, 16, 12, 1), pick(random, 32, 12, 1));
            pool.load(&tokens, any_form(&stream, &slots, random), &stream).unwrap().synchronize().unwrap();
            cache[0].expect_copy(&tokens, &host[0], &slots);

            host[0].check(&stream, "the host");
            cache[0].check(&stream, "the cache");
        }
    }
}

/// The copy engine could carry the gap along with the rows.
#[test]
fn a_gap_between_two_layers_survives_a_bulk_save() {
    const ROW: usize = 160 << 10;
    const SLOT: usize = 2 * ROW + 32;
    let random = &mut Rng::with_seed(2);
    for stream in devices().into_iter().map(|device| Stream::new(device).unwrap()) {
        let cache = [(); 2].map(|()| Shadowed::dense(&stream, Memory::Device, 4, ROW, random));
        let mut host = Shadowed::dense(&stream, Memory::Pinned, 5, SLOT, random);
        let offsets = [0, ROW + 16];
        let place = |offset| RowLayout::new(5, ROW).offset(offset).slot_stride(SLOT as isize);
        let host_layers = offsets.map(|offset| vec![Rows::new(host.rows.buffer().clone(), place(offset)).unwrap()]);
        let layers = cache.each_ref().map(|layer| [layer.rows.clone()]);
        let pool = HostPool::new(&layers, &PoolOptions::over(host_layers.into()).carrier(Carrier::CopyEngine)).unwrap();

        pool.save(on_gpu(&stream, &[0, 1, 2, 3]), &[1, 2, 3, 4], &stream).unwrap().synchronize().unwrap();
        for (layer, offset) in cache.iter().zip(offsets) {
            for token in 0..4 {
                host.expected[(token + 1) * SLOT + offset..][..ROW].copy_from_slice(&layer.row(token as i64));
            }
        }
        host.check(&stream, "the host");
    }
}

#[test]
fn host_layers_of_another_shape_are_refused() {
    let rows = |width| Rows::dense(Device::cpu().allocate(4 * width).unwrap(), width).unwrap();
    let refusal = |host| HostPool::over(&[[rows(8)]], host, 1, None).err().unwrap().to_string();
    assert!(refusal(vec![vec![rows(8), rows(8)]]).contains("one set of rows for each buffer"));
    assert!(refusal(vec![vec![rows(16)]]).contains("host_layers[0]: its rows have 16 bytes"));
    let named = HostPool::new(&[[rows(8)]], &PoolOptions::over(vec![vec![rows(8)]]).name("theirs"));
    assert!(named.unwrap_err().to_string().starts_with("name: a pool over"));
}
