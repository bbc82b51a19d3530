//! An exact pool gives back every bit, keeps a model's values in less memory, and finds room for any others.

mod common;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use common::{Memory, Shadowed, Shape, any_carrier, any_form, on_gpu, pick};
use fastrand::Rng;
use longshore_kv::{Carrier, Codec, HostPool, PoolOptions, RowLayout, Rows};
use longshore_runtime::internal::interrupt;
use longshore_runtime::{Device, Stream};
use longshore_testing::{alone, child, devices, gpu, in_fork, is_child};

fn exact(slots: usize) -> PoolOptions {
    PoolOptions::new(slots).codec(Codec::Exact)
}

fn all(count: usize) -> Vec<i64> {
    (0..count as i64).collect()
}

/// Bell-shaped.
fn like_a_models(count: usize, random: &mut Rng) -> Vec<u16> {
    (0..count).map(|_| (((0..12).map(|_| random.f32()).sum::<f32>() - 6.0).to_bits() >> 16) as u16).collect()
}

fn random_bits(count: usize, random: &mut Rng) -> Vec<u16> {
    (0..count).map(|_| random.u16(..)).collect()
}

/// Runs of a model's values at any scale, of zeros, of random bits, and of exponents that are spread ever wider.
fn of_every_kind(count: usize, random: &mut Rng) -> Vec<u16> {
    let mut values = Vec::new();
    while values.len() < count {
        let (len, shift, spread) = (random.usize(1..400), random.u16(..256) << 7, random.u16(1..24));
        values.extend(match random.usize(..8) {
            0 => vec![0; len],
            1 => random_bits(len, random),
            2 => like_a_models(len, random).iter().map(|value| value.wrapping_add(shift)).collect(),
            3 => like_a_models(len, random)
                .iter()
                .map(|&value| if random.bool() { value } else { value & 0x8001 })
                .collect(),
            4 => (0..len).map(|_| random.u16(..) & 0x807f | (118 + random.u16(..spread)) << 7).collect(),
            _ => like_a_models(len, random),
        });
    }
    values.truncate(count);
    values
}

struct OneBuffer {
    stream: Stream,
    rows: Rows,
    pool: HostPool,
}

impl OneBuffer {
    fn new(device: Device, slots: usize, tiles: usize, options: &PoolOptions) -> Self {
        let rows = Rows::dense(device.allocate(slots * tiles * 128).unwrap(), tiles * 128).unwrap().holding_bf16();
        Self { stream: Stream::new(device).unwrap(), pool: HostPool::new(&[[rows.clone()]], options).unwrap(), rows }
    }

    /// Returns the bytes that crossed the link.
    fn save(&self, values: &[u16], host: &[i64]) -> u64 {
        self.stream.write(self.rows.buffer(), values).unwrap();
        let save = self.pool.save(&all(host.len()), host, &self.stream).unwrap();
        save.synchronize().and_then(|()| save.link_bytes()).unwrap().unwrap()
    }

    fn load(&self, host: &[i64]) -> Vec<u16> {
        self.stream.fill(self.rows.buffer(), 0x55).unwrap();
        self.pool.load(&all(host.len()), host, &self.stream).unwrap();
        self.stream.read(self.rows.buffer()).unwrap()
    }
}

#[test]
fn every_bit_pattern_comes_back_among_any_neighbours() {
    let random = &mut Rng::with_seed(1);
    let (ascending, mut shuffled) = (Vec::from_iter(0..=u16::MAX), Vec::from_iter(0..=u16::MAX));
    random.shuffle(&mut shuffled);
    // Each exponent as a stranger among a model's values, with zeros and without.
    let mut strangers = like_a_models(1 << 16, random);
    for (n, tile) in strangers.chunks_mut(64).enumerate() {
        tile[..n / 256 * 2].fill(0);
        tile[random.usize(8..64)] = random.u16(..) & 0x807f | (n as u16 % 256) << 7;
    }
    for device in devices() {
        let one = OneBuffer::new(device, 64, 16, &exact(64));
        assert!(one.load(&all(64)).iter().all(|&value| value == 0));
        for values in [&ascending, &shuffled, &strangers] {
            one.save(values, &all(64));
            assert!(one.load(&all(64)) == *values, "{device}");
        }
    }
}

/// `docs/codes.md`, word for word. If this changes, so must the format's version.
fn decode_as_the_manual_says(codes: &[u8], stream: &[u8], tiles: usize) -> Vec<u16> {
    let bit = |bytes: &[u8], n: usize| bytes[n / 8] >> (n % 8) & 1;
    let is_wide = |value: usize| stream[value / 64] % 64 == 63;
    let first = |value: usize| {
        let planes = &codes[64 * tiles + value / 32 * 8..];
        bit(planes, value % 32) + 2 * bit(planes, 32 + value % 32)
    };
    let (mut digits, mut position) = (Vec::from_iter((0..64 * tiles).map(|value| vec![first(value)])), 8 * tiles);
    for _ in 1..4 {
        let going_on =
            Vec::from_iter((0..64 * tiles).filter(|&value| is_wide(value) || digits[value].last() == Some(&3)));
        for (nth, &value) in going_on.iter().enumerate() {
            digits[value].push(bit(stream, position + nth) + 2 * bit(stream, position + going_on.len() + nth));
        }
        position += 2 * going_on.len();
    }

    let mut values = vec![0; 64 * tiles];
    for (value, digits) in digits.iter().enumerate() {
        let (header, level, last) = (stream[value / 64], digits.len() - 1, digits[digits.len() - 1] as usize);
        let exponent = if is_wide(value) {
            digits.iter().rev().fold(0, |exponent, digit| exponent << 2 | digit)
        } else if last == 3 {
            position += 8;
            (0..8).map(|n| bit(stream, position - 8 + n) << n).sum()
        } else {
            match ([[6, 7, 8], [4, 5, 9], [2, 3, 10], [0, 1, 11]][level][last], header & 64 == 0) {
                (6, true) => 0,
                (rank, has_zeros) => 90 + header % 64 + rank + u8::from(has_zeros && rank < 6),
            }
        };
        let byte = u16::from(codes[value % 32 / 16 * 32 * tiles + value / 32 * 16 + value % 16]);
        let group = value % 32 / 8 * 2 + value % 64 / 32;
        values[value / 64 * 64 + 8 * group + value % 8] = (byte & 0x80) << 8 | u16::from(exponent) << 7 | byte & 0x7f;
    }
    values
}

#[test]
fn exported_cells_mean_what_the_manual_says() {
    for (seed, tiles) in (0..60).zip([1, 2, 3, 9, 16].into_iter().cycle()) {
        let (one, values) =
            (OneBuffer::new(Device::cpu(), 1, tiles, &exact(1)), of_every_kind(64 * tiles, &mut Rng::with_seed(seed)));
        let (link_bytes, extra_bytes) = (one.save(&values, &[0]) as usize, (10 * tiles).next_multiple_of(4));
        let exported = one.pool.export_slots(&[0], &one.stream).unwrap();
        let (codes, rest) = exported[exported.len() - 16 - link_bytes..][..link_bytes].split_at(80 * tiles);
        let (extras, blocks) = rest.split_at(extra_bytes);
        let count = extras[..tiles].iter().filter(|&&header| header >= 128).count();
        assert_eq!(blocks.len(), 64 * count);
        let stream = [&extras[..extra_bytes - 4 * count], blocks].concat();
        assert!(decode_as_the_manual_says(codes, &stream, tiles) == values, "seed {seed}");
    }
}

const SLOTS: usize = 24;

/// Saves and loads at random, checks the cache after each step, and returns the exported pool.
fn history(device: Device, seed: u64) -> Vec<u8> {
    let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(seed));
    let dense = |bytes| Shape::strided(SLOTS, bytes, bytes);
    let heads_apart = Shape { segments: 3, segment_bytes: 384, segment_stride: SLOTS * 384, ..dense(384) };
    let kinds = [
        (dense(2048), "128 bfloat16"),
        (dense(4096), "128 bfloat16"),
        (Shape::strided(SLOTS, 1152, 1280), "576 bfloat16"),
        (heads_apart, "192 bfloat16"),
        (dense(160), "80 bfloat16"),
        (dense(656), "512 float8_e4m3fn, 16 bytes, 64 bfloat16"),
        (dense(7), "bytes"),
    ];
    let chosen = Vec::from_iter((0..2 + seed % 9).map(|_| kinds[random.usize(..kinds.len())]));
    let mut cache =
        Vec::from_iter(chosen.iter().map(|&(shape, _)| Shadowed::new(&stream, Memory::Device, shape, random)));
    let rows = cache.iter().zip(chosen).map(|(buffer, (_, fields))| [buffer.rows.clone().made_of(fields).unwrap()]);
    let options = any_carrier(exact(41).page_slots([1, 3, 4, 8][random.usize(..4)]), random);
    let pool = HostPool::new(&Vec::from_iter(rows), &options.piece_bytes([8192, 1 << 20][random.usize(..2)])).unwrap();

    let mut saved = HashMap::new();
    for step in 0..6 {
        let (count, run) = (random.usize(..=SLOTS), [1, 8, 24][random.usize(..3)]);
        let (slots, host) = (pick(random, SLOTS, count, 4), pick(random, 41, count, run));
        let layers = Vec::from_iter((0..cache.len()).filter(|_| step < 2 || random.usize(..4) > 0));
        for &layer in &layers {
            let buffer = &mut cache[layer];
            if step % 2 == 0 {
                let len = buffer.expected.len();
                buffer.expected = bytemuck::cast_slice(&of_every_kind(len.div_ceil(2), random))[..len].to_vec();
                stream.write(buffer.rows.buffer(), &buffer.expected).unwrap();
                saved.extend(slots.iter().zip(&host).map(|(&from, &to)| ((layer, to), buffer.row(from))));
                continue;
            }
            let zeros = vec![0; buffer.shape.row_bytes()];
            slots
                .iter()
                .zip(&host)
                .for_each(|(&to, &from)| buffer.expect_row(to, saved.get(&(layer, from)).unwrap_or(&zeros)));
        }
        let [slots, host] = [&slots, &host].map(|slots| any_form(&stream, slots, random));
        let send = if step % 2 == 0 { HostPool::save_layers } else { HostPool::load_layers };
        send(&pool, slots, host, layers, &stream).unwrap().synchronize().unwrap();
        cache.iter().for_each(|buffer| buffer.check(&stream, (seed, step)));
    }
    pool.export_slots(&all(41), &stream).unwrap()
}

#[test]
fn any_sequence_of_saves_and_loads_is_right_and_codes_the_same_on_every_device() {
    for seed in 0..16 {
        let on_cpu = history(Device::cpu(), seed);
        assert!(gpu().is_none_or(|gpu| history(gpu, seed) == on_cpu), "seed {seed}");
    }
}

#[test]
fn a_models_values_and_runs_of_zeros_hardly_touch_the_reserve() {
    let (one, random) = (OneBuffer::new(Device::cpu(), 1024, 16, &exact(1024)), &mut Rng::with_seed(2));
    let (bytes, mut values) = (one.pool.bytes(), like_a_models(1 << 20, random));
    assert!(bytes as f64 * 1.4 <= f64::from(2 << 20));
    assert!(one.save(&values, &all(1024)) <= 1024 * 1440 + 10 * 64);
    values.chunks_mut(200).for_each(|run| run[..random.usize(..200)].fill(0));
    assert!(one.save(&values, &all(1024)) <= 1024 * 1440 + 10 * 64);
    assert_eq!(one.pool.bytes(), bytes);
}

#[test]
fn random_bits_make_the_reserve_grow_to_its_bound_and_overwriting_leaks_nothing() {
    for device in devices() {
        let (slots, random) = (if device.is_cpu() { 512 } else { 64 }, &mut Rng::with_seed(3));
        let (one, mut held, mut sizes) =
            (OneBuffer::new(device, 4, 16, &exact(slots)), vec![0; slots * 1024], Vec::new());
        for _ in 0..if device.is_cpu() { 12 } else { 4 } {
            for host in pick(random, slots, slots, 1).chunks(4) {
                let values = random_bits(4 * 1024, random);
                assert_eq!(one.save(&values, host), 4 * (1440 + 11 * 64));
                host.iter()
                    .zip(values.chunks(1024))
                    .for_each(|(&slot, row)| held[slot as usize * 1024..][..1024].copy_from_slice(row));
            }
            sizes.push(one.pool.bytes());
        }
        assert!(all(slots).chunks(4).flat_map(|host| one.load(host)).eq(held), "{device}");
        assert!(sizes.iter().all(|&bytes| bytes as f64 <= 1.25 * (slots * 2048) as f64), "{device}: {sizes:?}");
    }
}

#[test]
fn a_reserve_that_many_cores_sweep_gives_out_no_block_that_is_in_use() {
    let (random, rows) = (&mut Rng::with_seed(4), 256);
    let one = OneBuffer::new(Device::cpu(), rows, 16, &exact(1 << 17));
    let (kept, first_bytes) = (random_bits(rows * 1024, random), one.pool.bytes());
    one.save(&kept, &all(rows));
    // Together these take every block more than once.
    let (noise, others) = (random_bits(rows * 1024, random), Vec::from_iter(rows as i64..2 * rows as i64));
    for _ in 0..40 {
        one.save(&noise, &others);
    }
    assert!(one.load(&all(rows)) == kept && one.load(&others) == noise);
    assert_eq!(one.pool.bytes(), first_bytes);
}

#[test]
fn saves_on_two_streams_that_wait_for_nothing_never_share_a_block() {
    let Some(gpu) = gpu() else { return };
    let (one, values) = (OneBuffer::new(gpu, 48, 1, &exact(4096)), of_every_kind(48 * 64, &mut Rng::with_seed(4)));
    one.stream.write(one.rows.buffer(), &values).unwrap();
    let streams = [Stream::new(gpu).unwrap(), Stream::new(gpu).unwrap()];
    for round in 0..8 {
        for (slot, stream) in (0..48).zip(streams.iter().cycle()) {
            one.pool.save(&[slot], &[48 * (round % 2) + slot], stream).unwrap();
        }
    }
    one.pool.synchronize().unwrap();
    assert!(one.load(&all(48)) == values && one.load(&all(96)[48..]) == values);
}

#[test]
fn exported_overflow_enters_a_pool_of_any_size_on_any_device() {
    let (values, from) =
        (random_bits(40 * 9 * 64, &mut Rng::with_seed(5)), OneBuffer::new(Device::cpu(), 40, 9, &exact(40)));
    from.save(&values, &all(40));
    let exported = from.pool.export_slots(&all(40), &from.stream).unwrap();
    for device in devices() {
        let (to, slots) = (OneBuffer::new(device, 40, 9, &exact(100).page_slots(4)), &all(100)[30..70]);
        to.pool.import_slots(slots, &exported, &to.stream).unwrap();
        to.save(&values.iter().map(|value| !value).collect::<Vec<_>>(), &all(30));
        assert!(to.load(slots) == values && to.pool.export_slots(slots, &to.stream).unwrap() == exported, "{device}");
    }
}

#[test]
fn a_bad_index_moves_nothing_and_damaged_bytes_stay_in_their_rows() {
    let carriers = |device: Device| [Carrier::Kernel, Carrier::CopyEngine].map(|carrier| (device, carrier));
    for (device, carrier) in devices().into_iter().flat_map(carriers) {
        let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(6));
        let mut cache = Shadowed::new(&stream, Memory::Device, Shape::strided(8, 2048, 2064), random);
        let pool =
            HostPool::new(&[[cache.rows.clone().holding_bf16()]], &exact(8).page_slots(4).carrier(carrier)).unwrap();
        pool.save(&all(8), &all(8), &stream).unwrap();
        let (memory, saved) = (pool.memory().unwrap(), pool.export_slots(&all(8), &stream).unwrap());
        if !device.is_cpu() {
            let save = pool.save(on_gpu(&stream, &[8, -1, 1 << 40, 99]), &all(4), &stream).unwrap();
            assert!(save.synchronize().is_err() && save.carrier() == carrier);
            assert!(pool.export_slots(&all(8), &stream).unwrap() == saved);
        }

        // Every digit says that there is another; names that are blocks; and any bytes.
        let small = Vec::from_iter((0..memory.len()).map(|n| if n % 4 == 0 { 0x80 | random.u8(..) } else { 0 }));
        let any = Vec::from_iter((0..memory.len()).map(|_| random.u8(..)));
        for damage in [vec![0xff; memory.len()], vec![0xfe; memory.len()], small, any] {
            stream.write(memory, &damage).unwrap();
            pool.load(&[2, 5], &[7, 0], &stream).unwrap().synchronize().unwrap();
            let found = stream.read::<u8>(cache.rows.buffer()).unwrap();
            [2, 5].into_iter().for_each(|slot| cache.expect_row(slot, &found[slot as usize * 2064..][..2048]));
            cache.check(&stream, carrier);
            pool.export_slots(&all(8), &stream).unwrap();
        }
        pool.save(&all(8), &all(8), &stream).unwrap();
        pool.load(&[0, 1], &[7, 6], &stream).unwrap();
        [(0, cache.row(7)), (1, cache.row(6))].iter().for_each(|(slot, row)| cache.expect_row(*slot, row));
        cache.check(&stream, carrier);
    }
}

/// Each rank overwrites its own slots with random bits, at the same time as the others, and is then killed.
#[test]
fn what_ranks_have_put_in_a_shared_reserve_outlives_them() {
    const RANKS: usize = 3;
    let values = |rank: usize, round: usize| random_bits(8 * 1024, &mut Rng::with_seed((100 * rank + round) as u64));
    let slots = |rank: usize| all(8 * rank + 8).split_off(8 * rank);
    let open = |device, name: &str| OneBuffer::new(device, 8, 16, &exact(8 * RANKS).name(name));
    if is_child() {
        let [rank, device, name] = ["RANK", "DEVICE", "POOL"].map(|name| std::env::var(name).unwrap());
        let (rank, one) = (rank.parse().unwrap(), open(device.parse().unwrap(), &name));
        (0..=20).for_each(|round| _ = one.save(&values(rank, round), &slots(rank)));
        println!("saved");
        let _ = std::io::stdin().lines().next();
        return;
    }

    let (name, best) = (format!("exact ranks {}", std::process::id()), gpu().unwrap_or_else(Device::cpu));
    let early = open(best, &name);
    let ranks = Vec::from_iter((0..RANKS).map(|rank| {
        let device = if rank == 0 { best } else { Device::cpu() };
        let variables = [("RANK", rank.to_string()), ("DEVICE", device.to_string()), ("POOL", name.clone())];
        child().envs(variables).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
    }));
    for mut rank in ranks {
        assert!(BufReader::new(rank.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap().ends_with("saved")));
        rank.kill().and_then(|()| rank.wait()).unwrap();
    }
    assert!((0..RANKS).all(|rank| early.load(&slots(rank)) == values(rank, 20)));
    early.save(&values(0, 21), &slots(0));
    assert!((0..RANKS).all(|rank| early.load(&slots(rank)) == values(rank, if rank == 0 { 21 } else { 20 })));
}

#[test]
fn users_that_fall_idle_after_large_saves_keep_little_from_the_others() {
    let (options, random) = (exact(256).name(format!("exact idle {}", std::process::id())), &mut Rng::with_seed(7));
    let users = Vec::from_iter((0..12).map(|_| OneBuffer::new(Device::cpu(), 256, 16, &options)));
    for user in &users {
        let values = random_bits(256 * 1024, random);
        user.save(&values, &all(256));
        assert!(users[0].load(&all(256)) == values);
    }
    assert!(users[0].pool.bytes() as f64 <= 1.7 * f64::from(256 * 2048), "{}", users[0].pool.bytes());
}

#[test]
fn forked_children_that_never_close_a_shared_pool_keep_none_of_its_reserve() {
    alone(&[], || {
        let one = OneBuffer::new(Device::cpu(), 1, 16, &exact(512).name(format!("exact forks {}", std::process::id())));
        let bytes = one.pool.bytes();
        for seed in 0..20 {
            let values = random_bits(1024, &mut Rng::with_seed(seed));
            assert!(in_fork(|| one.save(&values, &[3]) > 1440) && one.load(&[3]) == values);
        }
        assert_eq!(one.pool.bytes(), bytes);
    });
}

#[test]
fn rows_that_change_under_a_measured_save_fail_it_and_cost_no_other_its_blocks() {
    // Growth asks whether it is interrupted, and comes between measuring and saving.
    thread_local!(static CHANGE: RefCell<Option<(Stream, Rows)>> = const { RefCell::new(None) });
    fn change_the_rows() -> bool {
        if let Some((stream, rows)) =
            CHANGE.with_borrow_mut(|change| change.take_if(|(stream, _)| stream.is_idle().unwrap()))
        {
            stream.write(rows.buffer(), &random_bits(64 * 1024, &mut Rng::with_seed(9))).unwrap();
        }
        false
    }
    for device in devices() {
        let (one, mut values) =
            (OneBuffer::new(device, 64, 16, &exact(128)), random_bits(16 * 1024, &mut Rng::with_seed(8)));
        values.resize(64 * 1024, 0);
        one.stream.write(one.rows.buffer(), &values).unwrap();
        CHANGE.set(Some((one.stream.clone(), one.rows.clone())));
        let save = interrupt::listening(change_the_rows, || one.pool.save(&all(64), &all(64), &one.stream));
        let error = save.and_then(|save| save.synchronize()).unwrap_err();
        assert!(error.to_string().contains("rows changed"), "{device}: {error}");

        let values = random_bits(64 * 1024, &mut Rng::with_seed(10));
        for count in [1, 64] {
            one.save(&values, &all(128)[64..64 + count]);
            assert!(one.load(&all(128)[64..64 + count])[..count * 1024] == values[..count * 1024], "{device}");
        }
    }
}

#[test]
fn every_benchmarked_shape_holds_the_promised_tokens() {
    let memory = Device::cpu().allocate(1 << 20).unwrap();
    // Layers, buffers in each, their width, the slots of a page, and the ratio.
    for (layers, buffers, values, page, least) in [
        (32, 2, 8 * 128, 64, 1.4),
        (32, 2, 8 * 128, 1, 1.4),
        (32, 2, 8 * 80, 16, 1.4),
        (30, 2, 3 * 64, 16, 1.4),
        (80, 2, 128, 1, 1.4),
        (61, 1, 576, 64, 1.4),
        (36, 2, 64, 64, 1.36),
    ] {
        let rows =
            |n| Rows::new(memory.clone(), RowLayout::new(1, 2 * values).offset(n * 4096)).unwrap().holding_bf16();
        let cache = Vec::from_iter((0..layers * buffers).map(rows));
        let (cache, options) = (Vec::from_iter(cache.chunks(buffers)), PoolOptions::new(0).page_slots(page));
        let slots = |options: &PoolOptions| HostPool::slots_for(&cache, 1 << 36, options).unwrap() as f64;
        let ratio = slots(&options.clone().codec(Codec::Exact)) / slots(&options);
        assert!(ratio >= least, "{layers} layers of {values} values in pages of {page}: {ratio}");
    }
}
