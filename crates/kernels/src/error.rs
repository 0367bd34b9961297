//! What can go wrong.

/// Why a kernel did not run.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The arguments make no sense together.
    #[error("{operator}: {reason}")]
    Invalid { operator: &'static str, reason: String },
    /// There is no memory for a dense copy of a strided tensor.
    #[error("out of memory: cannot allocate {0} bytes")]
    OutOfMemory(usize),
    /// CUDA is missing, or refused a call.
    #[error("CUDA: {0}")]
    Cuda(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns `Error::Invalid` for `operator` unless `condition` holds.
macro_rules! require {
    ($operator:expr, $condition:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid { operator: $operator, reason: format!($($reason)+) });
        }
    };
}
pub(crate) use require;
