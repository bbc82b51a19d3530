//! Every code by every carrier, within one registration and across many.

use fastrand::Rng;
use longshore_runtime::internal::{ONE_PIECE, pieces, registered};

use super::{Outcome, Trial};
use crate::command::slots::{on_device, random_pages};
use crate::kv::{Carrier, Codec, HostPool, Layout, PoolOptions, Rows, copy_rows};
use crate::{Buffer, Device, Result, Stream};

const LAYERS: usize = 2;
const PAGE_SLOTS: usize = 16;
/// Rows do not divide it, so some lie in two registrations.
const PIECE_BYTES: usize = 64 << 10;
const CARRIERS: [Carrier; 2] = [Carrier::Kernel, Carrier::CopyEngine];

/// What one buffer of each layer has in a row.
#[derive(Clone, Copy)]
enum Row {
    Bf16(usize),
    Fp8(usize),
    Bytes(usize),
}

const VALUES: &[Row] = &[Row::Bf16(576), Row::Fp8(128)];
/// Each takes narrower accesses than the one before.
const ODD_WIDTHS: &[Row] = &[Row::Bytes(656), Row::Bytes(136), Row::Bytes(132), Row::Bytes(66), Row::Bytes(33)];

/// Each moves so many pages, of twice as many.
pub fn trials(gpu: Device, pages: usize) -> Vec<Trial> {
    // The driver's own memory is one piece, and cannot be shared. If there is none at all, the trials will say why.
    let probe = registered(gpu, "len", 2 * PIECE_BYTES, PIECE_BYTES, &|_| ()).and_then(|memory| pieces(&memory, gpu));
    let obstacle = probe.is_ok_and(|pieces| pieces.len() == 1).then_some("pools have the driver's memory");
    let plain = PoolOptions::new(2 * pages * PAGE_SLOTS).page_slots(PAGE_SLOTS).on_warning(|_| ());
    let mut pools = vec![
        ("plain".into(), plain.clone()),
        ("layer_first".into(), plain.clone().layout(Layout::LayerFirst)),
        ("page_major".into(), plain.clone().layout(Layout::PageMajor)),
        ("packed".to_string(), plain.clone().packed(true)),
    ];
    pools.extend(Codec::all().map(|codec| (codec.to_string(), plain.clone().codec(codec))));

    let mut trials = vec![Trial::new("copy_rows", move |stream| copy_on_device(stream, pages))];
    for (code, options) in pools {
        for carrier in CARRIERS {
            for (suffix, piece_bytes, obstacle) in
                [("", ONE_PIECE, None), (", across registrations", PIECE_BYTES, obstacle)]
            {
                let options = options.clone().carrier(carrier).piece_bytes(piece_bytes);
                let run = move |stream: &Stream| round_trip(stream, pages, |_| Ok(options.clone()));
                trials.push(Trial::new(format!("{code} pool by {carrier}{suffix}"), run).unless(obstacle));
            }
        }
    }
    trials.extend(CARRIERS.map(|carrier| {
        Trial::new(format!("engine's memory by {carrier}, across registrations"), move |stream| {
            let options = |cache: &[Vec<Rows>]| Ok(PoolOptions::over(engines_memory(stream, cache)?).carrier(carrier));
            round_trip(stream, pages, options)
        })
        .unless(obstacle)
    }));
    let named = move |stream: &Stream| plain.clone().name(format!("check {} {}", stream.device(), std::process::id()));
    trials.push(
        Trial::new("shared pool", move |stream| round_trip(stream, pages, |_| Ok(named(stream)))).unless(obstacle),
    );
    trials
}

/// Saves some pages, and loads them over others.
fn round_trip(stream: &Stream, pages: usize, options: impl Fn(&[Vec<Rows>]) -> Result<PoolOptions>) -> Result<Outcome> {
    let cache = random_cache(stream, VALUES, pages, 1)?;
    let pool = HostPool::new(&cache, &options(&cache)?)?;
    let [from, parked, to] = [1, 2, 3].map(|seed| random_pages(seed, pages, 2 * pages, PAGE_SLOTS));
    let saved = pool.save(on_device(stream, &from)?, &parked, stream)?;
    saved.synchronize()?;
    let loaded = pool.load(on_device(stream, &to)?, &parked, stream)?;
    loaded.synchronize()?;
    let mut outputs = read(stream, "the cache", &cache.concat())?;
    outputs.extend(read(stream, "the pool", &pool.host_layers().concat())?);
    outputs.push(("the exported slots".into(), pool.export_slots(&parked, stream)?));
    Ok(Outcome { outputs, note: format!("saved by {}, loaded by {}", saved.carrier(), loaded.carrier()) })
}

fn copy_on_device(stream: &Stream, pages: usize) -> Result<Outcome> {
    let (dst, src) = (random_cache(stream, ODD_WIDTHS, pages, 1)?, random_cache(stream, ODD_WIDTHS, pages, 2)?);
    let [to, from] = [1, 2].map(|seed| random_pages(seed, pages * PAGE_SLOTS, 2 * pages * PAGE_SLOTS, 1));
    let (dst, src) = (dst.concat(), src.concat());
    // One at a time, or the narrowest rows would decide how all are moved.
    for (dst, src) in dst.chunks(1).zip(src.chunks(1)) {
        copy_rows(dst, &to, src, on_device(stream, &from)?, stream)?.synchronize()?;
    }
    Ok(Outcome { outputs: read(stream, "dst", &dst)?, ..Outcome::default() })
}

/// In the cache's shape, and registered in pieces of which only the driver can tell.
fn engines_memory(stream: &Stream, cache: &[Vec<Rows>]) -> Result<Vec<Vec<Rows>>> {
    let like = |rows: &Rows| {
        let memory = registered(stream.device(), "len", rows.buffer().len(), PIECE_BYTES, &|_| ())?;
        // SAFETY: the buffer that is handed over keeps its memory pinned.
        let foreign = unsafe { Buffer::from_raw(stream.device(), memory.address(), memory.len(), memory) }?;
        Rows::dense(foreign, rows.row_bytes())
    };
    cache.iter().map(|layer| layer.iter().map(like).collect()).collect()
}

fn random_cache(stream: &Stream, rows: &[Row], pages: usize, seed: u64) -> Result<Vec<Vec<Rows>>> {
    let (slots, mut random) = (2 * pages * PAGE_SLOTS, Rng::with_seed(seed));
    let mut buffer = |&row: &Row| {
        let bytes: Vec<u8> = match row {
            Row::Bf16(values) => (0..slots * values).flat_map(|_| activation(&mut random).to_le_bytes()).collect(),
            Row::Fp8(width) | Row::Bytes(width) => (0..slots * width).map(|_| random.u8(..)).collect(),
        };
        let buffer = stream.device().allocate(bytes.len())?;
        stream.write(&buffer, &bytes)?;
        let rows = Rows::dense(buffer, bytes.len() / slots)?;
        match row {
            Row::Bf16(values) => Ok(rows.made_of(&format!("{values} bfloat16"))?.holding_bf16()),
            Row::Fp8(values) => rows.made_of(&format!("{values} float8_e4m3fn")),
            Row::Bytes(_) => Ok(rows),
        }
    };
    (0..LAYERS).map(|_| rows.iter().map(&mut buffer).collect()).collect()
}

/// A bell-shaped bf16, as a model's roughly are. Now and then it is any bits, which take a code's rare paths.
fn activation(random: &mut Rng) -> u16 {
    if random.u16(..2048) == 0 {
        return random.u16(..);
    }
    let sum: f32 = bytemuck::cast::<u64, [i16; 4]>(random.u64(..)).into_iter().map(f32::from).sum();
    ((sum / 32768.0).to_bits() >> 16) as u16
}

/// The bytes of each one's rows. What lies between them is not defined.
fn read(stream: &Stream, name: &str, buffers: &[Rows]) -> Result<Vec<(String, Vec<u8>)>> {
    let bytes_of = |(n, rows): (usize, &Rows)| {
        let (all, (page_slots, page_stride)) =
            (stream.read::<u8>(rows.buffer())?, rows.pages().unwrap_or((usize::MAX, 0)));
        let start = |slot: usize| {
            (slot / page_slots) as isize * page_stride + (slot % page_slots) as isize * rows.slot_stride()
        };
        let row = |slot| &all[rows.offset().wrapping_add_signed(start(slot))..][..rows.row_bytes()];
        Ok((format!("buffer {n} of {name}"), Vec::from_iter((0..rows.slots()).map(row)).concat()))
    };
    buffers.iter().enumerate().map(bytes_of).collect()
}
