//! Queueing a plan's steps on a GPU.

mod engine;
mod tables;

use std::sync::Arc;

use bytemuck::Zeroable;
pub(crate) use engine::CopyEngine;
use longshore_runtime::internal::{CopyBatch, CopyRange, release_finished};
use longshore_runtime::{Buffer, EventOptions, Result, Scope, Stream};
use tables::Tables;

use crate::codec::{IndexList, Launch, Staged, Task, Variant};
use crate::describe::{Resolved, Sides};
use crate::plan::{Chunk, Plan, Policy, Spot, Step};
use crate::route::Route;
use crate::transfer::{Overflow, Queued};

/// Does now, and waits for, all that a route's first transfer would otherwise do, since loading a kernel or
/// taking memory can stall a busy GPU.
pub(crate) fn prepare(route: &Route, may_stage: bool) -> Result<()> {
    let bytes = route.table.bytes();
    let resident = route.device.allocate(bytes.len())?;
    Stream::new(route.device)?.write(&resident, &bytes)?;
    route.resident.get_or_init(|| resident);
    let ways = std::iter::once(None).chain(may_stage.then_some(Some(route.geometry.direction)));
    for staged in ways {
        for class in &route.table.classes {
            class.codec.load_kernels(route.device, Variant { staged, ..class.variant })?;
        }
    }
    Ok(())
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
    indices: &Sides<Resolved>,
    engine: Option<&mut CopyEngine>,
    stream: &Stream,
) -> Result<Queued> {
    let (held, tallies) = (Vec::new(), Vec::new());
    let mut job = Job { route, plan, policy, indices, engine, stream, tables: None, held, tallies };
    // SAFETY: the caller's conditions are the same, and all that the job uses is held below.
    let queued = unsafe { job.queue() };
    if let (Err(_), Some(engine)) = (&queued, &mut job.engine) {
        engine.recover(stream)?;
    }
    let held = (route.clone(), job.held, job.tallies);
    match &queued {
        Ok(queued) => queued.end.hold(held),
        Err(_) => stream.hold(held)?,
    }
    // Last, while the GPU is already at work.
    release_finished(route.device);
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
    tallies: Vec<Buffer>,
}

impl Job<'_> {
    /// # Safety
    /// As [`run`]; and the job's buffers stay alive until the work ends.
    unsafe fn queue(&mut self) -> Result<Queued> {
        let Self { plan, stream, .. } = *self;
        // Whoever waits for rows may read them from the host, or with a copy engine.
        let released = EventOptions::default().scope(Scope::System);
        let start = stream.record_with(EventOptions::default().timed())?;
        let mut arrivals = Vec::new();
        for (n, step) in plan.steps.iter().enumerate() {
            // SAFETY: the caller vouches for each chunk.
            unsafe {
                match step {
                    Step::Kernel(chunk) => self.launch(chunk, None)?,
                    Step::Gather(chunk) => {
                        let memory = self.engine().next_buffer(stream)?;
                        self.launch(chunk, Some(memory))?;
                    }
                    Step::Copy(chunk) => self.copy(chunk)?,
                    Step::Signal(layers) => {
                        self.engine.iter().try_for_each(|engine| engine.join(stream))?;
                        let is_last = n + 1 == plan.steps.len();
                        arrivals.push((
                            layers.clone(),
                            stream.record_with(if is_last { released.timed() } else { released })?,
                        ));
                    }
                }
            }
        }
        let end = arrivals.last().map_or_else(|| stream.record_with(released.timed()), |(_, last)| Ok(last.clone()))?;
        let faults = self.tables.as_ref().and_then(|tables| tables.faults.clone());
        Ok(Queued { start, arrivals, end, faults, overflow: Overflow::Tallied(self.tallies.clone()) })
    }

    fn engine(&mut self) -> &mut CopyEngine {
        self.engine.as_mut().expect("a plan that copies comes with the copy engine")
    }

    /// Has a kernel move a chunk: all the way, or to or from the `staging` buffer at that address.
    ///
    /// # Safety
    /// As [`Self::queue`].
    unsafe fn launch(&mut self, chunk: &Chunk, staging: Option<u64>) -> Result<()> {
        let Self { route, plan, policy, stream, .. } = *self;
        let tables = match &mut self.tables {
            Some(tables) => tables,
            // SAFETY: what it adds to `held` is kept alive.
            none => none.insert(unsafe { Tables::send(route, plan, self.indices, stream, &mut self.held) }?),
        };
        let skip = |list: IndexList| IndexList {
            first: list.first.wrapping_add_signed(list.stride * chunk.positions.start as i64),
            ..list
        };
        let (Sides { dst, src }, direction) = (tables.lists.map(skip), route.geometry.direction);
        let staged = staging.zip(chunk.layout).map(|(memory, n)| Staged {
            layout: &plan.layouts[n],
            memory,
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
                grid: policy.link_grid(direction),
                staged,
                tallies: &mut self.tallies,
            };
            // SAFETY: the strands' rows lie in the route's buffers, a chunk fits in a staging buffer, and the
            // caller vouches for the rest.
            unsafe { class.codec.launch(launch) }?;
        }
        Ok(())
    }

    /// # Safety
    /// As [`Self::queue`].
    unsafe fn copy(&mut self, chunk: &Chunk) -> Result<()> {
        let Self { route, plan, indices, stream, .. } = *self;
        let (Some(layout), Some(slots)) = (chunk.layout, indices.dst.on_host()) else { return Ok(()) };
        self.engine().drain(stream, |batch: &mut CopyBatch<'_>, staging| {
            for copy in plan.layouts[layout].copies(&slots[chunk.positions.clone()]) {
                let Spot { buffer, address } = copy.host;
                let host = buffer.map_or(staging, |pair| &route.buffers[pair].dst);
                let (dst, src) = ((address - host.address()) as usize, copy.gpu.address as usize);
                batch.add(host, staging, CopyRange { dst, src, len: copy.len as usize })?;
            }
            // SAFETY: staging memory is never freed, and the caller's stream will wait for the copies.
            unsafe { batch.queue() }
        })
    }
}
