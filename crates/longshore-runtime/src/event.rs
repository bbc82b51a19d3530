//! Points in a stream's work.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use longshore_driver::RawEvent;

use crate::settings::settings;
use crate::stream::Origin;
use crate::{Device, Error, Result, Scope, Stream, interrupt, retire};

/// How [`Stream::record_with`] records an event.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventOptions {
    timed: bool,
    scope: Option<Scope>,
}

impl EventOptions {
    /// Notes the time, for [`Event::elapsed_since`].
    pub fn timed(self) -> Self {
        Self { timed: true, ..self }
    }

    /// Who sees the work before the event. The default is [`Scope::Device`], or what
    /// `LONGSHORE_EVENT_SCOPE` says.
    pub fn scope(self, scope: Scope) -> Self {
        Self { scope: Some(scope), ..self }
    }
}

/// A point in a stream's work. It is recorded once, when it is made, so its meaning never changes.
#[derive(Clone)]
pub struct Event(Arc<Recorded>);

struct Recorded {
    device: Device,
    stream: Origin,
    mark: Mark,
    timed: bool,
    scope: Scope,
    /// It stands for an edge in a graph, and never completes.
    captured: bool,
    /// Spares the driver the question once the answer is yes.
    complete: AtomicBool,
}

enum Mark {
    Cpu(Instant),
    Gpu(RawEvent),
}

impl Event {
    pub(crate) fn record(stream: &Stream, options: EventOptions) -> Result<Self> {
        let device = stream.device();
        let (scope, captured) = (options.scope.unwrap_or(settings()?.event_scope), stream.is_capturing()?);
        let event = |mark| {
            let complete = AtomicBool::new(device.is_cpu());
            Self(Arc::new(Recorded {
                device,
                stream: stream.origin(),
                mark,
                timed: options.timed,
                scope,
                captured,
                complete,
            }))
        };
        if device.is_cpu() {
            return Ok(event(Mark::Cpu(Instant::now())));
        }
        // SAFETY: the stream is alive, and so is the event, which `Recorded` owns from the start.
        device.call(|driver| unsafe {
            let raw = driver.create_event(options.timed, scope)?;
            let event = event(Mark::Gpu(raw));
            driver.record(raw, stream.raw).map(|()| event)
        })
    }

    /// The device of the stream that it was recorded on.
    pub fn device(&self) -> Device {
        self.0.device
    }

    pub(crate) fn scope(&self) -> Scope {
        self.0.scope
    }

    /// Whether the work before it has ended. It does not wait. On AMD the answer may be a false no while
    /// its stream is capturing a graph.
    pub fn is_complete(&self) -> Result<bool> {
        self.check_not_captured()?;
        let Some(raw) = self.pending() else { return Ok(true) };
        if self.is_out_of_reach() {
            return Ok(false);
        }
        // SAFETY: `self` keeps the event alive.
        let complete = self.0.device.call_beside_capture(|driver| unsafe { driver.is_complete(raw) })?;
        self.0.complete.fetch_or(complete, Ordering::Release);
        Ok(complete)
    }

    /// Waits until the work before it has ended.
    pub fn synchronize(&self) -> Result<()> {
        self.check_can_wait()?;
        if let Some(raw) = self.pending() {
            // SAFETY: `self` keeps the event alive.
            self.0.device.call_beside_capture(|driver| unsafe { driver.synchronize_event(raw) })?;
            self.0.complete.store(true, Ordering::Release);
        }
        retire::release_finished(self.0.device);
        Ok(())
    }

    /// As [`Self::synchronize`], for a caller that can go on while the work does.
    #[doc(hidden)]
    pub fn synchronize_or_interrupt(&self) -> Result<()> {
        self.check_can_wait()?;
        interrupt::until(|| self.is_complete())?;
        self.synchronize()
    }

    /// The time from `start` to this event, after waiting for both. Both must be timed.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        if !(self.0.timed && start.0.timed) {
            return Err(Error::invalid("event", "it was not recorded with EventOptions::timed"));
        }
        start.synchronize()?;
        self.synchronize()?;
        match (&start.0.mark, &self.0.mark) {
            (Mark::Cpu(start), Mark::Cpu(end)) => Ok(end.saturating_duration_since(*start)),
            (&Mark::Gpu(first), &Mark::Gpu(last)) if start.device() == self.device() => {
                // SAFETY: both events are alive, and of this device.
                let ms = self.0.device.call_beside_capture(|driver| unsafe { driver.elapsed_ms(first, last) })?;
                Ok(Duration::from_secs_f64(f64::from(ms.max(0.0)) / 1e3))
            }
            _ => Err(Error::invalid("start", format!("it is on {}, not {}", start.device(), self.device()))),
        }
    }

    /// Keeps `things` from being dropped before the event completes. They are dropped by a later
    /// call on this device that queues or waits for work; in a captured graph, never.
    pub fn hold(&self, things: impl Send + 'static) {
        if self.0.captured {
            std::mem::forget(things);
        } else if self.pending().is_some() {
            self.0.device.0.holds.add(self.0.stream.raw, self.clone(), Box::new(things));
        }
    }

    /// Whether nothing can wait for it just now, because of a graph capture on its stream.
    #[doc(hidden)]
    pub fn is_out_of_reach(&self) -> bool {
        self.pending().is_some() && self.0.stream.forbids_questions(self.0.device)
    }

    pub(crate) fn is_captured(&self) -> bool {
        self.0.captured
    }

    /// Refuses here what the driver would refuse by spoiling the capture.
    fn check_not_captured(&self) -> Result<()> {
        if self.0.captured {
            return Err(Error::invalid("event", "it was recorded in a graph, so only that graph can wait for it"));
        }
        Ok(())
    }

    fn check_can_wait(&self) -> Result<()> {
        self.check_not_captured()?;
        if self.is_out_of_reach() {
            return Err(Error::invalid(
                "event",
                "its stream is capturing a graph, and HIP cannot wait for it meanwhile",
            ));
        }
        Ok(())
    }

    /// The driver's handle, unless the event is known to be complete.
    pub(crate) fn pending(&self) -> Option<RawEvent> {
        match self.0.mark {
            Mark::Gpu(raw) if !self.0.complete.load(Ordering::Acquire) => Some(raw),
            _ => None,
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("device", &self.device()).field("scope", &self.scope()).finish_non_exhaustive()
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        if let Mark::Gpu(raw) = self.mark {
            // SAFETY: this is the last owner; the driver itself keeps an event that work still waits on.
            let _ = self.device.call(|driver| unsafe { driver.destroy_event(raw) });
        }
    }
}
