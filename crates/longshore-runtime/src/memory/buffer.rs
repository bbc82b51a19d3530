//! The handle to memory, and how a GPU addresses it.

use std::fmt;
use std::sync::Arc;

use crate::fork::check_not_forked;
use crate::release::has_scopes;
use crate::{Coherence, Device, Error, MemoryKind, Result};

/// A range of bytes on the host or on a GPU. Clones and slices share the memory, which is freed
/// after the last of them is dropped and the GPU has stopped using it.
#[derive(Clone)]
pub struct Buffer {
    memory: Arc<Memory>,
    address: u64,
    len: usize,
    coherence: Coherence,
}

struct Memory {
    device: Device,
    kind: MemoryKind,
    /// For pinned memory: its registrations in order, as `device` sees them.
    pieces: Vec<Piece>,
    has_two_addresses: bool,
    _owner: Box<dyn Send + Sync>,
}

/// A stretch of a buffer that is contiguous for a GPU too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Piece {
    pub address: u64,
    pub device_address: u64,
    pub len: usize,
}

impl Buffer {
    /// Wraps memory that someone else allocated, for use with `device`. The driver is asked what
    /// kind it is; with the CPU as `device`, it is host memory. `owner` is dropped when the last
    /// clone is, and no safe call's work is left that uses it.
    ///
    /// # Safety
    /// The `len` bytes at `address` are of one kind and stay valid, and pinned if they are now, while
    /// `owner` lives. No Rust reference to them is used while work writes them, and read-only
    /// memory is never made a destination.
    pub unsafe fn from_raw(
        device: Device,
        address: u64,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        if address.checked_add(len as u64).is_none() {
            return Err(Error::invalid("len", format!("{len} bytes at {address:#x} pass the end of all memory")));
        }
        if device.is_cpu() || len == 0 {
            let kind = if device.is_cpu() { MemoryKind::Host } else { MemoryKind::Device };
            return Ok(Self::new(device, kind, address, len, Vec::new(), owner));
        }
        let pointer = device.pointer(address)?;
        let pieces = if pointer.kind == MemoryKind::Pinned { find_pieces(device, address, len)? } else { Vec::new() };
        let (device, kind) = match pointer.kind {
            // Pinned in part is not pinned.
            MemoryKind::Pinned if pieces.is_empty() => (Device::cpu(), MemoryKind::Host),
            MemoryKind::Host => (Device::cpu(), MemoryKind::Host),
            kind => (pointer.device.unwrap_or(device), kind),
        };
        // No driver says whether someone else's pinned memory is coherent.
        Ok(Self::new(device, kind, address, len, pieces, owner).pinned_as(Coherence::NonCoherent))
    }

    /// # Safety
    /// As [`Self::from_raw`], for ordinary host memory.
    pub(crate) unsafe fn on_host(address: u64, len: usize, owner: impl Send + Sync + 'static) -> Self {
        Self::new(Device::cpu(), MemoryKind::Host, address, len, Vec::new(), owner)
    }

    pub(super) fn new(
        device: Device,
        kind: MemoryKind,
        address: u64,
        len: usize,
        pieces: Vec<Piece>,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let has_two_addresses = pieces.iter().any(|piece| piece.device_address != piece.address);
        let memory = Arc::new(Memory { device, kind, pieces, has_two_addresses, _owner: Box::new(owner) });
        Self { memory, address, len, coherence: Coherence::Coherent }
    }

    pub(super) fn pinned_as(self, coherence: Coherence) -> Self {
        if self.kind() == MemoryKind::Pinned && has_scopes(self.device()) { Self { coherence, ..self } } else { self }
    }

    /// The first `len` bytes under a new owner, which must keep this buffer alive.
    pub(super) fn lend(&self, len: usize, owner: impl Send + Sync + 'static) -> Self {
        Self::new(self.device(), self.kind(), self.address, len, self.memory.pieces.clone(), owner)
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Which memory it lies in.
    pub fn kind(&self) -> MemoryKind {
        self.memory.kind
    }

    /// When the host sees what a GPU writes to it. Only pinned memory on AMD can be non-coherent;
    /// there, what came through [`Self::from_raw`] is taken to be, and on some GPUs registered memory is.
    pub fn coherence(&self) -> Coherence {
        self.coherence
    }

    /// The GPU that owns it or that it was pinned for; the CPU for ordinary host memory.
    pub fn device(&self) -> Device {
        self.memory.device
    }

    /// The `len` bytes from `offset`.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        self.check_range(offset, len)?;
        Ok(Self { memory: self.memory.clone(), address: self.address + offset as u64, len, coherence: self.coherence })
    }

    /// Where the host finds it, unless it is device memory. Reading through the pointer is right
    /// once the work that writes it has been waited for: for non-coherent memory, by
    /// [`Stream::synchronize`](crate::Stream::synchronize) or an event of [`Scope::System`](crate::Scope::System).
    pub fn host_pointer(&self) -> Option<*mut u8> {
        (self.kind() != MemoryKind::Device).then_some(self.address as *mut u8)
    }

    /// The address to give a kernel on `device`, or why that device cannot reach the buffer. For
    /// pinned memory it may differ from the host's.
    pub fn address_on(&self, device: Device) -> Result<u64> {
        if self.kind() != MemoryKind::Pinned || device.is_cpu() {
            return self.check_reachable(device).map(|()| self.address);
        }
        let pieces = pieces(self, device)?;
        let shift = |piece: &Piece| piece.device_address.wrapping_sub(piece.address);
        if pieces.windows(2).any(|pair| shift(&pair[0]) != shift(&pair[1])) {
            return Err(Error::Invalid(format!("the memory was pinned in pieces that {device} sees apart")));
        }
        Ok(pieces.first().map_or(self.address, |piece| piece.device_address))
    }

    /// The address under which it was allocated.
    #[doc(hidden)]
    pub fn address(&self) -> u64 {
        self.address
    }

    fn check_reachable(&self, device: Device) -> Result<()> {
        let cause = match self.kind() {
            _ if self.is_empty() => return Ok(()),
            MemoryKind::Host if !device.is_cpu() => {
                format!("it is ordinary host memory, which {device} cannot reach; pin it")
            }
            MemoryKind::Device if device != self.device() => {
                format!("it is on {}, which {device} cannot reach", self.device())
            }
            _ => return self.check_inherited(),
        };
        Err(Error::Invalid(cause))
    }

    /// A forked child has only its parent's ordinary host memory.
    pub(crate) fn check_inherited(&self) -> Result<()> {
        if self.device().is_cpu() { Ok(()) } else { check_not_forked() }
    }

    pub(crate) fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        Err(Error::OutOfRange(format!("{len} bytes at offset {offset} lie outside a buffer of {}", self.len)))
    }

    /// Whether its GPU sees any of it at another address than the host does.
    pub(crate) fn has_two_addresses(&self) -> bool {
        self.memory.has_two_addresses
    }

    /// The bytes from `offset` to the end of their registration.
    pub(crate) fn unbroken_from(&self, offset: usize) -> usize {
        let address = self.address + offset as u64;
        let pieces = &self.memory.pieces;
        let holder = pieces.get(pieces.partition_point(|piece| piece.end() <= address));
        holder.map_or(usize::MAX, |piece| (piece.end() - address) as usize)
    }
}

impl Piece {
    fn end(&self) -> u64 {
        self.address + self.len as u64
    }
}

/// How `device` sees `buffer`: as one piece, unless it was pinned in several.
pub fn pieces(buffer: &Buffer, device: Device) -> Result<Vec<Piece>> {
    let (start, end) = (buffer.address, buffer.address + buffer.len as u64);
    buffer.check_reachable(device)?;
    if buffer.kind() != MemoryKind::Pinned || device.is_cpu() || buffer.is_empty() {
        return Ok(vec![Piece { address: start, device_address: start, len: buffer.len }]);
    }
    if device != buffer.device() {
        let pieces = find_pieces(device, start, buffer.len)?;
        let unreachable = || Error::Invalid(format!("it is pinned for {}, but not for {device}", buffer.device()));
        return if pieces.is_empty() { Err(unreachable()) } else { Ok(pieces) };
    }
    let clip = |piece: &Piece| {
        let address = piece.address.max(start);
        let len = piece.end().min(end).checked_sub(address).filter(|&len| len > 0)? as usize;
        Some(Piece { address, device_address: piece.device_address + (address - piece.address), len })
    };
    Ok(buffer.memory.pieces.iter().filter_map(clip).collect())
}

/// Walks the registrations that cover a host range. Empty if any of the range is not pinned.
fn find_pieces(device: Device, start: u64, len: usize) -> Result<Vec<Piece>> {
    let end = start + len as u64;
    let (mut pieces, mut address) = (Vec::new(), start);
    while address < end {
        let stop = device.call(|driver| Ok(driver.pinned_end(address)))?.map_or(end, |stop| stop.min(end));
        let (first, last) = (device.pointer(address)?, device.pointer(stop - 1)?);
        match (first.kind, first.device_address, last.device_address) {
            (MemoryKind::Pinned, Some(device_address), Some(last)) if last == device_address + (stop - 1 - address) => {
                pieces.push(Piece { address, device_address, len: (stop - address) as usize });
            }
            _ => return Ok(Vec::new()),
        }
        address = stop;
    }
    Ok(pieces)
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes of {} memory at {:#x}, {})", self.len, self.kind(), self.address, self.device())
    }
}
