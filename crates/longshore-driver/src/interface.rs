//! What every back end offers.

use std::ffi::{CStr, c_void};
use std::path::{Path, PathBuf};

use crate::*;

/// A vendor's driver.
///
/// # Safety
///
/// Every unsafe method has the same conditions: its handles are alive and come from this driver,
/// the device that owns them is current on this thread, and the memory that it names is valid until
/// the call, or the work that the call queues, has ended.
#[allow(missing_docs, clippy::missing_safety_doc)]
pub trait Driver: Textures + Send + Sync {
    fn version(&self) -> Version;
    fn library(&self) -> &Path;
    /// At least 1: a driver with no device does not load.
    fn device_count(&self) -> u32;
    fn device_info(&self, ordinal: u32) -> Result<DeviceInfo>;

    /// The context that torch uses for this device. It is never released.
    fn context(&self, ordinal: u32) -> Result<RawContext>;
    /// Whether that context exists already, so that [`Self::context`] takes no memory.
    fn has_context(&self, ordinal: u32) -> Result<bool>;
    /// `None` on a thread that has never chosen a device.
    fn current_context(&self) -> Result<Option<RawContext>>;
    unsafe fn set_context(&self, context: Option<RawContext>) -> Result<()>;
    unsafe fn synchronize_device(&self) -> Result<()>;

    unsafe fn allocate(&self, bytes: usize) -> Result<u64>;
    unsafe fn allocate_managed(&self, bytes: usize) -> Result<u64>;
    /// Frees device or managed memory.
    unsafe fn free(&self, address: u64) -> Result<()>;
    unsafe fn allocate_pinned(&self, bytes: usize, coherence: Coherence) -> Result<u64>;
    unsafe fn free_pinned(&self, address: u64) -> Result<()>;
    unsafe fn register(&self, address: u64, bytes: usize) -> Result<()>;
    unsafe fn unregister(&self, address: u64) -> Result<()>;
    /// Where the current device sees this pinned host address.
    unsafe fn device_address(&self, address: u64) -> Result<u64>;
    /// Where the allocation or registration that holds this pinned host address ends, if the driver can tell.
    fn pinned_end(&self, address: u64) -> Option<u64>;
    /// Never reads through `address`, so any value will do. It needs no current device.
    fn pointer(&self, address: u64) -> Result<RawPointer>;

    /// A stream that does not wait for the legacy default stream.
    unsafe fn create_stream(&self) -> Result<RawStream>;
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()>;
    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool>;
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool>;
    /// Sets which calls a graph capture forbids on this thread, and returns the mode before.
    unsafe fn swap_capture_mode(&self, mode: CaptureMode) -> Result<CaptureMode>;
    unsafe fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()>;

    unsafe fn create_event(&self, timed: bool, scope: Scope) -> Result<RawEvent>;
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;
    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()>;
    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool>;
    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()>;
    unsafe fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Result<f32>;

    unsafe fn copy(&self, copy: RawCopy, stream: RawStream) -> Result<()>;
    /// As [`Self::copy`] from pinned to device memory, which spares the driver finding that out.
    unsafe fn copy_to_device(&self, copy: RawCopy, stream: RawStream) -> Result<()>;
    /// Copies that may run in any order among themselves. Host memory is pinned, and has the same address on the device.
    unsafe fn copy_batch(&self, copies: &[RawCopy], stream: RawStream) -> Result<()>;
    /// Whether [`Self::copy_batch`] is one call of the driver, and so far cheaper than its copies one by one.
    fn batches_copies(&self) -> bool;
    unsafe fn copy_strided(&self, copy: RawStridedCopy, stream: RawStream) -> Result<()>;
    unsafe fn fill(&self, address: u64, byte: u8, bytes: usize, stream: RawStream) -> Result<()>;

    unsafe fn load_module(&self, code: &[u8]) -> Result<RawModule>;
    unsafe fn unload_module(&self, module: RawModule) -> Result<()>;
    unsafe fn function(&self, module: RawModule, name: &CStr) -> Result<RawFunction>;
    /// The device address of a module's variable.
    unsafe fn variable(&self, module: RawModule, name: &CStr) -> Result<u64>;
    /// The largest block that `function` can be launched with.
    unsafe fn max_threads(&self, function: RawFunction) -> Result<u32>;
    /// The shared memory that `function` declares with a size.
    unsafe fn static_shared_bytes(&self, function: RawFunction) -> Result<u32>;
    /// Lets `function` be launched with up to `bytes` of dynamic shared memory.
    unsafe fn allow_shared_bytes(&self, function: RawFunction, bytes: u32) -> Result<()>;
    /// `parameter` points at the kernel's one parameter, if it has one, and is read before this returns.
    unsafe fn launch(
        &self,
        function: RawFunction,
        grid: RawGrid,
        parameter: *const c_void,
        stream: RawStream,
    ) -> Result<()>;
}

/// A driver's texture hardware, for images of one `f32` a pixel. The conditions are those of [`Driver`].
///
/// Images are the drivers' opaque arrays: over pitched memory, HIP refuses filtering and wrapping.
#[allow(missing_docs, clippy::missing_safety_doc)]
pub trait Textures {
    /// Width and height; zeros where there is no such hardware.
    fn largest_image(&self, ordinal: u32) -> Result<[usize; 2]>;
    unsafe fn create_image(&self, size: [usize; 2]) -> Result<u64>;
    /// `pixels` is the host address of whole rows with no padding.
    unsafe fn write_image(&self, image: u64, size: [usize; 2], pixels: u64, stream: RawStream) -> Result<()>;
    unsafe fn destroy_image(&self, image: u64) -> Result<()>;
    /// It takes coordinates from 0 to 1. `None` where the hardware cannot read an image this way.
    unsafe fn create_texture(&self, image: u64, filter: Filter, addressing: Addressing) -> Result<Option<u64>>;
    unsafe fn destroy_texture(&self, texture: u64) -> Result<()>;
}

/// A vendor's run-time compiler.
pub trait Compiler: Send + Sync {
    /// Its name and version, for people.
    fn name(&self) -> &str;
    /// The file that it was loaded from.
    fn library(&self) -> &Path;
    /// The files on which its output depends.
    fn files(&self) -> Vec<PathBuf> {
        vec![self.library().into()]
    }
    /// The options that it compiles with for `architecture`.
    fn options(&self, architecture: &str) -> Vec<String>;
    /// An error unless it can compile for `architecture`.
    fn check_architecture(&self, architecture: &str) -> Result<()>;
    /// Machine code for [`Driver::load_module`].
    fn compile(&self, program: Program<'_>, architecture: &str) -> Result<Vec<u8>>;
}
