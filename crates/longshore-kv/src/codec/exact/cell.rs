//! Coding one cell with the CPU. The kernels do the same, bit for bit.

use super::bits::{BitStream, Picker, set_bits, to_bytes, to_planes};
use super::{LEVELS, TILE_CODE_BYTES, WIDE_BITS};
use crate::describe::Cell;

/// A tile's header.
const FLOORS: u8 = 64;
const WIDE: u8 = FLOORS - 1;
const NO_ZEROS: u8 = 64;
const LOWEST_FLOOR: u8 = 90;

/// The rank of a tile's mean exponent, or of its zeros where they have one; and the first that no digits reach.
const MIDDLE: u8 = 6;
const OUTLIER: u8 = 12;

/// That pay for a rank of their own.
const FEWEST_ZEROS: u32 = 4;

pub(super) type Tile = [u16; 64];

/// A cell as a pool keeps it, with its stream in one piece.
pub(super) struct Coded {
    pub codes: [u8; Cell::MOST_TILES * TILE_CODE_BYTES],
    pub stream: BitStream,
}

/// A tile's exponents as digits.
#[derive(Clone, Copy, Default)]
struct Digits {
    header: u8,
    /// The low and the high plane of each level.
    planes: [[u64; 2]; LEVELS],
    /// The values that go on from each level: to the next, or from the last to a byte of their own.
    escapes: [u64; LEVELS],
}

/// Where a tile's nth group of 8 values is coded: the even ones come first.
#[inline(always)]
const fn coded_at(group: usize) -> usize {
    8 * (group % 2 * 4 + group / 2)
}

#[inline(always)]
fn in_coded_order(tile: &Tile) -> Tile {
    let mut values = [0; 64];
    for (n, group) in tile.as_chunks::<8>().0.iter().enumerate() {
        values[coded_at(n)..][..8].copy_from_slice(group);
    }
    values
}

#[inline(always)]
fn each<A: Copy, B: Copy + Default>(values: &[A; 64], change: impl Fn(A) -> B) -> [B; 64] {
    let mut changed = [B::default(); 64];
    changed.iter_mut().zip(values).for_each(|(to, &from)| *to = change(from));
    changed
}

#[inline(always)]
fn exponents_of(values: &Tile) -> [u8; 64] {
    each(values, |value| (value >> 7) as u8)
}

/// Where the codes have each quarter of a tile's mantissas, and its first digits.
#[inline(always)]
fn places(tile: usize, tiles: usize) -> ([usize; 4], usize) {
    let [first, second] = [32 * tile, 32 * (tiles + tile)];
    ([first, second, first + 16, second + 16], 64 * tiles + 16 * tile)
}

impl Digits {
    #[inline(always)]
    fn of(exponents: &[u8; 64]) -> Self {
        // The mean of the exponents that are not 0, less an eighth, gets the middle rank.
        let sum = u32::from(exponents.iter().map(|&exponent| u16::from(exponent)).sum::<u16>());
        let count = u32::from(exponents.iter().map(|&exponent| exponent.min(1)).sum::<u8>());
        let middle = (8 * sum - count).checked_div(8 * count).unwrap_or(0) as u8;
        let (floor, has_zeros) =
            (middle.saturating_sub(LOWEST_FLOOR + MIDDLE).min(WIDE - 1), 64 - count >= FEWEST_ZEROS);

        let mut ranks = each(exponents, |exponent| exponent.wrapping_sub(LOWEST_FLOOR + floor));
        if has_zeros {
            for (rank, &exponent) in ranks.iter_mut().zip(exponents) {
                *rank = if exponent == 0 { MIDDLE } else { rank.wrapping_sub(u8::from(*rank <= MIDDLE)) };
            }
        }
        // On level L the digits 0 and 1 are the ranks 6 - 2L and 7 - 2L, and 2 is 8 + L.
        let [one, two, four, high, ..] = to_planes(each(&ranks, |rank| rank.min(OUTLIER)));
        let (low, outliers) = (one & !high, four & high);
        let (odd, deep) = (high & one | !high & !two, high & two | !high & !four);
        let escapes = [odd | deep | outliers, deep | outliers, odd & deep | outliers, outliers];
        let planes = std::array::from_fn(|level| [low | escapes[level], high | escapes[level]]);
        let narrow = Self { header: floor | if has_zeros { 0 } else { NO_ZEROS }, planes, escapes };
        if narrow.bits() <= WIDE_BITS {
            return narrow;
        }
        Self { header: WIDE, planes: bytemuck::cast(to_planes(*exponents)), escapes: [!0, !0, !0, 0] }
    }

    /// In the stream, besides its header.
    #[inline(always)]
    fn bits(&self) -> usize {
        let [first, second, third, outliers] = self.escapes;
        (2 * (first.count_ones() + second.count_ones() + third.count_ones()) + 8 * outliers.count_ones()) as usize
    }

    #[inline(always)]
    fn is_wide(&self) -> bool {
        self.header % FLOORS == WIDE
    }

    /// A plane has no bits of values that did not reach its level.
    #[inline(always)]
    fn set_level(&mut self, level: usize, [low, high]: [u64; 2]) {
        self.planes[level] = [low, high];
        self.escapes[level] = if !self.is_wide() {
            low & high
        } else if level + 1 < LEVELS {
            !0
        } else {
            0
        };
    }

    /// All but the outliers'.
    #[inline(always)]
    fn exponents(&self) -> [u8; 64] {
        if self.is_wide() {
            return to_bytes(bytemuck::cast(self.planes));
        }
        let (mut low, mut high) = (0, 0);
        for (planes, escapes) in self.planes.iter().zip(self.escapes) {
            (low, high) = (low | planes[0] & !escapes, high | planes[1] & !escapes);
        }
        let (odd, deep) = (self.escapes[0] ^ self.escapes[1] ^ self.escapes[2], self.escapes[1]);
        let ranks = to_bytes([high & odd | low, high & deep | !high & !odd, !high & !deep, high, 0, 0, 0, 0]);
        let floor = LOWEST_FLOOR + self.header % FLOORS;
        match self.header & NO_ZEROS {
            0 => each(&ranks, |rank| if rank == MIDDLE { 0 } else { floor + rank + u8::from(rank < MIDDLE) }),
            _ => each(&ranks, |rank| floor + rank),
        }
    }
}

/// The bits of the stream that `tiles` would have.
#[inline(always)]
pub(super) fn measure(tiles: &[Tile]) -> usize {
    let mut bits = 0;
    for tile in tiles {
        bits += 8 + Digits::of(&exponents_of(tile)).bits();
    }
    bits
}

#[inline(always)]
fn count_escapes(digits: &[Digits], level: usize) -> usize {
    digits.iter().map(|tile| tile.escapes[level].count_ones() as usize).sum()
}

impl Coded {
    pub fn new() -> Self {
        Self { codes: [0; _], stream: BitStream::new() }
    }

    /// The stream has zeros. Returns its length in bits.
    #[inline(always)]
    pub fn encode(&mut self, tiles: &[Tile], picker: Picker) -> usize {
        let digits = &mut [Digits::default(); Cell::MOST_TILES][..tiles.len()];
        for (n, (tile, own)) in tiles.iter().zip(&mut *digits).enumerate() {
            let (values, (quarters, first)) = (in_coded_order(tile), places(n, tiles.len()));
            let mantissas = each(&values, |value| (value >> 8) as u8 & 0x80 | value as u8 & 0x7f);
            for (place, quarter) in quarters.into_iter().zip(mantissas.as_chunks::<16>().0) {
                self.codes[place..][..16].copy_from_slice(quarter);
            }
            *own = Digits::of(&exponents_of(&values));
            let [low, high]: [[u32; 2]; 2] = bytemuck::cast(own.planes[0]);
            self.codes[first..][..16].copy_from_slice(bytemuck::bytes_of(&[low[0], high[0], low[1], high[1]]));
            self.stream.bytes()[n] = own.header;
        }

        let mut position = 8 * tiles.len();
        for level in 1..LEVELS {
            let all = count_escapes(digits, level - 1);
            for Digits { planes, escapes, .. } in &*digits {
                self.stream.put(position, picker.extract(planes[level][0], escapes[level - 1]));
                self.stream.put(position + all, picker.extract(planes[level][1], escapes[level - 1]));
                position += escapes[level - 1].count_ones() as usize;
            }
            position += all;
        }
        for (tile, own) in tiles.iter().zip(&*digits) {
            for n in set_bits(own.escapes[LEVELS - 1]) {
                let group = n / 8 % 4 * 2 + n / 32;
                self.stream.put(position, u64::from(tile[8 * group + n % 8] >> 7 & 255));
                position += 8;
            }
        }
        position
    }

    /// Any bytes decode to something.
    #[inline(always)]
    pub fn decode(&mut self, tiles: &mut [Tile], picker: Picker) {
        let (digits, count) = (&mut [Digits::default(); Cell::MOST_TILES][..tiles.len()], tiles.len());
        for (n, own) in digits.iter_mut().enumerate() {
            let halves: [u32; 4] = bytemuck::pod_read_unaligned(&self.codes[places(n, count).1..][..16]);
            own.header = self.stream.bytes()[n];
            own.set_level(0, bytemuck::cast([halves[0], halves[2], halves[1], halves[3]]));
        }

        let mut position = 8 * count;
        for level in 1..LEVELS {
            let all = count_escapes(digits, level - 1);
            for own in &mut *digits {
                let mask = own.escapes[level - 1];
                let [low, high] = [self.stream.bits_at(position), self.stream.bits_at(position + all)];
                own.set_level(level, [picker.deposit(low, mask), picker.deposit(high, mask)]);
                position += mask.count_ones() as usize;
            }
            position += all;
        }

        for (n, (tile, own)) in tiles.iter_mut().zip(&*digits).enumerate() {
            let (mut exponents, mut mantissas, mut values) = (own.exponents(), [0; 64], [0; 64]);
            for outlier in set_bits(own.escapes[LEVELS - 1]) {
                exponents[outlier] = self.stream.bits_at(position) as u8;
                position += 8;
            }
            for (place, quarter) in places(n, count).0.into_iter().zip(mantissas.as_chunks_mut::<16>().0) {
                quarter.copy_from_slice(&self.codes[place..][..16]);
            }
            for (value, (&exponent, &mantissa)) in values.iter_mut().zip(exponents.iter().zip(&mantissas)) {
                *value = (u16::from(mantissa) * 0x0101) & 0x807f | u16::from(exponent) << 7;
            }
            for (n, group) in tile.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                group.copy_from_slice(&values[coded_at(n)..][..8]);
            }
        }
    }
}
