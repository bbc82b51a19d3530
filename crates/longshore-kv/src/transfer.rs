//! A transfer under way, and how its failure reaches the caller.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use longshore_runtime::{Buffer, Error, Event, Result, Stream};
use parking_lot::Mutex;

use crate::packing::TILE_OVERFLOW_BYTES;

/// What a back end has queued.
pub(crate) struct Sent {
    pub start: Event,
    /// When each group of layers has arrived.
    pub arrivals: Vec<(Range<usize>, Event)>,
    pub end: Event,
    /// Two pinned words that receive a bad index of each side. `None` if the host checked them all.
    pub faults: Option<Buffer>,
    pub wide_tiles: WideTiles,
}

/// How many tiles did not pack.
pub(crate) enum WideTiles {
    Counted(u64),
    /// Pinned words, whose sum it is once the transfer has ended.
    Tallied(Vec<Buffer>),
}

/// The bytes of some rows, and what they take on the link if all that can pack does.
#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    pub rows: u64,
    pub link: u64,
}

impl Size {
    pub fn plus(self, other: Self) -> Self {
        Self { rows: self.rows.saturating_add(other.rows), link: self.link.saturating_add(other.link) }
    }

    pub fn times(self, count: u64) -> Self {
        Self { rows: self.rows.saturating_mul(count), link: self.link.saturating_mul(count) }
    }
}

/// Rows on their way. Dropping it neither waits nor cancels.
///
/// A failure that nobody has asked about is returned, once, by its pool's next transfer, which then does
/// not start. That of a [`copy_rows`](crate::copy_rows) is returned by the next one on the same thread.
pub struct Transfer {
    start: Event,
    arrivals: Vec<(Range<usize>, Event)>,
    outcome: Arc<Outcome>,
    size: Size,
    wide_tiles: WideTiles,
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
        size: Size,
        slots: [u64; 2],
        index_names: [&'static str; 2],
        pool: Option<&Unasked>,
    ) -> Self {
        let Sent { start, arrivals, end, faults, wide_tiles } = sent;
        let outcome =
            Arc::new(Outcome { end, faults, slots, index_names, reported: false.into(), process: std::process::id() });
        if outcome.faults.is_some() {
            let watch = |unasked: &Unasked| unasked.0.lock().push_back(outcome.clone());
            pool.map_or_else(|| ON_THIS_THREAD.with(watch), watch);
        }
        Self { start, arrivals, outcome, size, wide_tiles }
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
        self.outcome.fault(std::process::id()).map_or(Ok(()), Err)
    }

    /// The bytes of the rows that it moves.
    pub fn bytes(&self) -> u64 {
        self.size.rows
    }

    /// The bytes that crossed the link for them, which only a packed pool makes differ; or `None` if
    /// it has not ended.
    pub fn link_bytes(&self) -> Result<Option<u64>> {
        if matches!(self.wide_tiles, WideTiles::Tallied(_)) && self.outcome.process != std::process::id() {
            return Err(Error::Unavailable("the transfer belongs to the process that this one was forked from".into()));
        }
        let wide_tiles = || match &self.wide_tiles {
            WideTiles::Counted(count) => *count,
            WideTiles::Tallied(tallies) => tallies.iter().map(sum_of_words).sum(),
        };
        Ok(self.outcome.end.is_complete()?.then(|| self.size.link + wide_tiles() * TILE_OVERFLOW_BYTES))
    }

    /// Its time from its turn on the stream to its end, or `None` if it has not ended.
    pub fn elapsed(&self) -> Result<Option<Duration>> {
        self.outcome.end.is_complete()?.then(|| self.outcome.end.elapsed_since(&self.start)).transpose()
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("bytes", &self.bytes()).finish_non_exhaustive()
    }
}

fn sum_of_words(words: &Buffer) -> u64 {
    // SAFETY: tallies are aligned words of coherent host memory.
    (0..words.len() / 8).map(|n| unsafe { (words.address() as *const u64).add(n).read_volatile() }).sum()
}

impl Outcome {
    /// The bad index that the GPU has met so far, if any, and if `process` is the one that asked for it.
    fn fault(&self, process: u32) -> Option<Error> {
        let words = self.faults.as_ref().filter(|_| self.process == process)?.host_pointer()?.cast::<i64>();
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
        if let Some(fault) = self.fault(std::process::id()).filter(|_| !*self.reported.get_mut()) {
            tracing::error!("a transfer failed, and no later call was there to say so: {fault}");
        }
    }
}

/// Transfers that may yet turn out to have failed.
#[derive(Default)]
pub(crate) struct Unasked(Mutex<VecDeque<Arc<Outcome>>>);

thread_local!(static ON_THIS_THREAD: Unasked = Unasked::default());

impl Unasked {
    /// The oldest failure that nobody has heard of: of `pool`, or else of this thread's `copy_rows`.
    pub fn raise(pool: Option<&Self>) -> Result<()> {
        pool.map_or_else(|| ON_THIS_THREAD.with(Self::raise_own), Self::raise_own)
    }

    pub fn raise_own(&self) -> Result<()> {
        let mut outcomes = self.0.lock();
        outcomes.retain(|outcome| !outcome.reported.load(Relaxed));
        // Asked first: only what had ended before its words were read is known to be sound.
        let ended = outcomes.iter().take_while(|outcome| outcome.end.is_complete() != Ok(false)).count();
        let process = std::process::id();
        for outcome in outcomes.iter() {
            if let Some(fault) = outcome.fault(process).filter(|_| !outcome.reported.swap(true, Relaxed)) {
                return Err(Error::OutOfRange(format!("an earlier transfer failed: {fault}")));
            }
        }
        outcomes.drain(..ended);
        Ok(())
    }
}
