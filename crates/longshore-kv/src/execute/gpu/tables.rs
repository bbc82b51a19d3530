//! Bringing to the GPU what a transfer's kernels look up: strands, indices, and places in staging memory.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::internal::{CopyRange, copy_range, pinned_scratch, scratch, upload, vectors};
use longshore_runtime::{Buffer, MemoryKind, Result, Stream};

use super::engine::released;
use super::reorder::reorder;
use crate::codec::IndexList;
use crate::describe::{Code, Direction, Resolved, Sides, Spacing};
use crate::plan::{Carrier, Grid, Plan};
use crate::route::Route;
use crate::transfer::FAULT_WORDS;

/// The GPU's addresses of each.
pub(super) struct Tables {
    pub table: u64,
    pub lists: Sides<IndexList>,
    /// For each of the plan's layouts.
    pub places: Vec<u64>,
    /// Where the kernels report bad indices, unless the host has checked them all.
    pub faults: Option<Buffer>,
}

/// What goes to the GPU in one copy.
#[derive(Default)]
struct Parcel(Vec<u8>);

impl Parcel {
    /// Returns where the values start in it.
    fn add<T: Pod>(&mut self, values: &[T]) -> Result<u64> {
        let start = self.0.len().next_multiple_of(8);
        vectors::reserve(&mut self.0, 8 + size_of_val(values))?;
        self.0.resize(start, 0);
        self.0.extend_from_slice(bytemuck::cast_slice(values));
        Ok(start as u64)
    }

    /// In 32 bits where they fit, since the driver sends small copies past the copy engine's queue.
    fn add_slots(&mut self, list: &[i64], slots: u64) -> Result<IndexList> {
        if i32::try_from(slots).is_err() {
            return Ok(index_list(self.add(list)?, Spacing::dense::<i64>(list.len()), slots));
        }
        let narrow = vectors::collect(list.iter().map(|&slot| slot as i32))?;
        Ok(index_list(self.add(&narrow)?, Spacing::dense::<i32>(list.len()), slots))
    }
}

impl Tables {
    /// A save mostly waits for the model's step, and they can come on the stream `ahead` meanwhile.
    ///
    /// # Safety
    /// What this adds to `held` stays alive until both streams have passed the transfer, even if it fails.
    pub unsafe fn send(
        route: &Route,
        plan: &Plan,
        indices: &Sides<Resolved>,
        grid: Grid,
        stream: &Stream,
        ahead: Option<&Stream>,
        held: &mut Vec<Buffer>,
    ) -> Result<Self> {
        let mut parcel = Parcel::default();
        let table = route.resident.get().is_none().then(|| parcel.add(&route.table.bytes())).transpose()?;
        let places: Vec<_> = plan.layouts.iter().map(|layout| parcel.add(&layout.places)).collect::<Result<_>>()?;
        let is_unchecked = indices.as_ref().both().any(|list| list.on_host().is_none());
        let order = plan.order.as_ref().filter(|_| is_unchecked);
        let order = order.map(|order| parcel.add(order).map(|start| (start, order.len()))).transpose()?;
        let is_read = route.geometry.direction.sides(reads_host_list(route, plan, is_unchecked), true);
        let from_host = indices.as_ref().zip(is_read.zip(route.slots));
        let from_host = from_host.try_map(|(list, (is_read, slots))| {
            list.on_host().filter(|_| is_read).map(|list| parcel.add_slots(list, slots)).transpose()
        })?;

        let mut start = 0;
        if !parcel.0.is_empty() {
            // SAFETY: both copies are held.
            let (on_gpu, pinned) = unsafe { upload(ahead.unwrap_or(stream), &parcel.0) }?;
            start = on_gpu.address();
            held.extend([on_gpu, pinned]);
            ahead.map_or(Ok(()), |ahead| stream.wait(&ahead.record_with(released())?))?;
        }
        let faults = is_unchecked.then(|| fault_words(stream, held)).transpose()?;
        let first_word = faults.as_ref().map_or(Ok(0), |words| words.address_on(route.device))?;

        let sides = indices.as_ref().zip(from_host).zip(route.slots.zip(FAULT_WORDS));
        let lists = sides.try_map(|((list, from_host), (slots, word))| -> Result<_> {
            Ok(match (list, from_host) {
                (_, Some(list)) => IndexList { first: start + list.first, ..list },
                (Resolved::Queued(buffer, spacing), None) => {
                    // SAFETY: the caller's conditions are the same.
                    let address = unsafe { within_reach(buffer, *spacing, stream, held) }?;
                    let list =
                        IndexList { fault: first_word + 8 * word as u64, ..index_list(address, *spacing, slots) };
                    let Some((order, count)) = order else { return Ok(list) };
                    // SAFETY: the order is the plan's for this list, and is held.
                    unsafe { reorder(list, start + order, count, grid, stream, held) }?
                }
                (Resolved::Host(_), None) => IndexList::zeroed(),
            })
        })?;
        let table = table.map_or_else(|| route.resident.get().map_or(0, Buffer::address), |offset| start + offset);
        Ok(Self { table, lists, places: places.into_iter().map(|offset| start + offset).collect(), faults })
    }
}

/// Where the copy engine carries everything, only a code's overflow or a bad index leads a kernel to the host.
fn reads_host_list(route: &Route, plan: &Plan, is_unchecked: bool) -> bool {
    let geometry = &route.geometry;
    plan.carrier() != Carrier::CopyEngine
        || geometry.has_code(|code| code == Code::Packed)
        || geometry.direction == Direction::Outward
            && (is_unchecked || geometry.has_code(|code| matches!(code, Code::Exact(_))))
}

fn index_list(address: u64, spacing: Spacing, slots: u64) -> IndexList {
    let Spacing { offset, stride, width, .. } = spacing;
    IndexList { first: address + offset as u64, stride: stride as i64, is_64_bit: (width == 8).into(), slots, fault: 0 }
}

fn fault_words(stream: &Stream, held: &mut Vec<Buffer>) -> Result<Buffer> {
    let words = pinned_scratch(stream.device(), size_of::<[i64; 2]>())?;
    // SAFETY: nothing else uses fresh scratch memory, which is on the host, aligned and this long.
    unsafe { (words.address() as *mut [i64; 2]).write([0; 2]) };
    held.push(words.clone());
    Ok(words)
}

/// The address of indices that are read in stream order. A kernel reads each many times, so pinned ones
/// are brought to the GPU, unless they are one column of a wide table.
///
/// # Safety
/// As [`Tables::send`].
unsafe fn within_reach(buffer: &Buffer, spacing: Spacing, stream: &Stream, held: &mut Vec<Buffer>) -> Result<u64> {
    held.push(buffer.clone());
    if buffer.kind() != MemoryKind::Pinned || spacing.stride.unsigned_abs() > 64 {
        return buffer.address_on(stream.device());
    }
    let copy = scratch(stream.device(), buffer.len())?;
    held.push(copy.clone());
    // SAFETY: both are held.
    unsafe { copy_range(stream, &copy, buffer, CopyRange::first(buffer.len())) }?;
    Ok(copy.address())
}
