//! Copies and fills whose callers keep the buffers alive. [`Stream`] has the safe forms.

use bytemuck::Pod;
use longshore_driver::RawCopy;

use crate::memory::{pinned_scratch, scratch};
use crate::release::before_host_reads;
use crate::{Buffer, Error, MemoryKind, Result, Stream};

/// `len` bytes to copy, by their offsets in two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct CopyRange {
    pub dst: usize,
    pub src: usize,
    pub len: usize,
}

/// Queues copies that may run in any order, on the copy engine.
///
/// # Safety
/// Both buffers stay alive until the stream has passed this call, even if it fails.
pub unsafe fn copy_ranges(
    stream: &Stream,
    dst: &Buffer,
    src: &Buffer,
    ranges: impl IntoIterator<Item = CopyRange>,
) -> Result<()> {
    check_reach(stream, "dst", dst)?;
    check_reach(stream, "src", src)?;
    let mut copies = Vec::new();
    for mut range in ranges {
        dst.check_range(range.dst, range.len)?;
        src.check_range(range.src, range.len)?;
        while range.len > 0 {
            // One copy may not span two registrations.
            let bytes = range.len.min(dst.unbroken_from(range.dst)).min(src.unbroken_from(range.src));
            copies.push(RawCopy {
                dst: dst.address() + range.dst as u64,
                src: src.address() + range.src as u64,
                bytes,
            });
            range = CopyRange { dst: range.dst + bytes, src: range.src + bytes, len: range.len - bytes };
        }
    }
    // Between two host buffers a driver may have the CPU copy, too.
    if dst.kind() != MemoryKind::Device {
        before_host_reads(stream, src)?;
    }
    if stream.device().is_cpu() {
        for copy in copies {
            // SAFETY: both ranges lie in host buffers, as checked above; they may overlap.
            unsafe { std::ptr::copy(copy.src as *const u8, copy.dst as *mut u8, copy.bytes) };
        }
        return Ok(());
    }
    // SAFETY: the ranges lie in the buffers, which the caller keeps alive.
    stream.device().call(|driver| unsafe {
        match copies[..] {
            [] => Ok(()),
            [copy] => driver.copy(copy, stream.raw),
            _ if [dst, src].iter().any(|buffer| buffer.kind() == MemoryKind::Host) => {
                copies.iter().try_for_each(|&copy| driver.copy(copy, stream.raw))
            }
            _ => driver.copy_batch(&copies, stream.raw),
        }
    })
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
        unsafe { std::ptr::write_bytes(buffer.address() as *mut u8, byte, buffer.len()) };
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
    let bytes: &[u8] = bytemuck::cast_slice(values);
    let (on_gpu, pinned) = (scratch(stream.device(), bytes.len())?, pinned_scratch(stream.device(), bytes.len())?);
    // SAFETY: nothing else uses fresh scratch memory, which has this length. The caller keeps it
    // alive, or after an error the stream does.
    let queued = unsafe {
        std::ptr::copy_nonoverlapping(bytes.as_ptr(), pinned.address() as *mut u8, bytes.len());
        copy_ranges(stream, &on_gpu, &pinned, [CopyRange { dst: 0, src: 0, len: bytes.len() }])
    };
    match queued {
        Ok(()) => Ok((on_gpu, pinned)),
        Err(error) => stream.hold((on_gpu, pinned)).and(Err(error)),
    }
}

fn check_reach(stream: &Stream, name: &str, buffer: &Buffer) -> Result<()> {
    if buffer.kind() == MemoryKind::Device && buffer.device() != stream.device() {
        let cause = format!("it is on {}, but the stream is on {}", buffer.device(), stream.device());
        return Err(Error::invalid(name, cause));
    }
    buffer.check_inherited()
}
