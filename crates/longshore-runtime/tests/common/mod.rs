//! What the runtime's tests share.

#![allow(dead_code, reason = "each test file uses a part")]

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{ArgumentHint, Buffer, Device, Kernel, Launch, Platform, Result, Source, Stream, Vendor};
use longshore_testing::on_device;

pub fn is_hip_5(gpu: Device) -> bool {
    gpu.properties().vendor == Some(Vendor::Amd) && Platform::get(Vendor::Amd).unwrap().version().major == 5
}

/// A function of `gpu`'s driver, to do what another library in the process might.
///
/// # Safety
/// `F` is its type.
pub unsafe fn driver_function<F: Copy>(gpu: Device, on_cuda: &str, on_hip: &str) -> F {
    let vendor = gpu.properties().vendor.unwrap();
    let name = if vendor == Vendor::Nvidia { on_cuda } else { on_hip };
    // SAFETY: the runtime keeps the library loaded, and the caller vouches for the type.
    unsafe { *libloading::Library::new(Platform::get(vendor).unwrap().library()).unwrap().get(name).unwrap() }
}

/// Arguments of exactly `BYTES` bytes: where to leave a checksum, and then what to sum.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bytes<const BYTES: usize>([u8; BYTES]);

/// A kernel that shows which arguments it got.
pub struct Checksum<const BYTES: usize>(Kernel<Bytes<BYTES>>);

impl<const BYTES: usize> Checksum<BYTES> {
    pub fn source() -> Source {
        let text = "struct Args { u8 bytes[LS_ARGUMENT_BYTES]; };
            LS_KERNEL(checksum, Args, 64) {
              u64 out = 0, sum = 0;
              for (u32 i = 0; i < 8; i++) out |= u64(args.bytes[i]) << 8 * i;
              for (u32 i = 8 + threadIdx.x; i < sizeof(Args); i += blockDim.x) sum += u64(args.bytes[i]) * i;
              atomicAdd((u64*)out, sum * 4 + (threadIdx.x == 0) * LS_ARGUMENT_PATH);
            }";
        Source::new("checksum", text)
    }

    pub fn new(gpu: Device) -> Result<Self> {
        Kernel::compile(gpu, &Self::source()).map(Self)
    }

    /// Adds the checksum of random bytes to word `n` of `out`, and returns that checksum. The two
    /// bits below it say how the arguments travelled.
    pub fn launch(&self, stream: &Stream, hint: ArgumentHint, out: &Buffer, n: usize) -> Result<u64> {
        let mut arguments = bytemuck::zeroed_box::<Bytes<BYTES>>();
        let address = out.slice(n * 8, 8)?.address_on(stream.device())?;
        fastrand::Rng::with_seed(address).fill(&mut arguments.0);
        arguments.0[..8].copy_from_slice(&address.to_le_bytes());
        // SAFETY: the kernel writes one word of `out`.
        unsafe { self.0.launch(stream, Launch::new(1, 64).arguments(hint), &arguments) }?;
        Ok((8..BYTES).map(|i| u64::from(arguments.0[i]) * i as u64).sum())
    }
}

pub fn zeros(stream: &Stream, words: usize) -> Buffer {
    on_device(stream, &vec![0u64; words])
}

pub fn checksums(stream: &Stream, out: &Buffer) -> Vec<u64> {
    stream.read::<u64>(out).unwrap().into_iter().map(|word| word / 4).collect()
}

/// A captured graph, ready to replay.
pub struct Graph(usize);

impl Graph {
    /// Captures what `work` queues, in the mode that forbids the most.
    pub fn capture(stream: &Stream, work: impl FnOnce()) -> Self {
        type Begin = extern "C" fn(usize, c_int) -> c_int;
        type End = extern "C" fn(usize, &mut usize) -> c_int;
        type Instantiate = extern "C" fn(&mut usize, usize, u64) -> c_int;
        let (gpu, mut graph, mut ready) = (stream.device(), 0, 0);
        // SAFETY: these are the types in the vendors' headers.
        let (begin, end, instantiate): (Begin, End, Instantiate) = unsafe {
            (
                driver_function(gpu, "cuStreamBeginCapture_v2", "hipStreamBeginCapture"),
                driver_function(gpu, "cuStreamEndCapture", "hipStreamEndCapture"),
                driver_function(gpu, "cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"),
            )
        };
        assert_eq!(begin(stream.as_raw(), 0), 0);
        work();
        assert_eq!(end(stream.as_raw(), &mut graph), 0, "the capture was spoiled");
        assert_eq!(instantiate(&mut ready, graph, 0), 0);
        Self(ready)
    }

    pub fn replay(&self, stream: &Stream) {
        // SAFETY: this is the type in the vendors' headers.
        let launch: extern "C" fn(usize, usize) -> c_int =
            unsafe { driver_function(stream.device(), "cuGraphLaunch", "hipGraphLaunch") };
        assert_eq!(launch(self.0, stream.as_raw()), 0);
    }
}
