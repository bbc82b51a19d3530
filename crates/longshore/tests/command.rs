//! The command, as a user runs it.

mod common;

use common::{json, longshore};
use longshore_testing::devices;
use serde_json::Value;

#[test]
fn info_lists_the_devices_and_says_how_to_get_what_is_missing() {
    let report = json(&["info"]);
    let (_, text, _) = longshore(&["info"]);
    for device in devices() {
        let listed = report["devices"].as_array().unwrap().iter().find(|entry| entry["device"] == device.to_string());
        assert_eq!(listed.unwrap()["problem"], Value::Null);
        assert!(text.contains(&device.properties().architecture));
    }
    for part in
        report["platforms"].as_array().unwrap().iter().flat_map(|platform| [&platform["driver"], &platform["compiler"]])
    {
        let advice = part["problem"]
            .as_str()
            .is_some_and(|problem| problem.contains("; install") || problem.contains("; check"));
        assert!(part["version"].is_string() || advice, "{part}");
    }
}

#[test]
fn the_benchmark_runs_a_case_on_every_device() {
    for device in devices() {
        let device = device.to_string();
        let report = json(&["bench", "kv", "--device", &device, "--case", "llama70b-tp8-p1", "--tokens", "2"]);
        let result = &report["results"][0];
        assert_eq!((&report["device"], &result["layers"], &result["tokens"]), (&device.into(), &80.into(), &2.into()));
        assert!(
            result["load_gb_per_s"].as_f64().unwrap() > 0.0 && report["link"]["save_gb_per_s"].as_f64().unwrap() > 0.0
        );
    }
}

#[test]
fn the_benchmark_takes_a_models_shape_and_sweeps_the_quota() {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}"#;
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    let model = folder.path().to_str().unwrap();
    for device in devices() {
        let name = device.to_string();
        let report =
            json(&["bench", "kv", "--device", &name, "--model", model, "--tp", "2", "--tokens", "64", "--sweep-quota"]);
        let results = report["results"].as_array().unwrap();
        assert_eq!(results.len(), if device.is_cpu() { 1 } else { 7 });
        assert_eq!((&results[0]["case"], &results[0]["row_bytes"]), (&"llama-tp2-p64".into(), &[64, 64].into()));
    }
}

#[test]
fn the_benchmark_shows_both_carriers() {
    for device in devices() {
        let words = ["bench", "kv", "--shape", "3x64", "--tokens", "128", "--layout", "page_major"];
        let report =
            json(&[&words[..], &["--carrier", "kernel,copy_engine", "--device", &device.to_string()]].concat());
        let expected: &[_] = if device.is_cpu() { &["cpu"] } else { &["kernel", "copy_engine"] };
        for field in ["load_carrier", "save_carrier"] {
            assert_eq!(
                Vec::from_iter(report["results"].as_array().unwrap().iter().map(|result| &result[field])),
                expected
            );
        }
    }
}

#[test]
fn the_benchmark_shows_what_packing_reaches() {
    for device in devices() {
        let cases = ["--case", "llama70b-tp8-p1", "--case", "deepseek-fp8-p64"];
        let report = json(
            &[&["bench", "kv", "--packed", "--tokens", "2", "--device", &device.to_string()], &cases[..]].concat(),
        );
        let ratios = [0, 1].map(|n| report["results"][n]["packing_ratio"].as_f64().unwrap());
        assert!((1.30..1.32).contains(&ratios[0]) && ratios[1] == 1.0, "{ratios:?}");
    }
}

#[test]
fn the_benchmark_shows_a_codecs_ratio_and_error() {
    let bench = |words: &[&'static str]| [&["bench", "kv", "--device", "cpu", "--tokens", "2"], words].concat();
    for (words, ratio, error) in [
        (&["--codec", "lossy4", "--case", "llama70b-tp8-p1"][..], 3.75, 0.094),
        (&["--codec", "lossy5", "--case", "deepseek32-fp8-p64"], 1.66, 0.05),
        (&["--codec", "lossy8", "--shape", "2x2048+132", "--kv-dtype", "fp16"], 1.83, 0.006),
        (&["--codec", "exact", "--shape", "64x2048"], 1.39, 0.0),
        (&["--codec", "lossy8", "--case", "deepseek-fp8-p64"], 1.0, 0.0),
        (&["--codec", "lossy4", "--shape", "2x2048", "--kv-dtype", "fp32"], 1.0, 0.0),
    ] {
        let result = &json(&bench(words))["results"][0];
        let found = ["memory_ratio", "error"].map(|field| result[field].as_f64().unwrap());
        assert!((found[0] - ratio).abs() < 0.02 && (found[1] - error).abs() <= 0.1 * error, "{words:?}: {found:?}");
    }
    let text = longshore(&bench(&["--codec", "lossy4", "--shape", "2x2048"])).1;
    assert!(text.contains("holds   error") && text.contains("lossy4 loses precision"), "{text}");
}

#[test]
fn mistakes_end_with_a_message_and_no_report() {
    for (words, message) in [
        (&["bench", "--device", "cuda:99"][..], "error: "),
        (&["bench", "kv", "--case", "llama"], "the cases are llama8b-p64, "),
        (&["bench", "kv", "--model", "absent.json"], "absent.json: No such file"),
        (&["bench", "kv", "--tokens", "999999999999"], "tokens at most"),
        (&["bench", "kv", "--block-quota", "0"], "--block-quota"),
        (&["bench", "kv", "--layout", "page_head"], "page_first"),
        (&["bench", "kv", "--codec", "fp4"], "lossy4"),
        (&["bench", "kv", "--codec", "lossy4", "--packed"], "cannot be used with"),
        (&["bench", "kv", "--tp", "2"], "--model"),
    ] {
        let (status, out, error) = longshore(words);
        assert!(status != 0 && out.is_empty() && error.contains(message), "{words:?}: {error}");
    }
}
