//! The kernels' sources and shapes. Each is compiled when it is first needed.

use std::sync::OnceLock;

use bytemuck::Pod;
use longshore_runtime::internal::state;
use longshore_runtime::{Device, Kernel, Launch, Result, Source, Stream};

use super::args::{Args, SizeArgs, SortArgs, WeightArgs};
use crate::Element;

macro_rules! headers {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../kernels/", $name)))),*] };
}
const HEADERS: [(&str, &str); 8] =
    headers!("cache.cuh", "offsets.cuh", "scan.cuh", "sizes.cuh", "sort.cuh", "tile.cuh", "unique.cuh", "weights.cuh");

/// One kernel, with `threads` to a block and `each` items to a thread.
pub struct Step<A> {
    source: Source,
    threads: usize,
    each: usize,
    compiled: OnceLock<Kernel<A>>,
}

impl<A: Pod> Step<A> {
    fn new(name: &str, text: &str, index: Element, threads: usize, each: usize) -> Self {
        let source = HEADERS.iter().fold(Source::new(name, text), |source, &(name, text)| source.header(name, text));
        let index = if index == Element::I32 { "i32" } else { "i64" };
        let source = source.define("INDEX", index).define("THREADS", threads).define("EACH", each);
        Self { source, threads, each, compiled: OnceLock::new() }
    }

    fn define(self, name: &str, value: &str) -> Self {
        Self { source: self.source.define(name, value), ..self }
    }

    /// How many blocks' worth `items` are.
    pub fn tiles(&self, items: usize) -> usize {
        items.div_ceil(self.threads * self.each)
    }

    pub fn compile(&self, device: Device) -> Result<&Kernel<A>> {
        match self.compiled.get() {
            Some(kernel) => Ok(kernel),
            None => Kernel::compile(device, &self.source).map(|made| self.compiled.get_or_init(|| made)),
        }
    }

    /// # Safety
    /// `args` describes memory as the kernel's header says, which outlives the launch.
    pub unsafe fn launch(&self, stream: &Stream, blocks: usize, args: &A) -> Result<()> {
        let launch = Launch::new(blocks as u64, self.threads as u32);
        // SAFETY: the kernels stride, and the caller vouches for the memory.
        unsafe { self.compile(stream.device())?.launch(stream, launch, args) }
    }
}

/// The kernels for one index type.
pub struct Kernels {
    pub plan: Step<Args>,
    pub mark: Step<Args>,
    pub count: Step<Args>,
    pub write_outputs: Step<Args>,
    pub follow: Step<Args>,
    pub tally: Step<Args>,
    pub sort_top: Step<SortArgs>,
    pub sort_bucket: Step<SortArgs>,
    pub sort_scan: Step<SortArgs>,
    pub sort_scatter: Step<SortArgs>,
    pub sort_place: Step<SortArgs>,
    pub sizes_find: Step<SizeArgs>,
    pub sizes_sum: Step<SizeArgs>,
    weights_add: [(Element, Step<WeightArgs>); 4],
    pub weights_round: Step<WeightArgs>,
}

struct Both([Kernels; 2]);

impl Default for Both {
    fn default() -> Self {
        Self([Element::I32, Element::I64].map(Kernels::new))
    }
}

impl Kernels {
    pub fn of(device: Device, index: Element) -> &'static Self {
        &state::<Both>(device).0[usize::from(index == Element::I64)]
    }

    fn new(index: Element) -> Self {
        macro_rules! step {
            ($name:literal, $threads:expr, $each:expr) => {
                Step::new($name, include_str!(concat!("../../kernels/", $name, ".cu")), index, $threads, $each)
            };
        }
        let weights =
            [(Element::F16, "Half"), (Element::Bf16, "BrainFloat"), (Element::F32, "float"), (Element::F64, "double")];
        Self {
            plan: step!("plan", 1024, 1),
            mark: step!("mark", 256, 4),
            count: step!("count", 1024, 4),
            write_outputs: step!("write_outputs", 128, 4),
            follow: step!("follow", 256, 4),
            tally: step!("tally", 256, 4),
            sort_top: step!("sort_top", 512, 8),
            sort_bucket: step!("sort_bucket", 1024, 1),
            sort_scan: step!("sort_scan", 512, 4),
            sort_scatter: step!("sort_scatter", 256, 1),
            sort_place: step!("sort_place", 256, 1),
            sizes_find: step!("sizes_find", 256, 4),
            sizes_sum: step!("sizes_sum", 512, 1),
            weights_add: weights.map(|(weight, name)| (weight, step!("weights_add", 256, 4).define("WEIGHT", name))),
            weights_round: step!("weights_round", 256, 1),
        }
    }

    pub fn weights_add(&self, weight: Element) -> &Step<WeightArgs> {
        &self.weights_add.iter().find(|step| step.0 == weight).expect("weights are floats").1
    }

    pub fn unique_steps(&self) -> [&Step<Args>; 6] {
        [&self.plan, &self.mark, &self.count, &self.write_outputs, &self.follow, &self.tally]
    }

    pub fn sort_steps(&self) -> [&Step<SortArgs>; 5] {
        [&self.sort_top, &self.sort_bucket, &self.sort_scan, &self.sort_scatter, &self.sort_place]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compile<'a, A: Pod>(steps: impl IntoIterator<Item = &'a Step<A>>) {
        steps.into_iter().for_each(|step| longshore_testing::compile_everywhere::<A>(&step.source));
    }

    #[test]
    fn every_kernel_compiles_for_every_architecture() {
        for kernels in Both::default().0 {
            compile(kernels.unique_steps());
            compile(kernels.sort_steps());
            compile([&kernels.sizes_find, &kernels.sizes_sum]);
            compile(kernels.weights_add.iter().map(|step| &step.1).chain([&kernels.weights_round]));
        }
    }
}
