/// The result of a call into a vendor's library.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a vendor's library could not be used, or what it refused.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A library, a device or an architecture is absent, or too old.
    #[error("{problem}; {remedy}")]
    Missing {
        /// What is absent.
        problem: String,
        /// What to install.
        remedy: &'static str,
    },
    /// The driver had no memory for the call.
    #[error("{call} ran out of memory")]
    OutOfMemory {
        /// The vendor's name for the call.
        call: &'static str,
    },
    /// Any other refusal.
    #[error("{call} failed: {message} (code {code})")]
    Call {
        /// The vendor's name for the call.
        call: &'static str,
        /// The vendor's code.
        code: i32,
        /// The vendor's words for the code.
        message: String,
    },
    /// The source did not compile.
    #[error("{name} did not compile:\n{log}")]
    Compile {
        /// The program's name.
        name: String,
        /// The compiler's output.
        log: String,
    },
}

impl Error {
    pub(crate) fn missing(problem: impl Into<String>, remedy: &'static str) -> Self {
        Self::Missing { problem: problem.into(), remedy }
    }
}
