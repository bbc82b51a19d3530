//! Copying rows between any buffers.

use std::sync::Arc;

use longshore_runtime::{Error, Result, Stream};

use crate::codec;
use crate::describe::{Indices, Rows, Sides};
use crate::dispatch::{self, Call};
use crate::plan::Policy;
use crate::route::{Pair, Route, device_of};
use crate::transfer::{Transfer, Watchlist};

thread_local!(static WATCHLIST: Watchlist = Watchlist::default());

/// `dst[n][dst_indices] = src[n][src_indices]`, for every `n`, in the order of `stream`.
///
/// If any of the rows are on a GPU, that GPU copies, the others must be on it or pinned, and the call
/// returns at once. If all are on the host, the CPU copies before the call returns.
///
/// A slot that is a destination twice, or a destination and a source, ends up with unspecified bytes
/// from those rows. No other slot is affected. Where neither `dst[n]` nor `src[n]` has rows, they are skipped.
pub fn copy_rows<'a>(
    dst: &[Rows],
    dst_indices: impl Into<Indices<'a>>,
    src: &[Rows],
    src_indices: impl Into<Indices<'a>>,
    stream: &Stream,
) -> Result<Transfer> {
    copy_rows_with_quota(dst, dst_indices, src, src_indices, None, stream)
}

/// As [`copy_rows`], with at most `block_quota` blocks where that is given.
pub fn copy_rows_with_quota<'a>(
    dst: &[Rows],
    dst_indices: impl Into<Indices<'a>>,
    src: &[Rows],
    src_indices: impl Into<Indices<'a>>,
    block_quota: Option<u32>,
    stream: &Stream,
) -> Result<Transfer> {
    if dst.len() != src.len() {
        return Err(Error::invalid("dst", format!("it has {} buffers, but src has {}", dst.len(), src.len())));
    }
    let device = device_of(dst.iter().chain(src));
    let (policy, layers, coder) = (Policy::resolve(block_quota, None, device.properties())?, dst.len(), codec::plain());
    let pair = |(layer, (dst, src))| {
        let name = |side: &str| if layers == 1 { side.into() } else { format!("{side}[{layer}]") };
        Pair {
            layer,
            rows: Sides { dst, src },
            names: Sides { dst: "dst", src: "src" }.map(name),
            coder: coder.clone(),
        }
    };
    let mut pairs: Vec<_> = dst.iter().zip(src).enumerate().map(pair).collect();
    let has_slots = |pair: &Pair<'_>| pair.rows.both().any(|rows| rows.slots() > 0);
    if pairs.iter().any(has_slots) {
        pairs.retain(has_slots);
    }
    let route = Arc::new(Route::new(device, layers, &pairs, Sides { dst: "dst_indices", src: "src_indices" }, false)?);
    let indices = Sides { dst: dst_indices.into(), src: src_indices.into() };
    let call = Call { indices, layers: std::iter::once(0..layers).collect(), layer_by_layer: false, policy, stream };
    WATCHLIST.with(|watchlist| dispatch::start(&route, &call, watchlist))
}
