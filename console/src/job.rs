//! A command while it runs: its waiting, its output and its program.
//!
//! Every wait goes through [`Job::park`], so Ctrl-C reaches the program even while the command is
//! held up by a slow line.

use alloc::borrow::Cow;
use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use core::fmt::Display;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use core::task::{Poll, Waker};

use crate::error::Error;
use crate::io::{File, Files, Io, IoError, OutputFile, Stream};
use crate::machine::{Launch, Machine, Outcome, Process};
use crate::room::OutOfMemory;
use crate::text::counted;
use crate::tune::Watch;

const SIGINT: u8 = 2;
const SIGKILL: u8 = 9;
pub(crate) const SIGTERM: u8 = 15;
/// Readings of a clock that lie closer together are not taken for a measurement.
const LEAST_TIMED_NS: u64 = 1_000_000;
const CHUNK: usize = 64 << 10;

/// How many commands are running.
static JOBS: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Job<'a> {
    pub machine: &'a mut dyn Machine,
    pub perf: &'static dyn perf::Service,
    pub io: Arc<dyn Io>,
    pub waker: Waker,
    /// Whether a program reads standard error, so that remarks must be comments.
    pub comments: bool,
    /// How many threads the last program had.
    pub threads: u64,
    /// Its [`ring_times`](Process::ring_times).
    pub ring_times: Option<[u64; 2]>,
    /// How long [`park`](Self::park) has slept, in all.
    pub asleep_ns: u64,
    /// Set if the command watches for throttling.
    pub watch: Option<Watch>,
    program: Option<Box<dyn Process>>,
    interrupts_sent: u32,
    told: BTreeSet<String>,
    /// The core's count of these when the command began.
    held_wakeups: u64,
}

/// Where a command's result goes.
pub(crate) enum Sink {
    Stream(Stream),
    File { path: String, file: Box<dyn OutputFile>, size: u64, full: bool },
}

impl<'a> Job<'a> {
    pub fn new(machine: &'a mut dyn Machine, io: Arc<dyn Io>) -> Self {
        let (perf, waker) = (machine.perf(), machine.waker());
        JOBS.fetch_add(1, Relaxed);
        Self {
            machine,
            perf,
            io,
            waker,
            comments: false,
            threads: 0,
            ring_times: None,
            asleep_ns: 0,
            watch: None,
            program: None,
            interrupts_sent: 0,
            told: BTreeSet::new(),
            held_wakeups: perf.statistics().held_wakeups,
        }
    }

    /// Whether no other command is running.
    pub fn is_alone() -> bool {
        JOBS.load(Relaxed) == 1
    }

    pub fn interrupted(&self) -> bool {
        self.io.interrupts(&self.waker) > 0
    }

    /// The first Ctrl-C asks the program to end, and the second ends it. Returns whether there was a new one.
    pub fn forward_interrupt(&mut self) -> bool {
        let interrupts = self.io.interrupts(&self.waker);
        let program = self.program.as_mut().filter(|_| interrupts > self.interrupts_sent);
        let Some(program) = program else { return false };
        program.signal(if interrupts == 1 { SIGINT } else { SIGKILL });
        self.interrupts_sent = interrupts;
        true
    }

    /// Sleeps, unless there is a Ctrl-C to pass on.
    pub fn park(&mut self, deadline_ns: Option<u64>) {
        if !self.forward_interrupt() {
            let start = self.machine.now_ns();
            self.machine.park(deadline_ns);
            self.asleep_ns += self.machine.now_ns() - start;
        }
    }

    fn wait<T>(&mut self, mut poll: impl FnMut(&dyn Io, &Waker) -> Poll<T>) -> T {
        loop {
            match poll(&*self.io, &self.waker) {
                Poll::Ready(value) => return value,
                Poll::Pending => self.park(None),
            }
        }
    }

    /// Prepares the program, if there is one, and returns its first thread and that thread's CPU.
    pub fn spawn(&mut self, argv: &[String], how: Launch) -> Result<Option<(perf::Task, usize)>, Error> {
        if !argv.is_empty() {
            self.program = Some(self.machine.launch(argv, self.io.clone(), how).map_err(Error::Spawn)?);
        }
        Ok(self.program.as_ref().map(|program| (program.task(), program.cpu())))
    }

    /// The program, until it has ended.
    pub fn program(&mut self) -> Option<&mut (dyn Process + 'static)> {
        self.program.as_deref_mut()
    }

    /// Lets the program inherit nothing from earlier runs, unless that would disturb another command.
    pub fn start_cold(&mut self) {
        if self.program.is_some() && JOBS.load(Relaxed) == 1 {
            self.machine.flush_caches();
        }
    }

    /// See [`Process::clock_lead`].
    pub fn clock_lead(&mut self, id: i32) -> Option<i64> {
        self.program.as_mut()?.clock_lead(id)
    }

    pub fn release(&mut self) {
        if let Some(program) = &mut self.program {
            self.machine.take_self_timed_ns();
            program.release();
        }
    }

    /// Asks the program to end. Returns whether there is one to wait for.
    pub fn terminate(&mut self) -> bool {
        self.program.as_mut().map(|program| program.signal(SIGTERM)).is_some()
    }

    /// How the run ended, if it has. A run without a program ends at Ctrl-C.
    pub fn poll_end(&mut self) -> Option<Outcome> {
        let Some(program) = &mut self.program else { return self.interrupted().then(Outcome::default) };
        let outcome = program.poll_end(&self.waker)?;
        (self.threads, self.ring_times) = (program.threads(), program.ring_times());
        self.program = None;
        Some(outcome)
    }

    /// Tells the user what befell the program, once however often it runs, and returns its status as a shell would.
    pub fn conclude(&mut self, outcome: &Outcome) -> u8 {
        let unexplained = outcome.signal.filter(|_| outcome.notes.is_empty() && !self.interrupted());
        let ending = unexplained.map(|signal| format!("The program was ended by signal {signal}."));
        let before = core::mem::replace(&mut self.held_wakeups, self.perf.statistics().held_wakeups);
        let held = (self.held_wakeups > before).then(|| {
            let times = counted(self.held_wakeups - before, "time");
            format!("Warning: wake-ups or signals kept coming with no system call between them, and were held back {times}; some were merged.")
        });
        let is_timed = self.machine.take_self_timed_ns() > (outcome.elapsed_ns / 2).max(LEAST_TIMED_NS);
        let timing = self.machine.clock().caveat().filter(|_| is_timed).map(|caveat| {
            format!("The program seems to time itself. Its clocks are emulated ({caveat}), so its times are not a processor's.")
        });
        for note in outcome.notes.iter().cloned().chain(ending).chain(held).chain(timing) {
            if self.told.insert(note.clone()) {
                self.say(note);
            }
        }
        outcome.signal.map_or(outcome.code, |signal| signal.saturating_add(128))
    }

    /// Prints a remark on standard error. If that is closed, there is nobody to tell.
    pub fn say(&mut self, remark: impl Display) {
        let lead = if self.comments { "# " } else { "" };
        let text: String = format!("{remark}").lines().map(|line| format!("{lead}{line}\n")).collect();
        let _ = self.write(&mut Sink::Stream(Stream::Err), text.as_bytes());
    }

    /// Prints on standard output. A reader that has gone, such as `head`, is no failure.
    pub fn print(&mut self, text: &str) -> Result<(), Error> {
        match self.write(&mut Sink::Stream(Stream::Out), text.as_bytes()) {
            Err(Error::File { cause: IoError::Closed, .. }) => Ok(()),
            result => result,
        }
    }

    /// The file at `path`, or standard error.
    pub fn create(&mut self, path: Option<&str>) -> Result<Sink, Error> {
        self.open_sink(path, false)
    }

    /// Like [`create`](Self::create), but if it `extends` a file, what that holds already is kept.
    pub fn open_sink(&mut self, path: Option<&str>, extends: bool) -> Result<Sink, Error> {
        let Some(path) = path.filter(|&path| path != "-") else { return Ok(Sink::Stream(Stream::Err)) };
        if extends {
            // Only the machine can wait for a file of the host's. One that is missing has nothing to keep.
            let _ = self.open(path);
        }
        let file = if extends { self.io.extend(path) } else { self.io.create(path) };
        Ok(Sink::File { path: path.into(), file: file.map_err(Error::file(path))?, size: 0, full: false })
    }

    pub fn write(&mut self, sink: &mut Sink, bytes: &[u8]) -> Result<(), Error> {
        self.write_at(sink, sink.size(), bytes)
    }

    /// Writes a stream of results, and says how many bytes were kept. A file that fills the machine's memory
    /// takes no more of them, but is still worth finishing.
    pub fn append(&mut self, sink: &mut Sink, bytes: &[u8]) -> Result<usize, Error> {
        let start = sink.size();
        let result = if sink.is_full() { return Ok(0) } else { self.write(sink, bytes) };
        match (result, sink) {
            (Err(Error::File { cause: IoError::Full, .. }), Sink::File { size, full, .. }) => {
                *full = true;
                Ok((*size - start) as usize)
            }
            (result, _) => result.map(|()| bytes.len()),
        }
    }

    /// Finishes a file that was [appended](Self::append) to, and returns 1 if it ends early.
    pub fn finish_stream(&mut self, sink: Sink) -> Result<u8, Error> {
        let full = sink.is_full();
        self.finish(sink)?;
        if full {
            self.say(format_args!("bareperf: the file ends early: {OutOfMemory}"));
        }
        Ok(full.into())
    }

    pub fn write_at(&mut self, sink: &mut Sink, mut offset: u64, mut bytes: &[u8]) -> Result<(), Error> {
        while !bytes.is_empty() {
            let chunk = &bytes[..bytes.len().min(CHUNK)];
            let written = match sink {
                Sink::Stream(stream) => self
                    .wait(|io, waker| io.poll_write(*stream, chunk, waker))
                    .map_err(Error::file("output"))?,
                Sink::File { path, file, size, .. } => {
                    let written = self.wait(|_, waker| file.poll_write_at(offset, chunk, waker));
                    let written = written.map_err(Error::file(path))?;
                    offset += written as u64;
                    *size = offset.max(*size);
                    written
                }
            };
            bytes = &bytes[written..];
        }
        Ok(())
    }

    pub fn finish(&mut self, sink: Sink) -> Result<(), Error> {
        let Sink::File { path, mut file, .. } = sink else { return Ok(()) };
        self.wait(|_, waker| file.poll_finish(waker)).map_err(Error::file(&path))
    }

    pub fn absolute(&self, path: &str) -> String {
        crate::absolute_path(self.io.directory(), path)
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        JOBS.fetch_sub(1, Relaxed);
    }
}

impl Sink {
    fn is_full(&self) -> bool {
        matches!(self, Self::File { full: true, .. })
    }

    /// Has the next write replace the last `bytes`.
    pub fn take_back(&mut self, bytes: usize) {
        if let Self::File { size, .. } = self {
            *size -= bytes as u64;
        }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Stream(_) => 0,
            Self::File { size, .. } => *size,
        }
    }
}

/// The machine's files, from the job's directory.
impl Files for Job<'_> {
    fn open(&self, path: &str) -> Result<Box<dyn File>, IoError> {
        self.machine.open(&self.absolute(path))
    }

    fn read_mapped(&self, name: &str) -> Result<Cow<'static, [u8]>, IoError> {
        self.machine.read_mapped(name)
    }

    fn has_room(&self, bytes: usize) -> bool {
        self.machine.has_room(bytes)
    }

    fn kernel_symbol(&self, address: u64) -> Option<String> {
        self.machine.kernel_symbol(address)
    }
}
