//! Moves rows of many buffers between GPU and host: an LLM's KV cache, above all.
//!
//! # Design
//!
//! Each module uses only those above it in this table.
//!
//! | module | its job |
//! |---|---|
//! | `error` | why a transfer was refused, or failed |
//! | `describe` | where [`Rows`] lie, which [`Indices`] move, and a pool's format |
//! | `plan` | every choice: a pure function from facts and a request to a list of steps |
//! | `codec` | a folder for each way of keeping rows, with its sizes, kernels and CPU twin |
//! | `route` | two sets of rows paired up and checked once, for any number of transfers |
//! | `transfer` | a [`Transfer`] under way, and how its failure reaches the caller |
//! | `execute` | runs steps on a GPU or on the CPU, and chooses nothing |
//! | `dispatch` | checks a call, plans it and has it executed |
//! | `copy` | [`copy_rows`], which makes a route for one call |
//! | `pool` | a [`HostPool`]: a format, over host memory, with a route each way to a cache |
//!
//! A call on a GPU never waits for it. The [`Transfer`] that comes back tells how it went.

mod codec;
mod copy;
mod describe;
mod dispatch;
mod error;
mod execute;
mod plan;
mod pool;
mod route;
mod transfer;

pub use copy::{copy_rows, copy_rows_with_quota};
pub use describe::{Codec, Index, Indices, Layout, RowLayout, Rows};
pub use plan::Carrier;
pub use pool::{HostPool, PageFormat, PoolOptions};
pub use transfer::Transfer;
