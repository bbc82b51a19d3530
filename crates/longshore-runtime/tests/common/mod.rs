//! What the runtime's tests share.

#![allow(dead_code, reason = "each test file uses a part")]

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{ArgumentHint, Buffer, Device, Kernel, Launch, Result, Source, Stream};
use longshore_testing::on_device;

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
