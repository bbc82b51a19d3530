//! Kernels with their shapes. Each is compiled when it is first needed.

use std::fmt::Display;
use std::sync::OnceLock;

use bytemuck::Pod;
use longshore_runtime::internal::state;
use longshore_runtime::{Device, Kernel, Launch, Result, Source, Stream};
use parking_lot::Mutex;

use crate::Element;

/// The [`Step`] in `kernels/<name>.cu`, for indices of this type, which includes `tile.cuh` and these headers.
macro_rules! step {
    ($name:literal, [$($header:literal),*], $index:expr, $threads:expr, $each:expr) => {{
        let headers = &[("tile.cuh", step!(@ "tile.cuh")), $(($header, step!(@ $header))),*];
        $crate::gpu::Step::new(($name, step!(@ $name, ".cu")), headers, $index, $threads, $each)
    }};
    (@ $($part:literal),+) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $($part),+))
    };
}
pub(crate) use step;

/// What kernels call an element.
pub fn type_name(element: Element) -> &'static str {
    match element {
        Element::I32 => "i32",
        Element::I64 => "i64",
        Element::F16 => "f16",
        Element::Bf16 => "bf16",
        Element::F32 => "float",
        Element::F64 => "double",
    }
}

/// The device's kernels of type `T` for `key`, which has few values. They are made once and kept for good, so
/// each `T` has one `make`.
pub fn variant<K, T>(device: Device, key: K, make: fn(K) -> T) -> &'static T
where
    K: Copy + PartialEq + Send + 'static,
    T: Sync + 'static,
{
    let mut known = state::<Mutex<Vec<(K, &'static T)>>>(device).lock();
    let place = known.iter().position(|known| known.0 == key).unwrap_or_else(|| {
        known.push((key, Box::leak(Box::new(make(key)))));
        known.len() - 1
    });
    known[place].1
}

/// A name and a text.
type File = (&'static str, &'static str);

/// One kernel, with `threads` to a block and `each` items to a thread.
pub struct Step<A> {
    kernel: File,
    headers: &'static [File],
    defines: Vec<(&'static str, String)>,
    threads: usize,
    each: usize,
    compiled: OnceLock<Kernel<A>>,
}

impl<A: Pod> Step<A> {
    pub fn new(kernel: File, headers: &'static [File], index: Element, threads: usize, each: usize) -> Self {
        let step = Self { kernel, headers, defines: Vec::new(), threads, each, compiled: OnceLock::new() };
        step.define("INDEX", type_name(index)).define("THREADS", threads).define("EACH", each)
    }

    pub fn define(mut self, name: &'static str, value: impl Display) -> Self {
        self.defines.push((name, value.to_string()));
        self
    }

    fn source(&self, appendix: &str) -> Source {
        let source = Source::new(self.kernel.0, [self.kernel.1, appendix].concat());
        let source = self.headers.iter().fold(source, |source, &(name, text)| source.header(name, text));
        self.defines.iter().fold(source, |source, (name, value)| source.define(*name, value))
    }

    #[cfg(test)]
    pub fn compile_everywhere(&self) {
        self.compile_with("");
    }

    /// The same, with the checks of `longshore_testing::twin!`.
    #[cfg(test)]
    pub fn compile_with(&self, twin: &str) {
        longshore_testing::compile_everywhere::<A>(&self.source(twin));
    }

    /// How many blocks' worth `items` are.
    pub fn tiles(&self, items: usize) -> usize {
        items.div_ceil(self.threads * self.each)
    }

    /// How many blocks have this many threads.
    pub fn blocks(&self, threads: usize) -> usize {
        threads.div_ceil(self.threads)
    }

    pub fn compile(&self, device: Device) -> Result<&Kernel<A>> {
        match self.compiled.get() {
            Some(kernel) => Ok(kernel),
            None => Kernel::compile(device, &self.source("")).map(|made| self.compiled.get_or_init(|| made)),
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
