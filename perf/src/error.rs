//! Why a request was refused: Linux's error number for programs, and a sentence for people.

use alloc::borrow::Cow;

/// The result of a request to the core.
pub type Result<T> = core::result::Result<T, Error>;

/// A refused request. It displays as its reason.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Error {
    kind: ErrorKind,
    reason: Cow<'static, str>,
}

/// The class of an [`Error`]. Each has the value of the error number that Linux gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// `ENOENT`: this machine has no such event.
    NoSuchEvent = 2,
    /// `ESRCH`: the task has exited.
    NoSuchTask = 3,
    /// `E2BIG`: an attribute or a group's read-out is too large.
    TooBig = 7,
    /// `ENOMEM`.
    NoMemory = 12,
    /// `ENODEV`: the CPU lacks the feature.
    NoDevice = 19,
    /// `EINVAL`.
    Invalid = 22,
    /// `ENOSPC`: the caller's buffer is too small.
    NoSpace = 28,
    /// `ENODATA`: the event needs a companion that is missing.
    NoData = 61,
    /// `EOVERFLOW`: the call chain limit is too high.
    Overflow = 75,
    /// `EOPNOTSUPP`: a valid request for something that is not provided.
    NotSupported = 95,
}

impl ErrorKind {
    /// An error of this kind. `reason` is a lower-case clause that names the cause.
    #[cold]
    pub fn because(self, reason: impl Into<Cow<'static, str>>) -> Error {
        Error { kind: self, reason: reason.into() }
    }

    /// Fails with this kind of error if `refused` holds.
    #[inline]
    pub fn when(self, refused: bool, reason: &'static str) -> Result<()> {
        if refused { Err(self.because(reason)) } else { Ok(()) }
    }
}

impl Error {
    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Linux's error number, positive.
    pub fn errno(&self) -> i32 {
        self.kind as i32
    }

    /// Whether the machine lacks the event, which `perf stat` shows as `<not supported>`.
    pub fn is_unsupported(&self) -> bool {
        matches!(self.kind, ErrorKind::NoSuchEvent | ErrorKind::NoDevice | ErrorKind::NotSupported)
    }
}
