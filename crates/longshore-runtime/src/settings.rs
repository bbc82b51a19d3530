//! Environment variables. A value that is not understood is an error, never ignored.

use std::path::PathBuf;
use std::sync::OnceLock;

use crate::{Coherence, Error, Result, Scope, fork};

/// The variable `name` as `parse` reads it, or `None` where it is unset or empty.
pub fn setting<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(None),
        text => {
            parse(text).map(Some).ok_or_else(|| Error::invalid(name, format!("expected {expected}, found {text:?}")))
        }
    }
}

/// One of some named values; the first is the default.
fn one_of<T: Copy, const N: usize>(name: &str, choices: [(&str, T); N]) -> Result<T> {
    let expected = choices.map(|(word, _)| word).join(" or ");
    let pick = |text: &str| choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|choice| choice.1);
    Ok(setting(name, &expected, pick)?.unwrap_or(choices[0].1))
}

/// How large pinned memory is had.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PoolMemory {
    /// Mapped by us, and registered.
    HugePages,
    /// The same. Gathering huge pages can take minutes on a host whose memory is fragmented.
    SmallPages,
    /// Allocated by the driver.
    Driver,
}

pub(crate) struct Settings {
    pub force_global_arguments: bool,
    pub event_scope: Scope,
    pub coherence: Coherence,
    pub pool_memory: PoolMemory,
    pub cache_folder: Option<PathBuf>,
}

/// The runtime's settings, as they were when first needed.
pub(crate) fn settings() -> Result<&'static Settings> {
    static SETTINGS: OnceLock<Result<Settings>> = OnceLock::new();
    let settings = fork::once(&SETTINGS, || {
        let named_cache = std::env::var_os("LONGSHORE_CACHE_DIR").filter(|path| !path.is_empty());
        Ok(Settings {
            force_global_arguments: one_of("LONGSHORE_KERNEL_ARGUMENTS", [("auto", false), ("global", true)])?,
            event_scope: one_of("LONGSHORE_EVENT_SCOPE", [("device", Scope::Device), ("system", Scope::System)])?,
            coherence: one_of(
                "LONGSHORE_HOST_MEMORY",
                [("coherent", Coherence::Coherent), ("non-coherent", Coherence::NonCoherent)],
            )?,
            pool_memory: one_of(
                "LONGSHORE_POOL_MEMORY",
                [
                    ("huge_pages", PoolMemory::HugePages),
                    ("small_pages", PoolMemory::SmallPages),
                    ("driver", PoolMemory::Driver),
                ],
            )?,
            cache_folder: named_cache.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("longshore"))),
        })
    });
    settings.as_ref().map_err(Clone::clone)
}
