//! Pipes, the socket pairs made of them, and `eventfd` counters.
//!
//! Nothing here sleeps: a call that cannot go on enrols the waker and says so. Each object counts its
//! changes, which is how an edge-triggered `epoll` tells news from old readiness.

use alloc::{collections::VecDeque, sync::Arc};
use core::task::{Poll, Waker};

use linux_raw_sys::general::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP};
use spin::Mutex;

use super::{Readiness, when};
use crate::{errno::*, limits, wait::Waiters};

/// A write of at most this many bytes is never split.
const ATOMIC: usize = 4096;

#[derive(Default)]
pub struct Pipe(Mutex<State>);

#[derive(Default)]
struct State {
    bytes: VecDeque<u8>,
    /// How many files have each end open now, and how many ever have.
    open: [u32; 2],
    opened: [u64; 2],
    changes: u64,
    waiters: Waiters,
}

#[derive(Clone, Copy)]
pub enum End {
    Read,
    Write,
}

impl State {
    fn changed(&mut self) {
        self.changes += 1;
        self.waiters.wake();
    }
}

impl Pipe {
    pub fn open(&self, end: End) {
        let mut state = self.0.lock();
        state.open[end as usize] += 1;
        state.opened[end as usize] += 1;
        state.changed();
    }

    pub fn close(&self, end: End) {
        let mut state = self.0.lock();
        state.open[end as usize] = state.open[end as usize].saturating_sub(1);
        if state.open == [0, 0] {
            state.bytes = VecDeque::new();
        }
        state.changed();
    }

    /// Whether `end` is open, and how often it has been opened. A named pipe's opener waits on these.
    pub fn partners(&self, end: End, waker: &Waker) -> (bool, u64) {
        let mut state = self.0.lock();
        state.waiters.enrol(waker);
        (state.open[end as usize] > 0, state.opened[end as usize])
    }

    pub fn queued(&self) -> usize {
        self.0.lock().bytes.len()
    }

    pub fn read(&self, buffer: &mut [u8], waker: &Waker) -> Poll<Result<usize>> {
        let mut state = self.0.lock();
        if state.bytes.is_empty() && state.open[End::Write as usize] > 0 {
            state.waiters.enrol(waker);
            return Poll::Pending;
        }
        let mut done = 0;
        for part in <[&[u8]; 2]>::from(state.bytes.as_slices()) {
            let length = part.len().min(buffer.len() - done);
            buffer[done..done + length].copy_from_slice(&part[..length]);
            done += length;
        }
        state.bytes.drain(..done);
        state.changed();
        Poll::Ready(Ok(done))
    }

    pub fn write(&self, bytes: &[u8], waker: &Waker) -> Poll<Result<usize>> {
        let mut state = self.0.lock();
        require(state.open[End::Read as usize] > 0 && state.open[End::Write as usize] > 0, EPIPE)?;
        let length = bytes.len().min(limits::PIPE - state.bytes.len());
        if length < bytes.len().min(ATOMIC) {
            state.waiters.enrol(waker);
            return Poll::Pending;
        }
        state.bytes.try_reserve(length).map_err(|_| ENOMEM)?;
        state.bytes.extend(&bytes[..length]);
        state.changed();
        Poll::Ready(Ok(length))
    }

    pub fn poll(&self, end: End, waker: &Waker) -> Readiness {
        let mut state = self.0.lock();
        state.waiters.enrol(waker);
        let ([readers, writers], queued) = (state.open, state.bytes.len());
        let events = match end {
            End::Read => when(queued > 0, POLLIN) | when(writers == 0 && state.opened[1] > 0, POLLHUP),
            End::Write => when(limits::PIPE - queued >= ATOMIC, POLLOUT) | when(readers == 0, POLLERR),
        };
        Readiness { events, changes: state.changes }
    }
}

/// One end of a connected pair of stream sockets.
pub struct Socket {
    pub incoming: Arc<Pipe>,
    pub outgoing: Arc<Pipe>,
}

impl Socket {
    pub fn pair() -> [Socket; 2] {
        let pipes = [Arc::new(Pipe::default()), Arc::new(Pipe::default())];
        [(0, 1), (1, 0)].map(|(from, to)| {
            pipes[from].open(End::Read);
            pipes[to].open(End::Write);
            Socket { incoming: pipes[from].clone(), outgoing: pipes[to].clone() }
        })
    }

    pub fn poll(&self, waker: &Waker) -> Readiness {
        let (from, to) = (self.incoming.poll(End::Read, waker), self.outgoing.poll(End::Write, waker));
        let ended = from.events & POLLHUP != 0;
        let events = (from.events | to.events) & (POLLIN | POLLOUT)
            | when(ended, POLLIN | POLLRDHUP)
            | when(ended && to.events & POLLERR != 0, POLLHUP);
        Readiness { events, changes: from.changes + to.changes }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.incoming.close(End::Read);
        self.outgoing.close(End::Write);
    }
}

/// An `eventfd`.
pub struct Counter {
    semaphore: bool,
    /// The value, and a pipe's state for its waiters and its count of changes.
    state: Mutex<(u64, State)>,
}

impl Counter {
    pub fn new(value: u64, semaphore: bool) -> Counter {
        Counter { semaphore, state: Mutex::new((value, State::default())) }
    }

    pub fn read(&self, buffer: &mut [u8], waker: &Waker) -> Poll<Result<usize>> {
        let word = buffer.first_chunk_mut().ok_or(EINVAL)?;
        self.change(waker, |value| {
            let taken = if self.semaphore { 1 } else { value };
            *word = taken.to_le_bytes();
            (value > 0).then(|| value - taken)
        })
    }

    pub fn write(&self, bytes: &[u8], waker: &Waker) -> Poll<Result<usize>> {
        let added = u64::from_le_bytes(*bytes.first_chunk().ok_or(EINVAL)?);
        require(added < u64::MAX, EINVAL)?;
        self.change(waker, |value| value.checked_add(added).filter(|&sum| sum < u64::MAX))
    }

    pub fn poll(&self, waker: &Waker) -> Readiness {
        let (value, state) = &mut *self.state.lock();
        state.waiters.enrol(waker);
        Readiness {
            events: when(*value > 0, POLLIN) | when(*value < u64::MAX - 1, POLLOUT),
            changes: state.changes,
        }
    }

    fn change(&self, waker: &Waker, next: impl FnOnce(u64) -> Option<u64>) -> Poll<Result<usize>> {
        let (value, state) = &mut *self.state.lock();
        let Some(next) = next(*value) else {
            state.waiters.enrol(waker);
            return Poll::Pending;
        };
        *value = next;
        state.changed();
        Poll::Ready(Ok(8))
    }
}
