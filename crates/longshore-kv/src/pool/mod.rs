//! A pinned pool of host slots beside an engine's cache.

mod arrange;
mod cache;
mod export;
mod gate;
mod host;
mod options;
mod pages;

use std::fmt;
use std::sync::Arc;

use longshore_runtime::internal::settle;
use longshore_runtime::{Buffer, Device, Error, Result, Stream};

use self::arrange::Arrangement;
use self::cache::{Cache, Needs};
use self::export::Contents;
use self::gate::Gate;
use self::host::{Host, Kept};
pub use self::options::PoolOptions;
pub use self::pages::PageFormat;
use crate::codec::{Coders, Reserve};
use crate::describe::{Indices, Rows, Sides};
use crate::dispatch::{self, Call};
use crate::plan::Policy;
use crate::route::{Pair, Route, device_of};
use crate::transfer::{Transfer, Watchlist};

/// Host memory for the slots of a KV cache, with transfers to and from it.
///
/// A slot that was never saved holds zeros. Transfers on different streams are not ordered: have a
/// load's stream wait for the save that it reads. Dropping the pool waits for its GPU.
pub struct HostPool {
    host_layers: Vec<Vec<Rows>>,
    contents: Contents,
    needs: Needs,
    slots: usize,
    bytes: usize,
    saves: ReadyRoute,
    loads: ReadyRoute,
    gate: Option<Gate>,
    watchlist: Watchlist,
}

/// One direction's route, ready for its first transfer.
struct ReadyRoute {
    route: Arc<Route>,
    policy: Policy,
}

impl HostPool {
    /// A pool for the cache `layers`: for each layer its buffers, such as K and V, of any widths. A buffer with no rows
    /// is skipped, and one that several layers have beside buffers of their own is kept once, and moves with any of them.
    ///
    /// It takes now all the GPU memory that its transfers will need, but for their indices.
    pub fn new(layers: &[impl AsRef<[Rows]>], options: &PoolOptions) -> Result<Self> {
        let device = device_of(layers.iter().flat_map(AsRef::as_ref));
        let policy = Policy::resolve(options.block_quota, options.carrier, device.properties())?;
        options.check()?;
        let (cache, needs) = Cache::new(layers, options.host_layers.as_deref())?;
        cache.check(device)?;
        let host = match &options.host_layers {
            Some(host_layers) => Host::borrow(&cache, host_layers),
            None => Host::allocate(device, &cache, options)?,
        };

        let (mut saves, mut loads) = (Vec::new(), Vec::new());
        for &Kept { part, position, ref in_cache, on_host: ref rows, ref coders } in &host.spans {
            let (name, Coders { saver, loader, .. }) = (cache.name(position), coders.clone());
            let names = Sides { dst: format!("host_{name}"), src: name.clone() };
            saves.push(Pair { layer: part, rows: Sides { dst: rows, src: in_cache }, names, coder: saver });
            let names = Sides { dst: name.clone(), src: format!("host_{name}") };
            loads.push(Pair { layer: part, rows: Sides { dst: in_cache, src: rows }, names, coder: loader });
        }
        let route = |pairs: &[Pair<'_>], dst, src| {
            Route::new(device, needs.parts(), pairs, Sides { dst, src }, host.owns_padding)
        };
        let (save_pairs, saves) = (&saves, route(&saves, "host_indices", "device_indices")?);
        let gate = host.reserve.map(|reserve| Gate::new(reserve, &host.spans, save_pairs, &saves, policy));
        let gate = gate.transpose()?;
        let loads = route(&loads, "device_indices", "host_indices")?;
        let [load_policy, save_policy] = dispatch::prepare([&loads, &saves], policy)?;
        let contents = Contents::new(&options.format(&cache.parts()), &host.spans);
        let host_layers = match &options.host_layers {
            Some(given) => given.clone(),
            None if options.is_packed || options.codec.is_some() => vec![Vec::new(); layers.len()],
            None => cache.spread(host.spans.into_iter().map(|span| span.on_host).collect()),
        };
        Ok(Self {
            host_layers,
            contents,
            needs,
            slots: host.slots,
            bytes: host.bytes,
            saves: ReadyRoute { route: Arc::new(saves), policy: save_policy },
            loads: ReadyRoute { route: Arc::new(loads), policy: load_policy },
            gate,
            watchlist: Watchlist::default(),
        })
    }

    /// The same as [`Self::new`] with [`PoolOptions::over`].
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

    /// The most slots, in whole pages, that a pool for `layers` can have in `bytes`. The number of slots in
    /// `options` is ignored.
    pub fn slots_for(layers: &[impl AsRef<[Rows]>], bytes: usize, options: &PoolOptions) -> Result<usize> {
        options.check()?;
        let (mut format, page_slots) =
            (options.format(&Cache::new(layers, None)?.0.parts()), options.page_slots.max(1));
        if format.buffers().all(|rows| rows.bytes == 0) {
            return Err(Error::invalid("layers", "their rows have no bytes, so any number of slots fit"));
        }
        // A slot takes a byte or more, and a pool grows with its slots.
        let (mut fitting, mut most) = (0, bytes / page_slots);
        while fitting < most {
            let pages = most - (most - fitting) / 2;
            format.slots = pages * page_slots;
            match Arrangement::of(&format).is_some_and(|pool| pool.all_bytes() <= bytes) {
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
        self.send(&self.saves, indices, layers, false, stream)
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
        self.send(&self.loads, indices, layers, true, stream)
    }

    /// The pool's contents, in the shape of the cache. They keep the pool's memory alive. A packed
    /// pool, or one with a codec, has no rows to show: each layer's list is empty.
    pub fn host_layers(&self) -> &[Vec<Rows>] {
        &self.host_layers
    }

    /// How many slots it has.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The host memory that it takes. Over the caller's memory, that is the bytes of its rows. With
    /// [`Codec::Exact`](crate::Codec::Exact), it grows as the reserve does.
    pub fn bytes(&self) -> usize {
        self.bytes + self.reserve().map_or(0, Reserve::bytes)
    }

    /// Lets a test read and damage a pool that has no rows to show.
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

    /// As [`Self::synchronize`], but it spoils no graph capture, and can be interrupted.
    #[doc(hidden)]
    pub fn settle(&self) -> Result<()> {
        settle(self.device())?;
        Ok(self.watchlist.check()?)
    }

    fn reserve(&self) -> Option<&Reserve> {
        self.gate.as_ref().map(Gate::reserve)
    }

    fn send(
        &self,
        ready: &ReadyRoute,
        indices: Sides<Indices<'_>>,
        layers: impl IntoIterator<Item = usize>,
        is_load: bool,
        stream: &Stream,
    ) -> Result<Transfer> {
        let call = Call {
            indices,
            layers: self.needs.parts_of(layers)?,
            layer_by_layer: is_load,
            policy: ready.policy,
            stream,
        };
        let start = || dispatch::start(&ready.route, &call, &self.watchlist);
        let transfer = match &self.gate {
            Some(gate) if is_load => gate.reserve().catch_up().and_then(|()| start()),
            Some(gate) => gate.admit(&call, &self.watchlist, start),
            None => start(),
        };
        Ok(transfer?.renumbered(|parts| self.needs.completed_by(parts)))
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
        let _ = settle(self.device());
    }
}
