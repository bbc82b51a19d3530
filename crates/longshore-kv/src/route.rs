//! A route: pairs of row sets, checked once, along which any slots can then be sent.

use std::ops::Range;
use std::sync::Arc;

use longshore_runtime::internal::{before_host_reads, pieces};
use longshore_runtime::{Buffer, Coherence, Device, Error, MemoryKind, Result, Stream};

use crate::gpu::GpuRoute;
use crate::packing::{Packing, packed_bytes};
use crate::strand::{Strand, strands};
use crate::transfer::{Size, Transfer, Unasked};
use crate::{Indices, Rows, cpu};

/// The kernel counts positions in 32 bits, and looks a little past the end.
const MAX_INDICES: usize = 1 << 30;

/// One buffer's rows on their way to another's.
pub(crate) struct Pair<'a> {
    pub layer: usize,
    pub dst: &'a Rows,
    pub src: &'a Rows,
    /// What the caller calls each side, for errors.
    pub names: [String; 2],
}

/// A strand, with what it came from.
pub(crate) struct Leg {
    pub layer: usize,
    pub strand: Strand,
    pub packing: Option<Packing>,
    /// The destination's and the source's.
    pub buffers: [Buffer; 2],
}

/// What does not change between transfers. Arrays of two are the destination's, then the source's.
pub(crate) struct Route {
    /// In order of layer.
    legs: Vec<Leg>,
    /// Of one slot in each layer.
    layer_sizes: Vec<Size>,
    slots: [u64; 2],
    index_names: [&'static str; 2],
    gpu: Option<Arc<GpuRoute>>,
}

/// One transfer along a route.
pub(crate) struct Request<'a> {
    pub indices: [Indices<'a>; 2],
    /// Ascending and apart.
    pub layers: Vec<Range<usize>>,
    /// Whether early layers should arrive, and be announced, before late ones.
    pub layer_by_layer: bool,
    pub quota: u32,
}

/// The GPU that holds any of the pairs' rows, or else the CPU.
pub(crate) fn device_of<'a>(rows: impl IntoIterator<Item = &'a Rows>) -> Device {
    let on_gpu =
        |buffer: &&Buffer| !buffer.is_empty() && matches!(buffer.kind(), MemoryKind::Device | MemoryKind::Managed);
    rows.into_iter().map(Rows::buffer).find(on_gpu).map_or(Device::cpu(), Buffer::device)
}

impl Route {
    /// `owns_padding` says that the bytes between the destination's rows may be overwritten.
    pub fn new(
        device: Device,
        layers: usize,
        pairs: &[Pair<'_>],
        index_names: [&'static str; 2],
        owns_padding: bool,
    ) -> Result<Self> {
        let (mut legs, mut layer_sizes, mut slots) = (Vec::new(), vec![Size::default(); layers], [i64::MAX as u64; 2]);
        for pair in pairs {
            pair.check(device)?;
            let buffers = [pair.dst.buffer.clone(), pair.src.buffer.clone()];
            let strands = strands(pair.dst, pair.src).map_err(|cause| Error::invalid(&pair.names[0], cause))?;
            let (layer, packing) = (pair.layer, Packing::between(pair.dst, pair.src));
            legs.extend(strands.into_iter().map(|strand| Leg { layer, strand, packing, buffers: buffers.clone() }));
            let rows = pair.dst.row_bytes() as u64;
            layer_sizes[layer] =
                layer_sizes[layer].plus(Size { rows, link: if packing.is_some() { packed_bytes(rows) } else { rows } });
            slots = [slots[0].min(pair.dst.slots() as u64), slots[1].min(pair.src.slots() as u64)];
        }
        let gpu = (!device.is_cpu()).then(|| GpuRoute::new(device, &legs, owns_padding).map(Arc::new)).transpose()?;
        Ok(Self { legs, layer_sizes, slots, index_names, gpu })
    }

    /// Does now, and waits for, all that the first transfer would otherwise have to do.
    pub fn prepare(&self, typical_run: usize) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.prepare(typical_run))
    }

    /// The memory that the first rows come from.
    pub fn source(&self) -> Option<&Buffer> {
        self.legs.first().map(|leg| &leg.buffers[1])
    }

    /// Checks a request and starts it. A failure that is found later also goes to `unasked`.
    pub fn send(&self, request: Request<'_>, stream: &Stream, unasked: Option<&Unasked>) -> Result<Transfer> {
        Unasked::raise(unasked)?;
        let (names, [dst, src]) = (self.index_names, &request.indices);
        if dst.len() != src.len() {
            return Err(Error::invalid(names[0], format!("there are {}, but {} {}", dst.len(), src.len(), names[1])));
        }
        if dst.len() > MAX_INDICES {
            return Err(Error::invalid(
                names[0],
                format!("there are {}, but one call takes {MAX_INDICES} at most", dst.len()),
            ));
        }
        let chosen = request.layers.iter().flat_map(|range| &self.layer_sizes[range.clone()]);
        let size = chosen.copied().fold(Size::default(), Size::plus).times(dst.len() as u64);
        if let Some(side) = self.slots.iter().position(|&slots| slots == 0).filter(|_| !dst.is_empty()) {
            return Err(Error::OutOfRange(format!("{}: there are no slots to index", names[side])));
        }
        let Some(gpu) = &self.gpu else { return self.send_on_cpu(&request, size, stream) };

        if stream.device() != gpu.device {
            return Err(Error::invalid(
                "stream",
                format!("it is on {}, but the rows are on {}", stream.device(), gpu.device),
            ));
        }
        if stream.is_capturing()? {
            return Err(Error::invalid("stream", "it is capturing a graph, which a transfer cannot be part of"));
        }
        let indices = [dst.resolve(names[0], self.slots[0], stream)?, src.resolve(names[1], self.slots[1], stream)?];
        let sent = gpu.send(&request, indices, self.slots, &self.layer_sizes, stream)?;
        Ok(Transfer::new(sent, size, self.slots, names, unasked))
    }

    fn send_on_cpu(&self, request: &Request<'_>, size: Size, stream: &Stream) -> Result<Transfer> {
        let pinned = self.legs.iter().flat_map(|leg| &leg.buffers).find(|buffer| buffer.kind() != MemoryKind::Host);
        // The route may have been made before a fork.
        pinned.map(|buffer| buffer.address_on(Device::cpu())).transpose()?;
        if pinned.is_some() || request.indices.iter().any(Indices::is_reachable_by_gpu) {
            // The stream's earlier work may still be writing what the CPU is about to read.
            stream.synchronize()?;
        }
        let mut sources = self.legs.iter().map(|leg| &leg.buffers[1]);
        if let Some(source) = sources.find(|source| source.coherence() == Coherence::NonCoherent) {
            before_host_reads(stream, source)?;
        }
        let read = |side: usize| request.indices[side].read(self.index_names[side], self.slots[side], stream);
        let (dst, src) = (read(0)?, read(1)?);
        let chosen = |leg: &&Leg| request.layers.iter().any(|range| range.contains(&leg.layer));
        let legs: Vec<_> = self.legs.iter().filter(chosen).collect();
        // SAFETY: the strands come from host rows that `self` keeps alive, and the indices were checked.
        let sent = unsafe { cpu::send(&legs, &dst, &src, &request.layers) }?;
        Ok(Transfer::new(sent, size, self.slots, self.index_names, None))
    }
}

impl Pair<'_> {
    pub fn check(&self, device: Device) -> Result<()> {
        let [dst_name, src_name] = &self.names;
        let (dst, src) = (self.dst, self.src);
        if dst.row_bytes() != src.row_bytes() {
            let cause =
                format!("its rows have {} bytes, but those of {src_name} have {}", dst.row_bytes(), src.row_bytes());
            return Err(Error::invalid(dst_name, cause));
        }
        let mut axes = dst.layout.segments.iter().chain([&dst.layout.slots]);
        if dst.row_bytes() > 0 && dst.slots() > 0 && axes.any(|axis| axis.stride == 0 && axis.count > 1) {
            return Err(Error::invalid(dst_name, "it has a stride of 0, so its bytes cannot be written separately"));
        }
        for (rows, name) in [(dst, dst_name), (src, src_name)] {
            pieces(&rows.buffer, device).map_err(|cause| Error::invalid(name, cause))?;
        }
        Ok(())
    }
}
