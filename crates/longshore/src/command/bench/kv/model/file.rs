//! Finds and parses the file that `--model` names.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

/// Far above any real file, and far below a model's weights named by mistake.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// The parser recurses, and has no limit of its own.
const MAX_DEPTH: usize = 100;

/// The file itself, or the one in a model's folder.
pub fn find(path: &Path) -> Result<PathBuf, String> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    let found = ["config.json", "params.json"].into_iter().map(|name| path.join(name)).find(|file| file.exists());
    found.ok_or_else(|| "this folder has no config.json or params.json".into())
}

pub fn read(file: &Path) -> Result<Map<String, Value>, String> {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => {
            format!("{cause}; --model takes a local path, so for a hub's name or a URL, download its config.json")
        }
        _ => cause.to_string(),
    })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("it is over {} MiB, which no config.json is", MAX_FILE_BYTES >> 20));
    }
    parse(str::from_utf8(&bytes).map_err(|_| "it is not UTF-8 text")?)
}

fn parse(text: &str) -> Result<Map<String, Value>, String> {
    let deeper = |depth: usize, bracket| match bracket {
        "[" | "{" => (depth < MAX_DEPTH).then_some(depth + 1),
        _ => Some(depth.saturating_sub(1)),
    };
    let depth = text.matches(['[', '{', ']', '}']).try_fold(0, deeper);
    depth.ok_or_else(|| format!("it nests over {MAX_DEPTH} deep, which no config.json does"))?;
    // JSON5, because Python writes `Infinity` into these files.
    json5::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| format!("it is not a JSON object: {cause}"))
}
