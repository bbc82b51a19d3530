//! `longshore check`.

use longshore::kv::Codec;
use longshore_testing::{all_gpus, gpu, is_hip, longshore_command};
use longshore_virtual_gpu::VirtualGpu;
use serde_json::Value;

/// The exit status, standard output and standard error.
fn check(words: &[&str], variables: &[(&str, &str)]) -> (i32, String, String) {
    let mut command = longshore_command(env!("CARGO_BIN_EXE_longshore"));
    let output = command.arg("check").args(words).envs(variables.iter().copied()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn a_sound_gpu_passes_with_every_code_by_both_carriers() {
    let Some(gpu) = gpu() else { return };
    // HIP 5.2 aborts on memory that is registered through SVM.
    let svm = if is_hip(gpu, 5) { "0" } else { "1" };
    let (status, out, error) = check(&["--json"], &[("VGPU_SVM", svm)]);
    assert_eq!(status, 0, "{out}{error}");
    let report: Value = serde_json::from_str(&out).unwrap();
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.iter().all(|check| check["passed"] == true));
    for code in ["plain".into(), "packed".into()].into_iter().chain(Codec::all().map(|codec| codec.to_string())) {
        for carrier in ["kernel", "copy_engine"] {
            let name = format!("{code} pool by {carrier}, across registrations");
            let note = checks.iter().find(|check| check["name"] == name).expect(&name)["note"].as_str().unwrap();
            assert!(note.contains(carrier) || note.contains("both"), "{name}: {note}");
        }
    }
    let rates = report["tuning"]["rates"].as_array().unwrap();
    assert!(rates.len() == 10 && rates.iter().all(|rate| rate["load_gb_per_s"].as_f64().unwrap() > 0.0));
    assert!(!out.contains('/'), "{out}");
}

#[test]
fn one_wrong_bit_fails_it() {
    let Some(_) = VirtualGpu::find() else { return };
    for (kernel, name) in [
        ("copy_rows", "plain pool by kernel, "),
        ("decode_rows", "lossy4 pool by kernel, "),
        ("write_outputs", "unique_indices, enqueued"),
        ("expand", "expand"),
        ("sum_chunks", "sum_rows"),
    ] {
        let (status, out, error) = check(&["--only", name], &[("VGPU_FAULTY_KERNEL", kernel)]);
        assert_eq!((status, error.trim()), (1, "error: 1 of 1 checks failed"), "{out}");
        assert!(out.contains(&format!("FAILED  {name}")) && out.contains("bytes are wrong"), "{out}");
        assert!(!out.contains("Every byte"));
    }
}

#[test]
fn what_the_drivers_memory_cannot_show_is_skipped_and_says_so() {
    let Some(_) = gpu() else { return };
    let only = |name| check(&["--only", name], &[("LONGSHORE_POOL_MEMORY", "driver")]);
    let (status, out, _) = only("plain pool by kernel");
    assert!(status == 0 && out.contains("skipped plain pool by kernel, across registrations: pools have"), "{out}");
    assert!(matches!(only("shared pool"), (1, _, error) if error.contains("cannot run")));
}

#[test]
fn it_never_passes_for_having_checked_nothing() {
    let refusal = |words| Some(check(words, &[])).filter(|(status, ..)| *status == 1).unwrap().2;
    assert!(refusal(&["--device", "cpu"]).contains("what a GPU is checked against"));
    let cause = if all_gpus().is_empty() { "driver" } else { "no check's name" };
    assert!(refusal(&["--only", "nonsense"]).contains(cause));
}
