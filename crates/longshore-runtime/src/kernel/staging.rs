//! Room for the arguments that travel through global memory.
//!
//! Each launch gets a slot of its own, so none waits for an earlier one. Slots are cut from a block
//! that belongs to one stream, so one event gives a whole block back.

use bytemuck::Pod;
use longshore_driver::RawCopy;

use crate::memory::{pinned_scratch, scratch};
use crate::{Buffer, Device, Result, Stream};

/// As the prelude's `LS_ARGUMENT_ALIGNMENT`.
const ALIGNMENT: usize = 256;
/// A stream's blocks double up to this size: one that launches once takes no more than it needs.
const LARGEST_BLOCK: usize = 1 << 20;

/// Pinned memory that the host writes arguments to, and its twin that kernels read them from.
pub(crate) struct Block {
    pinned: Buffer,
    on_gpu: Buffer,
    used: usize,
}

impl Block {
    fn new(device: Device, len: usize) -> Result<Self> {
        Ok(Self { on_gpu: scratch(device, len)?, pinned: pinned_scratch(device, len)?, used: 0 })
    }

    /// Queues `bytes` into the next slot, which must have room, and returns its address on the GPU.
    ///
    /// # Safety
    /// The block stays alive until `stream` has passed this call, even if it fails.
    unsafe fn send(&mut self, stream: &Stream, bytes: &[u8]) -> Result<u64> {
        self.pinned.check_range(self.used, bytes.len())?;
        let (dst, src) = (self.on_gpu.address() + self.used as u64, self.pinned.address() + self.used as u64);
        self.used += bytes.len().next_multiple_of(ALIGNMENT);
        // SAFETY: the slot lies in both buffers, and has not been used before.
        stream.device().call(|driver| unsafe {
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), src as *mut u8, bytes.len());
            driver.copy(RawCopy { dst, src, bytes: bytes.len() }, stream.raw).map(|()| dst)
        })
    }
}

/// Queues `arguments` into global memory, and has `start` queue the kernel that reads them there.
pub(super) fn through_global_memory(
    stream: &Stream,
    arguments: &impl Pod,
    start: impl FnOnce(u64) -> Result<()>,
) -> Result<()> {
    let bytes = bytemuck::bytes_of(arguments);
    let slot = bytes.len().next_multiple_of(ALIGNMENT);
    if stream.is_capturing()? {
        // A graph copies its arguments again at each replay, so they need a block that is never reused.
        let mut block = Block::new(stream.device(), slot)?;
        // SAFETY: the block is held below.
        let started = unsafe { block.send(stream, bytes) }.and_then(start);
        return stream.hold(block).and(started);
    }
    // Locked until the kernel is queued: the event that gives the block back must come after it.
    let mut open = stream.argument_block().lock();
    let full = open.take_if(|block| block.used + slot > block.pinned.len());
    let launch = || {
        let block = match open.as_mut() {
            Some(block) => block,
            None => {
                let doubled = full.as_ref().map_or(0, |full| (2 * full.pinned.len()).min(LARGEST_BLOCK));
                open.insert(Block::new(stream.device(), slot.max(doubled))?)
            }
        };
        // SAFETY: the stream keeps the block until it is full or the stream is dropped, and then holds it.
        unsafe { block.send(stream, bytes) }.and_then(start)
    };
    let started = launch();
    // Unlocked first, since holding drops what other work held, and so runs its owners' code.
    drop(open);
    full.map_or(Ok(()), |full| stream.hold(full)).and(started)
}
