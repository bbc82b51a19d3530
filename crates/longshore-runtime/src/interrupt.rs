//! Waits that a binding can cut short, as Python's Ctrl-C must.
//!
//! No driver's wait returns for a signal, so such a thread asks again and again until the work has ended, and only
//! then calls the driver. The work goes on after an interruption: use these only where its memory is held.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::{Error, Result, Stream};

/// A wait spins for this long, as the drivers' own do, and then naps between its questions.
const PATIENCE: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(200);

thread_local!(static IS_INTERRUPTED: Cell<Option<fn() -> bool>> = const { Cell::new(None) });

/// Runs `work`, whose long waits on this thread end with an error once `is_interrupted` says so.
pub fn listening<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    let before = IS_INTERRUPTED.replace(Some(is_interrupted));
    let result = work();
    IS_INTERRUPTED.set(before);
    result
}

/// For long work, between its steps.
pub fn check() -> Result<()> {
    match IS_INTERRUPTED.get() {
        Some(is_interrupted) if is_interrupted() => Err(Error::System("the call was interrupted".into())),
        _ => Ok(()),
    }
}

/// Polls `is_over`, so that a wait which follows and cannot be interrupted is short. On a thread that is not
/// [`listening`], it returns at once.
pub fn until(mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
    if IS_INTERRUPTED.get().is_none() || is_over()? {
        return Ok(());
    }
    let (mut asked, mut naps) = (Instant::now(), false);
    while !is_over()? {
        if asked.elapsed() >= PATIENCE {
            check()?;
            (asked, naps) = (Instant::now(), true);
        }
        if naps { std::thread::sleep(NAP) } else { std::hint::spin_loop() }
    }
    Ok(())
}

/// As [`Stream::synchronize`].
pub fn synchronize(stream: &Stream) -> Result<()> {
    until(|| stream.is_idle())?;
    stream.synchronize()
}

/// For a wait that cannot be polled. A thread that is [`listening`] runs it on a new thread, which it abandons if
/// it is interrupted.
pub(crate) fn aside(wait: impl FnOnce() -> Result<()> + Copy + Send + 'static) -> Result<()> {
    let Some(Ok(thread)) = IS_INTERRUPTED.get().map(|_| std::thread::Builder::new().spawn(wait)) else { return wait() };
    until(|| Ok(thread.is_finished()))?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
