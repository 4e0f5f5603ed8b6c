//! Pointers that an NMI may follow at any moment.
//!
//! Each is changed by one store, so a reader on the same CPU sees the old target or the new. The core
//! follows them only with interrupts masked, and only on the CPU that has the right to: the one that
//! holds the event's context, or for an output the one that writes to the ring. So once a change
//! has been made on that CPU, or an interrupt has run there since, nobody has the old target.
#![allow(unsafe_code)]

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, compiler_fence};

use super::OnCpu;

/// An optional reference that does not own its target.
pub(crate) struct NmiPtr<T>(AtomicPtr<T>);

impl<T> Default for NmiPtr<T> {
    fn default() -> Self {
        Self(AtomicPtr::default())
    }
}

impl<T> NmiPtr<T> {
    pub fn get<'a>(&'a self, _: &'a OnCpu) -> Option<&'a T> {
        // SAFETY: `set` has the target outlive every reader.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// As `get`, for the pointer in a counter. Only the holder of an event's context lends its counter to a
    /// driver; anyone else who plans does so with a copy.
    pub fn get_for_driver(&self) -> Option<&T> {
        // SAFETY: as in `get`.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// # Safety
    /// `target` must live until the pointer has been changed again and its readers are gone, as the
    /// module describes.
    pub unsafe fn set(&self, target: Option<&T>) {
        self.0.store(target.map_or(ptr::null_mut(), |target| ptr::from_ref(target).cast_mut()), Release);
    }

    pub fn is(&self, target: &T) -> bool {
        ptr::eq(self.0.load(Acquire), target)
    }

    pub fn clear(&self) {
        self.0.store(ptr::null_mut(), Release);
    }
}

/// An optional reference to something that lives for ever.
pub(crate) struct StaticPtr<T>(AtomicPtr<T>);

impl<T> Default for StaticPtr<T> {
    fn default() -> Self {
        Self(AtomicPtr::default())
    }
}

impl<T> StaticPtr<T> {
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: `set` stores nothing but null and `'static` references.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Neither earlier nor later accesses by this CPU are moved across the store.
    pub fn set(&self, target: Option<&'static T>) {
        self.0.store(target.map_or(ptr::null_mut(), |target| ptr::from_ref(target).cast_mut()), Release);
        compiler_fence(SeqCst);
    }
}
