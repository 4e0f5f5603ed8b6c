//! The host's end of the link.

mod orders;

pub use orders::{Orders, Source};
use std::{io, path::PathBuf};

/// Why a run did not reach its end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file that the machine needs cannot be read.
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    /// The bundle cannot be written.
    #[error("cannot write the machine's files: {0}")]
    Bundle(io::Error),
}
