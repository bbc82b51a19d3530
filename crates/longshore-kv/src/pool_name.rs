//! What processes must agree on to share one pool.

use crate::packing::FORMAT_VERSION;
use crate::rows::Contents;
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
    pub fn shape(
        &self,
        layout: Layout,
        slots: usize,
        row_bytes: &[Vec<usize>],
        places: &[(RowLayout, Contents)],
    ) -> String {
        let runs = row_bytes.chunk_by(PartialEq::eq).map(|run| format!("{} layers of {:?} bytes", run.len(), run[0]));
        let layers = runs.collect::<Vec<_>>().join(", ");
        let is_packed = |contents: &Contents| matches!(contents, Contents::Packed(_));
        let packing = match places.iter().filter(|(_, contents)| is_packed(contents)).count() {
            0 => String::new(),
            count => format!("{count} buffers packed in format {FORMAT_VERSION}, "),
        };
        let place = |(place, contents): &(RowLayout, Contents)| (place.offset, place.slots.stride, is_packed(contents));
        let summary = format!("{slots} slots, {layout:?}, {packing}{layers} {}", self.contents);
        format!("{}\n{:?}", summary.trim_end(), Vec::from_iter(places.iter().map(place)))
    }
}
