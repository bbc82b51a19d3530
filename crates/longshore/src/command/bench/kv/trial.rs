//! One case: fill a cache, save it, wipe it, load it elsewhere, and check every byte.

use std::num::NonZeroUsize;

use indicatif::ProgressBar;
use longshore_runtime::internal::available_bytes;

use super::Case;
use super::contents::{Fields, KvDtype, Loss};
use super::report::{Carriers, Coding, Measured, Rates};
use super::shape::Row;
use crate::command::bench::median_seconds;
use crate::command::slots::{on_device, random_pages};
use crate::kv::{Carrier, Codec, HostPool, Layout, PoolOptions, Rows, Transfer};
use crate::{Buffer, Device, Error, EventOptions, Result, Stream};

const BULK_TOKENS: usize = 8192;
/// The cache and the pool each have this many slots for every one that moves.
const SLOTS_PER_MOVED: usize = 4;
/// About what the lists of indices take for each slot, which is more than the narrowest rows do.
const INDEX_BYTES: usize = 16;
/// The most that the CPU's cache takes by default: beyond any processor's caches, and still quick.
const CPU_BYTES: u64 = 512 << 20;

/// How a trial's pools keep their rows.
#[derive(Clone, Copy)]
pub struct Keeping {
    pub layout: Layout,
    pub packed: bool,
    pub codec: Option<Codec>,
}

/// What differs between the pools of one trial.
#[derive(Clone, Copy)]
pub struct Setting {
    pub carrier: Option<Carrier>,
    pub block_quota: Option<u32>,
}

pub struct Trial<'a> {
    device: Device,
    case: &'a Case,
    pages: usize,
}

impl<'a> Trial<'a> {
    /// Moves `tokens` tokens, or the usual number if that fits, in whole pages.
    pub fn sized(device: Device, case: &'a Case, tokens: Option<NonZeroUsize>) -> Result<Self> {
        let room = (available_bytes() / 3).min(device.properties().memory_bytes / 2);
        let page_bytes = case.page_bytes().max(case.page_slots().saturating_mul(INDEX_BYTES));
        let pages_in = |bytes: u64| bytes as usize / SLOTS_PER_MOVED / page_bytes;
        let pages = match tokens {
            Some(tokens) => tokens.get().div_ceil(case.page_tokens),
            None => (BULK_TOKENS / case.page_tokens)
                .min(pages_in(if device.is_cpu() { room.min(CPU_BYTES) } else { room }))
                .max(1),
        };
        let most_pages = pages_in(room).min(usize::MAX / case.page_tokens);
        if pages > most_pages {
            let (most, page) = (most_pages * case.page_tokens, case.page_tokens);
            return Err(Error::invalid(
                &case.name,
                format!("there is memory to move {most} tokens at most, in pages of {page}"),
            ));
        }
        Ok(Self { device, case, pages })
    }

    pub fn bytes(&self) -> usize {
        self.pages * self.case.page_bytes()
    }

    pub fn run(&self, keeping: Keeping, settings: &[Setting], progress: &ProgressBar) -> Result<Vec<Measured>> {
        let Keeping { layout, packed, codec } = keeping;
        let Self { device, case, pages } = *self;
        let (slot_tokens, page_slots) = (case.slot_tokens(), case.page_slots());
        let (stream, slots) = (Stream::new(device)?, pages * page_slots * SLOTS_PER_MOVED);
        let is_coded = |dtype: &KvDtype| match codec {
            None | Some(Codec::Exact) => *dtype == KvDtype::Bf16 && (packed || codec.is_some()),
            Some(_) => dtype.bytes() <= 2,
        };
        let fields = |row: Row| Fields::of(row, Some(case.dtype).filter(is_coded));
        let buffer = |&row: &Row| {
            let (width, fields) = (row.bytes_for(slot_tokens), fields(row));
            let rows = Rows::dense(device.allocate(slots * width)?, width)?.made_of(&fields.text())?;
            Ok(if packed && fields.has_values() { rows.holding_bf16() } else { rows })
        };
        let layer = |rows: &[Row]| rows.iter().map(buffer).collect();
        let cache: Vec<Vec<Rows>> = case.shape.layers().map(layer).collect::<Result<_>>()?;
        let buffers = || cache.iter().flatten().zip(case.shape.rows().map(fields)).enumerate();
        let [from, parked, to] = [1, 2, 3].map(|seed| random_pages(seed, pages, pages * SLOTS_PER_MOVED, page_slots));
        // As under SGLang, the cache's indices are on the GPU and the pool's on the host.
        let (from_list, to_list) = (on_device(&stream, &from)?, on_device(&stream, &to)?);
        let step = |what: &str| progress.set_message(format!("{}: {what}", case.name));

        let measure = |setting: &Setting| {
            step("pinning");
            let options = PoolOptions::new(slots).page_slots(page_slots).layout(layout).packed(packed);
            let options = codec.into_iter().fold(options, PoolOptions::codec);
            let options = setting.carrier.into_iter().fold(options, PoolOptions::carrier);
            let pool = HostPool::new(&cache, &setting.block_quota.into_iter().fold(options, PoolOptions::block_quota))?;
            step("filling");
            for (n, (rows, fields)) in buffers() {
                stream.write(rows.buffer(), &contents(n, rows, &from, &fields))?;
            }
            step("saving");
            let (save, saved) = timed(|| pool.save(&from_list, &parked, &stream))?;
            cache.iter().flatten().try_for_each(|rows| stream.fill(rows.buffer(), 0))?;
            step("loading");
            let (load, loaded) = timed(|| pool.load(&to_list, &parked, &stream))?;
            step("checking");
            let mut loss = Loss::default();
            for (n, (rows, fields)) in buffers() {
                let (original, found) = (contents(n, rows, &to, &fields), stream.read::<u8>(rows.buffer())?);
                let is_right = original == found
                    || codec.is_some()
                        && fields.compare(&original, &found, &mut loss)
                        && loss.error() < worst_error(codec);
                if !is_right {
                    return Err(Error::System(format!("{}: buffer {n} came back with wrong bytes", case.name)));
                }
            }
            let on_link = loaded.link_bytes()?.filter(|_| packed || codec.is_some());
            let coding = Coding {
                packing_ratio: on_link.map(|link| loaded.bytes() as f64 / link as f64),
                codec: codec.map(|codec| codec.to_string()),
                memory_ratio: codec.map(|_| (self.bytes() * SLOTS_PER_MOVED) as f64 / pool.bytes() as f64),
                error: codec.map(|_| loss.error()),
            };
            Ok(Measured::new(
                case,
                pages * case.page_tokens,
                (!device.is_cpu()).then(|| pool.block_quota()),
                Rates::new(self.bytes(), load, save),
                Carriers::new(loaded.carrier(), saved.carrier()),
                coding,
            ))
        };
        settings.iter().map(measure).collect()
    }
}

/// Buffer number `n` with the moving tokens' rows at `slots`, and zeros elsewhere.
fn contents(n: usize, rows: &Rows, slots: &[i64], fields: &Fields) -> Vec<u8> {
    let (mut bytes, mut random) = (vec![0; rows.buffer().len()], fastrand::Rng::with_seed(n as u64));
    for &slot in slots {
        fields.fill(&mut bytes[slot as usize * rows.row_bytes()..][..rows.row_bytes()], &mut random);
    }
    bytes
}

/// Twice what a code loses of such values. Rows that were mixed up would lose 140%.
fn worst_error(codec: Option<Codec>) -> f64 {
    match codec {
        Some(Codec::Lossy8) => 0.012,
        Some(Codec::Lossy5) => 0.1,
        Some(Codec::Lossy4) => 0.19,
        _ => 0.0,
    }
}

/// The median seconds of a transfer, and one more of it that has ended.
fn timed(start: impl Fn() -> Result<Transfer>) -> Result<(f64, Transfer)> {
    let run = || start().and_then(|transfer| transfer.synchronize().map(|()| transfer));
    Ok((median_seconds(|| Ok(run()?.elapsed()?.unwrap_or_default()))?, run()?))
}

/// One plain copy between pinned and device memory, each way: the limit of any transfer.
pub fn link_rates(device: Device, bytes: usize) -> Result<Rates> {
    let (stream, timed) = (Stream::new(device)?, EventOptions::default().timed());
    let (host, own) = (device.allocate_pinned(bytes)?, device.allocate(bytes)?);
    stream.fill(&own, 1)?;
    let copy = |dst: &Buffer, src: &Buffer| {
        let start = stream.record_with(timed)?;
        stream.copy(dst, src)?;
        stream.record_with(timed)?.elapsed_since(&start)
    };
    let outward = median_seconds(|| copy(&host, &own))?;
    Ok(Rates::new(bytes, median_seconds(|| copy(&own, &host))?, outward))
}
