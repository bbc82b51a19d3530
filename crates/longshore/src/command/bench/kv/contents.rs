//! What a benchmark's rows hold, and how far what comes back is from that.

use clap::ValueEnum;
use fastrand::Rng;
use serde::Deserialize;

use super::shape::Row;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KvDtype {
    Fp8,
    Bf16,
    Fp16,
    Fp32,
}

impl KvDtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Bf16 | Self::Fp16 => 2,
            Self::Fp32 => 4,
        }
    }

    /// Its name, the bits by which its mantissa is shorter than a float32's, and its exponent's bias.
    fn facts(self) -> (&'static str, u32, i32) {
        match self {
            Self::Fp8 => ("float8_e4m3fn", 20, 7),
            Self::Bf16 => ("bfloat16", 16, 127),
            Self::Fp16 => ("float16", 13, 15),
            Self::Fp32 => ("float32", 0, 127),
        }
    }

    /// Bell-shaped, as a model's activations roughly are.
    fn fill(self, bytes: &mut [u8], random: &mut Rng) {
        let ((_, dropped, bias), width) = (self.facts(), self.bytes());
        let to_own_bias = 2f32.powi(bias - 127) / 4096.0;
        for value in bytes.chunks_exact_mut(width) {
            let sum = bytemuck::cast::<u64, [i16; 4]>(random.u64(..)).into_iter().map(f32::from).sum::<f32>() + 0.5;
            let bits = (sum.abs() * to_own_bias).to_bits() >> dropped | u32::from(sum < 0.0) << (8 * width - 1);
            value.copy_from_slice(&bits.to_le_bytes()[..width]);
        }
    }

    fn values(self, bytes: &[u8]) -> impl Iterator<Item = f64> {
        let ((_, dropped, bias), sign) = (self.facts(), 1 << (8 * self.bytes() - 1));
        let from_own_bias = 2f64.powi(127 - bias);
        bytes.chunks_exact(self.bytes()).map(move |value| {
            let bits = value.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
            f64::from(f32::from_bits((bits % sign) << dropped))
                * if bits < sign { from_own_bias } else { -from_own_bias }
        })
    }
}

/// The bytes of each part of a row, and the type of its values unless they are random bits.
pub struct Fields(Vec<(usize, Option<KvDtype>)>);

impl Fields {
    /// All of it is random bits without a `dtype`, and so is a row with scales whose places are not known.
    pub fn of(row: Row, dtype: Option<KvDtype>) -> Self {
        Self(match (dtype, row.bytes) {
            // DeepSeek-V3.2's latent, its scales, and its rotary part.
            (Some(KvDtype::Fp8), 656) => vec![(512, dtype), (16, None), (128, Some(KvDtype::Bf16))],
            (_, bytes) => vec![(bytes, dtype.filter(|_| !row.has_scales()))],
        })
    }

    pub fn has_values(&self) -> bool {
        self.0.iter().any(|(_, dtype)| dtype.is_some())
    }

    /// As [`Rows::made_of`](crate::kv::Rows::made_of) reads them.
    pub fn text(&self) -> String {
        let text = |&(bytes, dtype): &(usize, Option<KvDtype>)| {
            dtype.map_or(format!("{bytes} bytes"), |dtype| format!("{} {}", bytes / dtype.bytes(), dtype.facts().0))
        };
        Vec::from_iter(self.0.iter().map(text)).join(", ")
    }

    pub fn fill(&self, mut row: &mut [u8], random: &mut Rng) {
        for &(bytes, dtype) in self.0.iter().cycle() {
            let Some(field) = row.split_off_mut(..bytes) else { return };
            match dtype {
                Some(dtype) => dtype.fill(field, random),
                None => random.fill(field),
            }
        }
    }

    /// Adds to `loss` what the values have lost. Returns whether all other bytes, and all zeros, are the same.
    pub fn compare(&self, mut original: &[u8], mut found: &[u8], loss: &mut Loss) -> bool {
        for &(bytes, dtype) in self.0.iter().cycle() {
            let Some((original, found)) = original.split_off(..bytes).zip(found.split_off(..bytes)) else { break };
            match dtype.filter(|_| original.iter().any(|&byte| byte != 0)) {
                Some(dtype) => dtype.values(original).zip(dtype.values(found)).for_each(|pair| loss.add(pair)),
                None if original == found => {}
                None => return false,
            }
        }
        true
    }
}

/// Sums of squares.
#[derive(Default)]
pub struct Loss {
    original: f64,
    lost: f64,
}

impl Loss {
    fn add(&mut self, (original, found): (f64, f64)) {
        self.original += original * original;
        self.lost += (original - found) * (original - found);
    }

    /// The length of the difference, over that of the values.
    pub fn error(&self) -> f64 {
        (self.lost / self.original.max(f64::MIN_POSITIVE)).sqrt()
    }
}
