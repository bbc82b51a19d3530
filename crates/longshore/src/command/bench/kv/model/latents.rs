//! Caches of one latent that all heads read. It is whole on every rank, and so is an indexer's key.

use serde_json::Value;

use super::config::{Config, whole};
use super::{Layers, Rank, Row, layers};

/// In DeepSeek-V4, only the layers that compress this many tokens into a row have an indexer.
const INDEXED_RATIO: usize = 4;

pub fn is_mla(config: &Config) -> bool {
    config.has("kv_lora_rank") && config.flag("use_mla") != Some(false)
}

pub fn has_indexer(config: &Config) -> bool {
    config.has("index_topk") && config.has("index_head_dim")
}

/// MLA, with or without the indexer of DeepSeek's sparse attention.
pub fn mla(config: &Config, rank: Rank) -> Result<Layers, String> {
    let latent = config.required(&["kv_lora_rank"])?;
    let rope = config.count("qk_rope_head_dim")?.ok_or("it has no qk_rope_head_dim")?;
    let is_sparse = has_indexer(config);
    // Sparse attention's fp8 leaves the rotated part in bf16.
    let row = Row::per_token(match is_sparse && rank.is_fp8() {
        true => scaled_fp8_bytes(latent) + 2 * rope,
        false => (latent + rope) * rank.value_bytes,
    });
    let rows = |layer| match is_sparse && !borrows_an_index(config, layer)? {
        true => Ok(vec![row, index_row(config, config.optional(&["index_kpool"])?.unwrap_or(1))?]),
        false => Ok(vec![row]),
    };
    layers::with_rows(config)?.into_iter().map(rows).collect()
}

/// Whether a layer attends to the tokens that an earlier layer's indexer chose.
fn borrows_an_index(config: &Config, layer: usize) -> Result<bool, String> {
    Ok(match config.first(&["indexer_types", "index_topk_pattern"]) {
        Some((_, Value::String(letters))) => letters.as_bytes().get(layer) == Some(&b'S'),
        Some((_, kinds)) => kinds.get(layer).is_some_and(|kind| kind == "shared" || kind == "S"),
        None => {
            let period = config.count("index_topk_freq")?.unwrap_or(1).max(1);
            let offset = config.count("index_skip_topk_offset")?.unwrap_or(2);
            !(layer + 1).saturating_sub(offset).is_multiple_of(period)
        }
    })
}

/// DeepSeek-V4. Each layer's window of recent tokens is left out, because it does not grow with the context.
pub fn compressed(config: &Config, rank: Rank) -> Result<Layers, String> {
    let (width, rope) = (config.required(&["head_dim"])?, config.count("qk_rope_head_dim")?.unwrap_or(0));
    let unrotated = width.checked_sub(rope).ok_or("its qk_rope_head_dim is more than its head_dim")?;
    // Its fp8 has a one-byte scale for every 64 values, a byte of padding, and the rotated part in bf16.
    let bytes = if rank.is_fp8() { unrotated + unrotated / 64 + 1 + 2 * rope } else { width * rank.value_bytes };
    let mut layers = Vec::new();
    for layer in 0..layers::count(config)? {
        match compression_ratio(config, layer)? {
            0 | 1 => {}
            tokens @ INDEXED_RATIO => layers.push(vec![Row { bytes, tokens }, index_row(config, tokens)?]),
            tokens => layers.push(vec![Row { bytes, tokens }]),
        }
    }
    Ok(layers)
}

/// DeepSeek's files list the ratios. Those that transformers saves list kinds of layer, and a ratio for each kind.
fn compression_ratio(config: &Config, layer: usize) -> Result<usize, String> {
    let (name, entries) = config.list(&["compress_ratios", "layer_types"]).ok_or("it has no compress_ratios")?;
    match entries.get(layer).ok_or_else(|| format!("{name} has no entry for layer {layer}"))? {
        Value::String(kind) if kind == "sliding_attention" => Ok(0),
        Value::String(kind) => {
            config.optional(&[kind])?.ok_or_else(|| format!("{name} has {kind:?}, which compress_rates lacks"))
        }
        ratio => whole("an entry of compress_ratios", ratio, 0),
    }
}

/// Engines keep an indexer's keys in fp8, whatever the cache's type.
fn index_row(config: &Config, tokens: usize) -> Result<Row, String> {
    Ok(Row { bytes: scaled_fp8_bytes(config.required(&["index_head_dim"])?), tokens })
}

/// With an fp32 scale for every 128 values.
fn scaled_fp8_bytes(values: usize) -> usize {
    values + values / 128 * 4
}
