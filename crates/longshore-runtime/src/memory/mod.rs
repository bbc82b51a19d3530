//! Memory of every kind, behind one handle.

mod allocate;
mod buffer;
mod mapping;
mod pointer;
mod register;
mod scratch;
mod segment;
mod shared;

pub use allocate::allocate_without_waiting;
pub use buffer::{Buffer, Piece, pieces};
pub(crate) use mapping::total_bytes;
pub use mapping::{available_bytes, check_fits};
pub use pointer::Pointer;
pub use register::{ONE_PIECE, registered};
pub use scratch::{pinned_scratch, scratch};
pub use shared::Shared;
