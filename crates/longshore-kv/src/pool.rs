//! A pinned pool of host slots beside an engine's cache.

mod borrowed;

use std::ops::Range;
use std::sync::Arc;

use longshore_runtime::internal::{PIECE_BYTES, registered, shared};
use longshore_runtime::{Buffer, Device, Error, Result, Stream};

use crate::packing::is_packable;
use crate::pool_name::Sharing;
use crate::route::{Pair, Request, Route, device_of};
use crate::transfer::Unasked;
use crate::{Indices, Layout, Rows, Transfer, plan};

type Progress = Arc<dyn Fn(usize, usize) + Send + Sync>;

/// How a [`HostPool`] is made.
#[derive(Clone)]
pub struct PoolOptions {
    slots: usize,
    page_slots: usize,
    layout: Layout,
    block_quota: Option<u32>,
    packed: bool,
    progress: Option<Progress>,
    piece_bytes: usize,
    sharing: Sharing,
}

impl PoolOptions {
    /// A page-first pool of `slots` slots.
    pub fn new(slots: usize) -> Self {
        Self {
            slots,
            page_slots: 1,
            layout: Layout::default(),
            block_quota: None,
            packed: false,
            progress: None,
            piece_bytes: PIECE_BYTES,
            sharing: Sharing::default(),
        }
    }

    /// Slots usually come in runs of this many. It is a hint: any indices are valid.
    pub fn page_slots(self, page_slots: usize) -> Self {
        Self { page_slots, ..self }
    }

    /// The order of the pool's bytes.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// A transfer's kernel uses at most this many blocks. The default is `LONGSHORE_BLOCK_QUOTA`, or
    /// else 4 on NVIDIA and 32 on AMD.
    pub fn block_quota(self, blocks: u32) -> Self {
        Self { block_quota: Some(blocks), ..self }
    }

    /// Keeps rows that are [`Rows::holding_bf16`] in 12 bits a value, without loss, so that they cross
    /// the link faster. Other rows, and those that are not aligned multiples of 128 bytes, stay plain.
    pub fn packed(self, packed: bool) -> Self {
        Self { packed, ..self }
    }

    /// Shares the pool's memory with this user's other processes, such as tensor-parallel ranks that
    /// hold the same MLA cache. The first to give this name creates it, and later ones attach, each
    /// for its own GPU. One whose slots, layout or rows differ is refused. The memory is freed when
    /// the last has gone, even by SIGKILL.
    ///
    /// A process may load what another has saved once that [`Transfer`] is done. Telling it so is up
    /// to the callers.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.sharing.name = Some(name.into());
        self
    }

    /// What the rows hold, such as `bf16[8, 128]`. Processes that share a pool must give the same text.
    pub fn contents(mut self, contents: impl Into<String>) -> Self {
        self.sharing.contents = contents.into();
        self
    }

    /// Hears the bytes pinned so far and the bytes in all, from any thread, while the pool is made.
    pub fn on_progress(self, progress: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(progress)), ..self }
    }

    /// Lets a test cross registrations without gigabytes.
    #[doc(hidden)]
    pub fn piece_bytes(self, piece_bytes: usize) -> Self {
        Self { piece_bytes, ..self }
    }

    fn memory(&self, device: Device, bytes: usize, shape: impl FnOnce() -> String) -> Result<Buffer> {
        let progress = |ready| self.progress.iter().for_each(|progress| progress(ready, bytes));
        match &self.sharing.name {
            Some(name) => shared(device, name, &shape(), "slots", bytes, self.piece_bytes, &progress),
            None => registered(device, "slots", bytes, self.piece_bytes, &progress),
        }
    }
}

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

        let pairs = || named(layers).zip(host_layers.iter().flatten());
        let outward = pairs().map(|((layer, name, src), dst)| Pair { layer, dst, src, names: [name.clone(), name] });
        let save =
            Route::new(device, layers.len(), &Vec::from_iter(outward), ["host_indices", "device_indices"], true)?;
        let inward = pairs().map(|((layer, name, dst), src)| Pair { layer, dst, src, names: [name.clone(), name] });
        let load =
            Route::new(device, layers.len(), &Vec::from_iter(inward), ["device_indices", "host_indices"], false)?;
        save.prepare(options.page_slots)?;
        load.prepare(options.page_slots)?;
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

/// Finished transfers hold the pool's memory until a later call, and none may come.
impl Drop for HostPool {
    fn drop(&mut self) {
        let _ = self.device.synchronize();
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
