use std::collections::HashMap;

use fastrand::Rng;
use longshore_kv::{HostPool, PoolOptions};
use longshore_runtime::Stream;

use super::{Memory, Shadowed, rows_of};

/// A cache and its pool, beside a map of what the pool should hold.
pub struct Rig {
    pub stream: Stream,
    pub cache: Vec<Vec<Shadowed>>,
    pub pool: HostPool,
    /// By layer, buffer and host slot.
    saved: HashMap<(usize, usize, i64), Vec<u8>>,
}

impl Rig {
    pub fn new(stream: Stream, widths: &[Vec<usize>], slots: usize, options: &PoolOptions, random: &mut Rng) -> Self {
        let mut layer = |widths: &Vec<usize>| {
            widths.iter().map(|&width| Shadowed::dense(&stream, Memory::Device, slots, width, random)).collect()
        };
        let cache: Vec<Vec<_>> = widths.iter().map(&mut layer).collect();
        let pool = HostPool::new(&Vec::from_iter(cache.iter().map(|layer| rows_of(layer))), options).unwrap();
        Self { stream, cache, pool, saved: HashMap::new() }
    }

    pub fn expect_save(&mut self, device: &[i64], host: &[i64], layers: impl IntoIterator<Item = usize>) {
        for layer in layers {
            for (n, buffer) in self.cache[layer].iter().enumerate() {
                self.saved.extend(device.iter().zip(host).map(|(&from, &to)| ((layer, n, to), buffer.row(from))));
            }
        }
    }

    pub fn expect_load(&mut self, device: &[i64], host: &[i64], layers: impl IntoIterator<Item = usize>) {
        for layer in layers {
            for (n, buffer) in self.cache[layer].iter_mut().enumerate() {
                let never_saved = vec![0; buffer.shape.row_bytes()];
                for (&to, &from) in device.iter().zip(host) {
                    buffer.expect_row(to, self.saved.get(&(layer, n, from)).unwrap_or(&never_saved));
                }
            }
        }
    }

    #[track_caller]
    pub fn check(&self, context: impl std::fmt::Debug) {
        self.cache.iter().flatten().for_each(|buffer| buffer.check(&self.stream, &context));
        let memory = self.stream.read::<u8>(self.pool.host_layers()[0][0].buffer()).unwrap();
        // Slots that were never saved are zeros, and so is all padding.
        let mut expected = vec![0; memory.len()];
        for (&(layer, n, slot), row) in &self.saved {
            let (rows, slot) = (&self.pool.host_layers()[layer][n], slot as usize);
            let (page_slots, page_stride) = rows.pages().unwrap_or((usize::MAX, 0));
            let start = rows.offset()
                + slot / page_slots * page_stride as usize
                + slot % page_slots * rows.slot_stride() as usize;
            expected[start..][..row.len()].copy_from_slice(row);
        }
        let wrong = memory.iter().zip(&expected).position(|(found, expected)| found != expected);
        assert_eq!(wrong, None, "first wrong byte of the pool on {}, {context:?}", self.stream.device());
    }
}
