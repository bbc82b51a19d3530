//! How a code's rows become exported bytes, and come back. `docs/export.md` describes the bytes.

use std::mem::{MaybeUninit, take};

use longshore_runtime::internal::racy;

use crate::describe::Strip;

/// One span of one buffer in a pool. A *block* is what it has in some slots, and its length may depend on what they hold.
///
/// A block says the same wherever the slots lie, and has no byte that a load of them would not read.
///
/// # Safety
/// For each unsafe method: the pool's memory is alive and on the host, and has each of `slots`.
pub(crate) trait Exporter: Send + Sync {
    /// The length of the block of `slots`.
    unsafe fn measure(&self, slots: &[i64]) -> usize;

    /// `None` if it does not fit, since a slot has been written after it was measured.
    unsafe fn export(&self, slots: &[i64], block: &mut Writer<'_>) -> Option<()>;

    /// The length of the block of `count` slots that starts `data`, if that is one. The bytes may be any: no checksum
    /// has been compared yet. Every block is checked before the first is imported.
    fn check(&self, count: usize, data: &[u8]) -> Option<usize>;

    /// What importing a block that has passed [`Self::check`] takes of the pool's reserve.
    fn reserve_bytes(&self, _count: usize, _block: &[u8]) -> usize {
        0
    }

    /// The block has passed [`Self::check`], the reserve has admitted it, and no slot comes twice.
    unsafe fn import(&self, slots: &[i64], block: &[u8]);
}

/// The part of a block that has yet to be written.
pub(crate) struct Writer<'a>(&'a mut [MaybeUninit<u8>]);

impl<'a> Writer<'a> {
    /// `None` unless `write` fills the block.
    pub fn fill(block: &mut [MaybeUninit<u8>], write: impl FnOnce(&mut Writer<'_>) -> Option<()>) -> Option<&[u8]> {
        let mut writer = Writer(&mut *block);
        write(&mut writer).filter(|()| writer.0.is_empty())?;
        // SAFETY: a writer passes no byte without writing it.
        Some(unsafe { &*(std::ptr::from_ref(block) as *const [u8]) })
    }

    /// Appends these runs of memory, each an address and a length, and shows what they held.
    ///
    /// # Safety
    /// The runs can be read.
    pub unsafe fn gather(&mut self, runs: impl Iterator<Item = (u64, usize)>) -> Option<&'a [u8]> {
        let (start, mut len) = (self.0.as_mut_ptr() as u64, 0);
        for (address, bytes) in runs {
            if bytes > self.0.len() - len {
                return None;
            }
            // SAFETY: the run fits, and the caller vouches for its source.
            unsafe { racy::copy(start + len as u64, address, bytes) };
            len += bytes;
        }
        let (written, rest) = take(&mut self.0).split_at_mut(len);
        self.0 = rest;
        // SAFETY: they have just been written.
        Some(unsafe { &*(std::ptr::from_ref(written) as *const [u8]) })
    }
}

/// The reverse of [`Writer::gather`]: takes bytes off the front of `block`, which has enough.
///
/// # Safety
/// The runs can be written.
pub(super) unsafe fn scatter<'a>(runs: impl Iterator<Item = (u64, usize)>, block: &mut &'a [u8]) -> &'a [u8] {
    let whole = *block;
    for (address, bytes) in runs {
        let (own, rest) = block.split_at(bytes);
        // SAFETY: the source is that long, and the caller vouches for the run.
        unsafe { racy::copy(address, own.as_ptr() as u64, bytes) };
        *block = rest;
    }
    &whole[..whole.len() - block.len()]
}

/// Where `strip` has each of `slots`, in turn. Neighbours are one run.
pub(super) fn runs(strip: &Strip, mut slots: &[i64]) -> impl Iterator<Item = (u64, usize)> {
    std::iter::from_fn(move || {
        let first = *slots.first()?;
        let mut count = 1;
        if strip.is_gapless() && slots.get(1) == Some(&(first + 1)) {
            let in_page = slots.iter().take(strip.rest_of_page(first as u64) as usize);
            count = in_page.zip(first..).take_while(|&(&slot, next)| slot == next).count();
        }
        slots = &slots[count..];
        Some((strip.place.row(first as u64), count * strip.width as usize))
    })
}

/// For a code that keeps all of a row in strips. A block is every slot of the first strip, then of the next.
pub(super) struct Strips(pub Vec<Strip>);

impl Strips {
    fn block_bytes(&self, count: usize) -> usize {
        self.0.iter().map(|strip| strip.width as usize).sum::<usize>() * count
    }
}

impl Exporter for Strips {
    unsafe fn measure(&self, slots: &[i64]) -> usize {
        self.block_bytes(slots.len())
    }

    unsafe fn export(&self, slots: &[i64], block: &mut Writer<'_>) -> Option<()> {
        // SAFETY: the strips lie in the pool.
        self.0.iter().try_for_each(|strip| unsafe { block.gather(runs(strip, slots)) }.map(drop))
    }

    fn check(&self, count: usize, data: &[u8]) -> Option<usize> {
        data.get(..self.block_bytes(count)).map(<[u8]>::len)
    }

    unsafe fn import(&self, slots: &[i64], mut block: &[u8]) {
        for strip in &self.0 {
            // SAFETY: as above.
            unsafe { scatter(runs(strip, slots), &mut block) };
        }
    }
}
