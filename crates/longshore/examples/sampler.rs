//! Stretching a row of two pixels to four.

use bytemuck::{Pod, Zeroable};
use longshore::{Device, Filter, Kernel, Launch, Result, Sampler, SamplerHandle, SamplerOptions, Source, Stream};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    image: SamplerHandle,
    out: u64,
    count: u64,
}

const SOURCE: &str = "
    struct Args { ls::Sampler image; float* out; u64 count; };

    LS_KERNEL(stretch, Args, 256) {
      for (u64 i = ls::grid_thread(); i < args.count; i += ls::grid_threads())
        args.out[i] = ls::sample(args.image, (i + 0.5f) / args.count);
    }";

pub(crate) fn main() -> Result<()> {
    let gpu: Device = "gpu".parse()?;
    let (stream, out) = (Stream::new(gpu)?, gpu.allocate(4 * size_of::<f32>())?);
    let kernel = Kernel::compile(gpu, &Source::new("stretch", SOURCE).with_samplers())?;
    let sampler = Sampler::new(&stream, &[0.0, 8.0], 2, SamplerOptions::default().filter(Filter::Linear))?;

    let arguments = Args { image: sampler.handle(), out: out.address_on(gpu)?, count: 4 };
    // SAFETY: the kernel writes `count` floats, and `out` has that many.
    unsafe { kernel.launch(&stream, Launch::over(4, 256), &arguments) }?;
    let values = stream.read::<f32>(&out)?;
    println!("{values:?}, {}", if sampler.uses_hardware() { "by the texture hardware" } else { "computed" });
    assert_eq!(values, [0.0, 2.0, 6.0, 8.0]);
    Ok(())
}
