//! The launches that sort the ids' positions by row.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{Result, Stream};

use super::ENTRY_BYTES;
use crate::array::{Element, View};
use crate::gpu::{Step, step, variant};
use crate::output::{Allocate, Arena, Output, working_memory};

/// As in `group.cuh`.
const DIGIT_BITS: u32 = 8;

/// `GroupArgs` in `group.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct GroupArgs {
    reverse: u64,
    from: u64,
    to: u64,
    counts: u64,
    totals: u64,
    strays: u64,
    id_count: u32,
    row_count: u32,
    tiles: u32,
    shift: u32,
    digits: u32,
    unused: u32,
}

fn kernels(index: Element) -> [Step<GroupArgs>; 3] {
    [
        step!("group_count", ["group.cuh", "rows.cuh"], index, 256, 8),
        step!("group_scan", ["group.cuh"], index, 256, 8),
        step!("group_move", ["group.cuh"], index, 256, 8),
    ]
}

/// How many passes sort the numbers up to and including `rows`, and the bits of each. Narrow digits move in
/// longer runs, so the bits are shared out evenly.
fn passes(rows: usize) -> (u32, u32) {
    let bits = rows.max(1).ilog2() + 1;
    let passes = bits.div_ceil(DIGIT_BITS);
    (passes, bits.div_ceil(passes))
}

/// Returns the address of an entry for each id, in order of row and then of position.
///
/// # Safety
/// As [`crate::sum_rows::raw`].
pub unsafe fn by_row(stream: &Stream, reverse: View, rows: usize, strays: u64, allocate: Allocate) -> Result<u64> {
    if reverse.len == 0 {
        return Ok(0);
    }
    let [count, scan, place] = variant(stream.device(), reverse.element, kernels);
    let ((passes, bits), tiles) = (passes(rows), place.tiles(reverse.len));
    let digits = 1 << bits;
    let (arrays, bytes) = {
        let mut arena = Arena(0);
        let sizes = [(reverse.len, ENTRY_BYTES), (reverse.len, ENTRY_BYTES), (digits * tiles, 4), (digits, 4)];
        (sizes.map(|(entries, bytes)| arena.take(entries, bytes)), arena.0)
    };
    let start = working_memory(allocate, Output::Scratch, bytes as usize)?;
    let [even, odd, counts, totals] = arrays.map(|offset| start + offset);
    let mut args = GroupArgs {
        reverse: reverse.address,
        counts,
        totals,
        strays,
        id_count: reverse.len as u32,
        row_count: rows as u32,
        tiles: tiles as u32,
        digits: digits as u32,
        ..GroupArgs::default()
    };
    for pass in 0..passes {
        args = GroupArgs { from: args.to, to: if pass % 2 == 0 { even } else { odd }, shift: pass * bits, ..args };
        // SAFETY: the caller vouches for `reverse`, and the rest is laid out above.
        unsafe {
            count.launch(stream, tiles, &args)?;
            scan.launch(stream, digits, &args)?;
            place.launch(stream, tiles, &args)?;
        }
    }
    Ok(args.to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_passes_cover_the_row_after_the_last() {
        let rows = [0, 1, 255, 256, 65_535, 65_536, 398_255, i32::MAX as usize];
        assert_eq!(rows.map(passes), [(1, 1), (1, 1), (1, 8), (2, 5), (2, 8), (3, 6), (3, 7), (4, 8)]);
    }

    #[test]
    fn every_kernel_compiles_for_every_architecture() {
        let twin = longshore_testing::twin!(
            GroupArgs: reverse, from, to, counts, totals, strays, id_count, row_count, tiles, shift, digits, unused
        );
        kernels(Element::I64).iter().for_each(|step| step.compile_with(&twin));
    }
}
