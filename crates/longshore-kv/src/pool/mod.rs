//! A pinned pool of host slots beside an engine's cache.

mod arrange;
mod options;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use longshore_runtime::{Buffer, Device, Error, Result, Stream};

use self::arrange::{Arrangement, Codecs};
pub use self::options::PoolOptions;
use crate::codec;
use crate::describe::{Code, Indices, Rows, Sides};
use crate::dispatch::{self, Call};
use crate::error::TransferError;
use crate::plan::Policy;
use crate::route::{Pair, Route, device_of};
use crate::transfer::{Transfer, Watchlist};

/// Host memory for the slots of a KV cache, with transfers to and from it.
///
/// A slot that was never saved holds zeros. Transfers on different streams are not ordered: have a
/// load's stream wait for the save that it reads. Dropping the pool waits for its GPU.
pub struct HostPool {
    host_layers: Vec<Vec<Rows>>,
    policy: Policy,
    saves: Arc<Route>,
    loads: Arc<Route>,
    watchlist: Watchlist,
}

/// A pool's side of the cache: for each buffer of each layer, its rows and how they are kept.
struct Host {
    layers: Vec<Vec<(Rows, Codecs)>>,
    /// Whether the bytes between the rows may be overwritten.
    owns_padding: bool,
}

impl HostPool {
    /// A pool for the cache `layers`: for each layer its buffers, such as K and V, of any widths.
    pub fn new(layers: &[impl AsRef<[Rows]>], options: &PoolOptions) -> Result<Self> {
        let device = device_of(layers.iter().flat_map(AsRef::as_ref));
        let policy = Policy::resolve(options.block_quota, device.properties())?;
        for (name, value) in [("slots", options.slots), ("page_slots", options.page_slots)] {
            if value == 0 {
                return Err(Error::invalid(name, "it must be at least 1"));
            }
        }
        check_cache(device, layers)?;

        let format = options.format(layers);
        let arrangement = Arrangement::of(&format);
        let Arrangement { places, bytes } =
            arrangement.ok_or_else(|| Error::invalid("slots", "the pool would be larger than any memory"))?;
        let memory = options.memory(device, &format, bytes)?;
        let mut places = places.into_iter().map(|(place, codecs)| Ok((Rows::new(memory.clone(), place)?, codecs)));
        let host =
            format.layers.iter().map(|layer| places.by_ref().take(layer.len()).collect()).collect::<Result<_>>()?;

        let mut pool =
            Self::bind(device, layers, Host { layers: host, owns_padding: true }, policy, options.page_slots)?;
        if options.code != Code::Plain {
            pool.host_layers.iter_mut().for_each(Vec::clear);
        }
        Ok(pool)
    }

    /// A pool for the cache `layers` whose slots are `host_layers`, which has the same shape. No byte
    /// between their rows is ever written.
    #[doc(hidden)]
    pub fn over(
        layers: &[impl AsRef<[Rows]>],
        host_layers: Vec<Vec<Rows>>,
        page_slots: usize,
        block_quota: Option<u32>,
    ) -> Result<Self> {
        let device = device_of(layers.iter().flat_map(AsRef::as_ref));
        let policy = Policy::resolve(block_quota, device.properties())?;
        check_cache(device, layers)?;
        if !layers.iter().map(|layer| layer.as_ref().len()).eq(host_layers.iter().map(Vec::len)) {
            return Err(Error::invalid("host_layers", "it does not have one set of rows for each buffer of layers"));
        }
        let plain = |layer: Vec<Rows>| layer.into_iter().map(|rows| (rows, Codecs::plain())).collect();
        let host = Host { layers: host_layers.into_iter().map(plain).collect(), owns_padding: false };
        Self::bind(device, layers, host, policy, page_slots)
    }

    /// Makes the routes of saves and of loads, ready for their first transfer.
    fn bind(
        device: Device,
        layers: &[impl AsRef<[Rows]>],
        host: Host,
        policy: Policy,
        page_slots: usize,
    ) -> Result<Self> {
        let (mut saves, mut loads) = (Vec::new(), Vec::new());
        for ((layer, name, cache), (rows, codecs)) in named(layers).zip(host.layers.iter().flatten()) {
            let (host_name, Codecs { saver, loader }) = (format!("host_{name}"), codecs.clone());
            let names = Sides { dst: host_name.clone(), src: name.clone() };
            saves.push(Pair { layer, rows: Sides { dst: rows, src: cache }, names, codec: saver });
            let names = Sides { dst: name, src: host_name };
            loads.push(Pair { layer, rows: Sides { dst: cache, src: rows }, names, codec: loader });
        }
        let route = |pairs: &[Pair<'_>], dst, src| {
            Route::new(device, layers.len(), pairs, Sides { dst, src }, host.owns_padding).map(Arc::new)
        };
        let (saves, loads) =
            (route(&saves, "host_indices", "device_indices")?, route(&loads, "device_indices", "host_indices")?);
        [&saves, &loads].into_iter().try_for_each(|route| dispatch::prepare(route, page_slots))?;
        let host_layers =
            host.layers.into_iter().map(|layer| layer.into_iter().map(|(rows, _)| rows).collect()).collect();
        Ok(Self { host_layers, policy, saves, loads, watchlist: Watchlist::default() })
    }

    /// Copies slots of every layer from the cache to the pool, in the order of `stream`.
    pub fn save<'a>(
        &self,
        device_indices: impl Into<Indices<'a>>,
        host_indices: impl Into<Indices<'a>>,
        stream: &Stream,
    ) -> Result<Transfer> {
        self.save_layers(device_indices, host_indices, 0..self.host_layers.len(), stream)
    }

    /// Copies slots of every layer from the pool to the cache, early layers first.
    pub fn load<'a>(
        &self,
        device_indices: impl Into<Indices<'a>>,
        host_indices: impl Into<Indices<'a>>,
        stream: &Stream,
    ) -> Result<Transfer> {
        self.load_layers(device_indices, host_indices, 0..self.host_layers.len(), stream)
    }

    /// As [`Self::save`], for some of the layers.
    pub fn save_layers<'a>(
        &self,
        device_indices: impl Into<Indices<'a>>,
        host_indices: impl Into<Indices<'a>>,
        layers: impl IntoIterator<Item = usize>,
        stream: &Stream,
    ) -> Result<Transfer> {
        let indices = Sides { dst: host_indices.into(), src: device_indices.into() };
        let call = Call { indices, layers: self.ranges(layers)?, layer_by_layer: false, policy: self.policy, stream };
        dispatch::start(&self.saves, &call, &self.watchlist)
    }

    /// As [`Self::load`], for some of the layers.
    pub fn load_layers<'a>(
        &self,
        device_indices: impl Into<Indices<'a>>,
        host_indices: impl Into<Indices<'a>>,
        layers: impl IntoIterator<Item = usize>,
        stream: &Stream,
    ) -> Result<Transfer> {
        let indices = Sides { dst: device_indices.into(), src: host_indices.into() };
        let call = Call { indices, layers: self.ranges(layers)?, layer_by_layer: true, policy: self.policy, stream };
        dispatch::start(&self.loads, &call, &self.watchlist)
    }

    /// The pool's contents, in the shape of the cache. They keep the pool's memory alive. A packed
    /// pool has no rows to show: each layer's list is empty.
    pub fn host_layers(&self) -> &[Vec<Rows>] {
        &self.host_layers
    }

    /// Lets a test read and damage a packed pool.
    #[doc(hidden)]
    pub fn memory(&self) -> Option<&Buffer> {
        self.loads.buffers.first().map(|pair| &pair.src)
    }

    /// The device that holds the cache.
    pub fn device(&self) -> Device {
        self.loads.device
    }

    /// The most blocks that a transfer's kernel uses.
    pub fn block_quota(&self) -> u32 {
        self.policy.block_quota
    }

    /// Waits for the GPU, and returns the oldest failure of this pool that nobody has asked about.
    pub fn synchronize(&self) -> Result<()> {
        self.device().synchronize()?;
        Ok(self.watchlist.check()?)
    }

    /// The chosen layers as ascending ranges.
    fn ranges(&self, layers: impl IntoIterator<Item = usize>) -> Result<Vec<Range<usize>>> {
        let count = self.host_layers.len();
        let mut chosen = vec![false; count];
        for layer in layers {
            *chosen.get_mut(layer).ok_or(TransferError::NoSuchLayer { layer, layers: count })? = true;
        }
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for layer in (0..count).filter(|&layer| chosen[layer]) {
            match ranges.last_mut() {
                Some(range) if range.end == layer => range.end += 1,
                _ => ranges.push(layer..layer + 1),
            }
        }
        Ok(ranges)
    }
}

impl fmt::Debug for HostPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostPool")
            .field("device", &self.device())
            .field("layers", &self.host_layers.len())
            .finish_non_exhaustive()
    }
}

/// Finished transfers hold the pool's memory until a later call, and none may come.
impl Drop for HostPool {
    fn drop(&mut self) {
        let _ = self.device().synchronize();
    }
}

/// Each buffer with its layer, and with its name in errors.
fn named<L: AsRef<[Rows]>>(layers: &[L]) -> impl Iterator<Item = (usize, String, &Rows)> {
    layers.iter().map(AsRef::as_ref).enumerate().flat_map(|(layer, buffers)| {
        let name =
            move |n| if buffers.len() == 1 { format!("layers[{layer}]") } else { format!("layers[{layer}][{n}]") };
        buffers.iter().enumerate().map(move |(n, rows)| (layer, name(n), rows))
    })
}

/// What can be refused before seconds are spent on pinning.
fn check_cache(device: Device, layers: &[impl AsRef<[Rows]>]) -> Result<()> {
    let Some((_, first_name, first)) = named(layers).next() else {
        return Err(Error::invalid("layers", "there are no buffers"));
    };
    for (layer, name, rows) in named(layers) {
        if rows.slots() != first.slots() {
            let cause = format!(
                "it has {} slots, but {first_name} has {}; the first axis is the slot",
                rows.slots(),
                first.slots()
            );
            return Err(Error::invalid(name, cause));
        }
        let names = Sides { dst: name.clone(), src: name };
        Pair { layer, rows: Sides { dst: rows, src: rows }, names, codec: codec::plain() }.strands(device)?;
    }
    Ok(())
}
