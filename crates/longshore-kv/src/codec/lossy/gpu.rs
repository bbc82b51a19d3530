//! Launching the lossy codes' kernels.

use longshore_runtime::{Result, Source};

use super::Lossy;
use super::tile::Levels;
use crate::codec::launch::{Program, StagedTask};
use crate::codec::{Launch, Variant};
use crate::describe::{Code, Float, Tiling};

static ENCODE: Program<StagedTask> = Program::new("encode_rows", include_str!("encode_rows.cu"), specialise);
static DECODE: Program<StagedTask> = Program::new("decode_rows", include_str!("decode_rows.cu"), specialise);

/// As in `lossy.cuh`.
const LANE_VALUES: usize = 16;
const DEPTH: u32 = 2;

fn specialise(source: Source, variant: Variant) -> Source {
    let Code::Lossy(Tiling { bits, float, values }) = variant.code else { return source };
    let Float { bytes, mantissa_bits, bias, highest, nan, .. } = float;
    let (magnitudes, deviation) =
        Levels::of(bits).map_or((&[][..], 127), |levels| (levels.magnitudes, levels.deviation));
    let magnitudes = magnitudes.iter().rev().fold(0, |bytes, &magnitude| bytes << 8 | u128::from(magnitude));
    source
        .header("lossy.cuh", include_str!("lossy.cuh"))
        .define("UNIT", "Tile")
        .define("BITS", bits)
        .define("TILE_VALUES", values)
        .define("LOW_MAGNITUDES", format!("{}ull", magnitudes as u64))
        .define("HIGH_MAGNITUDES", format!("{}ull", magnitudes >> 64))
        .define("GAUGE_LEVEL", deviation)
        .define("VALUE_BYTES", bytes)
        .define("MANTISSA_BITS", mantissa_bits)
        .define("BIAS", bias)
        .define("HIGHEST", highest)
        .define("NOT_A_NUMBER", nan)
}

pub(super) fn program(coder: &Lossy) -> &'static Program<StagedTask> {
    if coder.parts.saves { &ENCODE } else { &DECODE }
}

/// # Safety
/// As [`Coder::launch`](crate::codec::Coder::launch).
pub(super) unsafe fn launch(coder: &Lossy, launch: Launch<'_>) -> Result<()> {
    let Launch { stream, mut task, variant, staged, .. } = launch;
    let tiles = task.end_column - task.first_column;
    if launch.interleaved {
        task.go_across(1);
    }
    task.step = task.count.div_ceil(DEPTH);
    // A wave stays together to the end.
    let lanes = tiles * u64::from(task.step) * (coder.tiling.values / LANE_VALUES) as u64;
    task.items = lanes.next_multiple_of(stream.device().properties().wave_size.into());
    let grid = staged.map_or(launch.coding_grid, |staged| staged.grid);
    // SAFETY: the kernels check each index before they use it, and the caller vouches for the rest.
    unsafe { program(coder).launch(stream, variant, grid, task.items, &StagedTask::new(task, staged)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::describe::Direction::{Inward, Outward};

    /// Each code with each size of tile would take minutes, so each comes up with some of the others.
    #[test]
    fn each_code_type_and_tile_compiles_for_every_architecture() {
        let shares = format!("static_assert(LANE_VALUES == {LANE_VALUES} && DEPTH == {DEPTH}, \"the shares differ\");");
        for (bits, float, values, is_staged) in
            [(4, "bfloat16", 64, true), (5, "float8_e4m3fnuz", 32, false), (8, "float16", 16, false)]
        {
            let tiling = Tiling { bits, float: Float::named(float).unwrap(), values };
            let (raw, [codes, extras]) = (tiling.raw_bytes(), tiling.widths(tiling.raw_bytes()));
            let sizes = format!(
                "static_assert(sizeof(Tile) == {raw} && CODE_BYTES == {codes} && EXTRA_BYTES == {extras}, \"sizes differ\");"
            );
            for (program, direction) in [(&ENCODE, Outward), (&DECODE, Inward)] {
                let staged = is_staged.then_some(direction);
                program.check(Code::Lossy(tiling), raw as u64, staged, &[shares.clone(), sizes.clone()]);
            }
        }
    }
}
