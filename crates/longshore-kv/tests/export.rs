//! Slots as bytes, on every device: what the bytes are, what they do not depend on, and what is refused.

mod common;

use std::path::Path;

use common::{LAYOUTS, Memory, Shadowed, Shape, any_form, on_gpu, pick, rows_of};
use fastrand::Rng;
use longshore_kv::{Codec, HostPool, PoolOptions, RowLayout, Rows};
use longshore_runtime::{Device, Stream};
use longshore_testing::{alone, devices, gpu};
use longshore_virtual_gpu::VirtualGpu;
use xxhash_rust::xxh3::xxh3_128;

const CODES: [&str; 6] = ["plain", "packed", "exact", "lossy8", "lossy5", "lossy4"];
const TOKENS: usize = 40;

fn options(code: &str, slots: usize) -> PoolOptions {
    let options = PoolOptions::new(slots).on_warning(|_| ()).packed(code == "packed");
    code.parse::<Codec>().into_iter().fold(options, PoolOptions::codec)
}

fn streams() -> impl Iterator<Item = Stream> {
    devices().into_iter().map(|device| Stream::new(device).unwrap())
}

fn first(count: usize) -> Vec<i64> {
    (0..count as i64).collect()
}

/// Keys whose heads a lossy code cuts in three, values that pack, and scales that no code takes. Every third token has
/// a zero, which makes a packed tile wide. The golden files hold this, so it uses no library's random numbers.
fn cache(stream: &Stream, seed: u32) -> Vec<Vec<Rows>> {
    let mut state = seed;
    let mut rows = |dtype: &str, shape: &[usize], words: usize| {
        let word = |n: usize| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            if n % (3 * words) == 5 { 0 } else { (state >> 16) as u16 & 0x83ff | 0x3c00 }
        };
        let values: Vec<u16> = (0..TOKENS * words).map(word).collect();
        let buffer = Memory::Device.holding(stream, bytemuck::cast_slice(&values));
        Rows::dense(buffer, 2 * words).unwrap().holding(dtype, shape)
    };
    let attention = vec![rows("bfloat16", &[88], 88), rows("bfloat16", &[2, 64], 128)];
    vec![attention, vec![rows("bfloat16", &[64], 64), rows("int16", &[3], 3)]]
}

fn contents(stream: &Stream, cache: &[Vec<Rows>]) -> Vec<Vec<u8>> {
    cache.iter().flatten().map(|rows| stream.read(rows.buffer()).unwrap()).collect()
}

fn exported(stream: &Stream, code: &str, tokens: usize) -> Vec<u8> {
    let pool = HostPool::new(&cache(stream, 1), &options(code, TOKENS)).unwrap();
    pool.save(&first(tokens), &first(tokens), stream).unwrap();
    pool.export_slots(&first(tokens), stream).unwrap()
}

/// The format, as `docs/export.md` has it.
fn framed(text: &str, slots: usize, blocks: &[Vec<u8>]) -> Vec<u8> {
    let total = 32 + text.len() + 16 + blocks.concat().len() + 16;
    let mut header = b"LSKVSLOT".to_vec();
    header.extend([1, text.len() as u32].map(u32::to_le_bytes).concat());
    header.extend([slots as u64, total as u64].map(u64::to_le_bytes).concat());
    header.extend(text.bytes());
    let sums = Vec::from_iter([&header].into_iter().chain(blocks).flat_map(|part| xxh3_128(part).to_le_bytes()));
    [&header[..], &sums[..16], &blocks.concat(), &xxh3_128(&sums).to_le_bytes()].concat()
}

/// A golden file is never rewritten: users have stored such bytes. Give a new code an empty one, which
/// the first run fills.
#[test]
fn each_code_writes_and_reads_its_golden_file() {
    let golden: [&[u8]; CODES.len()] = [
        include_bytes!("data/plain.slots"),
        include_bytes!("data/packed.slots"),
        include_bytes!("data/exact.slots"),
        include_bytes!("data/lossy8.slots"),
        include_bytes!("data/lossy5.slots"),
        include_bytes!("data/lossy4.slots"),
    ];
    for (code, _) in CODES.into_iter().zip(golden).filter(|(_, golden)| golden.is_empty()) {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/data/{code}.slots"));
        std::fs::write(path, exported(&Stream::new(Device::cpu()).unwrap(), code, 34)).unwrap();
    }
    for stream in streams() {
        for (code, golden) in CODES.into_iter().zip(golden) {
            let slots = first(34);
            assert!(exported(&stream, code, 34) == golden, "{code} on {}", stream.device());

            let (saved, imported) = (cache(&stream, 1), cache(&stream, 2));
            let pools = [&saved, &imported].map(|cache| HostPool::new(cache, &options(code, TOKENS)).unwrap());
            pools[0].save(&slots, &slots, &stream).unwrap();
            pools[1].import_slots(&slots, golden, &stream).unwrap();
            pools.iter().for_each(|pool| drop(pool.load(&first(TOKENS), &first(TOKENS), &stream).unwrap()));
            assert!(contents(&stream, &saved) == contents(&stream, &imported), "{code}");
        }
    }
}

#[test]
fn plain_bytes_are_as_documented() {
    let stream = Stream::new(Device::cpu()).unwrap();
    let text = "no codec, 1 layers of (176 bytes of bfloat16[88], 256 bytes of bfloat16[2, 64]), \
                1 layers of (128 bytes of bfloat16[64], 6 bytes of int16[3])";
    let buffers = contents(&stream, &cache(&stream, 1));
    let of = |slots: std::ops::Range<usize>| {
        buffers.iter().map(move |all| all[slots.start * all.len() / TOKENS..slots.end * all.len() / TOKENS].to_vec())
    };
    assert!(exported(&stream, "plain", 34) == framed(text, 34, &Vec::from_iter(of(0..32).chain(of(32..34)))));
    assert!(exported(&stream, "plain", 0) == framed(text, 0, &[]));
}

/// Each pool starts full of noise, which stands for padding and for what other requests have left.
#[test]
fn the_bytes_depend_on_the_rows_alone() {
    let random = &mut Rng::with_seed(1);
    for stream in streams() {
        for code in CODES {
            let (expected, cache) = (exported(&stream, code, TOKENS), cache(&stream, 1));
            for (layout, page_slots) in LAYOUTS.into_iter().flat_map(|layout| [(layout, 1), (layout, 7)]) {
                let size = random.usize(TOKENS..200);
                let pool = HostPool::new(&cache, &options(code, size).layout(layout).page_slots(page_slots)).unwrap();
                let mut noise = vec![0; pool.memory().unwrap().len()];
                random.fill(&mut noise);
                let context = format!("{code}, {layout:?}, pages of {page_slots}, on {}", stream.device());

                stream.write(pool.memory().unwrap(), &noise).unwrap();
                let slots = pick(random, size, TOKENS, 5);
                pool.save(&first(TOKENS), &slots, &stream).unwrap();
                assert!(
                    pool.export_slots(any_form(&stream, &slots, random), &stream).unwrap() == expected,
                    "{context}"
                );

                let all = pick(random, size, size, 9);
                let (slots, others) = all.split_at(TOKENS);
                let before = pool.export_slots(others, &stream).unwrap();
                pool.import_slots(any_form(&stream, slots, random), &expected, &stream).unwrap();
                assert!(pool.export_slots(slots, &stream).unwrap() == expected, "{context}");
                assert!(pool.export_slots(others, &stream).unwrap() == before, "{context}");
            }
        }
    }
}

/// The wide one is shared among cores.
#[test]
fn the_callers_memory_gives_and_takes_the_same_bytes_and_keeps_its_gaps() {
    let page_major = Shape { page_slots: 4, page_stride: 3 * 4 * 64, ..Shape::strided(80, 64, 64) };
    let by_heads = Shape { segments: 2, segment_stride: 4 * 64, ..page_major };
    let random = &mut Rng::with_seed(2);
    for stream in streams() {
        for shape in [Shape::strided(80, 9000, 9100), page_major, by_heads] {
            let cache = [Shadowed::dense(&stream, Memory::Device, 1, shape.row_bytes(), random)];
            let mut host = [Shadowed::new(&stream, Memory::Pieces, shape, random)];
            let pool = HostPool::new(&[rows_of(&cache)], &PoolOptions::over(vec![rows_of(&host)])).unwrap();

            let (from, to) = (pick(random, 80, 70, 6), pick(random, 80, 70, 3));
            let rows = Vec::from_iter(from.iter().map(|&slot| host[0].row(slot)));
            let text = format!("no codec, 1 layers of ({} bytes)", shape.row_bytes());
            let data = pool.export_slots(&from, &stream).unwrap();
            assert!(data == framed(&text, 70, &Vec::from_iter(rows.chunks(32).map(<[_]>::concat))), "{shape:?}");

            pool.import_slots(&to, &data, &stream).unwrap();
            to.iter().zip(&rows).for_each(|(&slot, row)| host[0].expect_row(slot, row));
            host[0].check(&stream, "after the import");
        }
    }
}

#[test]
fn slots_and_segments_may_run_backwards() {
    let stream = Stream::new(Device::cpu()).unwrap();
    let rows = |layout| Rows::new(Memory::Device.holding(&stream, &[0, 1, 2, 3, 4, 5, 6, 7]), layout).unwrap();
    let host = rows(RowLayout::new(2, 4).offset(6).slot_stride(-4).segments(2, -2));
    let pool = HostPool::new(&[[rows(RowLayout::new(2, 4))]], &PoolOptions::over(vec![vec![host]])).unwrap();
    let expected = framed("no codec, 1 layers of (4 bytes)", 2, &[vec![6, 7, 4, 5, 2, 3, 0, 1]]);
    assert_eq!(pool.export_slots(&[0, 1], &stream).unwrap(), expected);
}

#[test]
fn any_damage_is_refused_and_nothing_is_written() {
    let stream = Stream::new(Device::cpu()).unwrap();
    for code in CODES {
        let (data, pool) = (exported(&stream, code, 2), HostPool::new(&cache(&stream, 2), &options(code, 2)).unwrap());
        let refusal = |data: &[u8]| pool.import_slots(&[0, 1], data, &stream).unwrap_err().to_string();
        for (at, bit) in (0..data.len()).flat_map(|at| [(at, 1), (at, 0x80)]) {
            let mut damaged = data.clone();
            damaged[at] ^= bit;
            let (found, expected) = (refusal(&damaged), if (8..12).contains(&at) { "version" } else { "damaged" });
            assert!(found.starts_with("data: ") && found.contains(expected), "{code}, byte {at}: {found}");
        }
        for len in 0..data.len() {
            assert!(refusal(&data[..len]).starts_with("data: it is cut short"), "{code}, {len} bytes");
        }
        assert!(refusal(&[&data[..], &[0]].concat()).starts_with("data: it is too long"));
        assert!(stream.read::<u8>(pool.memory().unwrap()).unwrap().iter().all(|&byte| byte == 0));
    }
}

#[test]
fn other_codes_rows_and_counts_are_refused_by_name() {
    let stream = Stream::new(Device::cpu()).unwrap();
    let refusal = |cache: &[Vec<Rows>], options: PoolOptions, slots: &[i64], data: &[u8]| {
        let pool = HostPool::new(cache, &options).unwrap();
        let refusal = pool.import_slots(slots, data, &stream).unwrap_err().to_string();
        assert!(stream.read::<u8>(pool.memory().unwrap()).unwrap().iter().all(|&byte| byte == 0));
        refusal
    };
    let (same, other) = (cache(&stream, 1), "data: it is of another format");
    for (theirs, ours) in CODES.into_iter().flat_map(|a| CODES.map(|b| (a, b))).filter(|(a, b)| a != b) {
        let found = refusal(&same, options(ours, 4), &[0, 1], &exported(&stream, theirs, 2));
        assert!(found.starts_with(other) && [theirs, ours].iter().all(|&code| code == "plain" || found.contains(code)));
    }

    let (data, plain) = (exported(&stream, "plain", 2), || options("plain", 4));
    for (dtype, shape) in [("float16", [2, 64]), ("bfloat16", [4, 32])] {
        let mut cache = same.clone();
        cache[0][1] = cache[0][1].clone().holding(dtype, &shape);
        let found = refusal(&cache, plain(), &[0, 1], &data);
        assert!(found.starts_with(other) && found.contains(&format!("{dtype}{shape:?}")), "{found}");
    }
    assert!(refusal(&same[..1], plain(), &[0, 1], &data).starts_with(other));
    assert!(refusal(&same, plain().contents("another model"), &[0, 1], &data).contains("holding another model"));
    assert_eq!(refusal(&same, plain(), &[0], &data), "data: it holds 2 slots, but there are 1 host_indices");
    assert_eq!(refusal(&same, plain(), &[3, 3], &data), "host_indices: it has slot 3 twice");
    assert_eq!(refusal(&same, plain(), &[0, 4], &data), "host_indices[1] is 4, but there are 4 slots");
}

#[test]
fn both_wait_for_their_stream() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[], || {
        let (stream, slots) = (Stream::new(gpu).unwrap(), first(TOKENS));
        let (data, cache) = (exported(&stream, "plain", TOKENS), cache(&stream, 1));
        let (pool, held) = (HostPool::new(&cache, &options("plain", 2 * TOKENS)).unwrap(), contents(&stream, &cache));
        let empty = Vec::from_iter(slots.iter().map(|slot| slot + TOKENS as i64));
        let zeros = pool.export_slots(&empty, &stream).unwrap();
        // HIP itself waits when it first uses a queue.
        pool.save(&slots, &empty, &stream).unwrap();
        pool.load(&slots, &empty, &stream).unwrap().synchronize().unwrap();

        let held_up = |queue: &dyn Fn(), call: &(dyn Fn() + Sync)| {
            std::thread::scope(|scope| {
                let _paused = rig.pause();
                queue();
                scope.spawn(call);
                std::thread::sleep(std::time::Duration::from_millis(50));
            })
        };
        held_up(&|| drop(pool.save(&slots, &slots, &stream).unwrap()), &|| {
            assert!(pool.export_slots(&slots, &stream).unwrap() == data);
        });
        held_up(&|| drop(pool.load(&slots, &slots, &stream).unwrap()), &|| {
            pool.import_slots(&slots, &zeros, &stream).unwrap();
        });
        assert!(contents(&stream, &cache) == held);
    });
}

#[test]
fn a_save_that_skipped_a_row_stops_the_export() {
    let Some(stream) = gpu().map(|gpu| Stream::new(gpu).unwrap()) else { return };
    let pool = HostPool::new(&cache(&stream, 1), &options("plain", 4)).unwrap();
    pool.save(on_gpu(&stream, &[0, 999]), &[0, 1], &stream).unwrap();
    assert!(pool.export_slots(&[0, 1], &stream).unwrap_err().to_string().starts_with("an earlier transfer failed"));
}
