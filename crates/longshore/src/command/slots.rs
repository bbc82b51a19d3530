//! The lists of slots that `bench` and `check` move.

use crate::kv::Indices;
use crate::{Result, Stream};

/// The slots of `count` different pages, in no order, from among `pages`.
pub fn random_pages(seed: u64, count: usize, pages: usize, page_slots: usize) -> Vec<i64> {
    let mut all = Vec::from_iter(0..pages);
    fastrand::Rng::with_seed(seed).shuffle(&mut all);
    all[..count].iter().flat_map(|page| page * page_slots..(page + 1) * page_slots).map(|slot| slot as i64).collect()
}

pub fn on_device(stream: &Stream, slots: &[i64]) -> Result<Indices<'static>> {
    let buffer = stream.device().allocate(size_of_val(slots))?;
    stream.write(&buffer, slots).and_then(|()| Indices::in_buffer::<i64>(buffer))
}
