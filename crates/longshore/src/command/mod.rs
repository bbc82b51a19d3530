//! The `longshore` command, which cargo and pip both install.

mod bench;
mod check;
mod info;
mod slots;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{ErrorKind, Write};

use clap::{Parser, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::{Error, Result};

/// Moves and prepares data for NVIDIA and AMD GPUs.
#[derive(Parser)]
#[command(name = "longshore", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON in place of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// List devices, drivers and compilers, and say what is missing
    Info,
    /// Check and time an operator; KV transfer if none is named
    Bench(bench::Arguments),
    /// Hold every operator on a GPU to the CPU's results, and find the GPU's best settings
    Check(check::Arguments),
}

/// Runs the command line, whose first word is the program's name, and returns the exit status.
pub fn run(words: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = match Arguments::try_parse_from(words) {
        Ok(arguments) => arguments,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let outcome = match arguments.command {
        Command::Info => print(&info::Report::gather(), arguments.json),
        Command::Bench(bench) => bench.run(arguments.json),
        Command::Check(check) => check.run(arguments.json),
    };
    outcome.map_err(|error| writeln!(std::io::stderr(), "error: {error}")).is_err().into()
}

/// Sends the library's warnings to standard error.
pub fn log_warnings() {
    let warnings = tracing_subscriber::fmt().with_max_level(tracing_subscriber::filter::LevelFilter::WARN);
    let _ = warnings.with_writer(std::io::stderr).without_time().try_init();
}

/// Shown on a terminal's standard error, and gone when it is dropped.
fn progress(steps: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("[{pos}/{len}] {wide_msg}").unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(steps as u64).with_style(style)
}

fn print(report: &(impl Display + Serialize), json: bool) -> Result<()> {
    let mut out = std::io::stdout().lock();
    let written = match json {
        true => serde_json::to_writer_pretty(&mut out, report).map_err(Into::into).and_then(|()| writeln!(out)),
        false => write!(out, "{report}"),
    };
    match written {
        // `longshore info | head` is no failure.
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(Error::System(format!("could not print: {cause}"))),
        _ => Ok(()),
    }
}
