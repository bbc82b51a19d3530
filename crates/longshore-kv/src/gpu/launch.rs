//! Launching a part of a transfer.

use std::ops::Range;

use bytemuck::Zeroable;
use longshore_runtime::internal::pinned_scratch;
use longshore_runtime::{Buffer, Launch, Result, Stream};

use super::kernel::{self, Args, IndexList, PackingArgs};
use super::table::{Class, Table};
use crate::packing::Format;
use crate::plan::{self, Direction, Grid};

/// A table and two index lists on the GPU, from which any part of a transfer can be launched.
pub(super) struct Launcher<'a> {
    pub stream: &'a Stream,
    pub table: &'a Table,
    pub table_address: u64,
    pub lists: [IndexList; 2],
    pub quota: u32,
    pub direction: Direction,
    /// The positions before this have been checked for bad indices, or need no check.
    pub reported: usize,
    /// Where packing kernels count wide tiles. They must outlive the launches.
    pub tallies: &'a mut Vec<Buffer>,
}

impl Launcher<'_> {
    /// Moves the rows of `layers` for some `positions` in the index lists, within the quota:
    /// to their slots, or to the `staging` memory at that address.
    ///
    /// # Safety
    /// The table, its buffers, the lists, their fault words and the tallies stay alive until the launch
    /// ends, and the lists have these positions. Staging memory has room for them, and then the
    /// destination's indices are all valid.
    pub unsafe fn launch(
        &mut self,
        layers: &Range<usize>,
        positions: Range<usize>,
        staging: Option<u64>,
    ) -> Result<()> {
        let skip = |list: IndexList| IndexList {
            first: list.first.wrapping_add_signed(list.stride * positions.start as i64),
            ..list
        };
        let (device, count) = (self.stream.device(), positions.len() as u32);
        for class in self.table.classes() {
            let span = class.span(layers);
            if span.strands == 0 {
                continue;
            }
            let mut arguments = Args {
                strands: self.table_address + span.offset as u64,
                pieces: self.table_address,
                staging: staging.unwrap_or(0),
                lists: self.lists.map(skip),
                first_column: span.columns.start,
                end_column: span.columns.end,
                strand_count: span.strands as u32,
                piece_count: self.table.shifts as u32,
                count,
                unreported: if self.reported < positions.end { count } else { 0 },
                ..Args::zeroed()
            };
            self.reported = self.reported.max(positions.end);
            let grid = plan::grid(
                self.quota,
                self.direction == Direction::Outward && staging.is_none(),
                class.packed.is_some(),
            );
            share_out(&mut arguments, class, grid, device.properties().wave_size);
            let blocks = grid.blocks_for(arguments.items);
            if let Some((records, format)) = class.packed {
                arguments.packing = self.packing(records, format, blocks as usize)?;
            }
            let kernel = kernel::load(device, class.variant(staging.is_some()))?;
            // SAFETY: the strands' rows lie in their buffers, the kernel checks each index before it
            // uses it, each block has a tally, and the caller vouches for the rest.
            unsafe { kernel.launch(self.stream, Launch::new(blocks, grid.threads), &arguments) }?;
        }
        Ok(())
    }

    fn packing(&mut self, records: u64, format: Format, blocks: usize) -> Result<PackingArgs> {
        let tallies = pinned_scratch(self.stream.device(), blocks * size_of::<u64>())?;
        // SAFETY: nothing else uses fresh scratch memory, which is on the host and this long.
        unsafe { std::ptr::write_bytes(tallies.address() as *mut u64, 0, blocks) };
        let arguments = PackingArgs {
            records,
            record_bytes: format.record_bytes as u64,
            nibbles: format.nibbles as u64,
            floors: format.floors as u64,
            overflow: format.overflow as u64,
            overflow_stride: format.overflow_stride as u64,
            tallies: tallies.address_on(self.stream.device())?,
        };
        self.tallies.push(tallies);
        Ok(arguments)
    }
}

/// Decides which thread takes which column and indices, so that a wave's host bytes are whole lines.
fn share_out(arguments: &mut Args, class: &Class, grid: Grid, wave_size: u32) {
    let Args { first_column, end_column, count, .. } = *arguments;
    // In columns. The nibbles of four tiles make the shortest whole line.
    let line = if class.packed.is_some() { 4 } else { 256 / class.work.unit() };
    let mut columns = end_column - first_column;
    let goes_across = class.packed.is_some() || class.interleaved && columns >= line;
    if goes_across {
        arguments.first_across = first_column / line * line;
        columns = end_column.next_multiple_of(line) - arguments.first_across;
        arguments.columns_across = columns;
    }
    let mut step =
        plan::index_step(count.into(), columns, u64::from(grid.blocks) * u64::from(grid.threads), class.work.depth());
    if !goes_across && step > line {
        step = step.next_multiple_of(line);
    }
    // A wave that packs stays together to the end.
    let together = if class.packed.is_some() { wave_size.into() } else { 1 };
    (arguments.step, arguments.items) = (step as u32, (columns * step).next_multiple_of(together));
}
