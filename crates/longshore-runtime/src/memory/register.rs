//! Large pinned memory: mapped by us, faulted in by many threads, and registered. Or else the driver's own.

use parking_lot::Mutex;
use rayon::prelude::*;

use super::allocate::{Request, allocate};
use super::mapping::{Mapping, Pages, check_fits};
use super::{Buffer, Piece};
use crate::parallel::parallel;
use crate::release::registered_coherence;
use crate::settings::{PoolMemory, settings};
use crate::{Coherence, Device, MemoryKind, Result, interrupt, retire};

/// The `piece_bytes` of memory that is registered whole. No copy may span two registrations, and other
/// libraries that copy from our memory cannot know where they end.
pub const ONE_PIECE: usize = usize::MAX / 2;

/// What one thread faults in at a time; and the pieces where a driver refuses the whole, as some have.
const STEP_BYTES: usize = 256 << 20;

impl Device {
    /// `len` zeroed bytes of pinned host memory on this GPU's NUMA node. For gigabytes it is much
    /// faster than [`Self::allocate_pinned`]. Some AMD GPUs cache it, as [`Buffer::coherence`] then says.
    ///
    /// The driver allocates it instead if `LONGSHORE_POOL_MEMORY` says so, or if it refuses to register memory.
    pub fn allocate_registered(self, len: usize) -> Result<Buffer> {
        registered(self, "len", len, ONE_PIECE, &|_| ())
    }
}

/// As [`Device::allocate_registered`]. `argument` is blamed if there is too little memory, `piece_bytes`
/// is the most in one registration, and `progress` hears the bytes that are ready so far.
pub fn registered(
    device: Device,
    argument: &str,
    len: usize,
    piece_bytes: usize,
    progress: &dyn Fn(usize),
) -> Result<Buffer> {
    retire::release_finished(device);
    retire::free_deferred(device);
    check_fits(argument, len)?;
    let (choice, progress) = (settings()?.pool_memory, |ready: usize| progress(ready.min(len)));
    if choice == PoolMemory::Driver && !device.is_cpu() {
        return from_driver(device, len, piece_bytes, &progress);
    }
    let mapping = Mapping::new(whole_pages(len))?;
    let pages = mapping.pages();
    pages.size_as(choice);
    if let Some(node) = device.properties().numa_node {
        pages.prefer_node(node);
    }
    // SAFETY: nothing else uses the new mapping, and only a write gives a private page its own memory.
    fault_in(device, pages, piece_bytes, |byte| unsafe { (byte as *mut u8).write_volatile(0) }, &progress)?;
    match register(device, mapping, pages, piece_bytes) {
        Ok(buffer) => {
            progress(len);
            buffer.slice(0, len)
        }
        Err(cause) if !device.is_cpu() => {
            tracing::warn!(
                "the driver will allocate {len} bytes of host memory, since it would not register ours: {cause}"
            );
            from_driver(device, len, piece_bytes, &progress)
        }
        Err(cause) => Err(cause),
    }
}

fn from_driver(device: Device, len: usize, piece_bytes: usize, progress: &dyn Fn(usize)) -> Result<Buffer> {
    let buffer = allocate(device, Request::Pinned(Coherence::Coherent), len)?;
    // SAFETY: nothing else uses the new memory.
    let clear = |part, bytes| unsafe { (part as *mut u8).write_bytes(0, bytes) };
    in_rounds(buffer.address(), len, piece_bytes, clear, progress)?;
    progress(len);
    Ok(buffer)
}

pub(super) fn whole_pages(len: usize) -> usize {
    len.max(1).next_multiple_of(rustix::param::page_size())
}

/// Gives `pages` their memory, by one `touch` each.
pub(super) fn fault_in(
    device: Device,
    pages: Pages,
    piece_bytes: usize,
    touch: impl Fn(u64) + Sync,
    progress: &dyn Fn(usize),
) -> Result<()> {
    if !device.is_cpu() {
        pages.keep_from_children();
    }
    let touch_all = |part, bytes| (part..part + bytes as u64).step_by(rustix::param::page_size()).for_each(&touch);
    in_rounds(pages.address as u64, pages.len, piece_bytes, touch_all, progress)
}

/// Has many threads do `work` on the parts of a range. Between rounds the calling thread reports progress, and
/// can be interrupted.
fn in_rounds(
    start: u64,
    len: usize,
    piece_bytes: usize,
    work: impl Fn(u64, usize) + Sync,
    progress: &dyn Fn(usize),
) -> Result<()> {
    let step = whole_pages(piece_bytes).min(STEP_BYTES);
    let round = if len > step { step * parallel(rayon::current_num_threads)? } else { step };
    for done in (0..len).step_by(round) {
        if done > 0 {
            progress(done);
        }
        each_part(start + done as u64, round.min(len - done), step, |part, bytes| {
            work(part, bytes);
            Ok(())
        })?;
        interrupt::check()?;
    }
    Ok(())
}

/// Registers `pages`, which `memory` keeps mapped.
pub(super) fn register(
    device: Device,
    memory: impl Send + Sync + 'static,
    pages: Pages,
    piece_bytes: usize,
) -> Result<Buffer> {
    let (start, len, piece_bytes) = (pages.address as u64, pages.len, whole_pages(piece_bytes));
    let owner = Registrations { device, addresses: Mutex::default(), memory: Some(Box::new(memory)) };
    let register = |piece_bytes| each_part(start, len, piece_bytes, |address, bytes| owner.register(address, bytes));
    let pieces = match register(piece_bytes) {
        Err(cause) if piece_bytes >= len && len > STEP_BYTES => register(STEP_BYTES).inspect(|_| {
            tracing::warn!("pinned {len} bytes in pieces, across which other libraries cannot copy: {cause}");
        }),
        pieces => pieces,
    }?;
    let kind = if device.is_cpu() { MemoryKind::Host } else { MemoryKind::Pinned };
    Ok(Buffer::new(device, kind, start, len, pieces, owner).pinned_as(registered_coherence(device)?))
}

/// Gives `work` the address and length of each part, on many threads if there are many.
fn each_part<T: Send>(
    start: u64,
    len: usize,
    part: usize,
    work: impl Fn(u64, usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = |n: usize| work(start + (n * part) as u64, part.min(len - n * part));
    match len.div_ceil(part) {
        1 => Ok(vec![work(0)?]),
        count => parallel(|| (0..count).into_par_iter().map(work).collect())?,
    }
}

/// Unregisters, and only then lets go of the memory.
struct Registrations {
    device: Device,
    addresses: Mutex<Vec<u64>>,
    memory: Option<Box<dyn Send + Sync>>,
}

impl Registrations {
    fn register(&self, address: u64, len: usize) -> Result<Piece> {
        if self.device.is_cpu() {
            return Ok(Piece { address, device_address: address, len });
        }
        // SAFETY: `self.memory` keeps the range mapped until it is unregistered.
        self.device.call_beside_capture(|driver| unsafe {
            driver.register(address, len)?;
            self.addresses.lock().push(address);
            Ok(Piece { address, device_address: driver.device_address(address)?, len })
        })
    }
}

impl Drop for Registrations {
    fn drop(&mut self) {
        let (device, addresses, memory) = (self.device, std::mem::take(self.addresses.get_mut()), self.memory.take());
        if addresses.is_empty() {
            return;
        }
        retire::free_when_idle(device, move |driver| {
            for address in addresses {
                // SAFETY: we registered it, and the work queued before its last owner went has ended.
                let _ = unsafe { driver.unregister(address) };
            }
            drop(memory);
        });
    }
}
