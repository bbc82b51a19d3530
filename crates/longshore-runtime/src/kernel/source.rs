//! A kernel's text, and turning it into machine code.

use std::ffi::CString;
use std::fmt::{Display, Write};

use longshore_driver::{Compiler, Program};

use super::arguments::ArgumentPath;
use super::cache::{Cache, Key};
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
    samplers: bool,
}

impl Source {
    /// `text` defines the kernel with `LS_KERNEL(name, Args, max_threads)`.
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into(), headers: Vec::new(), defines: Vec::new(), samplers: false }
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

    /// Adds `ls::Sampler` and `ls::sample` to the prelude, for reading a [`Sampler`](crate::Sampler).
    pub fn with_samplers(self) -> Self {
        Self { samplers: true, ..self }
    }

    /// Machine code, from the disk cache if it is there.
    pub(super) fn build(
        &self,
        vendor: Vendor,
        architecture: &str,
        bytes: usize,
        path: ArgumentPath,
    ) -> Result<Vec<u8>> {
        let text = self.full_text(bytes, path)?;
        platform::with_compiler(vendor, architecture, |compiler| self.compile(&text, compiler, architecture))
    }

    fn compile(&self, text: &str, compiler: &dyn Compiler, architecture: &str) -> Result<Vec<u8>> {
        // The files' sizes tell apart builds that carry one version number.
        let size = |file| format!("{} ", std::fs::metadata(file).map_or(0, |file| file.len()));
        let build: String = compiler.files().iter().map(size).collect();
        let options = compiler.options(architecture);
        let key = Key::new(
            [compiler.name(), &build, text]
                .into_iter()
                .chain(options.iter().map(String::as_str))
                .chain(self.headers.iter().flat_map(|(name, text)| [name.as_str(), text])),
        );
        Cache::new(settings()?.cache_folder.as_deref()).get_or_compile(&key, || {
            tracing::debug!("compiling {} for {architecture}", self.name);
            let c_text = |text: &str| CString::new(text).map_err(|_| Error::invalid("source", "it holds a NUL byte"));
            let headers = self.headers.iter().map(|(name, text)| Ok((c_text(name)?, c_text(text)?)));
            let headers: Vec<_> = headers.collect::<Result<_>>()?;
            let headers: Vec<_> = headers.iter().map(|(name, text)| (name.as_c_str(), text.as_c_str())).collect();
            let name = c_text(&format!("{}.cu", self.name))?;
            let compile = |text: &str| {
                let program = Program { name: &name, source: &c_text(text)?, headers: &headers };
                fork::holding_locks(|| Ok(compiler.compile(program, architecture)?))
            };
            // A source may have an `f16` of its own, say, and no scope of C++ lets a global name give way to another.
            compile(text).or_else(|error: Error| compile(&text.replacen(NUMBERS, "", 1)).map_err(|_| error))
        })
    }

    fn full_text(&self, argument_bytes: usize, path: ArgumentPath) -> Result<String> {
        check_characters("name", &self.name, "_")?;
        let mut text = format!("#define LS_ARGUMENT_BYTES {argument_bytes}\n#define LS_ARGUMENT_PATH {}\n", path as u8);
        for (name, value) in &self.defines {
            check_characters("define", name, "_")?;
            check_characters(name, value, "_ .+-")?;
            let _ = writeln!(text, "#define {name} {value}");
        }
        for (name, _) in &self.headers {
            // hiprtc writes each header to a file of that name.
            check_characters("header", name, "_.-")?;
        }
        let name = &self.name;
        let _ = writeln!(text, "#line 1 \"prelude.cuh\"\n{PRELUDE}\n#line 1 \"numbers.cuh\"\n{NUMBERS}");
        if self.samplers {
            let _ = writeln!(text, "#line 1 \"sampler.cuh\"\n{SAMPLERS}");
        }
        let _ = writeln!(text, "#line 1 \"{name}.cu\"\n{}\n\nLS_REQUIRE_KERNEL({name})", self.text);
        Ok(text)
    }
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
        let text = |source: Source| source.full_text(8, ArgumentPath::Value);
        assert!(text(Source::new("k", "").define("SCALE", -1.5)).unwrap().contains("#define SCALE -1.5\n"));
        assert!(text(Source::new("k", "").define("N", "1\n#include </etc/passwd>")).is_err());
        assert!(text(Source::new("k", "").define("N(x)", 1)).is_err());
        assert!(text(Source::new("k\"", "")).is_err());
        assert!(text(Source::new("k", "").header("../x.cuh", "")).is_err());
    }
}
