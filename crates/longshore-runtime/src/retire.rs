//! Keeping things alive for queued work, with no thread and no wait.
//!
//! What work needs is parked beside an event, and dropped by a later call once the event is complete.
//!
//! A kernel of the user's may use memory that nothing holds, so freeing waits for the whole GPU. Asking a driver
//! for that wait would spoil any graph capture in the process. The wait within its own frees does not.

use std::cell::Cell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use longshore_driver::{Driver, RawStream};
use parking_lot::Mutex;

use crate::fork::check_not_forked;
use crate::{Coherence, Device, Event, Result, interrupt};

type Things = Box<dyn Send>;
type Queue = VecDeque<(Event, Things)>;
type Free = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Holds {
    /// A stream's events complete in order, so only the front of each queue is asked.
    queues: Mutex<Vec<(RawStream, Queue)>>,
    deferred: Mutex<Vec<Free>>,
}

impl Holds {
    pub fn add(&self, stream: RawStream, event: Event, things: Things) {
        let mut queues = self.queues.lock();
        match queues.iter_mut().find(|(owner, _)| *owner == stream) {
            Some((_, queue)) => queue.push_back((event, things)),
            None => queues.push((stream, VecDeque::from([(event, things)]))),
        }
    }
}

thread_local!(static MUST_NOT_WAIT: Cell<bool> = const { Cell::new(false) });

/// Drops what finished work held. It never waits.
pub fn release_finished(device: Device) {
    if device.is_cpu() || check_not_forked().is_err() {
        return;
    }
    let mut finished = Vec::new();
    device.0.holds.queues.lock().retain_mut(|(_, queue)| {
        // After an error nothing is known of the work, so its memory stays.
        while queue.front().is_some_and(|(event, _)| event.is_complete() == Ok(true)) {
            finished.extend(queue.pop_front());
        }
        !queue.is_empty()
    });
    // Outside the lock, since dropping runs the owners' own code.
    let before = MUST_NOT_WAIT.replace(true);
    drop(finished);
    MUST_NOT_WAIT.set(before);
}

/// As [`Device::synchronize`], but it spoils no graph capture, and can be interrupted.
pub fn settle(device: Device) -> Result<()> {
    if !device.is_cpu() {
        interrupt::aside(move || device.call_beside_capture(wait_for_kernels))?;
        release_finished(device);
        free_deferred(device);
    }
    Ok(())
}

/// Allocates a byte and frees it, for the wait within the driver's free. The device is current.
fn wait_for_kernels(driver: &dyn Driver) -> longshore_driver::Result<()> {
    // SAFETY: nothing else knows of the byte.
    unsafe {
        let pinned = |_| driver.allocate_pinned(1, Coherence::Coherent).and_then(|byte| driver.free_pinned(byte));
        driver.allocate(1).map_or_else(pinned, |byte| driver.free(byte))
    }
}

/// Runs `free`, in which the driver itself first waits for `device`, as it does for memory that it allocated. Inside a
/// call that promised not to wait, it is left to the next allocation or synchronisation.
pub(crate) fn free_memory(device: Device, free: impl FnOnce(&dyn Driver) + Send + 'static) {
    if check_not_forked().is_err() {
        // It is the parent's.
        std::mem::forget(free);
    } else if MUST_NOT_WAIT.get() {
        device.0.holds.deferred.lock().push(Box::new(move || free_memory(device, free)));
    } else {
        // If the device cannot be reached, nothing is known of its work, and what `free` owns must stay.
        let free = ManuallyDrop::new(free);
        let _ = device.call_beside_capture(|driver| {
            ManuallyDrop::into_inner(free)(driver);
            Ok(())
        });
    }
}

/// As [`free_memory`], for what a driver may free at once.
pub(crate) fn free_when_idle(device: Device, free: impl FnOnce(&dyn Driver) + Send + 'static) {
    free_memory(device, move |driver| match wait_for_kernels(driver) {
        Ok(()) => free(driver),
        Err(_) => device.0.holds.deferred.lock().push(Box::new(move || free_when_idle(device, free))),
    });
}

pub(crate) fn free_deferred(device: Device) {
    if device.is_cpu() || check_not_forked().is_err() {
        return;
    }
    let deferred = std::mem::take(&mut *device.0.holds.deferred.lock());
    deferred.into_iter().for_each(|free| free());
}
