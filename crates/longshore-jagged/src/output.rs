//! The operators' outputs, which their caller allocates.

use longshore_runtime::Result;

use crate::Element;

/// The name of an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Output {
    Status,
    Lengths,
    Offsets,
    Unique,
    Reverse,
    Counts,
    Features,
    HashSizeCumsum,
    HashSizeOffsets,
    Totals,
}

impl Output {
    /// Whether it has an entry for each unique id. It is allocated before their number is known, with one for each id.
    pub fn goes_by_unique_id(self) -> bool {
        matches!(self, Self::Unique | Self::Counts | Self::Features)
    }
}

/// Gives the address of a new, contiguous output of this type and shape. An operator asks only once the GPU has
/// something to do meanwhile, if it can.
pub type Allocate<'a> = &'a mut dyn FnMut(Output, Element, &[usize]) -> Result<u64>;

/// The arrays that were allocated for a call.
pub struct Made<T>(pub Vec<(Output, T)>);

impl<T> Default for Made<T> {
    fn default() -> Self {
        Self(Vec::with_capacity(8))
    }
}

impl<T> Made<T> {
    /// An output that the operator makes only on request.
    pub fn optional(&mut self, name: Output) -> Option<T> {
        self.0.iter().position(|made| made.0 == name).map(|place| self.0.swap_remove(place).1)
    }

    /// An output that the operator makes whenever it succeeds.
    pub fn take(&mut self, name: Output) -> T {
        self.optional(name).expect("the operator allocated it")
    }
}
