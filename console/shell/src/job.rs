//! One command on its own thread, and its view of the user.

use crate::channel::{Channel, text_message};
use crate::files::ResultFile;
use crate::made;
use alloc::{boxed::Box, string::String, sync::Arc, vec::Vec};
use console::{Exit, Io, IoError, Machine, OutputFile, Stream};
use core::sync::atomic::{AtomicU32, Ordering};
use core::task::{Poll, Waker};
use link::bundle::Manifest;
use spin::Mutex;

/// Where a job's standard input comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    /// Nowhere: a script's and a background job's is empty.
    Nothing,
    /// Lines typed at the prompt's terminal.
    Typed,
    /// The host's own standard input.
    Host,
}

pub struct Job {
    pub channel: Arc<Channel>,
    pub orders: Arc<Manifest>,
    pub input: Input,
    interrupts: AtomicU32,
    exit: Mutex<Option<Exit>>,
}

impl Job {
    /// Starts `work`. The shell is woken when it returns.
    pub fn start(
        channel: &Arc<Channel>,
        orders: &Arc<Manifest>,
        input: Input,
        work: impl FnOnce(&mut dyn Machine, Arc<Job>) -> Exit + Send + 'static,
    ) -> Result<Arc<Self>, IoError> {
        let (interrupts, exit) = Default::default();
        let job =
            Arc::new(Self { channel: channel.clone(), orders: orders.clone(), input, interrupts, exit });
        let own = job.clone();
        channel.kernel.spawn(Box::new(move |machine| {
            let exit = work(machine, own.clone());
            own.channel.report_missed(matches!(exit, Exit::Status(1..)));
            // This also lets go of the job's wakers, each of which keeps a thread's memory.
            own.channel.update(|_| *own.exit.lock() = Some(exit));
            own.channel.shell.wake_by_ref();
        }))?;
        Ok(job)
    }

    pub fn exit(&self) -> Option<Exit> {
        *self.exit.lock()
    }

    pub fn interrupt(&self) {
        // The channel's lock orders this with a job that is about to wait.
        self.channel.update(|_| self.interrupts.fetch_add(1, Ordering::Relaxed));
    }
}

impl Io for Job {
    fn poll_write(&self, stream: Stream, bytes: &[u8], waker: &Waker) -> Poll<Result<usize, IoError>> {
        self.channel.poll_send(text_message(stream), bytes, waker)
    }

    fn poll_read(&self, buffer: &mut [u8], waker: &Waker) -> Poll<Result<usize, IoError>> {
        let mut state = self.channel.lock();
        if self.input == Input::Nothing || state.closed {
            return Poll::Ready(Ok(0));
        }
        if let Some(inbox) = self.channel.kernel.inbox().filter(|_| !state.in_inbox.is_empty()) {
            let length = buffer.len().min(state.in_inbox.len());
            inbox.read(state.in_inbox.start, &mut buffer[..length]);
            state.in_inbox.start += length;
            return Poll::Ready(Ok(length));
        }
        let length = buffer.len().min(state.input.len());
        if length > 0 {
            buffer[..length].copy_from_slice(&state.input.make_contiguous()[..length]);
            state.input.drain(..length);
        } else if state.input_ended {
            // Ctrl-D ends one read; the end of a file ends them all.
            state.input_ended = self.input == Input::Host;
        } else {
            state.input_wanted = true;
            state.wait(waker);
            self.channel.shell.wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Ok(length))
    }

    fn interrupts(&self, waker: &Waker) -> u32 {
        let mut state = self.channel.lock();
        state.wait(waker);
        // A user who has gone cannot press Ctrl-C twice, which it takes to be sure of a program.
        self.interrupts.load(Ordering::Relaxed) + 2 * u32::from(state.closed)
    }

    fn spare_memory(&self) -> usize {
        self.channel.kernel.spare_memory()
    }

    fn is_terminal(&self) -> bool {
        self.input == Input::Typed
    }

    fn create(&self, path: &str) -> Result<Box<dyn OutputFile>, IoError> {
        Ok(Box::new(ResultFile::create(self, path)?))
    }

    fn extend(&self, path: &str) -> Result<Box<dyn OutputFile>, IoError> {
        Ok(Box::new(ResultFile::create(self, path)?.after_what_is_there()?))
    }

    fn jit_maps(&self) -> Vec<String> {
        made::jit_maps(self)
    }

    fn made_here(&self, path: &str) -> Result<Option<Vec<u8>>, IoError> {
        made::contents(self, path)
    }

    fn discard(&self, path: &str) {
        self.channel.kernel.discard(path);
    }

    fn directory(&self) -> &str {
        if self.orders.cwd.is_empty() { "/" } else { &self.orders.cwd }
    }

    fn environment(&self) -> &[String] {
        &self.orders.env
    }
}
