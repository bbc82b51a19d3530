//! `longshore bench`.

mod dedup;
mod kv;

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{Device, Result};

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    operator: Option<Operator>,
    /// cpu, gpu, cuda[:N] or hip[:N] [default: the first GPU, or else the CPU]
    #[arg(long, global = true)]
    device: Option<String>,
}

#[derive(Subcommand)]
enum Operator {
    /// Save and load a KV cache, check every byte, and compare the rate with the link's
    Kv(kv::Arguments),
    /// Deduplicate batches of embedding indices, and check the results
    Dedup(dedup::Arguments),
}

impl Arguments {
    pub fn run(self, json: bool) -> Result<()> {
        let device = self.device.map_or_else(|| Ok(Device::default()), |name| name.parse())?;
        match self.operator.unwrap_or_else(|| Operator::Kv(kv::Arguments::default())) {
            Operator::Kv(arguments) => super::print(&arguments.run(device)?, json),
            Operator::Dedup(arguments) => super::print(&arguments.run(device)?, json),
        }
    }
}

/// Shown on a terminal's standard error, and gone when it is dropped.
fn progress(steps: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("[{pos}/{len}] {wide_msg}").unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(steps as u64).with_style(style)
}

/// The median seconds of `run`, after one run to warm up.
fn median_seconds(mut run: impl FnMut() -> Result<std::time::Duration>) -> Result<f64> {
    const RUNS: usize = 5;
    run()?;
    let mut times = (0..RUNS).map(|_| run()).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[RUNS / 2].as_secs_f64())
}
