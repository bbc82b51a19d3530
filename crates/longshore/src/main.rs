//! The `longshore` command.

fn main() -> std::process::ExitCode {
    longshore::command::log_warnings();
    longshore::command::run(std::env::args_os()).into()
}
