//! Values that one CPU at a time changes, and that an NMI on that CPU may look at meanwhile.
//!
//! Every access is relaxed. Ownership passes between CPUs through a context's holder word, which does the
//! ordering.

mod ptr;
mod token;

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, compiler_fence};

pub(crate) use ptr::{NmiPtr, StaticPtr};
pub(crate) use token::Stay;
pub use token::{InNmi, IrqsOff, Level, OnCpu};

/// A number with one writer.
#[derive(Debug, Default)]
pub(crate) struct RelaxedU64(AtomicU64);

impl RelaxedU64 {
    pub const fn new(value: u64) -> Self {
        Self(AtomicU64::new(value))
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Neither earlier nor later accesses by this CPU are moved across the store.
    pub fn set_ordered(&self, value: u64) {
        compiler_fence(SeqCst);
        self.set(value);
        compiler_fence(SeqCst);
    }

    /// Adds and returns the sum. An interrupt that adds too, between the two steps, is lost.
    pub fn add(&self, amount: u64) -> u64 {
        let sum = self.get().wrapping_add(amount);
        self.set(sum);
        sum
    }

    /// Adds in one step, for numbers that nested levels share. Returns the sum.
    pub fn add_atomic(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed).wrapping_add(amount)
    }

    /// Applies `change` in one step, unless it gives `None`. Either way, returns the value that it saw.
    pub fn try_update(&self, change: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64> {
        self.0.try_update(Relaxed, Relaxed, change)
    }
}

/// A truth value.
#[derive(Debug, Default)]
pub(crate) struct RelaxedBool(AtomicBool);

impl RelaxedBool {
    pub const fn new(value: bool) -> Self {
        Self(AtomicBool::new(value))
    }

    pub fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn set(&self, value: bool) {
        self.0.store(value, Relaxed);
    }

    /// Clears the flag in one step, and says whether it was set.
    pub fn take(&self) -> bool {
        self.0.swap(false, Relaxed)
    }
}
