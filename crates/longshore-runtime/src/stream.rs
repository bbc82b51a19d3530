//! Queues of work, and the copies that go on them.

use std::sync::Arc;

use bytemuck::Pod;
use longshore_driver::{RawCopy, RawStream};

use crate::memory::{pinned_scratch, scratch};
use crate::{Buffer, Device, Error, Event, EventOptions, MemoryKind, Result, Scope, retire};

/// Work that runs in order on one device. On the CPU each call does its work before it returns.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    pub(crate) raw: RawStream,
    _owner: Option<Arc<Owned>>,
}

struct Owned(Device, RawStream);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the last owner, and the driver lets queued work finish.
        let _ = self.0.call(|driver| unsafe { driver.destroy_stream(self.1) });
    }
}

impl Stream {
    /// A new stream, independent of all others and of the default stream.
    pub fn new(device: Device) -> Result<Self> {
        if device.is_cpu() {
            return Ok(Self { device, raw: RawStream(0), _owner: None });
        }
        // SAFETY: the device is current.
        let raw = device.call(|driver| unsafe { driver.create_stream() })?;
        Ok(Self { device, raw, _owner: Some(Arc::new(Owned(device, raw))) })
    }

    /// Borrows a `CUstream` or `hipStream_t`, such as torch's. 0 is the default stream.
    ///
    /// # Safety
    /// `handle` is a stream of `device` (on CUDA, of its primary context) that outlives this value
    /// and its clones.
    pub unsafe fn from_raw(device: Device, handle: usize) -> Self {
        Self { device, raw: RawStream(handle), _owner: None }
    }

    /// The `CUstream` or `hipStream_t`, for other libraries.
    pub fn as_raw(&self) -> usize {
        self.raw.0
    }

    /// Where its work runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Waits for all of its work, whose writes the host then sees.
    pub fn synchronize(&self) -> Result<()> {
        if !self.device.is_cpu() {
            // SAFETY: `self` keeps the stream alive.
            self.device.call_beside_capture(|driver| unsafe { driver.synchronize_stream(self.raw) })?;
            retire::release_finished(self.device);
        }
        Ok(())
    }

    /// Whether all of its work has ended. It does not wait.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: `self` keeps the stream alive.
        Ok(self.device.is_cpu() || self.device.call_beside_capture(|driver| unsafe { driver.is_idle(self.raw) })?)
    }

    /// Whether its work is being captured into a graph, not run.
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: `self` keeps the stream alive.
        Ok(!self.device.is_cpu() && self.device.call(|driver| unsafe { driver.is_capturing(self.raw) })?)
    }

    /// An event after the work so far.
    pub fn record(&self) -> Result<Event> {
        self.record_with(EventOptions::default())
    }

    /// As [`Self::record`], timed or with another scope.
    pub fn record_with(&self, options: EventOptions) -> Result<Event> {
        Event::record(self, options)
    }

    /// Makes later work wait for `event`. The host waits only if the GPU cannot: when this is the
    /// CPU's stream, or another vendor's.
    pub fn wait(&self, event: &Event) -> Result<()> {
        if self.device.properties().vendor != event.device().properties().vendor {
            return event.synchronize();
        }
        let Some(raw) = event.pending() else { return Ok(()) };
        // SAFETY: both are alive, and of one driver.
        self.device.call(|driver| unsafe { driver.wait(self.raw, raw) })
    }

    /// Keeps `things` from being dropped before the work so far has ended. While a graph is being
    /// captured they are kept for good, since nobody tells us when it has run for the last time.
    pub fn hold(&self, things: impl Send + 'static) -> Result<()> {
        if self.device.is_cpu() {
            return Ok(());
        }
        let things = std::mem::ManuallyDrop::new(things);
        if !self.is_capturing()? {
            retire::release_finished(self.device);
            match self.record() {
                Ok(event) => event.hold(std::mem::ManuallyDrop::into_inner(things)),
                Err(_) => self.synchronize().map(|()| drop(std::mem::ManuallyDrop::into_inner(things)))?,
            }
        }
        Ok(())
    }

    /// Copies `src` to `dst`, which have one length. Where they overlap, the result is unspecified.
    /// The driver makes the host wait if either is ordinary host memory.
    pub fn copy(&self, dst: &Buffer, src: &Buffer) -> Result<()> {
        if dst.len() != src.len() {
            return Err(Error::invalid("dst", format!("it has {} bytes, but src has {}", dst.len(), src.len())));
        }
        // SAFETY: both buffers are held, whether or not all of the copy was queued.
        let queued = unsafe { copy_ranges(self, dst, src, [CopyRange { dst: 0, src: 0, len: dst.len() }]) };
        self.hold((dst.clone(), src.clone())).and(queued)
    }

    /// Sets every byte of `buffer`.
    pub fn fill(&self, buffer: &Buffer, byte: u8) -> Result<()> {
        // SAFETY: the buffer is held.
        let queued = unsafe { fill(self, buffer, byte) };
        self.hold(buffer.clone()).and(queued)
    }

    /// Writes `values` over all of `buffer`, after the work so far, and waits until that is done.
    pub fn write<T: Pod>(&self, buffer: &Buffer, values: &[T]) -> Result<()> {
        if buffer.len() != size_of_val(values) {
            let cause = format!("they have {} bytes, but the buffer has {}", size_of_val(values), buffer.len());
            return Err(Error::invalid("values", cause));
        }
        // SAFETY: `values` is only read, and only before `copy_now` returns.
        self.copy_now(buffer, &unsafe { Buffer::on_host(values.as_ptr() as u64, buffer.len(), ()) })
    }

    /// What `buffer` holds after the work so far, which this waits for.
    pub fn read<T: Pod>(&self, buffer: &Buffer) -> Result<Vec<T>> {
        if size_of::<T>() == 0 || !buffer.len().is_multiple_of(size_of::<T>()) {
            let cause = format!("its {} bytes are no whole number of {}", buffer.len(), std::any::type_name::<T>());
            return Err(Error::invalid("buffer", cause));
        }
        let mut values = vec![T::zeroed(); buffer.len() / size_of::<T>()];
        // SAFETY: `values` is ours alone, any bytes are a valid `T`, and `copy_now` is done with it when it returns.
        self.copy_now(&unsafe { Buffer::on_host(values.as_mut_ptr() as u64, buffer.len(), ()) }, buffer)?;
        Ok(values)
    }

    /// Copies, and has stopped touching both buffers when it returns.
    fn copy_now(&self, dst: &Buffer, src: &Buffer) -> Result<()> {
        if self.is_capturing()? {
            return Err(Error::invalid("stream", "it is capturing a graph, so the host cannot wait for it"));
        }
        // Between two host buffers the CPU copies, and it must first see what the GPU wrote.
        self.record_with(EventOptions::default().scope(Scope::System))?.synchronize()?;
        let on_host = dst.host_pointer().is_some() && src.host_pointer().is_some();
        let stream = if on_host { &Self::new(Device::cpu())? } else { self };
        // SAFETY: the copy has ended before the buffers' borrows do.
        let queued = unsafe { copy_ranges(stream, dst, src, [CopyRange { dst: 0, src: 0, len: dst.len() }]) };
        stream.synchronize().and(queued)
    }

    fn check_reach(&self, name: &str, buffer: &Buffer) -> Result<()> {
        let reachable = match buffer.kind() {
            MemoryKind::Device => buffer.device() == self.device,
            _ => true,
        };
        if reachable {
            return Ok(());
        }
        Err(Error::invalid(name, format!("it is on {}, but the stream is on {}", buffer.device(), self.device)))
    }
}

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
    stream.check_reach("dst", dst)?;
    stream.check_reach("src", src)?;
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
    if stream.device.is_cpu() {
        for copy in copies {
            // SAFETY: both ranges lie in host buffers, as checked above; they may overlap.
            unsafe { std::ptr::copy(copy.src as *const u8, copy.dst as *mut u8, copy.bytes) };
        }
        return Ok(());
    }
    // SAFETY: the ranges lie in the buffers, which the caller keeps alive.
    stream.device.call(|driver| unsafe {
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
    stream.check_reach("buffer", buffer)?;
    if buffer.is_empty() {
        return Ok(());
    }
    if stream.device.is_cpu() {
        // SAFETY: the CPU can reach the buffer, as checked above.
        unsafe { std::ptr::write_bytes(buffer.address() as *mut u8, byte, buffer.len()) };
        return Ok(());
    }
    crate::memory::pieces(buffer, stream.device)?.into_iter().try_for_each(|piece| {
        // SAFETY: the piece lies in the buffer, which the caller keeps alive.
        stream.device.call(|driver| unsafe { driver.fill(piece.device_address, byte, piece.len, stream.raw) })
    })
}

/// Sends `values` to the GPU in stream order, without waiting. Returns the copy on the GPU, and the
/// pinned copy that it comes from.
///
/// # Safety
/// Both buffers stay alive until the stream has passed this call.
pub unsafe fn upload<T: Pod>(stream: &Stream, values: &[T]) -> Result<(Buffer, Buffer)> {
    let bytes: &[u8] = bytemuck::cast_slice(values);
    let (on_gpu, pinned) = (scratch(stream.device, bytes.len())?, pinned_scratch(stream.device, bytes.len())?);
    // SAFETY: nothing else uses fresh scratch memory, which has this length; the caller keeps it alive.
    unsafe {
        std::ptr::copy_nonoverlapping(bytes.as_ptr(), pinned.address() as *mut u8, bytes.len());
        copy_ranges(stream, &on_gpu, &pinned, [CopyRange { dst: 0, src: 0, len: bytes.len() }])?;
    }
    Ok((on_gpu, pinned))
}
