//! Packing and unpacking rows with the CPU.

use bytemuck::Zeroable;

use super::code::{Tile, Values};
use super::{Share, TILE_BYTES};
use crate::strand::{Place, Strand};

/// Where one tile lies, raw and packed.
struct Addresses {
    values: *mut Values,
    mantissas: *mut [[u8; 8]; 8],
    nibbles: *mut [[u8; 4]; 8],
    floor: *mut u8,
    overflow: *mut [[u8; 4]; 8],
}

/// The tiles of one row. Each side is a place and a slot.
fn tiles(strand: &Strand, share: Share, raw: (Place, u64), packed: (Place, u64)) -> impl Iterator<Item = Addresses> {
    let (format, segment_bytes, row) = (share.format, strand.segment_bytes, raw.0.row(raw.1));
    let record = packed.0.row(packed.1) as usize;
    let overflow = packed.0.base as usize + format.overflow + packed.1 as usize * format.overflow_stride;
    (0..strand.row_bytes()).step_by(TILE_BYTES).zip(share.first_tile..).map(move |(byte, tile)| Addresses {
        values: (row.wrapping_add((byte / segment_bytes).wrapping_mul(raw.0.segment_stride)) + byte % segment_bytes)
            as _,
        mantissas: (record + tile * 64) as _,
        nibbles: (record + format.nibbles + tile * 32) as _,
        floor: (record + format.floors + tile) as _,
        overflow: (overflow + tile * 32) as _,
    })
}

/// Returns how many tiles were wide.
///
/// # Safety
/// The strand leads from packable host rows to their `share` of a pool, and both slots are valid.
pub(crate) unsafe fn pack_row(strand: &Strand, share: Share, dst_slot: u64, src_slot: u64) -> u64 {
    // SAFETY: the values are aligned and lie in the row, and the parts lie in the pool.
    let pack = |at: Addresses| unsafe {
        let tile = Tile::pack(&at.values.read());
        at.mantissas.write(tile.mantissas);
        at.nibbles.write(tile.nibbles);
        at.floor.write(tile.floor);
        if tile.is_wide() {
            at.overflow.write(tile.overflow);
        }
        u64::from(tile.is_wide())
    };
    tiles(strand, share, (strand.src, src_slot), (strand.dst, dst_slot)).map(pack).sum()
}

/// Returns how many tiles were wide.
///
/// # Safety
/// As [`pack_row`], the other way round.
pub(crate) unsafe fn unpack_row(strand: &Strand, share: Share, dst_slot: u64, src_slot: u64) -> u64 {
    // SAFETY: as in `pack_row`; no address depends on what the pool holds.
    let unpack = |at: Addresses| unsafe {
        let mut tile = Tile {
            mantissas: at.mantissas.read(),
            nibbles: at.nibbles.read(),
            floor: at.floor.read(),
            ..Tile::zeroed()
        };
        if tile.is_wide() {
            tile.overflow = at.overflow.read();
        }
        at.values.write(tile.unpack());
        u64::from(tile.is_wide())
    };
    tiles(strand, share, (strand.dst, dst_slot), (strand.src, src_slot)).map(unpack).sum()
}
