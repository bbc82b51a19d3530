//! What the operators share on a GPU.

mod step;
mod strays;
pub mod workspace;

pub(crate) use step::{Step, step, type_name, variant};
pub(crate) use strays::strays;
pub use workspace::Workspace;
