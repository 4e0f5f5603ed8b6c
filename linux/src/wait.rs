//! The threads that wait for something to change.
//!
//! A waiter looks and enrols under the lock that guards the thing, so no change can fall between the two.
//! Nobody leaves a list but by being woken: a spare wake-up costs only another look.

use alloc::vec::Vec;
use core::task::Waker;

#[derive(Default)]
pub struct Waiters(Vec<Waker>);

impl Waiters {
    /// No run has this many threads, so a longer list is mostly of threads that have ended.
    const STALE: usize = 2 * crate::limits::THREADS;

    pub fn enrol(&mut self, waker: &Waker) {
        if self.0.len() >= Waiters::STALE {
            self.wake();
        }
        if !self.0.iter().any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    pub fn wake(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}
