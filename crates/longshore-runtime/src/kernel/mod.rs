//! Kernels: compiled at run time, cached on disk, and launched by one rule.

mod arguments;
mod cache;
mod geometry;
mod launch;
mod module;
mod source;
mod staging;

pub use arguments::ArgumentHint;
pub(crate) use cache::hex;
pub use geometry::GridPolicy;
pub use launch::{Kernel, Launch};
pub use source::Source;
pub(crate) use staging::Block as ArgumentBlock;
