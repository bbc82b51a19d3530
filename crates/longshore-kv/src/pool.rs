//! A pinned pool of host slots beside an engine's cache.

mod borrowed;
mod options;

use std::fmt;
use std::ops::Range;

use longshore_runtime::{Buffer, Device, Error, Result, Stream};

pub use self::options::PoolOptions;
use crate::packing::is_packable;
use crate::route::{Pair, Request, Route, device_of};
use crate::transfer::Unasked;
use crate::{Indices, Rows, Transfer, plan};

/// Host memory for the slots of a KV cache, with transfers to and from it.
///
/// A slot that was never saved holds zeros. Transfers on different streams are not ordered: have a
/// load's stream wait for the save that it reads. Dropping the pool waits for its GPU.
pub struct HostPool {
    device: Device,
    host_layers: Vec<Vec<Rows>>,
    quota: u32,
    save: Route,
    load: Route,
    unasked: Unasked,
}

impl HostPool {
    /// A pool for the cache `layers`: for each layer its buffers, such as K and V, of any widths.
    pub fn new(layers: &[impl AsRef<[Rows]>], options: &PoolOptions) -> Result<Self> {
        let buffers = || layers.iter().flat_map(AsRef::as_ref);
        let device = device_of(buffers());
        let quota = plan::block_quota(options.block_quota, device.properties())?;
        for (name, value) in [("slots", options.slots), ("page_slots", options.page_slots)] {
            if value == 0 {
                return Err(Error::invalid(name, "it must be at least 1"));
            }
        }
        check_layers(device, layers)?;

        let row_bytes: Vec<Vec<_>> =
            layers.iter().map(|layer| layer.as_ref().iter().map(Rows::row_bytes).collect()).collect();
        let is_packed: Vec<_> = buffers().map(|rows| options.packed && is_packable(rows)).collect();
        let arranged = options.layout.arrange_with_packing(&row_bytes.concat(), &is_packed, options.slots);
        let (places, bytes) =
            arranged.ok_or_else(|| Error::invalid("slots", "the pool would be larger than any memory"))?;
        let shape = || options.sharing.shape(options.layout, options.slots, &row_bytes, &places);
        let memory = options.memory(device, bytes, shape)?;
        let mut places =
            places.into_iter().map(|(place, contents)| Ok(Rows { contents, ..Rows::new(memory.clone(), place)? }));
        let mut host_layers: Vec<Vec<Rows>> =
            layers.iter().map(|layer| places.by_ref().take(layer.as_ref().len()).collect()).collect::<Result<_>>()?;

        let [save, load] = routes(device, layers, &host_layers, options.page_slots, true)?;
        if options.packed {
            host_layers.iter_mut().for_each(Vec::clear);
        }
        Ok(Self { device, host_layers, quota, save, load, unasked: Unasked::default() })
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
        let (indices, layers) = ([host_indices.into(), device_indices.into()], self.ranges(layers)?);
        self.save.send(
            Request { indices, layers, layer_by_layer: false, quota: self.quota },
            stream,
            Some(&self.unasked),
        )
    }

    /// As [`Self::load`], for some of the layers.
    pub fn load_layers<'a>(
        &self,
        device_indices: impl Into<Indices<'a>>,
        host_indices: impl Into<Indices<'a>>,
        layers: impl IntoIterator<Item = usize>,
        stream: &Stream,
    ) -> Result<Transfer> {
        let (indices, layers) = ([device_indices.into(), host_indices.into()], self.ranges(layers)?);
        self.load.send(
            Request { indices, layers, layer_by_layer: true, quota: self.quota },
            stream,
            Some(&self.unasked),
        )
    }

    /// The pool's contents, in the shape of the cache. They keep the pool's memory alive. A packed
    /// pool has no rows to show: each layer's list is empty.
    pub fn host_layers(&self) -> &[Vec<Rows>] {
        &self.host_layers
    }

    /// Lets a test read and damage a packed pool.
    #[doc(hidden)]
    pub fn memory(&self) -> Option<&Buffer> {
        self.load.source()
    }

    /// The device that holds the cache.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The most blocks that a transfer's kernel uses.
    pub fn block_quota(&self) -> u32 {
        self.quota
    }

    /// Waits for the GPU, and returns the oldest failure of this pool that nobody has asked about.
    pub fn synchronize(&self) -> Result<()> {
        self.device.synchronize()?;
        self.unasked.raise_own()
    }

    /// The chosen layers as ascending ranges.
    fn ranges(&self, layers: impl IntoIterator<Item = usize>) -> Result<Vec<Range<usize>>> {
        let count = self.host_layers.len();
        let mut chosen = vec![false; count];
        for layer in layers {
            let outside = || Error::OutOfRange(format!("layers holds {layer}, but the pool has {count} layers"));
            *chosen.get_mut(layer).ok_or_else(outside)? = true;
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
            .field("device", &self.device)
            .field("layers", &self.host_layers.len())
            .finish_non_exhaustive()
    }
}

/// Finished transfers hold the pool's memory until a later call, and none may come.
impl Drop for HostPool {
    fn drop(&mut self) {
        let _ = self.device.synchronize();
    }
}

/// The routes of saves and of loads, ready for their first transfer. A pool that `owns_memory` may overwrite
/// the bytes between its rows.
fn routes(
    device: Device,
    layers: &[impl AsRef<[Rows]>],
    host_layers: &[Vec<Rows>],
    page_slots: usize,
    owns_memory: bool,
) -> Result<[Route; 2]> {
    let (mut outward, mut inward) = (Vec::new(), Vec::new());
    for ((layer, name, cache), host) in named(layers).zip(host_layers.iter().flatten()) {
        let host_name = format!("host_{name}");
        outward.push(Pair { layer, dst: host, src: cache, names: [host_name.clone(), name.clone()] });
        inward.push(Pair { layer, dst: cache, src: host, names: [name, host_name] });
    }
    let save = Route::new(device, layers.len(), &outward, ["host_indices", "device_indices"], owns_memory)?;
    let load = Route::new(device, layers.len(), &inward, ["device_indices", "host_indices"], false)?;
    save.prepare(page_slots)?;
    load.prepare(page_slots)?;
    Ok([save, load])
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
fn check_layers(device: Device, layers: &[impl AsRef<[Rows]>]) -> Result<()> {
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
        Pair { layer, dst: rows, src: rows, names: [name.clone(), name] }.check(device)?;
    }
    Ok(())
}
