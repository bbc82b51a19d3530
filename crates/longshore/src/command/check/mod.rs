//! `longshore check`.

mod dedup;
mod kv;
mod report;
mod tune;

use clap::Args;

use crate::{Device, Error, Result, Stream};
use report::{Checked, Report};

#[derive(Args)]
pub struct Arguments {
    /// gpu, cuda[:N] or hip[:N]
    #[arg(long, default_value = "gpu")]
    device: String,
    /// Run only the checks whose names contain this, and time nothing
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
}

/// Work that must give the same bytes on a GPU as on the CPU.
struct Trial {
    name: String,
    run: Box<Work>,
    /// Why it is skipped here.
    obstacle: Option<&'static str>,
}

type Work = dyn Fn(&Stream) -> Result<Outcome>;

#[derive(Default)]
struct Outcome {
    /// Each with its name.
    outputs: Vec<(String, Vec<u8>)>,
    /// How the device went about it, for the report.
    note: String,
}

impl Arguments {
    pub fn run(&self, json: bool) -> Result<()> {
        let gpu: Device = self.device.parse()?;
        if gpu.is_cpu() {
            return Err(Error::invalid("--device", "the CPU is what a GPU is checked against"));
        }
        // Enough work for all multiprocessors to be at it together.
        let size = gpu.properties().multiprocessors.clamp(4, 128) as usize;
        let mut trials = Vec::from_iter(kv::trials(gpu, size).into_iter().chain(dedup::trials(size)));
        trials.retain(|trial| self.only.as_ref().is_none_or(|text| trial.name.contains(text)));
        if trials.iter().all(|trial| trial.obstacle.is_some()) {
            let obstacle =
                trials.first().and_then(|trial| trial.obstacle).map(|why| format!("those cannot run: {why}"));
            return Err(Error::invalid("--only", obstacle.unwrap_or("no check's name contains that".into())));
        }

        let (mut report, progress) = (Report::new(gpu), super::progress(trials.len() + 1));
        for trial in &trials {
            progress.inc(1);
            progress.set_message(trial.name.clone());
            match trial.obstacle {
                Some(why) => report.skipped.push(format!("{}: {why}", trial.name)),
                None => report.checks.push(Checked::new(&trial.name, trial.compare(gpu))),
            }
        }
        // A GPU that is wrong has no best settings.
        if self.only.is_none() && report.failures() == 0 {
            progress.inc(1);
            progress.set_message("timing carriers and quotas");
            let tuned = tune::tune(gpu).map(|tuning| format!("{} MiB", report.tuning.insert(tuning).bytes >> 20));
            report.checks.push(Checked::new("large transfers", tuned));
        }
        drop(progress);
        super::print(&report, json)?;
        match report.failures() {
            0 => Ok(()),
            failures => Err(Error::System(format!("{failures} of {} checks failed", report.checks.len()))),
        }
    }
}

impl Trial {
    fn new(name: impl Into<String>, run: impl Fn(&Stream) -> Result<Outcome> + 'static) -> Self {
        Self { name: name.into(), run: Box::new(run), obstacle: None }
    }

    fn unless(self, obstacle: Option<&'static str>) -> Self {
        Self { obstacle, ..self }
    }

    /// Returns the GPU's note.
    fn compare(&self, gpu: Device) -> Result<String> {
        let (expected, found) = ((self.run)(&Stream::new(Device::cpu())?)?, (self.run)(&Stream::new(gpu)?)?);
        let mut pairs = expected.outputs.iter().zip(&found.outputs);
        pairs.try_for_each(|((name, expected), (_, found))| same_bytes(name, expected, found)).map(|()| found.note)
    }
}

fn same_bytes(name: &str, expected: &[u8], found: &[u8]) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    let mut wrong = expected.iter().zip(found).enumerate().filter(|(_, (expected, found))| expected != found);
    Err(Error::System(match wrong.next().filter(|_| expected.len() == found.len()) {
        Some((first, _)) => {
            format!("{name}: {} of {} bytes are wrong, from offset {first}", 1 + wrong.count(), found.len())
        }
        None => format!("{name}: it has {} bytes, not {}", found.len(), expected.len()),
    }))
}
