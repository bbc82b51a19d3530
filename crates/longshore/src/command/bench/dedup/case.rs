//! The built-in batches. They have the shapes of those in `benches/dedup_cases.py`, with other random numbers.

use crate::{Error, Result};

/// MLPerf's DLRMv2 on Criteo 1TB: each table's rows, and its ids in a sample.
const DLRM_ROWS: [u64; 26] = [
    40_000_000, 39_060, 17_295, 7424, 20_265, 3, 7122, 1543, 63, 40_000_000, 3_067_956, 405_282, 10, 2209, 11_938, 155,
    4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108, 36,
];
const DLRM_IDS: [usize; 26] = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1];
const ZIPF_EXPONENT: f64 = 1.1;

#[derive(Clone)]
pub struct Case {
    pub name: &'static str,
    pub samples: usize,
    /// Each table's rows, and the mean ids in a sample of each feature on it.
    tables: Vec<(u64, Vec<usize>)>,
    /// Whether lengths are uniform from 0 to twice the mean, or fixed.
    ragged: bool,
    /// Whether ids follow Zipf's law, or are uniform.
    skewed: bool,
}

/// The arguments of `unique_indices`, and each id's key.
pub struct Batch {
    pub hash_size_cumsum: Vec<i64>,
    pub hash_size_offsets: Vec<i64>,
    pub offsets: Vec<i64>,
    pub indices: Vec<i64>,
    pub keys: Vec<i64>,
}

impl Case {
    /// The cases of these names, or all for none.
    pub fn built_in(names: &[String]) -> Result<Vec<Self>> {
        let ragged = |name, samples, tables| Self { name, samples, tables, ragged: true, skewed: true };
        let dlrm_tables = || DLRM_ROWS.into_iter().zip(DLRM_IDS.map(|ids| vec![ids])).collect();
        let dlrm = |name, samples| Self { ragged: false, ..ragged(name, samples, dlrm_tables()) };
        let sequences = vec![(10_000_000, vec![2048, 1024, 512]), (1_000_000, vec![2048, 512]), (1000, vec![2048])];
        let many = (0..1000).map(|table| (10_u64.pow(2 + table % 5), vec![1 + table as usize % 3]));
        let all = [
            dlrm("dlrm-256", 256),
            dlrm("dlrm-2k", 2048),
            dlrm("dlrm-8k", 8192),
            dlrm("dlrm-64k", 65_536),
            Self { skewed: false, ..dlrm("dlrm-8k-uniform", 8192) },
            ragged("sequences", 1024, sequences),
            ragged("long-rows", 2560, vec![(1_000_000, vec![4500]); 2]),
            ragged("many-tables", 4096, many.collect()),
            ragged("billion-rows", 8192, vec![(1_000_000_000, vec![32]); 8]),
            ragged("raw-ids", 8192, vec![((1 << 60) - 1, vec![32]); 8]),
        ];
        let find = |name: &String| {
            let known = || all.each_ref().map(|case| case.name).join(", ");
            let unknown = || Error::invalid("--case", format!("there is no {name:?}; the cases are {}", known()));
            all.iter().find(|case| case.name == name).cloned().ok_or_else(unknown)
        };
        if names.is_empty() { Ok(all.to_vec()) } else { names.iter().map(find).collect() }
    }

    pub fn batch(&self) -> Batch {
        let mut rng = fastrand::Rng::with_seed(0);
        let (mut hash_size_cumsum, mut hash_size_offsets, mut offsets) = (vec![0], vec![0], vec![0]);
        let (mut indices, mut keys, mut base) = (Vec::new(), Vec::new(), 0);
        for (rows, means) in &self.tables {
            for mean in means {
                for _ in 0..self.samples {
                    let length = if self.ragged { rng.usize(..=2 * mean) } else { *mean };
                    indices.extend((0..length).map(|_| self.id(&mut rng, *rows)));
                    offsets.push(indices.len() as i64);
                }
            }
            keys.extend(indices[keys.len()..].iter().map(|id| base + id));
            // As TorchRec lays them out: the last feature has the table's size, and the first has the group.
            let entries = hash_size_cumsum.len() + means.len();
            hash_size_cumsum.resize(entries - 1, base);
            base += *rows as i64;
            hash_size_cumsum.push(base);
            hash_size_offsets.resize(entries, entries as i64 - 1);
        }
        Batch { hash_size_cumsum, hash_size_offsets, offsets, indices, keys }
    }

    /// Ranks are spread over the table by a multiplicative hash, as hashed ids are.
    fn id(&self, rng: &mut fastrand::Rng, rows: u64) -> i64 {
        if !self.skewed {
            return rng.u64(..rows) as i64;
        }
        let power = 1.0 - ZIPF_EXPONENT;
        let rank = (1.0 + rng.f64() * ((rows as f64 + 1.0).powf(power) - 1.0)).powf(1.0 / power) as u64;
        ((rank.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 4) % rows) as i64
    }
}
