//! A kernel that runs on either vendor's GPU.

use longshore::{Device, Kernel, Launch, Result, Source, Stream};

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Args {
    out: u64,
    count: u64,
}

const SOURCE: &str = "
    struct Args { u64* out; u64 count; };
    LS_KERNEL(squares, Args, 256) {
      for (u64 i = ls::grid_thread(); i < args.count; i += ls::grid_threads()) args.out[i] = i * i;
    }";

/// Squares a thousand numbers on the first GPU.
pub fn main() -> Result<()> {
    let gpu: Device = "gpu".parse()?;
    let (stream, out) = (Stream::new(gpu)?, gpu.allocate(8 * 1000)?);
    let kernel = Kernel::compile(gpu, &Source::new("squares", SOURCE))?;
    // SAFETY: the kernel writes `count` words, and `out` has that many.
    unsafe { kernel.launch(&stream, Launch::over(1000, 256), &Args { out: out.address_on(gpu)?, count: 1000 }) }?;
    assert_eq!(stream.read::<u64>(&out)?[999], 999 * 999);
    Ok(())
}
