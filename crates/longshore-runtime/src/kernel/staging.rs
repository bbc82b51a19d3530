//! Room for the arguments that travel through global memory.
//!
//! Each launch writes its arguments to a pinned slot of its own, so the host waits for no earlier
//! one. Slots are cut from a block that belongs to one stream, so one event gives a whole block
//! back. On the GPU one place serves all of them, because the stream's copies and kernels take turns.

use longshore_driver::RawCopy;

use crate::memory::{pinned_scratch, scratch};
use crate::{Buffer, Device, Result, Stream};

/// As the prelude's `LS_ARGUMENT_ALIGNMENT`.
const ALIGNMENT: usize = 256;

/// What a stream's blocks double up to; one that launches once takes no more than it needs. Enough
/// slots to share the cost of an event, and few enough to stay in the CPU's cache.
fn largest_block(slot: usize) -> usize {
    (16 * slot).clamp(64 << 10, 1 << 20)
}

/// Pinned slots that the host writes arguments to, and the place where kernels read them.
pub(crate) struct Block {
    pinned: Buffer,
    used: usize,
    on_gpu: Buffer,
}

impl Block {
    /// A block with room for `slot` bytes, to follow one that had none.
    fn after(full: Option<&Self>, device: Device, slot: usize) -> Result<Self> {
        let on_gpu = match full {
            Some(full) if slot <= full.on_gpu.len() => full.on_gpu.clone(),
            _ => scratch(device, slot)?,
        };
        let doubled = full.map_or(0, |full| (2 * full.pinned.len()).min(largest_block(slot)));
        Ok(Self { pinned: pinned_scratch(device, slot.max(doubled))?, used: 0, on_gpu })
    }

    fn has_room(&self, slot: usize) -> bool {
        self.used + slot <= self.pinned.len() && slot <= self.on_gpu.len()
    }

    /// Queues `bytes` through the next slot, and returns their address on the GPU.
    ///
    /// # Safety
    /// The block has room, and stays alive until `stream` has passed this call, even if it fails.
    unsafe fn send(&mut self, stream: &Stream, bytes: &[u8]) -> Result<u64> {
        let (dst, src) = (self.on_gpu.address(), self.pinned.address() + self.used as u64);
        self.used += bytes.len().next_multiple_of(ALIGNMENT);
        // SAFETY: both buffers have room, and the slot has not been used before.
        stream.device().call(|driver| unsafe {
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), src as *mut u8, bytes.len());
            driver.copy_to_device(RawCopy { dst, src, bytes: bytes.len() }, stream.raw).map(|()| dst)
        })
    }
}

/// Queues `bytes` into global memory, and has `start` queue the kernel that reads them there.
pub(super) fn through_global_memory(
    stream: &Stream,
    bytes: &[u8],
    start: impl FnOnce(u64) -> Result<()>,
) -> Result<()> {
    let slot = bytes.len().next_multiple_of(ALIGNMENT);
    if stream.is_capturing()? {
        // A graph copies its arguments again at each replay, so they need a block that is never reused.
        let mut block = Block::after(None, stream.device(), slot)?;
        // SAFETY: the block was made to fit, and is held below.
        let started = unsafe { block.send(stream, bytes) }.and_then(start);
        return stream.hold(block).and(started);
    }
    // Locked until the kernel is queued: neither other arguments nor the block's event may come before it.
    let mut open = stream.argument_block().lock();
    let full = open.take_if(|block| !block.has_room(slot));
    let launch = || {
        let block = match open.as_mut() {
            Some(block) => block,
            None => open.insert(Block::after(full.as_ref(), stream.device(), slot)?),
        };
        // SAFETY: it has room. The stream keeps it until it is full or the stream is dropped, and then holds it.
        unsafe { block.send(stream, bytes) }.and_then(start)
    };
    let started = launch();
    // Unlocked first, since holding drops what other work held, and so runs its owners' code.
    drop(open);
    full.map_or(Ok(()), |full| stream.hold(full)).and(started)
}
