//! Queueing one transfer on a GPU.

use std::ops::Range;
use std::sync::Arc;

use longshore_runtime::internal::{CopyRange, copy_range, pinned_scratch, release_finished, scratch, upload};
use longshore_runtime::{Buffer, EventOptions, MemoryKind, Result, Scope, Stream};

use super::kernel::IndexList;
use super::launch::Launcher;
use super::planes::Planes;
use super::{GpuRoute, staging};
use crate::indices::{Resolved, Shape};
use crate::plan;
use crate::route::Request;
use crate::transfer::{Sent, Size, WideTiles};

impl GpuRoute {
    /// Queues a request whose host indices are checked, and returns without waiting.
    pub fn send(
        self: &Arc<Self>,
        request: &Request<'_>,
        indices: [Resolved; 2],
        slots: [u64; 2],
        layer_sizes: &[Size],
        stream: &Stream,
    ) -> Result<Sent> {
        let mut job = Job { route: self, request, stream, held: Vec::new(), tallies: Vec::new() };
        let sent = job.queue(&indices, slots, layer_sizes);
        let held = (self.clone(), job.held, job.tallies);
        match &sent {
            Ok(sent) => sent.end.hold(held),
            Err(_) => stream.hold(held)?,
        }
        // Last, while the GPU is already at work.
        release_finished(self.device);
        sent
    }

    /// The copy engine needs whole slots, and the host's indices on the host.
    fn copy_engine_plan<'s>(
        &'s self,
        dst: &'s Resolved,
        layers: &Range<usize>,
        all: usize,
    ) -> Option<(&'s Planes, &'s [i64])> {
        let (Some(planes), Resolved::Host(slots)) = (&self.planes, dst) else { return None };
        let (runs, count) = (slots.chunk_by(|slot, next| slot + 1 == *next).count() as u64, slots.len() as u64);
        let worthwhile =
            layers.len() == all && plan::prefers_copy_engine(planes.slot_bytes * count, planes.copies(runs, count));
        // With no room left for staging memory, the kernel does as well.
        (worthwhile && are_distinct(slots) && staging::prepare(self.device).is_ok()).then_some((planes, slots))
    }
}

/// The drivers leave it undefined what overlapping copies in one batch do.
fn are_distinct(slots: &[i64]) -> bool {
    let mut runs: Vec<_> = slots.chunk_by(|slot, next| slot + 1 == *next).collect();
    runs.sort_unstable_by_key(|run| run[0]);
    runs.windows(2).all(|pair| pair[0][0] + pair[0].len() as i64 <= pair[1][0])
}

struct Job<'a> {
    route: &'a GpuRoute,
    request: &'a Request<'a>,
    stream: &'a Stream,
    /// What must outlive the queued work, besides the route.
    held: Vec<Buffer>,
    tallies: Vec<Buffer>,
}

impl Job<'_> {
    fn queue(&mut self, indices: &[Resolved; 2], slots: [u64; 2], layer_sizes: &[Size]) -> Result<Sent> {
        let Self { route, request, stream, .. } = *self;
        // Whoever waits for rows may read them from the host, or with a copy engine.
        let (count, released) = (request.indices[0].len(), EventOptions::default().scope(Scope::System));
        let finish = || stream.record_with(released.timed());
        let start = stream.record_with(EventOptions::default().timed())?;
        if count == 0 || request.layers.is_empty() {
            let end = finish()?;
            let arrivals = request.layers.iter().map(|layers| (layers.clone(), end.clone())).collect();
            return Ok(Sent { start, arrivals, end, faults: None, wide_tiles: WideTiles::Counted(0) });
        }

        let faults = self.fault_words()?;
        let fault_address = faults.address_on(route.device)?;
        let table_address = match route.resident.get() {
            Some(table) => table.address(),
            None => self.upload(route.table.bytes())?,
        };
        let lists =
            [self.list(&indices[0], slots[0], fault_address)?, self.list(&indices[1], slots[1], fault_address + 8)?];
        let unchecked = indices.iter().any(|side| matches!(side, Resolved::Queued(..)));
        let reported = if unchecked { 0 } else { count };
        let mut launcher = Launcher {
            stream,
            table: &route.table,
            table_address,
            lists,
            quota: request.quota,
            direction: route.direction,
            reported,
            tallies: &mut self.tallies,
        };

        let groups = match request.layer_by_layer {
            true => plan::layer_groups(
                &request.layers,
                |layer| layer_sizes[layer].rows,
                count as u64,
                route.table.is_packed(),
            ),
            false => request.layers.clone(),
        };
        let mut arrivals = Vec::with_capacity(groups.len());
        for (n, layers) in groups.iter().enumerate() {
            // SAFETY: all that the launcher names is held, and host indices were checked.
            unsafe {
                match route.copy_engine_plan(&indices[0], layers, layer_sizes.len()) {
                    Some((planes, slots)) => staging::save(&mut launcher, planes, layers, slots)?,
                    None => launcher.launch(layers, 0..count, None)?,
                }
            }
            arrivals
                .push((layers.clone(), if n + 1 == groups.len() { finish()? } else { stream.record_with(released)? }));
        }
        let end = arrivals[groups.len() - 1].1.clone();
        Ok(Sent {
            start,
            arrivals,
            end,
            faults: unchecked.then_some(faults),
            wide_tiles: WideTiles::Tallied(self.tallies.clone()),
        })
    }

    fn fault_words(&mut self) -> Result<Buffer> {
        let words = pinned_scratch(self.route.device, size_of::<[i64; 2]>())?;
        // SAFETY: nothing else uses fresh scratch memory, which is on the host, aligned and this long.
        unsafe { (words.address() as *mut [i64; 2]).write([0; 2]) };
        self.held.push(words.clone());
        Ok(words)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        // SAFETY: both copies are held.
        let (on_gpu, pinned) = unsafe { upload(self.stream, bytes) }?;
        let address = on_gpu.address();
        self.held.extend([on_gpu, pinned]);
        Ok(address)
    }

    /// Brings indices to the GPU, where the kernel can read each of them many times.
    fn list(&mut self, indices: &Resolved, slots: u64, fault: u64) -> Result<IndexList> {
        let (address, shape) = match indices {
            Resolved::Host(indices) => {
                (self.upload(bytemuck::cast_slice(indices))?, Shape::dense::<i64>(indices.len()))
            }
            // One column of a wide pinned table is read where it lies.
            Resolved::Queued(buffer, shape)
                if buffer.kind() == MemoryKind::Pinned && shape.stride.unsigned_abs() <= 64 =>
            {
                let copy = scratch(self.route.device, buffer.len())?;
                self.held.extend([buffer.clone(), copy.clone()]);
                // SAFETY: both are held.
                unsafe { copy_range(self.stream, &copy, buffer, CopyRange::first(buffer.len())) }?;
                (copy.address(), *shape)
            }
            Resolved::Queued(buffer, shape) => {
                self.held.push(buffer.clone());
                (buffer.address_on(self.route.device)?, *shape)
            }
        };
        let first = address + shape.offset as u64;
        Ok(IndexList { first, stride: shape.stride as i64, is_64_bit: (shape.width == 8).into(), slots, fault })
    }
}

#[cfg(test)]
mod tests {
    use super::are_distinct;

    #[test]
    fn a_slot_in_two_runs_is_found() {
        assert!(are_distinct(&[4, 5, 6, 1, 2, 3, 9]));
        assert!(!are_distinct(&[4, 5, 6, 2, 3, 4]));
        assert!(!are_distinct(&[7, 7]));
    }
}
