//! The memory that calls reuse, and waiting for a kernel's word to the host.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use longshore_runtime::internal::{fill, interrupt, pinned_scratch, state};
use longshore_runtime::{Buffer, Device, Error, Event, Result, Stream};
use parking_lot::Mutex;

use crate::fault::STATUS_WORDS;
use crate::output::{Allocate, Arena, Output, working_memory};

/// Memory for one call at a time, on any stream of one GPU.
#[derive(Default)]
pub struct Workspace {
    device: Option<Device>,
    scratch: Option<Buffer>,
    /// Kernels that write here put the zeros back, which spares most calls from clearing it.
    zeros: Option<Buffer>,
    /// Whether a call was cut short before they could.
    soiled: bool,
    /// Whether the driver has refused memory that the caller had. It then grows no more, since each try may wait for
    /// the GPU, and calls that need more borrow the caller's.
    borrows: bool,
    mailbox: Option<Mailbox>,
    last_use: Option<Event>,
}

/// A workspace during a call.
pub(crate) struct Lease<'a> {
    pub scratch: u64,
    pub zeros: u64,
    pub mailbox: Mailbox,
    stream: &'a Stream,
    capturing: bool,
    workspace: &'a mut Workspace,
    finished: bool,
}

/// Batches vary in size, and growing waits for the GPU.
pub(crate) fn with_room_to_grow(bytes: usize) -> usize {
    bytes + (bytes / 4).min(16 << 20)
}

impl Workspace {
    /// The device memory that it holds.
    pub fn bytes(&self) -> usize {
        self.scratch.iter().chain(&self.zeros).map(Buffer::len).sum()
    }

    /// Runs `call` with one of the device's workspaces. There are as many as calls have overlapped.
    pub(crate) fn borrow<T>(stream: &Stream, call: impl FnOnce(&mut Self) -> T) -> T {
        let idle = state::<Mutex<Vec<Self>>>(stream.device());
        let mut workspace = {
            let mut idle = idle.lock();
            let usable = idle.iter().rposition(|idle| !idle.last_use.as_ref().is_some_and(Event::is_out_of_reach));
            usable.map(|n| idle.remove(n)).unwrap_or_default()
        };
        let result = call(&mut workspace);
        idle.lock().push(workspace);
        result
    }

    /// Starts a call that needs `(scratch, zeros)` bytes, and in which the host `waits` or does not.
    pub(crate) fn lease<'a>(
        &'a mut self,
        stream: &'a Stream,
        bytes: (usize, usize),
        waits: bool,
        allocate: Allocate,
    ) -> Result<Lease<'a>> {
        let device = stream.device();
        let capturing = stream.is_capturing()?;
        if capturing && waits {
            let cause = "it is capturing a graph, but this call waits for the GPU; Deduplicator's enqueue does not";
            return Err(Error::invalid("stream", cause));
        }
        let has_room = fits(&self.scratch, bytes.0) && fits(&self.zeros, bytes.1);
        let must_borrow = !has_room && self.borrows;
        if capturing && !has_room && !must_borrow {
            return Err(Error::invalid(
                "max_ids",
                "it is below this batch, and no workspace can grow in a graph capture",
            ));
        }

        let home = *self.device.get_or_insert(device);
        if home != device {
            return Err(Error::invalid("stream", format!("it is on {device}, but the workspace is on {home}")));
        }
        let mailbox = match &self.mailbox {
            Some(mailbox) => mailbox.clone(),
            None => self.mailbox.insert(Mailbox::new(device)?).clone(),
        };
        if let Some(last_use) = self.last_use.as_ref().filter(|_| !capturing) {
            stream.wait(last_use)?;
        }
        let [scratch, zeros] = match (!must_borrow).then(|| self.prepare(stream, bytes, capturing)) {
            Some(Err(refusal @ Error::OutOfMemory(_))) => {
                lend(stream, bytes, allocate).inspect(|_| self.borrows = true).or(Err(refusal))?
            }
            Some(own) => own?,
            None => lend(stream, bytes, allocate)?,
        };
        Ok(Lease { scratch, zeros, mailbox, stream, capturing, workspace: self, finished: false })
    }

    /// Returns the addresses of its own two parts, grown to `bytes`.
    fn prepare(&mut self, stream: &Stream, bytes: (usize, usize), capturing: bool) -> Result<[u64; 2]> {
        self.soiled |= !fits(&self.zeros, bytes.1);
        for (buffer, bytes) in [(&mut self.scratch, bytes.0), (&mut self.zeros, bytes.1)] {
            if !fits(buffer, bytes) {
                *buffer = None;
                *buffer = Some(stream.device().allocate(with_room_to_grow(bytes))?);
            }
        }
        if let Some(zeros) = self.zeros.as_ref().filter(|_| self.soiled) {
            // SAFETY: the runtime's allocations outlive the work that is queued on them.
            unsafe { fill(stream, zeros, 0) }?;
            self.soiled = capturing;
        }
        if capturing {
            stream.hold((self.scratch.clone(), self.zeros.clone()))?;
        }
        Ok([&self.scratch, &self.zeros].map(|buffer| buffer.as_ref().map_or(0, Buffer::address)))
    }
}

fn fits(buffer: &Option<Buffer>, bytes: usize) -> bool {
    buffer.as_ref().map_or(0, Buffer::len) >= bytes
}

/// Returns the addresses of a workspace's two parts in the caller's memory, for one call.
fn lend(stream: &Stream, bytes: (usize, usize), allocate: Allocate) -> Result<[u64; 2]> {
    let mut arena = Arena(0);
    let offsets = [bytes.0, bytes.1].map(|bytes| arena.take(bytes, 1));
    let start = working_memory(allocate, Output::Workspace, arena.0 as usize)?;
    let [scratch, zeros] = offsets.map(|offset| start + offset);
    // SAFETY: the operator's caller vouches for what `allocate` gives.
    unsafe { fill(stream, &Buffer::from_raw(stream.device(), zeros, bytes.1, ())?, 0) }?;
    Ok([scratch, zeros])
}

impl Lease<'_> {
    /// Says that the next call must come after the work so far.
    pub fn record(&mut self) -> Result<()> {
        if !self.capturing {
            self.workspace.last_use = Some(self.stream.record()?);
        }
        Ok(())
    }

    /// Says that all the work is queued, and is either recorded or over.
    pub fn finish(mut self) {
        self.finished = true;
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if !self.finished {
            self.workspace.soiled = true;
            if !self.capturing {
                // A graph that was captured earlier expects zeros, and never reads `soiled`.
                if let Some(zeros) = &self.workspace.zeros {
                    let _ = self.stream.fill(zeros, 0);
                }
                // A kernel may yet write to the mailbox, so the next call gets another.
                let _ = self.stream.hold(self.workspace.mailbox.take());
                // The error that cut the call short is the one to report.
                let _ = self.record().or_else(|_| self.stream.synchronize());
            }
        }
    }
}

/// Pinned words that a kernel writes to the host, the first one last.
#[derive(Clone)]
pub(crate) struct Mailbox {
    words: Buffer,
    pub address_on_device: u64,
}

impl Mailbox {
    const EMPTY: i64 = -1;
    /// After this long the stream has other work to do first, or has failed.
    const PATIENCE: Duration = Duration::from_millis(1);

    fn new(device: Device) -> Result<Self> {
        let words = pinned_scratch(device, 8 * STATUS_WORDS)?;
        Ok(Self { address_on_device: words.address_on(device)?, words })
    }

    fn words(&self) -> &[AtomicI64; STATUS_WORDS] {
        // SAFETY: the buffer is aligned host memory of this size, which the host only touches through atomics.
        unsafe { &*(self.words.address() as *const _) }
    }

    pub fn clear(&self) {
        self.words()[0].store(Self::EMPTY, Ordering::SeqCst);
    }

    fn is_empty(&self) -> bool {
        self.words()[0].load(Ordering::Acquire) == Self::EMPTY
    }

    /// Watches for the words, which come sooner than the end of the stream's work.
    pub fn receive(&self, stream: &Stream) -> Result<[i64; STATUS_WORDS]> {
        let start = Instant::now();
        while self.is_empty() && start.elapsed() < Self::PATIENCE {
            std::hint::spin_loop();
        }
        if self.is_empty() {
            interrupt::synchronize(stream)?;
        }
        if self.is_empty() {
            return Err(Error::System("a kernel ended without reporting to the host".into()));
        }
        Ok(self.words().each_ref().map(|word| word.load(Ordering::Relaxed)))
    }
}
