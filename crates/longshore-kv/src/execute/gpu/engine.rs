//! The copy engine's stream and staging memory.
//!
//! The caller's stream gathers a chunk into one staging buffer, while a stream of ours copies the other to the
//! host. Each GPU has one such pair, whatever the number of pools and streams, so staged saves take turns.

use longshore_runtime::internal::{CopyBatch, scratch, state};
use longshore_runtime::{Buffer, Device, Event, EventOptions, Result, Scope, Stream};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::plan::STAGING_BUFFER_BYTES;

struct StagingBuffer {
    memory: Buffer,
    /// After the last copy out of it.
    free: Option<Event>,
}

pub(crate) struct CopyEngine {
    copier: Stream,
    /// The one that was filled last comes first.
    buffers: [StagingBuffer; 2],
}

impl CopyEngine {
    pub fn lock(device: Device) -> Result<MappedMutexGuard<'static, Self>> {
        let unmade = match MutexGuard::try_map(state::<Mutex<Option<Self>>>(device).lock(), Option::as_mut) {
            Ok(engine) => return Ok(engine),
            Err(slot) => slot,
        };
        let buffer =
            || scratch(device, STAGING_BUFFER_BYTES as usize).map(|memory| StagingBuffer { memory, free: None });
        let engine = Self { copier: Stream::new(device)?, buffers: [buffer()?, buffer()?] };
        Ok(MutexGuard::map(unmade, |slot| slot.insert(engine)))
    }

    /// The address of a buffer for `stream` to fill.
    pub(super) fn next_buffer(&mut self, stream: &Stream) -> Result<u64> {
        self.buffers.swap(0, 1);
        self.buffers[0].free.iter().try_for_each(|free| stream.wait(free))?;
        Ok(self.buffers[0].memory.address())
    }

    /// Has `copy` empty the buffer that `stream` has filled.
    pub(super) fn drain(
        &mut self,
        stream: &Stream,
        copy: impl FnOnce(&mut CopyBatch<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        // The copy engine may read memory past the caches that the gather wrote to.
        self.copier.wait(&stream.record_with(EventOptions::default().scope(Scope::System))?)?;
        copy(&mut CopyBatch::new(&self.copier), &self.buffers[0].memory)?;
        self.buffers[0].free = Some(self.copier.record()?);
        Ok(())
    }

    /// Makes `stream` wait for the copies so far.
    pub(super) fn join(&self, stream: &Stream) -> Result<()> {
        self.buffers[0].free.iter().try_for_each(|free| stream.wait(free))
    }

    /// After an error no event can be trusted to cover what was queued, so the next user must find all at rest.
    pub(super) fn recover(&mut self, stream: &Stream) -> Result<()> {
        stream.synchronize().and(self.copier.synchronize())
    }
}
