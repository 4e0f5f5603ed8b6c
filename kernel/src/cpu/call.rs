//! Running a closure on another CPU.
//!
//! A CPU's PMU, timer and TLB are its own. Anyone else posts it a closure and waits.
#![allow(unsafe_code)]

use super::{Cpu, apic};
use crate::mem::stack;
use crate::sync;
use core::hint::spin_loop;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};
use perf::IrqsOff;

/// Lives on the sender's stack until `done`.
struct Letter<'a> {
    work: *mut (dyn FnMut(&IrqsOff) + Send + 'a),
    done: AtomicBool,
}

/// Holds one letter at a time.
#[derive(Default)]
pub struct Mailbox(AtomicPtr<Letter<'static>>);

/// Runs `work` on `cpu` with interrupts off, and returns when it is done.
///
/// For another CPU the caller's interrupts must be on, or two CPUs could wait for each other.
pub fn run_on(cpu: &Cpu, work: &mut (dyn FnMut(&IrqsOff) + Send)) {
    if ptr::eq(cpu, super::this()) {
        return work(&sync::IrqsOff::new());
    }
    assert!(x86_64::instructions::interrupts::are_enabled(), "calling another CPU with interrupts off");
    let letter = Letter { work, done: AtomicBool::new(false) };
    let address = ptr::from_ref(&letter).cast_mut().cast();
    // Release pairs with the Acquire in `serve`: the receiver sees the letter and what it borrows.
    while cpu.mailbox.0.compare_exchange(ptr::null_mut(), address, Release, Relaxed).is_err() {
        spin_loop();
    }
    apic::poke(cpu.apic_id);
    while !letter.done.load(Acquire) {
        spin_loop();
    }
}

/// Runs the letter in this CPU's mailbox, if there is one.
pub fn serve(cpu: &Cpu, off: &IrqsOff) {
    let letter = cpu.mailbox.0.swap(ptr::null_mut(), Acquire);
    if !letter.is_null() {
        stack::forget_freed(&cpu.stacks_freed);
        // SAFETY: the sender keeps the letter and its closure alive and untouched until `done`.
        unsafe {
            (*(*letter).work)(off);
            (*letter).done.store(true, Release);
        }
    }
}
