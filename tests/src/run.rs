//! Runs a command under a deadline, either to its end or as a dialogue.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::process::{Pid, Signal, kill_process};

/// A command to be run. Its standard input is empty unless [`Run::stdin`] gives one.
#[must_use]
pub struct Run {
    command: Command,
    input: Vec<u8>,
    deadline: Duration,
}

impl From<Command> for Run {
    fn from(command: Command) -> Self {
        // Generous: a deadline is there to end a hang, never to judge speed.
        Self { command, input: Vec::new(), deadline: Duration::from_secs(300) }
    }
}

impl Run {
    /// Runs any host program.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Command::new(program).into()
    }

    /// Adds one argument.
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.command.arg(arg);
        self
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    /// Adds the arguments that white space separates in `words`. There is no quoting.
    pub fn words(self, words: &str) -> Self {
        self.args(words.split_whitespace())
    }

    /// Sets the working directory.
    pub fn dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.command.current_dir(dir);
        self
    }

    /// Sets a variable of the host's environment.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets the bytes of standard input.
    pub fn stdin(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Replaces the deadline of five minutes.
    pub fn deadline(self, seconds: u64) -> Self {
        Self { deadline: Duration::from_secs(seconds), ..self }
    }

    /// Runs it to its end, whatever the status.
    #[track_caller]
    pub fn run(self) -> Output {
        self.spawn().finish()
    }

    /// Runs it, and requires status 0.
    #[track_caller]
    pub fn ok(self) -> Output {
        let output = self.run();
        assert!(output.status == 0, "expected success from {output}");
        output
    }

    /// Runs it, and requires a status other than 0 and `message` on standard error.
    #[track_caller]
    pub fn fails(self, message: &str) -> Output {
        let output = self.run();
        assert!(
            output.status != 0 && output.stderr.contains(message),
            "expected failure with {message:?} from {output}"
        );
        output
    }

    /// Starts it with standard input left open.
    #[track_caller]
    pub fn spawn(mut self) -> Session {
        let command = format!("{:?}", self.command);
        let piped = self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap_or_else(|error| panic!("cannot start {command}: {error}"));
        let (sender, chunks) = mpsc::channel();
        forward(child.stdout.take().unwrap(), 0, sender.clone());
        forward(child.stderr.take().unwrap(), 1, sender);
        let (input, queue) = mpsc::channel::<Vec<u8>>();
        let mut stdin = child.stdin.take().unwrap();
        thread::spawn(move || queue.iter().try_for_each(|bytes| stdin.write_all(&bytes)));
        let end = Instant::now() + self.deadline;
        let mut session = Session {
            command,
            child,
            input: Some(input),
            chunks,
            streams: Default::default(),
            seen: [0; 2],
            end,
        };
        session.send(self.input);
        session
    }
}

fn forward(mut stream: impl Read + Send + 'static, index: usize, sender: Sender<(usize, Vec<u8>)>) {
    thread::spawn(move || {
        let mut buffer = [0; 1 << 16];
        while let Ok(length @ 1..) = stream.read(&mut buffer) {
            if sender.send((index, buffer[..length].to_vec())).is_err() {
                break;
            }
        }
    });
}

/// A running command. Dropping it kills the command.
pub struct Session {
    command: String,
    child: Child,
    input: Option<Sender<Vec<u8>>>,
    chunks: Receiver<(usize, Vec<u8>)>,
    /// Standard output and error so far, and how much of each [`Session::expect`] has passed.
    streams: [Vec<u8>; 2],
    seen: [usize; 2],
    end: Instant,
}

impl Session {
    /// Writes to its standard input.
    pub fn send(&mut self, bytes: impl Into<Vec<u8>>) {
        // A command may end without reading; its output then tells the test so.
        let _ = self.input.as_ref().unwrap().send(bytes.into());
    }

    /// Waits for `text` on standard output or error. Returns what that stream held since the last
    /// match, up to the end of this one.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        loop {
            for (stream, seen) in self.streams.iter().zip(&mut self.seen) {
                let fresh = &stream[*seen..];
                if let Some(at) = fresh.windows(text.len()).position(|window| window == text.as_bytes()) {
                    *seen += at + text.len();
                    return String::from_utf8_lossy(&fresh[..at + text.len()]).into();
                }
            }
            assert!(self.receive(text), "no {text:?} before the end of {}", self.output(-1));
        }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends it SIGINT, as Ctrl-C at a terminal does.
    pub fn interrupt(&self) {
        self.signal(Signal::INT);
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Closes its standard input and waits for its end.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        self.input = None;
        while self.receive("its end") {}
        let status = self.child.wait().unwrap();
        self.output(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap())
    }

    /// Takes in more output; false when there will be none.
    #[track_caller]
    fn receive(&mut self, awaited: &str) -> bool {
        let left = self.end.checked_duration_since(Instant::now());
        match left.map_or(Err(RecvTimeoutError::Timeout), |left| self.chunks.recv_timeout(left)) {
            Ok((index, bytes)) => self.streams[index].extend(bytes),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => {
                panic!("the deadline came before {awaited:?} in {}", self.output(-1))
            }
        }
        true
    }

    fn output(&self, status: i32) -> Output {
        let [stdout, stderr] = &self.streams;
        let stderr = String::from_utf8_lossy(stderr).into();
        Output { command: self.command.clone(), status, stdout: stdout.clone(), stderr }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What a command left. `Display` shows all of it, for the message of an assertion.
pub struct Output {
    command: String,
    /// The exit status, or 128 plus the signal that ended it.
    pub status: i32,
    /// Standard output.
    pub stdout: Vec<u8>,
    /// Standard error.
    pub stderr: String,
}

impl Output {
    /// Standard output as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// The count on each line of `stat -x,` whose event is `event`, in order.
    #[track_caller]
    pub fn counts(&self, event: &str) -> Vec<u64> {
        let mut counts = Vec::new();
        for line in self.stderr.lines() {
            if let [count, _unit, rest] = line.splitn(3, ',').collect::<Vec<_>>()[..]
                && rest
                    .trim_start_matches('"')
                    .strip_prefix(event)
                    .is_some_and(|rest| rest.starts_with([',', '"']))
            {
                let Ok(count) = count.parse() else { panic!("{event} is {count} in {self}") };
                counts.push(count);
            }
        }
        counts
    }

    /// The count on the one line of `stat -x,` whose event is `event`.
    #[track_caller]
    pub fn count(&self, event: &str) -> u64 {
        match self.counts(event)[..] {
            [count] => count,
            _ => panic!("expected one line of {event} from {self}"),
        }
    }

    /// The objects that `stat -j` wrote to standard error.
    pub fn json(&self) -> Vec<serde_json::Value> {
        let objects = self.stderr.lines().filter(|line| line.starts_with('{'));
        objects
            .map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in {line}")))
            .collect()
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tail =
            |bytes: &[u8]| String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(6000)..]).into_owned();
        writeln!(f, "{}\n-- status {}", self.command, self.status)?;
        write!(f, "-- stdout\n{}\n-- stderr\n{}", tail(&self.stdout), tail(self.stderr.as_bytes()))
    }
}
