//! Copies and fills whose callers keep the buffers alive. [`Stream`] has the safe forms.

use bytemuck::Pod;

use crate::batch::{CopyBatch, CopyRange, check_reach};
use crate::memory::{pinned_scratch, scratch};
use crate::release::before_host_reads;
use crate::{Buffer, MemoryKind, Result, Stream, racy};

/// Queues one copy between memory of any kinds.
///
/// # Safety
/// Both buffers stay alive until the stream has passed this call, even if it fails.
pub unsafe fn copy_range(stream: &Stream, dst: &Buffer, src: &Buffer, range: CopyRange) -> Result<()> {
    let mut batch = CopyBatch::new(stream);
    batch.add(dst, src, range)?;
    // Between two host buffers a driver may have the CPU copy, too.
    if dst.kind() != MemoryKind::Device {
        before_host_reads(stream, src)?;
    }
    // SAFETY: the caller keeps the buffers alive.
    unsafe { batch.queue() }
}

/// As [`Stream::fill`], without the event that holds the buffer.
///
/// # Safety
/// The buffer stays alive until the stream has passed this call, even if it fails.
pub unsafe fn fill(stream: &Stream, buffer: &Buffer, byte: u8) -> Result<()> {
    check_reach(stream, "buffer", buffer)?;
    if buffer.is_empty() {
        return Ok(());
    }
    if stream.device().is_cpu() {
        // SAFETY: the CPU can reach the buffer, as checked above.
        unsafe { racy::fill(buffer.address(), byte, buffer.len()) };
        return Ok(());
    }
    crate::memory::pieces(buffer, stream.device())?.into_iter().try_for_each(|piece| {
        // SAFETY: the piece lies in the buffer, which the caller keeps alive.
        stream.device().call(|driver| unsafe { driver.fill(piece.device_address, byte, piece.len, stream.raw) })
    })
}

/// Sends `values` to the GPU in stream order, without waiting. Returns the copy on the GPU, and the
/// pinned copy that it comes from.
///
/// # Safety
/// Both buffers stay alive until the stream has passed this call.
pub unsafe fn upload<T: Pod>(stream: &Stream, values: &[T]) -> Result<(Buffer, Buffer)> {
    let on_gpu = scratch(stream.device(), size_of_val(values))?;
    // SAFETY: the caller's conditions are the same.
    unsafe { upload_to(stream, &on_gpu, values) }.map(|pinned| (on_gpu, pinned))
}

/// As [`upload`], to the start of `dst`. Returns the pinned copy.
///
/// # Safety
/// As [`upload`].
pub unsafe fn upload_to<T: Pod>(stream: &Stream, dst: &Buffer, values: &[T]) -> Result<Buffer> {
    let bytes: &[u8] = bytemuck::cast_slice(values);
    let pinned = pinned_scratch(stream.device(), bytes.len())?;
    // SAFETY: nothing else uses fresh scratch memory, which has this length. The caller keeps both
    // alive, or after an error the stream does.
    let queued = unsafe {
        std::ptr::copy_nonoverlapping(bytes.as_ptr(), pinned.address() as *mut u8, bytes.len());
        copy_range(stream, dst, &pinned, CopyRange::first(bytes.len()))
    };
    match queued {
        Ok(()) => Ok(pinned),
        Err(error) => stream.hold((dst.clone(), pinned)).and(Err(error)),
    }
}
