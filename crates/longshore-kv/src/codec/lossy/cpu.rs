//! Encoding and decoding rows with the CPU.

use longshore_runtime::internal::racy;

use super::Lossy;
use super::tile::{MOST, Tile};
use crate::codec::vectorised;
use crate::describe::{Sides, Strand, Tiling};

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// A tile as a pool keeps it.
struct Stored {
    codes: [u8; MOST],
    extras: [u8; MOST / 8 + 2],
}

/// # Safety
/// The strand lies between a span of host rows that the code takes and its pool, and both slots are valid.
pub(super) unsafe fn move_row(coder: &Lossy, strand: &Strand, slots: Sides<u64>) {
    // SAFETY: the caller's conditions are the same.
    unsafe {
        match coder.tiling.bits {
            4 => move_tiles::<4>(coder, strand, slots),
            5 => move_tiles::<5>(coder, strand, slots),
            _ => move_tiles::<8>(coder, strand, slots),
        }
    }
}

/// # Safety
/// As [`move_row`], and `BITS` are the coder's.
unsafe fn move_tiles<const BITS: usize>(coder: &Lossy, strand: &Strand, slots: Sides<u64>) {
    let ((pool, pool_slot), (cache, cache_slot)) = coder.parts.pool_and_cache(strand.places().zip(slots));
    let (tiling, row) = (coder.tiling, cache.row(cache_slot));
    let (codes, extras) = (pool.row(pool_slot), coder.parts.extras(pool, strand.columns).row(pool_slot));
    let (raw_bytes, code_bytes, extra_bytes) = (tiling.raw_bytes(), tiling.code_bytes(), tiling.extra_bytes());
    vectorised(
        #[inline(always)]
        || {
            for tile in 0..strand.columns {
                let values = strand.column_in(&cache, row, tile, raw_bytes as u64);
                let (codes, extras) = (codes + tile * code_bytes as u64, extras + tile * extra_bytes as u64);
                // SAFETY: the values lie in the row and the parts in the pool, whatever that holds. No array here
                // is shorter than what is copied.
                unsafe {
                    if coder.parts.saves {
                        let mut raw = [0u16; MOST];
                        racy::copy(raw.as_mut_ptr() as u64, values, raw_bytes);
                        let stored = Stored::of(&Tile::<BITS>::encode(&widened(raw, tiling), tiling), tiling.count());
                        racy::copy(codes, stored.codes.as_ptr() as u64, code_bytes);
                        racy::copy(extras, stored.extras.as_ptr() as u64, extra_bytes);
                    } else {
                        let mut stored = Stored { codes: [0; MOST], extras: Default::default() };
                        racy::copy(stored.codes.as_mut_ptr() as u64, codes, code_bytes);
                        racy::copy(stored.extras.as_mut_ptr() as u64, extras, extra_bytes);
                        let raw = narrowed(stored.tile::<BITS>(tiling.count()).decode(tiling), tiling);
                        racy::copy(values, raw.as_ptr() as u64, raw_bytes);
                    }
                }
            }
        },
    );
}

/// Gives each value of one byte a word of its own.
#[inline(always)]
fn widened(mut raw: [u16; MOST], tiling: Tiling) -> [u16; MOST] {
    if tiling.float.bytes == 1 {
        let bytes: [u8; 2 * MOST] = bytemuck::cast(raw);
        raw[..tiling.count()].iter_mut().zip(&bytes).for_each(|(word, &byte)| *word = byte.into());
    }
    raw
}

#[inline(always)]
fn narrowed(raw: [u16; MOST], tiling: Tiling) -> [u8; 2 * MOST] {
    let mut bytes: [u8; 2 * MOST] = bytemuck::cast(raw);
    if tiling.float.bytes == 1 {
        bytes.iter_mut().zip(&raw[..tiling.count()]).for_each(|(byte, &word)| *byte = word as u8);
    }
    bytes
}

impl Stored {
    /// The codes lie in pairs, one from each half of the tile.
    #[inline(always)]
    fn of<const BITS: usize>(tile: &Tile<BITS>, count: usize) -> Self {
        let (mut pairs, mut nibbles, mut extras) = ([0; MOST], [0; MOST], [0; MOST / 8 + 2]);
        for n in 0..count / 2 {
            let (first, second) = (tile.codes[n], tile.codes[count / 2 + n]);
            (pairs[2 * n], pairs[2 * n + 1], nibbles[n]) = (first, second, first & 15 | second << 4);
        }
        let fifth_bytes = if BITS == 5 { count / 8 } else { 0 };
        for (byte, eight) in extras[..fifth_bytes].iter_mut().zip(pairs.as_chunks().0) {
            // The product gathers one bit of each byte in its highest.
            *byte = ((u64::from_le_bytes(*eight) >> 4 & EACH_BYTE).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
        }
        extras[fifth_bytes..][..2].copy_from_slice(&tile.scale.to_le_bytes());
        Self { codes: if BITS == 8 { pairs } else { nibbles }, extras }
    }

    #[inline(always)]
    fn tile<const BITS: usize>(&self, count: usize) -> Tile<BITS> {
        let (mut codes, mut fifths, fifth_bytes) = ([0; MOST], [0; MOST], if BITS == 5 { count / 8 } else { 0 });
        for (eight, &byte) in fifths.as_chunks_mut().0.iter_mut().zip(&self.extras[..fifth_bytes]) {
            *eight = ((u64::from(byte) * EACH_BYTE) & 0x8040_2010_0804_0201).to_le_bytes();
        }
        let (lower, upper) = codes[..count].split_at_mut(count / 2);
        for n in 0..count / 2 {
            let fifth = |n: usize| u8::from(fifths[n] != 0) << 4;
            (lower[n], upper[n]) = match BITS {
                8 => (self.codes[2 * n], self.codes[2 * n + 1]),
                _ => (self.codes[n] & 15 | fifth(2 * n), self.codes[n] >> 4 | fifth(2 * n + 1)),
            };
        }
        Tile { codes, scale: u16::from_le_bytes([self.extras[fifth_bytes], self.extras[fifth_bytes + 1]]) }
    }
}
