//! What an address is.

use crate::{Device, MemoryKind, Platform, Result};

/// What a driver knows of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pointer {
    /// The memory that it lies in. Null and unknown addresses are [`MemoryKind::Host`].
    pub kind: MemoryKind,
    /// The GPU that owns it, for device memory.
    pub device: Option<Device>,
    /// The same byte in a kernel. For pinned memory that is a kernel on the GPU that was asked, and
    /// it is `None` while this process has not started that GPU.
    pub device_address: Option<u64>,
}

impl Device {
    /// What `address` is. It may be any number: interior, foreign or null. The CPU calls everything
    /// host memory. Asking starts no GPU, and so takes none of its memory.
    #[inline]
    pub fn pointer(self, address: u64) -> Result<Pointer> {
        let Some(vendor) = self.properties().vendor else {
            return Ok(Pointer { kind: MemoryKind::Host, device: None, device_address: None });
        };
        let platform = Platform::get(vendor)?;
        let started = self.has_worked() || platform.driver.has_context(self.ordinal())?;
        let raw =
            if started { self.call(|driver| driver.pointer(address))? } else { platform.driver.pointer(address)? };
        let device_address = match raw.kind {
            MemoryKind::Device | MemoryKind::Managed => Some(address),
            _ => raw.device_address.filter(|_| started),
        };
        let device = raw.ordinal.map(|ordinal| platform.device(ordinal)).transpose()?;
        Ok(Pointer { kind: raw.kind, device, device_address })
    }
}
