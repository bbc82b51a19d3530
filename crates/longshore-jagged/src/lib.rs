//! Drops repeated ids from a jagged batch, with the results of FBGEMM's operators.
//!
//! After the lookup, [`expand()`] gives each id its row again, and [`sum_rows()`] is its gradient.
//!
//! ```
//! use longshore_jagged::{Array, Options, Tables, unique_indices};
//! use longshore_runtime::{Device, Stream};
//!
//! let stream = Stream::new(Device::default())?;
//! let array = |values: &[i64]| Array::from_slice(&stream, values);
//!
//! // Features 0 and 1 share a table of 10 rows, and feature 2 has one of 5. Each has two samples.
//! let tables = Tables { hash_size_cumsum: array(&[0, 0, 10, 15])?, hash_size_offsets: array(&[0, 2, 2, 3])? };
//! let offsets = array(&[0, 2, 3, 5, 6, 6, 8])?;
//! let indices = array(&[7, 3, 7, 3, 9, 1, 4, 4])?;
//!
//! let found = unique_indices(&stream, &tables, &offsets, &indices, Options::default())?;
//! assert_eq!(found.unique.to_vec::<i64>(&stream)?, [1, 3, 7, 9, 4]);
//! assert_eq!(found.reverse.to_vec::<i64>(&stream)?, [2, 1, 2, 1, 3, 0, 4, 4]);
//! # Ok::<(), longshore_runtime::Error>(())
//! ```
//!
//! # Design
//!
//! - **Ids are ranked, not sorted.** A table that fits gets a bit for each row, and an id's place is
//!   the number of bits set before its own. Other ids go through a hash table, and only the unique
//!   ones are sorted.
//! - **The GPU chooses the method**, table by table, at every call. The host never reads the tables,
//!   and remembers nothing about them.
//! - **The host waits only for the count**, which a kernel writes to pinned memory before the
//!   outputs are written. [`Deduplicator::enqueue`] does not wait at all.
//! - **Rows are summed without atomics.** The ids' positions are sorted by row, and each thread adds up an
//!   equal share. So hot ids cost nothing extra, and every run gives the same bits.
//! - **Kernels check what they read.** Bad input becomes an error, never a stray access. What was
//!   checked stays so, because safe code cannot change an [`Array`].

mod array;
mod batch;
mod call;
mod cpu;
mod expand;
mod fault;
mod gpu;
mod output;
mod rows;
mod sizes;
mod sum_rows;
mod unique;
mod weights;

pub use array::{Array, Element, Scalar};
pub use batch::Tables;
pub use expand::expand;
pub use sizes::hash_size_cumsum;
pub use sum_rows::sum_rows;
pub use unique::{Deduplicator, Enqueued, Options, Unique, unique_indices, unique_indices_with_batch_sizes};
pub use weights::acc_weights_and_counts;

/// The operators on borrowed memory, for bindings that allocate their own outputs. It may change in
/// any release.
///
/// # Safety
/// Every view, and all that `allocate` returns, is aligned memory of the stream's device that stays
/// valid until the stream has passed the call, even if it fails. Until then nothing else writes
/// it, and outputs overlap nothing.
#[doc(hidden)]
pub mod internal {
    pub use crate::array::View;
    pub use crate::batch::Argument;
    pub use crate::expand::raw as expand;
    pub use crate::fault::{STATUS_WORDS, read_status};
    pub use crate::gpu::Workspace;
    pub use crate::output::{Allocate, Made, Output};
    pub use crate::rows::Rows;
    pub use crate::sizes::raw as hash_size_cumsum;
    pub use crate::sum_rows::raw as sum_rows;
    pub use crate::unique::raw::{UniqueInputs, Verdict, reserve, unique_indices};
    pub use crate::weights::raw as acc_weights_and_counts;
}
