//! Short-lived memory for tables, indices and status words.
//!
//! Freeing GPU or pinned memory waits for the GPU, so blocks are reused. They come in powers of two,
//! and their total follows the most that was ever in use at once. When memory runs out, all are
//! given back: the idle ones at once, and the others as they are dropped.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Buffer;
use super::allocate::{Request, allocate};
use crate::device::state;
use crate::{Coherence, Device, Error, Result, vectors};

const SMALLEST_BLOCK: usize = 256;
/// Smaller blocks are cut from one allocation of this size.
const SLAB: usize = 256 << 10;

/// The idle blocks of each size, by its logarithm.
struct Shelves([Mutex<Vec<Buffer>>; usize::BITS as usize]);

impl Default for Shelves {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }
}

#[derive(Default)]
struct Scratch {
    device: Shelves,
    pinned: Shelves,
}

/// A device's scratch memory since it last ran out.
#[derive(Default)]
struct Current(Mutex<Arc<Scratch>>);

impl Scratch {
    fn shelf(&self, request: Request, size: usize) -> &Mutex<Vec<Buffer>> {
        let shelves = if matches!(request, Request::Device) { &self.device } else { &self.pinned };
        &shelves.0[size.ilog2() as usize]
    }
}

/// Device memory that goes back for reuse as soon as it is dropped: hold it while work uses it.
pub fn scratch(device: Device, len: usize) -> Result<Buffer> {
    borrow(device, Request::Device, len)
}

/// As [`scratch`], in coherent pinned memory.
pub fn pinned_scratch(device: Device, len: usize) -> Result<Buffer> {
    borrow(device, Request::Pinned(Coherence::Coherent), len)
}

pub(super) fn give_back_scratch(device: Device) {
    // Dropped outside the lock, since freeing waits.
    let old = std::mem::take(&mut *state::<Current>(device).0.lock());
    drop(old);
}

fn borrow(device: Device, request: Request, len: usize) -> Result<Buffer> {
    let size = len.max(SMALLEST_BLOCK).checked_next_power_of_two();
    let size = size.ok_or_else(|| Error::OutOfMemory(format!("{len} bytes are too many")))?;
    let home = state::<Current>(device).0.lock().clone();
    let shelf = home.shelf(request, size);
    let idle = shelf.lock().pop();
    let block = match idle {
        Some(block) => block,
        None => {
            let slab = allocate(device, request, size.max(SLAB))?;
            for offset in (size..slab.len()).step_by(size) {
                vectors::push(&mut shelf.lock(), slab.slice(offset, size)?)?;
            }
            slab.slice(0, size)?
        }
    };
    Ok(block.clone().lend(len, Loan { home: Arc::downgrade(&home), request, block }))
}

struct Loan {
    home: Weak<Scratch>,
    request: Request,
    block: Buffer,
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(home) = self.home.upgrade() {
            // With no memory for that, the block is not used again.
            let _ = vectors::push(&mut home.shelf(self.request, self.block.len()).lock(), self.block.clone());
        }
    }
}
