//! Compiled kernels on disk.
//!
//! An entry is `kernels-v1/<key>`: a SHA-256 of the key and the code, and then the code. Entries
//! appear by renaming, so processes that start together never see a half-written one. The cache is
//! only ever a shortcut: an entry that is damaged, or a folder that cannot be written, costs a compile.

use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::Result;

const FORMAT: &str = "kernels-v1";

/// A digest of all that decides the machine code. Longshore's own version is not part of it.
pub(super) struct Key(String);

impl Key {
    pub fn new<'a>(parts: impl IntoIterator<Item = &'a str>) -> Self {
        let mut digest = Sha256::new();
        for part in parts {
            digest.update((part.len() as u64).to_le_bytes());
            digest.update(part);
        }
        Self(hex(&digest.finalize()))
    }

    fn checksum(&self, code: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(&self.0).chain_update(code).finalize().into()
    }
}

pub(crate) fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) struct Cache(Option<PathBuf>);

impl Cache {
    pub fn new(folder: Option<&Path>) -> Self {
        Self(folder.map(|folder| folder.join(FORMAT)))
    }

    pub fn get_or_compile(&self, key: &Key, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let Some(folder) = &self.0 else { return compile() };
        if let Some(code) = read(folder, key) {
            return Ok(code);
        }
        let code = compile()?;
        if let Err(cause) = write(folder, key, &code) {
            tracing::warn!("could not keep a compiled kernel in {}: {cause}", folder.display());
        }
        Ok(code)
    }
}

fn read(folder: &Path, key: &Key) -> Option<Vec<u8>> {
    let entry = std::fs::read(folder.join(&key.0)).ok()?;
    let (checksum, code) = entry.split_first_chunk()?;
    (*checksum == key.checksum(code)).then(|| code.to_vec())
}

fn write(folder: &Path, key: &Key, code: &[u8]) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&key.checksum(code))?;
    file.write_all(code)?;
    file.persist(folder.join(&key.0))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(cache: &Cache, key: &str, compiled: &[u8]) -> Vec<u8> {
        cache.get_or_compile(&Key::new([key]), || Ok(compiled.to_vec())).unwrap()
    }

    #[test]
    fn a_key_is_compiled_once() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(folder.path()));
        assert_eq!(get(&cache, "a", b"first"), b"first");
        assert_eq!(get(&cache, "a", b"second"), b"first");
        assert_eq!(get(&cache, "b", b"third"), b"third");
        assert_ne!(Key::new(["ab", "c"]).0, Key::new(["a", "bc"]).0);
    }

    #[test]
    fn a_damaged_entry_is_rebuilt() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(folder.path()));
        let path = folder.path().join(FORMAT).join(Key::new(["a"]).0);
        get(&cache, "a", b"code");
        let entry = std::fs::read(&path).unwrap();
        for damaged in [&entry[..0], &entry[..20], &entry[..35], &[&entry[..35], b"!"].concat()] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(get(&cache, "a", b"code"), b"code");
            assert_eq!(std::fs::read(&path).unwrap(), entry);
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_costs_only_a_compile() {
        // Not even root can write here.
        let cache = Cache::new(Some(Path::new("/proc/longshore")));
        assert_eq!(get(&cache, "a", b"first"), b"first");
        assert_eq!(get(&cache, "a", b"second"), b"second");
    }
}
