//! Encoding and decoding rows with the CPU.

use longshore_runtime::internal::racy;

use super::Lossy;
use super::tile::Tile;
use crate::codec::vectorised;
use crate::describe::{Float, Sides, Strand};

/// Where one tile lies, raw and coded.
struct Addresses {
    values: u64,
    codes: u64,
    extras: u64,
}

/// # Safety
/// The strand lies between a span of host rows that the code takes and its pool, and both slots are valid.
pub(super) unsafe fn move_row(coder: &Lossy, strand: &Strand, slots: Sides<u64>) {
    let move_tiles = match (coder.tiling.bits, coder.tiling.values) {
        (4, 16) => move_tiles::<4, 16>,
        (4, 32) => move_tiles::<4, 32>,
        (4, _) => move_tiles::<4, 64>,
        (5, 16) => move_tiles::<5, 16>,
        (5, 32) => move_tiles::<5, 32>,
        (5, _) => move_tiles::<5, 64>,
        (_, 16) => move_tiles::<8, 16>,
        (_, 32) => move_tiles::<8, 32>,
        (_, _) => move_tiles::<8, 64>,
    };
    // SAFETY: the caller's conditions are the same.
    unsafe { move_tiles(coder, strand, slots) }
}

/// # Safety
/// As [`move_row`], and the constants are the coder's.
unsafe fn move_tiles<const BITS: usize, const N: usize>(coder: &Lossy, strand: &Strand, slots: Sides<u64>) {
    let ((pool, pool_slot), (cache, cache_slot)) = coder.pool_and_cache(strand.places().zip(slots));
    let (tiling, row) = (coder.tiling, cache.row(cache_slot));
    let (codes, extras) = (pool.row(pool_slot), coder.extras(pool, strand.columns).row(pool_slot));
    vectorised(
        #[inline(always)]
        || {
            for tile in 0..strand.columns {
                let at = Addresses {
                    values: strand.column_in(&cache, row, tile, tiling.raw_bytes() as u64),
                    codes: codes + tile * tiling.code_bytes() as u64,
                    extras: extras + tile * tiling.extra_bytes() as u64,
                };
                // SAFETY: the values lie in the row and the parts in the pool, whatever that holds.
                unsafe {
                    match coder.encodes {
                        true => {
                            write_tile(&at, &Tile::<BITS, N>::encode(&read_values(&at, tiling.float), tiling.float))
                        }
                        false => write_values(&at, &read_tile::<BITS, N>(&at).decode(tiling.float), tiling.float),
                    }
                }
            }
        },
    );
}

/// # Safety
/// Each address is valid for what lies there, here and below.
#[inline(always)]
unsafe fn read_values<const N: usize>(at: &Addresses, float: Float) -> [u32; N] {
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        match float.bytes {
            1 => racy::read::<[u8; N]>(at.values).map(u32::from),
            _ => racy::read::<[u16; N]>(at.values).map(u32::from),
        }
    }
}

/// # Safety
/// As [`read_values`].
#[inline(always)]
unsafe fn write_values<const N: usize>(at: &Addresses, raw: &[u32; N], float: Float) {
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        match float.bytes {
            1 => racy::write(at.values, &raw.map(|bits| bits as u8)),
            _ => racy::write(at.values, &raw.map(|bits| bits as u16)),
        }
    }
}

/// The codes lie in pairs, one from each half of the tile.
///
/// # Safety
/// As [`read_values`].
#[inline(always)]
unsafe fn write_tile<const BITS: usize, const N: usize>(at: &Addresses, tile: &Tile<BITS, N>) {
    let (mut pairs, mut nibbles, mut extras) = ([0u8; N], [0u8; N], [0u8; 10]);
    for n in 0..N / 2 {
        let (first, second) = (tile.codes[n], tile.codes[N / 2 + n]);
        (pairs[2 * n], pairs[2 * n + 1], nibbles[n]) = (first, second, first & 15 | second << 4);
    }
    let fifth_bytes = if BITS == 5 { N / 8 } else { 0 };
    for (byte, eight) in extras.iter_mut().zip(pairs.as_chunks::<8>().0).take(fifth_bytes) {
        // The product gathers one bit of each byte in its highest.
        *byte = ((u64::from_le_bytes(*eight) >> 4 & EACH_BYTE).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    }
    extras[fifth_bytes..][..2].copy_from_slice(&tile.scale.to_le_bytes());
    let codes = if BITS == 8 { &pairs[..] } else { &nibbles[..N / 2] };
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        racy::copy(at.codes, codes.as_ptr() as u64, codes.len());
        racy::copy(at.extras, extras.as_ptr() as u64, fifth_bytes + 2);
    }
}

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// # Safety
/// As [`read_values`].
#[inline(always)]
unsafe fn read_tile<const BITS: usize, const N: usize>(at: &Addresses) -> Tile<BITS, N> {
    let (mut stored, mut extras, fifth_bytes) = ([0u8; N], [0u8; 10], if BITS == 5 { N / 8 } else { 0 });
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        racy::copy(stored.as_mut_ptr() as u64, at.codes, if BITS == 8 { N } else { N / 2 });
        racy::copy(extras.as_mut_ptr() as u64, at.extras, fifth_bytes + 2);
    }
    let (mut codes, mut fifths) = ([0; N], [0u8; N]);
    for (eight, &byte) in fifths.as_chunks_mut::<8>().0.iter_mut().zip(&extras).take(fifth_bytes) {
        *eight = ((u64::from(byte) * EACH_BYTE) & 0x8040_2010_0804_0201).to_le_bytes();
    }
    for n in 0..N / 2 {
        let fifth = |n: usize| u8::from(fifths[n] != 0) << 4;
        (codes[n], codes[N / 2 + n]) = match BITS {
            8 => (stored[2 * n], stored[2 * n + 1]),
            _ => (stored[n] & 15 | fifth(2 * n), stored[n] >> 4 | fifth(2 * n + 1)),
        };
    }
    Tile { codes, scale: u16::from_le_bytes([extras[fifth_bytes], extras[fifth_bytes + 1]]) }
}
