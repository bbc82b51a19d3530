//! Admitting saves: each starts only once the reserve has blocks for it, since it cannot be taken back.
//!
//! A save whose worst case fits starts at once. Any other is measured first, and the reserve grows if even that is too
//! much. It is then held to a *ration*, so rows that change under it cannot cost another save its blocks.

use std::collections::VecDeque;
use std::process;

use longshore_runtime::internal::{settle, vectors};
use longshore_runtime::{Error, Result};
use parking_lot::MutexGuard;

use super::{BLOCK_BYTES, Reserve};
use crate::codec::Tally;

/// One in so many of the blocks that a sweep looks at should be unused, or sweeps would cost more than the saves do.
const SLACK: usize = 8;

/// Of a shared reserve, a pool keeps only shelves with one unused block in so many. So all its users together, even
/// idle ones, keep about this many extents from each other at most.
pub(super) const SPARSEST: usize = 2 * SLACK;

/// One pool's claim on its reserve.
pub(super) struct Stock {
    /// A forked child has a copy of all this, and must not take it for its own.
    maker: u32,
    claimant: u32,
    shelves: Vec<usize>,
    /// Where the next sweep starts.
    next_shelf: usize,
    /// What the last one offered, or `None` if nothing is on offer.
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
    is_rationed: bool,
    /// Whether it has claimed shelves that must go back to the reserve's other users as soon as it ends.
    borrows: bool,
}

impl Reserve {
    /// For a save that may take `most` bytes of the reserve. `measure` waits, and finds how many it will.
    pub fn admit(&self, most: u64, measure: impl FnOnce() -> Result<u64>) -> Result<Admission<'_>> {
        let mut admission = self.ask_for(most)?;
        if admission.runs_low() {
            admission.await_saves()?;
        }
        if admission.runs_low() {
            admission.restock(0)?;
        }
        if admission.fits() {
            return self.set_ration(None).map(|()| admission);
        }
        admission.finish()?;

        let mut admission = self.ask_for(measure()?)?;
        admission.await_saves()?;
        if !admission.fits() {
            admission.restock(admission.blocks)?;
        }
        // Half of what is spare forgives small changes, and the rest admits the next saves.
        admission.blocks = admission.blocks.midpoint(admission.left());
        admission.is_rationed = true;
        self.set_ration(Some(admission.blocks)).map(|()| admission)
    }

    fn ask_for(&self, bytes: u64) -> Result<Admission<'_>> {
        let mut stock = self.stock.take()?;
        if self.is_shared && stock.claimant != process::id() {
            self.withdraw();
            *stock = Stock { maker: stock.maker, ..Stock::default() };
        }
        stock.reckon(false)?;
        Ok(Admission { reserve: self, stock, blocks: bytes as usize / BLOCK_BYTES, is_rationed: false, borrows: false })
    }
}

impl Admission<'_> {
    /// The bytes past which the save has failed, if its rows could need more.
    pub fn ration(&self) -> Option<u64> {
        self.is_rationed.then_some((self.blocks * BLOCK_BYTES) as u64)
    }

    /// Notes what came of starting the save.
    pub fn spend(&mut self, started: Result<Tally, &Error>) {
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

    /// If it borrows shelves, this waits for the save: the process may never call again.
    pub fn finish(mut self) -> Result<()> {
        if self.borrows { self.give_up_shelves() } else { Ok(()) }
    }

    fn left(&self) -> usize {
        self.reserve.offered().saturating_sub(self.stock.taken)
    }

    fn fits(&self) -> bool {
        self.blocks <= self.left()
    }

    /// Whether a sweep may spare the save its measuring.
    fn runs_low(&self) -> bool {
        let could_fit = self.blocks <= self.reserve.size.extent_blocks;
        !self.fits() && self.stock.swept.is_none_or(|swept| could_fit && self.left() < swept / 2)
    }

    fn await_saves(&mut self) -> Result<()> {
        self.stock.reckon(true)?;
        if self.stock.has_strays {
            settle(self.reserve.device)?;
            self.stock.has_strays = false;
        }
        Ok(())
    }

    fn give_up_shelves(&mut self) -> Result<()> {
        self.await_saves()?;
        self.reserve.withdraw();
        (self.stock.taken, self.stock.swept) = (0, None);
        self.stock.shelves.drain(..).for_each(|shelf| self.reserve.release(shelf));
        Ok(())
    }

    /// Finds this pool `needed` blocks, or its share of an extent if that is more and is there.
    fn restock(&mut self, needed: usize) -> Result<()> {
        self.give_up_shelves()?;
        let reserve = self.reserve;
        let mut share = reserve.size.extent_blocks / reserve.users();
        // A forked child seldom closes its pool, so it keeps nothing.
        let is_guest = reserve.is_shared && self.stock.maker != process::id();
        if is_guest {
            share = share.min(self.blocks);
        }
        self.borrows = is_guest || (reserve.is_shared && needed > share);
        let offered = self.collect(needed, needed.max(share)).and_then(|unused| reserve.offer(&unused, needed));
        if offered.is_err() {
            return self.give_up_shelves().and(offered);
        }
        self.stock.swept = Some(reserve.offered());
        Ok(())
    }

    /// Claims shelves, of new extents if need be, and returns their unused blocks.
    fn collect(&mut self, needed: usize, wanted: usize) -> Result<Vec<u32>> {
        let (reserve, stock, shelf_blocks) = (self.reserve, &mut *self.stock, self.reserve.shelf_blocks());
        reserve.catch_up()?;
        let (mut unused, mut swept, mut known, first) = (Vec::new(), 0, reserve.shelves(), stock.next_shelf);
        let mut shelves = Vec::from_iter((0..known).map(|nth| (first + nth) % known));
        loop {
            let mut claims = shelves.into_iter().filter(|&shelf| reserve.claim(shelf));
            while unused.len() < wanted {
                // No more than it would take if all their blocks were unused.
                let claimed = Vec::from_iter(claims.by_ref().take((wanted - unused.len()).div_ceil(shelf_blocks)));
                let Some(last) = claimed.last() else { break };
                (stock.next_shelf, swept) = (last + 1, swept + claimed.len() * shelf_blocks);
                stock.shelves.extend(&claimed);
                for (shelf, found) in claimed.iter().zip(reserve.sweep(&claimed)?) {
                    if reserve.is_shared && found.len() * SPARSEST < shelf_blocks {
                        stock.shelves.retain(|own| own != shelf);
                        reserve.release(*shelf);
                    } else {
                        vectors::reserve(&mut unused, found.len())?;
                        unused.extend(found);
                    }
                }
            }
            if unused.len() >= wanted || unused.len() >= needed.max(swept / SLACK) {
                return Ok(unused);
            }
            match reserve.grow(known) {
                Err(Error::OutOfMemory(_)) if unused.len() >= needed => return Ok(unused),
                grown => grown?,
            }
            shelves = Vec::from_iter(std::mem::replace(&mut known, reserve.shelves())..known);
        }
    }
}
