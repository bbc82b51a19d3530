//! `longshore bench kv`.

mod case;
mod contents;
mod model;
mod report;
mod shape;
mod trial;

use std::io::Write;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use clap::{ArgGroup, Args};

use crate::kv::{Carrier, Codec, Layout};
use crate::{Device, Result};
use case::Case;
use contents::KvDtype;
use model::{Model, Rank};
use report::Report;
use shape::Shape;
use trial::{Keeping, Setting, Trial, link_rates};

const SWEPT_QUOTAS: [u32; 7] = [1, 2, 4, 8, 16, 32, 64];

#[derive(Args, Default)]
#[command(group = ArgGroup::new("own_cache").args(["model", "shape"]))]
pub struct Arguments {
    /// Run only this built-in case; may be repeated
    #[arg(long = "case", value_name = "NAME", conflicts_with = "own_cache")]
    cases: Vec<String>,
    /// Take the cache's shape from a Hugging Face config.json, or from the folder that holds it
    #[arg(long, value_name = "CONFIG")]
    model: Option<PathBuf>,
    /// State one rank's cache as layers x each buffer's bytes a token: 32x2048+2048. Commas part
    /// layers that differ, and /N means a row for every N tokens: 21x1024/4+132/4,20x1024/128
    #[arg(long)]
    shape: Option<Shape>,
    /// The tensor-parallel ranks that share the model's heads [default: 1]
    #[arg(long, value_name = "N", requires = "model", conflicts_with = "shape")]
    tp: Option<NonZeroUsize>,
    /// The type of the cache's values [default: bf16]
    #[arg(long, value_name = "TYPE", requires = "own_cache")]
    kv_dtype: Option<KvDtype>,
    /// The tokens in one of the cache's pages [default: 64]
    #[arg(long, value_name = "N", requires = "own_cache")]
    page_tokens: Option<NonZeroUsize>,
    /// The tokens to move, of a pool four times as large [default: 8192, or as many as fit]
    #[arg(long, value_name = "N")]
    tokens: Option<NonZeroUsize>,
    /// page_first, layer_first or page_major [default: page_first]
    #[arg(long)]
    layout: Option<Layout>,
    /// kernel or copy_engine; kernel,copy_engine shows both [default: the better for each transfer]
    #[arg(long = "carrier", value_name = "CARRIER", value_delimiter = ',')]
    carriers: Vec<Carrier>,
    /// The most blocks that a kernel may use [default: the device's]
    #[arg(long, value_name = "N")]
    block_quota: Option<NonZeroU32>,
    /// Pack bf16 caches, filled with normally distributed values, and show the ratio reached
    #[arg(long)]
    packed: bool,
    /// exact, lossy8, lossy5 or lossy4: code normally distributed values, and show the ratio and the error
    #[arg(long, conflicts_with_all = ["packed", "layout"])]
    codec: Option<Codec>,
    /// Show what each block quota buys
    #[arg(long, conflicts_with = "block_quota")]
    sweep_quota: bool,
}

impl Arguments {
    pub fn run(&self, device: Device) -> Result<Report> {
        let cases = self.cases()?;
        for guess in cases.iter().filter_map(|case| case.guess.as_ref()) {
            let _ = writeln!(std::io::stderr(), "warning: {guess}");
        }
        let trials: Vec<_> = cases.iter().map(|case| Trial::sized(device, case, self.tokens)).collect::<Result<_>>()?;
        let quotas = match self.sweep_quota && !device.is_cpu() {
            true => SWEPT_QUOTAS.map(Some).to_vec(),
            false => vec![self.block_quota.map(NonZeroU32::get)],
        };
        let carriers = match self.carriers.is_empty() || device.is_cpu() {
            true => vec![None],
            false => self.carriers.iter().copied().map(Some).collect(),
        };
        let with_quotas = |&carrier| quotas.iter().map(move |&block_quota| Setting { carrier, block_quota });
        let settings: Vec<_> = carriers.iter().flat_map(with_quotas).collect();

        let keeping = Keeping { layout: self.layout.unwrap_or_default(), packed: self.packed, codec: self.codec };

        let progress = super::progress(trials.len());
        progress.set_message("timing one large copy");
        let link = link_rates(device, trials.iter().map(Trial::bytes).max().unwrap_or_default())?;
        let mut report = Report::new(device, link, self.sweep_quota || self.block_quota.is_some());
        for trial in &trials {
            progress.inc(1);
            report.results.extend(trial.run(keeping, &settings, &progress)?);
        }
        Ok(report)
    }

    fn cases(&self) -> Result<Vec<Case>> {
        let dtype = self.kv_dtype.unwrap_or(KvDtype::Bf16);
        let (tp, page_tokens) = (self.tp.map_or(1, NonZeroUsize::get), self.page_tokens.map_or(64, NonZeroUsize::get));
        let case = |stem: &str, shape| Case::new(stem, shape, page_tokens, dtype);
        Ok(match (&self.model, &self.shape) {
            (Some(path), _) => {
                let Model { name, shape, guess } = Model::read(path, Rank { tp, value_bytes: dtype.bytes() })?;
                vec![Case { guess, ..case(&format!("{name}-tp{tp}"), shape) }]
            }
            (_, Some(shape)) => vec![case("shape", shape.clone())],
            _ => Case::built_in(&self.cases)?,
        })
    }
}
