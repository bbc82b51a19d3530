//! What `longshore check` prints. It is meant to be posted, so it names no host, user or folder.

use std::fmt;

use serde::Serialize;

use super::tune::{Rate, Tuning};
use crate::{Device, Platform, Result, VERSION};

/// Those that bear on the results. Each takes only a word or a number.
const SETTINGS: [&str; 7] = [
    "LONGSHORE_BLOCK_QUOTA",
    "LONGSHORE_CARRIER",
    "LONGSHORE_EVENT_SCOPE",
    "LONGSHORE_HOST_MEMORY",
    "LONGSHORE_KERNEL_ARGUMENTS",
    "LONGSHORE_POOL_MEMORY",
    "HSA_XNACK",
];

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    device: String,
    device_name: String,
    architecture: String,
    multiprocessors: u32,
    driver: String,
    compiler: String,
    linux: String,
    /// As `NAME=value`.
    settings: Vec<String>,
    pub checks: Vec<Checked>,
    /// As `name: why`.
    pub skipped: Vec<String>,
    pub tuning: Option<Tuning>,
}

#[derive(Serialize)]
pub struct Checked {
    name: String,
    passed: bool,
    /// How it was done, or what went wrong.
    note: String,
}

impl Checked {
    pub fn new(name: &str, outcome: Result<String>) -> Self {
        Self { name: name.into(), passed: outcome.is_ok(), note: text_of(outcome) }
    }
}

impl Report {
    pub fn new(gpu: Device) -> Self {
        let facts = gpu.properties();
        let vendor = facts.vendor.expect("the CPU is not checked");
        let driver =
            Platform::get(vendor).map(|found| format!("{} {}", vendor.to_string().to_uppercase(), found.version()));
        // What follows the numbers is its builder's text.
        let linux = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let setting = |name: &&str| Some(format!("{name}={}", without_folders(&std::env::var(name).ok()?)));
        Self {
            version: VERSION,
            device: gpu.to_string(),
            device_name: facts.name.clone(),
            architecture: facts.architecture.clone(),
            multiprocessors: facts.multiprocessors,
            driver: text_of(driver),
            compiler: text_of(Platform::compiler(vendor).map(|found| found.name)),
            linux: linux.chars().take_while(|&c| c.is_ascii_digit() || c == '.').collect(),
            settings: SETTINGS.iter().filter_map(setting).collect(),
            checks: Vec::new(),
            skipped: Vec::new(),
            tuning: None,
        }
    }

    pub fn failures(&self) -> usize {
        self.checks.iter().filter(|check| !check.passed).count()
    }
}

fn text_of(outcome: Result<String>) -> String {
    outcome.unwrap_or_else(|error| without_folders(&error.to_string()))
}

/// A loader's or a compiler's message may have paths. Of each, only the file's name is kept.
fn without_folders(text: &str) -> String {
    text.split_inclusive(char::is_whitespace).filter_map(|word| word.rsplit('/').next()).collect()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, device, device_name, architecture, multiprocessors, driver, compiler, linux, .. } = self;
        writeln!(
            f,
            "longshore {version} on {device}: {device_name}, {architecture}, {multiprocessors} multiprocessors"
        )?;
        writeln!(f, "{driver}, {compiler}, Linux {linux}")?;
        writeln!(f, "Settings: {}\n", if self.settings.is_empty() { "none".into() } else { self.settings.join(" ") })?;
        let width = self.checks.iter().map(|check| check.name.len()).max().unwrap_or_default();
        for Checked { name, passed, note } in &self.checks {
            writeln!(
                f,
                "{}",
                format!("{:6}  {name:width$}  {note}", if *passed { "ok" } else { "FAILED" }).trim_end()
            )?;
        }
        self.skipped.iter().try_for_each(|check| writeln!(f, "skipped {check}"))?;
        if self.failures() == 0 {
            writeln!(f, "\nEvery byte was right.")?;
        }
        self.tuning.iter().try_for_each(|tuning| write!(f, "\n{tuning}"))
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "carrier        quota  load GB/s  save GB/s")?;
        for Rate { carrier, block_quota, load_gb_per_s, save_gb_per_s } in &self.rates {
            let (carrier, quota) =
                (carrier.as_deref(), block_quota.map_or("default".into(), |quota| quota.to_string()));
            writeln!(f, "{:11}  {quota:>7}  {load_gb_per_s:>9.1}  {save_gb_per_s:>9.1}", carrier.unwrap_or("default"))?;
        }
        match self.advice.is_empty() {
            true => writeln!(f, "\nAdvice: change nothing."),
            false => writeln!(f, "\nAdvice: {}", self.advice.join(" ")),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_message_loses_its_folders() {
        let message = "no compiler (/home/user/rocm/libhiprtc.so.7: too short)\n/tmp/comgr-1/k.cu:3: error";
        assert_eq!(super::without_folders(message), "no compiler libhiprtc.so.7: too short)\nk.cu:3: error");
    }
}
