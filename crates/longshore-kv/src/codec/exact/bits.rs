//! Planes and streams of bits, on the CPU. A *plane* is a word with one bit of each of a tile's 64 values.

/// Picks bits out of a word, and puts them back: in one instruction where the CPU has it.
#[derive(Clone, Copy)]
pub(super) struct Picker {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    has_bmi2: bool,
}

impl Picker {
    pub const PORTABLE: Self = Self { has_bmi2: false };

    /// Runs `work`, with all that is inlined into it, in instructions that a portable build may not assume.
    #[inline(always)]
    pub fn best<T>(work: impl FnOnce(Self) -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("popcnt") {
            #[target_feature(enable = "avx2,bmi2,popcnt")]
            fn with_them<T>(work: impl FnOnce(Picker) -> T) -> T {
                work(Picker { has_bmi2: true })
            }
            // SAFETY: this CPU has them.
            return unsafe { with_them(work) };
        }
        work(Self::PORTABLE)
    }

    /// The bits of `plane` that `mask` has, side by side.
    #[inline(always)]
    pub fn extract(self, plane: u64, mask: u64) -> u64 {
        #[cfg(target_arch = "x86_64")]
        if self.has_bmi2 {
            // SAFETY: only `best` says so.
            return unsafe { std::arch::x86_64::_pext_u64(plane, mask) };
        }
        set_bits(mask).enumerate().fold(0, |bits, (nth, value)| bits | (plane >> value & 1) << nth)
    }

    /// The reverse.
    #[inline(always)]
    pub fn deposit(self, bits: u64, mask: u64) -> u64 {
        #[cfg(target_arch = "x86_64")]
        if self.has_bmi2 {
            // SAFETY: only `best` says so.
            return unsafe { std::arch::x86_64::_pdep_u64(bits, mask) };
        }
        set_bits(mask).enumerate().fold(0, |plane, (nth, value)| plane | (bits >> nth & 1) << value)
    }
}

#[inline(always)]
pub(super) fn set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (mask != 0).then_some(mask.trailing_zeros() as usize % 64);
        mask &= mask.wrapping_sub(1);
        lowest
    })
}

#[inline(always)]
pub(super) fn to_planes(bytes: [u8; 64]) -> [u64; 8] {
    across_words(within_words(bytemuck::cast(bytes)))
}

#[inline(always)]
pub(super) fn to_bytes(planes: [u64; 8]) -> [u8; 64] {
    bytemuck::cast(within_words(across_words(planes)))
}

/// Transposes each word, as 8 by 8 bits.
#[inline(always)]
fn within_words(mut words: [u64; 8]) -> [u64; 8] {
    for word in &mut words {
        for (distance, mask) in [(7, 0x00aa_00aa_00aa_00aa), (14, 0x0000_cccc_0000_cccc), (28, 0x0000_0000_f0f0_f0f0)] {
            let differ = (*word ^ *word >> distance) & mask;
            *word ^= differ | differ << distance;
        }
    }
    words
}

/// Transposes the words, as 8 by 8 bytes.
#[inline(always)]
fn across_words(words: [u64; 8]) -> [u64; 8] {
    let mut bytes: [u8; 64] = bytemuck::cast(words);
    // Three perfect shuffles, which vector instructions are good at.
    for _ in 0..3 {
        let before = bytes;
        for n in 0..32 {
            (bytes[2 * n], bytes[2 * n + 1]) = (before[n], before[32 + n]);
        }
    }
    bytemuck::cast(bytes)
}

/// A cell's stream, lowest bits first. It is longer than any, so that no position needs a check of its own.
pub(super) struct BitStream([u64; Self::WORDS + 1]);

impl BitStream {
    const WORDS: usize = 128;

    pub fn new() -> Self {
        Self([0; Self::WORDS + 1])
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }

    #[inline(always)]
    pub fn bits_at(&self, position: usize) -> u64 {
        let word = position / 64 % Self::WORDS;
        ((u128::from(self.0[word + 1]) << 64 | u128::from(self.0[word])) >> (position % 64)) as u64
    }

    /// The stream has zeros there.
    #[inline(always)]
    pub fn put(&mut self, position: usize, bits: u64) {
        let (word, bits) = (position / 64 % Self::WORDS, u128::from(bits) << (position % 64));
        self.0[word] |= bits as u64;
        self.0[word + 1] |= (bits >> 64) as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_picker_agrees_with_the_best() {
        let mut random = fastrand::Rng::with_seed(1);
        for mask in (0..1000).map(|_| fastrand::Rng::with_seed(2).u64(..) & random.u64(..)).chain([0, u64::MAX]) {
            let both = |picker: Picker| [picker.extract(!mask >> 3, mask), picker.deposit(!mask >> 3, mask)];
            assert_eq!(Picker::best(both), both(Picker::PORTABLE));
        }
        assert_eq!(Picker::PORTABLE.extract(0b1001_0100, 0b1100_0110), 0b1010);
        assert_eq!(Picker::PORTABLE.deposit(0b1010, 0b1100_0110), 0b1000_0100);
    }
}
