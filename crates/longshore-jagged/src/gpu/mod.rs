//! What the operators share on a GPU.

mod step;
pub mod workspace;

pub(crate) use step::{Step, step, type_name, variant};
pub use workspace::Workspace;
