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
    /// The same byte as the GPU that was asked addresses it, if that GPU can.
    pub device_address: Option<u64>,
}

impl Device {
    /// What `address` is. It may be any number: interior, foreign or null. The CPU calls everything
    /// host memory.
    pub fn pointer(self, address: u64) -> Result<Pointer> {
        let Some(vendor) = self.properties().vendor else {
            return Ok(Pointer { kind: MemoryKind::Host, device: None, device_address: None });
        };
        let raw = self.call(|driver| driver.pointer(address))?;
        let device = match raw.ordinal {
            Some(ordinal) if ordinal == self.ordinal() => Some(self),
            Some(ordinal) => Some(Platform::get(vendor)?.device(ordinal)?),
            None => None,
        };
        Ok(Pointer { kind: raw.kind, device, device_address: raw.device_address })
    }
}
