//! The launches that add up sorted entries.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::internal::fill;
use longshore_runtime::{Buffer, Result, Stream};

use super::ENTRY_BYTES;
use crate::Element;
use crate::gpu::{Step, step, type_name, variant};
use crate::output::{Allocate, Arena, Output, working_memory};
use crate::rows::Rows;

/// `SumArgs` in `sum_chunks.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SumArgs {
    entries: u64,
    values: u64,
    sums: u64,
    stored: u64,
    passed: u64,
    partials: u64,
    threads: u64,
    entry_count: u32,
    chunk: u32,
    columns: u32,
    unused: u32,
}

/// `GapArgs` in `sum_gaps.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GapArgs {
    stored: u64,
    sums: u64,
    row_count: u32,
    columns: u32,
}

fn adder((input, output, values): (Element, Element, usize)) -> Step<SumArgs> {
    let step = step!("sum_chunks", ["group.cuh", "rows.cuh"], Element::I64, 128, 8);
    step.define("INPUT", type_name(input)).define("OUTPUT", type_name(output)).define("VALUES", values)
}

fn clearer(column_bytes: usize) -> Step<GapArgs> {
    step!("sum_gaps", ["rows.cuh"], Element::I64, 256, 4).define("BYTES", column_bytes)
}

/// How many of so many entries a thread adds up. Longer chunks pass on less, and shorter ones end sooner.
fn chunk_of(entries: usize) -> usize {
    if entries < 1 << 20 { 64 } else { 128 }
}

/// How many entries each launch after the first has.
fn later_launches(entries: usize) -> impl Iterator<Item = usize> {
    let passed_on = |&entries: &usize| Some(2 * entries.div_ceil(chunk_of(entries))).filter(|&passed| passed > 2);
    std::iter::successors(passed_on(&entries), passed_on)
}

/// # Safety
/// As [`crate::sum_rows::raw`]. There is a sorted entry for each row of `values`.
pub unsafe fn add_up(stream: &Stream, entries: u64, values: Rows, sums: Rows, allocate: Allocate) -> Result<()> {
    let device = stream.device();
    let mut arena = Arena(0);
    let stored = arena.take(sums.count, 1);
    let later = later_launches(values.count)
        .map(|count| (count, arena.take(count, ENTRY_BYTES), arena.take(count, 4 * values.width)));
    let later = Vec::from_iter(later);
    let start = working_memory(allocate, Output::Scratch, arena.0 as usize)?;
    let mut later = later.into_iter().map(|(count, entries, address)| {
        (start + entries, Rows { address: start + address, count, element: Element::F32, ..values })
    });
    let stored = start + stored;
    // SAFETY: it is laid out above.
    unsafe { fill(stream, &Buffer::from_raw(device, stored, sums.count, ())?, 0) }?;

    let values_at_once = |rows: Rows| rows.column_bytes() / rows.element.bytes();
    let mut next = Some((entries, values));
    while let Some((entries, values)) = next {
        next = later.next();
        let (passed, partials) = next.map_or((0, 0), |(passed, partials)| (passed, partials.address));
        let (at_once, chunk) = (values_at_once(values).min(values_at_once(sums)), chunk_of(values.count));
        let columns = values.width / at_once;
        let threads = values.count.div_ceil(chunk) * columns;
        let args = SumArgs {
            entries,
            values: values.address,
            sums: sums.address,
            stored,
            passed,
            partials,
            threads: threads as u64,
            entry_count: values.count as u32,
            chunk: chunk as u32,
            columns: columns as u32,
            unused: 0,
        };
        let add = variant(device, (values.element, sums.element, at_once), adder);
        // SAFETY: the caller vouches for the first launch's inputs and for the sums, and the rest is laid out above.
        unsafe { add.launch(stream, add.blocks(threads), &args) }?;
    }

    let (clear, columns) = (variant(device, sums.column_bytes(), clearer), sums.row_bytes() / sums.column_bytes());
    let args = GapArgs { stored, sums: sums.address, row_count: sums.count as u32, columns: columns as u32 };
    // SAFETY: as above.
    unsafe { clear.launch(stream, clear.tiles(sums.count), &args) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Element::*;

    #[test]
    fn launches_follow_each_other_until_one_chunk_is_left() {
        let counts = |entries| Vec::from_iter(later_launches(entries));
        assert_eq!([0, 64, 65, 1_753_088].map(counts), [vec![], vec![], vec![4], vec![27_392, 856, 28]]);
    }

    #[test]
    fn every_kernel_compiles_for_every_architecture() {
        let twin = longshore_testing::twin!(
            SumArgs: entries, values, sums, stored, passed, partials, threads, entry_count, chunk, columns, unused
        );
        for key in [(F32, F32, 4), (Bf16, Bf16, 8), (F32, Bf16, 4), (F16, F16, 8), (F16, F16, 1)] {
            adder(key).compile_with(&twin);
        }
        clearer(16).compile_with(&longshore_testing::twin!(GapArgs: stored, sums, row_count, columns));
    }
}
