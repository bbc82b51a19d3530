//! Kernels: compiled at run time, cached on disk, and launched by one rule.

mod arguments;
mod cache;
mod geometry;
mod launch;
mod layout;
mod module;
mod portability;
mod source;
mod staging;
mod words;

pub use arguments::ArgumentHint;
pub(crate) use cache::hex;
pub use geometry::GridPolicy;
pub use launch::{Kernel, Launch, UntypedKernel};
pub use layout::{Field, FieldKind, Layout, Scalar};
pub use source::Source;
pub(crate) use staging::Block as ArgumentBlock;
