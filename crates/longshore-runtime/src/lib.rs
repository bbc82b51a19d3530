//! A small, safe GPU runtime that hides what differs between vendors and driver versions.
//!
//! # Design
//!
//! - **Nothing starts by itself.** A vendor's libraries are loaded when one of its devices is first
//!   asked for. The CPU is a [`Device`] too, whose streams do their work at once.
//! - **Memory is bytes behind shared handles.** A [`Buffer`] is cheap to clone and never lends a Rust
//!   reference to its contents. Ordering the work of several streams or threads on one buffer is the
//!   caller's job. A race leaves a mix of the bytes that were written, and does nothing worse.
//! - **Queued work keeps its memory.** Safe calls hold their buffers until the stream has passed
//!   them, and never wait for the GPU to do so. [`Kernel::launch`] is unsafe: only the caller knows
//!   what a kernel touches.
//! - **A graph capture stays whole.** Whatever is dropped, allocated or asked meanwhile, on any thread, only
//!   [`Device::synchronize`] can spoil it.
//! - **The caller's device stays as it was.** Each call selects its device on the calling thread
//!   and puts the earlier one back.
//! - **Decisions are pure functions** of a device's [`Properties`], so each vendor's rules are
//!   tested on any machine.

mod batch;
mod copy;
mod device;
mod error;
mod event;
mod fork;
mod interrupt;
mod kernel;
mod memory;
mod parallel;
mod platform;
mod racy;
mod release;
mod retire;
mod sampler;
mod settings;
mod stream;
mod vectors;

pub use device::{Device, Properties};
pub use error::{Error, Result};
pub use event::{Event, EventOptions};
pub use kernel::{ArgumentHint, GridPolicy, Kernel, Launch, Source};
pub use longshore_driver::{Addressing, Coherence, Filter, MemoryKind, Scope, Vendor, Version};
pub use memory::{Buffer, Pointer};
pub use platform::{CompilerInfo, Platform};
pub use sampler::{Sampler, SamplerHandle, SamplerOptions};
pub use stream::Stream;

/// What Longshore's own operators and bindings need beyond the public interface. It may change in
/// any release.
#[doc(hidden)]
pub mod internal {
    pub use longshore_driver::add_search_folder;

    pub use crate::batch::{CopyBatch, CopyRange, Repeat};
    pub use crate::copy::{copy_range, fill, upload, upload_to};
    pub use crate::device::state;
    pub use crate::fork::check_not_forked;
    pub use crate::kernel::{Field, FieldKind, Layout, Scalar, UntypedKernel};
    pub use crate::memory::{
        ONE_PIECE, Piece, Shared, allocate_without_waiting, available_bytes, check_fits, pieces, pinned_scratch,
        registered, scratch,
    };
    pub use crate::parallel::parallel;
    pub use crate::platform::running_platforms;
    pub use crate::release::before_host_reads;
    pub use crate::retire::{release_finished, settle};
    pub use crate::settings::setting;

    pub mod interrupt {
        pub use crate::interrupt::*;
    }

    pub mod racy {
        pub use crate::racy::*;
    }

    pub mod vectors {
        pub use crate::vectors::*;
    }
}
