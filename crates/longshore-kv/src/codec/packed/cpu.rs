//! Packing and unpacking rows with the CPU.

use bytemuck::Zeroable;
use longshore_runtime::internal::racy;

use super::tile::Tile;
use super::{PART_BYTES, Packed, Part, TILE_BYTES};
use crate::codec::vectorised;
use crate::describe::{Sides, Strand};

/// Where one tile lies, raw and packed.
struct Addresses {
    values: u64,
    mantissas: u64,
    nibbles: u64,
    floor: u64,
    overflow: u64,
}

/// Returns how many of the row's tiles were wide.
///
/// # Safety
/// The strand lies between host rows that the code takes and their pool, and both slots are valid.
pub(super) unsafe fn move_row(coder: &Packed, strand: &Strand, slots: Sides<u64>) -> u64 {
    let ((pool, pool_slot), (cache, cache_slot)) = coder.pool_and_cache(strand.places().zip(slots));
    let (parts, row) = (coder.parts_from(pool.base), cache.row(cache_slot));
    let addresses = |column: u64| {
        let of = |part: Part, bytes: u64| part.base + pool_slot * part.pitch + (strand.first_column + column) * bytes;
        Addresses {
            values: strand.column_in(&cache, row, column, TILE_BYTES),
            mantissas: of(parts.mantissas, PART_BYTES.mantissas),
            nibbles: of(parts.nibbles, PART_BYTES.nibbles),
            floor: of(parts.floors, PART_BYTES.floors),
            overflow: of(parts.overflow, PART_BYTES.overflow),
        }
    };
    vectorised(
        #[inline(always)]
        || {
            let mut wide_tiles = 0;
            for column in 0..strand.columns {
                let at = addresses(column);
                // SAFETY: the values lie in the row, and the parts lie in the pool.
                wide_tiles += u64::from(unsafe { if coder.packs { pack(at) } else { unpack(at) } });
            }
            wide_tiles
        },
    )
}

/// # Safety
/// Each address is valid for what lies there.
#[inline(always)]
unsafe fn pack(at: Addresses) -> bool {
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        let tile = Tile::pack(&racy::read(at.values));
        racy::write(at.mantissas, &tile.mantissas);
        racy::write(at.nibbles, &tile.nibbles);
        racy::write(at.floor, &tile.floor);
        if tile.is_wide() {
            racy::write(at.overflow, &tile.overflow);
        }
        tile.is_wide()
    }
}

/// # Safety
/// As [`pack`].
#[inline(always)]
unsafe fn unpack(at: Addresses) -> bool {
    // SAFETY: the caller vouches for the addresses, none of which depends on what the pool holds.
    unsafe {
        let (mantissas, nibbles, floor) = (racy::read(at.mantissas), racy::read(at.nibbles), racy::read(at.floor));
        let mut tile = Tile { mantissas, nibbles, floor, ..Tile::zeroed() };
        if tile.is_wide() {
            tile.overflow = racy::read(at.overflow);
        }
        racy::write(at.values, &tile.unpack());
        tile.is_wide()
    }
}
