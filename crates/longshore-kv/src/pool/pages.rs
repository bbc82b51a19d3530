//! Pages that leave the pool as they lie in it, for a disk or another machine: format 1 of `docs/storage.md`.

use std::ops::Range;

use longshore_runtime::internal::{parallel, racy};
use longshore_runtime::{Buffer, Device, Error, Result};
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::PoolOptions;
use super::arrange::{Arrangement, CHECKSUM_BYTES};
use super::cache::Cache;
use crate::describe::{Codec, Format, Layout, Rows};

/// Raised whenever a page's checksum would lie elsewhere, or cover other bytes.
const VERSION: u32 = 1;

/// Of a page's address, so that its runs are as aligned as in a pool's own memory.
const ALIGNMENT: usize = 16;

/// What is copied out of a page and hashed at a time. It stays in the CPU's nearest cache.
const STEP_BYTES: usize = 16 << 10;

/// The form of a page in a pool with [`PoolOptions::pages`]: one run of bytes, with all that its slots hold and a
/// checksum. It needs no pool, so a process with no GPU can seal and verify the pages of one that has.
#[derive(Clone, Debug)]
pub struct PageFormat {
    identity: u128,
    bytes: usize,
    checksum: Range<usize>,
    padding: Vec<Range<usize>>,
}

impl PageFormat {
    /// The format of a pool's pages for `layers`, which may have any number of slots and lie on any device. It depends
    /// on the codec, `page_slots` and `contents` in `options`. A packed or exact pool is refused, since it keeps what
    /// does not fit a page elsewhere.
    pub fn new(layers: &[impl AsRef<[Rows]>], options: &PoolOptions) -> Result<Self> {
        options.check()?;
        check_has_no_overflow(options)?;
        let format = options.clone().layout(Layout::PageMajor).format(&Cache::new(layers, None)?.0.parts());
        let format = Format { slots: format.page_slots, ..format };
        let Arrangement { places, bytes, .. } = arranged(&format)?;

        let (page, mut runs) = (Device::cpu().allocate(bytes)?, Vec::new());
        for (place, coders) in places.into_iter().filter(|(place, _)| place.row_bytes > 0) {
            for strip in coders.saver.strips(&Rows::new(page.clone(), place)?, 0, 0).expect("a page is made of runs") {
                let start = (strip.place.base - page.address()) as usize;
                runs.push(start..start + strip.width as usize * format.page_slots);
            }
        }
        runs.sort_by_key(|run| run.start);
        let end = runs.last().ok_or_else(|| Error::invalid("layers", "their rows have no bytes"))?.end;
        let checksum = end..end + CHECKSUM_BYTES;
        let gaps = runs.windows(2).map(|pair| pair[0].end..pair[1].start).chain(Some(checksum.end..bytes));
        Ok(Self {
            identity: xxh3_128(format!("page format {VERSION}, {format}").as_bytes()),
            bytes,
            checksum,
            padding: gaps.filter(|gap| !gap.is_empty()).collect(),
        })
    }

    /// The size of a page.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A hash of all that decides what a page's bytes mean. It stays the same from release to release, so it can be
    /// part of the name under which pages are stored.
    pub fn identity(&self) -> u128 {
        self.identity
    }

    /// Clears each page's padding, and writes a checksum of its bytes, this format and its key, which is any bytes that
    /// name what the page holds. The saves to these pages must be done.
    pub fn seal(&self, pages: &[Buffer], keys: &[impl AsRef<[u8]> + Sync]) -> Result<()> {
        self.each(pages, keys, |page, key| {
            for offset in self.padding.iter().cloned().flatten() {
                // SAFETY: `each` gives the address of a whole page.
                unsafe { racy::write(page + offset as u64, &0u8) };
            }
            // SAFETY: as above.
            unsafe { racy::write(page + self.checksum.start as u64, &self.checksum_of(page, key)) };
        })
        .map(drop)
    }

    /// Whether each page is, in every byte, as it was when it was sealed in this format and under this key.
    pub fn verify(&self, pages: &[Buffer], keys: &[impl AsRef<[u8]> + Sync]) -> Result<Vec<bool>> {
        // SAFETY: `each` gives the address of a whole page.
        self.each(pages, keys, |page, key| unsafe {
            racy::read::<[u8; CHECKSUM_BYTES]>(page + self.checksum.start as u64) == self.checksum_of(page, key)
        })
    }

    /// Checks all pages, and only then gives `work` the address and the key of each.
    fn each<T: Send>(
        &self,
        pages: &[Buffer],
        keys: &[impl AsRef<[u8]> + Sync],
        work: impl Fn(u64, &[u8]) -> T + Sync,
    ) -> Result<Vec<T>> {
        if keys.len() != pages.len() {
            return Err(Error::invalid("keys", format!("there are {}, but {} pages", keys.len(), pages.len())));
        }
        let address = |(n, page): (usize, &Buffer)| {
            match page.address_on(Device::cpu()) {
                Ok(address) if page.len() == self.bytes => Ok(address),
                Ok(_) => Err(format!("it has {} bytes, but a page has {}", page.len(), self.bytes)),
                Err(cause) => Err(cause.to_string()),
            }
            .map_err(|cause| Error::invalid(format!("pages[{n}]"), cause))
        };
        let addresses = pages.iter().enumerate().map(address).collect::<Result<Vec<_>>>()?;
        parallel(|| addresses.par_iter().zip(keys).map(|(&page, key)| work(page, key.as_ref())).collect())
    }

    /// # Safety
    /// `page` is the address of a whole page on the host.
    unsafe fn checksum_of(&self, page: u64, key: &[u8]) -> [u8; CHECKSUM_BYTES] {
        let (mut hash, mut step) = (Xxh3Default::new(), [0u8; STEP_BYTES]);
        hash.update(&self.identity.to_le_bytes());
        hash.update(&(key.len() as u64).to_le_bytes());
        hash.update(key);
        for part in [0..self.checksum.start, self.checksum.end..self.bytes] {
            for start in part.clone().step_by(STEP_BYTES) {
                let step = &mut step[..STEP_BYTES.min(part.end - start)];
                // SAFETY: the caller vouches for the page, and `step` is ours.
                unsafe { racy::copy(step.as_mut_ptr() as u64, page + start as u64, step.len()) };
                hash.update(step);
            }
        }
        hash.digest128().to_le_bytes()
    }
}

/// The caller's memory for a pool's pages.
#[derive(Clone)]
pub(super) struct Pages {
    pub memory: Buffer,
    pub stride: usize,
}

impl Pages {
    /// Where a pool of this format lies in the memory, and whether all bytes between its rows are its own.
    pub fn arrange(&self, format: &Format) -> Result<(Arrangement, bool)> {
        let (mut pool, count) = (arranged(format)?, format.slots.div_ceil(format.page_slots));
        let (page, Self { memory, stride }) = (pool.bytes / count, self);
        let cause = if memory.host_pointer().is_none() {
            format!("they are on {}, not on the host", memory.device())
        } else if *stride < page {
            format!("they start {stride} bytes apart, but a page has {page}")
        } else if !(memory.address() as usize | stride).is_multiple_of(ALIGNMENT) {
            format!("each must start at a multiple of {ALIGNMENT} bytes")
        } else if (count - 1).saturating_mul(*stride).saturating_add(page) > memory.len() {
            format!("{} slots need {count} of {page} bytes, and there are fewer", format.slots)
        } else {
            for (place, _) in &mut pool.places {
                place.page.as_mut().unwrap_or(&mut place.slots).stride = *stride as isize;
            }
            return Ok((pool, *stride == page));
        };
        Err(Error::invalid("pages", cause))
    }
}

pub(super) fn check_has_no_overflow(options: &PoolOptions) -> Result<()> {
    let is_fixed = |codec: &Codec| [Codec::Lossy8, Codec::Lossy5, Codec::Lossy4].contains(codec);
    let option = match options.codec {
        _ if options.is_packed => "packed",
        Some(codec) if !is_fixed(&codec) => "codec",
        _ => return Ok(()),
    };
    Err(Error::invalid(option, "such a pool keeps what does not fit a page elsewhere, so no page of it stands alone"))
}

fn arranged(format: &Format) -> Result<Arrangement> {
    Arrangement::in_whole_pages(format)
        .filter(|pool| isize::try_from(pool.bytes).is_ok())
        .ok_or_else(|| Error::invalid("page_slots", "the pages would be larger than any memory"))
}
