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
    /// The result of `expand` or `sum_rows`.
    Rows,
    /// Working memory, which the caller may reuse once the stream has passed the call.
    Scratch,
    /// The same, in place of a workspace that the driver has refused. The caller may have a pool that holds all the
    /// free memory. If it refuses too, the error is the driver's.
    Workspace,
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

/// Where arrays in working memory start.
const ALIGNMENT: usize = 256;

/// The address of this much working memory.
pub(crate) fn working_memory(allocate: Allocate, name: Output, bytes: usize) -> Result<u64> {
    let address = allocate(name, Element::I64, &[(bytes + ALIGNMENT).div_ceil(8)])?;
    Ok(address.next_multiple_of(ALIGNMENT as u64))
}

/// Hands out aligned addresses, one array after another.
pub(crate) struct Arena(pub u64);

impl Arena {
    pub fn take(&mut self, entries: usize, entry_bytes: usize) -> u64 {
        let address = self.0;
        self.0 += (entries * entry_bytes).next_multiple_of(ALIGNMENT) as u64;
        address
    }
}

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
