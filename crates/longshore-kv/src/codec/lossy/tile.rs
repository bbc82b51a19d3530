//! One tile, encoded and decoded. `lossy.cuh` and its two kernels do the same on a GPU.
//!
//! Every sum is of integers, so no order of adding changes a bit, and all back ends give the same bytes.
//! The loops are plain and of fixed length, for the compiler to turn into vector instructions.

use std::array::from_fn;

use crate::describe::Float;

/// A tile's largest value becomes an integer of this many bits. The sum of 64 squares then just fits in 32.
const WHOLE_BITS: u32 = 13;
/// Those of the fraction of the factor that turns a mixed value into its position among the levels.
const FRACTION_BITS: u32 = 22;
/// A scale is a float32 without its sign and its lowest bits.
const SCALE_SHIFT: u32 = 15;
/// Any scale from this one on marks a tile that has a NaN or an infinity.
const NOT_FINITE: u16 = 0xff00;

/// The magnitudes that a code of 4 or 5 bits can mean: those that leave a Gaussian the least squared error.
pub(super) struct Levels {
    pub magnitudes: &'static [u8],
    /// The Gaussian's deviation.
    pub deviation: u8,
    /// For each code, whose top bit is the sign.
    values: [f32; 32],
    /// For each position, which counts in halves, the magnitude that is nearest: its number and itself.
    nearest: [[u8; 2]; 256],
}

impl Levels {
    /// With 8 bits a code is its own level.
    pub const fn of(bits: usize) -> Option<&'static Self> {
        match bits {
            4 => Some(&const { Self::new(&[6, 18, 31, 44, 58, 75, 96, 126], 46) }),
            5 => Some(&const { Self::new(&[3, 8, 13, 18, 24, 29, 35, 41, 47, 54, 61, 69, 78, 89, 103, 125], 38) }),
            _ => None,
        }
    }

    const fn new(magnitudes: &'static [u8], deviation: u8) -> Self {
        let (mut values, mut nearest, mut position, mut n) = ([0.0; 32], [[0; 2]; 256], 0, 0);
        while position < nearest.len() {
            if n + 1 < magnitudes.len() && position as u8 >= magnitudes[n] + magnitudes[n + 1] {
                n += 1;
            }
            (values[n], values[magnitudes.len() + n]) = (magnitudes[n] as f32, -(magnitudes[n] as f32));
            nearest[position] = [n as u8, magnitudes[n]];
            position += 1;
        }
        Self { magnitudes, deviation, values, nearest }
    }
}

/// `N` values, each with a code of `BITS` in a byte of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tile<const BITS: usize, const N: usize> {
    pub codes: [u8; N],
    pub scale: u16,
}

impl<const BITS: usize, const N: usize> Tile<BITS, N> {
    /// Each of `raw` is a value's bits.
    #[inline(always)]
    pub fn encode(raw: &[u32; N], float: Float) -> Self {
        let Float { mantissa_bits, bias, highest, nan, .. } = float;
        let (sign, magnitude) = (float.sign(), |bits: u32| bits & (float.sign() - 1));
        let largest = raw.iter().fold(0, |largest, &bits| largest.max(if bits == nan { !0 } else { magnitude(bits) }));
        if largest > highest {
            let kind = |bits: u32| match magnitude(bits) {
                magnitude if bits == nan || magnitude > highest + 1 || magnitude == nan => 3,
                magnitude if magnitude > highest => 1 + u8::from(bits >= sign),
                _ => 0,
            };
            return Self { codes: raw.map(kind), scale: NOT_FINITE };
        }

        let (top, mut whole) = ((largest >> mantissa_bits).max(1), [0; N]);
        for n in 0..N {
            let exponent = (magnitude(raw[n]) >> mantissa_bits).max(1);
            let significand = magnitude(raw[n]) - ((exponent - 1) << mantissa_bits);
            let size = (significand << (WHOLE_BITS - 1 - mantissa_bits) >> (top - exponent).min(31)) as i32;
            whole[n] = if (raw[n] >= sign) != is_flipped(n) { -size } else { size };
        }
        let energy: u32 = whole.iter().map(|&value| (value * value) as u32).sum();
        let mixed = mix(whole);

        let levels = const { Levels::of(BITS) };
        let (gauge, its_level) = match levels {
            Some(levels) => ((energy as f32).sqrt(), levels.deviation),
            None => (mixed.iter().fold(0, |largest, value| value.abs().max(largest)) as f32, 127),
        };
        let factor = ((u32::from(its_level) << (FRACTION_BITS + 1)) as f32 / gauge.max(1.0)) as u32;
        let (mut codes, mut chosen) = ([0; N], [[0; 2]; N]);
        for n in 0..N {
            codes[n] = ((mixed[n].unsigned_abs() * factor) >> FRACTION_BITS).min(255) as u8;
        }
        for n in 0..N {
            chosen[n] = levels.map_or([codes[n].div_ceil(2); 2], |levels| levels.nearest[usize::from(codes[n])]);
        }
        let mut product = 0;
        for n in 0..N {
            let [number, level] = chosen[n];
            let negative = if BITS == 8 { number.wrapping_neg() } else { number | 1 << (BITS - 1) };
            codes[n] = if mixed[n] < 0 { negative } else { number };
            product += mixed[n].unsigned_abs() * u32::from(level);
        }

        // Not the least squared error, which would shrink every key a little: this scale leaves the error at
        // right angles to the values.
        let scale = (energy as f32 / product.max(1) as f32).to_bits() + (1 << (SCALE_SHIFT - 1));
        let scale = (scale >> SCALE_SHIFT) as i32 + ((top as i32 - (bias + WHOLE_BITS - 1) as i32) << 8);
        Self { codes, scale: if energy == 0 || scale < 1 << 8 { 0 } else { scale as u16 } }
    }

    #[inline(always)]
    pub fn decode(&self, float: Float) -> [u32; N] {
        let Float { mantissa_bits, bias, highest, nan, .. } = float;
        if self.scale >= NOT_FINITE {
            return self.codes.map(|code| [0, highest + 1, float.sign() | (highest + 1), nan][usize::from(code & 3)]);
        }
        let level = |code: u8| {
            const { Levels::of(BITS) }.map_or(f32::from(code as i8), |levels| levels.values[usize::from(code % 32)])
        };
        let sums = mix::<_, N>(from_fn(|n| level(self.codes[n])));

        let (scale, dropped) = (f32::from_bits(u32::from(self.scale) << SCALE_SHIFT), 23 - mantissa_bits);
        // Adding this rounds a value that is below the type's normal range, and leaves it in the lowest bits.
        let (least_normal, rounder) = ((128 - bias) << 23, (128 - bias + dropped) << 23);
        let mut raw = [0; N];
        for n in 0..N {
            let value = sums[n] * scale;
            let bits = value.abs().to_bits();
            let normal = ((bits + (1 << (dropped - 1))) >> dropped).wrapping_sub((127 - bias) << mantissa_bits);
            let subnormal = (value.abs() + f32::from_bits(rounder)).to_bits() - rounder;
            let magnitude = if bits < least_normal { subnormal } else { normal }.min(highest);
            let is_negative = (magnitude != 0) & (value.is_sign_negative() != is_flipped(n));
            raw[n] = if is_negative { float.sign() | magnitude } else { magnitude };
        }
        raw
    }
}

/// Flipping these values first spreads a part that all of a tile have in common, as mixing spreads one that stands out.
#[inline(always)]
fn is_flipped(n: usize) -> bool {
    const FLIPPED: [bool; 64] = {
        let (mut flipped, mut n) = ([false; 64], 0);
        while n < 64 {
            flipped[n] = ((n % 8) & (n / 8)).count_ones() % 2 == 1;
            n += 1;
        }
        flipped
    };
    FLIPPED[n]
}

/// Multiplies by the Hadamard matrix of Sylvester, whose entries are 1 and -1.
#[inline(always)]
fn mix<T: Copy + std::ops::Add<Output = T> + std::ops::Sub<Output = T>, const N: usize>(mut values: [T; N]) -> [T; N] {
    for _ in 0..N.ilog2() {
        let before = values;
        for n in 0..N / 2 {
            (values[2 * n], values[2 * n + 1]) = (before[n] + before[N / 2 + n], before[n] - before[N / 2 + n]);
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example in `docs/codes.md`. If this changes, so must the format's version.
    #[test]
    fn the_codes_are_as_documented() {
        // 1, -2, 0.75, 3, 1, 1, 1, 0.125, twice.
        let raw = from_fn(|n| [0x3f80, 0xc000, 0x3f40, 0x4040, 0x3f80, 0x3f80, 0x3f80, 0x3e00][n % 8]);
        let tile = Tile::<4, 16>::encode(&raw, Float::BFLOAT16);
        assert_eq!((tile.codes, tile.scale), ([4, 4, 0, 0, 8, 8, 0, 0, 2, 10, 12, 4, 8, 0, 14, 6], 0x7808));
    }

    #[test]
    fn zeroed_memory_is_a_tile_of_zeros_and_the_reverse() {
        for float in Float::ALL {
            let zeros = Tile::<5, 32> { codes: [0; 32], scale: 0 };
            assert_eq!((zeros.decode(float), Tile::encode(&[0; 32], float)), ([0; 32], zeros));
        }
    }
}
