//! Making a GPU's writes visible beyond it, where the caller's own events did not.
//!
//! An AMD GPU keeps its writes to non-coherent host memory in a cache that all of its streams share,
//! until a release to the system on any one of them. On NVIDIA every event is such a release.

use parking_lot::Mutex;

use crate::device::state;
use crate::{Buffer, Coherence, Device, Event, EventOptions, Platform, Result, Scope, Stream, Vendor, interrupt};

/// Whether `device` tells the scopes, and the coherences, apart.
pub(crate) fn has_scopes(device: Device) -> bool {
    device.properties().vendor == Some(Vendor::Amd)
}

/// That of registered memory, which is open to every GPU of `device`'s vendor.
pub(crate) fn registered_coherence(device: Device) -> Result<Coherence> {
    let is_cached = has_scopes(device)
        && Platform::get(Vendor::Amd)?.devices()?.iter().any(|gpu| caches_registered(&gpu.properties().architecture));
    Ok(if is_cached { Coherence::NonCoherent } else { Coherence::Coherent })
}

/// Linux maps it as cached on gfx950 and gfx12, whatever HIP asks for. Newer GPUs are taken to be alike.
fn caches_registered(architecture: &str) -> bool {
    !["gfx90", "gfx94", "gfx10", "gfx11"].iter().any(|older| architecture.starts_with(older))
}

/// Whether another GPU that waits for `event` might miss the writes before it.
pub(crate) fn falls_short(event: &Event) -> bool {
    has_scopes(event.device()) && event.scope() == Scope::Device && !event.is_captured()
}

/// Streams that carry nothing but releases.
#[derive(Default)]
struct Relays(Mutex<Vec<Stream>>);

/// Queues a release to the system of what `device` has written by now, or by the time of `after`.
pub(crate) fn to_system(device: Device, after: Option<&Event>) -> Result<Event> {
    let mut relays = state::<Relays>(device).0.lock();
    // A busy one would tie this release to work that it has nothing to do with.
    let idle = relays.iter().position(|relay| relay.is_idle() == Ok(true));
    if idle.is_none() {
        relays.push(Stream::new(device)?);
    }
    let relay = &relays[idle.unwrap_or(relays.len() - 1)];
    after.map_or(Ok(()), |event| relay.wait(event))?;
    relay.record_with(EventOptions::default().scope(Scope::System))
}

/// If `buffer` may be non-coherent, waits for `stream` and for a release by each GPU in use. A forked
/// child, which has none of its parent's pinned pages, is refused.
pub fn before_host_reads(stream: &Stream, buffer: &Buffer) -> Result<()> {
    let Some(vendor) = buffer.device().properties().vendor else { return Ok(()) };
    if buffer.coherence() == Coherence::Coherent {
        return buffer.check_inherited();
    }
    interrupt::synchronize(stream)?;
    // Pinned memory is open to every GPU, whichever it was pinned for.
    let mut writers = Platform::get(vendor)?.devices()?.into_iter().filter(|gpu| gpu.has_worked());
    writers.try_for_each(|gpu| to_system(gpu, None)?.synchronize())
}
