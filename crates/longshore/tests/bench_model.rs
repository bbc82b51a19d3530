//! `longshore bench kv --model`.

mod common;

use common::{json, longshore};
use longshore_testing::devices;
use serde_json::{Value, json};
use tempfile::TempDir;

/// Models' fields, and their shapes under some flags. Model-labelled, from the source of SGLang 1.0.1, vLLM 0.33.0
/// and transformers 5.27.1.
const MODELS: &str = include_str!("data/model-shapes.jsonl");
/// The bf16 caches that a forward pass left in transformers 5.27.1: with a family's defaults, and `resized`.
const MEASURED: &str = include_str!("data/transformers-caches.jsonl");

const ONE_PAGE: [&str; 4] = ["--tokens", "1", "--page-tokens", "1"];

fn records(lines: &str) -> impl Iterator<Item = Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap())
}

fn folder_with(name: &str, config: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), config.to_string()).unwrap();
    folder
}

fn result(config: &Value, flags: &[&str]) -> Value {
    let folder = folder_with("config.json", config);
    json(&[&["bench", "kv", "--model", folder.path().to_str().unwrap()], flags].concat())["results"][0].take()
}

fn assert_read_exactly(config: &Value, flags: &str, shape: &Value) {
    let flags: Vec<_> = flags.split_whitespace().chain(["--device", "cpu"]).chain(ONE_PAGE).collect();
    let result = result(config, &flags);
    assert_eq!((&result["shape"], &result["guess"]), (shape, &Value::Null), "{config} {flags:?}");
}

#[test]
fn known_models_are_read_exactly() {
    for model in records(MODELS) {
        for (flags, shape) in model["shapes"].as_object().unwrap() {
            assert_read_exactly(&model["config"], flags, shape);
        }
    }
}

#[test]
fn absent_fields_have_the_defaults_of_transformers() {
    for family in records(MEASURED) {
        let name = &family["model_type"];
        let resized =
            json!({"model_type": name, "num_hidden_layers": 12, "num_attention_heads": 160, "hidden_size": 15360});
        for (form, config) in [("default", json!({"model_type": name})), ("resized", resized)] {
            if let Some(shape) = family.get(form) {
                assert_read_exactly(&config, "", shape);
            }
        }
    }
}

#[test]
fn every_known_family_has_a_test() {
    for line in include_str!("../src/command/bench/kv/model/families.csv").lines().filter(|line| !line.starts_with('#'))
    {
        let cells: Vec<_> = line.split(',').collect();
        let is_tested =
            |name| [MODELS, MEASURED].iter().any(|data| data.contains(&format!(r#""model_type": "{name}""#)));
        if cells[1].ends_with("heads") || cells[1].ends_with("latent") {
            assert!(cells[0].split(' ').any(is_tested), "{line}");
        }
    }
}

#[test]
fn indexers_and_compressed_layers_run_on_every_device() {
    for (name, layers, bytes_per_token) in [
        ("DeepSeek-V4-Flash", 41, 6229.0),
        ("GLM-5", 78, 100_152.0),
        ("GLM-5.3-Flash", 11, 11_627.0),
        ("Gemma-4-26B-A4B", 30, 225_280.0),
    ] {
        let model = records(MODELS).find(|model| model["name"] == name).unwrap();
        for device in devices() {
            let result =
                result(&model["config"], &["--device", &device.to_string(), "--tokens", "8", "--page-tokens", "4"]);
            assert_eq!(
                json!([result["layers"], result["bytes_per_token"]]),
                json!([layers, bytes_per_token]),
                "{name}"
            );
        }
    }
}

#[test]
fn only_a_guess_warns_and_the_json_says_the_same() {
    let run = |name, config| {
        let folder = folder_with(name, &config);
        let words = ["bench", "kv", "--json", "--device", "cpu", "--model", folder.path().to_str().unwrap()];
        let (_, out, error) = longshore(&[&words[..], &ONE_PAGE].concat());
        (serde_json::from_str::<Value>(&out).unwrap()["results"][0].take(), error)
    };
    let mistral =
        json!({"dim": 4096, "n_layers": 32, "head_dim": 128, "hidden_dim": 14336, "n_heads": 32, "n_kv_heads": 8});
    let (result, error) = run("params.json", mistral);
    assert_eq!(result["bytes_per_token"], 131_072.0);
    assert_eq!(error, format!("warning: {}\n", result["guess"].as_str().unwrap()));
    assert!(error.contains("32x2048+2048, is a guess"), "{error}");
    assert_eq!(run("config.json", json!({"model_type": "mistral"})).1, "");
}

#[test]
fn a_path_that_holds_no_model_is_explained() {
    let adapter = folder_with("adapter_config.json", &json!({}));
    for (path, message) in [
        ("Qwen/Qwen3-8B", "for a hub's name or a URL, download its config.json"),
        (adapter.path().to_str().unwrap(), "has no config.json"),
    ] {
        let (status, out, error) = longshore(&["bench", "kv", "--model", path]);
        assert!(status != 0 && out.is_empty() && error.contains(message), "{path}: {error}");
    }
}
