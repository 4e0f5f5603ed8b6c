//! The standard streams of a run, which the console provides.

use core::task::{Poll, Waker};

/// Nothing reads the stream any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed;

/// Standard input, output or error. No call may sleep: one that returns [`Poll::Pending`] wakes the waker
/// when it is worth trying again. Threads on several CPUs may call at once.
pub trait Stream: Send + Sync {
    /// Takes some input. 0 is the end of the input. `buffer` is never empty.
    fn read(&self, buffer: &mut [u8], waker: &Waker) -> Poll<usize>;

    /// Accepts at least one byte of `bytes`, which is never empty.
    fn write(&self, bytes: &[u8], waker: &Waker) -> Poll<Result<usize, Closed>>;

    /// Whether a person is at the other end, which is what `isatty` answers.
    fn is_terminal(&self) -> bool;
}
