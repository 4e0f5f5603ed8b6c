//! The byte streams that lead to a machine.
//!
//! Each stream that can block has a thread of its own, and all of them report to one bounded queue.
//! So a run waits in one place, where it keeps its deadlines, and a fast machine cannot fill the
//! host's memory.

use crate::output::Presses;
use crate::{Error, HostFiles, Request};
use link::message::CHUNK;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal};
use rustix::termios::{self, ControlModes, InputModes, OptionalActions, QueueSelector};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::{thread, time::Duration};

/// Something for a run to act on.
pub(crate) enum Event {
    Received(Vec<u8>),
    Closed,
    /// Standard input. Empty at its end.
    Input(Vec<u8>),
    /// The rest of it cannot be read, and is taken to have ended.
    InputFailed(Error),
    Interrupt,
    Abort(String),
}

type ExplainMissed = dyn Fn(&[PathBuf]) -> Option<String> + Send + UnwindSafe + RefUnwindSafe;

/// A way to one machine, good for one run.
pub struct Connection {
    pub(crate) events: Receiver<Event>,
    pub(crate) controls: Controls,
    pub(crate) outgoing: Sender<Vec<u8>>,
    pub(crate) is_line: bool,
    pub(crate) host_files: Option<HostFiles>,
    pub(crate) inbox: Option<File>,
    pub(crate) explain_missed: Option<Box<ExplainMissed>>,
    child: Option<Child>,
}

/// Reaches a run from another thread, such as one that handles signals.
#[derive(Clone)]
pub struct Controls {
    pub(crate) events: SyncSender<Event>,
    /// Counted apart from the events, which a run that waits for its reader does not see.
    pub(crate) presses: Presses,
}

impl Controls {
    /// Passes Ctrl-C to the machine. If it takes three, the run ends with [`Error::Interrupted`].
    pub fn interrupt(&self) {
        self.presses.add();
        let _ = self.events.send(Event::Interrupt);
    }

    /// Ends the run with [`Error::Aborted`].
    pub fn abort(&self, reason: impl Into<String>) {
        let _ = self.events.send(Event::Abort(reason.into()));
    }
}

impl Connection {
    /// A stream that loses nothing, to a machine that boots with the request's bundle.
    pub fn bulk(mut reader: impl Read + Send + 'static, mut writer: impl Write + Send + 'static) -> Self {
        let (sender, events) = mpsc::sync_channel(16);
        let controls = Controls { events: sender.clone(), presses: Presses::default() };
        thread::spawn(move || {
            let mut buffer = vec![0; CHUNK];
            loop {
                let event = match reader.read(&mut buffer) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    Ok(0) | Err(_) => break,
                    Ok(length) => Event::Received(buffer[..length].into()),
                };
                if sender.send(event).is_err() {
                    return;
                }
            }
            let _ = sender.send(Event::Closed);
        });
        // This queue needs no bound: the machine asks for each chunk, or receipts hold them back.
        let (outgoing, queue) = mpsc::channel::<Vec<u8>>();
        thread::spawn(move || {
            queue.iter().try_for_each(|bytes| writer.write_all(&bytes).and(writer.flush()))
        });
        Self {
            events,
            controls,
            outgoing,
            is_line: false,
            host_files: None,
            inbox: None,
            explain_missed: None,
            child: None,
        }
    }

    /// A stream that may lose or damage bytes, to the serial console of a running machine.
    pub fn line(reader: impl Read + Send + 'static, writer: impl Write + Send + 'static) -> Self {
        let mut connection = Self::bulk(reader, writer);
        connection.is_line = true;
        connection
    }

    /// A serial device, as `PATH` or `PATH,BAUD`. The speed defaults to 115200.
    pub fn serial(device: &str) -> Result<Self, Error> {
        let numbered =
            device.rsplit_once(',').and_then(|(path, baud)| Some((path, baud.trim().parse().ok()?)));
        let (path, baud) = numbered.unwrap_or((device, 115_200));
        let open = || {
            // Without NONBLOCK, opening waits for a carrier that a three-wire cable never gives.
            let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
            let mut modes = termios::tcgetattr(&file).map_err(|_| io::Error::other("not a serial device"))?;
            file.try_lock().map_err(|_| io::Error::other("another program is using it"))?;
            modes.make_raw();
            modes.set_speed(baud)?;
            modes.input_modes -= InputModes::IXOFF;
            modes.control_modes -= ControlModes::CRTSCTS | ControlModes::CSTOPB;
            modes.control_modes |= ControlModes::CLOCAL | ControlModes::CREAD;
            termios::tcsetattr(&file, OptionalActions::Now, &modes)?;
            termios::tcflush(&file, QueueSelector::IFlush)?;
            rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
            Ok(Self::line(file.try_clone()?, file))
        };
        open().map_err(|cause| Error::Open(path.into(), cause))
    }

    /// A shell command whose standard input and output are the machine's serial console.
    pub fn command(command: &str) -> Result<Self, Error> {
        // In a group of its own, so that Ctrl-C is for the machine and leaves the line up.
        let mut child = Command::new("/bin/sh")
            .args(["-c", command])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .map_err(|cause| Error::Open(command.into(), cause))?;
        let (reader, writer) = child.stdout.take().zip(child.stdin.take()).expect("both were piped");
        let mut connection = Self::line(reader, writer);
        connection.child = Some(child);
        Ok(connection)
    }

    /// Has a machine on a serial line read the host's files on demand, in place of its own.
    pub fn with_host_files(mut self, files: HostFiles) -> Self {
        self.host_files = Some(files);
        self
    }

    /// The memory of the machine's [inbox](link::inbox), if it has one.
    pub fn with_inbox(mut self, memory: Option<File>) -> Self {
        self.inbox = memory;
        self
    }

    /// When a command fails, `explain` gets the paths that it did not find, the last first, and may make a remark.
    pub fn with_missed(
        mut self,
        explain: impl Fn(&[PathBuf]) -> Option<String> + Send + UnwindSafe + RefUnwindSafe + 'static,
    ) -> Self {
        self.explain_missed = Some(Box::new(explain));
        self
    }

    /// The handle by which other threads reach the run.
    pub fn controls(&self) -> Controls {
        self.controls.clone()
    }

    /// Runs `request` to its end, or for `timeout`, and returns its exit status.
    ///
    /// At the timeout, or when standard error closes, the command is stopped as by Ctrl-C, and has a few
    /// seconds to deliver its results.
    ///
    /// With no command in it, the terminal is attached to the machine's prompt. Ctrl-C still
    /// raises SIGINT then, which the caller should pass on with [`Controls::interrupt`].
    pub fn run(self, request: &Request, timeout: Option<Duration>) -> Result<u8, Error> {
        crate::run::run(&self, request, timeout)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some(mut child) = self.child.take() else { return };
        // A BMC's client needs a moment to hand back its session.
        let group = Pid::from_child(&child);
        let _ = rustix::process::kill_process_group(group, Signal::TERM);
        for _ in 0..100 {
            if !matches!(child.try_wait(), Ok(None)) {
                return;
            }
            thread::sleep(Duration::from_millis(20));
        }
        let _ = rustix::process::kill_process_group(group, Signal::KILL);
        let _ = child.wait();
    }
}
