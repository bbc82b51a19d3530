//! Devices, and selecting one on the calling thread.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

use longshore_driver::{CaptureMode, Driver, RawContext};
use parking_lot::RwLock;

use crate::fork::{self, check_not_forked};
use crate::{Error, Platform, Result, Vendor, memory, retire};

/// A GPU, or the CPU. It prints and parses as `cuda:0`, `hip:1` or `cpu`.
#[derive(Clone, Copy)]
pub struct Device(pub(crate) &'static Shared);

/// The facts about a device that decisions are made from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Properties {
    /// `None` for the CPU.
    pub vendor: Option<Vendor>,
    /// The maker's name for it.
    pub name: String,
    /// What kernels are compiled for: `sm_90`, `gfx942:sramecc+:xnack-`.
    pub architecture: String,
    /// The size of its own memory.
    pub memory_bytes: u64,
    /// SMs, compute units, or the CPU's cores.
    pub multiprocessors: u32,
    /// The threads that run in step: 32 or 64, and 1 on the CPU.
    pub wave_size: u32,
    /// The most shared memory that a block can have, static and dynamic together. 0 on the CPU.
    pub shared_bytes: u32,
    /// The host memory that is nearest, where the system says.
    pub numa_node: Option<u32>,
    /// How many blocks keep the link to the host full.
    #[doc(hidden)]
    pub blocks_to_fill_link: u32,
    /// Whether its driver takes many copies in one call.
    #[doc(hidden)]
    pub batches_copies: bool,
}

pub(crate) struct Shared {
    gpu: Option<Gpu>,
    properties: Properties,
    states: RwLock<Vec<&'static (dyn Any + Send + Sync)>>,
    pub(crate) holds: retire::Holds,
}

pub(crate) struct Gpu {
    platform: &'static Platform,
    ordinal: u32,
    /// Made on first use, because a context takes hundreds of MiB.
    context: OnceLock<RawContext>,
}

impl Shared {
    fn new(gpu: Option<Gpu>, properties: Properties) -> Self {
        Self { gpu, properties, states: RwLock::default(), holds: retire::Holds::default() }
    }

    pub(crate) fn gpu(platform: &'static Platform, ordinal: u32) -> Result<Self> {
        let info = platform.driver.device_info(ordinal)?;
        let numa_node = format!("/sys/bus/pci/devices/{}/numa_node", info.pci_address.to_lowercase());
        let properties = Properties {
            vendor: Some(platform.vendor()),
            name: info.name,
            architecture: info.architecture,
            memory_bytes: info.memory_bytes,
            multiprocessors: info.multiprocessors,
            wave_size: info.wave_size,
            shared_bytes: info.shared_bytes,
            numa_node: std::fs::read_to_string(numa_node).ok().and_then(|node| node.trim().parse().ok()),
            blocks_to_fill_link: if platform.vendor() == Vendor::Amd { 32 } else { 4 },
            batches_copies: platform.driver.batches_copies(),
        };
        Ok(Self::new(Some(Gpu { platform, ordinal, context: OnceLock::new() }), properties))
    }
}

impl Device {
    /// The CPU. Using it starts no driver.
    pub fn cpu() -> Self {
        static CPU: OnceLock<Shared> = OnceLock::new();
        Self(fork::once(&CPU, || {
            let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
            let properties = Properties {
                vendor: None,
                name: "CPU".into(),
                architecture: std::env::consts::ARCH.into(),
                memory_bytes: memory::total_bytes(),
                multiprocessors: cores,
                wave_size: 1,
                shared_bytes: 0,
                numa_node: None,
                blocks_to_fill_link: cores,
                batches_copies: false,
            };
            Shared::new(None, properties)
        }))
    }

    /// One GPU, or an error that says what is missing. The CPU never stands in for it.
    pub fn gpu(vendor: Vendor, ordinal: u32) -> Result<Self> {
        Platform::get(vendor)?.device(ordinal)
    }

    /// Every GPU that works. [`Platform::get`] says why a vendor has none.
    pub fn gpus() -> Vec<Self> {
        Vendor::ALL.iter().filter_map(|&vendor| Platform::get(vendor).ok()?.devices().ok()).flatten().collect()
    }

    /// Whether this is the CPU.
    pub fn is_cpu(self) -> bool {
        self.0.gpu.is_none()
    }

    /// The GPU's number among its vendor's; 0 for the CPU.
    pub fn ordinal(self) -> u32 {
        self.0.gpu.as_ref().map_or(0, |gpu| gpu.ordinal)
    }

    /// Its facts.
    pub fn properties(self) -> &'static Properties {
        &self.0.properties
    }

    /// Waits for all work on all of its streams, and releases what that work held. Both drivers spoil a graph
    /// capture that is under way on any of them.
    pub fn synchronize(self) -> Result<()> {
        if !self.is_cpu() {
            // SAFETY: the device is current.
            self.call(|driver| unsafe { driver.synchronize_device() })?;
            retire::release_finished(self);
            retire::free_deferred(self);
        }
        Ok(())
    }

    /// Whether this runtime has ever made this GPU current.
    #[inline]
    pub(crate) fn has_worked(self) -> bool {
        self.0.gpu.as_ref().is_some_and(|gpu| gpu.context.get().is_some())
    }

    /// Runs `call` with this GPU current on the thread.
    #[inline]
    pub(crate) fn call<T>(self, call: impl FnOnce(&dyn Driver) -> longshore_driver::Result<T>) -> Result<T> {
        let gpu = self.0.gpu.as_ref().ok_or_else(|| Error::invalid("device", "this needs a GPU, not the CPU"))?;
        check_not_forked()?;
        let driver = gpu.platform.driver.as_ref();
        let context = match gpu.context.get() {
            Some(&context) => context,
            None => driver.context(gpu.ordinal).map(|made| *gpu.context.get_or_init(|| made))?,
        };
        let before = driver.current_context()?;
        if before == Some(context) {
            return Ok(call(driver)?);
        }
        // SAFETY: contexts are never released.
        unsafe { driver.set_context(Some(context)) }?;
        let result = call(driver);
        // A thread that has chosen no device is taken to be on the first, so that one may stay.
        if before.is_some() || gpu.ordinal != 0 {
            // SAFETY: it was current on this thread a moment ago.
            unsafe { driver.set_context(before) }?;
        }
        Ok(result?)
    }

    /// As [`Self::call`], for allocations, frees and queries, which would otherwise break a graph capture
    /// that is under way on any other stream.
    pub(crate) fn call_beside_capture<T>(
        self,
        call: impl FnOnce(&dyn Driver) -> longshore_driver::Result<T>,
    ) -> Result<T> {
        self.call(|driver| {
            // SAFETY: the mode is this thread's alone, and is put back.
            let mode = unsafe { driver.swap_capture_mode(CaptureMode::RELAXED) }?;
            let result = call(driver);
            // SAFETY: as above.
            unsafe { driver.swap_capture_mode(mode) }?;
            result
        })
    }
}

/// The one `T` of `device`: where an operator keeps its kernels and workspace.
pub fn state<T: Default + Send + Sync + 'static>(device: Device) -> &'static T {
    let find = |states: &[&'static (dyn Any + Send + Sync)]| states.iter().find_map(|&state| state.downcast_ref());
    if let Some(state) = find(&device.0.states.read()) {
        return state;
    }
    let mut states = device.0.states.write();
    find(&states).unwrap_or_else(|| {
        let state: &'static T = Box::leak(Box::default());
        states.push(state);
        state
    })
}

/// The first GPU, or the CPU where there is none.
impl Default for Device {
    fn default() -> Self {
        Self::gpus().first().copied().unwrap_or_else(Self::cpu)
    }
}

/// Reads `cpu`, `cuda`, `cuda:1`, `hip`, `hip:1`, or `gpu` for the first of any vendor.
impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || Error::invalid("device", format!("expected cpu, gpu, cuda[:N] or hip[:N], found {text:?}"));
        if text == "cpu" {
            return Ok(Self::cpu());
        }
        let (kind, ordinal) = text.split_once(':').unwrap_or((text, "0"));
        let ordinal = ordinal.parse().map_err(|_| unknown())?;
        let mut causes = Vec::new();
        for &vendor in Vendor::ALL.iter().filter(|vendor| kind == "gpu" || kind == vendor.to_string()) {
            match Self::gpu(vendor, ordinal) {
                Ok(device) => return Ok(device),
                Err(cause) => causes.push(cause.to_string()),
            }
        }
        Err(if causes.is_empty() { unknown() } else { Error::Unavailable(causes.join("\n")) })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.properties().vendor {
            Some(vendor) => f.pad(&format!("{vendor}:{}", self.ordinal())),
            None => f.pad("cpu"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}
