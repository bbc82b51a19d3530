//! Which of a model's layers keep rows for its tokens. Others keep a state, or read another layer's rows or an image's.

use std::collections::HashSet;

use serde_json::Value;

use super::config::{Config, whole};
use crate::command::bench::kv::shape::check_layer_count;

const KINDS_WITH_ROWS: [&str; 8] = [
    "attention",
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "indexed_attention",
    "deepseek_sparse_attention",
    "minimax_m3_sparse",
    "hybrid",
];
const KINDS_WITHOUT_ROWS: [&str; 5] = ["linear_attention", "mamba", "conv", "mlp", "moe"];

/// All of them, with rows or without.
pub fn count(config: &Config) -> Result<usize, String> {
    match config.text("model_type") {
        // Each of its layers attends twice.
        Some("longcat_flash") if config.has("num_layers") => Ok(2 * config.required(&["num_layers"])?),
        _ => config.required(&["num_hidden_layers", "n_layer", "n_layers", "num_layers"]),
    }
}

/// The numbers of the layers with rows of their own.
pub fn with_rows(config: &Config) -> Result<Vec<usize>, String> {
    let mut layers = attending(config)?;
    check_layer_count(layers.len())?;
    if let Some((name, on_images)) = config.list(&["cross_attention_layers"]) {
        let on_images: HashSet<_> = numbers(name, on_images)?.into_iter().collect();
        layers.retain(|layer| !on_images.contains(layer));
    }
    layers.truncate(layers.len().saturating_sub(config.count("num_kv_shared_layers")?.unwrap_or(0)));
    Ok(layers)
}

fn attending(config: &Config) -> Result<Vec<usize>, String> {
    if let Some((name, kinds)) = config.list(&["layer_types", "layers_block_type"]) {
        let attends = |(layer, kind): (usize, &Value)| match kind.as_str().unwrap_or_default() {
            kind if KINDS_WITH_ROWS.contains(&kind) => Some(Ok(layer)),
            kind if KINDS_WITHOUT_ROWS.contains(&kind) => None,
            _ => Some(Err(format!("{name} has {kind}, a kind of layer whose cache is not known"))),
        };
        kinds.iter().enumerate().filter_map(attends).collect()
    } else if let Some((name, listed)) = config.list(&["attn_layer_indices", "full_attn_idxs", "full_attn_layers"]) {
        numbers(name, listed)
    } else if let Some(pattern) = config.text("hybrid_override_pattern") {
        Ok(pattern.match_indices('*').map(|(layer, _)| layer).collect())
    } else {
        let count = count(config)?;
        let period = config.optional(&["full_attention_interval", "attn_layer_period"])?.unwrap_or(1);
        Ok((config.count("attn_layer_offset")?.unwrap_or(period - 1)..count).step_by(period).collect())
    }
}

fn numbers(name: &str, listed: &[Value]) -> Result<Vec<usize>, String> {
    let name = format!("an entry of {name}");
    listed.iter().map(|entry| whole(&name, entry, 0)).collect()
}
