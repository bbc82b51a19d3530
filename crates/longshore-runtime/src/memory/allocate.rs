//! Memory that a driver allocates.

use super::mapping::{Mapping, check_fits};
use super::scratch::give_back_scratch;
use super::{Buffer, Piece};
use crate::settings::settings;
use crate::{Coherence, Device, Error, MemoryKind, Result, retire};

impl Device {
    /// `len` bytes of this device's own memory, with unspecified contents.
    ///
    /// Dropping the last clone of any allocation waits for its GPU, as the drivers' own frees do.
    pub fn allocate(self, len: usize) -> Result<Buffer> {
        self.allocate_as(Request::Device, len)
    }

    /// `len` bytes that the host and the GPUs share, and that the driver moves on demand.
    pub fn allocate_managed(self, len: usize) -> Result<Buffer> {
        self.allocate_as(Request::Managed, len)
    }

    /// `len` bytes of pinned host memory: coherent, or as `LONGSHORE_HOST_MEMORY` says.
    pub fn allocate_pinned(self, len: usize) -> Result<Buffer> {
        self.allocate_pinned_with(len, settings()?.coherence)
    }

    /// As [`Self::allocate_pinned`], with the coherence named.
    pub fn allocate_pinned_with(self, len: usize, coherence: Coherence) -> Result<Buffer> {
        check_fits("len", len)?;
        self.allocate_as(Request::Pinned(coherence), len)
    }

    fn allocate_as(self, request: Request, len: usize) -> Result<Buffer> {
        retire::release_finished(self);
        retire::free_deferred(self);
        allocate(self, request, len)
    }
}

/// As [`Device::allocate`], but it frees nothing first, and so waits only if memory has run out.
pub fn allocate_without_waiting(device: Device, len: usize) -> Result<Buffer> {
    allocate(device, Request::Device, len)
}

#[derive(Clone, Copy)]
pub(super) enum Request {
    Device,
    Managed,
    Pinned(Coherence),
}

/// Allocates without freeing anything first, and so without waiting.
pub(super) fn allocate(device: Device, request: Request, len: usize) -> Result<Buffer> {
    if device.is_cpu() {
        let mapping = Mapping::new(len)?;
        return Ok(Buffer::new(device, MemoryKind::Host, mapping.address(), len, Vec::new(), mapping));
    }
    // The drivers disagree on what an allocation of nothing is.
    let bytes = len.max(1);
    // SAFETY: the device is current.
    let allocated = device.call_beside_capture(|driver| unsafe {
        Ok(match request {
            Request::Device => (MemoryKind::Device, driver.allocate(bytes)?),
            Request::Managed => (MemoryKind::Managed, driver.allocate_managed(bytes)?),
            Request::Pinned(coherence) => (MemoryKind::Pinned, driver.allocate_pinned(bytes, coherence)?),
        })
    });
    let (kind, address) = allocated.map_err(|error| match error {
        Error::OutOfMemory(cause) => {
            give_back_scratch(device);
            Error::OutOfMemory(format!("could not allocate {len} bytes for {device}: {cause}"))
        }
        other => other,
    })?;
    let owner = Allocation { device, kind, address };
    let mut pieces = Vec::new();
    if kind == MemoryKind::Pinned {
        // SAFETY: `owner` keeps the memory pinned.
        let device_address = device.call(|driver| unsafe { driver.device_address(address) })?;
        pieces.push(Piece { address, device_address, len: bytes });
    }
    let buffer = Buffer::new(device, kind, address, len, pieces, owner);
    Ok(if let Request::Pinned(coherence) = request { buffer.pinned_as(coherence) } else { buffer })
}

struct Allocation {
    device: Device,
    kind: MemoryKind,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Self { device, kind, address } = *self;
        retire::free_memory(device, move |driver| {
            // SAFETY: this was the last owner, and the driver waits for the work queued before it went.
            let _ =
                unsafe { if kind == MemoryKind::Pinned { driver.free_pinned(address) } else { driver.free(address) } };
        });
    }
}
