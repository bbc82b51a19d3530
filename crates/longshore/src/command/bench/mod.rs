//! `longshore bench`.

mod dedup;
mod kv;

use clap::{Args, Subcommand};

use super::progress;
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

/// The median seconds of `run`, after one run to warm up.
fn median_seconds(mut run: impl FnMut() -> Result<std::time::Duration>) -> Result<f64> {
    const RUNS: usize = 5;
    run()?;
    let mut times = (0..RUNS).map(|_| run()).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[RUNS / 2].as_secs_f64())
}
