//! One case: fill a cache, save it, wipe it, load it elsewhere, and check every byte.

use std::num::NonZeroUsize;
use std::time::Duration;

use indicatif::ProgressBar;
use longshore_runtime::internal::available_bytes;

use super::Case;
use super::report::{Measured, Rates};
use crate::command::bench::median_seconds;
use crate::kv::{HostPool, Indices, Layout, PoolOptions, Rows, Transfer};
use crate::{Buffer, Device, Error, EventOptions, Result, Stream};

const BULK_TOKENS: usize = 8192;
/// The cache and the pool each have this many slots for every one that moves.
const SLOTS_PER_TOKEN: usize = 4;
/// The most that the CPU's cache takes by default: beyond any processor's caches, and still quick.
const CPU_BYTES: u64 = 512 << 20;

pub struct Trial<'a> {
    device: Device,
    case: &'a Case,
    tokens: usize,
}

impl<'a> Trial<'a> {
    /// Moves `tokens` tokens, or the usual number if that fits, in whole pages.
    pub fn sized(device: Device, case: &'a Case, tokens: Option<NonZeroUsize>) -> Result<Self> {
        let room = (available_bytes() / 3).min(device.properties().memory_bytes / 2);
        let pages_in = |bytes: u64| bytes as usize / SLOTS_PER_TOKEN / case.token_bytes() / case.page_tokens;
        let pages = match tokens {
            Some(tokens) => tokens.get().div_ceil(case.page_tokens),
            None => (BULK_TOKENS / case.page_tokens)
                .min(pages_in(if device.is_cpu() { room.min(CPU_BYTES) } else { room }))
                .max(1),
        };
        if pages > pages_in(room) {
            let (most, page) = (pages_in(room) * case.page_tokens, case.page_tokens);
            return Err(Error::invalid(
                &case.name,
                format!("there is memory to move {most} tokens at most, in pages of {page}"),
            ));
        }
        Ok(Self { device, case, tokens: pages * case.page_tokens })
    }

    pub fn bytes(&self) -> usize {
        self.tokens * self.case.token_bytes()
    }

    pub fn run(
        &self,
        layout: Layout,
        packed: bool,
        quotas: &[Option<u32>],
        progress: &ProgressBar,
    ) -> Result<Vec<Measured>> {
        let Self { device, case, tokens } = *self;
        let (stream, slots) = (Stream::new(device)?, tokens * SLOTS_PER_TOKEN);
        let packs = packed && case.is_bf16;
        let buffer = |&width: &usize| {
            Rows::dense(device.allocate(slots * width)?, width)
                .map(|rows| if packs { rows.holding_bf16() } else { rows })
        };
        let layer = |_| case.row_bytes.iter().map(buffer).collect();
        let cache: Vec<Vec<Rows>> = (0..case.layers).map(layer).collect::<Result<_>>()?;
        let [from, parked, to] = [1, 2, 3].map(|seed| self.random_pages(seed));
        let on_device = |slots: &[i64]| {
            let buffer = device.allocate(size_of_val(slots))?;
            stream.write(&buffer, slots).and_then(|()| Indices::in_buffer::<i64>(buffer))
        };
        let (from_list, parked_list, to_list) = (on_device(&from)?, on_device(&parked)?, on_device(&to)?);
        let step = |what: &str| progress.set_message(format!("{}: {what}", case.name));

        let measure = |&quota: &Option<u32>| {
            step("pinning");
            let options = PoolOptions::new(slots).page_slots(case.page_tokens).layout(layout).packed(packed);
            let pool = HostPool::new(&cache, &quota.into_iter().fold(options, PoolOptions::block_quota))?;
            step("filling");
            for (n, rows) in cache.iter().flatten().enumerate() {
                stream.write(rows.buffer(), &contents(n, rows, &from, packs))?;
            }
            // As in SGLang, all indices are on the GPU but a save's host indices.
            step("saving");
            let save = median_seconds(|| time(pool.save(&from_list, &parked, &stream)?))?;
            cache.iter().flatten().try_for_each(|rows| stream.fill(rows.buffer(), 0))?;
            step("loading");
            let load = median_seconds(|| time(pool.load(&to_list, &parked_list, &stream)?))?;
            let once_more = pool.load(&to_list, &parked_list, &stream)?;
            once_more.synchronize()?;
            let ratio = once_more.link_bytes()?.filter(|_| packed).map(|link| once_more.bytes() as f64 / link as f64);
            step("checking");
            for (n, rows) in cache.iter().flatten().enumerate() {
                if stream.read::<u8>(rows.buffer())? != contents(n, rows, &to, packs) {
                    return Err(Error::System(format!("{}: buffer {n} came back with wrong bytes", case.name)));
                }
            }
            Ok(Measured::new(
                case,
                tokens,
                (!device.is_cpu()).then(|| pool.block_quota()),
                Rates::new(self.bytes(), load, save),
                ratio,
            ))
        };
        quotas.iter().map(measure).collect()
    }

    fn random_pages(&self, seed: u64) -> Vec<i64> {
        let page = self.case.page_tokens as i64;
        let mut pages: Vec<i64> = (0..(self.tokens * SLOTS_PER_TOKEN) as i64 / page).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut pages);
        pages.into_iter().flat_map(|n| n * page..(n + 1) * page).take(self.tokens).collect()
    }
}

/// Buffer number `n` with the moving tokens' rows at `slots`, and zeros elsewhere. The rows are random
/// bits, or else bf16 with a bell-shaped distribution, as a model's activations roughly have.
fn contents(n: usize, rows: &Rows, slots: &[i64], is_bf16: bool) -> Vec<u8> {
    let (mut bytes, mut random) = (vec![0; rows.buffer().len()], fastrand::Rng::with_seed(n as u64));
    for &slot in slots {
        let row = &mut bytes[slot as usize * rows.row_bytes()..][..rows.row_bytes()];
        if !is_bf16 {
            random.fill(row);
            continue;
        }
        for value in row.chunks_exact_mut(2) {
            let sum: f32 = bytemuck::cast::<u64, [i16; 4]>(random.u64(..)).into_iter().map(f32::from).sum();
            value.copy_from_slice(&(sum + 0.5).to_le_bytes()[2..]);
        }
    }
    bytes
}

fn time(transfer: Transfer) -> Result<Duration> {
    transfer.synchronize()?;
    Ok(transfer.elapsed()?.unwrap_or_default())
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
