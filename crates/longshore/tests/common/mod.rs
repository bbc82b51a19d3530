//! Runs the command.

use longshore_testing::longshore_command;
use serde_json::Value;

/// The exit status, standard output and standard error.
pub fn longshore(words: &[&str]) -> (i32, String, String) {
    let output = longshore_command(env!("CARGO_BIN_EXE_longshore")).args(words).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

pub fn json(words: &[&str]) -> Value {
    let (status, out, error) = longshore(&[words, &["--json"]].concat());
    assert_eq!(status, 0, "{error}");
    serde_json::from_str(&out).unwrap()
}
