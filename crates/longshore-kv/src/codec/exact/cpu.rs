//! Encoding and decoding rows with the CPU.

use longshore_runtime::internal::racy;

use super::bits::Picker;
use super::cell::{Coded, Tile, measure};
use super::{BLOCK_BYTES, Exact, HAS_BLOCK, NAME_BYTES, Role, TILE_BYTES};
use crate::describe::{Cell, Sides, Strand};

/// Returns how many blocks the row has, or would have.
///
/// # Safety
/// The strand lies between a span of host rows that the code takes and its pool, and both slots are valid.
pub(super) unsafe fn move_row(coder: &Exact, strand: &Strand, slots: Sides<u64>) -> u64 {
    let ((pool, pool_slot), (cache, cache_slot)) = coder.parts.pool_and_cache(strand.places().zip(slots));
    let (cell, row, cells) = (coder.cell, cache.row(cache_slot), strand.columns / coder.cell.tiles as u64);
    let (codes, extras) = (pool.row(pool_slot), coder.parts.extras(pool, cells).row(pool_slot));
    // The tiles that lie side by side, within a cell and within a segment.
    let run = (1..=cell.tiles)
        .rfind(|&run| cell.tiles.is_multiple_of(run) && strand.segment_columns.is_multiple_of(run as u64));
    let run = run.unwrap_or(1);

    let (mut tiles, mut coded, mut blocks) = ([[0; 64]; Cell::MOST_TILES], Coded::new(), 0);
    let tiles: &mut [Tile] = &mut tiles[..cell.tiles];
    let runs = |nth: u64, tiles: u64| {
        (0..cell.tiles as u64).step_by(run).map(move |tile| {
            let in_cache = strand.column_in(&cache, row, nth * cell.tiles as u64 + tile, TILE_BYTES as u64);
            (in_cache, tiles + tile * TILE_BYTES as u64)
        })
    };
    Picker::best(
        #[inline(always)]
        |picker| {
            for nth in 0..cells {
                let (codes, extras) =
                    (codes + nth * cell.code_bytes() as u64, extras + nth * cell.extra_bytes() as u64);
                // SAFETY: the values lie in the row and the parts in the pool, and no array here is shorter than what
                // is copied.
                unsafe {
                    if coder.role == Role::Load {
                        racy::copy(coded.codes.as_mut_ptr() as u64, codes, cell.code_bytes());
                        blocks += read_stream(coder, extras, coded.stream.bytes());
                        coded.decode(tiles, picker);
                        runs(nth, tiles.as_ptr() as u64).for_each(|(to, from)| racy::copy(to, from, run * TILE_BYTES));
                        continue;
                    }
                    runs(nth, tiles.as_mut_ptr() as u64).for_each(|(from, to)| racy::copy(to, from, run * TILE_BYTES));
                    if coder.role == Role::Measure {
                        blocks += cell.blocks_for(measure(tiles).div_ceil(8));
                        continue;
                    }
                    let len = coded.encode(tiles, picker).div_ceil(8);
                    racy::copy(codes, coded.codes.as_ptr() as u64, cell.code_bytes());
                    blocks += write_stream(coder, len, coded.stream.bytes(), extras);
                    coded.stream.bytes()[..len.max(cell.extra_bytes())].fill(0);
                }
            }
        },
    );
    blocks as u64
}

/// Joins a cell's extras and blocks, and returns how many those are.
///
/// # Safety
/// `extras` are a cell's in the pool.
unsafe fn read_stream(Exact { cell, reserve, .. }: &Exact, extras: u64, stream: &mut [u8]) -> usize {
    // SAFETY: a stream is longer than its extras.
    unsafe { racy::copy(stream.as_mut_ptr() as u64, extras, cell.extra_bytes()) };
    let count = cell.marked_blocks(stream);
    let blocks = stream[cell.extra_bytes() - count * NAME_BYTES..].as_chunks_mut::<BLOCK_BYTES>().0;
    for (nth, block) in blocks[..count].iter_mut().enumerate() {
        // SAFETY: the name lies in the extras.
        *block = reserve.opened().read(unsafe { racy::read(extras + cell.name_at(nth) as u64) });
    }
    count
}

/// The reverse, for a stream of `len` bytes that has zeros after them.
///
/// # Safety
/// As [`read_stream`].
unsafe fn write_stream(Exact { cell, reserve, .. }: &Exact, len: usize, stream: &mut [u8], extras: u64) -> usize {
    let count = cell.blocks_for(len);
    stream[..count].iter_mut().for_each(|header| *header |= HAS_BLOCK);
    let (kept, blocks) = stream.split_at(cell.extra_bytes() - count * NAME_BYTES);
    // SAFETY: all that is written lies in the extras.
    unsafe {
        racy::copy(extras, kept.as_ptr() as u64, kept.len());
        for (nth, block) in blocks.as_chunks().0[..count].iter().enumerate() {
            reserve.opened().write(block, extras + cell.name_at(nth) as u64);
        }
    }
    count
}
