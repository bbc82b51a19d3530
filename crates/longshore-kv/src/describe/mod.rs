//! What is moved: rows, lists of slots, and a pool's format. Nothing here moves or chooses anything.

mod code;
mod format;
mod indices;
mod rows;
mod sides;
mod strand;
mod strip;
mod values;

pub use code::Codec;
pub(crate) use code::{Cell, Code, Span, Tiling};
pub use format::Layout;
pub(crate) use format::{BANDS, Format, RowFormat, even_parts};
pub use indices::{Index, Indices};
pub(crate) use indices::{Resolved, Spacing};
pub use rows::{RowLayout, Rows};
pub(crate) use sides::{Direction, Sides};
pub(crate) use strand::{Place, Strand, strands};
pub(crate) use strip::Strip;
pub(crate) use values::{Field, Float};

/// The size of a GPU's reads over the link. Reads that straddle two cost far more.
pub(crate) const LINE_BYTES: u64 = 256;
