//! `longshore bench kv --shape`.

mod common;

use common::{json, longshore};
use longshore_testing::devices;
use serde_json::{Value, json};

const COMPRESSED: &str = "3x1024/4+132/4,2x1024/128";

fn result(words: &[&str]) -> Value {
    json(&[&["bench", "kv"], words].concat())["results"][0].take()
}

#[test]
fn layers_that_differ_run_on_every_device_in_each_layout() {
    for device in devices().iter().map(ToString::to_string) {
        for layout in ["page_first", "layer_first"] {
            for (shape, layers, row_bytes, bytes_per_token) in [
                ("2x384+256,3x128", 5, json!([384, 256]), 1664.0),
                ("2x1152+132,1x1152", 3, json!([1152, 132]), 3720.0),
                (COMPRESSED, 5, json!([1024, 132]), 883.0),
            ] {
                let result = result(&["--device", &device, "--layout", layout, "--shape", shape, "--tokens", "256"]);
                assert_eq!(
                    json!([result["shape"], result["layers"], result["row_bytes"], result["bytes_per_token"]]),
                    json!([shape, layers, row_bytes, bytes_per_token])
                );
            }
        }
    }
}

#[test]
fn pages_grow_to_hold_whole_rows() {
    for (asked, page) in [("1", 128), ("64", 128), ("200", 256), ("256", 256)] {
        let result = result(&["--shape", COMPRESSED, "--page-tokens", asked, "--tokens", "1"]);
        assert_eq!(
            json!([result["case"], result["page_tokens"], result["tokens"]]),
            json!([format!("shape-p{page}"), page, page])
        );
    }
}

#[test]
fn the_text_spells_out_a_shape_that_the_table_cannot_hold() {
    let text = |shape| longshore(&["bench", "kv", "--shape", shape, "--tokens", "1"]).1;
    assert!(text(COMPRESSED).contains(&format!("The shape is {COMPRESSED}: 883 bytes a token.")));
    let plain = text("2x64+32");
    assert!(plain.contains(" 64+32 ") && !plain.contains("The shape is"), "{plain}");
}

#[test]
fn only_rows_of_bf16_are_packed() {
    let ratio = |shape, dtype| {
        let result = result(&["--shape", shape, "--kv-dtype", dtype, "--tokens", "64", "--packed"]);
        result["packing_ratio"].as_f64().unwrap()
    };
    assert!(ratio("2x1024/4", "bf16") > 1.29);
    assert!((1.2..1.29).contains(&ratio("2x1152+132", "bf16")));
    assert_eq!([ratio("2x132", "bf16"), ratio("2x1024", "fp16")], [1.0, 1.0]);
}

#[test]
fn a_wrong_or_absurd_shape_is_refused() {
    let most = usize::MAX.to_string();
    for (words, message) in [
        (&["2048"][..], "is not LAYERSxBYTES"),
        (&["2x64,"], "is not LAYERSxBYTES"),
        (&["0x64"], "\"0\" is not a whole number"),
        (&["2x64+"], "\"\" is not a whole number"),
        (&["2x64/0"], "\"0\" is not a whole number"),
        (&["2x2KiB"], "\"2KiB\" is not a whole number"),
        (&["2x64/3+64/4"], "rows for 3 tokens and for 4"),
        (&["131072x64,1x64"], "131073 attention layers"),
        (&[&format!("{most}x64,{most}x64")], "attention layers"),
        (&["100000x1+1+1"], "more than 262144 buffers"),
        (&[&format!("9x{most}+{most}")], "0 tokens at most"),
        (&["2x64/4", "--page-tokens", &most], "0 tokens at most"),
        (&["1x1/9999999999999999999", "--tokens", &most], "tokens at most"),
        (&["2x64", "--tp", "2"], "cannot be used with"),
        (&["2x64", "--model", "config.json"], "cannot be used with"),
        (&["2x64", "--case", "llama8b-p1"], "cannot be used with"),
    ] {
        let (status, out, error) = longshore(&[&["bench", "kv", "--shape"], words].concat());
        assert!(status != 0 && out.is_empty() && error.contains(message), "{words:?}: {error}");
    }
}
