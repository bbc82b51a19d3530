//! Keeping things alive for queued work, with no thread and no wait.
//!
//! What work needs is parked beside an event, and dropped by a later call once the event is complete.

use std::cell::Cell;
use std::collections::VecDeque;

use longshore_driver::RawStream;
use parking_lot::Mutex;

use crate::platform::check_not_forked;
use crate::{Device, Event};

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

/// Waits for `device`, since a kernel may still use the memory, and then runs `free`. Inside a call
/// that promised not to wait, or if the wait fails, both are left to the next allocation or
/// synchronisation.
pub(crate) fn free_when_idle(device: Device, free: impl FnOnce() + Send + 'static) {
    if check_not_forked().is_err() {
        // It is the parent's.
        std::mem::forget(free);
    } else if !MUST_NOT_WAIT.get() && wait_for(device) {
        free();
    } else {
        device.0.holds.deferred.lock().push(Box::new(free));
    }
}

pub(crate) fn free_deferred(device: Device) {
    if device.is_cpu() || check_not_forked().is_err() {
        return;
    }
    let deferred = std::mem::take(&mut *device.0.holds.deferred.lock());
    if !deferred.is_empty() {
        free_when_idle(device, || deferred.into_iter().for_each(|free| free()));
    }
}

fn wait_for(device: Device) -> bool {
    // SAFETY: the device is current.
    device.call(|driver| unsafe { driver.synchronize_device() }).is_ok()
}
