//! Launching a kernel.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::OnceLock;

use bytemuck::Pod;
use longshore_driver::{RawCopy, RawGrid};
use parking_lot::Mutex;

use super::arguments::{ArgumentPath, argument_path};
use super::geometry::grid_blocks;
use super::module::Module;
use super::staging::through_global_memory;
use super::{ArgumentHint, GridPolicy, Source};
use crate::memory::pinned_scratch;
use crate::settings::settings;
use crate::{Device, Error, Event, Result, Stream, Vendor, retire};

/// The shape of one launch. Grids have one dimension.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    blocks: u64,
    threads: u32,
    shared_bytes: usize,
    policy: Option<GridPolicy>,
    hint: ArgumentHint,
}

impl Launch {
    /// Up to `blocks` blocks of `threads` threads. No blocks is no launch.
    pub fn new(blocks: u64, threads: u32) -> Self {
        Self { blocks, threads, shared_bytes: 0, policy: None, hint: ArgumentHint::None }
    }

    /// Up to one thread for each of `items`, in blocks of `threads`.
    pub fn over(items: u64, threads: u32) -> Self {
        Self::new(items.div_ceil(threads.max(1).into()), threads)
    }

    /// Gives each block this much memory for its `extern __shared__` array. With what the kernel declares
    /// besides, it may come to [`Properties::shared_bytes`](crate::Properties::shared_bytes).
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Caps the grid by `policy`, not by the vendor's default.
    pub fn policy(self, policy: GridPolicy) -> Self {
        Self { policy: Some(policy), ..self }
    }

    /// Steers how the arguments travel.
    pub fn arguments(self, hint: ArgumentHint) -> Self {
        Self { hint, ..self }
    }
}

/// A kernel on one GPU, which takes an `A`: a `#[repr(C)]` twin of the struct in its source.
pub struct Kernel<A> {
    untyped: UntypedKernel,
    arguments: PhantomData<fn(&A)>,
}

impl<A: Pod> Kernel<A> {
    /// Compiles `source` for `device`, or takes it from the disk cache. It is an error if the
    /// source's argument struct and `A` differ in size.
    pub fn compile(device: Device, source: &Source) -> Result<Self> {
        Ok(Self { untyped: UntypedKernel::compile(device, source, size_of::<A>())?, arguments: PhantomData })
    }

    /// Compiles `source` for a GPU that need not be present, such as `sm_90` or `gfx942`, and
    /// returns the machine code. It also fills the disk cache.
    pub fn cross_compile(vendor: Vendor, architecture: &str, source: &Source) -> Result<Vec<u8>> {
        UntypedKernel::cross_compile(vendor, architecture, source, size_of::<A>())
    }

    /// Queues the kernel on `stream`, and returns without waiting.
    ///
    /// # Safety
    /// With these arguments, and however many blocks it gets, the kernel touches only memory that is
    /// its to touch. That memory outlives the launch: what [`Device`]'s own methods allocated for
    /// this GPU, and samplers, do so by themselves; [`Stream::hold`] keeps the rest, operators' results
    /// among it. If `stream` is capturing a graph, that graph is not replayed once this kernel or that
    /// memory has been dropped.
    #[inline]
    pub unsafe fn launch(&self, stream: &Stream, launch: Launch, arguments: &A) -> Result<()> {
        // SAFETY: the caller's conditions are the same, and it was compiled for an `A`.
        unsafe { self.untyped.launch(stream, launch, bytemuck::bytes_of(arguments)) }
    }
}

/// A [`Kernel`] whose arguments are bytes, of a length that is known only when the program runs.
pub struct UntypedKernel {
    device: Device,
    vendor: Vendor,
    source: Source,
    argument_bytes: usize,
    force_global: bool,
    /// By [`ArgumentPath`]; each is compiled when first needed.
    modules: [OnceLock<Module>; 3],
    /// The last launch through the module's one constant buffer.
    constants_in_use: Mutex<Option<Event>>,
}

impl UntypedKernel {
    /// As [`Kernel::compile`].
    pub fn compile(device: Device, source: &Source, argument_bytes: usize) -> Result<Self> {
        let vendor = device.properties().vendor;
        let kernel = Self {
            device,
            vendor: vendor.ok_or_else(|| Error::invalid("device", "kernels run on GPUs, not on the CPU"))?,
            source: source.clone(),
            argument_bytes,
            force_global: settings()?.force_global_arguments,
            modules: Default::default(),
            constants_in_use: Mutex::default(),
        };
        kernel.module(kernel.path(ArgumentHint::None))?;
        Ok(kernel)
    }

    /// As [`Kernel::cross_compile`].
    pub fn cross_compile(
        vendor: Vendor,
        architecture: &str,
        source: &Source,
        argument_bytes: usize,
    ) -> Result<Vec<u8>> {
        let hint = if settings()?.force_global_arguments { ArgumentHint::ForceGlobal } else { ArgumentHint::None };
        source.build(vendor, architecture, argument_bytes, argument_path(argument_bytes, hint))
    }

    /// As [`Kernel::launch`].
    ///
    /// # Safety
    /// As there, and `arguments` has the length that it was compiled for.
    #[inline]
    pub unsafe fn launch(&self, stream: &Stream, launch: Launch, arguments: &[u8]) -> Result<()> {
        let path = match self.path(launch.hint) {
            // Nothing could make a graph's replays take turns with the other users of the constant buffer.
            ArgumentPath::Constant if stream.is_capturing()? => ArgumentPath::Global,
            path => path,
        };
        let module = self.module(path)?;
        if stream.device() != self.device || !(1..=module.max_threads).contains(&launch.threads) {
            return Err(self.refusal(stream, launch, module));
        }
        let shared_bytes = module.allow_shared_bytes(&self.source.name, launch.shared_bytes)?;
        let multiprocessors = self.device.properties().multiprocessors;
        let blocks = grid_blocks(self.vendor, multiprocessors, launch.policy, launch.blocks, launch.threads);
        if blocks == 0 {
            return Ok(());
        }
        let grid = RawGrid { blocks, threads: launch.threads, shared_bytes };
        let start = |parameter: *const c_void| {
            // SAFETY: the geometry is checked, the parameter is the one that this path compiles to,
            // and the caller vouches for the kernel.
            self.device.call(|driver| unsafe { driver.launch(module.function, grid, parameter, stream.raw) })
        };
        match path {
            ArgumentPath::Value => start(arguments.as_ptr().cast()),
            ArgumentPath::Constant => {
                self.through_constant_memory(stream, module, arguments, || start(std::ptr::null()))
            }
            ArgumentPath::Global => {
                through_global_memory(stream, arguments, |address| start((&raw const address).cast()))
            }
        }
    }

    /// The launches that share the constant buffer take turns on the GPU; the host never waits.
    fn through_constant_memory(
        &self,
        stream: &Stream,
        module: &Module,
        arguments: &[u8],
        start: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        retire::release_finished(self.device);
        let pinned = pinned_scratch(self.device, arguments.len())?;
        // SAFETY: nothing else uses fresh scratch memory, which has this length.
        unsafe { (pinned.address() as *mut u8).copy_from_nonoverlapping(arguments.as_ptr().cast(), arguments.len()) };
        let mut in_use = self.constants_in_use.lock();
        if let Some(last) = in_use.as_ref() {
            stream.wait(last)?;
        }
        let copy = RawCopy { dst: module.constants, src: pinned.address(), bytes: arguments.len() };
        // SAFETY: the constant buffer was compiled to this size, and `pinned` is held below.
        let started = self.device.call(|driver| unsafe { driver.copy(copy, stream.raw) }).and_then(|()| start());
        let Ok(event) = stream.record() else {
            // With no event, only waiting shows that the constant buffer is free again.
            return stream.hold(pinned).and(stream.synchronize()).and(started);
        };
        event.hold(pinned);
        *in_use = Some(event);
        started
    }

    fn path(&self, hint: ArgumentHint) -> ArgumentPath {
        argument_path(self.argument_bytes, if self.force_global { ArgumentHint::ForceGlobal } else { hint })
    }

    #[inline]
    fn module(&self, path: ArgumentPath) -> Result<&Module> {
        let slot = &self.modules[path as usize];
        match slot.get() {
            Some(module) => Ok(module),
            None => Module::load(self.device, self.vendor, &self.source, self.argument_bytes, path)
                .map(|made| slot.get_or_init(|| made)),
        }
    }

    #[cold]
    fn refusal(&self, stream: &Stream, launch: Launch, module: &Module) -> Error {
        let name = &self.source.name;
        if stream.device() != self.device {
            return Error::invalid("stream", format!("it is on {}, but {name} is on {}", stream.device(), self.device));
        }
        Error::invalid("threads", format!("{name} takes 1 to {} a block, not {}", module.max_threads, launch.threads))
    }
}

impl<A> fmt::Debug for Kernel<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let UntypedKernel { source, device, .. } = &self.untyped;
        f.debug_struct("Kernel").field("name", &source.name).field("device", device).finish_non_exhaustive()
    }
}
