//! A route: pairs of row sets, checked once, along which any slots can then be moved.

mod table;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use longshore_runtime::internal::pieces;
use longshore_runtime::{Buffer, Device, Error, MemoryKind, Result};
use table::{Member, Table};

use crate::codec::Coder;
use crate::describe::{Code, Direction, Rows, Sides, Strand, Strip};
use crate::error::{ListName, TransferError};
use crate::plan::{Geometry, PairGeometry};

/// One buffer's rows on their way to another's.
pub(crate) struct Pair<'a> {
    pub layer: usize,
    pub rows: Sides<&'a Rows>,
    /// What the caller calls each side, for errors.
    pub names: Sides<String>,
    pub coder: Arc<dyn Coder>,
}

/// What does not change between transfers.
pub(crate) struct Route {
    /// Unique in the process, and never reused.
    pub number: u64,
    pub device: Device,
    pub table: Table,
    /// The table's copy on the GPU, for a route that is used again and again.
    pub resident: OnceLock<Buffer>,
    pub geometry: Geometry,
    /// Of each pair in the geometry. Queued work holds the route, and the route holds these.
    pub buffers: Vec<Sides<Buffer>>,
    /// How many there are to index.
    pub slots: Sides<u64>,
    pub list_names: Sides<ListName>,
}

/// The GPU that holds any of these rows, or else the CPU.
pub(crate) fn device_of<'a>(rows: impl IntoIterator<Item = &'a Rows>) -> Device {
    let on_gpu = |buffer: &&Buffer| !buffer.is_empty() && is_on_gpu(buffer);
    rows.into_iter().map(Rows::buffer).find(on_gpu).map_or(Device::cpu(), Buffer::device)
}

fn is_on_gpu(buffer: &Buffer) -> bool {
    matches!(buffer.kind(), MemoryKind::Device | MemoryKind::Managed)
}

impl Route {
    /// The pairs are in order of layer. `owns_padding` says that the host's bytes between the rows are unused.
    pub fn new(
        device: Device,
        layers: usize,
        pairs: &[Pair<'_>],
        list_names: Sides<ListName>,
        owns_padding: bool,
    ) -> Result<Self> {
        let strands: Vec<_> = pairs.iter().map(|pair| pair.strands(device)).collect::<Result<_>>()?;
        let fewest = |side: fn(Sides<&Rows>) -> &Rows| {
            pairs.iter().map(|pair| side(pair.rows).slots() as u64).fold(i64::MAX as u64, u64::min)
        };
        let slots = Sides { dst: fewest(|rows| rows.dst), src: fewest(|rows| rows.src) };

        let (pairs, strands): (Vec<_>, Vec<_>) = pairs.iter().zip(strands).filter(|(_, own)| !own.is_empty()).unzip();
        let buffers: Vec<_> = pairs.iter().map(|pair| pair.rows.map(|rows| rows.buffer.clone())).collect();
        let geometry = geometry(layers, &pairs, direction(&buffers), owns_padding);

        let mut members = Vec::new();
        for (n, (pair, own)) in pairs.iter().zip(strands).enumerate() {
            let host_base = |strand: &Strand| geometry.direction.host(strand.places()).base;
            let (strip, row_base) = (geometry.by_slot.as_ref().map_or(0, |view| view.starts[n]), host_base(&own[0]));
            members.extend(own.into_iter().map(|strand| {
                let strip_offset = host_base(&strand).wrapping_sub(row_base) as u32;
                let strand = Strand { strip: strip as u32, strip_offset, ..strand };
                Member { pair: n, strand, coder: &pair.coder, buffers: &buffers[n] }
            }));
        }
        let table = Table::new(device, members, geometry.direction)?;
        static ROUTES: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            number: ROUTES.fetch_add(1, Relaxed),
            device,
            table,
            resident: OnceLock::new(),
            geometry,
            buffers,
            slots,
            list_names,
        })
    }
}

fn direction(buffers: &[Sides<Buffer>]) -> Direction {
    let is_pinned = |buffer: &Buffer| buffer.kind() == MemoryKind::Pinned;
    match (buffers.iter().all(|pair| is_pinned(&pair.dst)), buffers.iter().all(|pair| is_pinned(&pair.src))) {
        (true, false) => Direction::Outward,
        (false, true) => Direction::Inward,
        _ => Direction::Other,
    }
}

fn geometry(layers: usize, pairs: &[&Pair<'_>], direction: Direction, owns_padding: bool) -> Geometry {
    let (mut first_users, mut coded_bytes, mut layer_bytes) = (HashMap::new(), 0, vec![0u64; layers]);
    let mut describe = |(n, pair): (usize, &&Pair<'_>)| {
        // A coded row is never the wider.
        let bytes = pair.rows.dst.row_bytes().max(pair.rows.src.row_bytes()) as u64;
        let (host, cache) = (direction.host(pair.rows), direction.cache(pair.rows));
        // Rows of one buffer can travel in one copy, so each buffer goes by the first pair that has it.
        let buffer = *first_users.entry((host.buffer.address(), host.buffer.len())).or_insert(n);
        let crosses_link = direction != Direction::Other && is_on_gpu(&cache.buffer);
        let strips = crosses_link.then(|| pair.coder.strips(host, buffer, coded_bytes)).flatten();
        let is_coded = pair.coder.code() != Code::Plain;
        coded_bytes += if is_coded { bytes } else { 0 };
        layer_bytes[pair.layer] = layer_bytes[pair.layer].saturating_add(bytes);
        let cache = Strip::of(cache, n).filter(|_| !is_coded);
        PairGeometry {
            layer: pair.layer,
            link_bytes: pair.coder.link_bytes(bytes),
            code: pair.coder.code(),
            host: strips,
            cache,
        }
    };
    let pairs = pairs.iter().enumerate().map(&mut describe).collect();
    Geometry::new(direction, layer_bytes, pairs, owns_padding)
}

impl Pair<'_> {
    /// Checks that `device` can copy the pair. Empty rows have no strands.
    pub fn strands(&self, device: Device) -> Result<Vec<Strand>> {
        let (names, Sides { dst: dst_bytes, src: src_bytes }) = (&self.names, self.rows.map(Rows::row_bytes));
        if dst_bytes != src_bytes && self.coder.code() == Code::Plain {
            let Sides { dst, src } = names.clone();
            return Err(TransferError::UnequalRows { dst, dst_bytes, src, src_bytes }.into());
        }
        if self.rows.dst.layout.is_broadcast() {
            return Err(TransferError::BroadcastDestination { dst: names.dst.clone() }.into());
        }
        for (rows, name) in self.rows.zip(names.as_ref()).both() {
            pieces(&rows.buffer, device).map_err(|cause| Error::invalid(name, cause))?;
        }
        Ok(if dst_bytes == 0 { Vec::new() } else { self.coder.strands(self.rows, &names.dst)? })
    }
}
