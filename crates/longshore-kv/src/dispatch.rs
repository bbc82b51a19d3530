//! Starting a transfer: checking the call, planning it, and handing it to an executor.

use std::ops::Range;
use std::sync::Arc;

use longshore_runtime::internal::{before_host_reads, interrupt, release_finished};
use longshore_runtime::{Coherence, Device, Error, MemoryKind, Result, Stream};

use crate::describe::{Indices, Resolved, Sides};
use crate::error::TransferError;
use crate::execute::gpu::CopyEngine;
use crate::execute::{cpu, gpu};
use crate::plan::{Carrier, Plan, Policy, Request};
use crate::route::Route;
use crate::transfer::{Queued, Size, Transfer, Watchlist};

/// What a caller asks of a route.
#[derive(Clone)]
pub(crate) struct Call<'a> {
    pub indices: Sides<Indices<'a>>,
    /// Ascending and apart.
    pub layers: Vec<Range<usize>>,
    /// Whether early layers should arrive, and be announced, before late ones.
    pub layer_by_layer: bool,
    pub policy: Policy,
    pub stream: &'a Stream,
}

/// Readies routes that will be used many times, so that their transfers allocate no staging memory and load no
/// kernel. Returns each route's policy, which has the kernel alone where the copy engine is not ready.
pub(crate) fn prepare<const N: usize>(routes: [&Route; N], policy: Policy) -> Result<[Policy; N]> {
    let stages = |route: &Route| {
        let all = 0..route.geometry.layer_bytes.len();
        !route.device.is_cpu() && policy.may_copy(&route.geometry, &[all], route.slots.dst)
    };
    routes.iter().filter(|route| !route.device.is_cpu()).try_for_each(|route| gpu::prepare(route, stages(route)))?;
    // Last, since it is the only memory that transfers can do without.
    let has_engine = |route: &Route| {
        let warn = |cause: &Error| tracing::warn!("with no staging memory, a kernel will carry a pool's rows: {cause}");
        stages(route) && CopyEngine::prepare(route.device, route.geometry.direction).inspect_err(warn).is_ok()
    };
    Ok(routes.map(|route| if has_engine(route) { policy } else { policy.with_kernel_alone() }))
}

/// A failure that is found after this has returned goes on `watchlist`, and one from there stops this call.
pub(crate) fn start(route: &Arc<Route>, call: &Call<'_>, watchlist: &Watchlist) -> Result<Transfer> {
    watchlist.check()?;
    let count = check(route, call)?;
    let queued = if route.device.is_cpu() { on_cpu(route, call) } else { on_gpu(route, call, count) }?;

    let of_each = |sum: fn(&Route, &Range<usize>) -> u64| {
        call.layers.iter().map(|layers| sum(route, layers)).fold(0, u64::saturating_add).saturating_mul(count as u64)
    };
    let size = Size {
        rows: of_each(|route, layers| route.geometry.row_bytes(layers)),
        link: of_each(|route, layers| route.geometry.link_bytes(&route.geometry.pairs_of(layers))),
    };
    Ok(Transfer::new(queued, size, route.list_names.zip(route.slots), watchlist))
}

/// All that can be said of a call without reading its lists. Returns their length.
pub(crate) fn check(route: &Route, Call { indices, stream, .. }: &Call<'_>) -> Result<usize> {
    let (Sides { dst, src }, Sides { dst: count, src: src_count }) =
        (route.list_names, indices.as_ref().map(Indices::len));
    if count != src_count {
        return Err(TransferError::UnequalLists { dst, dst_count: count, src, src_count }.into());
    }
    Indices::check_len(dst, count)?;
    if let Some((list, _)) = route.list_names.zip(route.slots).both().find(|&(_, slots)| slots == 0 && count > 0) {
        return Err(TransferError::NoSlots { list }.into());
    }
    if !route.device.is_cpu() && stream.device() != route.device {
        return Err(TransferError::StreamElsewhere { stream: stream.device(), rows: route.device }.into());
    }
    if !route.device.is_cpu() && stream.is_capturing()? {
        return Err(TransferError::StreamCapturing.into());
    }
    Ok(count)
}

fn on_gpu(route: &Arc<Route>, call: &Call<'_>, count: usize) -> Result<Queued> {
    let Call { layer_by_layer, policy, stream, .. } = *call;
    let lists = call.indices.as_ref().zip(route.list_names.zip(route.slots));
    let indices = lists.try_map(|(list, (name, slots))| list.resolve(name, slots, stream))?;

    let request =
        Request { layers: &call.layers, layer_by_layer, count, slots: indices.as_ref().map(Resolved::on_host) };
    let mut plan = Plan::new(&route.geometry, policy, request);
    let mut engine = None;
    if plan.carrier() != Carrier::Kernel {
        engine = CopyEngine::claim(stream, route.geometry.direction, plan.waits_its_turn);
        if engine.is_none() {
            plan = Plan::new(&route.geometry, policy.with_kernel_alone(), request);
        }
    }
    // SAFETY: the plan was made for these indices, which were checked if they are on the host.
    let queued = unsafe { gpu::run(route, &plan, policy, indices, engine.as_deref_mut(), stream) };
    drop(engine);
    // Last, while the GPU is already at work.
    release_finished(route.device);
    queued
}

fn on_cpu(route: &Route, call: &Call<'_>) -> Result<Queued> {
    let stream = call.stream;
    let mut buffers = route.buffers.iter().flat_map(|pair| pair.as_ref().both());
    let pinned = buffers.find(|buffer| buffer.kind() != MemoryKind::Host);
    // The route may have been made before a fork.
    pinned.map(|buffer| buffer.address_on(Device::cpu())).transpose()?;
    if pinned.is_some() || call.indices.as_ref().both().any(Indices::is_reachable_by_gpu) {
        // The stream's earlier work may still be writing what the CPU is about to read.
        interrupt::synchronize(stream)?;
    }
    if let Some(pair) = route.buffers.iter().find(|pair| pair.src.coherence() == Coherence::NonCoherent) {
        before_host_reads(stream, &pair.src)?;
    }
    let lists = call.indices.as_ref().zip(route.list_names.zip(route.slots));
    let slots = lists.try_map(|(list, (name, slots))| list.read(name, slots, stream))?;
    // SAFETY: the route is on the host, and the indices were checked.
    unsafe { cpu::run(route, &call.layers, slots.as_ref().map(Vec::as_slice)) }
}
