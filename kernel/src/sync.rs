//! Keeping interrupts away.
//!
//! Threads are never preempted in the kernel, so data that only threads touch needs just a spin
//! lock. [`IrqLock`] is for data that interrupt handlers touch too. An NMI takes no lock at all.
//!
//! Lock order: a CPU's sleepers, a CPU's run queue, kernel page tables, the heap, the frames.

use core::marker::PhantomData;
use x86_64::instructions::interrupts;

/// Proof that interrupts are off on this CPU. Dropping it puts back the earlier state.
#[must_use]
pub struct IrqsOff {
    were_on: bool,
    on_this_cpu: PhantomData<*const ()>,
}

impl IrqsOff {
    #[inline]
    pub fn new() -> Self {
        let were_on = interrupts::are_enabled();
        interrupts::disable();
        Self { were_on, on_this_cpu: PhantomData }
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
pub struct IrqLock<T>(spin::Mutex<T>);

impl<T> IrqLock<T> {
    pub const fn new(value: T) -> Self {
        Self(spin::Mutex::new(value))
    }

    /// Runs `work` with the lock held. Not for NMIs.
    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let _off = IrqsOff::new();
        work(&mut self.0.lock())
    }
}
