//! Queueing a plan's steps on a GPU.

mod engine;
mod reorder;
mod tables;

use std::sync::Arc;

use bytemuck::Zeroable;
pub(crate) use engine::CopyEngine;
use engine::released;
use longshore_runtime::internal::{CopyBatch, CopyRange, Repeat};
use longshore_runtime::{Buffer, Event, Result, Stream};
use tables::Tables;

use crate::codec::{IndexList, Launch, Overflow, Staged, Tallies, Task, Variant};
use crate::describe::{Direction, Resolved, Sides};
use crate::plan::{Burst, Chunk, LinkCopy, Plan, Policy, Spot, Step};
use crate::route::Route;
use crate::transfer::Queued;

/// A batch starts only once the driver has read all of it, so a transfer's first copies go in batches of this many.
const FIRST_BATCHES: usize = 32;

/// Puts the route's table on the GPU for good, and loads its kernels: those for staging memory too, if `stages`.
/// Doing either during a transfer could stall a busy GPU.
pub(crate) fn prepare(route: &Route, stages: bool) -> Result<()> {
    let bytes = route.table.bytes();
    let resident = route.device.allocate(bytes.len())?;
    Stream::new(route.device)?.write(&resident, &bytes)?;
    route.resident.get_or_init(|| resident);
    for staged in std::iter::once(None).chain(stages.then_some(Some(route.geometry.direction))) {
        for class in &route.table.classes {
            class.coder.load_kernels(route.device, Variant { staged, ..class.variant })?;
        }
    }
    if stages { reorder::load_kernel(route.device) } else { Ok(()) }
}

/// Returns without waiting.
///
/// # Safety
/// The plan is for this route and these indices, of which those on the host are valid. If it uses the copy
/// engine, that is given.
pub(crate) unsafe fn run(
    route: &Arc<Route>,
    plan: &Plan,
    policy: Policy,
    mut indices: Sides<Resolved>,
    engine: Option<&mut CopyEngine>,
    stream: &Stream,
) -> Result<Queued> {
    if let Some(order) = &plan.order {
        [&mut indices.dst, &mut indices.src].into_iter().try_for_each(|list| list.reorder_on_host(order))?;
    }
    let (indices, held, tallies) = (&indices, Vec::new(), Tallies::default());
    let mut job = Job { route, plan, policy, indices, engine, stream, tables: None, held, tallies };
    // SAFETY: the caller's conditions are the same, and all that the job uses is held below.
    let queued = unsafe { job.queue() };
    let (engine, held) = (job.engine.take(), (route.clone(), job.held, job.tallies));
    match &queued {
        Ok(queued) => {
            engine.into_iter().for_each(|engine| engine.note_transfer(stream, queued.end.clone()));
            queued.end.hold(held);
        }
        Err(_) => engine.map_or(Ok(()), |engine| engine.recover(stream)).and(stream.hold(held))?,
    }
    queued
}

struct Job<'a> {
    route: &'a Route,
    plan: &'a Plan,
    policy: Policy,
    indices: &'a Sides<Resolved>,
    engine: Option<&'a mut CopyEngine>,
    stream: &'a Stream,
    /// Sent for by the first kernel.
    tables: Option<Tables>,
    /// What must outlive the queued work, besides the route.
    held: Vec<Buffer>,
    tallies: Tallies,
}

impl Job<'_> {
    /// # Safety
    /// As [`run`]; and the job's buffers stay alive until the work ends.
    unsafe fn queue(&mut self) -> Result<Queued> {
        let Self { plan, stream, .. } = *self;
        let start = stream.record_with(released().timed())?;
        let (mut arrivals, mut is_first_copy) = (Vec::new(), true);
        for (n, step) in plan.steps.iter().enumerate() {
            // SAFETY: the caller vouches for each chunk.
            unsafe {
                match step {
                    Step::Kernel(chunk) => self.launch(chunk)?,
                    Step::Gather(chunk) => self.gather(chunk)?,
                    Step::Copy(burst) => self.copy(burst, std::mem::take(&mut is_first_copy).then_some(&start))?,
                    Step::Scatter(chunk) => self.scatter(chunk)?,
                    Step::Signal(layers) => {
                        self.engine.iter().try_for_each(|engine| engine.join(stream))?;
                        let options = if n + 1 == plan.steps.len() { released().timed() } else { released() };
                        arrivals.push((layers.clone(), stream.record_with(options)?));
                    }
                }
            }
        }
        let end =
            arrivals.last().map_or_else(|| stream.record_with(released().timed()), |(_, last)| Ok(last.clone()))?;
        let faults = self.tables.as_ref().and_then(|tables| tables.faults.clone());
        let (overflow, carrier) = (Overflow::Tallied(self.tallies.clone()), plan.carrier());
        Ok(Queued { start, arrivals, end, faults, overflow, carrier })
    }

    fn engine(&mut self) -> &mut CopyEngine {
        self.engine.as_mut().expect("a plan that copies comes with the copy engine")
    }

    /// # Safety
    /// As [`Self::queue`].
    unsafe fn gather(&mut self, chunk: &Chunk) -> Result<()> {
        let Self { route, plan, stream, .. } = *self;
        if let Some(layout) = plan.layout_of(chunk) {
            self.engine().take_buffers(layout, stream)?;
            self.engine().clear_padding(route.number, layout, stream)?;
        }
        // SAFETY: the caller's conditions are the same.
        unsafe { self.launch(chunk) }
    }

    /// # Safety
    /// As [`Self::queue`].
    unsafe fn scatter(&mut self, chunk: &Chunk) -> Result<()> {
        let stream = self.stream;
        self.engine().join(stream)?;
        // SAFETY: the caller's conditions are the same.
        unsafe { self.launch(chunk) }?;
        stream.record_with(released()).map(|free| self.engine().release_buffers(&free))
    }

    /// Has a kernel move a chunk: all the way or, if it has a layout, to or from the staging memory in use.
    ///
    /// # Safety
    /// As [`Self::queue`].
    unsafe fn launch(&mut self, chunk: &Chunk) -> Result<()> {
        let Self { route, plan, policy, indices, stream, .. } = *self;
        let staging = chunk.layout.map(|_| self.engine().staging()).transpose()?;
        let direction = route.geometry.direction;
        let grid = policy.link_grid(direction);
        let ahead = self.engine.as_deref().filter(|_| direction == Direction::Outward).map(CopyEngine::ahead);
        let tables = match &mut self.tables {
            Some(tables) => tables,
            // SAFETY: what it adds to `held` is kept alive.
            none => none.insert(unsafe { Tables::send(route, plan, indices, grid, stream, ahead, &mut self.held) }?),
        };
        let skip = |list: IndexList| IndexList {
            first: list.first.wrapping_add_signed(list.stride * chunk.positions.start as i64),
            ..list
        };
        let Sides { dst, src } = tables.lists.map(skip);
        let staged = staging.zip(chunk.layout).map(|(memory, n)| Staged {
            layout: &plan.layouts[n],
            memory: memory.address(),
            places: tables.places[n],
            grid: policy.staging_grid(),
        });
        // Each position comes once with the first pair, and is then checked.
        let mut reports = tables.faults.is_some() && Some(chunk.pairs.start) == plan.first_pair();
        for class in &route.table.classes {
            let (strands, offset) = class.strands_of(&chunk.pairs);
            let (Some(first), Some(last)) = (strands.first(), strands.last()) else { continue };
            let task = Task {
                strands: tables.table + offset as u64,
                shifts: tables.table,
                dst,
                src,
                first_column: first.first_column,
                end_column: last.first_column + last.columns,
                strand_count: strands.len() as u32,
                shift_count: route.table.shifts.len() as u32,
                count: chunk.positions.len() as u32,
                unreported: if std::mem::take(&mut reports) { chunk.positions.len() as u64 } else { 0 },
                ..Task::zeroed()
            };
            let launch = Launch {
                stream,
                task,
                first,
                variant: Variant { staged: staged.map(|_| direction), ..class.variant },
                interleaved: class.interleaved,
                grid,
                coding_grid: policy.coding_grid(),
                staged,
                tallies: &mut self.tallies,
            };
            // SAFETY: the strands' rows lie in the route's buffers, a chunk fits in its staging buffers, and the
            // caller vouches for the rest.
            unsafe { class.coder.launch(launch) }?;
        }
        Ok(())
    }

    /// The stream for a burst, once it waits for all that the burst must follow.
    fn lane_for(&mut self, burst: &Burst, start: Option<&Event>) -> Result<Stream> {
        let Self { route, plan, stream, .. } = *self;
        let engine = self.engine();
        // Behind an earlier transfer it would not give way, and a default stream takes no batches.
        let inline = burst.inline && engine.is_idle() && stream.as_raw() > 1;
        let lane = if inline { stream.clone() } else { engine.next_stream() };
        let is_outward = route.geometry.direction == Direction::Outward;

        // Every burst follows the one before it, and the first also the caller's earlier work.
        engine.join(&lane)?;
        start.filter(|_| !inline).map_or(Ok(()), |start| lane.wait(start))?;
        // A staged chunk's first burst follows its gather, or the scatter that last read its buffers.
        match plan.layout_of(&burst.chunk).filter(|_| burst.positions.start == burst.chunk.positions.start) {
            Some(layout) if !is_outward => engine.take_buffers(layout, &lane)?,
            Some(_) if !inline => lane.wait(&stream.record_with(released())?)?,
            _ => {}
        }
        Ok(lane)
    }

    /// The transfer's first burst is given its `start`.
    ///
    /// # Safety
    /// As [`Self::queue`].
    unsafe fn copy(&mut self, burst: &Burst, start: Option<&Event>) -> Result<()> {
        let Self { route, plan, policy, indices, .. } = *self;
        let (lane, engine) = (self.lane_for(burst, start)?, self.engine());
        let slots = indices.as_ref().map(Resolved::on_host);
        let (copies, staging) = (plan.copies(&route.geometry, policy.copy_costs, burst, slots)?, engine.staging()?);
        for copies in copies.chunks(if start.is_some() { FIRST_BATCHES } else { usize::MAX }) {
            let mut batch = CopyBatch::new(&lane);
            copies.iter().try_for_each(|copy| add(&mut batch, copy, route, &staging))?;
            // SAFETY: staging memory is never freed, and the caller's stream will wait for the copies.
            unsafe { batch.queue() }?;
        }

        let end = lane.record_with(released())?;
        if burst.chunk.layout.is_some() && route.geometry.direction == Direction::Outward {
            engine.release_buffers(&end);
        }
        engine.note_copy(end);
        Ok(())
    }
}

fn add(batch: &mut CopyBatch<'_>, copy: &LinkCopy, route: &Route, staging: &Buffer) -> Result<()> {
    let Sides { dst, src } = copy.spots;
    let buffers = Sides {
        dst: dst.buffer.map_or(staging, |pair| &route.buffers[pair].dst),
        src: src.buffer.map_or(staging, |pair| &route.buffers[pair].src),
    };
    let offset =
        |(spot, buffer): (Spot, &Buffer)| (spot.address - spot.buffer.map_or(0, |_| buffer.address())) as usize;
    let offsets = copy.spots.zip(buffers).map(offset);
    let first = CopyRange { dst: offsets.dst, src: offsets.src, len: copy.width as usize };
    let repeat = Repeat { rows: copy.rows as usize, dst_pitch: dst.pitch as usize, src_pitch: src.pitch as usize };
    match copy.rows {
        1 => batch.add(buffers.dst, buffers.src, first),
        _ => batch.add_strided(buffers.dst, buffers.src, first, repeat),
    }
}
