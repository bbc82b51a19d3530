//! A transfer under way, and how its failure reaches the caller.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use longshore_runtime::internal::check_not_forked;
use longshore_runtime::{Buffer, Event, Result, Stream};
use parking_lot::Mutex;

use crate::codec::{Overflow, Tally};
use crate::describe::Sides;
use crate::error::{ListName, TransferError};
use crate::plan::Carrier;

/// Which of a transfer's fault words receives a bad index of each list.
pub(crate) const FAULT_WORDS: Sides<usize> = Sides { dst: 0, src: 1 };

/// What an executor has queued.
pub(crate) struct Queued {
    pub start: Event,
    /// When each group of layers has arrived.
    pub arrivals: Vec<(Range<usize>, Event)>,
    pub end: Event,
    /// Two pinned words that receive a bad index of each list. `None` if the host checked them all.
    pub faults: Option<Buffer>,
    pub overflow: Overflow,
    pub carrier: Carrier,
}

/// The bytes of some rows, and the least that they take on the link.
pub(crate) struct Size {
    pub rows: u64,
    pub link: u64,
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
    carrier: Carrier,
}

struct Outcome {
    tally: Tally,
    /// The most overflow that it has room for, where its rows could have more.
    ration: OnceLock<u64>,
    faults: Option<Buffer>,
    /// Each list's name, and how many slots it indexes.
    lists: Sides<(ListName, u64)>,
    reported: AtomicBool,
}

impl Transfer {
    pub(crate) fn new(queued: Queued, size: Size, lists: Sides<(ListName, u64)>, watchlist: &Watchlist) -> Self {
        let Queued { start, arrivals, end, faults, overflow, carrier } = queued;
        let (tally, ration) = (Tally { end, overflow }, OnceLock::new());
        let outcome = Arc::new(Outcome { tally, ration, faults, lists, reported: false.into() });
        if outcome.faults.is_some() {
            watchlist.add(&outcome);
        }
        Self { start, arrivals, outcome, size, carrier }
    }

    /// Makes it fail if its overflow comes to more than `ration`.
    pub(crate) fn rationed(self, ration: Option<u64>, watchlist: &Watchlist) -> Self {
        if let Some(ration) = ration {
            self.outcome.ration.get_or_init(|| ration);
            if matches!(self.outcome.tally.overflow, Overflow::Tallied(_)) {
                watchlist.add(&self.outcome);
            }
        }
        self
    }

    /// Gives its groups of layers the numbers that the caller knows them by.
    pub(crate) fn renumbered(mut self, number: impl Fn(&Range<usize>) -> Range<usize>) -> Self {
        self.arrivals.iter_mut().for_each(|(layers, _)| *layers = number(layers));
        self
    }

    pub(crate) fn tally(&self) -> Tally {
        self.outcome.tally.clone()
    }

    /// Silences its failure, for a transfer whose bad indices another one will report.
    pub(crate) fn unheeded(self) -> Self {
        self.outcome.reported.store(true, Relaxed);
        self
    }

    /// Makes `stream`'s later work wait until `layer` has arrived. The host does not wait. A stream that is capturing
    /// a graph is refused, unless the layer is there already.
    pub fn wait_layer(&self, layer: usize, stream: &Stream) -> Result<()> {
        match self.arrivals.iter().find(|(layers, _)| layers.contains(&layer)) {
            Some((_, arrived)) => stream.wait(arrived),
            None => Err(TransferError::LayerNotMoved { layer }.into()),
        }
    }

    /// Whether it has ended, or the error if it has failed. It does not wait.
    pub fn done(&self) -> Result<bool> {
        if !self.outcome.tally.end.is_complete()? {
            return Ok(false);
        }
        self.synchronize().map(|()| true)
    }

    /// Waits for it to end, and returns the error if it has failed.
    pub fn synchronize(&self) -> Result<()> {
        self.outcome.tally.end.synchronize_or_interrupt()?;
        self.outcome.reported.store(true, Relaxed);
        self.outcome.fault().map_or(Ok(()), |fault| Err(fault.into()))
    }

    /// What takes its rows over the link.
    pub fn carrier(&self) -> Carrier {
        self.carrier
    }

    /// The bytes of the rows that it moves.
    pub fn bytes(&self) -> u64 {
        self.size.rows
    }

    /// The bytes that crossed the link for them, which only packing or a codec makes differ; or `None` if
    /// it has not ended.
    pub fn link_bytes(&self) -> Result<Option<u64>> {
        Ok(self.outcome.tally.peek()?.map(|overflow| self.size.link + overflow))
    }

    /// Its time from its turn on the stream to its end, or `None` if it has not ended.
    pub fn elapsed(&self) -> Result<Option<Duration>> {
        self.outcome.tally.end.is_complete()?.then(|| self.outcome.tally.end.elapsed_since(&self.start)).transpose()
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("bytes", &self.bytes()).finish_non_exhaustive()
    }
}

impl Outcome {
    fn fault(&self) -> Option<TransferError> {
        let is_outgrown = |&ration: &u64| matches!(self.tally.peek(), Ok(Some(overflow)) if overflow > ration);
        self.bad_index().or_else(|| self.ration.get().is_some_and(is_outgrown).then_some(TransferError::RowsChanged))
    }

    /// The bad index that the GPU has met so far. A forked child has none of the pinned memory, and sees none.
    fn bad_index(&self) -> Option<TransferError> {
        let words = self.faults.as_ref().filter(|_| check_not_forked().is_ok())?.host_pointer()?.cast::<i64>();
        self.lists.zip(FAULT_WORDS).both().find_map(|((list, slots), word)| {
            // SAFETY: the buffer holds two aligned words of coherent memory, which the GPU writes whole.
            let index = unsafe { words.add(word).read_volatile() };
            // 0 is always a slot, so it can mean "none".
            (index != 0).then_some(TransferError::SkippedRow { list, index, slots })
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
pub(crate) struct Watchlist {
    outcomes: Mutex<VecDeque<Arc<Outcome>>>,
    /// Only transfers on a GPU use it, so a forked child never takes the lock, which may be held for good.
    is_used: AtomicBool,
}

impl Watchlist {
    fn add(&self, outcome: &Arc<Outcome>) {
        self.is_used.store(true, Relaxed);
        self.outcomes.lock().push_back(outcome.clone());
    }

    /// The oldest failure among them that nobody has heard of.
    pub fn check(&self) -> Result<(), TransferError> {
        if !self.is_used.load(Relaxed) || check_not_forked().is_err() {
            return Ok(());
        }
        let mut outcomes = self.outcomes.lock();
        outcomes.retain(|outcome| !outcome.reported.load(Relaxed));
        // Asked first: only what had ended before its words were read is known to be sound.
        let ended = outcomes.iter().take_while(|outcome| outcome.tally.end.is_complete() != Ok(false)).count();
        for outcome in outcomes.iter() {
            if let Some(fault) = outcome.fault().filter(|_| !outcome.reported.swap(true, Relaxed)) {
                return Err(TransferError::Earlier(fault.into()));
            }
        }
        outcomes.drain(..ended);
        Ok(())
    }
}
