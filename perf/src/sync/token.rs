//! Proofs of where code is running. None can be sent to another CPU, and only the kernel makes them.
#![allow(unsafe_code)]

use core::{marker::PhantomData, ops::Deref};

/// What the CPU is in the middle of. Each level has its own slot in the recursion guard.
///
/// A fault taken inside an NMI is still at [`Level::Nmi`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// A thread, in a system call or not.
    Thread,
    /// A maskable interrupt.
    Interrupt,
    /// A fault or trap.
    Exception,
    /// A non-maskable interrupt.
    Nmi,
}

/// Proof that the caller stays on this CPU for as long as the token is borrowed.
///
/// A kernel gives each thread one, and makes sleeping, yielding and migrating take it by `&mut`. A
/// [ring reservation](crate::ring::Reservation) borrows it, so the two cannot overlap.
#[derive(Debug)]
pub struct OnCpu(PhantomData<*const ()>);

/// Proof that interrupts are masked. NMIs and faults can still arrive.
#[derive(Debug)]
pub struct IrqsOff(OnCpu);

/// Proof that the caller is an NMI handler, or another that can land anywhere. It opens only what is built for re-entry.
#[derive(Debug)]
pub struct InNmi(OnCpu);

impl OnCpu {
    /// Makes the token.
    ///
    /// # Safety
    /// The caller must not leave this CPU while the token is borrowed shared.
    pub const unsafe fn new_unchecked() -> Self {
        Self(PhantomData)
    }
}

/// A borrowed [`OnCpu`] that takes no room in a structure.
#[derive(Clone, Copy)]
pub(crate) struct Stay<'a>(PhantomData<&'a OnCpu>);

impl<'a> Stay<'a> {
    pub fn new(_: &'a OnCpu) -> Self {
        Self(PhantomData)
    }

    pub fn token(self) -> &'a OnCpu {
        &OnCpu(PhantomData)
    }
}

impl IrqsOff {
    /// Makes the token.
    ///
    /// # Safety
    /// Interrupts must stay masked while it lives, and the caller must not be inside an NMI.
    pub const unsafe fn new_unchecked() -> Self {
        Self(OnCpu(PhantomData))
    }
}

impl InNmi {
    /// Makes the token.
    ///
    /// # Safety
    /// It must not outlive the handler that makes it, which must keep interrupts masked.
    pub const unsafe fn new_unchecked() -> Self {
        Self(OnCpu(PhantomData))
    }
}

impl Deref for IrqsOff {
    type Target = OnCpu;

    fn deref(&self) -> &OnCpu {
        &self.0
    }
}

impl Deref for InNmi {
    type Target = OnCpu;

    fn deref(&self) -> &OnCpu {
        &self.0
    }
}
