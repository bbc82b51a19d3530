//! Pages in the caller's memory: they travel alone, and only sound ones are believed.

mod common;

use common::{Memory, Shadowed, pick};
use fastrand::Rng;
use longshore_kv::{Carrier, Codec, HostPool, PageFormat, PoolOptions, Rows};
use longshore_runtime::{Buffer, Device, Stream};
use longshore_testing::devices;

const PAGES: usize = 4;

/// Coded rows, and an odd plain one that leaves gaps between the bands.
fn cache(stream: &Stream, slots: usize, random: &mut Rng) -> Vec<[Rows; 2]> {
    let mut rows = |bytes| Shadowed::dense(stream, Memory::Device, slots, bytes, random).rows;
    Vec::from_iter((0..3).map(|_| [rows(320).made_of("80 bfloat16").unwrap(), rows(7).made_of("bytes").unwrap()]))
}

fn options(codec: Option<Codec>, page_slots: usize) -> PoolOptions {
    codec.into_iter().fold(PoolOptions::new(PAGES * page_slots).page_slots(page_slots), PoolOptions::codec)
}

fn contents(stream: &Stream, cache: &[[Rows; 2]]) -> Vec<Vec<u8>> {
    cache.iter().flatten().map(|rows| stream.read(rows.buffer()).unwrap()).collect()
}

#[test]
fn a_page_moved_to_another_pool_loads_as_from_a_pool_of_our_own_and_nothing_between_pages_is_written() {
    let random = &mut Rng::with_seed(1);
    for stream in devices().into_iter().map(|device| Stream::new(device).unwrap()) {
        for case in 0..16 {
            let [codec, page_slots, gap, carrier] = [0, 1, 2, 3].map(|bit| case >> bit & 1);
            let (codec, page_slots, gap) = ([None, Some(Codec::Lossy5)][codec], [1, 4][page_slots], [0, 48][gap]);
            let options = options(codec, page_slots).carrier([Carrier::Kernel, Carrier::CopyEngine][carrier]);
            let (slots, source) = (PAGES * page_slots, cache(&stream, PAGES * page_slots, random));
            let format = PageFormat::new(&source, &options).unwrap();
            let (stride, all) = (format.bytes() + gap, Vec::from_iter(0..slots as i64));
            let memories = [0xaa, 0x55].map(|fill| Memory::Pinned.holding(&stream, &vec![fill; PAGES * stride]));
            let pages = |memory: &Buffer| -> Vec<Buffer> {
                (0..PAGES).map(|page| memory.slice(page * stride, format.bytes()).unwrap()).collect()
            };
            let in_pages = |cache, n: usize| HostPool::new(cache, &options.clone().pages(memories[n].clone(), stride));
            let (tokens, keys) = (pick(random, slots, slots, page_slots), ["a", "b", "c", "d"]);

            in_pages(&source, 0).unwrap().save(&tokens, &all, &stream).unwrap().synchronize().unwrap();
            format.seal(&pages(&memories[0]), &keys).unwrap();
            let stored = stream.read::<u8>(&memories[0]).unwrap();
            assert!(stored.chunks(stride).all(|page| page[format.bytes()..].iter().all(|&byte| byte == 0xaa)));
            for (page, bytes) in pages(&memories[1]).iter().rev().zip(stored.chunks(stride)) {
                stream.write(page, &bytes[..format.bytes()]).unwrap();
            }
            stream.synchronize().unwrap();
            assert_eq!(format.verify(&pages(&memories[1]), &["d", "b", "c", "a"]).unwrap(), [true, false, false, true]);

            let target = cache(&stream, slots, random);
            let reversed = Vec::from_iter(all.chunks(page_slots).rev().flatten().copied());
            in_pages(&target, 1).unwrap().load(&tokens, &reversed, &stream).unwrap().synchronize().unwrap();
            let own = HostPool::new(&source, &options).unwrap();
            own.save(&all, &all, &stream).unwrap();
            own.load(&all, &all, &stream).unwrap().synchronize().unwrap();
            assert!(contents(&stream, &target) == contents(&stream, &source), "case {case}");
        }
    }
}

#[test]
fn a_sealed_page_has_nothing_of_what_its_memory_held_and_no_byte_of_it_can_change_unseen() {
    let stream = Stream::new(Device::cpu()).unwrap();
    let cache = cache(&stream, 12, &mut Rng::with_seed(2));
    for codec in [None, Some(Codec::Lossy8), Some(Codec::Lossy4)] {
        let format = PageFormat::new(&cache, &options(codec, 3)).unwrap();
        let sealed = [0, 0xff].map(|fill| {
            let memory = Memory::Pinned.holding(&stream, &vec![fill; PAGES * format.bytes()]);
            let pool = HostPool::new(&cache, &options(codec, 3).pages(memory.clone(), format.bytes())).unwrap();
            pool.save(&[4i64, 5, 6], &[0i64, 1, 2], &stream).unwrap().synchronize().unwrap();
            let page = [memory.slice(0, format.bytes()).unwrap()];
            format.seal(&page, &["key"]).unwrap();
            stream.read::<u8>(&page[0]).unwrap()
        });
        assert_eq!(sealed[0], sealed[1]);

        // The last is as it was.
        let pages = Vec::from_iter((0..=format.bytes()).map(|position| {
            let mut bytes = sealed[0].clone();
            bytes.get_mut(position).into_iter().for_each(|byte| *byte ^= 1 << (position % 8));
            Memory::Pinned.holding(&stream, &bytes)
        }));
        let verdicts = format.verify(&pages, &vec!["key"; pages.len()]).unwrap();
        assert_eq!(verdicts.iter().position(|&is_sound| is_sound), Some(format.bytes()));
    }
}

#[test]
fn memory_that_does_not_fit_and_pools_with_overflow_are_refused() {
    let stream = Stream::new(Device::cpu()).unwrap();
    let (cache, options) = (cache(&stream, 4, &mut Rng::with_seed(3)), options(None, 1));
    let page = PageFormat::new(&cache, &options).unwrap().bytes();
    let memory = Device::cpu().allocate_registered(PAGES * page).unwrap();
    let over = |stride| options.clone().pages(memory.clone(), stride);
    for (options, words) in [
        (over(page - 16), "bytes apart"),
        (over(page + 8), "multiple of 16"),
        (over(page + 16), "there are fewer"),
        (over(usize::MAX - 15), "there are fewer"),
        (over(page).name("shared"), "name: "),
        (over(page).packed(true), "no page of it stands alone"),
    ] {
        let refusal = HostPool::new(&cache, &options).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
    assert!(PageFormat::new(&cache, &options.packed(true)).unwrap_err().to_string().contains("stands alone"));
}
