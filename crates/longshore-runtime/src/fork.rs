//! What a forked child can still use. It has its parent's memory and held locks, but only one of its threads.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::{Error, Result};

/// The threads that are inside [`holding_locks`].
static BUSY: AtomicUsize = AtomicUsize::new(0);
static HAS_DRIVER: AtomicBool = AtomicBool::new(false);

static LOST_LOCKS: AtomicBool = AtomicBool::new(false);
static LOST_GPUS: AtomicBool = AtomicBool::new(false);

extern "C" fn in_child() {
    LOST_LOCKS.store(BUSY.load(Relaxed) > 0, Relaxed);
    LOST_GPUS.store(LOST_LOCKS.load(Relaxed) || HAS_DRIVER.load(Relaxed), Relaxed);
}

/// Runs `work`, which holds locks of ours or of a vendor's library for a while. A child that is forked meanwhile
/// is refused all such work, and the GPUs.
pub(crate) fn holding_locks<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(SeqCst) {
        // SAFETY: the handler only uses atomics, which a forked child may do. Running it twice does no harm.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        IS_WATCHING.store(true, SeqCst);
    }
    if LOST_LOCKS.load(Relaxed) {
        return Err(refusal());
    }
    BUSY.fetch_add(1, SeqCst);
    let result = work();
    BUSY.fetch_sub(1, SeqCst);
    result
}

/// Called within [`holding_locks`].
pub(crate) fn note_driver() {
    HAS_DRIVER.store(true, SeqCst);
}

/// Neither vendor's driver survives a fork: its threads are gone, and calls hang or fail obscurely.
#[inline]
pub fn check_not_forked() -> Result<()> {
    if LOST_GPUS.load(Relaxed) { Err(refusal()) } else { Ok(()) }
}

#[cold]
fn refusal() -> Error {
    let message = "this process was forked after its parent had used a GPU, so it can use none; \
        start it with spawn or forkserver, or fork before the first GPU call";
    Error::Unavailable(message.into())
}

/// As [`OnceLock::get_or_init`], but `make` runs with no lock held, and so perhaps on several threads.
#[inline]
pub(crate) fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let made = make();
        cell.get_or_init(|| made)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use longshore_testing::{alone, in_fork};

    use super::*;
    use crate::{Device, Platform, Vendor};

    #[test]
    fn a_child_forked_while_a_driver_starts_is_refused_the_gpus_and_keeps_the_cpu() {
        alone(&[], || {
            let step = Barrier::new(2);
            let is_refused = |error: Option<Error>| error == Some(refusal());
            let refused = std::thread::scope(|threads| {
                threads.spawn(|| holding_locks(|| Ok([step.wait(), step.wait()])));
                step.wait();
                let refused = in_fork(|| {
                    is_refused(Platform::get(Vendor::Amd).err())
                        && is_refused(Platform::compiler(Vendor::Nvidia).err())
                        && Device::cpu().allocate_registered(8).is_ok()
                });
                step.wait();
                refused
            });
            assert!(refused);
            assert!(in_fork(|| check_not_forked().and(holding_locks(|| Ok(()))).is_ok()));
        });
    }
}
