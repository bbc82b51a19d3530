//! Checks a `sys.rs` of `longshore-driver` against one release of a vendor's headers.
//!
//! The Rust source is parsed and each item becomes a C++ `static_assert`, so nothing is listed twice.
//! An item has the name that the headers give it. Beyond that:
//!
//! - a field whose name starts with `_` is padding;
//! - `#[doc(alias = "res.linear.devPtr")]` says where a field is in a nested C struct;
//! - a constant struct holds constants, and one named `.._OF_5` or `.._FROM_6` is for those releases.

mod assertions;
mod parse;

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::Command;

use assertions::Assertions;

/// One release of a vendor's headers, and how it is known to differ from the Rust.
pub struct Headers {
    /// The folder to include from.
    pub folder: PathBuf,
    /// The 6 of HIP 6.1.
    pub major: u32,
    /// C++ that includes the headers.
    pub includes: String,
    /// Rust's names for the types and fields that the headers call otherwise.
    pub renamed: Vec<(&'static str, &'static str)>,
    /// The starts of the names that these headers need not have.
    pub may_lack: Vec<&'static str>,
    /// Structs of which Rust declares only the first fields.
    pub truncated: Vec<&'static str>,
}

impl Headers {
    /// Returns the names that the headers lack, and are allowed to; or what is wrong with `rust`.
    pub fn check(&self, rust: &str) -> Result<HashSet<String>, String> {
        let text = self.compile(&self.includes, &["-E", "-dD"])?;
        let known = text.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
        let declarations = parse::declarations(rust);
        let assertions = Assertions::write(self, &known, &declarations);
        self.compile(&[&self.includes, include_str!("fits.h"), &assertions.source].concat(), &["-fsyntax-only"])?;
        Ok(assertions.lacking)
    }

    fn compile(&self, source: &str, options: &[&str]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::with_suffix(".cpp").unwrap();
        std::fs::write(&file, source).unwrap();
        let mut compiler = Command::new("g++");
        compiler.args(["-std=c++17", "-w", "-isystem"]).arg(&self.folder).args(options).arg(file.path());
        let output = compiler.output().expect("g++ is installed");
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        let log = String::from_utf8_lossy(&output.stderr);
        Err(log.lines().filter(|line| line.contains("error")).collect::<Vec<_>>().join("\n"))
    }
}
