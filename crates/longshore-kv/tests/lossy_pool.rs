//! A lossy pool loses what it says and no more, and the same bits on every device.

mod common;

use common::{Memory, Shadowed, Shape, any_carrier, any_form, on_gpu, pick};
use fastrand::Rng;
use longshore_kv::{Carrier, Codec, HostPool, PoolOptions, RowLayout, Rows};
use longshore_runtime::{Device, Stream};
use longshore_testing::{devices, gpu, on_device};

const CODECS: [Codec; 3] = [Codec::Lossy8, Codec::Lossy5, Codec::Lossy4];

/// A floating-point type, spelled out for the oracle.
#[derive(Clone, Copy, Debug)]
struct Type {
    name: &'static str,
    exponent_bits: u32,
    mantissa_bits: u32,
    bias: i32,
}

const TYPES: [Type; 6] = [
    Type { name: "bfloat16", exponent_bits: 8, mantissa_bits: 7, bias: 127 },
    Type { name: "float16", exponent_bits: 5, mantissa_bits: 10, bias: 15 },
    Type { name: "float8_e4m3fn", exponent_bits: 4, mantissa_bits: 3, bias: 7 },
    Type { name: "float8_e5m2", exponent_bits: 5, mantissa_bits: 2, bias: 15 },
    Type { name: "float8_e4m3fnuz", exponent_bits: 4, mantissa_bits: 3, bias: 8 },
    Type { name: "float8_e5m2fnuz", exponent_bits: 5, mantissa_bits: 2, bias: 16 },
];

impl Type {
    fn bytes(self) -> usize {
        (self.exponent_bits + self.mantissa_bits).div_ceil(8) as usize
    }

    fn value(self, bits: u16) -> f64 {
        let (sign, ones) = (1 << (self.exponent_bits + self.mantissa_bits), (1 << self.exponent_bits) - 1);
        let (exponent, mantissa) = ((bits % sign) >> self.mantissa_bits, bits % (1 << self.mantissa_bits));
        let fraction = f64::from(mantissa) / f64::from(1 << self.mantissa_bits);
        let size = match exponent {
            _ if self.name.ends_with("fnuz") && bits == sign => f64::NAN,
            _ if self.name.ends_with("fn") && bits % sign == sign - 1 => f64::NAN,
            _ if !self.name.contains("fn") && exponent == ones => [f64::INFINITY, f64::NAN][usize::from(mantissa > 0)],
            0 => fraction * 2f64.powi(1 - self.bias),
            _ => (1.0 + fraction) * 2f64.powi(i32::from(exponent) - self.bias),
        };
        if bits < sign { size } else { -size }
    }

    fn values(self, bytes: &[u8]) -> Vec<f64> {
        let bits = |value: &[u8]| value.iter().rev().fold(0, |bits, &byte| bits << 8 | u16::from(byte));
        bytes.chunks(self.bytes()).map(|value| self.value(bits(value))).collect()
    }

    fn to_bytes(self, patterns: impl IntoIterator<Item = u16>) -> Vec<u8> {
        patterns.into_iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(self.bytes())).collect()
    }

    /// Like keys: bell-shaped, with a few channels that are much larger.
    fn like_keys(self, count: usize, random: &mut Rng) -> Vec<u8> {
        let sign = 1 << (self.exponent_bits + self.mantissa_bits);
        let rising: Vec<_> = (0..sign).map(|bits| self.value(bits)).take_while(|value| value.is_finite()).collect();
        self.to_bytes((0..count).map(|n| {
            let value = ((0..12).map(|_| random.f64()).sum::<f64>() - 6.0) * if n % 29 == 3 { 8.0 } else { 1.0 };
            rising.partition_point(|&size| size < value.abs()).max(1) as u16 | if value < 0.0 { sign } else { 0 }
        }))
    }
}

fn all(count: usize) -> Vec<i64> {
    (0..count as i64).collect()
}

/// The length of the difference, over that of `original`.
fn error(original: &[f64], found: &[f64]) -> f64 {
    let lost: f64 = original.iter().zip(found).map(|(original, found)| (original - found).powi(2)).sum();
    (lost / original.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

fn pool_bytes(pool: &HostPool, stream: &Stream) -> Vec<u8> {
    stream.read(pool.memory().unwrap()).unwrap()
}

/// Saves rows of one head each, and returns the pool's bytes and what a load then gives.
fn round_trip(device: Device, options: PoolOptions, kind: Type, head: usize, bytes: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let stream = Stream::new(device).unwrap();
    let rows = Rows::dense(on_device(&stream, bytes), head * kind.bytes()).unwrap().holding(kind.name, &[head]);
    let (pool, slots) = (HostPool::new(&[[rows.clone()]], &options).unwrap(), all(rows.slots()));
    pool.save(&slots, &slots, &stream).unwrap();
    stream.fill(rows.buffer(), 0x55).unwrap();
    pool.load(&slots, &slots, &stream).unwrap().synchronize().unwrap();
    (pool_bytes(&pool, &stream), stream.read(rows.buffer()).unwrap())
}

/// Each codec with each type that it makes smaller.
fn codecs_and_types() -> impl Iterator<Item = (Codec, Type)> {
    let all = CODECS.into_iter().flat_map(|codec| TYPES.map(|kind| (codec, kind)));
    all.filter(|&(codec, kind)| codec != Codec::Lossy8 || kind.bytes() == 2)
}

#[test]
fn the_error_is_as_documented_and_ten_trips_add_little() {
    for (codec, kind) in codecs_and_types() {
        for head in [64, 80, 96, 128] {
            let options = PoolOptions::new(200).codec(codec);
            let trip = |bytes: &[u8]| round_trip(Device::cpu(), options.clone(), kind, head, bytes).1;
            let original = kind.like_keys(200 * head, &mut Rng::with_seed(head as u64));
            let [once, ten_times] = [1, 10].map(|trips| {
                error(
                    &kind.values(&original),
                    &kind.values(&(0..trips).fold(original.clone(), |bytes, _| trip(&bytes))),
                )
            });
            let documented = [0.006, 0.05, 0.095][CODECS.iter().position(|&other| other == codec).unwrap()];
            assert!((0.6 * documented..1.1 * documented).contains(&once), "{codec} {kind:?} {head}: {once}");
            assert!(ten_times <= 1.25 * once, "{codec} {kind:?} {head}: {once}, then {ten_times}");
        }
    }
}

/// `docs/codes.md`, word for word. If this changes, so must the format's version.
#[test]
fn the_pools_bytes_mean_what_the_manual_says() {
    let (kind, slots, page_slots) = (TYPES[1], 6, 4);
    let bytes = kind.like_keys(slots * 128, &mut Rng::with_seed(5));
    let fifths = [3, 8, 13, 18, 24, 29, 35, 41, 47, 54, 61, 69, 78, 89, 103, 125];
    for (codec, magnitudes) in CODECS.into_iter().zip([&[][..], &fifths, &[6, 18, 31, 44, 58, 75, 96, 126]]) {
        let options = PoolOptions::new(slots).page_slots(page_slots).codec(codec);
        let (pool, loaded) = round_trip(Device::cpu(), options, kind, 128, &bytes);
        let (width, fifth_bytes) =
            (if magnitudes.is_empty() { 8 } else { 4 }, if magnitudes.len() == 16 { 8 } else { 0 });
        let (tiles, code_bytes, extra_bytes) = (2 * page_slots, 8 * width, fifth_bytes + 2);
        assert_eq!(pool.len(), 2 * (tiles * (code_bytes + extra_bytes) + 16));

        for (tile, found) in kind.values(&loaded).chunks(64).enumerate() {
            let page = &pool[tile / tiles * pool.len() / 2..];
            let (codes, extras) =
                (&page[tile % tiles * code_bytes..], &page[tiles * code_bytes + tile % tiles * extra_bytes..]);
            let level = |j: usize| {
                let nth = j % 32 * 2 + j / 32;
                let fifth = if fifth_bytes > 0 { extras[nth / 8] >> (nth % 8) & 1 } else { 0 };
                let code = usize::from(codes[nth * width / 8] >> (nth * width % 8) & 15 | fifth << 4);
                match magnitudes.len() {
                    0 => i32::from(codes[nth] as i8),
                    count => magnitudes[code % count] * if code < count { 1 } else { -1 },
                }
            };
            let sign = |bits: usize| (-1i32).pow(bits.count_ones());
            let scale =
                f32::from_bits(u32::from(u16::from_le_bytes([extras[fifth_bytes], extras[fifth_bytes + 1]])) << 15);
            for (i, found) in found.iter().enumerate() {
                let sum: i32 = (0..64).map(|j| level(j) * sign(i & j)).sum();
                let meant = f64::from(sign((i % 8) & (i / 8)) * sum) * f64::from(scale);
                assert!((found - meant).abs() <= meant.abs() / 2048.0, "{codec}: {found} is not {meant}");
            }
        }
    }
}

/// In order, a tile's values are alike; shuffled, they are of every size, and many tiles are not finite.
fn every_pattern(kind: Type, random: &mut Rng) -> Vec<u8> {
    let in_order = Vec::from_iter((0..=u16::MAX).take(if kind.bytes() == 2 { 1 << 16 } else { 1 << 10 }));
    let mut shuffled = in_order.clone();
    random.shuffle(&mut shuffled);
    let mut finite =
        Vec::from_iter(shuffled.iter().copied().filter(|&bits| kind.values(&kind.to_bytes([bits]))[0].is_finite()));
    finite.resize(in_order.len(), 0);
    kind.to_bytes([in_order, shuffled, finite].concat())
}

#[test]
fn every_pattern_keeps_its_kind_and_stays_near() {
    for (codec, kind) in codecs_and_types() {
        let bytes = every_pattern(kind, &mut Rng::with_seed(1));
        let options = PoolOptions::new(bytes.len() / kind.bytes() / 64).codec(codec);
        let found = round_trip(Device::cpu(), options, kind, 64, &bytes).1;
        for (original, found) in kind.values(&bytes).chunks(64).zip(kind.values(&found).chunks(64)) {
            let kind_of = |value: &f64| (!value.is_finite()).then(|| value.to_string());
            assert!(original.iter().map(kind_of).eq(found.iter().map(kind_of)), "{codec} {kind:?}: {original:?}");
            if original.iter().all(|value| value.is_finite()) && original.iter().any(|value| value.abs() > 1e-33) {
                assert!(error(original, found) < 0.4, "{codec} {kind:?}: {original:?} became {found:?}");
            }
        }
    }
}

/// Each pairing compiles two kernels, so each codec, type and size of tile comes up with some of the others.
#[test]
fn a_gpu_gives_the_bytes_of_the_cpu_for_every_pattern() {
    let Some(gpu) = gpu() else { return };
    let codecs = [Codec::Lossy4, Codec::Lossy8, Codec::Lossy5, Codec::Lossy4, Codec::Lossy4, Codec::Lossy5];
    for ((kind, codec), head) in TYPES.into_iter().zip(codecs).zip([64, 32, 64, 32, 16, 16]) {
        let random = &mut Rng::with_seed(2);
        let bytes = [every_pattern(kind, random), kind.like_keys(4096, random)].concat();
        let options = PoolOptions::new(bytes.len() / kind.bytes() / head).codec(codec).carrier(Carrier::Kernel);
        let [expected, found] =
            [Device::cpu(), gpu].map(|device| round_trip(device, options.clone(), kind, head, &bytes));
        assert!(found.0 == expected.0, "the pools differ: {codec} {kind:?}");
        assert!(found.1 == expected.1, "the loads differ: {codec} {kind:?}");
    }
}

const SLOTS: usize = 30;

/// Buffers of several kinds, the same on any device, with the fields of each.
fn mixed_cache(stream: &Stream, seed: u64) -> (Vec<Shadowed>, Vec<Vec<Rows>>) {
    let (random, dense) = (&mut Rng::with_seed(seed), |width| Shape::strided(SLOTS, width, width));
    let by_head =
        Shape { segments: 4, segment_bytes: 160, segment_stride: 800, page_slots: 5, page_stride: 3200, ..dense(160) };
    let kinds = [
        (dense(128), "64 bfloat16"),
        (dense(1152), "576 bfloat16"),
        (Shape::strided(SLOTS, 512, 528), "128 bfloat16"),
        (by_head, "80 bfloat16"),
        (dense(2 * 272), "64 bfloat16, 16 bytes, 64 bfloat16"),
        (dense(132), "bytes"),
        (dense(7), "bytes"),
        (Shape { offset: 2, ..dense(128) }, "64 bfloat16"),
    ];
    let chosen: Vec<_> = (0..2 + seed % 17).map(|_| kinds[random.usize(..kinds.len())]).collect();
    let cache: Vec<_> = chosen.iter().map(|&(shape, _)| Shadowed::new(stream, Memory::Device, shape, random)).collect();
    let rows = cache.iter().zip(chosen).map(|(buffer, (_, fields))| buffer.rows.clone().made_of(fields).unwrap());
    let layers = Vec::from_iter(rows).chunks(2).map(<[Rows]>::to_vec).collect();
    (cache, layers)
}

/// Saves and loads at random, and returns the pool's bytes and the cache's after each step.
fn history(device: Device, seed: u64) -> Vec<Vec<u8>> {
    let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(seed));
    let (cache, layers) = mixed_cache(&stream, seed);
    let options = PoolOptions::new(41).codec(CODECS[1 + seed as usize % 2]).page_slots([1, 3, 4, 8][random.usize(..4)]);
    let pool = HostPool::new(&layers, &any_carrier(options, random).piece_bytes([8192, 1 << 20][random.usize(..2)]));
    let (pool, mut states) = (pool.unwrap(), Vec::new());
    for step in 0..6 {
        let (count, run) = (random.usize(..=SLOTS), [1, 8, 24][random.usize(..3)]);
        let (slots, host) = (pick(random, SLOTS, count, 4), pick(random, 41, count, run));
        let chosen: Vec<_> = (0..layers.len()).filter(|_| step < 2 || random.usize(..4) > 0).collect();
        let [slots, host] = [&slots, &host].map(|slots| any_form(&stream, slots, random));
        let send = if step % 2 == 0 { HostPool::save_layers } else { HostPool::load_layers };
        send(&pool, slots, host, chosen, &stream).unwrap().synchronize().unwrap();
        states.push(pool_bytes(&pool, &stream));
        states.extend(cache.iter().map(|buffer| stream.read::<u8>(buffer.rows.buffer()).unwrap()));
    }
    states
}

#[test]
fn any_sequence_of_saves_and_loads_leaves_on_a_gpu_what_it_leaves_on_the_cpu() {
    let Some(gpu) = gpu() else { return };
    for seed in 0..24 {
        let wrong =
            history(gpu, seed).into_iter().zip(history(Device::cpu(), seed)).position(|(found, cpu)| found != cpu);
        assert_eq!(wrong, None, "seed {seed}");
    }
}

#[test]
fn a_row_comes_back_the_same_whatever_its_slot_its_page_and_its_neighbours() {
    let stream = Stream::new(Device::cpu()).unwrap();
    for seed in 0..40 {
        let (random, codec) = (&mut Rng::with_seed(seed), CODECS[seed as usize % 3]);
        let (mut cache, layers) = mixed_cache(&stream, seed);
        let pool = HostPool::new(&layers, &PoolOptions::new(41).codec(codec).page_slots(random.usize(1..9))).unwrap();
        let (from, host, to) = (pick(random, SLOTS, 20, 3), pick(random, 41, 20, 2), pick(random, SLOTS, 20, 1));
        pool.save(&from, &host, &stream).unwrap();
        pool.load(&to, &host, &stream).unwrap();

        let (twins, twin_layers) = mixed_cache(&stream, seed);
        for ((buffer, mut twin), rows) in cache.iter_mut().zip(twins).zip(twin_layers.concat()) {
            let alone = HostPool::new(&[[rows]], &PoolOptions::new(1).codec(codec)).unwrap();
            for &slot in &from {
                alone.save(&[slot], &[0], &stream).and_then(|_| alone.load(&[slot], &[0], &stream)).unwrap();
            }
            twin.expected = stream.read(twin.rows.buffer()).unwrap();
            buffer.expect_copy(&to, &twin, &from);
            buffer.check(&stream, seed);
        }
    }
}

#[test]
fn only_the_fields_of_values_change_and_a_nan_harms_no_other_token() {
    let (e4m3, bf16, random) = (TYPES[2], TYPES[0], &mut Rng::with_seed(3));
    let mut token = || [e4m3.like_keys(512, random), Vec::from_iter(1..=16), bf16.like_keys(64, random)].concat();
    // A block of four tokens as one row. The third is zeros, and the last has a NaN and an infinity.
    let mut tokens = [token(), token(), vec![0; 656], token()];
    (tokens[3][5], tokens[3][530], tokens[3][531]) = (0x7f, 0x80, 0xff);
    for device in devices() {
        let stream = Stream::new(device).unwrap();
        let rows = Rows::dense(on_device(&stream, &tokens.concat()), 4 * 656).unwrap();
        let rows = rows.made_of("512 float8_e4m3fn, 16 bytes, 64 bfloat16").unwrap();
        let pool = HostPool::new(&[[rows.clone()]], &PoolOptions::new(1).codec(Codec::Lossy5)).unwrap();
        pool.save(&[0], &[0], &stream).unwrap();
        stream.fill(rows.buffer(), 0x55).unwrap();
        let load = pool.load(&[0], &[0], &stream).unwrap();
        let found = stream.read::<u8>(rows.buffer()).unwrap();
        let found = Vec::from_iter(found.chunks(656));

        for (token, found) in tokens.iter().zip(&found).take(2) {
            assert!((0.02..0.06).contains(&error(&e4m3.values(&token[..512]), &e4m3.values(&found[..512]))));
            assert!((0.02..0.07).contains(&error(&bf16.values(&token[528..]), &bf16.values(&found[528..]))));
        }
        assert!(tokens.iter().zip(&found).all(|(token, found)| token[512..528] == found[512..528]));
        assert_eq!((found[2], found[3][5], &found[3][530..532]), (&[0; 656][..], 0x7f, &[0x80, 0xff][..]));
        assert_eq!((load.bytes(), load.link_bytes()), (4 * 656, Ok(Some(4 * (9 * 42 + 16)))));
    }
}

#[test]
fn a_bad_index_moves_nothing_and_damaged_bytes_stay_in_their_rows() {
    let Some(gpu) = gpu() else { return };
    for carrier in [Carrier::Kernel, Carrier::CopyEngine] {
        let (stream, random) = (Stream::new(gpu).unwrap(), &mut Rng::with_seed(4));
        let mut cache = Shadowed::new(&stream, Memory::Device, Shape::strided(8, 256, 272), random);
        let options = PoolOptions::new(8).page_slots(4).codec(Codec::Lossy5).carrier(carrier);
        let pool = HostPool::new(&[[cache.rows.clone().holding("bfloat16", &[128])]], &options).unwrap();
        // All but each page's room for a checksum, which a copy may clear.
        let mut damage = vec![0; pool.bytes()];
        damage.chunks_mut(pool.bytes() / 2).for_each(|page| random.fill(&mut page[..4 * 84]));
        stream.write(pool.memory().unwrap(), &damage).unwrap();

        let save = pool.save(on_gpu(&stream, &[8, -1, 1 << 40, 99]), &all(4), &stream).unwrap();
        assert!(save.synchronize().is_err() && save.carrier() == carrier);
        assert!(pool_bytes(&pool, &stream) == damage);

        assert!(pool.load(on_gpu(&stream, &[8, 2, -1, 5]), &all(4), &stream).unwrap().synchronize().is_err());
        let found = stream.read::<u8>(cache.rows.buffer()).unwrap();
        for slot in [2, 5] {
            let row = &found[slot * 272..][..256];
            assert_ne!(row, cache.row(slot as i64));
            cache.expect_row(slot as i64, row);
        }
        cache.check(&stream, carrier);
    }
}

#[test]
fn every_benchmarked_shape_holds_the_promised_tokens() {
    let memory = Device::cpu().allocate(1 << 20).unwrap();
    // Layers, buffers in each, heads and their width, and the slots of a page.
    for (layers, buffers, heads, head, page) in [
        (32, 2, 8, 128, 64),
        (32, 2, 8, 128, 1),
        (80, 2, 1, 128, 1),
        (36, 2, 1, 64, 64),
        (36, 2, 1, 64, 1),
        (61, 1, 1, 576, 64),
    ] {
        for (kind, least) in [(TYPES[0], [1.9, 2.95, 3.65]), (TYPES[2], [0.99, 1.48, 1.82])] {
            let rows = |n| {
                let layout = RowLayout::new(1, heads * head * kind.bytes()).offset(n * 4096);
                Rows::new(memory.clone(), layout).unwrap().holding(kind.name, &[heads, head])
            };
            let cache = Vec::from_iter((0..layers * buffers).map(rows));
            let (cache, options) = (Vec::from_iter(cache.chunks(buffers)), PoolOptions::new(0).page_slots(page));
            let slots = |options: &PoolOptions| HostPool::slots_for(&cache, 1 << 36, options).unwrap() as f64;
            for (codec, least) in CODECS.into_iter().zip(least) {
                let ratio = slots(&options.clone().codec(codec)) / slots(&options);
                assert!(ratio >= least, "{codec}, {layers} layers of {kind:?} in pages of {page}: {ratio}");
            }
        }
    }
}

#[test]
fn bad_fields_and_options_are_refused_by_name() {
    let rows = Rows::dense(Device::cpu().allocate(256).unwrap(), 256).unwrap();
    for (fields, cause) in [
        ("", "expected a count from 1 and a type"),
        ("0 bytes", "expected a count from 1"),
        ("64 bfloat16,", "expected a count from 1"),
        ("64 float32", "found \"float32\""),
        ("80 bfloat16", "takes 160 bytes, which do not divide a row of 256"),
        ("18446744073709551615 float16", "do not divide"),
        (&["1 bytes"; 256].join(","), "more than 64"),
    ] {
        let error = rows.clone().made_of(fields).unwrap_err().to_string();
        assert!(error.contains("fields") && error.contains(cause), "{error}");
    }
    let refusal = |options: PoolOptions| HostPool::new(&[[rows.clone()]], &options.codec(Codec::Lossy4)).unwrap_err();
    assert!(refusal(PoolOptions::new(1).packed(true)).to_string().contains("a packed pool cannot have one"));
    assert!(refusal(PoolOptions::over(vec![vec![rows.clone()]])).to_string().contains("codec"));
    assert!("lossy".parse::<Codec>().unwrap_err().to_string().contains("\"lossy4\""));
}
