//! A transfer under way, and how its failure reaches the caller.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use longshore_runtime::{Buffer, Error, Event, Result, Stream};
use parking_lot::Mutex;

/// What a back end has queued.
pub(crate) struct Sent {
    pub start: Event,
    /// When each group of layers has arrived.
    pub arrivals: Vec<(Range<usize>, Event)>,
    pub end: Event,
    /// Two pinned words that receive a bad index of each side. `None` if the host checked them all.
    pub faults: Option<Buffer>,
}

/// Rows on their way. Dropping it neither waits nor cancels.
///
/// A failure that nobody has asked about is returned, once, by the next transfer that is started on
/// the same thread or the same pool; that transfer then does not start.
pub struct Transfer {
    start: Event,
    arrivals: Vec<(Range<usize>, Event)>,
    outcome: Arc<Outcome>,
    bytes: u64,
}

struct Outcome {
    end: Event,
    faults: Option<Buffer>,
    slots: [u64; 2],
    index_names: [&'static str; 2],
    reported: AtomicBool,
    /// A forked child inherits this value, but neither the transfer nor its pinned memory.
    process: u32,
}

impl Transfer {
    pub(crate) fn new(
        sent: Sent,
        bytes: u64,
        slots: [u64; 2],
        index_names: [&'static str; 2],
        pool: Option<&Unasked>,
    ) -> Self {
        let Sent { start, arrivals, end, faults } = sent;
        let outcome =
            Arc::new(Outcome { end, faults, slots, index_names, reported: false.into(), process: std::process::id() });
        if outcome.faults.is_some() {
            let watch = |unasked: &Unasked| unasked.0.lock().push_back(outcome.clone());
            ON_THIS_THREAD.with(watch);
            pool.map(watch);
        }
        Self { start, arrivals, outcome, bytes }
    }

    /// Makes `stream`'s later work wait until `layer` has arrived. The host does not wait.
    pub fn wait_layer(&self, layer: usize, stream: &Stream) -> Result<()> {
        match self.arrivals.iter().find(|(layers, _)| layers.contains(&layer)) {
            Some((_, arrived)) => stream.wait(arrived),
            None => Err(Error::OutOfRange(format!("layer: {layer} is not part of this transfer"))),
        }
    }

    /// Whether it has ended, or the error if it has failed. It does not wait.
    pub fn done(&self) -> Result<bool> {
        if !self.outcome.end.is_complete()? {
            return Ok(false);
        }
        self.synchronize().map(|()| true)
    }

    /// Waits for it to end, and returns the error if it has failed.
    pub fn synchronize(&self) -> Result<()> {
        self.outcome.end.synchronize()?;
        self.outcome.reported.store(true, Relaxed);
        self.outcome.fault().map_or(Ok(()), Err)
    }

    /// The bytes of the rows that it moves.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Its time from its turn on the stream to its end, or `None` if it has not ended.
    pub fn elapsed(&self) -> Result<Option<Duration>> {
        self.outcome.end.is_complete()?.then(|| self.outcome.end.elapsed_since(&self.start)).transpose()
    }
}

impl Outcome {
    /// The bad index that the GPU has met so far, if any.
    fn fault(&self) -> Option<Error> {
        let words = self.faults.as_ref().filter(|_| self.process == std::process::id())?.host_pointer()?.cast::<i64>();
        (0..2).find_map(|side| {
            // SAFETY: the buffer holds two aligned words of coherent memory, which the GPU writes whole.
            let index = unsafe { words.add(side).read_volatile() };
            let (name, slots) = (self.index_names[side], self.slots[side]);
            // 0 is always a slot, so it can mean "none".
            (index != 0).then(|| {
                Error::OutOfRange(format!("{name} holds {index}, but there are {slots} slots; that row was skipped"))
            })
        })
    }
}

impl Drop for Outcome {
    fn drop(&mut self) {
        if let Some(fault) = self.fault().filter(|_| !*self.reported.get_mut()) {
            tracing::error!("a transfer failed, and no later call was there to say so: {fault}");
        }
    }
}

/// Transfers that may yet turn out to have failed.
#[derive(Default)]
pub(crate) struct Unasked(Mutex<VecDeque<Arc<Outcome>>>);

thread_local!(static ON_THIS_THREAD: Unasked = Unasked::default());

impl Unasked {
    /// The oldest failure of this thread or of `pool` that nobody has heard of.
    pub fn raise(pool: Option<&Self>) -> Result<()> {
        ON_THIS_THREAD.with(Self::raise_own)?;
        pool.map_or(Ok(()), Self::raise_own)
    }

    pub fn raise_own(&self) -> Result<()> {
        let mut outcomes = self.0.lock();
        outcomes.retain(|outcome| !outcome.reported.load(Relaxed));
        // Asked first: only what had ended before its words were read is known to be sound.
        let ended = outcomes.iter().take_while(|outcome| outcome.end.is_complete() != Ok(false)).count();
        for outcome in outcomes.iter() {
            if let Some(fault) = outcome.fault().filter(|_| !outcome.reported.swap(true, Relaxed)) {
                return Err(Error::OutOfRange(format!("an earlier transfer failed: {fault}")));
            }
        }
        outcomes.drain(..ended);
        Ok(())
    }
}
