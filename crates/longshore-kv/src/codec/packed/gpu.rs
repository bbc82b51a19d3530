//! Launching the packing kernels.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{Device, Result, Source};

use super::{PART_BYTES, Packed, Part, Parts};
use crate::codec::launch::Program;
use crate::codec::{Launch, Staged, Task, Variant};
use crate::describe::Strand;
use crate::plan::Grid;

static PACK: Program<Args> = Program::new("pack_rows", include_str!("pack_rows.cu"), specialise);
static UNPACK: Program<Args> = Program::new("unpack_rows", include_str!("unpack_rows.cu"), specialise);
static MOVE_OVERFLOW: Program<Args> = Program::new("move_overflow", include_str!("move_overflow.cu"), specialise);

/// As in `move_overflow.cu`.
const FLOORS: u32 = 8;
const HALVES: u64 = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Packing {
    pool: Parts,
    staged: Parts,
    tallies: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    task: Task,
    packing: Packing,
}

fn specialise(source: Source, _: Variant) -> Source {
    source.header("packing.cuh", include_str!("packing.cuh")).define("UNIT", "Tile")
}

fn program(coder: &Packed) -> &'static Program<Args> {
    if coder.packs { &PACK } else { &UNPACK }
}

pub(super) fn load_kernels(coder: &Packed, device: Device, variant: Variant) -> Result<()> {
    program(coder).load(device, variant)?;
    variant.staged.map_or(Ok(()), |_| MOVE_OVERFLOW.load(device, variant).map(drop))
}

/// # Safety
/// As [`Coder::launch`](crate::codec::Coder::launch).
pub(super) unsafe fn launch(coder: &Packed, launch: Launch<'_>) -> Result<()> {
    let Launch { stream, task, first, variant, staged, .. } = launch;
    // Packing takes twice the threads of a plain save to fill the link.
    let (device, link_grid) = (stream.device(), Grid { threads: 1024, ..launch.grid });
    let coding_grid = staged.map_or(link_grid, |staged| staged.grid);
    let coding = share_tiles(task, coding_grid, device.properties().wave_size);
    let crossing = if staged.is_some() { share_floors(task) } else { coding };

    let packing = Packing {
        pool: coder.parts_from(coder.pool_and_cache(first.places()).0.base),
        staged: staged.map_or_else(Parts::zeroed, |staged| staged_parts(staged, first)),
        tallies: launch.tallies.add(device, link_grid.blocks_for(crossing.items))?,
    };

    // SAFETY: the kernels check each index before they use it, each block that crosses the link has a tally,
    // and the caller vouches for the rest.
    let run = |program: &Program<Args>, grid, task: Task| unsafe {
        program.launch(stream, variant, grid, task.items, &Args { task, packing })
    };
    let (code, overflow) = (|| run(program(coder), coding_grid, coding), || run(&MOVE_OVERFLOW, link_grid, crossing));
    match staged {
        None => code(),
        Some(_) if coder.packs => code().and_then(|()| overflow()),
        Some(_) => overflow().and_then(|()| code()),
    }
}

fn share_tiles(mut task: Task, grid: Grid, wave_size: u32) -> Task {
    // The nibbles of four tiles make the shortest whole line.
    task.go_across(4);
    let step = grid.index_step(task.count.into(), task.columns_across, 1);
    // A wave stays together to the end.
    Task { step: step as u32, items: (task.columns_across * step).next_multiple_of(wave_size.into()), ..task }
}

fn share_floors(task: Task) -> Task {
    let step = task.count.div_ceil(FLOORS);
    Task { step, items: (task.end_column - task.first_column) * HALVES * u64::from(step), ..task }
}

/// Each part of a chunk's tiles is one strip there, so the first strand's places serve for all.
fn staged_parts(staged: Staged<'_>, first: &Strand) -> Parts {
    let places = &staged.layout.places[first.strip as usize - staged.layout.first_strip..];
    Parts::from_list(std::array::from_fn(|n| Part {
        base: (staged.memory + u64::from(places[n].offset)).wrapping_sub(first.first_column * PART_BYTES.list()[n]),
        pitch: places[n].pitch.into(),
    }))
}

#[cfg(test)]
mod tests {
    use longshore_testing::twin;

    use super::*;
    use crate::codec::packed::TILE_BYTES;
    use crate::describe::Code;
    use crate::describe::Direction::{Inward, Outward};

    #[test]
    fn every_variant_compiles_for_every_architecture() {
        let twins = [
            twin!(Part: base, pitch),
            twin!(Parts: mantissas, nibbles, floors, overflow),
            twin!(Packing: pool, staged, tallies),
            format!("static_assert(sizeof(Tile) == {TILE_BYTES}, \"a tile differs\");"),
        ];
        for (program, direction) in [(&PACK, Outward), (&UNPACK, Inward)] {
            program.check(Code::Packed, TILE_BYTES, None, &twins);
            program.check(Code::Packed, TILE_BYTES, Some(direction), &twins);
            let shares = format!("static_assert(FLOORS == {FLOORS} && HALVES == {HALVES}, \"the shares differ\");");
            MOVE_OVERFLOW.check(Code::Packed, TILE_BYTES, Some(direction), &[shares]);
        }
    }
}
