//! bareperf's commands: `stat`, `record`, `report`, `trace` and the rest.
//!
//! [`AnyCommand::parse`] reads a command line and [`execute_any`] runs it. The commands see the kernel
//! through [`Machine`] and their user through [`Io`], so the same code serves a serial line, a
//! keyboard and the host command. [`report()`] needs only [`Files`], and runs on the host too.
#![no_std]

extern crate alloc;

mod breakpoints;
mod command;
mod error;
mod info;
mod inputs;
mod io;
mod job;
mod list;
mod ls;
mod machine;
mod metric;
mod micro;
mod profile;
mod region;
pub mod report;
mod room;
mod run;
mod sample;
mod select;
mod selftest;
mod stat;
pub mod text;
pub mod tune;
mod tuning;

use alloc::sync::Arc;

pub use command::{AnyCommand, Micro, SelftestReport, Snippet};
pub use command::{COMMANDS, Command, CommandSpec, Given, OptionSpec, ParseError, Scanned, Value, help};
pub use command::{Format, Record, Report, Stat, Trace};
pub use inputs::{absolute_path, plain_path};
pub use io::{File, Files, Io, IoError, OutputFile, Stream};
pub use list::event_names;
pub use machine::{
    Activity, Clock, CodeObserver, EachTask, Entry, Facts, Fifo, Follow, Followed, Following, KernelImage,
    Launch, Machine, Node, Outcome, Process, SpawnError, Topic, Verdict,
};
pub use micro::bench::{Bench, BenchSetup, Ending};
pub use report::{Rendered, report};
pub use selftest::HARDWARE_TEST;
pub use stat::{MAX_BASELINE_BYTES, baseline_objects};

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

/// Like [`execute`], for every command.
pub fn execute_any(command: &AnyCommand, machine: &mut dyn Machine, io: Arc<dyn Io>) -> Exit {
    match command {
        AnyCommand::Basic(command) => execute(command, machine, io),
        AnyCommand::Forced(exit) => *exit,
        AnyCommand::Micro(options) => {
            let job = &mut job::Job::new(machine, io);
            let checked = inputs::protect_files(job, options.inputs(), options.output());
            let result = prepare(job, Use::Measures, checked).and_then(|()| micro::micro(job, options));
            conclude(job, result)
        }
        AnyCommand::Tune(wishes) => {
            let job = &mut job::Job::new(machine, io);
            let result = tune::tune(job, wishes);
            conclude(job, result)
        }
        AnyCommand::SelftestReport(options) => {
            let job = &mut job::Job::new(machine, io);
            let result = prepare(job, Use::Runs, Ok(()))
                .and_then(|()| selftest::selftest(job, &options.names, Some(&options.output)));
            conclude(job, result)
        }
    }
}

/// Runs a command to its end on the calling thread. Errors are printed on the job's standard error.
pub fn execute(command: &Command, machine: &mut dyn Machine, io: Arc<dyn Io>) -> Exit {
    let job = &mut job::Job::new(machine, io);
    job.comments = matches!(command, Command::Stat(stat) if stat.format != command::Format::Text);
    let kind = match command {
        Command::Stat(_) | Command::Record(_) => Use::Measures,
        Command::Trace(_) | Command::Run(_) | Command::Selftest { .. } => Use::Runs,
        _ => Use::Nothing,
    };
    let checked = inputs::protect(job, command);
    let result = match command {
        _ if let Err(error) = prepare(job, kind, checked) => Err(error),
        Command::Stat(options) => stat::stat(job, options),
        Command::Record(options) => sample::record(job, options),
        Command::Trace(options) => sample::trace(job, options),
        Command::Report(options) => report::command::run(job, options),
        Command::List(patterns) => list::list(job, patterns),
        Command::Info(topic) => info::info(job, *topic),
        Command::Selftest { list: true, .. } => selftest::list(job),
        Command::Selftest { names, .. } => selftest::selftest(job, names, None),
        Command::Run(program) => run::run(job, program),
        Command::Ls(paths) => ls::ls(job, paths),
        Command::Help(name) => job.print(&help(*name)).map(|()| 0),
        Command::Reboot => return Exit::Reboot,
        Command::Poweroff => return Exit::Poweroff,
    };
    conclude(job, result)
}

/// What a command does with the processors.
#[derive(PartialEq)]
enum Use {
    Nothing,
    Runs,
    /// Its figures depend on their speed too.
    Measures,
}

/// What comes before a command. `checked` is whether its files allow it.
fn prepare(job: &mut job::Job, kind: Use, checked: Result<(), error::Error>) -> Result<(), error::Error> {
    if kind == Use::Nothing {
        return checked;
    }
    let pmu = job.machine.facts().pmu;
    job.say(format_args!("PMU: {pmu}"));
    checked.and_then(|()| tune::check_boot(job))?;
    if kind == Use::Measures {
        tune::watch(job);
    }
    Ok(())
}

fn conclude(job: &mut job::Job, result: Result<u8, error::Error>) -> Exit {
    if result.is_ok() {
        tune::warn_of_throttling(job);
    }
    Exit::Status(result.unwrap_or_else(|error| {
        job.comments = false;
        // An event list's error points at a column of its own first line.
        job.say(format_args!(
            "{}{error}",
            if matches!(error, error::Error::Events(_)) { "" } else { "bareperf: " }
        ));
        error.status()
    }))
}
