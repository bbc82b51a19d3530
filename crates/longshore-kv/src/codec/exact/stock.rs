//! Admitting saves: each starts only once the reserve has blocks for it, since it cannot be taken back.
//!
//! A save whose worst case fits starts at once. Any other is measured first, and the reserve grows if even that is too much.

use std::collections::VecDeque;
use std::process;

use longshore_runtime::internal::settle;
use longshore_runtime::{Error, Result};
use parking_lot::MutexGuard;

use super::{BLOCK_BYTES, Reserve};
use crate::codec::Tally;

/// One in so many of the blocks that a sweep looks at should be unused, or sweeps would cost more than the saves do.
const SLACK: usize = 8;

/// One pool's claim on its reserve.
pub(super) struct Stock {
    /// A forked child has a copy of all this, and must not take it for its own.
    maker: u32,
    claimant: u32,
    shelves: Vec<usize>,
    /// Where the next sweep starts.
    next_shelf: usize,
    /// What the last one offered, or `None` before the first.
    swept: Option<usize>,
    /// The blocks that kernels have taken since, counting a save that has not ended as all that it was promised.
    taken: usize,
    under_way: VecDeque<(Tally, usize)>,
    /// Whether a save has failed that may have queued some of its work.
    has_strays: bool,
}

impl Default for Stock {
    fn default() -> Self {
        let (shelves, under_way, maker) = (Vec::new(), VecDeque::new(), process::id());
        Self { maker, claimant: maker, shelves, next_shelf: 0, swept: None, taken: 0, under_way, has_strays: false }
    }
}

impl Stock {
    /// `None` in a forked child.
    pub fn take_own_shelves(&mut self) -> Option<Vec<usize>> {
        (self.maker == process::id()).then(|| std::mem::take(&mut self.shelves))
    }

    /// Takes back what the oldest saves did not need, once they have ended.
    fn reckon(&mut self, waits: bool) -> Result<()> {
        while let Some((tally, promised)) = self.under_way.front() {
            let Some(bytes) = (if waits { Some(tally.wait()?) } else { tally.peek()? }) else { break };
            self.taken -= promised.saturating_sub(bytes as usize / BLOCK_BYTES);
            self.under_way.pop_front();
        }
        Ok(())
    }
}

/// The right to take some blocks. No other save or import is admitted while it lasts.
pub(crate) struct Admission<'a> {
    reserve: &'a Reserve,
    stock: MutexGuard<'a, Stock>,
    blocks: usize,
}

impl Reserve {
    /// For a save that may take `most` bytes of the reserve. `measure` waits, and finds how many it will.
    pub fn admit(&self, most: u64, measure: impl FnOnce() -> Result<u64>) -> Result<Admission<'_>> {
        let mut admission = self.ask_for(most)?;
        if !admission.fits() && admission.stock.swept.is_none_or(|swept| admission.left() < swept / 2) {
            admission.restock(0)?;
        }
        if admission.fits() {
            return Ok(admission);
        }
        drop(admission);

        let mut admission = self.ask_for(measure()?)?;
        if !admission.fits() {
            admission.stock.reckon(true)?;
        }
        if !admission.fits() {
            admission.restock(admission.blocks)?;
        }
        Ok(admission)
    }

    fn ask_for(&self, bytes: u64) -> Result<Admission<'_>> {
        let mut stock = self.stock.lock();
        if self.is_shared && stock.claimant != process::id() {
            self.withdraw();
            *stock = Stock { maker: stock.maker, ..Stock::default() };
        }
        stock.reckon(false)?;
        Ok(Admission { reserve: self, stock, blocks: bytes as usize / BLOCK_BYTES })
    }
}

impl Admission<'_> {
    /// Notes what came of starting the save.
    pub fn spend(mut self, started: Result<Tally, &Error>) {
        // The CPU has taken its blocks by now, and a call that is refused queues nothing.
        if self.reserve.device.is_cpu() || matches!(started, Err(Error::Invalid(_) | Error::OutOfRange(_))) {
            return;
        }
        self.stock.taken += self.blocks;
        match started {
            Ok(tally) => self.stock.under_way.push_back((tally, self.blocks)),
            Err(_) => self.stock.has_strays = true,
        }
    }

    fn left(&self) -> usize {
        self.reserve.offered().saturating_sub(self.stock.taken)
    }

    fn fits(&self) -> bool {
        self.blocks <= self.left()
    }

    /// Waits for this pool's saves, and then finds it `needed` blocks, or its share of an extent if that is more and is there.
    fn restock(&mut self, needed: usize) -> Result<()> {
        let (reserve, stock) = (self.reserve, &mut *self.stock);
        stock.reckon(true)?;
        if stock.has_strays {
            settle(reserve.device)?;
        }
        reserve.withdraw();
        (stock.taken, stock.swept, stock.has_strays) = (0, None, false);
        stock.shelves.drain(..).for_each(|shelf| reserve.release(shelf));
        reserve.catch_up()?;

        let (mut unused, wanted) = (Vec::new(), needed.max(reserve.size.extent_blocks / reserve.users()));
        let (mut known, first) = (reserve.shelves(), stock.next_shelf);
        let mut shelves = Vec::from_iter((0..known).map(|nth| (first + nth) % known));
        loop {
            for shelf in shelves {
                if unused.len() < wanted && reserve.claim(shelf) {
                    stock.shelves.push(shelf);
                    stock.next_shelf = shelf + 1;
                    reserve.sweep(shelf, &mut unused)?;
                }
            }
            let slack = stock.shelves.len() * reserve.shelf_blocks() / SLACK;
            if unused.len() >= wanted || unused.len() >= needed.max(slack) {
                break;
            }
            match reserve.grow(known) {
                Err(Error::OutOfMemory(_)) if unused.len() >= needed => break,
                grown => grown?,
            }
            shelves = Vec::from_iter(std::mem::replace(&mut known, reserve.shelves())..known);
        }
        reserve.offer(&unused, needed)?;
        stock.swept = Some(reserve.offered());
        Ok(())
    }
}
