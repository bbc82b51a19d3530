//! Adding and rounding whole rows, in loops that the compiler can vectorise.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::Scalar;

pub trait Float: Scalar + Send + Sync {
    fn add(row: &[Self], sum: &mut [f32]);

    /// To the nearest, and a tie to the even.
    fn round(sum: &[f32], row: &mut [Self]);
}

impl Float for f32 {
    #[inline]
    fn add(row: &[Self], sum: &mut [f32]) {
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }

    #[inline]
    fn round(sum: &[f32], row: &mut [Self]) {
        row.copy_from_slice(sum);
    }
}

impl Float for f16 {
    #[inline]
    fn add(row: &[Self], sum: &mut [f32]) {
        let mut wide = [0.0; 64];
        for (row, sum) in row.chunks(wide.len()).zip(sum.chunks_mut(wide.len())) {
            row.convert_to_f32_slice(&mut wide[..row.len()]);
            f32::add(&wide, sum);
        }
    }

    #[inline]
    fn round(sum: &[f32], row: &mut [Self]) {
        row.convert_from_f32_slice(sum);
    }
}

/// `half`'s own conversions branch on each value.
impl Float for bf16 {
    #[inline]
    fn add(row: &[Self], sum: &mut [f32]) {
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += f32::from_bits(u32::from(value.to_bits()) << 16));
    }

    #[inline]
    fn round(sum: &[f32], row: &mut [Self]) {
        for (value, sum) in row.iter_mut().zip(sum) {
            let nearest = sum.to_bits().wrapping_add(0x7fff + (sum.to_bits() >> 16 & 1)) >> 16;
            *value = Self::from_bits(if sum.is_nan() { 0x7fff } else { nearest as u16 });
        }
    }
}
