//! `longshore bench dedup`.

use std::process::Output;

use longshore_testing::longshore_command;

fn bench(words: &[&str]) -> Output {
    longshore_command(env!("CARGO_BIN_EXE_longshore")).args(["bench", "dedup"]).args(words).output().unwrap()
}

#[test]
fn a_case_runs_on_the_default_device() {
    if longshore_virtual_gpu::VirtualGpu::is_present() {
        return longshore_testing::skip("its repeated runs would take a minute on the virtual GPU");
    }
    let output = bench(&["--case", "dlrm-256", "--json"]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let result = &serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["results"][0];
    assert_eq!((&result["case"], &result["ids"]), (&"dlrm-256".into(), &54_784.into()));
    assert!(
        (22_000..24_000).contains(&result["unique"].as_u64().unwrap()) && result["sorted_us"].as_f64().unwrap() > 0.0
    );
}

#[test]
fn an_unknown_case_gets_the_list() {
    let output = bench(&["--device", "cpu", "--case", "dlrm"]);
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("the cases are dlrm-256, "));
}
