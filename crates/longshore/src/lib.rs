//! Longshore moves and prepares data for NVIDIA and AMD GPUs, from one build.
//!
//! The crate's root is the runtime: [`Device`], [`Stream`], [`Buffer`] and [`Kernel`]. Drivers and
//! compilers are loaded at run time, so building needs no toolkit, and with no GPU the operators run
//! on the CPU.
//!
//! ```
//! use longshore::kv::{HostPool, PoolOptions, Rows};
//! use longshore::{Device, Stream};
//!
//! let device = Device::default();
//! let stream = Stream::new(device)?;
//!
//! // A cache of one layer, with four slots of two bytes.
//! let cache = device.allocate(8)?;
//! stream.write(&cache, b"abcdefgh")?;
//! let pool = HostPool::new(&[[Rows::dense(cache.clone(), 2)?]], &PoolOptions::new(100))?;
//!
//! pool.save(&[0, 1], &[70, 7], &stream)?;
//! pool.load(&[3, 2], &[70, 7], &stream)?.synchronize()?;
//! assert_eq!(stream.read::<u8>(&cache)?, b"abcdcdab");
//! # Ok::<(), longshore::Error>(())
//! ```

#[cfg(feature = "command")]
#[doc(hidden)]
pub mod command;

#[doc(inline)]
pub use longshore_jagged as jagged;
#[doc(inline)]
pub use longshore_kv as kv;
pub use longshore_runtime::{
    Addressing, ArgumentHint, Buffer, Coherence, CompilerInfo, Device, Error, Event, EventOptions, Filter, GridPolicy,
    Kernel, Launch, MemoryKind, Platform, Pointer, Properties, Result, Sampler, SamplerHandle, SamplerOptions, Scope,
    Source, Stream, Vendor, Version,
};

/// This release's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
