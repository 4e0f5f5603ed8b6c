//! One run, from the request to the exit status.

use crate::answers::Answers;
use crate::connection::{Connection, Event};
use crate::output::{self, Presses, Writer};
use crate::{Error, Request, download::Downloads, input::Input, stop::Stop};
use crate::{transport::Transport, upload::Uploads};
use indicatif::{BinaryBytes, ProgressBar, ProgressFinish, ProgressStyle};
use link::message::{Decoder, ExtraToHost, ExtraToMachine, KNOWS_MISSED, MAX_FRAME, ToHost, ToMachine};
use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

/// How long an emulated machine may take to boot, on a host that may be very busy.
const BOOT: Duration = Duration::from_secs(120);
/// How long a machine on a serial line may leave polls unanswered.
const SILENCE: Duration = Duration::from_secs(20);
/// How often to see whether standard error has closed.
const LOOK: Duration = Duration::from_millis(200);
const SENDING: &str = "{wide_bar} {binary_bytes}/{binary_total_bytes}, {eta} left";

struct Run<'a> {
    connection: &'a Connection,
    request: &'a Request,
    is_line: bool,
    start: Instant,
    timeout: Option<Duration>,
    transport: Transport<'a>,
    input: Input<'a>,
    /// None once the stream has failed.
    stdout: Option<Writer>,
    stderr: Option<Writer>,
    uploads: Uploads<'a>,
    downloads: Downloads,
    /// There once the machine has agreed to read the host's files.
    answers: Option<Answers>,
    progress: Option<ProgressBar>,
    started: bool,
    presses: Presses,
    stop: Option<Stop>,
}

pub(crate) fn run(
    connection: &Connection,
    request: &Request,
    timeout: Option<Duration>,
) -> Result<u8, Error> {
    request.check_outputs()?;
    let mut transport = Transport::new(connection);
    let mut offered = Vec::new();
    if connection.is_line {
        let manifest = request.manifest(true)?;
        let header = [&manifest.header(), KNOWS_MISSED].concat();
        if header.len() >= MAX_FRAME {
            return Err(Error::TooManyFiles(manifest.entries.len()));
        }
        if connection.host_files.is_some() {
            transport.send_extra(ExtraToMachine::HostFiles, &[]);
        }
        transport.send(ToMachine::Request, &header);
        offered = manifest.entries;
    }
    let (start, presses) = (Instant::now(), connection.controls.presses.clone());
    let writer = Writer::new(timeout.and_then(|timeout| start.checked_add(timeout)), presses.clone());
    let mut run = Run {
        connection,
        request,
        is_line: connection.is_line,
        start,
        timeout,
        transport,
        input: Input::start(connection.controls(), request.command.is_empty()),
        stdout: Some(writer.clone()),
        stderr: Some(writer.clone()),
        uploads: Uploads::new(request, offered),
        downloads: Downloads::new(writer),
        answers: None,
        progress: None,
        started: false,
        presses,
        stop: None,
    };
    let result = run.serve();
    run.progress = None;
    if let (Err(_), Some(stderr)) = (&result, &mut run.stderr) {
        let _ = stderr.write(io::stderr(), run.transport.last_words());
    }
    if !matches!(result, Err(Error::Closed | Error::Dropped)) {
        run.transport.close();
    }
    result
}

/// A bar on standard error, if that is a terminal, which goes when it is dropped.
fn progress(template: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear)
}

impl Run<'_> {
    fn serve(&mut self) -> Result<u8, Error> {
        let mut decoder = Decoder::default();
        loop {
            while self.transport.transmit() && (self.upload()? || self.answer()) {}
            let mut left = self.check_deadlines()?.min(LOOK);
            // With a file to write, the run is of use until it has something to say.
            if self.has_no_files() && self.stop.is_none() && output::is_closed(io::stderr()) {
                self.stop = Some(Stop::brief());
            }
            if let Some(stop) = self.stop.take_if(|stop| stop.time_left().is_none()) {
                let request = self.request;
                self.remark("the command did not end in time, so its output is incomplete")?;
                for (_, path) in request.outputs.iter().chain(&request.get) {
                    if !self.downloads.has_finished(path) {
                        self.remark(format_args!(
                            "{} was not written: it did not arrive in time",
                            path.display()
                        ))?;
                    }
                }
                return stop.conclude(None);
            } else if let Some(stop) = &mut self.stop {
                let is_pressed = stop.take_press();
                left = stop.time_left().unwrap_or_default();
                if is_pressed && self.started {
                    self.interrupt();
                    if self.request.command.is_empty() {
                        // The end of its input makes the prompt leave.
                        self.transport.send(ToMachine::Input, &[]);
                    }
                }
            }
            match self.transport.wait(left) {
                None => {}
                Some(Event::Received(bytes)) => {
                    self.transport.receive(&bytes, &mut decoder)?;
                    if let Some(status) = self.digest(&mut decoder)? {
                        return self.stop.take().map_or(Ok(status), |stop| stop.conclude(Some(status)));
                    }
                }
                Some(Event::Input(_)) if self.stop.is_some() && self.request.command.is_empty() => {}
                Some(Event::Input(bytes)) => self.input.send(&bytes, &mut self.transport)?,
                Some(Event::InputFailed(error)) => self.remark(error)?,
                Some(Event::Interrupt) if !self.started || self.presses.give_up() => {
                    return Err(Error::Interrupted);
                }
                Some(Event::Interrupt) => self.interrupt(),
                Some(Event::Abort(reason)) => return Err(Error::Aborted(reason)),
                Some(Event::Closed) => return Err(Error::Closed),
            }
        }
    }

    fn has_no_files(&self) -> bool {
        self.request.outputs.is_empty() && self.request.get.is_empty()
    }

    /// Returns the time until the timeout.
    fn check_deadlines(&mut self) -> Result<Duration, Error> {
        let (elapsed, timeout) = (self.start.elapsed(), self.timeout.unwrap_or(Duration::MAX));
        // A user who sets a timeout has said how long the machine may take to come up.
        let patience = self.timeout.unwrap_or(if self.is_line { SILENCE } else { BOOT });
        match self.transport.heard {
            None if elapsed >= patience && (self.is_line || self.timeout.is_none()) => {
                return Err(Error::NoAnswer(patience));
            }
            _ if self.stop.is_some() => {}
            _ if elapsed >= timeout && !self.started => return Err(Error::Timeout(timeout)),
            _ if elapsed >= timeout => _ = self.stop(Some(Error::Timeout(timeout))),
            Some(heard) if self.is_line && heard.elapsed() > SILENCE => return Err(Error::Silent(SILENCE)),
            _ => {}
        }
        Ok(timeout.saturating_sub(elapsed))
    }

    /// Begins to end the command, unless that is under way. The first error stands, and a later one is given back.
    fn stop(&mut self, error: Option<Error>) -> Option<Error> {
        match &mut self.stop {
            None => self.stop = Some(Stop::new(error, self.start.elapsed())),
            Some(Stop { error: first @ None, .. }) => *first = error,
            Some(_) => return error,
        }
        None
    }

    /// A write of ours has failed, or was given up.
    fn stop_for_write(&mut self, error: Error) -> Result<(), Error> {
        let expired = self.timeout.filter(|&timeout| self.start.elapsed() >= timeout);
        let error = match error {
            Error::Write(path, cause) if cause.kind() == ErrorKind::TimedOut => Error::Unread(path),
            other => other,
        };
        if matches!(error, Error::Unread(_)) && self.presses.give_up() {
            return Err(Error::Interrupted);
        }
        if let Some(timeout) = expired {
            self.stop(Some(Error::Timeout(timeout)));
        }
        self.stop(Some(error)).map_or(Ok(()), |later| self.remark(later))
    }

    fn remark(&mut self, text: impl Display) -> Result<(), Error> {
        self.write_stderr(format!("bareperf: {text}\n").as_bytes())
    }

    /// Presses Ctrl-C in the machine.
    fn interrupt(&mut self) {
        self.answers.iter_mut().for_each(Answers::interrupt);
        self.transport.send(ToMachine::Interrupt, &[]);
    }

    /// Acts on every message that has come, and returns the exit status if that was among them.
    fn digest(&mut self, decoder: &mut Decoder) -> Result<Option<u8>, Error> {
        loop {
            while self.digest_extras(decoder)?
                && let Some((message, data)) = decoder.take()?
            {
                if self.is_line && self.connection.host_files.is_some() && self.answers.is_none() {
                    return Err(Error::NoHostFiles);
                }
                if let ToHost::Exit(status) = message {
                    return Ok(Some(status));
                }
                self.handle(message, data)?;
                // Time spent waiting for our own output to drain is not the machine's silence.
                self.transport.heard = Some(Instant::now());
            }
            if !self.transport.read(decoder)? {
                return Ok(None);
            }
        }
    }

    /// Acts on the extra messages that come next, and says whether none is only partly here.
    fn digest_extras(&mut self, decoder: &mut Decoder) -> Result<bool, Error> {
        while decoder.has_extra() {
            let Some((message, data)) = decoder.take_extra()? else { return Ok(false) };
            match (message, &mut self.answers) {
                (ExtraToHost::HostFiles, None) => {
                    self.answers = self.connection.host_files.clone().map(Answers::new)
                }
                (ExtraToHost::Question, Some(answers)) => answers.push(data),
                (ExtraToHost::Append(file), _) => self.downloads.append(file)?,
                (ExtraToHost::FillInbox, _) => self.input.ask(self.connection.inbox.as_ref()),
                (ExtraToHost::Missed, _) => {
                    let paths =
                        data.split_inclusive(|&byte| byte == 0).filter_map(|path| path.strip_suffix(&[0]));
                    let paths: Vec<_> = paths.map(|path| OsStr::from_bytes(path).into()).collect();
                    if let Some(remark) =
                        self.connection.explain_missed.as_ref().and_then(|explain| explain(&paths))
                    {
                        self.remark(remark)?;
                    }
                }
                _ => return Err(link::message::Error::Unknown.into()),
            }
        }
        Ok(true)
    }

    fn handle(&mut self, message: ToHost<'_>, data: &[u8]) -> Result<(), Error> {
        if self.request.command.is_empty() {
            // At a prompt, Ctrl-C is an ordinary key for as long as the machine answers it.
            self.presses.forget();
        }
        if !matches!(message, ToHost::Write { .. }) {
            self.progress = None;
        }
        match message {
            ToHost::Stdout => self.write_stdout(data)?,
            ToHost::Stderr => self.write_stderr(data)?,
            ToHost::Want(wanted) => self.want(&wanted)?,
            ToHost::Started => self.started = true,
            ToHost::NeedInput => self.input.ask(None),
            ToHost::Create { file, name, below, executable } => {
                self.downloads.create(self.request, file, (name, below), executable)?;
            }
            ToHost::Write { file, offset } => {
                self.downloads.write(file, offset, data)?;
                self.stop.iter_mut().for_each(Stop::note_progress);
                if self.is_line {
                    let bar = || progress("receiving {binary_bytes} ({binary_bytes_per_sec})", 0);
                    self.progress.get_or_insert_with(bar).set_position(offset + data.len() as u64);
                }
            }
            ToHost::Finish(file) => match self.downloads.finish(file) {
                Err(error @ Error::Write(..)) => self.stop_for_write(error)?,
                other => other?,
            },
            ToHost::Abandon(file) => self.downloads.abandon(file),
            ToHost::Exit(_) => {}
        }
        Ok(())
    }

    fn write_stdout(&mut self, data: &[u8]) -> Result<(), Error> {
        let Some(Err(cause)) = self.stdout.as_mut().map(|to| to.write(io::stdout(), data)) else {
            return Ok(());
        };
        self.stdout = None;
        match cause.kind() {
            ErrorKind::BrokenPipe => self.transport.send(ToMachine::OutputClosed, &[]),
            _ => self.stop_for_write(Error::Write("standard output".into(), cause))?,
        }
        Ok(())
    }

    fn write_stderr(&mut self, data: &[u8]) -> Result<(), Error> {
        let Some(Err(cause)) = self.stderr.as_mut().map(|to| to.write(io::stderr(), data)) else {
            return Ok(());
        };
        self.stderr = None;
        match cause.kind() {
            ErrorKind::BrokenPipe if self.has_no_files() => _ = self.stop.get_or_insert_with(Stop::brief),
            ErrorKind::BrokenPipe => _ = self.stop(None),
            _ => self.stop_for_write(Error::Write("standard error".into(), cause))?,
        }
        Ok(())
    }

    fn want(&mut self, wanted: &[u32]) -> Result<(), Error> {
        let (bytes, had) = self.uploads.want(wanted)?;
        let (count, size) = (wanted.len(), BinaryBytes(bytes));
        let files = if count == 1 { "file" } else { "files" };
        self.remark(format_args!("sending {count} {files}, {size}; the machine has {had} already"))?;
        self.progress = Some(progress(SENDING, bytes));
        Ok(())
    }

    /// Sends the next piece of an answer about the host's files, and says whether there was one.
    fn answer(&mut self) -> bool {
        let Some((message, piece)) = self.answers.as_mut().and_then(Answers::next_piece) else {
            return false;
        };
        self.transport.send_extra(message, &piece);
        match self.answers.as_ref().and_then(Answers::under_way) {
            Some((size, left)) => {
                self.progress.get_or_insert_with(|| progress(SENDING, size)).set_position(size - left)
            }
            None => self.progress = None,
        }
        true
    }

    /// Sends the next piece of the wanted files, and says whether there was one.
    fn upload(&mut self) -> Result<bool, Error> {
        let Some(piece) = self.uploads.next_piece()? else { return Ok(false) };
        self.transport.send(ToMachine::Upload, &piece);
        self.progress.iter().for_each(|bar| bar.inc(piece.len() as u64));
        Ok(true)
    }
}
