//! What the runtime adds to the driver's own calls, on the first GPU.
//!
//!     cargo bench -p longshore-runtime --bench overhead [-- ROUNDS]
//!
//! The sides take turns, and each figure is the median of the rounds.

mod raw;

use std::hint::black_box;
use std::time::Instant;

use longshore_runtime::{ArgumentHint, Buffer, Device, Kernel, Launch, Platform, Result, Source, Stream};
use raw::Raw;

/// Few enough for the driver's queue, so that a launch never waits for the GPU.
const BURST: u64 = 500;
/// Enough for the queue to fill, so that the GPU's side counts too.
const STREAM: u64 = 2000;

/// The first word is the address of a sum, to which the kernel adds the last.
const KERNEL: &str = "
    struct Words { u64 at[WORDS]; };
    #if INDIRECT
    typedef const Words* Address;
    LS_KERNEL(add, Address, 1) { *(u64*)args->at[0] += args->at[WORDS - 1]; }
    #else
    LS_KERNEL(add, Words, 1) { *(u64*)args.at[0] += args.at[WORDS - 1]; }
    #endif";

fn source(words: usize, indirect: bool) -> Source {
    Source::new("add", KERNEL).define("WORDS", words).define("INDIRECT", u8::from(indirect))
}

struct Bench {
    gpu: Device,
    raw: Raw,
    stream: Stream,
    sum: Buffer,
    rounds: u64,
}

fn main() -> Result<()> {
    let rounds = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(21);
    let gpu: Device = "gpu".parse()?;
    let platform = Platform::get(gpu.properties().vendor.expect("a GPU"))?;
    let bench = Bench { gpu, raw: Raw::new(platform), stream: Stream::new(gpu)?, sum: gpu.allocate(8)?, rounds };
    println!("{}, {} {}; microseconds a call", gpu.properties().name, platform.vendor(), platform.version());

    println!("\n{:<36}{:>10}{:>11}{:>10}", "", "driver", "longshore", "added");
    bench.by_value::<2>()?;
    bench.by_value::<63>()?;
    bench.pointers()?;
    println!("\n{:<36}{:>10}{:>11}{:>10}", "", "waiting", "longshore", "speed-up");
    bench.through_global_memory::<8>()?;
    bench.through_global_memory::<512>()?;
    bench.through_global_memory::<4096>()?;
    bench.through_global_memory::<16_384>()
}

impl Bench {
    /// The host's time for a launch.
    fn by_value<const WORDS: usize>(&self) -> Result<()> {
        let kernel = Kernel::compile(self.gpu, &source(WORDS, false))?;
        let function = self.raw_function::<[u64; WORDS]>(&source(WORDS, false))?;
        let (arguments, stream) = (self.arguments::<WORDS>()?, self.stream.as_raw());
        let time = |launch: &dyn Fn()| {
            let each = time_each(BURST, |_| launch());
            self.stream.synchronize().unwrap();
            each
        };
        // SAFETY: the kernel touches only the sum.
        let driver = || unsafe { self.raw.launch(function, stream, &arguments) };
        // SAFETY: as above.
        let ours = || unsafe { kernel.launch(&self.stream, Launch::new(1, 1), &arguments) }.unwrap();
        let [driver, ours] = self.medians([&|| time(&driver), &|| time(&ours)]);
        self.check_sum(2 * BURST)?;
        println!(
            "{:<36}{driver:>10.3}{ours:>11.3}{:>10.3}",
            format!("launch by value, {} B", WORDS * 8),
            ours - driver
        );
        Ok(())
    }

    fn pointers(&self) -> Result<()> {
        let (pinned, host) = (self.gpu.allocate_pinned(8)?, Device::cpu().allocate(8)?);
        for buffer in [&self.sum, &pinned, &host] {
            let address = buffer.host_pointer().map_or(buffer.address_on(self.gpu), |host| Ok(host as u64))?;
            assert_eq!(self.gpu.pointer(address)?.kind, buffer.kind());
            let [driver, ours] = self.medians([
                &|| time_each(10 * STREAM, |_| _ = black_box(self.raw.pointer(black_box(address)))),
                &|| time_each(10 * STREAM, |_| _ = black_box(self.gpu.pointer(black_box(address)))),
            ]);
            let name = format!("pointer query, {} memory", buffer.kind());
            println!("{name:<36}{driver:>10.3}{ours:>11.3}{:>10.3}", ours - driver);
        }
        Ok(())
    }

    /// The time from the first launch to an idle GPU, beside launches that share one slot and so
    /// must each wait for the last, as Kokkos's do.
    fn through_global_memory<const WORDS: usize>(&self) -> Result<()> {
        let (kernel, bytes) = (Kernel::compile(self.gpu, &source(WORDS, false))?, WORDS * 8);
        let function = self.raw_function::<u64>(&source(WORDS, true))?;
        let (arguments, stream) = (self.arguments::<WORDS>()?, self.stream.as_raw());
        let (pinned, on_gpu) = (self.gpu.allocate_pinned(bytes)?, self.gpu.allocate(bytes)?);
        let (staging, slot) = (pinned.host_pointer().expect("pinned"), on_gpu.address_on(self.gpu)?);
        let time = |launch: &dyn Fn()| {
            time_each(STREAM, |n| {
                launch();
                if n == STREAM - 1 {
                    self.stream.synchronize().unwrap();
                }
            })
        };
        // SAFETY: the slot and its staging copy have the arguments' size, and are idle when written.
        let waiting = || unsafe {
            self.raw.synchronize(stream);
            staging.copy_from_nonoverlapping(arguments.as_ptr().cast(), bytes);
            self.raw.copy_in(slot, staging as u64, bytes, stream);
            self.raw.launch(function, stream, &slot);
        };
        let launch = Launch::new(1, 1).arguments(ArgumentHint::ForceGlobal);
        // SAFETY: the kernel touches only the sum.
        let ours = || unsafe { kernel.launch(&self.stream, launch, &arguments) }.unwrap();
        let [waiting, ours] = self.medians([&|| time(&waiting), &|| time(&ours)]);
        self.check_sum(2 * STREAM)?;
        let name = format!("through global memory, {bytes} B");
        println!("{name:<36}{waiting:>10.2}{ours:>11.2}{:>9.2}x", waiting / ours);
        Ok(())
    }

    fn raw_function<A: bytemuck::Pod>(&self, source: &Source) -> Result<usize> {
        let facts = self.gpu.properties();
        let code = Kernel::<A>::cross_compile(facts.vendor.expect("a GPU"), &facts.architecture, source)?;
        Ok(self.raw.function(code, c"add"))
    }

    /// Clears the sum, and returns arguments that add 1 to it.
    fn arguments<const WORDS: usize>(&self) -> Result<[u64; WORDS]> {
        self.stream.write(&self.sum, &[0u64])?;
        let mut words = [1; WORDS];
        words[0] = self.sum.address_on(self.gpu)?;
        Ok(words)
    }

    fn check_sum(&self, launches_a_round: u64) -> Result<()> {
        assert_eq!(self.stream.read::<u64>(&self.sum)?, [(self.rounds + 1) * launches_a_round]);
        Ok(())
    }

    /// The first round warms up, and is left out.
    fn medians<const N: usize>(&self, sides: [&dyn Fn() -> f64; N]) -> [f64; N] {
        let rounds: Vec<_> = (0..=self.rounds).map(|_| sides.map(|side| side())).collect();
        std::array::from_fn(|side| {
            let mut times: Vec<_> = rounds[1..].iter().map(|round| round[side]).collect();
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        })
    }
}

fn time_each(count: u64, call: impl Fn(u64)) -> f64 {
    let start = Instant::now();
    (0..count).for_each(call);
    start.elapsed().as_secs_f64() * 1e6 / count as f64
}
