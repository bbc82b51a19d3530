//! A GPU's copy engine in one direction: the streams that feed it, and its staging memory.
//!
//! The engine serves one stream for as long as that has copies ready, which would hold up the model's own
//! copies for a whole transfer. So our bursts go on two streams in turn, and each waits for the one before it.
//! Between any two of them the engine finds a stream waiting, and looks for other work.
//!
//! Each direction has its own, whatever the number of pools, so that a load never queues behind a save.

use std::ops::Range;

use longshore_runtime::internal::{allocate_without_waiting, fill, state};
use longshore_runtime::{Buffer, Device, Error, Event, EventOptions, Result, Scope, Stream};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::describe::Direction;
use crate::plan::{BURST_BYTES, STAGING_BUFFERS, StagingLayout};

/// What tells staging layouts apart: the route's number, the pairs, the slots of a unit, and the buffers.
type LayoutKey = (u64, Range<usize>, usize, usize);

#[derive(Default)]
struct StagingBuffer {
    /// After the last work on it.
    free: Option<Event>,
    /// The layout whose padding is known to be zeros here.
    zeroed_for: Option<LayoutKey>,
}

pub(crate) struct CopyEngine {
    /// The next to be used comes first.
    streams: [Stream; 2],
    /// It never waits for other work.
    ahead: Stream,
    memory: Buffer,
    buffers: [StagingBuffer; STAGING_BUFFERS],
    /// The buffers of the chunk that is being queued.
    taken: Range<usize>,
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

    /// `None` if it has no memory, or if another stream's transfer is using it and this one does not wait its turn;
    /// or if the earlier work on it cannot be waited for.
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
        let mut earlier = engine.buffers.iter().flat_map(|buffer| &buffer.free).chain(&engine.last_copy);
        ((is_free || waits) && !earlier.any(Event::is_out_of_reach)).then_some(engine)
    }

    fn new(device: Device) -> Result<Self> {
        let memory = allocate_without_waiting(device, STAGING_BUFFERS * BURST_BYTES as usize)?;
        let (streams, ahead) = ([Stream::new(device)?, Stream::new(device)?], Stream::new(device)?);
        Ok(Self { streams, ahead, memory, buffers: Default::default(), taken: 0..0, last_copy: None, user: None })
    }

    /// Whether no earlier transfer is using it.
    pub(super) fn is_idle(&self) -> bool {
        self.user.is_none()
    }

    /// The staging memory of the chunk that is being queued.
    pub(super) fn staging(&self) -> Result<Buffer> {
        self.memory.slice(self.taken.start * BURST_BYTES as usize, self.taken.len() * BURST_BYTES as usize)
    }

    /// Goes on to the next staging buffers, for a chunk that `stream` will start to fill.
    pub(super) fn take_buffers(&mut self, layout: &StagingLayout, stream: &Stream) -> Result<()> {
        let next = self.taken.end.next_multiple_of(layout.buffers);
        let first = if next + layout.buffers <= STAGING_BUFFERS { next } else { 0 };
        self.taken = first..first + layout.buffers;
        self.buffers[self.taken.clone()].iter().flat_map(|buffer| &buffer.free).try_for_each(|free| stream.wait(free))
    }

    pub(super) fn release_buffers(&mut self, free: &Event) {
        self.buffers[self.taken.clone()].iter_mut().for_each(|buffer| buffer.free = Some(free.clone()));
    }

    /// Before a gather, so that no other pool's rows reach the host as padding. Gathers in one layout write
    /// the same bytes each time, so zeros in between last until another layout comes.
    pub(super) fn clear_padding(&mut self, route: u64, layout: &StagingLayout, stream: &Stream) -> Result<()> {
        let key = layout.has_padding.then(|| (route, layout.pairs.clone(), layout.unit_slots, layout.buffers));
        let taken = self.taken.clone();
        if key.is_some() && self.buffers[taken.clone()].iter().any(|buffer| buffer.zeroed_for != key) {
            // SAFETY: staging memory is never freed.
            unsafe { fill(stream, &self.staging()?, 0) }?;
        }
        self.buffers[taken].iter_mut().for_each(|buffer| buffer.zeroed_for = key.clone());
        Ok(())
    }

    /// For what a transfer can do before the caller's stream has reached it.
    pub(super) fn ahead(&self) -> &Stream {
        &self.ahead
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
        self.streams.iter().chain([&self.ahead, stream]).map(Stream::synchronize).fold(Ok(()), Result::and)
    }
}
