//! What a `model_type` says of a cache.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::config::Config;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Cache {
    Heads,
    LocalAndGlobalHeads,
    IndexedHeads,
    Latent,
    CompressedLatent,
    /// That of the language model which it nests, unchanged.
    Nested,
    Encoder,
    EncoderDecoder,
    Recurrent,
}

/// A line of `families.csv`. The defaults are those of the family's class in transformers.
#[derive(Clone, Deserialize)]
pub struct Family {
    /// Parted by spaces.
    model_types: String,
    pub cache: Cache,
    layers: Option<usize>,
    hidden_size: Option<usize>,
    heads: Option<usize>,
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
    /// The members of a JSON5 object.
    other_defaults: Option<String>,
    /// Fields that have no default to rely on, parted by spaces. `a|b` is either.
    needs: Option<String>,
}

impl Family {
    pub fn all() -> Vec<Self> {
        let mut reader = csv::ReaderBuilder::new();
        let records = reader.flexible(true).comment(Some(b'#')).from_reader(&include_bytes!("families.csv")[..]);
        records.into_deserialize().collect::<Result<_, _>>().expect("families.csv is well-formed")
    }

    pub fn named(model_type: &str) -> Option<Self> {
        Self::all().into_iter().find(|family| family.model_types().any(|name| name == model_type))
    }

    /// The outermost model with a cache of its own decides: MiniMax-M3's files call their language model an M2.
    pub fn of(config: &Config) -> Option<Self> {
        let mut known = config.model_types.iter().filter_map(|name| Self::named(name));
        known.find(|family| family.cache != Cache::Nested)
    }

    pub fn model_types(&self) -> impl Iterator<Item = &str> {
        self.model_types.split(' ')
    }

    pub fn defaults(&self) -> Map<String, Value> {
        let others = format!("{{{}}}", self.other_defaults.as_deref().unwrap_or_default());
        let mut defaults: Map<_, _> = json5::from_str(&others).expect("families.csv is well-formed");
        for (name, value) in [
            ("num_hidden_layers", self.layers),
            ("hidden_size", self.hidden_size),
            ("num_attention_heads", self.heads),
            ("num_key_value_heads", self.kv_heads),
            ("head_dim", self.head_dim),
        ] {
            defaults.insert(name.into(), value.into());
        }
        defaults
    }

    /// A field that the family needs and `config` lacks.
    pub fn missing_from(&self, config: &Config) -> Option<String> {
        let mut needs = self.needs.as_deref().unwrap_or_default().split_whitespace();
        needs.find(|names| !names.split('|').any(|name| config.has(name))).map(|names| names.replace('|', " or "))
    }
}
