//! The plain data that crosses the interface.

use std::ffi::CStr;
use std::fmt;

/// Who made a GPU, and so which driver runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// CUDA.
    Nvidia,
    /// HIP.
    Amd,
}

impl Vendor {
    /// Every vendor, in the order in which they are tried.
    pub const ALL: &[Self] = &[Self::Nvidia, Self::Amd];
}

/// The name of the vendor's platform: `cuda` or `hip`.
impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nvidia => "cuda",
            Self::Amd => "hip",
        })
    }
}

/// A version of CUDA or HIP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The 12 of 12.8.
    pub major: u32,
    /// The 8 of 12.8.
    pub minor: u32,
}

impl Version {
    /// `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub usize);
    )*};
}

handles! {
    /// A `CUstream` or `hipStream_t`.
    RawStream,
    /// A `CUevent` or `hipEvent_t`.
    RawEvent,
    /// A `CUmodule` or `hipModule_t`.
    RawModule,
    /// A `CUfunction` or `hipFunction_t`.
    RawFunction,
    /// What selects a device on a thread: a `CUcontext`, or a HIP ordinal.
    RawContext
}

/// What a driver says of one GPU.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct DeviceInfo {
    pub name: String,
    /// As the compiler wants it: `sm_90`, `gfx942:sramecc+:xnack-`.
    pub architecture: String,
    pub pci_address: String,
    pub memory_bytes: u64,
    pub multiprocessors: u32,
    pub wave_size: u32,
    /// The most that a block can have, with [`Driver::allow_shared_bytes`](crate::Driver::allow_shared_bytes).
    pub shared_bytes: u32,
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct RawGrid {
    pub blocks: u32,
    pub threads: u32,
    /// Each block's dynamic shared memory.
    pub shared_bytes: u32,
}

/// Which memory an address lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory, which no GPU can reach; also an address that nobody knows.
    Host,
    /// Page-locked host memory that a GPU can reach.
    Pinned,
    /// One GPU's own memory.
    Device,
    /// Memory that the driver moves between host and GPUs on demand.
    Managed,
}

/// `host`, `pinned`, `device` or `managed`.
impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Host => "host",
            Self::Pinned => "pinned",
            Self::Device => "device",
            Self::Managed => "managed",
        })
    }
}

/// What a driver knows of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawPointer {
    /// The memory that it lies in.
    pub kind: MemoryKind,
    /// The owner of device memory.
    pub ordinal: Option<u32>,
    /// The same byte as the current device sees it.
    pub device_address: Option<u64>,
}

impl RawPointer {
    /// An address that the driver does not know.
    pub const HOST: Self = Self { kind: MemoryKind::Host, ordinal: None, device_address: None };
}

/// Who is sure to see a stream's writes once an event recorded after them has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Later work on the same GPU, and the host for coherent memory. The cheaper one on AMD.
    Device,
    /// Everyone: the host, for any memory, and other GPUs.
    System,
}

/// When the host sees what a GPU writes to pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coherence {
    /// Once the work that wrote it has ended, whatever the scope of the event that says so.
    Coherent,
    /// After a release to [`Scope::System`]: the GPU may cache it. NVIDIA has no such memory.
    NonCoherent,
}

/// What a sampler gives between the centres of pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Filter {
    /// The pixel that the point lies in.
    #[default]
    Nearest = 0,
    /// A blend of the pixels around the point.
    Linear = 1,
}

/// What a sampler finds outside its image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Addressing {
    /// The image again.
    Wrap = 0,
    /// The nearest pixel of the edge.
    #[default]
    Clamp = 1,
    /// The image again, flipped each time.
    Mirror = 2,
    /// Zero.
    Border = 3,
}

/// One copy for the copy engine. Host memory goes by its host address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct RawCopy {
    pub dst: u64,
    pub src: u64,
    pub bytes: usize,
}

/// `rows` copies like `first`, each a pitch further on each side. A pitch is from a row's bytes to `i32::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct RawStridedCopy {
    pub first: RawCopy,
    pub rows: usize,
    pub dst_pitch: usize,
    pub src_pitch: usize,
}

/// A source to compile.
#[derive(Clone, Copy, Debug)]
pub struct Program<'a> {
    /// The file name in diagnostics.
    pub name: &'a CStr,
    /// The text.
    pub source: &'a CStr,
    /// The name and text of each file that it may include.
    pub headers: &'a [(&'a CStr, &'a CStr)],
    /// They follow the compiler's own.
    pub options: &'a [String],
}

/// A `CUstreamCaptureMode` or `hipStreamCaptureMode`; the vendors number them alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct CaptureMode(pub i32);

impl CaptureMode {
    /// A capture on another stream forbids nothing.
    pub const RELAXED: Self = Self(2);
}
