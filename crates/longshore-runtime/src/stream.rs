//! Queues of work, and the copies that go on them.

use std::fmt;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use longshore_driver::RawStream;
use parking_lot::Mutex;

use crate::batch::CopyRange;
use crate::copy::{copy_range, fill};
use crate::kernel::ArgumentBlock;
use crate::{
    Buffer, Device, Error, Event, EventOptions, MemoryKind, Result, Scope, Vendor, interrupt, release, retire, vectors,
};

/// Work that runs in order on one device. On the CPU each call does its work before it returns.
///
/// Queued work still runs when the stream is dropped; on AMD, dropping waits for it.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    pub(crate) raw: RawStream,
    shared: Arc<Shared>,
}

/// What a stream's clones have in common.
struct Shared {
    device: Device,
    raw: RawStream,
    owned: bool,
    argument_block: Mutex<Option<ArgumentBlock>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(block) = self.argument_block.get_mut().take() {
            let _ = Stream::wrap(self.device, self.raw, false).hold(block);
        }
        if self.owned {
            // SAFETY: this is the last owner. Both drivers still run the work that is queued on it.
            let _ = self.device.call_beside_capture(|driver| unsafe { driver.destroy_stream(self.raw) });
        }
    }
}

/// Where an event was recorded. It does not keep the stream alive.
pub(crate) struct Origin {
    pub raw: RawStream,
    /// `None` for a stream that is borrowed.
    owner: Option<Weak<Shared>>,
}

impl Origin {
    /// HIP spoils a stream's capture if it is asked about any event of that stream, even one from before.
    pub fn forbids_questions(&self, device: Device) -> bool {
        if device.properties().vendor != Some(Vendor::Amd) {
            return false;
        }
        let owner = self.owner.as_ref().map(Weak::upgrade);
        // SAFETY: `owner` keeps a stream of ours alive. HIP would read a borrowed one for the question itself.
        !matches!(owner, Some(None)) && device.call(|driver| unsafe { driver.is_capturing(self.raw) }) == Ok(true)
    }
}

impl Stream {
    /// A new stream, independent of all others and of the default stream.
    pub fn new(device: Device) -> Result<Self> {
        if device.is_cpu() {
            return Ok(Self::wrap(device, RawStream(0), false));
        }
        // SAFETY: the device is current.
        let raw = device.call_beside_capture(|driver| unsafe { driver.create_stream() })?;
        Ok(Self::wrap(device, raw, true))
    }

    /// Borrows a `CUstream` or `hipStream_t`, such as torch's. 0 is the default stream.
    ///
    /// # Safety
    /// `handle` is a stream of `device` (on CUDA, of its primary context) that outlives this value
    /// and its clones. If it is the per-thread default stream, they all stay on this thread.
    pub unsafe fn from_raw(device: Device, handle: usize) -> Self {
        Self::wrap(device, RawStream(handle), false)
    }

    fn wrap(device: Device, raw: RawStream, owned: bool) -> Self {
        Self { device, raw, shared: Arc::new(Shared { device, raw, owned, argument_block: Mutex::default() }) }
    }

    pub(crate) fn origin(&self) -> Origin {
        Origin { raw: self.raw, owner: self.shared.owned.then(|| Arc::downgrade(&self.shared)) }
    }

    pub(crate) fn argument_block(&self) -> &Mutex<Option<ArgumentBlock>> {
        &self.shared.argument_block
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
            self.check_not_capturing()?;
            // SAFETY: `self` keeps the stream alive.
            self.device.call_beside_capture(|driver| unsafe { driver.synchronize_stream(self.raw) })?;
            retire::release_finished(self.device);
        }
        Ok(())
    }

    /// Whether all of its work has ended. It does not wait.
    pub fn is_idle(&self) -> Result<bool> {
        self.check_not_capturing()?;
        // SAFETY: `self` keeps the stream alive.
        Ok(self.device.is_cpu() || self.device.call_beside_capture(|driver| unsafe { driver.is_idle(self.raw) })?)
    }

    /// Whether its work is being captured into a graph, not run.
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: `self` keeps the stream alive.
        Ok(!self.device.is_cpu() && self.device.call(|driver| unsafe { driver.is_capturing(self.raw) })?)
    }

    /// Refuses here what the driver would refuse by spoiling the capture.
    pub(crate) fn check_not_capturing(&self) -> Result<()> {
        if self.is_capturing()? {
            return Err(Error::invalid("stream", "it is capturing a graph, so the host cannot wait for it"));
        }
        Ok(())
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
    /// CPU's stream, or another vendor's. Another GPU's event is widened to [`Scope::System`].
    ///
    /// A graph that is being captured cannot wait for work outside it, so that work must have ended.
    pub fn wait(&self, event: &Event) -> Result<()> {
        if self.device.properties().vendor != event.device().properties().vendor {
            return event.synchronize();
        }
        let widened;
        let event = if event.device() != self.device && release::falls_short(event) {
            widened = release::to_system(event.device(), Some(event))?;
            &widened
        } else {
            event
        };
        if event.pending().is_some() && !event.is_captured() && self.is_capturing()? && !event.is_complete()? {
            return Err(Error::invalid("stream", "it is capturing a graph, which cannot wait for work outside it"));
        }
        let Some(raw) = event.pending() else { return Ok(()) };
        // SAFETY: both are alive, and of one driver.
        self.device.call(|driver| unsafe { driver.wait(self.raw, raw) })
    }

    /// Keeps `things` from being dropped before the work so far has ended. While a graph is being
    /// captured they are kept for good, since it may be replayed at any time.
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
    /// The host waits if either is ordinary host memory, or if `src` may be non-coherent and `dst`
    /// is not device memory.
    pub fn copy(&self, dst: &Buffer, src: &Buffer) -> Result<()> {
        if dst.len() != src.len() {
            return Err(Error::invalid("dst", format!("it has {} bytes, but src has {}", dst.len(), src.len())));
        }
        // SAFETY: both buffers are held, whether or not all of the copy was queued.
        let queued = unsafe { copy_range(self, dst, src, CopyRange::first(dst.len())) };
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
        let mut values = vectors::zeros::<T>(buffer.len() / size_of::<T>())?;
        // SAFETY: `values` is ours alone, any bytes are a valid `T`, and `copy_now` is done with it when it returns.
        self.copy_now(&unsafe { Buffer::on_host(values.as_mut_ptr() as u64, buffer.len(), ()) }, buffer)?;
        Ok(values)
    }

    /// Copies, and has stopped touching both buffers when it returns.
    fn copy_now(&self, dst: &Buffer, src: &Buffer) -> Result<()> {
        self.check_not_capturing()?;
        interrupt::until(|| self.is_idle())?;
        // Between two host buffers the CPU copies, and it must first see what the GPU wrote.
        self.record_with(EventOptions::default().scope(Scope::System))?.synchronize()?;
        // Not every system lets the CPU touch managed memory while a GPU works.
        let is_plain = |buffer: &Buffer| matches!(buffer.kind(), MemoryKind::Host | MemoryKind::Pinned);
        let on_host = is_plain(dst) && is_plain(src);
        let stream = if on_host { &Self::new(Device::cpu())? } else { self };
        // SAFETY: the copy has ended before the buffers' borrows do.
        let queued = unsafe { copy_range(stream, dst, src, CopyRange::first(dst.len())) };
        stream.synchronize().and(queued)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", &self.device).field("handle", &self.raw.0).finish_non_exhaustive()
    }
}
