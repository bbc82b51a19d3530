//! Multiplying by the Hadamard matrix of Sylvester, whose entries are 1 and -1.
//!
//! The matrix of each smaller size is its corner, so fewer values are mixed by putting zeros after them.

const SIZE: usize = 64;

#[inline(always)]
pub(super) fn mix(values: &mut [i32; SIZE]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: this CPU has them.
        return unsafe { with_avx2(values) };
    }
    portably(values);
}

fn portably(values: &mut [i32; SIZE]) {
    for distance in [1, 2, 4, 8, 16, 32] {
        for n in (0..SIZE).filter(|n| n & distance == 0) {
            (values[n], values[n + distance]) = (values[n] + values[n + distance], values[n] - values[n + distance]);
        }
    }
}

/// The compiler does not find these shuffles, and then mixing takes most of a tile's time.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
fn with_avx2(values: &mut [i32; SIZE]) {
    use std::arch::x86_64::*;

    let mut groups: [__m256i; SIZE / 8] = bytemuck::cast(*values);
    let pair = |own, other, signs: [i32; 8]| _mm256_add_epi32(other, _mm256_sign_epi32(own, bytemuck::cast(signs)));
    for own in &mut groups {
        *own = pair(*own, _mm256_shuffle_epi32::<0b10_11_00_01>(*own), [1, -1, 1, -1, 1, -1, 1, -1]);
        *own = pair(*own, _mm256_shuffle_epi32::<0b01_00_11_10>(*own), [1, 1, -1, -1, 1, 1, -1, -1]);
        *own = pair(*own, _mm256_permute2x128_si256::<1>(*own, *own), [1, 1, 1, 1, -1, -1, -1, -1]);
    }
    for (distance, firsts) in [(1, [0, 2, 4, 6]), (2, [0, 1, 4, 5]), (4, [0, 1, 2, 3])] {
        for n in firsts {
            let (first, second) = (groups[n], groups[n + distance]);
            (groups[n], groups[n + distance]) = (_mm256_add_epi32(first, second), _mm256_sub_epi32(first, second));
        }
    }
    *values = bytemuck::cast(groups);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_is_the_matrix() {
        let values: [i32; SIZE] = std::array::from_fn(|n| (n * n * 31 % 199) as i32 - 99);
        let entry = |row: usize, column: usize| if (row & column).count_ones().is_multiple_of(2) { 1 } else { -1 };
        let expected: [i32; SIZE] = std::array::from_fn(|row| (0..SIZE).map(|n| entry(row, n) * values[n]).sum());
        for way in [mix, portably] {
            let mut found = values;
            way(&mut found);
            assert_eq!(found, expected);
        }
    }
}
