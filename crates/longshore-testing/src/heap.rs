//! A global allocator that counts, and can refuse.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicUsize};

use longshore_runtime::{Error, Result};

/// The tests that use it must be [`alone`](crate::alone).
#[derive(Default)]
pub struct WatchedHeap {
    /// Which large allocation from now is refused, counting from 1.
    countdown: AtomicIsize,
    held: AtomicUsize,
    peak: AtomicUsize,
}

impl WatchedHeap {
    /// Rayon's queues, handles and messages are smaller, and do not grow with the input.
    pub const LARGE: usize = 4096;

    /// One that refuses nothing yet.
    pub const fn new() -> Self {
        Self { countdown: AtomicIsize::new(0), held: AtomicUsize::new(0), peak: AtomicUsize::new(0) }
    }

    /// The most bytes that `call` holds at once.
    pub fn peak_of<T>(&self, call: impl FnOnce() -> T) -> usize {
        let before = self.held.load(Relaxed);
        self.peak.store(before, Relaxed);
        call();
        self.peak.load(Relaxed) - before
    }

    /// Refuses each large allocation of `call` in turn, which must then say so or do without. Returns its result
    /// once none is left to refuse.
    pub fn refusing_each<T>(&self, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        // Threads and kernels are made once.
        drop(call());
        for nth in 1.. {
            self.countdown.store(nth, Relaxed);
            let result = call();
            if self.countdown.swap(0, Relaxed) > 0 {
                assert!(nth > 1, "nothing was refused");
                return result;
            }
            assert!(matches!(result, Ok(_) | Err(Error::OutOfMemory(_))), "allocation {nth}: {:?}", result.err());
        }
        unreachable!()
    }
}

// SAFETY: it hands out the system's memory, or none.
unsafe impl GlobalAlloc for WatchedHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= Self::LARGE && self.countdown.fetch_sub(1, Relaxed) == 1 {
            return std::ptr::null_mut();
        }
        self.peak.fetch_max(self.held.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.held.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
