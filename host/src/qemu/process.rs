//! A running QEMU, and the streams that lead to it.
//!
//! Everything that QEMU is handed is a pipe or a file with no name, and QEMU dies with its parent,
//! so nothing stays behind however this process ends.
//!
//! The link's output goes to a file, not a pipe: the machine must never find it full, or its time
//! would depend on the host's. When the host falls far behind, QEMU is paused instead.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use remote::{Connection, Controls};
use rustix::fs::MemfdFlags;
use rustix::process::{Pid, Signal, kill_process_group};

use super::output;
use super::watch::Watch;
use crate::{Error, note};

// Lines of the kernel's log.
pub const CONSOLE_IS_UP: &str = "boot: console";
pub const CRASH_BEGINS: &str = "KERNEL CRASH: ";
pub const CRASH_ENDS: &str = "END OF CRASH REPORT";

/// After either of these QEMU prints the registers, and waits for ever with the machine paused.
const KVM_FAILURES: [&str; 2] = ["KVM internal error", "KVM: entry failed"];
const VIOLATIONS_SHOWN: usize = 10;
const LOG_LINES_SHOWN: usize = 10;

/// A file in memory.
pub fn unnamed_file(purpose: &str) -> io::Result<File> {
    Ok(rustix::fs::memfd_create(purpose, MemfdFlags::CLOEXEC)?.into())
}

/// Lets QEMU inherit a file, and returns the path by which it can open it.
pub fn lend(file: &impl AsFd) -> io::Result<String> {
    rustix::io::fcntl_setfd(file, rustix::io::FdFlags::empty())?;
    Ok(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()))
}

/// QEMU's options for a PCI device whose memory is the whole of `file`.
pub fn shared_memory(id: &str, file: &File) -> io::Result<[String; 4]> {
    let (size, path) = (file.metadata()?.len(), lend(file)?);
    let backend = format!("memory-backend-file,id={id},share=on,size={size},mem-path={path}");
    Ok(["-object".into(), backend, "-device".into(), format!("ivshmem-plain,memdev={id}")])
}

/// Both ends of each stream, before QEMU starts.
pub struct Streams {
    link_out: File,
    link_in: (PipeReader, PipeWriter),
    log: (PipeReader, PipeWriter),
}

/// QEMU's names for its ends.
pub struct StreamPaths {
    pub link_out: String,
    pub link_in: String,
    pub log: String,
}

impl Streams {
    pub fn new() -> io::Result<(Self, StreamPaths)> {
        let streams = Self { link_out: unnamed_file("link")?, link_in: io::pipe()?, log: io::pipe()? };
        let paths = StreamPaths {
            link_out: lend(&streams.link_out)?,
            link_in: lend(&streams.link_in.0)?,
            log: lend(&streams.log.1)?,
        };
        Ok((streams, paths))
    }

    /// Our ends, for a machine whose serial port has the log's stream and the link's input.
    pub fn into_console(self) -> (PipeReader, PipeWriter) {
        (self.log.0, self.link_in.1)
    }
}

/// Starts QEMU, and returns it with all that it prints. Must be called on the main thread, since QEMU ends when the
/// thread that started it does.
pub fn spawn(mut command: Command) -> io::Result<(Child, PipeReader)> {
    let (messages, message_end) = io::pipe()?;
    // In a group of its own, so that Ctrl-C is for the program and not for QEMU.
    command.stdin(Stdio::null()).stdout(message_end.try_clone()?).stderr(message_end).process_group(0);
    die_with_parent(&mut command);
    Ok((command.spawn()?, messages))
}

/// How a machine is to be watched.
pub struct Manner {
    pub idle_is_hang: bool,
    pub is_kvm: bool,
    pub verbose: bool,
}

pub struct Running {
    is_kvm: bool,
    child: Child,
    output: Arc<File>,
    watch: Watch,
    violations: JoinHandle<usize>,
    log: JoinHandle<Log>,
}

impl Running {
    /// Must be called on the main thread, as [`spawn`] must.
    pub fn start(command: Command, streams: Streams, manner: Manner) -> io::Result<(Self, Connection)> {
        let Manner { idle_is_hang, is_kvm, verbose } = manner;
        let (child, messages) = spawn(command)?;
        let Streams { link_out, link_in: (_, link_in), log: (log, _) } = streams;
        let (output, gone) = (Arc::new(link_out), Arc::new(AtomicBool::new(false)));
        let connection = Connection::bulk(output::reader(output.clone(), gone.clone()), link_in);
        let controls = connection.controls();
        let watch =
            Watch::start(Pid::from_child(&child), output.clone(), idle_is_hang.then(|| controls.clone()));
        let own_controls = controls.clone();
        let on_kvm_failure = move || abort_after(&own_controls, 1, "KVM failed, and has stopped the machine");
        let violations = thread::spawn(move || relay_messages(messages, on_kvm_failure));
        let log = thread::spawn(move || {
            let log = watch_log(log, &controls, verbose);
            gone.store(true, Ordering::Release);
            log
        });
        Ok((Self { is_kvm, child, output, watch, violations, log }, connection))
    }

    /// Ends QEMU, and joins what the run said with what QEMU and the kernel's log did.
    pub fn finish(mut self, run: Result<u8, Error>) -> Result<u8, Error> {
        let paused = self.watch.stop();
        if self.is_kvm && !paused.is_zero() {
            note(format_args!(
                "warning: the machine was paused for {:.1} s until its output had been read; under KVM its clock went on",
                paused.as_secs_f64()
            ));
        }
        let run = match (run, output::limit_reached(&self.output)) {
            (Err(Error::Remote(remote::Error::Closed)), Some(limit)) => Err(Error::FileSizeLimit(limit)),
            (run, _) => run,
        };
        let closed = matches!(run, Err(Error::Remote(remote::Error::Closed)));
        if !closed {
            // The whole group, since `--qemu` may name a script with QEMU as its child.
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        let status = self.child.wait().map_err(Error::Start)?;
        let (violations, log) = (self.violations.join().unwrap_or(0), self.log.join().unwrap_or_default());
        if (closed || matches!(run, Err(Error::Remote(remote::Error::NoAnswer(_)))))
            && !log.crashed
            && !log.last_lines.is_empty()
        {
            note(format_args!("the kernel's log ends:\n{}", Vec::from(log.last_lines).join("\n")));
        }
        let outcome = match run {
            _ if log.crashed => Err(Error::Crash),
            Ok(_) if violations > 0 => Err(Error::Violations(violations)),
            _ if closed && status.success() => Err(Error::Reset),
            _ if closed => Err(Error::QemuFailed(status)),
            run => run,
        };
        outcome.map_err(|error| match error {
            Error::Signal(_) | Error::Remote(remote::Error::Interrupted) => error,
            _ if self.is_kvm && !log.came_up => Error::KvmDidNotStart(error.into()),
            _ => error,
        })
    }
}

#[allow(unsafe_code, reason = "std has no safe way to act between fork and exec")]
fn die_with_parent(command: &mut Command) {
    let parent = rustix::process::getpid();
    let ask = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died just before that.
        if rustix::process::getppid() == Some(parent) {
            Ok(())
        } else {
            Err(io::ErrorKind::Interrupted.into())
        }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(ask) };
}

fn lines(stream: PipeReader) -> impl Iterator<Item = String> {
    BufReader::new(stream)
        .split(b'\n')
        .map_while(Result::ok)
        .map(|line| String::from_utf8_lossy(&line).trim_end().replace('\x1b', "^["))
}

/// Passes on what QEMU and the plugin print, and returns the number of violations.
pub fn relay_messages(stream: PipeReader, on_kvm_failure: impl Fn()) -> usize {
    let mut violations = 0;
    for line in lines(stream) {
        if KVM_FAILURES.iter().any(|failure| line.starts_with(failure)) {
            on_kvm_failure();
        }
        let is_violation = line.starts_with("vpmu: violation:");
        violations += usize::from(is_violation);
        // A machine with no tick has no timer whenever it waits for the host.
        let is_noise = line.ends_with("icount sleep disabled and no active timers");
        if !(is_noise || is_violation && violations > VIOLATIONS_SHOWN) {
            let _ = writeln!(io::stderr(), "{line}");
        }
    }
    violations
}

#[derive(Default)]
struct Log {
    came_up: bool,
    crashed: bool,
    last_lines: VecDeque<String>,
}

fn abort_after(controls: &Controls, seconds: u64, reason: &'static str) {
    let controls = controls.clone();
    thread::spawn(move || {
        thread::sleep(Duration::from_secs(seconds));
        controls.abort(reason);
    });
}

/// Reads COM1 until QEMU has gone. A crash report is shown at once, and ends the run.
fn watch_log(stream: PipeReader, controls: &Controls, verbose: bool) -> Log {
    let mut log = Log::default();
    for line in lines(stream) {
        log.came_up |= line == CONSOLE_IS_UP;
        if !log.crashed && line.contains(CRASH_BEGINS) {
            log.crashed = true;
            // In case the report never ends.
            abort_after(controls, 20, "crash");
        }
        if log.crashed || verbose {
            let _ = writeln!(io::stderr(), "{line}");
        }
        if log.crashed && line == CRASH_ENDS {
            abort_after(controls, 0, "crash");
        }
        if log.last_lines.len() == LOG_LINES_SHOWN {
            log.last_lines.pop_front();
        }
        log.last_lines.push_back(line);
    }
    log
}
