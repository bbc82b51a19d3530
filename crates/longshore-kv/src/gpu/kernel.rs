//! Launching `kernels/copy_rows.cu`.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use longshore_runtime::internal::state;
use longshore_runtime::{Device, Kernel, Launch, Result, Source, Stream};
use parking_lot::Mutex;

use super::table::Table;
use crate::{knob, plan};

/// What the kernel is specialised for. Sizes and strides are not, so a new shape compiles nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub unit: u64,
    pub general: bool,
    pub staged: bool,
}

impl Variant {
    fn source(self) -> Source {
        let unit = if self.unit == 16 { "Bytes16".into() } else { format!("u{}", self.unit * 8) };
        Source::new("copy_rows", include_str!("../../kernels/copy_rows.cu"))
            .define("UNIT", unit)
            .define("DEPTH", knob("DEPTH", 4))
            .define("LINE_BYTES", knob("LINE", 256))
            .define("KNOB_LOAD", if self.unit == 16 { knob("LOAD", 3) } else { 0 })
            .define("KNOB_STORE", knob("STORE", 0))
            .define("GENERAL", u8::from(self.general))
            .define("STAGED", u8::from(self.staged))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct IndexList {
    pub first: u64,
    pub stride: i64,
    pub is_64_bit: u64,
    pub slots: u64,
    pub fault: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Args {
    strands: u64,
    pieces: u64,
    staging: u64,
    lists: [IndexList; 2],
    first_column: u64,
    end_column: u64,
    columns_across: u64,
    items: u64,
    strand_count: u32,
    piece_count: u32,
    count: u32,
    step: u32,
}

#[derive(Default)]
#[allow(clippy::type_complexity)]
struct Kernels(Mutex<HashMap<(Variant, [u64; 4]), Arc<Kernel<Args>>>>);

pub(super) fn load(device: Device, variant: Variant) -> Result<Arc<Kernel<Args>>> {
    let kernels = &state::<Kernels>(device).0;
    let key = (variant, [knob("DEPTH", 4), knob("LINE", 256), knob("LOAD", 3), knob("STORE", 0)]);
    if let Some(kernel) = kernels.lock().get(&key) {
        return Ok(kernel.clone());
    }
    // Not under the lock: other threads' transfers go on meanwhile.
    let kernel = Arc::new(Kernel::compile(device, &variant.source())?);
    Ok(kernels.lock().entry(key).or_insert_with(|| kernel.clone()).clone())
}

/// A table and two index lists on the GPU, from which any part of a transfer can be launched.
pub(super) struct Launcher<'a> {
    pub stream: &'a Stream,
    pub table: &'a Table,
    pub table_address: u64,
    pub lists: [IndexList; 2],
}

impl Launcher<'_> {
    /// Copies the rows of `layers` for some `positions` in the index lists, with at most `blocks`
    /// blocks: to their slots, or to the `staging` memory at that address.
    ///
    /// # Safety
    /// The table, its buffers, the lists and their fault words stay alive until the launch ends, and
    /// the lists have these positions. Staging memory has room for them, and then the destination's
    /// indices are all valid.
    pub unsafe fn launch(
        &self,
        layers: &Range<usize>,
        positions: Range<usize>,
        blocks: u32,
        staging: Option<u64>,
    ) -> Result<()> {
        let skip = |list: IndexList| IndexList {
            first: list.first.wrapping_add_signed(list.stride * positions.start as i64),
            ..list
        };
        let count = positions.len() as u64;
        let (depth, threads) = (knob("DEPTH", 4), knob("THREADS", 1024) as u32);
        for class in self.table.classes() {
            let (span, variant) = (class.span(layers), class.variant(staging.is_some()));
            if span.strands == 0 {
                continue;
            }
            let (line, Range { start, end }) = (knob("LINE", 256) / variant.unit, span.columns);
            let across = class.interleaved && end - start >= line;
            let columns = if across { end.next_multiple_of(line) - start / line * line } else { end - start };
            let mut step = plan::index_step(count, columns, u64::from(blocks) * u64::from(threads), depth);
            if !across && step > line {
                // Then each strand's share of the threads starts on a line too.
                step = step.next_multiple_of(line);
            }
            let items = columns * step;
            let arguments = Args {
                strands: self.table_address + span.offset as u64,
                pieces: self.table_address,
                staging: staging.unwrap_or(0),
                lists: self.lists.map(skip),
                first_column: start,
                end_column: end,
                columns_across: if across { columns } else { 0 },
                items,
                strand_count: span.strands as u32,
                piece_count: self.table.shifts as u32,
                count: count as u32,
                step: step as u32,
            };
            let launch = Launch::new(items.div_ceil(threads.into()).min(blocks.into()), threads);
            // SAFETY: the strands' rows lie in their buffers, the kernel checks each index before it
            // uses it, and the caller vouches for the rest.
            unsafe { load(self.stream.device(), variant)?.launch(self.stream, launch, &arguments) }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_variant_compiles_for_every_architecture() {
        for unit in [1, 2, 4, 8, 16] {
            for (general, staged) in [(false, false), (false, true), (true, false), (true, true)] {
                longshore_testing::compile_everywhere::<Args>(&Variant { unit, general, staged }.source());
            }
        }
    }
}
