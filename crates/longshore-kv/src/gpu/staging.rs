//! Saves by way of the copy engine.
//!
//! The caller's stream gathers a chunk of slots into one half of staging memory, while a stream of
//! ours copies the other half to the host. Each GPU has one such pair of halves, whatever the number
//! of pools and streams, so staged saves take turns.

use std::ops::Range;

use longshore_runtime::internal::{CopyBatch, scratch, state};
use longshore_runtime::{Buffer, Device, Event, EventOptions, Result, Scope, Stream};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::launch::Launcher;
use super::planes::Planes;
use crate::plan::{STAGING_BYTES, staging_chunks};

struct Half {
    memory: Buffer,
    /// After the last copy out of it.
    drained: Option<Event>,
}

struct Staging {
    copier: Stream,
    /// The one to fill next comes first.
    halves: [Half; 2],
}

fn lock(device: Device) -> Result<MappedMutexGuard<'static, Staging>> {
    let slot = state::<Mutex<Option<Staging>>>(device).lock();
    let unmade = match MutexGuard::try_map(slot, Option::as_mut) {
        Ok(staging) => return Ok(staging),
        Err(slot) => slot,
    };
    let half = || scratch(device, STAGING_BYTES as usize).map(|memory| Half { memory, drained: None });
    let staging = Staging { copier: Stream::new(device)?, halves: [half()?, half()?] };
    Ok(MutexGuard::map(unmade, |slot| slot.insert(staging)))
}

pub(super) fn prepare(device: Device) -> Result<()> {
    lock(device).map(drop)
}

/// Saves all layers to the host's `slots`. Even if it fails, the launcher's stream ends after all
/// that was queued.
///
/// # Safety
/// As [`Launcher::launch`], for all of `slots`, which are the destination's indices and valid.
pub(super) unsafe fn save(
    launcher: &mut Launcher<'_>,
    planes: &Planes,
    layers: &Range<usize>,
    slots: &[i64],
) -> Result<()> {
    let stream = launcher.stream;
    let Staging { copier, halves } = &mut *lock(stream.device())?;
    let queued = staging_chunks(slots.len(), planes.slot_bytes).try_for_each(|chunk| {
        let half = &mut halves[0];
        half.drained.iter().try_for_each(|drained| stream.wait(drained))?;
        // SAFETY: a chunk fits in a half, and the caller vouches for the rest.
        unsafe { launcher.launch(layers, chunk.clone(), Some(half.memory.address())) }?;
        // The copy engine may read memory past the caches that the gather wrote to.
        copier.wait(&stream.record_with(EventOptions::default().scope(Scope::System))?)?;
        let mut batch = CopyBatch::new(copier);
        for plane in &planes.planes {
            plane.copies(&slots[chunk.clone()]).try_for_each(|copy| batch.add(&plane.buffer, &half.memory, copy))?;
        }
        // SAFETY: staging memory is never freed, and the caller's stream will wait for the copies.
        unsafe { batch.queue() }?;
        half.drained = Some(copier.record()?);
        halves.swap(0, 1);
        Ok(())
    });
    let joined = queued.and_then(|()| halves[1].drained.iter().try_for_each(|drained| stream.wait(drained)));
    if joined.is_err() {
        // No event can be trusted to cover what was queued, so the next user must find all at rest.
        stream.synchronize().and(copier.synchronize())?;
    }
    joined
}
