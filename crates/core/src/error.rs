//! Why something could not be done. Each message names the thing and the cause.

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Something that the caller passed cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// It is valid, but past a stated limit.
    #[error("{0}")]
    TooLarge(String),
    /// The user's own limit of time or memory was reached.
    #[error("{0}")]
    Limit(String),
    /// A kernel or a reference refused its inputs.
    #[error("{0}")]
    Raised(String),
    /// A file, a process or a library failed.
    #[error("{0}")]
    System(String),
    /// A signal ended a process, so another try may work.
    #[error("{0}")]
    Killed(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The same kind of error, with what it happened in before its message.
    pub fn within(mut self, place: impl std::fmt::Display) -> Self {
        let (Self::Invalid(message)
        | Self::TooLarge(message)
        | Self::Limit(message)
        | Self::Raised(message)
        | Self::System(message)
        | Self::Killed(message)) = &mut self;
        *message = format!("{place}: {message}");
        self
    }
}

/// Returns an [`Error`] with a formatted message: [`Error::Invalid`], unless another kind is named first.
#[macro_export]
macro_rules! bail {
    ($kind:ident: $($message:tt)*) => { return Err($crate::Error::$kind(format!($($message)*)).into()) };
    ($($message:tt)*) => { $crate::bail!(Invalid: $($message)*) };
}

/// Does [`bail`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds { $crate::bail!($($message)*) }
    };
}
