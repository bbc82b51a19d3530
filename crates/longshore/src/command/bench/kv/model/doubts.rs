//! Why a file is refused, or its shape is only a guess.

use serde_json::Value;

use super::config::Config;
use super::family::{Cache, Family};
use super::latents;

/// Fields that give some layers a cache of another shape, or a part in another layer's. No guess could be near.
const IRREGULAR: [&str; 6] =
    ["per_layer_config", "global_head_dim", "block_configs", "block_types", "kv_source_layers", "n_recurrent_loops"];

/// Fields that change a cache, and that not every family's reading heeds. A known `model_type` may gain one.
const RESHAPING: [&str; 12] = [
    "index_topk",
    "index_head_dim",
    "compress_ratios",
    "sparse_attention_freq",
    "dsa_config",
    "cli_factor",
    "kv_sharing_config",
    "attn_type_list",
    "hybrid_layer_pattern",
    "swa_num_key_value_heads",
    "swa_head_dim",
    "num_key_value_heads_per_layer",
];

/// Such a model's file may well count layers and heads, so it is refused before they are read.
pub fn check_has_a_cache(config: &Config, family: Option<Cache>) -> Result<(), String> {
    let is_set = |name| config.flag(name) == Some(true);
    let is_encoder = match family {
        // Nested, as in PaliGemma, it is bidirectional over the prompt alone.
        Some(Cache::Heads) => is_set("use_bidirectional_attention") && config.model_types.len() == 1,
        Some(cache) => cache == Cache::Encoder,
        None => {
            let classes = config.list(&["architectures"]).map_or(&[][..], |(_, classes)| classes);
            let is_class = |ending| classes.iter().filter_map(Value::as_str).any(|class| class.ends_with(ending));
            is_class("ForMaskedLM") || is_class("ForCTC") || config.has("patch_size") && !config.has("vocab_size")
        }
    };
    let model = config.model_types.last().map_or("it", String::as_str).escape_debug();
    if is_encoder && !is_set("is_decoder") {
        Err(format!("{model} is an encoder-only model, which keeps no KV cache"))
    } else if family == Some(Cache::Recurrent) {
        Err(format!("{model} is a recurrent model, which keeps a state and no KV cache"))
    } else {
        Ok(())
    }
}

/// The cause to give, for a refusal or a guess, if the model is one.
pub fn encoder_decoder(config: &Config, family: Option<Cache>) -> Option<String> {
    (family == Some(Cache::EncoderDecoder) || config.flag("is_encoder_decoder") == Some(true))
        .then(|| "it is an encoder-decoder model, and only the caches of decoder-only ones are known".into())
}

pub fn check_is_regular(config: &Config, read_as: Cache) -> Result<(), String> {
    match unheeded(config, &IRREGULAR, read_as) {
        Some(name) => Err(format!("it has {name}, so its layers differ in a way that is not known")),
        None => Ok(()),
    }
}

pub fn reason_to_doubt(config: &Config, family: Option<&Family>, read_as: Cache) -> Option<String> {
    let unknown = config.model_types.iter().find(|name| Family::named(name).is_none());
    let of_the_family = match (unknown, family) {
        (Some(name), _) => Some(format!("its model_type {name:?} is not known")),
        (None, None) => Some("its language model has no model_type".into()),
        (None, Some(family)) if family.cache != read_as => Some("its attention is not that of its model_type".into()),
        (None, Some(family)) => family.missing_from(config).map(|names| format!("it has no {names}")),
    };
    let of_a_field = unheeded(config, &RESHAPING, read_as).map(|name| format!("its {name} is ignored"));
    of_the_family.into_iter().chain(of_a_field).reduce(|first, second| format!("{first}, and {second}"))
}

fn unheeded(config: &Config, names: &[&'static str], read_as: Cache) -> Option<&'static str> {
    let heeded: &[&str] = match read_as {
        Cache::LocalAndGlobalHeads => &["per_layer_config", "global_head_dim"],
        Cache::IndexedHeads => &["index_head_dim", "sparse_attention_freq"],
        Cache::Latent if latents::has_indexer(config) => &["index_topk", "index_head_dim"],
        Cache::CompressedLatent => &["index_topk", "index_head_dim", "compress_ratios"],
        _ => &[],
    };
    names.iter().copied().find(|name| config.has(name) && !heeded.contains(name))
}
