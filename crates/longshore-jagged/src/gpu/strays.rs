//! How operators that never wait report an entry of `reverse` that is out of range.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use longshore_runtime::internal::{pinned_scratch, state};
use longshore_runtime::{Buffer, Device, Error, Result};

/// A pinned word, with its address on the GPU. It is never freed, since a graph may write it at any time.
#[derive(Default)]
struct Strays(OnceLock<(Buffer, u64)>);

/// The address that `report_stray` in `rows.cuh` writes to. If a kernel has done so since the last call, it is
/// that error instead.
pub fn strays(device: Device) -> Result<u64> {
    let Strays(made) = state(device);
    let (buffer, address) = match made.get() {
        Some(made) => made,
        None => {
            let buffer = pinned_scratch(device, 8)?;
            word(&buffer).store(0, Ordering::SeqCst);
            let address = buffer.address_on(device)?;
            made.get_or_init(|| (buffer, address))
        }
    };
    // A swap is not atomic towards a GPU, and one for nothing could wipe out a report.
    if word(buffer).load(Ordering::Relaxed) == 0 {
        return Ok(*address);
    }
    match word(buffer).swap(0, Ordering::Relaxed) {
        0 => Ok(*address),
        report => Err(Error::OutOfRange(format!(
            "reverse: in an earlier call on {device}, entry {} was outside the {} rows",
            (report >> 32) - 1,
            report as u32
        ))),
    }
}

fn word(buffer: &Buffer) -> &AtomicU64 {
    // SAFETY: the buffer is aligned host memory of this size, which the host only touches through atomics.
    unsafe { &*(buffer.address() as *const _) }
}
