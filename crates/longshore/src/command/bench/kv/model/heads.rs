//! Caches of keys and values for each head, which tensor-parallel ranks share out.

use std::collections::HashMap;

use serde_json::Value;

use super::config::Config;
use super::{Layers, Rank, Row, layers};

const KV_HEADS: [&str; 6] =
    ["num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num"];

#[derive(Clone, Copy)]
struct Heads {
    count: usize,
    key_width: usize,
    /// If it is not the key's.
    value_width: Option<usize>,
}

impl Heads {
    fn read(config: &Config) -> Result<Self, String> {
        let model_type = config.text("model_type").unwrap_or_default();
        let query_heads = match model_type {
            // In other families this counts the heads of a recurrent layer.
            "gpt_neo" if config.has("num_heads") => config.required(&["num_heads"])?,
            _ => config.required(&["num_attention_heads", "n_head", "n_heads"])?,
        };
        let count = if config.flag("multi_query") == Some(true) && config.flag("new_decoder_architecture") != Some(true)
        {
            1
        } else if config.flag("multi_query_attention") == Some(false) {
            query_heads
        } else {
            config.optional(&KV_HEADS)?.unwrap_or(query_heads)
        };
        let key_width = match config.optional(&["head_dim", "attention_head_dim", "kv_channels"])? {
            Some(width) => width,
            // The best guess for a new Gemma, whose files leave out what equals this default.
            None if model_type.starts_with("gemma") => 256,
            None => match config.required(&["hidden_size", "n_embd", "n_embed", "d_model", "dim"])? {
                hidden if hidden.is_multiple_of(query_heads) => hidden / query_heads,
                hidden => {
                    return Err(format!(
                        "it has no head_dim, and {query_heads} heads do not divide a hidden size of {hidden}"
                    ));
                }
            },
        };
        Ok(Self { count, key_width, value_width: config.optional(&["v_head_dim"])? })
    }

    /// With the count and the width that these fields give, where they do.
    fn changed(self, config: &Config, count: Option<&str>, width: &str) -> Result<Self, String> {
        Ok(Self {
            count: config.optional(count.as_slice())?.unwrap_or(self.count),
            key_width: config.optional(&[width])?.unwrap_or(self.key_width),
            ..self
        })
    }

    fn rows(self, rank: Rank) -> Result<Vec<Row>, String> {
        let (count, tp) = (self.count, rank.tp);
        // With fewer KV heads than ranks, each rank keeps a copy of one.
        if !count.is_multiple_of(tp) && !tp.is_multiple_of(count) {
            return Err(format!("its {count} KV heads cannot be shared evenly by --tp {tp}"));
        }
        let row = |width| Row::per_token(count.div_ceil(tp) * width * rank.value_bytes);
        Ok(vec![row(self.key_width), row(self.value_width.unwrap_or(self.key_width))])
    }
}

/// MHA, GQA or MQA, the same in every layer.
pub fn alike(config: &Config, rank: Rank) -> Result<Layers, String> {
    let count = layers::with_rows(config)?.len();
    Ok(vec![Heads::read(config)?.rows(rank)?; count])
}

/// Gemma 4, whose global layers have heads of their own. Engines keep both K and V even where one weight makes them.
pub fn local_and_global(config: &Config, rank: Rank) -> Result<Layers, String> {
    let (local, last) = (Heads::read(config)?, layers::count(config)? - 1);
    let global_count = (config.flag("attention_k_eq_v") == Some(true)).then_some("num_global_key_value_heads");
    let global = local.changed(config, global_count, "global_head_dim")?;
    let is_global = |layer: usize| {
        layer == last || config.of_layer("layer_types", layer).map_or(layer % 6 == 5, |kind| kind == "full_attention")
    };
    let stated = config.get("per_layer_config").map(|changes| by_layer(changes, local)).transpose()?;
    let heads = |layer| match &stated {
        Some(stated) => *stated.get(&layer).unwrap_or(&local),
        None if is_global(layer) => global,
        None => local,
    };
    layers::with_rows(config)?.into_iter().map(|layer| heads(layer).rows(rank)).collect()
}

/// The form in which transformers saves layers that differ.
fn by_layer(per_layer_config: &Value, usual: Heads) -> Result<HashMap<usize, Heads>, String> {
    let malformed = || "per_layer_config does not map layers' numbers to their fields".to_owned();
    let entry = |(layer, fields): (&String, &Value)| {
        let fields = Config::new(fields.as_object().ok_or_else(malformed)?.clone());
        Ok((layer.parse().map_err(|_| malformed())?, usual.changed(&fields, Some("num_key_value_heads"), "head_dim")?))
    };
    per_layer_config.as_object().ok_or_else(malformed)?.iter().map(entry).collect()
}

/// MiniMax-M3, whose sparse layers also keep an indexer's one head: whole on every rank, and in 16 bits.
pub fn indexed(config: &Config, rank: Rank) -> Result<Layers, String> {
    let heads = Heads::read(config)?.rows(rank)?;
    let index = Row::per_token(2 * config.required(&["sparse_index_dim", "index_head_dim"])?);
    let is_zero = |name, layer| config.of_layer(name, layer).map(|entry| entry.as_f64() == Some(0.0) || entry == false);
    let rows = |layer| {
        let is_sparse = match config.of_layer("layer_types", layer) {
            Some(kind) => kind != "full_attention",
            None => is_zero("sparse_attention_freq", layer) == Some(false),
        };
        let has_values = is_zero("sparse_disable_index_value", layer) == Some(true);
        let index_rows = if is_sparse { 1 + usize::from(has_values) } else { 0 };
        [heads.clone(), vec![index; index_rows]].concat()
    };
    Ok(layers::with_rows(config)?.into_iter().map(rows).collect())
}
