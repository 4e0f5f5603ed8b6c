//! The host's end of the link.
//!
//! A [`Request`] says what a machine is to do. A [`Connection`] to that machine runs it, with this
//! process's standard streams as the machine's, and gives back the exit status.
//!
//! The machine is not trusted. It can write only the files that the request names, and none of those
//! is replaced until the new one is whole. It can read others only if it is given [`HostFiles`].
//! Every deadline is kept here, since an emulated machine's
//! clock has nothing to do with the host's.

mod answers;
mod connection;
mod download;
mod host_files;
mod input;
mod output;
mod request;
mod run;
mod spool;
mod stop;
mod transport;
mod upload;

pub use connection::{Connection, Controls};
pub use host_files::{Answer, HostFiles, errno};
pub use input::{KeysAsTyped, read_input};
/// The earlier name of [`Request`].
pub use request::Request as Orders;
pub use request::{Request, Source};
pub use spool::{append_to_file, write_file};
use std::{io, path::PathBuf, time::Duration};

/// Why a run did not reach its end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file that the machine needs cannot be read.
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    /// The rest of standard input cannot be read. The run goes on.
    #[error("standard input ends here, since it cannot be read: {0}")]
    Input(io::Error),
    /// A result cannot be written.
    #[error("cannot write {0}: {1}")]
    Write(PathBuf, io::Error),
    /// A result cannot wait in the temporary folder until it is whole.
    #[error("cannot write a temporary file in {}: {}; TMPDIR chooses that folder", std::env::temp_dir().display(), .0)]
    Temporary(io::Error),
    /// The bundle cannot be written.
    #[error("cannot write the machine's files: {0}")]
    Bundle(io::Error),
    /// The serial device or command cannot be used.
    #[error("cannot use {0}: {1}")]
    Open(String, io::Error),
    /// The stream from the machine ended first.
    #[error("the link to the machine closed before the command finished")]
    Closed,
    /// The machine never answered.
    #[error("the machine did not answer within {} s; check that it has booted, and any serial port's speed", .0.as_secs())]
    NoAnswer(Duration),
    /// The machine answered at first, then stopped.
    #[error("the machine has not answered for {} s; it has hung, or the line is broken", .0.as_secs())]
    Silent(Duration),
    /// The machine no longer knows of this run.
    #[error("the machine has restarted, or someone else has taken its console")]
    Dropped,
    /// The time allowed has passed.
    #[error("timed out after {} s", .0.as_secs_f64())]
    Timeout(Duration),
    /// The user pressed Ctrl-C until the host stopped waiting.
    #[error("interrupted; gave up waiting for the machine")]
    Interrupted,
    /// A reader had stalled as the run was being ended.
    #[error("{0} was not being read, and the rest of it is lost")]
    Unread(PathBuf),
    /// [`Controls::abort`] was called, for this reason.
    #[error("{0}")]
    Aborted(String),
    /// The stream from the machine is damaged.
    #[error(transparent)]
    Link(#[from] link::message::Error),
    /// The machine sent or wanted a file that is not in its request.
    #[error("the machine named a file that it was not asked for: {0:?}")]
    Unasked(String),
    /// The list of files does not fit in one message.
    #[error("{0} files are too many to send over a serial line; put them in the image")]
    TooManyFiles(usize),
    /// The machine does not know how to read the host's files.
    #[error(
        "the machine runs an older image, which cannot do --host-files; write it a new one, or use --add"
    )]
    NoHostFiles,
}
