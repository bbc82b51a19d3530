//! The reserve: blocks for the streams that outgrow their cells, in pinned memory beside the pool.
//!
//! Nothing ever frees a block. Each has an *owner*, the place in the pool of the word that was given its name, and is in
//! use for as long as that word still names it. So a save need not read what it overwrites, and nothing can leak.
//!
//! The blocks come in equal *extents*, of which a pool starts with one. An extent is 64 *shelves*. Whoever has claimed a
//! shelf in the ledger may look for its unused blocks and give them out, so processes that share a pool never wait for
//! each other.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};
use longshore_runtime::internal::{parallel, pieces, racy, vectors};
use longshore_runtime::{Buffer, Device, Error, Result, Stream};
use parking_lot::RwLock;
use rayon::prelude::*;

use super::stock::{SPARSEST, Stock};
use super::turn::Turn;
use super::{BLOCK_BYTES, NAME_BYTES};
use crate::describe::{Code, Format};

/// The slots that a pool holds in the memory of a thousand plain ones. The reserve gets what the records leave of that.
const SLOTS_PER_THOUSAND: u128 = 1402;

/// Where they leave too little, one in so many cells still gets a block.
const CELLS_PER_BLOCK: u128 = 40;

const SHELVES: usize = u64::BITS as usize;
const OWNER_BYTES: usize = size_of::<u64>();

/// One core takes half a millisecond to sweep these, while a save waits.
const PARALLEL_SWEEP_BLOCKS: usize = 16 << 10;

/// The ledger's words: the pools that use the reserve, the extents after the first, and each extent's claimed shelves.
const USERS: usize = 0;
const GROWN: usize = 1;
const CLAIMS: usize = 2;

/// The ration of a save whose worst case fits.
const UNRATIONED: u64 = u64::MAX;

/// Gives a range of the reserve's bytes their memory, pinned for a device. They are zeros until someone writes them.
pub(crate) type Annex = Box<dyn Fn(Device, Range<usize>) -> Result<Buffer> + Send + Sync>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ReserveSize {
    pub(super) extent_blocks: usize,
    most_extents: usize,
}

impl ReserveSize {
    /// The ledger and each extent start on a multiple of this, which is one of any size of page.
    pub const ALIGNMENT: usize = 64 << 10;

    /// For a pool whose pages take `pool_bytes`. `None` if it has no cells.
    pub fn of(format: &Format, pool_bytes: usize) -> Option<Self> {
        let slots = (format.slots as u128).next_multiple_of(format.page_slots as u128);
        let (mut allowed, mut cells, mut most_blocks) = (0, 0, 0);
        for span in format.spans() {
            let bytes = slots * span.bytes() as u128;
            let Code::Exact(cell) = span.code else {
                allowed += bytes;
                continue;
            };
            let own = slots * cell.count_in(span.bytes()) as u128;
            allowed += bytes * 1000 / SLOTS_PER_THOUSAND;
            (cells, most_blocks) = (cells + own, most_blocks + own * cell.most_blocks() as u128);
        }
        if cells == 0 {
            return None;
        }
        let afforded = allowed.saturating_sub(pool_bytes as u128) / (BLOCK_BYTES + OWNER_BYTES + NAME_BYTES) as u128;
        let shelf_blocks = (afforded / SHELVES as u128).max(cells.div_ceil(CELLS_PER_BLOCK * SHELVES as u128));
        let extent_blocks = (shelf_blocks * SHELVES as u128).min(1 << 31);
        // A save's blocks are taken while those that it replaces are still in use; some always lie unused; and idle
        // users keep some.
        let most_extents = 5 * most_blocks / 2 / extent_blocks + 2 * SPARSEST as u128;
        let most_extents = most_extents.min(u128::from(u32::MAX) / extent_blocks);
        Some(Self { extent_blocks: extent_blocks as usize, most_extents: most_extents as usize })
    }

    /// What a new pool takes for it.
    pub fn first_bytes(self) -> usize {
        self.extent_bytes() + self.extent_blocks * NAME_BYTES
    }

    /// The range of all that it may ever take.
    pub fn annex_bytes(self) -> usize {
        self.extent(self.most_extents).start
    }

    fn extent_bytes(self) -> usize {
        self.extent_blocks * (BLOCK_BYTES + OWNER_BYTES)
    }

    fn ledger(self) -> Range<usize> {
        0..(CLAIMS + self.most_extents) * size_of::<u64>()
    }

    fn extent(self, nth: usize) -> Range<usize> {
        let [first, pitch] = [self.ledger().end, self.extent_bytes()].map(|len| len.next_multiple_of(Self::ALIGNMENT));
        let start = first + nth * pitch;
        start..start + self.extent_bytes()
    }
}

/// The reserve as a kernel sees it. `exact.cuh` has its twin.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Reach {
    pub extents: u64,
    pub free: u64,
    pub taken: u64,
    pub pool: u64,
    pub ration: u64,
    pub extent_blocks: u32,
    pub blocks: u32,
    pub free_count: u32,
    pub only_counts: u32,
}

pub(crate) struct Reserve {
    pub(super) size: ReserveSize,
    pub(super) device: Device,
    pub(super) is_shared: bool,
    pub(super) stock: Turn<Stock>,
    pool: Buffer,
    annex: Annex,
    ledger: Buffer,
    extents: RwLock<Vec<Buffer>>,
    /// A driver refuses to register the same memory twice.
    pinning: Turn<()>,
    /// The device's address of each. It lies on the device, or each block would cost two trips over the link.
    extent_table: Buffer,
    /// The numbers of the blocks that may be given out. Kernels take them from the front, and the CPU from the end.
    free: RwLock<Buffer>,
    free_count: AtomicU32,
    /// On the device: how many its kernels have taken, and how many the last rationed save has asked for.
    taken: Buffer,
    /// For writing to the device.
    stream: Stream,
    /// Of the save that is admitted now, in blocks.
    ration: AtomicU64,
}

impl Reserve {
    pub fn new(size: ReserveSize, device: Device, pool: Buffer, annex: Annex, is_shared: bool) -> Result<Self> {
        let reserve = Self {
            size,
            device,
            is_shared,
            stock: Turn::default(),
            pool,
            ledger: annex(Device::cpu(), size.ledger())?,
            annex,
            extents: RwLock::default(),
            pinning: Turn::default(),
            extent_table: device.allocate(size.most_extents * size_of::<u64>())?,
            free: RwLock::new(device.allocate_pinned(size.extent_blocks * NAME_BYTES)?),
            free_count: 0.into(),
            taken: device.allocate(2 * size_of::<u32>())?,
            stream: Stream::new(device)?,
            ration: UNRATIONED.into(),
        };
        reserve.ledger()[USERS].fetch_add(1, Relaxed);
        reserve.catch_up().map(|()| reserve)
    }

    /// The host memory that it takes now.
    pub fn bytes(&self) -> usize {
        self.extent_count() * self.size.extent_bytes() + self.free.read().len()
    }

    /// Pins the extents that other processes have added. What they have saved may lie there.
    pub fn catch_up(&self) -> Result<()> {
        self.pin((self.ledger()[GROWN].load(Acquire) as usize + 1).min(self.size.most_extents))
    }

    /// Makes sure of more than these `shelves`.
    pub(super) fn grow(&self, shelves: usize) -> Result<()> {
        let known = shelves / SHELVES;
        if known == self.size.most_extents {
            let bytes = self.bytes();
            return Err(Error::OutOfMemory(format!("the pool's reserve has reached its limit of {bytes} bytes")));
        }
        self.pin(known + 1)?;
        self.ledger()[GROWN].fetch_max(known as u64, AcqRel);
        if known.is_power_of_two() {
            tracing::warn!("exact: rows that do not shrink have made a pool's reserve grow to {} bytes", self.bytes());
        }
        Ok(())
    }

    fn pin(&self, count: usize) -> Result<()> {
        if self.extent_count() >= count {
            return Ok(());
        }
        let _turn = self.pinning.take()?;
        for nth in self.extent_count()..count {
            let extent = (self.annex)(self.device, self.size.extent(nth))?;
            let entry = self.extent_table.slice(nth * size_of::<u64>(), size_of::<u64>())?;
            self.stream.write(&entry, &[extent.address_on(self.device)?])?;
            self.extents.write().push(extent);
        }
        Ok(())
    }

    fn ledger(&self) -> &[AtomicU64] {
        // SAFETY: it is aligned host memory of this length, which every process uses only as atomic words.
        unsafe { std::slice::from_raw_parts(self.ledger.address() as *const AtomicU64, self.ledger.len() / 8) }
    }

    fn extent_count(&self) -> usize {
        self.extents.read().len()
    }

    pub(super) fn users(&self) -> usize {
        self.ledger()[USERS].load(Relaxed).max(1) as usize
    }

    // ---- Shelves

    pub(super) fn shelves(&self) -> usize {
        self.extent_count() * SHELVES
    }

    pub(super) fn shelf_blocks(&self) -> usize {
        self.size.extent_blocks / SHELVES
    }

    /// False if it has been claimed already.
    pub(super) fn claim(&self, shelf: usize) -> bool {
        self.ledger()[CLAIMS + shelf / SHELVES].fetch_or(1 << (shelf % SHELVES), AcqRel) >> (shelf % SHELVES) & 1 == 0
    }

    /// Every save that took one of its blocks has ended.
    pub(super) fn release(&self, shelf: usize) {
        self.ledger()[CLAIMS + shelf / SHELVES].fetch_and(!(1 << (shelf % SHELVES)), AcqRel);
    }

    /// For each of these claimed shelves, the numbers of its blocks that are not in use.
    pub(super) fn sweep(&self, shelves: &[usize]) -> Result<Vec<Vec<u32>>> {
        if shelves.len() * self.shelf_blocks() >= PARALLEL_SWEEP_BLOCKS
            && let Ok(swept) = parallel(|| shelves.par_iter().map(|&shelf| self.unused_on(shelf)).collect())
        {
            return swept;
        }
        shelves.iter().map(|&shelf| self.unused_on(shelf)).collect()
    }

    fn unused_on(&self, shelf: usize) -> Result<Vec<u32>> {
        let (first, mut owners) = (shelf * self.shelf_blocks(), vectors::zeros::<u64>(self.shelf_blocks())?);
        let (_, address) = self.locate(first as u32).expect("a shelf lies in an extent");
        // SAFETY: a shelf's owners follow each other.
        unsafe { racy::copy(owners.as_mut_ptr() as u64, address, size_of_val(&owners[..])) };
        // No name lies at the pool's very start, so 0 is no owner.
        let (pool, places) = (self.pool.address(), 1..=(self.pool.len() - NAME_BYTES) as u64);
        // SAFETY: the word lies in the pool.
        let name_at = |owner: u64| if places.contains(&owner) { unsafe { racy::read::<u32>(pool + owner) } } else { 0 };
        // Each read misses the caches. They overlap only while no branch depends on one.
        let names = vectors::collect(owners.into_iter().map(name_at))?;
        let mut unused = vectors::with_capacity(names.len())?;
        unused.extend((first as u32..).zip(names).filter(|&(n, name)| name != n + 1).map(|(n, _)| n));
        Ok(unused)
    }

    // ---- Blocks

    /// Replaces the blocks that may be given out. No save is under way. The list grows only as far as `least` needs.
    pub(super) fn offer(&self, unused: &[u32], least: usize) -> Result<()> {
        self.withdraw();
        if self.free.read().len() < least * NAME_BYTES {
            *self.free.write() = self.device.allocate_pinned(least * NAME_BYTES)?;
        }
        let free = self.free.read();
        let count = unused.len().min(free.len() / NAME_BYTES);
        // SAFETY: both are that long, and on the host.
        unsafe { racy::copy(free.address(), unused.as_ptr() as u64, count * NAME_BYTES) };
        self.stream.write(&self.taken, &[0u32; 2])?;
        self.free_count.store(count as u32, Relaxed);
        Ok(())
    }

    /// For the save that is about to start. If it has one, no other is under way.
    pub(super) fn set_ration(&self, blocks: Option<usize>) -> Result<()> {
        if blocks.is_some() {
            self.stream.write(&self.taken.slice(size_of::<u32>(), size_of::<u32>())?, &[0u32])?;
        }
        self.ration.store(blocks.map_or(UNRATIONED, |blocks| blocks as u64), Relaxed);
        Ok(())
    }

    pub(super) fn withdraw(&self) {
        self.free_count.store(0, Relaxed);
    }

    /// The offered blocks that the CPU has not taken.
    pub(super) fn offered(&self) -> usize {
        self.free_count.load(Relaxed) as usize
    }

    /// The host's addresses of a block and of its owner.
    fn locate(&self, number: u32) -> Option<(u64, u64)> {
        let (number, blocks) = (number as usize, self.size.extent_blocks);
        let (extent, within) = (self.extents.read().get(number / blocks)?.address(), number % blocks);
        Some((extent + (within * BLOCK_BYTES) as u64, extent + (blocks * BLOCK_BYTES + within * OWNER_BYTES) as u64))
    }

    /// Zeros, if damage has left a name that is no block's.
    pub(super) fn read(&self, name: u32) -> [u8; BLOCK_BYTES] {
        // SAFETY: an extent lasts as long as the reserve.
        self.locate(name.wrapping_sub(1)).map_or([0; BLOCK_BYTES], |(block, _)| unsafe { racy::read(block) })
    }

    /// Puts `bytes` in an offered block, and its name at `owner`. There is one, unless the save outgrows its ration.
    ///
    /// # Safety
    /// `owner` is the host's address of a word in the pool.
    pub(super) unsafe fn write(&self, bytes: &[u8; BLOCK_BYTES], owner: u64) {
        let count = self.free_count.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        // SAFETY: the list has as many as were offered, all of them blocks; and the caller vouches for `owner`.
        unsafe {
            let listed = |count: u32| racy::read(self.free.read().address() + u64::from(count - 1) * NAME_BYTES as u64);
            let number = count.map_or(u32::MAX, listed);
            if let Some((block, its_owner)) = self.locate(number) {
                racy::write(block, bytes);
                racy::write(its_owner, &(owner - self.pool.address()));
            }
            racy::write(owner, &number.wrapping_add(1));
        }
    }

    /// `by_host_addresses` says that the strands have the host's addresses of the pool, and not the device's.
    pub(super) fn reach(&self, by_host_addresses: bool, only_counts: bool) -> Result<Reach> {
        let first_piece = pieces(&self.pool, self.device)?[0];
        Ok(Reach {
            extents: self.extent_table.address(),
            free: self.free.read().address_on(self.device)?,
            taken: self.taken.address(),
            pool: if by_host_addresses { first_piece.address } else { first_piece.device_address },
            ration: self.ration.load(Relaxed),
            extent_blocks: self.size.extent_blocks as u32,
            blocks: (self.extent_count() * self.size.extent_blocks) as u32,
            free_count: self.offered() as u32,
            only_counts: only_counts.into(),
        })
    }
}

/// Queued work holds the reserve, so none is left.
impl Drop for Reserve {
    fn drop(&mut self) {
        if let Some(shelves) = self.stock.get_mut().take_own_shelves() {
            shelves.into_iter().for_each(|shelf| self.release(shelf));
            self.ledger()[USERS].fetch_sub(1, Relaxed);
        }
    }
}
