//! The bytes between a session's jobs and its user.
//!
//! A bulk device takes a message at once, on the writer's own thread, so a program's output costs
//! no context switch. Anything slower gets a queue, which the shell's thread empties at the line's
//! pace. Result files may queue until memory runs out, because holding up `record` would lose
//! samples. Text may not, or a chatty program could never be stopped in a person's lifetime.

use crate::keeper::Keeper;
use crate::platform::{Kernel, Port};
use alloc::{collections::BTreeSet, collections::VecDeque, string::String, sync::Arc, vec::Vec};
use console::{IoError, Stream};
use core::ops::Range;
use core::task::{Poll, Waker};
use link::message::{self, CHUNK, ExtraToHost, ToHost};
use spin::{Mutex, MutexGuard};

/// How much text may wait before its writer has to.
const TEXT_BACKLOG: usize = 1 << 20;
/// Small writes share a piece of the queue up to this size. A serial line compresses a piece in
/// one go, while other threads wait.
const PIECE: usize = 16 << 10;

pub type SharedResults = Arc<Mutex<Keeper>>;

pub enum Route {
    /// Plain text for the machine's own terminal, and files for its results area.
    Terminal(Option<SharedResults>),
    /// Messages for a host on the serial line.
    Line,
    /// Messages for a host on a bulk device.
    Bulk(Arc<dyn Port>),
}

pub struct Channel {
    pub kernel: Arc<dyn Kernel>,
    pub shell: Waker,
    pub route: Route,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// Each piece, with how many of its bytes are text.
    queue: VecDeque<(Vec<u8>, usize)>,
    text_queued: usize,
    /// Where messages for a bulk device are put together.
    scratch: Vec<u8>,
    /// Threads to wake when anything here changes.
    waiting: Vec<Waker>,
    /// Whether the last text lacked its line feed.
    pub mid_line: bool,
    /// Whether the user has gone.
    pub closed: bool,
    pub stdout_closed: bool,
    /// Standard input for the foreground job.
    pub input: VecDeque<u8>,
    /// Or the part of the inbox that the job has yet to read.
    pub in_inbox: Range<usize>,
    /// Whether its end follows that.
    pub input_ended: bool,
    /// Whether the job is waiting for more.
    pub input_wanted: bool,
    /// Whether the host on the serial line knows [`ExtraToHost::Missed`].
    pub knows_missed: bool,
    pub files_created: u32,
    /// The plain paths of the files that the host has been adding to. The tree may have only their ends.
    pub appended: BTreeSet<String>,
    /// Those of the files that an addition began. The host may have a start for them that the tree never had.
    pub ends: BTreeSet<String>,
}

impl State {
    pub fn wait(&mut self, waker: &Waker) {
        if !self.waiting.iter().any(|known| known.will_wake(waker)) {
            self.waiting.push(waker.clone());
        }
    }
}

impl Channel {
    pub fn new(kernel: Arc<dyn Kernel>, shell: Waker, route: Route) -> Arc<Self> {
        Arc::new(Self { kernel, shell, route, state: Mutex::default() })
    }

    pub fn is_hosted(&self) -> bool {
        !matches!(self.route, Route::Terminal(_))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Changes the state, and wakes the threads that may care.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let (result, waiting) = (change(&mut state), core::mem::take(&mut state.waiting));
        drop(state);
        waiting.into_iter().for_each(Waker::wake);
        result
    }

    fn put(&self, state: &mut State, message: &ToHost<'_>, data: &[u8]) {
        let text = if matches!(message, ToHost::Stdout | ToHost::Stderr) { data } else { &[] };
        self.put_frame(state, text, |out| message::encode(message, data, out), data.len());
    }

    /// Sends `text` to a terminal, or to a host the frame that `encode` appends, with `length` bytes of data.
    fn put_frame(&self, state: &mut State, text: &[u8], encode: impl FnOnce(&mut Vec<u8>), length: usize) {
        state.mid_line = text.last().map_or(state.mid_line, |&last| last != b'\n');
        if let Route::Bulk(port) = &self.route {
            state.scratch.clear();
            encode(&mut state.scratch);
            port.write(&state.scratch);
            return;
        }
        if state.closed {
            return;
        }
        if state.queue.is_empty() {
            self.shell.wake_by_ref();
        }
        if state.queue.back().is_none_or(|(piece, _)| piece.len() + length > PIECE) {
            state.queue.push_back(Default::default());
        }
        let Some((piece, text_in_piece)) = state.queue.back_mut() else { return };
        match self.route {
            Route::Terminal(_) => piece.extend_from_slice(text),
            _ => encode(piece),
        }
        *text_in_piece += text.len();
        state.text_queued += text.len();
    }

    /// Sends a short message, however much is queued.
    pub fn send(&self, message: ToHost<'_>) {
        self.put(&mut self.lock(), &message, &[]);
    }

    /// The same for a message that only some hosts know.
    pub fn send_extra(&self, extra: ExtraToHost, data: &[u8]) {
        self.put_frame(
            &mut self.lock(),
            &[],
            |out| message::encode(&message::extra(extra), data, out),
            data.len(),
        );
    }

    /// Whether the host takes the extra messages that it has not asked for.
    pub fn knows_extras(&self) -> bool {
        matches!(self.route, Route::Bulk(_)) || self.lock().knows_missed
    }

    /// Forgets which files a job missed. If it failed, the host hears of them, since it may have one.
    pub fn report_missed(&self, failed: bool) {
        let missed = self.kernel.take_missed();
        if failed && !missed.is_empty() && self.knows_extras() {
            let paths = missed.iter().flat_map(|path| path.iter().chain(&[0]));
            self.send_extra(ExtraToHost::Missed, &Vec::from_iter(paths.copied().take(PIECE)));
        }
    }

    /// Prints the shell's own text. That never waits, so far past the backlog it is dropped.
    pub fn print(&self, stream: Stream, text: &str) {
        for part in text.as_bytes().chunks(PIECE) {
            let mut state = self.lock();
            if state.text_queued < 2 * TEXT_BACKLOG {
                self.put(&mut state, &text_message(stream), part);
            }
        }
    }

    /// Prints one line from the shell on standard error.
    pub fn complain(&self, text: core::fmt::Arguments<'_>) {
        self.print(Stream::Err, &alloc::format!("bareperf: {text}\n"));
    }

    /// Sends some of a job's `data`, and says how much.
    pub fn poll_send(&self, message: ToHost<'_>, data: &[u8], waker: &Waker) -> Poll<Result<usize, IoError>> {
        let mut state = self.lock();
        if state.closed || (state.stdout_closed && message == ToHost::Stdout) {
            return Poll::Ready(Err(IoError::Closed));
        }
        // The margin lets a message's header share a piece's power-of-two allocation.
        let most = if matches!(self.route, Route::Bulk(_)) { CHUNK } else { PIECE - 64 };
        let is_text = !matches!(message, ToHost::Write { .. });
        if !state.queue.is_empty()
            && (is_text && state.text_queued >= TEXT_BACKLOG || self.kernel.spare_memory() < 4 * PIECE)
        {
            state.wait(waker);
            return Poll::Pending;
        }
        let data = &data[..data.len().min(most)];
        self.put(&mut state, &message, data);
        Poll::Ready(Ok(data.len()))
    }

    /// Takes the oldest piece of the queue.
    pub fn pop(&self) -> Option<Vec<u8>> {
        let (piece, text) = self.lock().queue.pop_front()?;
        self.update(|state| state.text_queued -= text);
        Some(piece)
    }

    /// Drops a flood of text that a terminal has yet to show, as Ctrl-C does on Linux.
    pub fn discard_text(&self) {
        if !self.is_hosted() && self.lock().text_queued > PIECE {
            while self.pop().is_some() {}
        }
    }
}

pub fn text_message(stream: Stream) -> ToHost<'static> {
    match stream {
        Stream::Out => ToHost::Stdout,
        Stream::Err => ToHost::Stderr,
    }
}
