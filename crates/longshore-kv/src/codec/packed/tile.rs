//! One tile of bf16, packed and unpacked. `packing.cuh` does the same on a GPU.

use bytemuck::Zeroable;

/// Any floor above this marks a wide tile.
pub(super) const HIGHEST_FLOOR: u8 = 240;
const WIDE: u8 = 255;

/// A tile's groups are stored in the order that suits a GPU's lanes.
const GROUP_ORDER: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

const EACH_BYTE: u32 = 0x0101_0101;
const LOW_NIBBLES: u32 = 0x0f0f_0f0f;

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

/// A byte for each of four values, in the order 0, 2, 1, 3, which shifts alone can reach.
#[derive(Clone, Copy)]
struct Four {
    mantissas: u32,
    exponents: u32,
}

#[inline(always)]
fn blend(mask: u32, where_set: u32, where_clear: u32) -> u32 {
    where_set & mask | where_clear & !mask
}

impl Four {
    #[inline(always)]
    fn split([first, second]: [u32; 2]) -> Self {
        let (low, high) = (blend(0x007f_007f, first, first >> 8), blend(0x7f00_7f00, second << 8, second));
        Self { mantissas: blend(0x00ff_00ff, low, high), exponents: blend(0x00ff_00ff, first >> 7, second << 1) }
    }

    #[inline(always)]
    fn pairs(self) -> [u32; 2] {
        let Self { mantissas, exponents } = self;
        [
            blend(0x7f80_7f80, exponents << 7, blend(0x00ff_00ff, mantissas, mantissas << 8)),
            blend(0x7f80_7f80, exponents >> 1, blend(0x00ff_00ff, mantissas >> 8, mantissas)),
        ]
    }
}

impl Tile {
    #[inline(always)]
    pub fn pack(values: &Values) -> Self {
        let (mut highest, mut lowest) = (0, u16::MAX);
        for &value in values.as_flattened() {
            (highest, lowest) = (highest.max(value & 0x7fff), lowest.min(value & 0x7fff));
        }
        let floor = ((highest >> 7) as u8).saturating_sub(15);
        let is_wide = lowest >> 7 < floor.into();
        let base = if is_wide { 0 } else { u32::from(floor) * EACH_BYTE };

        let mut tile = Self { floor: if is_wide { WIDE } else { floor }, ..Self::zeroed() };
        for (n, group) in GROUP_ORDER.into_iter().enumerate() {
            let [low, high]: [[u32; 2]; 2] = bytemuck::cast(values[group]);
            let (low, high) = (Four::split(low), Four::split(high));
            tile.mantissas[n] = bytemuck::cast([low.mantissas, high.mantissas]);
            tile.nibbles[n] = blend(LOW_NIBBLES, low.exponents - base, (high.exponents - base) << 4).to_le_bytes();
            tile.overflow[n] = blend(LOW_NIBBLES, low.exponents >> 4, high.exponents).to_le_bytes();
        }
        tile
    }

    pub fn is_wide(&self) -> bool {
        self.floor > HIGHEST_FLOOR
    }

    #[inline(always)]
    pub fn unpack(&self) -> Values {
        let mut values = Values::zeroed();
        for (n, group) in GROUP_ORDER.into_iter().enumerate() {
            let (nibbles, overflow) = (u32::from_le_bytes(self.nibbles[n]), u32::from_le_bytes(self.overflow[n]));
            let base = |high_halves: u32| match self.is_wide() {
                true => high_halves & !LOW_NIBBLES,
                false => u32::from(self.floor) * EACH_BYTE,
            };
            let [low, high]: [u32; 2] = bytemuck::cast(self.mantissas[n]);
            let low = Four { mantissas: low, exponents: (nibbles & LOW_NIBBLES) + base(overflow << 4) };
            let high = Four { mantissas: high, exponents: (nibbles >> 4 & LOW_NIBBLES) + base(overflow) };
            values[group] = bytemuck::cast([low.pairs(), high.pairs()]);
        }
        values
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
