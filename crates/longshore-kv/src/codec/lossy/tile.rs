//! One tile, encoded and decoded. `lossy.cuh` and its two kernels do the same on a GPU.
//!
//! Every sum is of integers, so no order of adding changes a bit, and all back ends give the same bytes.
//! The loops are plain, and their length is a variable: the compiler turns such loops into vector instructions,
//! where it would unroll those of a fixed length and leave most of them scalar.

use super::hadamard::mix;
use crate::describe::{Float, Tiling};

/// The values of the largest tile. A smaller one uses the start of each array.
pub(super) const MOST: usize = 64;

/// A tile's largest value becomes an integer of this many bits. The sum of 64 squares then just fits in 32.
const WHOLE_BITS: u32 = 13;
/// The fractional bits of the fixed-point factor that turns a mixed value into its position among the levels.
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
}

impl Levels {
    /// With 8 bits a code is its own level.
    pub const fn of(bits: usize) -> Option<Self> {
        match bits {
            4 => Some(Self { magnitudes: &[6, 18, 31, 44, 58, 75, 96, 126], deviation: 46 }),
            5 => Some(Self {
                magnitudes: &[3, 8, 13, 18, 24, 29, 35, 41, 47, 54, 61, 69, 78, 89, 103, 125],
                deviation: 38,
            }),
            _ => None,
        }
    }

    /// The number of the magnitude that is nearest to a position, which counts in halves.
    #[inline(always)]
    fn nearest(&self, position: u8) -> u8 {
        self.magnitudes.windows(2).map(|pair| u8::from(position >= pair[0] + pair[1])).sum()
    }

    /// It compares with every entry, since a look-up in the table would not become vector instructions.
    #[inline(always)]
    fn magnitude(&self, number: u8) -> u8 {
        (0..).zip(self.magnitudes).fold(0, |found, (n, &magnitude)| found | if n == number { magnitude } else { 0 })
    }
}

impl Tiling {
    /// A tile's number of values, in a form that tells the compiler that no loop leaves an array or has a remainder.
    #[inline(always)]
    pub(super) fn count(self) -> usize {
        self.values.clamp(16, MOST) / 16 * 16
    }
}

/// Each code has `BITS`, in a byte of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tile<const BITS: usize> {
    pub codes: [u8; MOST],
    pub scale: u16,
}

impl<const BITS: usize> Tile<BITS> {
    const LEVELS: Option<Levels> = Levels::of(BITS);
    const SIGN: u8 = 1 << (BITS - 1);

    /// Each of `raw` is a value's bits.
    #[inline(always)]
    pub fn encode(raw: &[u16; MOST], tiling: Tiling) -> Self {
        let (Float { mantissa_bits, bias, highest, nan, .. }, count) = (tiling.float, tiling.count());
        let (sign, mut largest) = (tiling.float.sign(), 0);
        for &bits in &raw[..count] {
            largest = largest.max(if bits == nan as u16 { !0 } else { bits & (sign - 1) as u16 });
        }
        if u32::from(largest) > highest {
            return Self { codes: raw.map(|bits| kind_of(bits.into(), tiling.float)), scale: NOT_FINITE };
        }

        let (top, mut values, mut energy) = ((u32::from(largest) >> mantissa_bits).max(1), [0; MOST], 0);
        for n in 0..count {
            let (bits, magnitude) = (u32::from(raw[n]), u32::from(raw[n]) & (sign - 1));
            let exponent = (magnitude >> mantissa_bits).max(1);
            let significand = magnitude - ((exponent - 1) << mantissa_bits);
            let size = significand << (WHOLE_BITS - 1 - mantissa_bits) >> (top - exponent).min(31);
            values[n] = size as i32 * if bits >= sign { -FLIPS[n] } else { FLIPS[n] };
            energy += size * size;
        }
        mix(&mut values);

        // With 8 bits the largest mixed value sets the levels, and with fewer their deviation does.
        let (gauge, its_level) = match Self::LEVELS {
            Some(levels) => ((energy as f32).sqrt(), levels.deviation),
            None => (values[..count].iter().fold(0, |widest, value| value.abs().max(widest)) as f32, 127),
        };
        let factor = ((u32::from(its_level) << (FRACTION_BITS + 1)) as f32 / gauge.max(1.0)) as u32;
        let (mut codes, mut levels, mut product) = ([0; MOST], [0; MOST], 0);
        for n in 0..count {
            codes[n] = ((values[n].unsigned_abs() * factor) >> FRACTION_BITS).min(255) as u8;
        }
        for n in 0..count {
            codes[n] = Self::LEVELS.map_or(codes[n] / 2 + codes[n] % 2, |levels| levels.nearest(codes[n]));
            levels[n] = Self::LEVELS.map_or(codes[n], |levels| levels.magnitude(codes[n]));
        }
        for n in 0..count {
            let negative = if BITS == 8 { codes[n].wrapping_neg() } else { codes[n] | Self::SIGN };
            codes[n] = if values[n] < 0 { negative } else { codes[n] };
            product += values[n].unsigned_abs() * u32::from(levels[n]);
        }

        // Not the least squared error, which would shrink every key a little: this scale leaves the error at
        // right angles to the values.
        let scale = (energy as f32 / product.max(1) as f32).to_bits() + (1 << (SCALE_SHIFT - 1));
        let scale = (scale >> SCALE_SHIFT) as i32 + ((top as i32 - (bias + WHOLE_BITS - 1) as i32) << 8);
        Self { codes, scale: if energy == 0 || scale < 1 << 8 { 0 } else { scale as u16 } }
    }

    #[inline(always)]
    pub fn decode(&self, tiling: Tiling) -> [u16; MOST] {
        let (Float { mantissa_bits, bias, highest, nan, .. }, count) = (tiling.float, tiling.count());
        let sign = tiling.float.sign();
        if self.scale >= NOT_FINITE {
            return self.codes.map(|code| [0, highest + 1, sign | (highest + 1), nan][usize::from(code & 3)] as u16);
        }
        let (mut levels, mut sums) = (self.codes.map(u8::cast_signed), [0; MOST]);
        if let Some(table) = Self::LEVELS {
            for (level, &code) in levels[..count].iter_mut().zip(&self.codes) {
                let magnitude = table.magnitude(code % Self::SIGN).cast_signed();
                *level = if code & Self::SIGN == 0 { magnitude } else { -magnitude };
            }
        }
        sums[..count].iter_mut().zip(&levels).for_each(|(sum, &level)| *sum = i32::from(level));
        mix(&mut sums);

        let (scale, dropped) = (f32::from_bits(u32::from(self.scale) << SCALE_SHIFT), 23 - mantissa_bits);
        // Adding this rounds a value that is below the type's normal range, and leaves it in the lowest bits.
        let (least_normal, rounder) = ((128 - bias) << 23, (128 - bias + dropped) << 23);
        let mut raw = [0; MOST];
        for n in 0..count {
            let size = (sums[n] as f32 * scale).abs();
            let normal =
                ((size.to_bits() + (1 << (dropped - 1))) >> dropped).wrapping_sub((127 - bias) << mantissa_bits);
            let subnormal = (size + f32::from_bits(rounder)).to_bits() - rounder;
            let magnitude = if size < f32::from_bits(least_normal) { subnormal } else { normal }.min(highest);
            raw[n] = (magnitude | if (magnitude != 0) & (sums[n] ^ FLIPS[n] < 0) { sign } else { 0 }) as u16;
        }
        raw
    }
}

/// Finite, +infinity, -infinity or NaN.
fn kind_of(bits: u32, float: Float) -> u8 {
    match bits % float.sign() {
        magnitude if bits == float.nan || magnitude == float.nan || magnitude > float.highest + 1 => 3,
        magnitude if magnitude > float.highest => 1 + u8::from(bits >= float.sign()),
        _ => 0,
    }
}

/// Flipping some values first spreads a part that all of a tile have in common, as mixing spreads one that stands out.
const FLIPS: [i32; MOST] = {
    let (mut flips, mut n) = ([1; MOST], 0);
    while n < MOST {
        flips[n] -= 2 * (((n % 8) & (n / 8)).count_ones() % 2) as i32;
        n += 1;
    }
    flips
};

#[cfg(test)]
mod tests {
    use super::*;

    /// The example in `docs/codes.md`. If this changes, so must the format's version.
    #[test]
    fn the_codes_are_as_documented() {
        // 1, -2, 0.75, 3, 1, 1, 1, 0.125, twice.
        let raw = std::array::from_fn(|n| [0x3f80, 0xc000, 0x3f40, 0x4040, 0x3f80, 0x3f80, 0x3f80, 0x3e00][n % 8]);
        let tile = Tile::<4>::encode(&raw, Tiling { bits: 4, float: Float::BFLOAT16, values: 16 });
        assert_eq!((&tile.codes[..16], tile.scale), (&[4, 4, 0, 0, 8, 8, 0, 0, 2, 10, 12, 4, 8, 0, 14, 6][..], 0x7808));
    }

    #[test]
    fn zeroed_memory_is_a_tile_of_zeros_and_the_reverse() {
        for float in Float::ALL {
            let (zeros, tiling) = (Tile::<5> { codes: [0; MOST], scale: 0 }, Tiling { bits: 5, float, values: 32 });
            assert_eq!((zeros.decode(tiling), Tile::encode(&[0; MOST], tiling)), ([0; MOST], zeros));
        }
    }
}
