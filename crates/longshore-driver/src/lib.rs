//! CUDA and HIP behind one interface, loaded at run time.
//!
//! This layer is thin and unsafe. It translates calls, hides what differs between vendors and
//! versions, and turns codes into errors. It validates nothing, owns nothing and decides nothing:
//! that is `longshore-runtime`'s job. It is internal to Longshore, and may change in any release.
//!
//! `cuda/` and `hip/` mirror each other: `sys` declares, `driver` calls, `compiler` compiles.

mod cuda;
mod error;
mod hip;
mod interface;
mod library;
mod rtc;
mod types;

pub use error::{Error, Result};
pub use interface::{Compiler, Driver, Textures};
pub use library::add_search_folder;
pub use types::*;

/// Loads and starts a vendor's driver. Libraries stay loaded for the life of the process.
pub fn load_driver(vendor: Vendor) -> Result<Box<dyn Driver>> {
    Ok(match vendor {
        Vendor::Nvidia => Box::new(cuda::Cuda::load()?),
        Vendor::Amd => Box::new(hip::Hip::load()?),
    })
}

/// Whether anything in this process has started a vendor's driver. It loads and starts nothing.
pub fn is_running(vendor: Vendor) -> bool {
    match vendor {
        Vendor::Nvidia => cuda::Cuda::is_running(),
        Vendor::Amd => hip::Hip::is_running(),
    }
}

/// Loads a vendor's run-time compiler; given a driver's version, one whose code that driver runs. Given an
/// architecture, it passes over copies of NVRTC that cannot compile for it. hiprtc must be that of its own HIP.
pub fn load_compiler(vendor: Vendor, driver: Option<Version>, architecture: Option<&str>) -> Result<Box<dyn Compiler>> {
    Ok(match vendor {
        Vendor::Nvidia => Box::new(cuda::Nvrtc::load(driver, architecture)?),
        Vendor::Amd => Box::new(hip::Hiprtc::load(driver)?),
    })
}
