//! bareperf's commands: `stat`, `record`, `report`, `trace` and the rest.
//!
//! [`Command::parse`] reads a command line and [`execute`] runs it. The commands see the kernel
//! through [`Machine`] and their user through [`Io`], so the same code serves a serial line, a
//! keyboard and the host command. [`report()`] needs only [`Files`], and runs on the host too.
#![no_std]
#![allow(dead_code, unused_imports)]

extern crate alloc;

mod command;
mod io;
mod machine;

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;

pub use command::{COMMANDS, Command, CommandSpec, OptionSpec, ParseError, Value, help};
pub use command::{Record, Report, Stat, Trace};
pub use io::{File, Files, Io, IoError, OutputFile, Stream};
pub use machine::{
    Activity, Entry, Facts, KernelImage, Machine, Outcome, Process, SpawnError, Topic, Verdict,
};

/// The exit status for a command line that makes no sense, as in perf.
pub const USAGE_STATUS: u8 = 129;

/// What a command leaves for its caller to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// Report this exit status, and go on.
    Status(u8),
    /// Deliver all pending output, then restart the machine.
    Reboot,
    /// Deliver all pending output, then turn the machine off.
    Poweroff,
}

/// Runs a command to its end on the calling thread. Errors are printed on the job's standard error.
pub fn execute(command: &Command, _machine: &mut dyn Machine, _io: Arc<dyn Io>) -> Exit {
    match command {
        Command::Reboot => Exit::Reboot,
        Command::Poweroff => Exit::Poweroff,
        _ => Exit::Status(1),
    }
}

/// A finished report.
#[derive(Debug, Default)]
pub struct Rendered {
    /// For standard output.
    pub text: String,
    /// For standard error, one line each.
    pub warnings: Vec<String>,
    /// The SVG for [`Report::flamegraph`], if that was asked for.
    pub flamegraph: Option<String>,
}

/// Reads a profile and reports on it.
///
/// # Errors
/// The profile is missing or damaged.
pub fn report(options: &Report, files: &dyn Files) -> Result<Rendered, IoError> {
    files.open(&options.input).map(|_| Rendered::default())
}
