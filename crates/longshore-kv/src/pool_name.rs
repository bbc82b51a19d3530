//! What processes must agree on to share one pool.

use crate::{Layout, RowLayout};

/// A shared pool's name, and what its caller says the rows hold.
#[derive(Clone, Default)]
pub(crate) struct Sharing {
    pub name: Option<String>,
    pub contents: String,
}

impl Sharing {
    /// A line for people, and then all that decides what a byte of the pool means. The places are
    /// part of it, so a release that arranges a pool differently is refused too.
    pub fn shape(&self, layout: Layout, slots: usize, row_bytes: &[Vec<usize>], places: &[RowLayout]) -> String {
        let runs = row_bytes.chunk_by(PartialEq::eq).map(|run| format!("{} layers of {:?} bytes", run.len(), run[0]));
        let layers = runs.collect::<Vec<_>>().join(", ");
        let places: Vec<_> = places.iter().map(|place| (place.offset, place.slots.stride)).collect();
        format!("{}\n{places:?}", format!("{slots} slots, {layout:?}, {layers} {}", self.contents).trim_end())
    }
}
