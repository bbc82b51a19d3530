//! The operators on a GPU. `kernels/unique.cuh` outlines the method.

mod args;
mod kernels;
mod layout;
mod sizes;
mod unique;
mod weights;
mod workspace;

pub(crate) use sizes::hash_size_cumsum;
pub(crate) use unique::{reserve, unique_indices};
pub(crate) use weights::acc_weights_and_counts;
pub use workspace::Workspace;
