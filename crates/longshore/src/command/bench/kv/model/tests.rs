use super::*;

const LLAMA: &str =
    r#"{"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}"#;

fn model(text: &str, tp: usize) -> Result<Model, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), text).unwrap();
    Model::read(folder.path(), Rank { tp, value_bytes: 2 }).map_err(|error| error.to_string())
}

fn shape(text: &str, tp: usize) -> Result<String, String> {
    model(text, tp).map(|model| model.shape.to_string())
}

fn llama_with(fields: &str) -> String {
    LLAMA.replace('}', &format!(", {fields}}}"))
}

#[test]
fn ranks_share_the_kv_heads() {
    assert_eq!(shape(LLAMA, 1), Ok("80x2048+2048".into()));
    assert_eq!(shape(LLAMA, 8), Ok("80x256+256".into()));
    assert_eq!(shape(LLAMA, 16), Ok("80x256+256".into()));
    assert!(shape(LLAMA, 3).unwrap_err().contains("8 KV heads"));
}

#[test]
fn mla_has_one_buffer_whatever_the_ranks() {
    let deepseek = r#"{"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128}"#;
    assert_eq!(shape(deepseek, 8), Ok("61x1152".into()));
}

#[test]
fn real_files_vary_in_form() {
    let plain = shape(LLAMA, 1);
    assert_eq!(shape(&format!("\u{feff}{LLAMA}\r\n"), 1), plain);
    assert_eq!(shape(&format!(r#"{{"hidden_size": 1, "text_config": {LLAMA}}}"#), 1), plain);
    assert_eq!(shape(&llama_with(r#""head_dim": null, "text_config": null"#), 1), plain);
    assert_eq!(shape(&LLAMA.replace(": 8,", ": null,"), 1), Ok("80x16384+16384".into()));
    assert_eq!(shape(&llama_with(r#""head_dim": 192, "v_head_dim": 128"#), 8), Ok("80x384+256".into()));
    assert_eq!(shape(r#"{"n_layer": 12, "n_head": 12, "n_embd": 768}"#, 1), Ok("12x1536+1536".into()));
    assert_eq!(
        shape(r#"{"n_layer": 40, "n_head": 48, "n_embd": 6144, "multi_query": true}"#, 1),
        Ok("40x256+256".into())
    );
}

#[test]
fn hybrid_models_count_their_attention_layers() {
    let with = |fields: &str| model(&llama_with(fields), 1).unwrap().shape.layer_count();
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
    assert_eq!(shape(gemma, 1), Ok("48x4096+4096".into()));
    let zamba = llama_with(r#""kv_channels": 80, "attention_head_dim": 160"#);
    assert_eq!(shape(&zamba, 8), Ok("80x320+320".into()));
    assert_eq!(shape(&format!(r#"{{"thinker_config": {{"text_config": {LLAMA}}}}}"#), 1), shape(LLAMA, 1));
    let neo = r#"{"model_type": "gpt_neo", "num_layers": 24, "num_heads": 16, "hidden_size": 2048}"#;
    assert_eq!(shape(neo, 1), Ok("24x4096+4096".into()));
    assert!(shape(&neo.replace("gpt_neo", "new_mamba"), 1).unwrap_err().contains("no num_attention_heads"));
    let mpt = llama_with(r#""model_type": "mpt", "attn_config": {"model_type": ""}"#);
    assert_eq!(model(&mpt, 1).unwrap().name, "mpt");
    let nested = r#"{"n_layers": 40, "n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}}"#;
    assert_eq!(shape(nested, 1), Ok("40x2048+2048".into()));
}

#[test]
fn what_is_wrong_is_named() {
    for (text, cause) in [
        (LLAMA.replace("num_hidden_layers", "depth"), "no num_hidden_layers"),
        (LLAMA.replace("80", "NaN"), "num_hidden_layers is null, NaN"),
        (LLAMA.replace("80", "0"), "num_hidden_layers is 0"),
        (LLAMA.replace("64", "\"64\""), "num_attention_heads is \"64\""),
        (LLAMA.replace("8192", "100"), "no head_dim"),
        (LLAMA.replace('}', ""), "line 1"),
        (llama_with(r#""per_layer_config": {"5": {"head_dim": 512}}"#), "per_layer_config"),
        (llama_with(r#""block_configs": [{"attention": {"no_op": true}}]"#), "block_configs"),
        (llama_with(r#""layer_types": ["hybrid_sliding"]"#), "layer_types has \"hybrid_sliding\""),
        (LLAMA.replace("80", &"[".repeat(200_000)), "nests over 100 deep"),
        (LLAMA.replace("80", "131073"), "from 1 to 131072"),
        (LLAMA.replace("8192", "1e300"), "from 1 to 131072"),
        (llama_with(&format!(r#""hybrid_override_pattern": "{}""#, "*".repeat(200_000))), "200000 attention layers"),
        (llama_with(r#""num_kv_shared_layers": 80"#), "0 attention layers"),
        (r#"{"model_type": "llama", "global_head_dim": 512}"#.into(), "global_head_dim"),
        (r#"{"model_type": "gemma4", "per_layer_config": {"last": {}}}"#.into(), "per_layer_config does not map"),
        (r#"{"model_type": "deepseek_v4", "compress_ratios": [4]}"#.into(), "no entry for layer 1"),
        (r#"{"model_type": "deepseek_v4", "compress_ratios": [-4]}"#.into(), "compress_ratios is -4"),
        (r#"{"model_type": "deepseek_v4", "layer_types": ["new"]}"#.into(), "which compress_rates lacks"),
        (r#"{"model_type": "deepseek_v4", "head_dim": 32}"#.into(), "more than its head_dim"),
    ] {
        assert!(shape(&text, 1).unwrap_err().contains(cause), "{text}");
    }
}

#[test]
fn a_shape_is_a_guess_unless_all_that_bears_on_it_is_known() {
    let llama = llama_with(r#""model_type": "llama""#);
    let nested = |outer| format!(r#"{{"model_type": "{outer}", "text_config": {llama}}}"#);
    assert_eq!(model(&nested("llava"), 1).unwrap().guess, None);
    for (text, reason) in [
        (LLAMA.into(), "has no model_type"),
        (format!(r#"{{"model_type": "llava", "text_config": {LLAMA}}}"#), "has no model_type"),
        (llama_with(r#""model_type": "llama9""#), r#""llama9" is not known"#),
        (nested("new_vl"), r#""new_vl" is not known"#),
        (llama_with(r#""model_type": "new", "compress_ratios": [4]"#), "not known, and its compress_ratios is ignored"),
        (llama_with(r#""model_type": "llama", "index_head_dim": 128"#), "index_head_dim is ignored"),
        (llama_with(r#""model_type": "llama", "kv_lora_rank": 512, "qk_rope_head_dim": 64"#), "attention is not that"),
        (llama_with(r#""model_type": "deepseek_v2", "use_mla": false"#), "attention is not that"),
        (llama_with(r#""model_type": "kimi_linear", "full_attn_layers": [4], "dsa_config": {}"#), "dsa_config"),
        (llama_with(r#""model_type": "kimi_linear""#), "no full_attn_layers or layer_types"),
        (llama_with(r#""model_type": "bert", "is_decoder": true"#), "attention is not that"),
        (llama_with(r#""model_type": "llama", "is_encoder_decoder": true"#), "encoder-decoder"),
    ] {
        let guess = model(&text, 1).unwrap().guess;
        assert!(guess.as_ref().is_some_and(|guess| guess.contains(reason)), "{text}: {guess:?}");
    }
}

#[test]
fn models_of_other_kinds_are_refused_by_their_kind() {
    let bidirectional = r#"{"model_type": "gemma", "use_bidirectional_attention": true}"#;
    for (text, kind) in [
        (r#"{"model_type": "t5", "num_layers": 6, "num_heads": 8, "d_model": 512}"#.into(), "encoder-decoder"),
        (r#"{"model_type": "new", "is_encoder_decoder": true}"#.into(), "encoder-decoder"),
        (r#"{"is_encoder_decoder": true, "text_config": {"is_encoder_decoder": false}}"#.into(), "encoder-decoder"),
        (r#"{"model_type": "blip-2", "text_config": {"model_type": "t5"}}"#.into(), "encoder-decoder"),
        (llama_with(r#""model_type": "bert""#), "bert is an encoder-only"),
        (format!(r#"{{"model_type": "clip", "text_config": {LLAMA}}}"#), "clip is an encoder-only"),
        (llama_with(r#""architectures": ["NewForMaskedLM"]"#), "encoder-only"),
        (llama_with(r#""architectures": ["NewForCTC"]"#), "encoder-only"),
        (llama_with(r#""model_type": "vit", "patch_size": 16"#), "vit is an encoder-only"),
        (bidirectional.into(), "encoder-only"),
        (llama_with(r#""model_type": "mamba2""#), "mamba2 is a recurrent"),
    ] {
        assert!(shape(&text, 1).unwrap_err().contains(kind), "{text}");
    }
    assert!(shape(&format!(r#"{{"model_type": "paligemma", "text_config": {bidirectional}}}"#), 1).is_ok());
    assert!(shape(&llama_with(r#""model_type": "fuyu", "patch_size": 30, "vocab_size": 262144"#), 1).is_ok());
}

#[test]
fn no_model_type_is_listed_twice() {
    let (families, mut seen) = (Family::all(), std::collections::HashSet::new());
    for name in families.iter().flat_map(Family::model_types) {
        assert!(seen.insert(name), "{name}");
    }
}
