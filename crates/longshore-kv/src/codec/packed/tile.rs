//! One tile of bf16, packed and unpacked. `packing.cuh` does the same on a GPU.

use std::array::from_fn;

use bytemuck::Zeroable;

/// Any floor above this marks a wide tile.
const HIGHEST_FLOOR: u8 = 240;
const WIDE: u8 = 255;

// A tile's groups, and a group's values, are stored in the order that suits a GPU's lanes and shifts.
const GROUP_ORDER: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
const VALUE_ORDER: [usize; 8] = [0, 2, 1, 3, 4, 6, 5, 7];

/// 8 groups of 8 values.
pub(super) type Values = [[u16; 8]; 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable)]
pub(super) struct Tile {
    pub mantissas: [[u8; 8]; 8],
    pub nibbles: [[u8; 4]; 8],
    pub floor: u8,
    /// It means nothing unless the tile is wide.
    pub overflow: [[u8; 4]; 8],
}

impl Tile {
    pub fn pack(values: &Values) -> Self {
        let values = GROUP_ORDER.map(|group| VALUE_ORDER.map(|n| values[group][n]));
        let exponents = values.map(|group| group.map(|value| (value >> 7) as u8));
        let all = exponents.as_flattened();
        let floor = all.iter().fold(0, |highest, &exponent| exponent.max(highest)).saturating_sub(15);
        let is_wide = all.iter().any(|&exponent| exponent < floor);
        let base = if is_wide { 0 } else { floor };
        let two_to_a_byte = |nibble: &dyn Fn(u8) -> u8| {
            exponents.map(|group| from_fn(|n| nibble(group[n]) | nibble(group[n + 4]) << 4))
        };
        Self {
            mantissas: values.map(|group| group.map(|value| (value >> 8) as u8 & 0x80 | value as u8 & 0x7f)),
            nibbles: two_to_a_byte(&|exponent| (exponent - base) & 15),
            floor: if is_wide { WIDE } else { floor },
            overflow: two_to_a_byte(&|exponent| exponent >> 4),
        }
    }

    pub fn is_wide(&self) -> bool {
        self.floor > HIGHEST_FLOOR
    }

    pub fn unpack(&self) -> Values {
        let value = |group: usize, n: usize| {
            let nibble = |bytes: &[[u8; 4]; 8]| bytes[group][n % 4] >> (n / 4 * 4) & 15;
            let base = if self.is_wide() { nibble(&self.overflow) << 4 } else { self.floor };
            let mantissa = u16::from(self.mantissas[group][n]);
            (mantissa & 0x80) << 8 | u16::from(base + nibble(&self.nibbles)) << 7 | mantissa & 0x7f
        };
        // The values' order is its own inverse; the groups' is not.
        from_fn(|group| VALUE_ORDER.map(|n| value(group % 4 * 2 + group / 4, n)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example in `docs/packing.md`. If this changes, so must the format's version.
    #[test]
    fn the_bytes_are_as_documented() {
        // 1, -2, 0.75, 3, 1, 1, 1, 0.125.
        let mut values = [[0x3f80, 0xc000, 0x3f40, 0x4040, 0x3f80, 0x3f80, 0x3f80, 0x3e00]; 8];
        let tile = Tile::pack(&values);
        assert_eq!(tile.floor, 113);
        assert_eq!(tile.mantissas[0], [0x00, 0x40, 0x80, 0x40, 0, 0, 0, 0]);
        assert_eq!(tile.nibbles[0], [0xee, 0xed, 0xef, 0xbf]);

        values[7][7] = 0;
        let tile = Tile::pack(&values);
        assert_eq!(
            (tile.floor, tile.nibbles[0], tile.overflow[0]),
            (255, [0xff, 0xfe, 0xf0, 0xc0], [0x77, 0x77, 0x78, 0x78])
        );
    }

    #[test]
    fn sixteen_exponents_fit_and_seventeen_do_not() {
        for highest in 16..=255u16 {
            for (spread, is_wide) in [(15, false), (16, true)] {
                let mut values = [[highest << 7; 8]; 8];
                values[3][5] = (highest - spread) << 7;
                let tile = Tile::pack(&values);
                assert_eq!((tile.is_wide(), tile.unpack()), (is_wide, values));
            }
        }
    }

    #[test]
    fn zeroed_memory_is_a_tile_of_zeros() {
        assert_eq!(Tile::zeroed().unpack(), [[0; 8]; 8]);
    }
}
