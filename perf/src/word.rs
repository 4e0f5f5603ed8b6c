//! Values that one CPU at a time changes, and that an NMI on that CPU may look at meanwhile.
//!
//! Every access is a plain load or store. Ownership passes between CPUs through a context's holder
//! word, which does the ordering.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// A number with one writer.
#[derive(Debug, Default)]
pub(crate) struct Word(AtomicU64);

impl Word {
    pub const fn new(value: u64) -> Self {
        Self(AtomicU64::new(value))
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Adds and returns the sum. An interrupt that adds too, between the two steps, is lost.
    #[inline(always)]
    pub fn add(&self, amount: u64) -> u64 {
        let sum = self.get().wrapping_add(amount);
        self.set(sum);
        sum
    }

    /// Adds in one step, for numbers that nested levels share. Returns the sum.
    #[inline(always)]
    pub fn add_atomic(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed).wrapping_add(amount)
    }

    /// Changes `old` to `new` in one step, unless a nested level came first.
    #[inline(always)]
    pub fn swap_if(&self, old: u64, new: u64) -> bool {
        self.0.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }
}

/// A truth value.
#[derive(Debug, Default)]
pub(crate) struct Flag(AtomicBool);

impl Flag {
    #[inline(always)]
    pub fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: bool) {
        self.0.store(value, Relaxed);
    }

    /// Clears the flag in one step, and says whether it was set.
    #[inline]
    pub fn take(&self) -> bool {
        self.0.swap(false, Relaxed)
    }
}
