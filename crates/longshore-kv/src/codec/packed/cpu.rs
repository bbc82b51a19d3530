//! Packing and unpacking rows with the CPU.

use bytemuck::Zeroable;

use super::tile::{Tile, Values};
use super::{PART_BYTES, Packed, Part, TILE_BYTES};
use crate::describe::{Sides, Strand};

/// Where one tile lies, raw and packed.
struct Addresses {
    values: *mut Values,
    mantissas: *mut [[u8; 8]; 8],
    nibbles: *mut [[u8; 4]; 8],
    floor: *mut u8,
    overflow: *mut [[u8; 4]; 8],
}

/// Returns how many of the row's tiles were wide.
///
/// # Safety
/// The strand lies between host rows that the code takes and their pool, and both slots are valid.
pub(super) unsafe fn move_row(codec: &Packed, strand: &Strand, slots: Sides<u64>) -> u64 {
    let ((pool, pool_slot), (cache, cache_slot)) = codec.pool_and_cache(strand.places().zip(slots));
    let (parts, row) = (codec.parts_from(pool.base), cache.row(cache_slot));
    let addresses = |column: u64| {
        let (segment, within) = (column / strand.segment_columns, column % strand.segment_columns);
        let of = |part: Part, bytes: u64| part.base + pool_slot * part.pitch + (strand.first_column + column) * bytes;
        Addresses {
            values: (row.wrapping_add(segment.wrapping_mul(cache.segment_stride)) + within * TILE_BYTES) as _,
            mantissas: of(parts.mantissas, PART_BYTES.mantissas) as _,
            nibbles: of(parts.nibbles, PART_BYTES.nibbles) as _,
            floor: of(parts.floors, PART_BYTES.floors) as _,
            overflow: of(parts.overflow, PART_BYTES.overflow) as _,
        }
    };
    // SAFETY: the values are aligned and lie in the row, and the parts lie in the pool.
    let is_wide =
        |column: u64| unsafe { if codec.packs { pack(addresses(column)) } else { unpack(addresses(column)) } };
    (0..strand.columns).map(is_wide).map(u64::from).sum()
}

/// # Safety
/// Each address is valid for its type.
unsafe fn pack(at: Addresses) -> bool {
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        let tile = Tile::pack(&at.values.read());
        at.mantissas.write(tile.mantissas);
        at.nibbles.write(tile.nibbles);
        at.floor.write(tile.floor);
        if tile.is_wide() {
            at.overflow.write(tile.overflow);
        }
        tile.is_wide()
    }
}

/// # Safety
/// As [`pack`].
unsafe fn unpack(at: Addresses) -> bool {
    // SAFETY: the caller vouches for the addresses, none of which depends on what the pool holds.
    unsafe {
        let (mantissas, nibbles, floor) = (at.mantissas.read(), at.nibbles.read(), at.floor.read());
        let mut tile = Tile { mantissas, nibbles, floor, ..Tile::zeroed() };
        if tile.is_wide() {
            tile.overflow = at.overflow.read();
        }
        at.values.write(tile.unpack());
        tile.is_wide()
    }
}
