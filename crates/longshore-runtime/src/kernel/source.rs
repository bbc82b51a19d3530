//! A kernel's text, and turning it into machine code.

use std::ffi::CString;
use std::fmt::{Display, Write};

use longshore_driver::{Compiler, Program};

use super::arguments::ArgumentPath;
use super::cache::{Cache, Key};
use super::portability::hints;
use super::words::words;
use crate::settings::settings;
use crate::{Error, Result, Vendor, fork, platform};

const PRELUDE: &str = include_str!("../../kernels/prelude.cuh");
const NUMBERS: &str = include_str!("../../kernels/numbers.cuh");
const SAMPLERS: &str = include_str!("../../kernels/sampler.cuh");

/// One kernel in the C++ that CUDA and HIP share. Longshore's prelude comes before it.
#[derive(Clone, Debug)]
pub struct Source {
    pub(super) name: String,
    text: String,
    headers: Vec<(String, String)>,
    defines: Vec<(String, String)>,
    options: Vec<(Vendor, String)>,
    samplers: bool,
}

impl Source {
    /// `text` defines the kernel with `LS_KERNEL(name, Args, max_threads)`.
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            text: without_byte_order_mark(text.into()),
            headers: Vec::new(),
            defines: Vec::new(),
            options: Vec::new(),
            samplers: false,
        }
    }

    /// Lets the source `#include "name"`.
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.headers.push((name.into(), text.into()));
        self
    }

    /// Specialises the source with a macro. The value is a number or a name, never code.
    pub fn define(mut self, name: impl Into<String>, value: impl Display) -> Self {
        self.defines.push((name.into(), value.to_string()));
        self
    }

    /// Gives `vendor`'s compiler one more option, such as NVRTC's `--use_fast_math` or hiprtc's `-ffast-math`.
    pub fn option(mut self, vendor: Vendor, option: impl Into<String>) -> Self {
        self.options.push((vendor, option.into()));
        self
    }

    /// Adds `ls::Sampler` and `ls::sample` to the prelude, for reading a [`Sampler`](crate::Sampler).
    pub fn with_samplers(self) -> Self {
        Self { samplers: true, ..self }
    }

    /// An error if a name or a macro's value could become code.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        check_characters("name", &self.name, "_")?;
        for (name, value) in &self.defines {
            check_characters("define", name, "_")?;
            check_characters(name, value, "_ .+-")?;
        }
        // hiprtc writes each header to a file of that name.
        self.headers.iter().try_for_each(|(name, _)| check_characters("header", name, "_.-"))
    }

    /// Its own text, and its headers'.
    pub(super) fn texts(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.text).chain(self.headers.iter().map(|(_, text)| text)).map(String::as_str)
    }

    /// Its macros' names and values.
    pub(super) fn defines(&self) -> impl Iterator<Item = &str> {
        self.defines.iter().flat_map(|(name, value)| [name.as_str(), value])
    }

    /// Machine code, from the disk cache if it is there.
    pub(super) fn build(
        &self,
        vendor: Vendor,
        architecture: &str,
        bytes: usize,
        path: ArgumentPath,
    ) -> Result<Vec<u8>> {
        let text = self.full_text(bytes, path as u8, "")?;
        self.build_text(vendor, architecture, &text, || {
            hints(self.texts()).iter().for_each(|hint| tracing::warn!("{}: {hint}", self.name));
        })
    }

    /// Machine code for what comes `before` and `after` the source, whose kernels are checked but left out.
    pub(super) fn build_without_kernel(
        &self,
        vendor: Vendor,
        architecture: &str,
        before: &str,
        after: &str,
    ) -> Result<Vec<u8>> {
        const NO_PATH: u8 = 3;
        let text = format!("{}#line 1 \"layout\"\n{after}", self.full_text(0, NO_PATH, before)?);
        self.build_text(vendor, architecture, &text, || ())
    }

    /// `compiled` is called if the compiler ran, and succeeded.
    fn build_text(&self, vendor: Vendor, architecture: &str, text: &str, compiled: impl FnOnce()) -> Result<Vec<u8>> {
        let options = Vec::from_iter(self.options.iter().filter(|own| own.0 == vendor).map(|own| own.1.clone()));
        platform::with_compiler(vendor, architecture, |compiler| {
            let key = self.key(text, &options, compiler, architecture);
            Cache::new(settings()?.cache_folder.as_deref()).get_or_compile(&key, || {
                let compile = |text: &str| self.compile(text, &options, compiler, architecture);
                // A source may have its own `f16`, say, and no scope of C++ lets a global name give way to another.
                let without_numbers = || compile(&text.replacen(NUMBERS, "", 1));
                let code = if self.may_overload_a_sum() {
                    without_numbers().or_else(|_| compile(text))
                } else {
                    compile(text).or_else(|error| without_numbers().map_err(|_| error))
                };
                code.map_err(|error| self.with_hints(error)).inspect(|_| compiled())
            })
        })
    }

    /// After `using namespace ls`, the prelude's `wave_sum` could win a call from the source's own, with no error.
    fn may_overload_a_sum(&self) -> bool {
        let has = |names: &[&str]| self.texts().chain(self.defines()).flat_map(words).any(|(w, _)| names.contains(&w));
        has(&["namespace"]) && has(&["wave_sum", "wave_prefix_sum"])
    }

    fn key(&self, text: &str, options: &[String], compiler: &dyn Compiler, architecture: &str) -> Key {
        // The files' sizes tell apart builds that carry one version number.
        let size = |file| format!("{} ", std::fs::metadata(file).map_or(0, |file| file.len()));
        let build: String = compiler.files().iter().map(size).collect();
        // Marked, so that no option passes for a header's name.
        let options = [compiler.options(architecture), options.iter().map(|own| format!("+{own}")).collect()].concat();
        Key::new(
            [compiler.name(), &build, text]
                .into_iter()
                .chain(options.iter().map(String::as_str))
                .chain(self.headers.iter().flat_map(|(name, text)| [name.as_str(), text])),
        )
    }

    fn compile(&self, text: &str, options: &[String], compiler: &dyn Compiler, architecture: &str) -> Result<Vec<u8>> {
        tracing::debug!("compiling {} for {architecture}", self.name);
        let c_text = |text: &str| CString::new(text).map_err(|_| Error::invalid("source", "it holds a NUL byte"));
        let headers = self.headers.iter().map(|(name, text)| Ok((c_text(name)?, c_text(text)?)));
        let headers: Vec<_> = headers.collect::<Result<_>>()?;
        let headers: Vec<_> = headers.iter().map(|(name, text)| (name.as_c_str(), text.as_c_str())).collect();
        let (name, source) = (c_text(&format!("{}.cu", self.name))?, c_text(text)?);
        let program = Program { name: &name, source: &source, headers: &headers, options };
        fork::holding_locks(|| Ok(compiler.compile(program, architecture)?))
    }

    fn with_hints(&self, error: Error) -> Error {
        let Error::Compile(log) = error else { return error };
        Error::Compile(hints(self.texts()).iter().fold(log, |log, hint| format!("{log}\nhint: {hint}")))
    }

    fn full_text(&self, argument_bytes: usize, path: u8, after_prelude: &str) -> Result<String> {
        self.check()?;
        let mut text = format!("#define LS_ARGUMENT_BYTES {argument_bytes}\n#define LS_ARGUMENT_PATH {path}\n");
        let _ = writeln!(text, "#line 1 \"prelude.cuh\"\n{PRELUDE}\n#line 1 \"numbers.cuh\"\n{NUMBERS}");
        if self.samplers {
            let _ = writeln!(text, "#line 1 \"sampler.cuh\"\n{SAMPLERS}");
        }
        text += after_prelude;
        // After the prelude, whose templates have their own `T` and `N`.
        for (name, value) in &self.defines {
            let _ = writeln!(text, "#define {name} {value}");
        }
        let name = &self.name;
        let _ = writeln!(text, "#line 1 \"{name}.cu\"\n{}\n\nLS_REQUIRE_KERNEL({name})", self.text);
        Ok(text)
    }
}

/// The compilers take one only at the start of a file, where the prelude stands.
fn without_byte_order_mark(text: String) -> String {
    text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text)
}

/// Keeps text that is pasted into a source from becoming code.
fn check_characters(argument: &str, text: &str, also: &str) -> Result<()> {
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || also.contains(c)) {
        return Ok(());
    }
    Err(Error::invalid(argument, format!("{text:?} must consist of letters, digits and {also:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pasted_text_cannot_become_code() {
        let text = |source: Source| source.full_text(8, 0, "");
        assert!(text(Source::new("k", "").define("SCALE", -1.5)).unwrap().contains("#define SCALE -1.5\n"));
        assert!(text(Source::new("k", "").define("N", "1\n#include </etc/passwd>")).is_err());
        assert!(text(Source::new("k", "").define("N(x)", 1)).is_err());
        assert!(text(Source::new("k\"", "")).is_err());
        assert!(text(Source::new("k", "").header("../x.cuh", "")).is_err());
    }
}
