//! The shape of a model's cache, from its Hugging Face `config.json`.

use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use super::shape::{Row, Shape};
use crate::{Error, Result};

/// Far above any real file, and far below a model's weights named by mistake.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// Far above any real layer count, head count or width. Products of three cannot overflow.
const MAX_FIELD: u64 = 1 << 17;
/// The parser recurses, and has no limit of its own.
const MAX_DEPTH: usize = 100;

const KINDS_WITH_ROWS: [&str; 6] =
    ["attention", "full_attention", "sliding_attention", "chunked_attention", "indexed_attention", "hybrid"];
const KINDS_WITHOUT_ROWS: [&str; 5] = ["linear_attention", "mamba", "conv", "mlp", "moe"];
/// Fields that give some layers a cache of another shape, or a part in another layer's.
const IRREGULAR: [&str; 6] =
    ["per_layer_config", "global_head_dim", "block_configs", "block_types", "kv_source_layers", "n_recurrent_loops"];

/// The model's type, and one rank's share of its cache.
pub fn read(path: &Path, tp: usize, value_bytes: usize) -> Result<(String, Shape)> {
    let file = if path.is_dir() { path.join("config.json") } else { path.into() };
    let read = || {
        let config = Config::parse(&read_text(&file)?)?;
        let rows = config.row_values(tp)?.iter().map(|values| Row::per_token(values * value_bytes)).collect();
        let layers = config.attention_layers()?;
        Ok((config.model_type().escape_debug().to_string(), Shape::of_layers(vec![rows; layers])?))
    };
    read().map_err(|cause: String| Error::invalid(file.display(), cause))
}

fn read_text(file: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(file).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| cause.to_string())? as u64 > MAX_FILE_BYTES {
        return Err(format!("it is over {} MiB, which no config.json is", MAX_FILE_BYTES >> 20));
    }
    String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text".into())
}

/// The fields of the language model.
struct Config(Map<String, Value>);

impl Config {
    fn parse(text: &str) -> Result<Self, String> {
        let deeper = |depth: usize, bracket| match bracket {
            "[" | "{" => (depth < MAX_DEPTH).then_some(depth + 1),
            _ => Some(depth.saturating_sub(1)),
        };
        let depth = text.matches(['[', '{', ']', '}']).try_fold(0, deeper);
        depth.ok_or_else(|| format!("it nests over {MAX_DEPTH} deep, which no config.json does"))?;
        // JSON5, because Python writes `Infinity` into these files.
        let json = text.trim_start_matches('\u{feff}');
        let mut fields: Map<_, _> =
            json5::from_str(json).map_err(|cause| format!("it is not a JSON object: {cause}"))?;
        // A multimodal model nests its language model.
        for name in ["thinker_config", "text_config", "llm_config", "language_config"] {
            if let Some(Value::Object(nested)) = fields.remove(name) {
                fields = nested;
            }
        }
        if let Some(Value::Object(mut attention)) = fields.remove("attn_config") {
            attention.extend(fields);
            fields = attention;
        }
        if let Some(Value::Object(mut linear)) = fields.remove("linear_attn_config") {
            fields.extend(linear.remove_entry("full_attn_layers"));
        }
        Ok(Self(fields))
    }

    /// The first of `names` that is there and not null.
    fn first_given<'a>(&self, names: &[&'a str]) -> Option<(&'a str, &Value)> {
        names.iter().find_map(|&name| Some((name, self.0.get(name).filter(|value| !value.is_null())?)))
    }

    fn optional(&self, names: &[&str]) -> Result<Option<usize>, String> {
        let number = |(name, value): (&str, &Value)| {
            let whole =
                value.as_f64().filter(|number| number.fract() == 0.0 && (1.0..=MAX_FIELD as f64).contains(number));
            whole
                .map(|number| number as usize)
                .ok_or_else(|| format!("{name} is {value}, not a whole number from 1 to {MAX_FIELD}"))
        };
        self.first_given(names).map(number).transpose()
    }

    fn required(&self, names: &[&str]) -> Result<usize, String> {
        self.optional(names)?.ok_or_else(|| format!("it has no {}", names.join(" or ")))
    }

    fn model_type(&self) -> &str {
        self.0.get("model_type").and_then(Value::as_str).unwrap_or("model")
    }

    fn is_set(&self, name: &str) -> bool {
        self.0.get(name) == Some(&Value::Bool(true))
    }

    /// The layers that keep rows for each token. Others keep a state, or read another layer's rows or an image's.
    fn attention_layers(&self) -> Result<usize, String> {
        let list = |names| self.first_given(names).and_then(|(name, value)| Some((name, value.as_array()?)));
        let attending = if let Some((name, kinds)) = list(&["layer_types", "layers_block_type"]) {
            let count = |kind: &Value| match kind.as_str().unwrap_or_default() {
                kind if KINDS_WITH_ROWS.contains(&kind) => Ok(1),
                kind if KINDS_WITHOUT_ROWS.contains(&kind) => Ok(0),
                _ => Err(format!("{name} has {kind}, a kind of layer whose cache is not known")),
            };
            kinds.iter().map(count).sum::<Result<_, _>>()?
        } else if let Some((_, numbers)) = list(&["attn_layer_indices", "full_attn_idxs", "full_attn_layers"]) {
            numbers.len()
        } else if let Some(pattern) = self.0.get("hybrid_override_pattern").and_then(Value::as_str) {
            pattern.matches('*').count()
        } else if self.model_type() == "longcat_flash" {
            2 * self.required(&["num_layers"])? // Each of its layers attends twice.
        } else {
            self.required(&["num_hidden_layers", "n_layer", "n_layers", "num_layers"])?
                / self.optional(&["full_attention_interval", "attn_layer_period"])?.unwrap_or(1)
        };
        let sharing = self.0.get("num_kv_shared_layers").and_then(Value::as_f64).unwrap_or(0.0) as usize;
        let on_images = list(&["cross_attention_layers"]).map_or(0, |(_, numbers)| numbers.len());
        let layers = attending.saturating_sub(sharing).saturating_sub(on_images);
        if (1..=MAX_FIELD as usize).contains(&layers) {
            Ok(layers)
        } else {
            Err(format!("it has {layers} attention layers"))
        }
    }

    /// The values in a row of each of a layer's buffers, on one of `tp` ranks.
    fn row_values(&self, tp: usize) -> Result<Vec<usize>, String> {
        if let Some((name, _)) = self.first_given(&IRREGULAR) {
            return Err(format!("it has {name}, but the benchmark's layers must all be alike"));
        }
        // MLA keeps one latent row, whole on every rank.
        if let Some(rank) = self.optional(&["kv_lora_rank"])? {
            return Ok(vec![rank + self.required(&["qk_rope_head_dim"])?]);
        }
        let heads = match self.model_type() {
            // In other families this counts the heads of a recurrent layer.
            "gpt_neo" => self.required(&["num_heads"])?,
            _ => self.required(&["num_attention_heads", "n_head", "n_heads"])?,
        };
        let kv_heads = match self.is_set("multi_query") && !self.is_set("new_decoder_architecture") {
            true => 1,
            false => self
                .optional(&["num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num"])?
                .unwrap_or(heads),
        };
        let head_dim = match self.optional(&["head_dim", "attention_head_dim", "kv_channels"])? {
            Some(head_dim) => head_dim,
            // Its files leave out what equals the default, which does not follow from the hidden size.
            None if self.model_type().starts_with("gemma") => 256,
            None => match self.required(&["hidden_size", "n_embd", "d_model"])? {
                hidden if hidden.is_multiple_of(heads) => hidden / heads,
                hidden => {
                    return Err(format!(
                        "it has no head_dim, and {heads} heads do not divide a hidden size of {hidden}"
                    ));
                }
            },
        };
        // With fewer KV heads than ranks, each rank keeps a copy of one.
        if !kv_heads.is_multiple_of(tp) && !tp.is_multiple_of(kv_heads) {
            return Err(format!("its {kv_heads} KV heads cannot be shared evenly by --tp {tp}"));
        }
        let ours = kv_heads.div_ceil(tp);
        Ok(vec![ours * head_dim, ours * self.optional(&["v_head_dim"])?.unwrap_or(head_dim)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LLAMA: &str =
        r#"{"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}"#;

    fn shape(text: &str, tp: usize) -> Result<(usize, Vec<usize>), String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), text).unwrap();
        let (_, shape) = read(folder.path(), tp, 2).map_err(|error| error.to_string())?;
        Ok((shape.layer_count(), shape.groups()[0].rows.iter().map(|row| row.bytes).collect()))
    }

    #[test]
    fn ranks_share_the_kv_heads() {
        assert_eq!(shape(LLAMA, 1), Ok((80, vec![2048, 2048])));
        assert_eq!(shape(LLAMA, 8), Ok((80, vec![256, 256])));
        assert_eq!(shape(LLAMA, 16), Ok((80, vec![256, 256])));
        assert!(shape(LLAMA, 3).unwrap_err().contains("8 KV heads"));
    }

    #[test]
    fn mla_has_one_buffer_whatever_the_ranks() {
        let deepseek = r#"{"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128}"#;
        assert_eq!(shape(deepseek, 8), Ok((61, vec![1152])));
    }

    #[test]
    fn real_files_vary_in_form() {
        let plain = shape(LLAMA, 1);
        assert_eq!(shape(&format!("\u{feff}{LLAMA}\r\n"), 1), plain);
        assert_eq!(shape(&format!(r#"{{"hidden_size": 1, "text_config": {LLAMA}}}"#), 1), plain);
        assert_eq!(shape(&LLAMA.replace('}', r#", "head_dim": null, "text_config": null}"#), 1), plain);
        assert_eq!(shape(&LLAMA.replace(": 8,", ": null,"), 1), Ok((80, vec![16_384, 16_384])));
        assert_eq!(shape(&LLAMA.replace('}', r#", "head_dim": 192, "v_head_dim": 128}"#), 8), Ok((80, vec![384, 256])));
        assert_eq!(shape(r#"{"n_layer": 12, "n_head": 12, "n_embd": 768}"#, 1), Ok((12, vec![1536, 1536])));
        assert_eq!(
            shape(r#"{"n_layer": 40, "n_head": 48, "n_embd": 6144, "multi_query": true}"#, 1),
            Ok((40, vec![256, 256]))
        );
    }

    #[test]
    fn hybrid_models_count_their_attention_layers() {
        let with = |fields: &str| shape(&LLAMA.replace('}', &format!(", {fields}}}")), 1).unwrap().0;
        assert_eq!(with(r#""layer_types": ["linear_attention", "full_attention", "sliding_attention", "mamba"]"#), 2);
        assert_eq!(with(r#""hybrid_override_pattern": "M-M*-M*", "time_step_limit": [0.0, Infinity]"#), 2);
        assert_eq!(with(r#""full_attention_interval": 4"#), 20);
        assert_eq!(with(r#""attn_layer_indices": [9, 18, 27]"#), 3);
        assert_eq!(with(r#""layers_block_type": ["mamba", "hybrid", "mamba"]"#), 1);
        assert_eq!(with(r#""full_attn_idxs": [2, 5], "layer_types": null"#), 2);
        assert_eq!(with(r#""linear_attn_config": {"kda_layers": [1, 2, 3], "full_attn_layers": [4]}"#), 1);
        assert_eq!(with(r#""num_kv_shared_layers": 15"#), 65);
        assert_eq!(with(r#""num_kv_shared_layers": 0, "cross_attention_layers": [3, 8]"#), 78);
        assert_eq!(with(r#""model_type": "longcat_flash", "num_layers": 28"#), 56);
    }

    #[test]
    fn families_have_names_and_defaults_of_their_own() {
        let gemma = r#"{"text_config": {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16,
            "num_key_value_heads": 8, "num_hidden_layers": 48}}"#;
        assert_eq!(shape(gemma, 1), Ok((48, vec![4096, 4096])));
        let zamba = LLAMA.replace('}', r#", "kv_channels": 80, "attention_head_dim": 160}"#);
        assert_eq!(shape(&zamba, 8), Ok((80, vec![320, 320])));
        assert_eq!(shape(&format!(r#"{{"thinker_config": {{"text_config": {LLAMA}}}}}"#), 1), shape(LLAMA, 1));
        let neo = r#"{"model_type": "gpt_neo", "num_layers": 24, "num_heads": 16, "hidden_size": 2048}"#;
        assert_eq!(shape(neo, 1), Ok((24, vec![4096, 4096])));
        assert!(shape(&neo.replace("gpt_neo", "mamba2"), 1).unwrap_err().contains("no num_attention_heads"));
        let mpt = Config::parse(r#"{"model_type": "mpt", "attn_config": {"model_type": ""}}"#).unwrap();
        assert_eq!(mpt.model_type(), "mpt");
        let nested = r#"{"n_layers": 40, "n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}}"#;
        assert_eq!(shape(nested, 1), Ok((40, vec![2048, 2048])));
    }

    #[test]
    fn what_is_wrong_is_named() {
        for (text, cause) in [
            (LLAMA.replace("num_hidden_layers", "depth"), "no num_hidden_layers"),
            (LLAMA.replace("80", "0"), "num_hidden_layers is 0"),
            (LLAMA.replace("64", "\"64\""), "num_attention_heads is \"64\""),
            (LLAMA.replace("8192", "100"), "no head_dim"),
            (LLAMA.replace('}', ""), "line 1"),
            (LLAMA.replace('}', r#", "per_layer_config": {"5": {"head_dim": 512}}}"#), "per_layer_config"),
            (LLAMA.replace('}', r#", "block_configs": [{"attention": {"no_op": true}}]}"#), "block_configs"),
            (LLAMA.replace('}', r#", "layer_types": ["hybrid_sliding"]}"#), "layer_types has \"hybrid_sliding\""),
            (LLAMA.replace("80", &"[".repeat(200_000)), "nests over 100 deep"),
        ] {
            assert!(shape(&text, 1).unwrap_err().contains(cause), "{text}");
        }
    }
}
