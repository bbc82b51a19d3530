//! One kernel, whose arguments travel by value, through constant memory and through global memory.

use bytemuck::{Pod, Zeroable};
use longshore::{ArgumentHint, Device, Kernel, Launch, Result, Source, Stream};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    out: u64,
    count: u64,
    coefficients: [f32; 4],
}

const SOURCE: &str = "
    struct Args { float* out; u64 count; float coefficients[4]; };

    LS_KERNEL(polynomial, Args, 256) {
      for (u64 i = ls::grid_thread(); i < args.count; i += ls::grid_threads()) {
        float value = 0;
        for (float coefficient : args.coefficients) value = value * i + coefficient;
        args.out[i] = value;
      }
    }";

pub(crate) fn main() -> Result<()> {
    let gpu: Device = "gpu".parse()?;
    let (stream, out) = (Stream::new(gpu)?, gpu.allocate(4 * size_of::<f32>())?);
    let kernel = Kernel::compile(gpu, &Source::new("polynomial", SOURCE))?;

    for (hint, constant) in [(ArgumentHint::None, 1.0), (ArgumentHint::Heavy, 2.0), (ArgumentHint::ForceGlobal, 3.0)] {
        let arguments = Args { out: out.address_on(gpu)?, count: 4, coefficients: [1.0, 0.0, 0.0, constant] };
        // SAFETY: the kernel writes `count` floats, and `out` has that many.
        unsafe { kernel.launch(&stream, Launch::over(4, 256).arguments(hint), &arguments) }?;
        let values = stream.read::<f32>(&out)?;
        println!("{hint:?}: {values:?}");
        assert_eq!(values, [0.0, 1.0, 8.0, 27.0].map(|cube| cube + constant));
    }
    Ok(())
}
