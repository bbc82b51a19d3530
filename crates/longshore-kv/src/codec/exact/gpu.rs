//! Launching the exact code's kernels.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{Result, Source};

use super::reserve::Reach;
use super::{Exact, Role};
use crate::codec::launch::{Program, StagedTask};
use crate::codec::{Launch, Variant};
use crate::describe::Code;
use crate::plan::Grid;

static SHRINK: Program<Args> = Program::new("shrink_rows", include_str!("shrink_rows.cu"), specialise);
static EXPAND: Program<Args> = Program::new("expand_rows", include_str!("expand_rows.cu"), specialise);

/// Each has a tally, which the host clears and sums. These still fill any GPU.
const MOST_BLOCKS: u32 = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Args {
    task: StagedTask,
    reserve: Reach,
    tallies: u64,
}

fn specialise(source: Source, variant: Variant) -> Source {
    let Code::Exact(cell) = variant.code else { return source };
    source.header("exact.cuh", include_str!("exact.cuh")).define("UNIT", "Tile").define("CELL_TILES", cell.tiles)
}

pub(super) fn program(coder: &Exact) -> &'static Program<Args> {
    if coder.role == Role::Load { &EXPAND } else { &SHRINK }
}

/// # Safety
/// As [`Coder::launch`](crate::codec::Coder::launch).
pub(super) unsafe fn launch(coder: &Exact, launch: Launch<'_>) -> Result<()> {
    let Launch { stream, mut task, variant, staged, .. } = launch;
    let (device, tiles) = (stream.device(), coder.cell.tiles as u64);
    if launch.interleaved {
        task.go_across(1);
    }
    // A wave has as many whole cells as fit, at two lanes a tile.
    let (cells, wave) = ((task.end_column - task.first_column) / tiles, u64::from(device.properties().wave_size));
    task.items = (cells * u64::from(task.count)).div_ceil(wave / (2 * tiles)) * wave;
    let grid = staged.map_or(launch.coding_grid, |staged| staged.grid);
    let grid = Grid { blocks: grid.blocks.min(MOST_BLOCKS), ..grid };

    let reserve = coder.reserve.opened().reach(task.shift_count > 0, coder.role == Role::Measure)?;
    let tallies = launch.tallies.add(device, grid.blocks_for(task.items))?;
    let args = Args { task: StagedTask::new(task, staged), reserve, tallies };
    // SAFETY: the kernels check each index and each block's number before they use it, each block of threads has a
    // tally, the coder keeps the reserve alive, and the caller vouches for the rest.
    unsafe { program(coder).launch(stream, variant, grid, task.items, &args) }
}

#[cfg(test)]
mod tests {
    use longshore_testing::twin;

    use super::*;
    use crate::codec::exact::TILE_BYTES;
    use crate::describe::Cell;
    use crate::describe::Direction::{Inward, Outward};

    #[test]
    fn the_largest_and_an_odd_cell_compile_for_every_architecture() {
        for (cell, is_staged) in [(Cell { tiles: 16 }, true), (Cell { tiles: 3 }, false)] {
            let (codes, extras, blocks) = (cell.code_bytes(), cell.extra_bytes(), cell.most_blocks());
            let twins = [
                twin!(Reach: extents, free, taken, pool, ration, extent_blocks, blocks, free_count, only_counts),
                format!(
                    "static_assert(CODE_BYTES == {codes} && 4 * EXTRA_WORDS == {extras} && MOST_BLOCKS == {blocks}, \"sizes differ\");"
                ),
            ];
            for (program, direction) in [(&SHRINK, Outward), (&EXPAND, Inward)] {
                program.check(Code::Exact(cell), TILE_BYTES as u64, is_staged.then_some(direction), &twins);
            }
        }
    }
}
