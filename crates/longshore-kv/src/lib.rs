//! Moves rows of many buffers between GPU and host: an LLM's KV cache, above all.
//!
//! # Design
//!
//! - [`Rows`] is the one description of where rows lie. Every engine's layout is a case of it.
//! - Pairing two sets of rows gives a *route*: flat *strands*, checked once. [`HostPool`] keeps one
//!   for each direction; [`copy_rows`] makes one for the call.
//! - The *planner* is pure. It groups layers into launches, and picks between the kernel and the
//!   copy engine.
//! - One kernel serves every direction, layout and width, within a quota of blocks. Two more pack
//!   and unpack bf16 on its way.
//! - A call on a GPU never waits for it. The [`Transfer`] that comes back tells how it went.

mod copy;
mod cpu;
mod gpu;
mod indices;
mod packing;
mod plan;
mod pool;
mod pool_layout;
mod pool_name;
mod route;
mod rows;
mod strand;
mod transfer;

pub use copy::{copy_rows, copy_rows_with_quota};
pub use indices::{Index, Indices};
pub use pool::{HostPool, PoolOptions};
pub use pool_layout::Layout;
pub use rows::{RowLayout, Rows};
pub use transfer::Transfer;
