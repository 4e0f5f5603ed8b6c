//! Keeping interrupts away.
//!
//! Threads are never preempted in the kernel, so data that only threads touch needs just a spin
//! lock. [`IrqLock`] is for data that interrupt handlers touch too. An NMI takes no lock at all.
//!
//! Lock order: a CPU's sleepers, a CPU's run queue, kernel page tables, the heap, the frames.
#![allow(unsafe_code)]

use crate::tracepoints::LockAcquire;
use perf::trace;
use perf::trace::{Hex, Text};
use x86_64::instructions::interrupts;

/// Proof that interrupts are off on this CPU. Dropping it puts back the earlier state.
#[must_use]
pub struct IrqsOff {
    were_on: bool,
    proof: perf::IrqsOff,
}

impl IrqsOff {
    #[inline]
    pub fn new() -> Self {
        let were_on = interrupts::are_enabled();
        interrupts::disable();
        // SAFETY: interrupts stay off until this value, and the proof in it, are dropped.
        Self { were_on, proof: unsafe { perf::IrqsOff::new_unchecked() } }
    }
}

impl core::ops::Deref for IrqsOff {
    type Target = perf::IrqsOff;

    #[inline]
    fn deref(&self) -> &perf::IrqsOff {
        &self.proof
    }
}

impl Drop for IrqsOff {
    #[inline]
    fn drop(&mut self) {
        if self.were_on {
            interrupts::enable();
        }
    }
}

/// A spin lock that is held with interrupts off.
pub struct IrqLock<T> {
    name: &'static str,
    inner: spin::Mutex<T>,
}

impl<T> IrqLock<T> {
    /// `name` is what `lock:lock_acquire` shows.
    pub const fn new(name: &'static str, value: T) -> Self {
        Self { name, inner: spin::Mutex::new(value) }
    }

    /// Runs `work` with the lock held. Not for NMIs.
    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        trace!(LockAcquire {
            name: Text::new(self.name),
            lockdep_addr: Hex(core::ptr::from_ref(self) as u64)
        });
        let _off = IrqsOff::new();
        work(&mut self.inner.lock())
    }
}
