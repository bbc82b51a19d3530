//! A GPU's copy engine in one direction: the streams that feed it, and its staging memory.
//!
//! The engine serves one stream for as long as that has copies ready, which would hold up the model's own
//! copies for a whole transfer. So our chunks go on two streams in turn, and each waits for the one before it.
//! Between any two of them the engine finds a stream waiting, and looks for other work.
//!
//! Each direction has its own, whatever the number of pools, so that a load never queues behind a save.

use std::ops::Range;

use longshore_runtime::internal::{allocate_without_waiting, fill, state};
use longshore_runtime::{Buffer, Device, Error, Event, EventOptions, Result, Scope, Stream};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::describe::Direction;
use crate::plan::STAGING_BUFFER_BYTES;

/// Enough that the copies go on while a kernel waits for the end of one of the model's, for up to a millisecond.
const STAGING_BUFFERS: usize = 6;

/// A staging layout of some route: its number, its pairs, and the slots of its unit.
pub(super) type LayoutKey = (u64, Range<usize>, usize);

struct StagingBuffer {
    memory: Buffer,
    /// After the last work on it.
    free: Option<Event>,
    /// The layout whose padding is known to be zeros here.
    zeroed_for: Option<LayoutKey>,
}

pub(crate) struct CopyEngine {
    /// The next to be used comes first.
    streams: [Stream; 2],
    /// The one in use comes first.
    buffers: Vec<StagingBuffer>,
    last_copy: Option<Event>,
    /// The stream of the last transfer and its end, until that is known to have come.
    user: Option<(usize, Event)>,
}

/// `None` until it has been asked for. A failure is kept, so that transfers do not try again and again.
type Slot = Mutex<Option<Result<CopyEngine>>>;

#[derive(Default)]
struct Engines {
    inward: Slot,
    outward: Slot,
}

fn slot(device: Device, direction: Direction) -> MutexGuard<'static, Option<Result<CopyEngine>>> {
    let engines = state::<Engines>(device);
    if direction == Direction::Outward { engines.outward.lock() } else { engines.inward.lock() }
}

/// The copy engine and the GPU's caches see each other's writes only across events of this kind.
pub(super) fn released() -> EventOptions {
    EventOptions::default().scope(Scope::System)
}

impl CopyEngine {
    /// Takes its memory now, even if an earlier try has failed.
    pub fn prepare(device: Device, direction: Direction) -> Result<()> {
        let mut slot = slot(device, direction);
        slot.take_if(|made| made.is_err());
        slot.get_or_insert_with(|| Self::new(device)).as_ref().map(drop).map_err(Error::clone)
    }

    /// `None` if it has no memory, or if another stream's transfer is using it and this one does not wait its turn.
    pub fn claim(stream: &Stream, direction: Direction, waits: bool) -> Option<MappedMutexGuard<'static, Self>> {
        let device = stream.device();
        let made = MutexGuard::try_map(slot(device, direction), |slot| {
            slot.get_or_insert_with(|| Self::new(device)).as_mut().ok()
        });
        let mut engine = made.ok()?;
        if engine.user.take_if(|(_, end)| end.is_complete() == Ok(true)).is_some() {
            engine.last_copy = None;
        }
        let is_free = engine.user.as_ref().is_none_or(|&(user, _)| user == stream.as_raw());
        (is_free || waits).then_some(engine)
    }

    fn new(device: Device) -> Result<Self> {
        let bytes = STAGING_BUFFER_BYTES as usize;
        let memory = allocate_without_waiting(device, STAGING_BUFFERS * bytes)?;
        let buffer = |n| Ok(StagingBuffer { memory: memory.slice(n * bytes, bytes)?, free: None, zeroed_for: None });
        let buffers = (0..STAGING_BUFFERS).map(buffer).collect::<Result<_>>()?;
        Ok(Self { streams: [Stream::new(device)?, Stream::new(device)?], buffers, last_copy: None, user: None })
    }

    /// Whether no earlier transfer is using it.
    pub(super) fn is_idle(&self) -> bool {
        self.user.is_none()
    }

    /// The staging buffer in use.
    pub(super) fn buffer(&self) -> &Buffer {
        &self.buffers[0].memory
    }

    /// Goes on to the next staging buffer, which `stream` will fill.
    pub(super) fn take_buffer(&mut self, stream: &Stream) -> Result<()> {
        self.buffers.rotate_left(1);
        self.buffers[0].free.iter().try_for_each(|free| stream.wait(free))
    }

    pub(super) fn release_buffer(&mut self, free: Event) {
        self.buffers[0].free = Some(free);
    }

    /// Before a gather, so that no other pool's rows reach the host as padding. Gathers in one layout write
    /// the same bytes each time, so zeros in between last until another layout comes.
    pub(super) fn clear_padding(&mut self, stream: &Stream, padded: Option<LayoutKey>) -> Result<()> {
        let buffer = &mut self.buffers[0];
        if padded.is_some() && buffer.zeroed_for.take() != padded {
            // SAFETY: staging memory is never freed.
            unsafe { fill(stream, &buffer.memory, 0) }?;
        }
        buffer.zeroed_for = padded;
        Ok(())
    }

    pub(super) fn next_stream(&mut self) -> Stream {
        self.streams.swap(0, 1);
        self.streams[0].clone()
    }

    /// Makes `stream` wait for the copies so far.
    pub(super) fn join(&self, stream: &Stream) -> Result<()> {
        self.last_copy.iter().try_for_each(|copy| stream.wait(copy))
    }

    pub(super) fn note_copy(&mut self, end: Event) {
        self.last_copy = Some(end);
    }

    /// `end` follows this transfer's copies, and so all earlier ones.
    pub(super) fn note_transfer(&mut self, stream: &Stream, end: Event) {
        self.user = Some((stream.as_raw(), end));
    }

    /// After an error no event can be trusted to cover what was queued, so the next user must find all at rest.
    pub(super) fn recover(&self, stream: &Stream) -> Result<()> {
        self.streams.iter().chain([stream]).map(Stream::synchronize).fold(Ok(()), Result::and)
    }
}
