//! Times each carrier and quota, and says which settings would beat the defaults.

use std::time::Duration;

use serde::Serialize;

use super::same_bytes;
use crate::command::slots::random_pages;
use crate::kv::{Carrier, HostPool, PoolOptions, Rows, Transfer};
use crate::{Buffer, Device, Result, Stream};

const QUOTAS: [u32; 7] = [1, 2, 4, 8, 16, 32, 64];
// A page is 1 MiB: K and V of 16 layers, with 8 heads of 128 bf16.
const LAYERS: usize = 16;
const ROW_BYTES: usize = 2048;
const PAGE_SLOTS: usize = 16;
const MOST_PAGES: usize = 256;
/// A transfer that takes this long is bound by its bytes, not by its start.
const LONG_ENOUGH: Duration = Duration::from_millis(3);
/// A rate within this share of another is as good.
const NEARLY: f64 = 0.9;

#[derive(Serialize)]
pub struct Tuning {
    /// Of each transfer.
    pub bytes: usize,
    pub rates: Vec<Rate>,
    /// As `NAME=value`.
    pub advice: Vec<String>,
}

/// What is `None` was left to Longshore.
#[derive(Serialize)]
pub struct Rate {
    pub carrier: Option<String>,
    pub block_quota: Option<u32>,
    pub load_gb_per_s: f64,
    pub save_gb_per_s: f64,
}

impl Rate {
    /// Of a save and a load together.
    fn both_ways(&self) -> f64 {
        2.0 / (self.load_gb_per_s.recip() + self.save_gb_per_s.recip())
    }
}

pub fn tune(gpu: Device) -> Result<Tuning> {
    let mut cache = Cache::new(gpu, 1)?;
    let by_kernel = loop {
        let rate = cache.time(Some(Carrier::Kernel), None)?;
        let seconds = cache.memory.len() as f64 / 1e9 / rate.both_ways();
        if seconds >= LONG_ENOUGH.as_secs_f64() || cache.pages >= MOST_PAGES {
            break rate;
        }
        cache = Cache::new(gpu, 4 * cache.pages)?;
    };
    let (usual, by_engine) = (cache.time(None, None)?, cache.time(Some(Carrier::CopyEngine), None)?);
    let quotas: Vec<_> =
        QUOTAS.iter().map(|&quota| cache.time(Some(Carrier::Kernel), Some(quota))).collect::<Result<_>>()?;
    let advice = advise(&usual, &by_engine, &by_kernel, &quotas);
    Ok(Tuning {
        bytes: cache.memory.len(),
        rates: [usual, by_engine, by_kernel].into_iter().chain(quotas).collect(),
        advice,
    })
}

/// The model loses each block that a transfer takes, so the fewest that will do are best. `quotas` ascend.
fn advise(usual: &Rate, by_engine: &Rate, by_kernel: &Rate, quotas: &[Rate]) -> Vec<String> {
    let is_as_good = |rate: &Rate, other: f64| rate.both_ways() >= NEARLY * other;
    let fastest = quotas.iter().map(Rate::both_ways).fold(0.0, f64::max);
    let better_quota = quotas.iter().find(|rate| is_as_good(rate, fastest)).filter(|_| !is_as_good(by_kernel, fastest));
    let by_kernel = better_quota.unwrap_or(by_kernel);
    // The copy engine takes no blocks at all.
    let best = if is_as_good(by_engine, by_kernel.both_ways()) { by_engine } else { by_kernel };
    let quota = better_quota.and_then(|rate| rate.block_quota).map(|quota| format!("LONGSHORE_BLOCK_QUOTA={quota}"));
    let carrier = best.carrier.as_ref().filter(|_| !is_as_good(usual, best.both_ways()));
    quota.into_iter().chain(carrier.map(|carrier| format!("LONGSHORE_CARRIER={carrier}"))).collect()
}

struct Cache {
    stream: Stream,
    memory: Buffer,
    contents: Vec<u8>,
    layers: Vec<Vec<Rows>>,
    pages: usize,
}

impl Cache {
    fn new(gpu: Device, pages: usize) -> Result<Self> {
        let (stream, buffer_bytes) = (Stream::new(gpu)?, pages * PAGE_SLOTS * ROW_BYTES);
        let (memory, mut contents) = (gpu.allocate(2 * LAYERS * buffer_bytes)?, vec![0; 2 * LAYERS * buffer_bytes]);
        fastrand::Rng::with_seed(0).fill(&mut contents);
        stream.write(&memory, &contents)?;
        let rows = |n: usize| Rows::dense(memory.slice(n * buffer_bytes, buffer_bytes)?, ROW_BYTES);
        let layers =
            (0..LAYERS).map(|layer| Ok(vec![rows(2 * layer)?, rows(2 * layer + 1)?])).collect::<Result<_>>()?;
        Ok(Self { stream, memory, contents, layers, pages })
    }

    /// Saves all of it, wipes it, loads it and checks it.
    fn time(&self, carrier: Option<Carrier>, block_quota: Option<u32>) -> Result<Rate> {
        let Self { stream, memory, pages, .. } = self;
        let options = carrier.into_iter().fold(PoolOptions::new(pages * PAGE_SLOTS), PoolOptions::carrier);
        let options = block_quota.into_iter().fold(options.page_slots(PAGE_SLOTS), PoolOptions::block_quota);
        let pool = HostPool::new(&self.layers, &options)?;
        let [own, host] = [1, 2].map(|seed| random_pages(seed, *pages, *pages, PAGE_SLOTS));
        let save_gb_per_s = best_rate(|| pool.save(&own, &host, stream))?;
        stream.fill(memory, 0)?;
        let load_gb_per_s = best_rate(|| pool.load(&own, &host, stream))?;
        same_bytes("the cache", &self.contents, &stream.read(memory)?)?;
        Ok(Rate { carrier: carrier.map(|carrier| carrier.to_string()), block_quota, load_gb_per_s, save_gb_per_s })
    }
}

fn best_rate(start: impl Fn() -> Result<Transfer>) -> Result<f64> {
    (0..3).try_fold(0.0, |best: f64, _| {
        let transfer = start()?;
        transfer.synchronize()?;
        let nanoseconds = transfer.elapsed()?.unwrap_or_default().as_nanos().max(1);
        Ok(best.max(transfer.bytes() as f64 / nanoseconds as f64))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice(usual: f64, by_engine: f64, by_kernel: f64) -> Vec<String> {
        let rate = |carrier: Option<&str>, block_quota, rate| Rate {
            carrier: carrier.map(Into::into),
            block_quota,
            load_gb_per_s: rate,
            save_gb_per_s: rate,
        };
        let quotas = [(2, 24.0), (4, 40.0), (8, 52.0), (16, 55.0)].map(|(n, gb)| rate(Some("kernel"), Some(n), gb));
        let (by_engine, by_kernel) =
            (rate(Some("copy_engine"), None, by_engine), rate(Some("kernel"), None, by_kernel));
        advise(&rate(None, None, usual), &by_engine, &by_kernel, &quotas)
    }

    #[test]
    fn only_what_plainly_beats_the_defaults_is_advised() {
        assert_eq!(advice(53.0, 55.0, 52.0), [""; 0]);
        assert_eq!(advice(53.0, 53.0, 40.0), ["LONGSHORE_BLOCK_QUOTA=8"]);
        assert_eq!(advice(20.0, 20.0, 52.0), ["LONGSHORE_CARRIER=kernel"]);
        assert_eq!(advice(40.0, 50.0, 52.0), ["LONGSHORE_CARRIER=copy_engine"]);
        assert_eq!(advice(20.0, 20.0, 24.0), ["LONGSHORE_BLOCK_QUOTA=8", "LONGSHORE_CARRIER=kernel"]);
    }
}
