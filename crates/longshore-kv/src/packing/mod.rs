//! Where a packed pool keeps its bf16. `docs/packing.md` describes the format.

mod code;
mod cpu;

pub(crate) use cpu::{pack_row, unpack_row};

use crate::Rows;
use crate::rows::Contents;
use crate::strand::{Strand, strands};

/// Named in a shared pool's shape, so that a pool of another format is refused.
pub(crate) const FORMAT_VERSION: u32 = 1;

/// The raw bytes of the 64 values that share a floor.
pub(crate) const TILE_BYTES: usize = 128;
/// What a wide tile takes besides its part of the record.
pub(crate) const TILE_OVERFLOW_BYTES: u64 = 32;

/// The parts of a packed pool: a record for each slot, and then an overflow for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    /// From the start of a record, where the mantissas are.
    pub nibbles: usize,
    pub floors: usize,
    pub record_bytes: usize,
    /// From the start of the first record.
    pub overflow: usize,
    pub overflow_stride: usize,
}

impl Format {
    /// For slots of `raw_bytes`, with the bytes of all `slots`. `None` if they overflow.
    pub fn new(raw_bytes: usize, slots: usize) -> Option<(Self, usize)> {
        let tiles = raw_bytes / TILE_BYTES;
        // Each part starts on a line of the link, unless the slot is too small to afford that.
        let aligned = |bytes: usize| bytes.checked_next_multiple_of(if raw_bytes >= 4096 { 128 } else { 64 });
        let nibbles = aligned(tiles * 64)?;
        let overflow_stride = aligned(tiles * 32)?;
        let floors = nibbles + overflow_stride;
        let record_bytes = aligned(floors + tiles)?;
        let overflow = record_bytes.checked_mul(slots)?;
        let bytes = overflow.checked_add(overflow_stride.checked_mul(slots)?)?;
        Some((Self { nibbles, floors, record_bytes, overflow, overflow_stride }, bytes))
    }
}

/// One buffer's share of a packed pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub format: Format,
    pub first_tile: usize,
}

/// A strand that is packed or unpacked on its way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    pub share: Share,
    pub is_save: bool,
}

impl Packing {
    pub fn between(dst: &Rows, src: &Rows) -> Option<Self> {
        match (dst.contents, src.contents) {
            (Contents::Packed(share), _) => Some(Self { share, is_save: true }),
            (_, Contents::Packed(share)) => Some(Self { share, is_save: false }),
            _ => None,
        }
    }
}

/// Whether `rows` are bf16 that lies in whole, aligned tiles, which one strand takes in their own order.
pub(crate) fn is_packable(rows: &Rows) -> bool {
    let in_tiles = |strand: &Strand| {
        strand.src.alignment_bits().is_multiple_of(16) && strand.segment_bytes.is_multiple_of(TILE_BYTES as u64)
    };
    rows.contents == Contents::Bf16 && matches!(strands(rows, rows).as_deref(), Ok([strand]) if in_tiles(strand))
}

/// What `raw_bytes` of packed rows take on the link, overflow aside.
pub(crate) fn packed_bytes(raw_bytes: u64) -> u64 {
    raw_bytes / TILE_BYTES as u64 * 97
}
