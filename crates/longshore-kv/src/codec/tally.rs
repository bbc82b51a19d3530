//! Counting a transfer's overflow, which depends on what its rows hold.

use longshore_runtime::internal::{check_not_forked, pinned_scratch};
use longshore_runtime::{Buffer, Device, Event, Result};

/// The bytes that coded rows took on the link beyond the least.
#[derive(Clone)]
pub(crate) enum Overflow {
    Counted(u64),
    Tallied(Tallies),
}

/// Pinned words, whose sum is a transfer's overflow once it has ended.
#[derive(Clone, Default)]
pub(crate) struct Tallies(Vec<Buffer>);

impl Tallies {
    /// The device's address of `count` more, which are zeros.
    pub fn add(&mut self, device: Device, count: u64) -> Result<u64> {
        let words = pinned_scratch(device, count as usize * size_of::<u64>())?;
        // SAFETY: nothing else uses fresh scratch memory, which is on the host and this long.
        unsafe { std::ptr::write_bytes(words.address() as *mut u64, 0, count as usize) };
        self.0.push(words.clone());
        words.address_on(device)
    }
}

/// A transfer's overflow, which is known once it has ended.
#[derive(Clone)]
pub(crate) struct Tally {
    pub end: Event,
    pub overflow: Overflow,
}

impl Tally {
    /// It does not wait.
    pub fn peek(&self) -> Result<Option<u64>> {
        if matches!(self.overflow, Overflow::Tallied(_)) {
            check_not_forked()?;
        }
        Ok(self.end.is_complete()?.then(|| self.sum()))
    }

    pub fn wait(&self) -> Result<u64> {
        self.end.synchronize_or_interrupt().map(|()| self.sum())
    }

    fn sum(&self) -> u64 {
        match &self.overflow {
            Overflow::Counted(bytes) => *bytes,
            Overflow::Tallied(tallies) => tallies.0.iter().map(sum_of_words).sum(),
        }
    }
}

fn sum_of_words(words: &Buffer) -> u64 {
    // SAFETY: tallies are aligned words of coherent host memory.
    (0..words.len() / 8).map(|n| unsafe { (words.address() as *const u64).add(n).read_volatile() }).sum()
}
