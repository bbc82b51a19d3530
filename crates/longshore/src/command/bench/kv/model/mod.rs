//! The shape of a model's cache, from its Hugging Face `config.json`.

mod config;
mod doubts;
mod family;
mod file;
mod heads;
mod latents;
mod layers;
#[cfg(test)]
mod tests;

use std::path::Path;

use super::shape::{Row, Shape};
use crate::{Error, Result};
use config::Config;
use family::{Cache, Family};

/// The rows of each layer that has any.
type Layers = Vec<Vec<Row>>;

/// How one of `tp` tensor-parallel ranks keeps its cache.
#[derive(Clone, Copy)]
pub struct Rank {
    pub tp: usize,
    pub value_bytes: usize,
}

impl Rank {
    fn is_fp8(self) -> bool {
        self.value_bytes == 1
    }
}

pub struct Model {
    pub name: String,
    /// Of one rank's cache.
    pub shape: Shape,
    /// The warning, if the shape is a guess.
    pub guess: Option<String>,
}

impl Model {
    pub fn read(path: &Path, rank: Rank) -> Result<Self> {
        let file = file::find(path).map_err(|cause| Error::invalid(path.display(), cause))?;
        let model = file::read(&file).and_then(|fields| Self::new(Config::new(fields), rank));
        model.map_err(|cause| Error::invalid(file.display(), cause))
    }

    fn new(mut config: Config, rank: Rank) -> Result<Self, String> {
        let family = Family::of(&config);
        let cache = family.as_ref().map(|family| family.cache);
        doubts::check_has_a_cache(&config, cache)?;
        config.defaults = family.as_ref().map(Family::defaults).unwrap_or_default();

        let (read_as, layers) = match cache {
            Some(cache @ Cache::LocalAndGlobalHeads) => (cache, heads::local_and_global(&config, rank)),
            Some(cache @ Cache::IndexedHeads) => (cache, heads::indexed(&config, rank)),
            Some(cache @ Cache::CompressedLatent) => (cache, latents::compressed(&config, rank)),
            _ if latents::is_mla(&config) => (Cache::Latent, latents::mla(&config, rank)),
            _ => (Cache::Heads, heads::alike(&config, rank)),
        };
        let encoder_decoder = doubts::encoder_decoder(&config, cache);
        let shape = match doubts::check_is_regular(&config, read_as).and(layers).and_then(Shape::of_layers) {
            Ok(shape) => shape,
            Err(cause) => {
                return Err(format!("{}; --shape states a cache without a file", encoder_decoder.unwrap_or(cause)));
            }
        };
        let doubt = encoder_decoder.or_else(|| doubts::reason_to_doubt(&config, family.as_ref(), read_as));
        let guess =
            doubt.map(|reason| format!("the model's shape, {shape}, is a guess: {reason}; --shape states another"));
        let name = config.text("model_type").unwrap_or("model").escape_debug().to_string();
        Ok(Self { name, shape, guess })
    }
}
