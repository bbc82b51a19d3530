//! Asking what an address is.

use longshore::{Device, MemoryKind, Result};

pub(crate) fn main() -> Result<()> {
    let gpu: Device = "gpu".parse()?;
    let buffers = [Device::cpu().allocate(64)?, gpu.allocate_pinned(64)?, gpu.allocate(64)?, gpu.allocate_managed(64)?];
    for buffer in &buffers {
        let start = match buffer.host_pointer() {
            Some(on_host) => on_host as u64,
            None => buffer.address_on(gpu)?,
        };
        let pointer = gpu.pointer(start + 10)?;
        println!("{:#x} is {pointer:x?}", start + 10);
        assert_eq!(pointer.kind, buffer.kind());
    }
    assert_eq!(gpu.pointer(0)?.kind, MemoryKind::Host);
    Ok(())
}
