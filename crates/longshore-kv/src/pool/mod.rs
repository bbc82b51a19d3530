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
    slots: usize,
    bytes: usize,
    saves: Way,
    loads: Way,
    watchlist: Watchlist,
}

/// One direction's route, ready for its first transfer.
struct Way {
    route: Arc<Route>,
    policy: Policy,
}

/// A pool's side of the cache.
struct Host {
    /// For each buffer of each layer: its rows, and how they are kept.
    buffers: Vec<(Rows, Codecs)>,
    bytes: usize,
    /// Whether the bytes between the rows may be overwritten.
    owns_padding: bool,
}

impl Host {
    fn allocate(device: Device, layers: &[impl AsRef<[Rows]>], options: &PoolOptions) -> Result<Self> {
        if options.slots == 0 {
            return Err(Error::invalid("slots", "it must be at least 1"));
        }
        let format = options.format(layers);
        let Arrangement { places, bytes } = Arrangement::of(&format)
            .ok_or_else(|| Error::invalid("slots", "the pool would be larger than any memory"))?;
        let memory = options.memory(device, &format, bytes)?;
        let buffers = places.into_iter().map(|(place, codecs)| Ok((Rows::new(memory.clone(), place)?, codecs)));
        Ok(Self { buffers: buffers.collect::<Result<_>>()?, bytes, owns_padding: true })
    }

    fn borrow(layers: &[impl AsRef<[Rows]>], host_layers: &[Vec<Rows>], slots: usize) -> Result<Self> {
        if !layers.iter().map(|layer| layer.as_ref().len()).eq(host_layers.iter().map(Vec::len)) {
            return Err(Error::invalid("host_layers", "it does not have one set of rows for each buffer of layers"));
        }
        let buffers = host_layers.iter().flatten();
        let bytes = buffers.clone().map(|rows| rows.row_bytes().saturating_mul(slots)).fold(0, usize::saturating_add);
        Ok(Self { buffers: buffers.map(|rows| (rows.clone(), Codecs::plain())).collect(), bytes, owns_padding: false })
    }
}

impl HostPool {
    /// A pool for the cache `layers`: for each layer its buffers, such as K and V, of any widths.
    ///
    /// It takes now all the GPU memory that its transfers will need, but for their indices.
    pub fn new(layers: &[impl AsRef<[Rows]>], options: &PoolOptions) -> Result<Self> {
        let device = device_of(layers.iter().flat_map(AsRef::as_ref));
        let policy = Policy::resolve(options.block_quota, options.carrier, device.properties())?;
        options.check()?;
        check_cache(device, layers)?;
        let host = match &options.host_layers {
            Some(host_layers) => Host::borrow(layers, host_layers, options.slots),
            None => Host::allocate(device, layers, options),
        }?;

        let (mut saves, mut loads, mut host_layers) = (Vec::new(), Vec::new(), vec![Vec::new(); layers.len()]);
        for ((layer, name, cache), (rows, codecs)) in named(layers).zip(&host.buffers) {
            let (host_name, Codecs { saver, loader }) = (format!("host_{name}"), codecs.clone());
            let names = Sides { dst: host_name.clone(), src: name.clone() };
            saves.push(Pair { layer, rows: Sides { dst: rows, src: cache }, names, codec: saver });
            let names = Sides { dst: name, src: host_name };
            loads.push(Pair { layer, rows: Sides { dst: cache, src: rows }, names, codec: loader });
            host_layers[layer].extend((options.code == Code::Plain).then(|| rows.clone()));
        }
        let route = |pairs: &[Pair<'_>], dst, src| {
            Route::new(device, layers.len(), pairs, Sides { dst, src }, host.owns_padding)
        };
        let saves = route(&saves, "host_indices", "device_indices")?;
        let loads = route(&loads, "device_indices", "host_indices")?;
        let [load_policy, save_policy] = dispatch::prepare([&loads, &saves], policy)?;
        Ok(Self {
            host_layers,
            slots: options.slots,
            bytes: host.bytes,
            saves: Way { route: Arc::new(saves), policy: save_policy },
            loads: Way { route: Arc::new(loads), policy: load_policy },
            watchlist: Watchlist::default(),
        })
    }

    /// [`Self::new`] with [`PoolOptions::over`], as the first release spelled it.
    #[doc(hidden)]
    pub fn over(
        layers: &[impl AsRef<[Rows]>],
        host_layers: Vec<Vec<Rows>>,
        page_slots: usize,
        block_quota: Option<u32>,
    ) -> Result<Self> {
        let options = PoolOptions::over(host_layers).page_slots(page_slots);
        Self::new(layers, &block_quota.into_iter().fold(options, PoolOptions::block_quota))
    }

    /// The most slots, in whole pages, that a pool for `layers` can have in `bytes`. Those of `options` are ignored.
    pub fn slots_for(layers: &[impl AsRef<[Rows]>], bytes: usize, options: &PoolOptions) -> Result<usize> {
        options.check()?;
        let (mut format, page_slots) = (options.format(layers), options.page_slots.max(1));
        if format.buffers().all(|rows| rows.bytes == 0) {
            return Err(Error::invalid("layers", "their rows have no bytes, so any number of slots fit"));
        }
        // A slot takes a byte or more, and a pool grows with its slots.
        let (mut fitting, mut most) = (0, bytes / page_slots);
        while fitting < most {
            let pages = most - (most - fitting) / 2;
            format.slots = pages * page_slots;
            match Arrangement::of(&format).is_some_and(|pool| pool.bytes <= bytes) {
                true => fitting = pages,
                false => most = pages - 1,
            }
        }
        Ok(fitting * page_slots)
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
        let call =
            Call { indices, layers: self.ranges(layers)?, layer_by_layer: false, policy: self.saves.policy, stream };
        dispatch::start(&self.saves.route, &call, &self.watchlist)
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
        let call =
            Call { indices, layers: self.ranges(layers)?, layer_by_layer: true, policy: self.loads.policy, stream };
        dispatch::start(&self.loads.route, &call, &self.watchlist)
    }

    /// The pool's contents, in the shape of the cache. They keep the pool's memory alive. A packed
    /// pool has no rows to show: each layer's list is empty.
    pub fn host_layers(&self) -> &[Vec<Rows>] {
        &self.host_layers
    }

    /// How many slots it has.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The host memory that it takes. Over the caller's memory, that is the bytes of its rows.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Lets a test read and damage a packed pool.
    #[doc(hidden)]
    pub fn memory(&self) -> Option<&Buffer> {
        self.loads.route.buffers.first().map(|pair| &pair.src)
    }

    /// The device that holds the cache.
    pub fn device(&self) -> Device {
        self.loads.route.device
    }

    /// The most blocks of a kernel that crosses the link.
    pub fn block_quota(&self) -> u32 {
        self.loads.policy.block_quota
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
