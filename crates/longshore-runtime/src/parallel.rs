//! Worker threads that a forked child can use too.

use std::fmt::Display;
use std::panic::resume_unwind;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{process, thread};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

struct Workers {
    process: u32,
    pool: ThreadPool,
}

static WORKERS: AtomicPtr<Workers> = AtomicPtr::new(null_mut());

/// Runs `work`, whose rayon calls then use Longshore's own threads.
///
/// Rayon's global pool would hang in a forked child, which inherits the pool but not its threads.
/// This one is made anew in each process, and takes no lock that a fork could leave held.
pub fn parallel<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    let run = || Ok(pool()?.install(work));
    let our_index = published().1.and_then(ThreadPool::current_thread_index);
    if rayon::current_thread_index() == our_index {
        return run();
    }
    // A worker of the user's own pool would take up other jobs while it waits, and one of them may need a lock that our
    // caller holds. So a plain thread waits for it.
    thread::scope(|scope| {
        let waiter = thread::Builder::new().spawn_scoped(scope, run).map_err(no_threads)?;
        waiter.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// What `WORKERS` holds, and its pool if that is this process's.
fn published() -> (*mut Workers, Option<&'static ThreadPool>) {
    let seen = WORKERS.load(Ordering::Acquire);
    // SAFETY: it is null, or a box that is never freed once shared.
    let own = unsafe { seen.as_ref() }.filter(|workers| workers.process == process::id());
    (seen, own.map(|workers| &workers.pool))
}

fn pool() -> Result<&'static ThreadPool> {
    loop {
        let (seen, own) = published();
        if let Some(pool) = own {
            return Ok(pool);
        }
        let pool = ThreadPoolBuilder::new().thread_name(|n| format!("longshore-{n}")).build().map_err(no_threads)?;
        // A thread that is still starting holds locks of the standard library's, which a fork right
        // after this call would leave held for good in the child.
        pool.broadcast(|_| ());
        let made = Box::into_raw(Box::new(Workers { process: process::id(), pool }));
        if WORKERS.compare_exchange(seen, made, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread won, so this box was never shared.
            drop(unsafe { Box::from_raw(made) });
        }
    }
}

fn no_threads(cause: impl Display) -> Error {
    Error::System(format!("could not start worker threads: {cause}"))
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::time::Duration;

    use rayon::prelude::*;

    use super::*;

    #[test]
    fn a_users_worker_starts_no_other_job_while_it_waits() {
        let (users, lock) = (ThreadPoolBuilder::new().num_threads(1).build().unwrap(), Mutex::new(()));
        users.install(|| {
            (0..4).into_par_iter().for_each(|_| {
                let _held = lock.try_lock().unwrap();
                parallel(|| thread::sleep(Duration::from_millis(10))).unwrap();
            });
        });
    }
}
