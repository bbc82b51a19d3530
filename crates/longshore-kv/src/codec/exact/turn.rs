//! A lock for long work. Waiting for it hears Ctrl-C, and fails where it would never end.

use std::process;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Duration;

use longshore_runtime::internal::interrupt;
use longshore_runtime::{Error, Result};
use parking_lot::lock_api::GetThreadId;
use parking_lot::{Mutex, MutexGuard, RawThreadId};

const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Turn<T> {
    value: Mutex<T>,
    /// Who took it last.
    process: AtomicU32,
    thread: AtomicUsize,
}

impl<T> Turn<T> {
    pub fn take(&self) -> Result<MutexGuard<'_, T>> {
        let (process, thread) = (process::id(), RawThreadId.nonzero_thread_id().get());
        let refuse = |cause| Err(Error::System(format!("the pool's reserve is in use {cause}")));
        loop {
            if let Some(guard) = self.value.try_lock_for(PATIENCE) {
                self.process.store(process, Relaxed);
                self.thread.store(thread, Relaxed);
                return Ok(guard);
            }
            if self.process.load(Relaxed) != process {
                return refuse("for good: this process was forked while another thread was using the pool");
            }
            if self.thread.load(Relaxed) == thread {
                return refuse("by the call that this signal handler has interrupted");
            }
            interrupt::check()?;
        }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_that_could_not_end_is_refused_and_any_other_can_be_interrupted() {
        let turn = Turn::<()>::default();
        let (held, cause) = (turn.take().unwrap(), || turn.take().unwrap_err().to_string());
        assert!(cause().contains("signal handler"));
        let interrupted = std::thread::scope(|scope| scope.spawn(|| interrupt::listening(|| true, cause)).join());
        assert!(interrupted.unwrap().contains("was interrupted"));
        turn.process.fetch_add(1, Relaxed);
        assert!(cause().contains("forked"));
        drop(held);
        assert!(turn.take().is_ok());
    }
}
