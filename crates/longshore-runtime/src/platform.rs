//! A vendor's driver and compiler, started once for the process.

use std::fmt;
use std::path::PathBuf;
use std::sync::OnceLock;

use longshore_driver::{Compiler, Driver, is_running, load_compiler, load_driver};
use parking_lot::Mutex;

use crate::device::Shared;
use crate::fork::{self, check_not_forked};
use crate::{Device, Error, Result, Vendor, Version};

/// A vendor's driver, loaded and with at least one GPU.
pub struct Platform {
    vendor: Vendor,
    pub(crate) driver: Box<dyn Driver>,
    devices: Box<[Slot<Shared>]>,
}

/// A run-time compiler that was found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompilerInfo {
    /// Its name and version.
    pub name: String,
    /// The file that it was loaded from.
    pub library: PathBuf,
}

/// Made once. A failure is not kept: importing torch may yet bring the library that was missing.
struct Slot<T>(OnceLock<T>, Mutex<()>);

impl<T> Slot<T> {
    const fn new() -> Self {
        Self(OnceLock::new(), Mutex::new(()))
    }

    fn get_or_make(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        if let Some(made) = self.0.get() {
            return Ok(made);
        }
        fork::holding_locks(|| {
            let _alone = self.1.lock();
            match self.0.get() {
                Some(made) => Ok(made),
                None => make().map(|made| self.0.get_or_init(|| made)),
            }
        })
    }
}

static PLATFORMS: [Slot<Platform>; Vendor::ALL.len()] = [const { Slot::new() }; Vendor::ALL.len()];
static COMPILERS: [Slot<Box<dyn Compiler>>; Vendor::ALL.len()] = [const { Slot::new() }; Vendor::ALL.len()];

impl Platform {
    /// Starts `vendor`'s driver, or says what is missing and how to get it.
    pub fn get(vendor: Vendor) -> Result<&'static Self> {
        check_not_forked()?;
        PLATFORMS[vendor as usize].get_or_make(|| {
            let driver = load_driver(vendor)?;
            fork::note_driver();
            let devices = (0..driver.device_count()).map(|_| Slot::new()).collect();
            Ok(Self { vendor, driver, devices })
        })
    }

    /// Loads `vendor`'s compiler, which needs neither its driver nor a GPU.
    pub fn compiler(vendor: Vendor) -> Result<CompilerInfo> {
        compiler(vendor).map(|found| CompilerInfo { name: found.name().into(), library: found.library().into() })
    }

    /// Whose driver this is.
    pub fn vendor(&self) -> Vendor {
        self.vendor
    }

    /// The version of CUDA or HIP that the driver speaks.
    pub fn version(&self) -> Version {
        self.driver.version()
    }

    /// The file that the driver was loaded from.
    pub fn library(&self) -> PathBuf {
        self.driver.library().into()
    }

    /// The driver's GPUs. Listing them takes none of their memory.
    pub fn devices(&'static self) -> Result<Vec<Device>> {
        (0..self.driver.device_count()).map(|ordinal| self.device(ordinal)).collect()
    }

    pub(crate) fn device(&'static self, ordinal: u32) -> Result<Device> {
        let slot = self.devices.get(ordinal as usize).ok_or_else(|| {
            let (vendor, last) = (self.vendor, self.devices.len() - 1);
            Error::Unavailable(format!("there is no {vendor}:{ordinal}; the last GPU is {vendor}:{last}"))
        })?;
        slot.get_or_make(|| Shared::gpu(self, ordinal)).map(Device)
    }
}

impl fmt::Debug for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Platform")
            .field("vendor", &self.vendor)
            .field("version", &self.version())
            .finish_non_exhaustive()
    }
}

fn compiler(vendor: Vendor) -> Result<&'static dyn Compiler> {
    COMPILERS[vendor as usize].get_or_make(|| find_compiler(vendor, None)).map(AsRef::as_ref)
}

fn find_compiler(vendor: Vendor, architecture: Option<&str>) -> Result<Box<dyn Compiler>> {
    Ok(load_compiler(vendor, Platform::get(vendor).ok().map(Platform::version), architecture)?)
}

/// Gives `work` the usual compiler, unless only another copy knows `architecture`.
pub(crate) fn with_compiler<T>(
    vendor: Vendor,
    architecture: &str,
    work: impl FnOnce(&dyn Compiler) -> Result<T>,
) -> Result<T> {
    let usual = compiler(vendor)?;
    let is_unknown = vendor == Vendor::Nvidia && usual.check_architecture(architecture).is_err();
    let other = is_unknown.then(|| fork::holding_locks(|| find_compiler(vendor, Some(architecture))).ok()).flatten();
    work(other.as_deref().unwrap_or(usual))
}

/// The platforms whose driver anything in this process has started: those that can have memory.
pub fn running_platforms() -> impl Iterator<Item = &'static Platform> {
    let running =
        Vendor::ALL.iter().filter(|&&vendor| PLATFORMS[vendor as usize].0.get().is_some() || is_running(vendor));
    running.filter_map(|&vendor| Platform::get(vendor).ok())
}
