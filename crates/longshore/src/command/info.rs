//! `longshore info`.

use std::fmt;

use serde::Serialize;

use crate::{Device, Platform, Result, VERSION, Vendor};

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    default_device: String,
    devices: Vec<DeviceReport>,
    platforms: Vec<PlatformReport>,
}

#[derive(Serialize)]
struct DeviceReport {
    device: String,
    name: String,
    architecture: String,
    memory_bytes: u64,
    multiprocessors: u32,
    wave_size: u32,
    numa_node: Option<u32>,
    /// Why a GPU that is present cannot run kernels.
    problem: Option<String>,
}

#[derive(Serialize)]
struct PlatformReport {
    platform: String,
    driver: Part,
    compiler: Part,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Part {
    Found { version: String, library: String },
    Missing { problem: String },
}

impl Part {
    fn new(found: Result<(String, std::path::PathBuf)>) -> Self {
        match found {
            Ok((version, library)) => Self::Found { version, library: library.display().to_string() },
            Err(problem) => Self::Missing { problem: problem.to_string() },
        }
    }
}

impl Report {
    pub fn gather() -> Self {
        let platform = |&vendor: &Vendor| {
            let driver = Platform::get(vendor).and_then(|platform| platform.devices().map(|_| platform));
            let name = vendor.to_string().to_uppercase();
            PlatformReport {
                platform: vendor.to_string(),
                driver: Part::new(driver.map(|found| (format!("{name} {}", found.version()), found.library()))),
                compiler: Part::new(Platform::compiler(vendor).map(|found| (found.name, found.library))),
            }
        };
        Self {
            version: VERSION,
            default_device: Device::default().to_string(),
            devices: Device::gpus().into_iter().chain([Device::cpu()]).map(DeviceReport::new).collect(),
            platforms: Vendor::ALL.iter().map(platform).collect(),
        }
    }
}

impl DeviceReport {
    fn new(device: Device) -> Self {
        let facts = device.properties();
        let probe = crate::Source::new("probe", "LS_KERNEL(probe, u64, 1) {}");
        let compiled =
            facts.vendor.map(|vendor| crate::Kernel::<u64>::cross_compile(vendor, &facts.architecture, &probe));
        Self {
            device: device.to_string(),
            name: facts.name.clone(),
            architecture: facts.architecture.clone(),
            memory_bytes: facts.memory_bytes,
            multiprocessors: facts.multiprocessors,
            wave_size: facts.wave_size,
            numa_node: facts.numa_node,
            problem: compiled.and_then(Result::err).map(|problem| problem.to_string()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "longshore {}\n\nDevices (the default is {})", self.version, self.default_device)?;
        for DeviceReport { device, name, architecture, memory_bytes, multiprocessors, problem, .. } in &self.devices {
            let units = if device == "cpu" { "cores" } else { "multiprocessors" };
            let gib = *memory_bytes as f64 / f64::from(1 << 30);
            writeln!(f, "  {device:<9} {name}, {architecture}, {multiprocessors} {units}, {gib:.1} GiB")?;
            problem.iter().try_for_each(|problem| writeln!(f, "  {:<9} cannot run kernels: {problem}", ""))?;
        }
        for PlatformReport { platform, driver, compiler } in &self.platforms {
            writeln!(f, "\n{}\n  driver    {driver}\n  compiler  {compiler}", platform.to_uppercase())?;
        }
        Ok(())
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Found { version, library } => write!(f, "{version}, from {library}"),
            Self::Missing { problem } => write!(f, "{}", problem.replacen("; ", "\n            -> ", 1)),
        }
    }
}
