use std::fmt::Display;

/// The result of any Longshore call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message names the cause and, for bad input, the argument.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or a setting has a value that cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// An index or id lies outside what it indexes.
    #[error("{0}")]
    OutOfRange(String),
    /// The host or the GPU has too little memory. Nothing is left behind, and later calls work.
    #[error("{0}")]
    OutOfMemory(String),
    /// A driver, device or compiler is absent or too old. The message says what to install.
    #[error("{0}")]
    Unavailable(String),
    /// A kernel's source did not compile. The message holds the compiler's log.
    #[error("{0}")]
    Compile(String),
    /// The driver or the operating system refused a call.
    #[error("{0}")]
    System(String),
}

impl Error {
    #[doc(hidden)]
    pub fn invalid(argument: impl Display, cause: impl Display) -> Self {
        Self::Invalid(format!("{argument}: {cause}"))
    }
}

impl From<longshore_driver::Error> for Error {
    fn from(error: longshore_driver::Error) -> Self {
        use longshore_driver::Error as Driver;
        let message = error.to_string();
        match error {
            Driver::Missing { .. } => Self::Unavailable(message),
            Driver::OutOfMemory { .. } => Self::OutOfMemory(message),
            Driver::Call { .. } => Self::System(message),
            Driver::Compile { .. } => Self::Compile(message),
        }
    }
}
