//! Worker threads that a forked child can use too.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

struct Workers {
    process: u32,
    pool: ThreadPool,
}

/// Runs `work`, whose rayon calls then use Longshore's own threads.
///
/// Rayon's global pool would hang in a forked child, which inherits the pool but not its threads.
/// This one is made anew in each process, and takes no lock that a fork could leave held.
pub fn parallel<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    static WORKERS: AtomicPtr<Workers> = AtomicPtr::new(null_mut());
    let process = std::process::id();
    loop {
        let seen = WORKERS.load(Ordering::Acquire);
        // SAFETY: the pointer is null or comes from the box below, which is never freed once shared.
        if let Some(workers) = unsafe { seen.as_ref() }.filter(|workers| workers.process == process) {
            return Ok(workers.pool.install(work));
        }
        let pool = ThreadPoolBuilder::new().thread_name(|n| format!("longshore-{n}")).build();
        let pool = pool.map_err(|cause| Error::System(format!("could not start worker threads: {cause}")))?;
        // A thread that is still starting holds locks of the standard library's, which a fork right
        // after this call would leave held for good in the child.
        pool.broadcast(|_| ());
        let made = Box::into_raw(Box::new(Workers { process, pool }));
        if WORKERS.compare_exchange(seen, made, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread won, so this box was never shared.
            drop(unsafe { Box::from_raw(made) });
        }
    }
}
