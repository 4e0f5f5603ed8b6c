//! Where exceptions, interrupts and NMIs go, once `entry.s` has saved the registers.
//!
//! | Trap | Stack | May |
//! |---|---|---|
//! | system call, exception from ring 3 | the thread's | sleep |
//! | interrupt | the CPU's interrupt stack | wake threads, take an `IrqLock` |
//! | #PF or #GP in ring 0 | #PF's own; the current one | resume at a fixup, or crash |
//! | NMI | its own | nothing that waits, allocates or prints |
//! | #DB in ring 0 | its own | as an NMI |
//! | #DF, #MC | #DF's own | crash |

use super::context::wait_for_interrupt;
use super::cpu::{self, Cpu};
use super::regs::Regs;
use super::tables::{USER_CS, USER_SS};
use super::{crash, debug, recover, stack, user};
use crate::tracepoints::{self, PageFaultKernel};
use crate::upcalls;
use core::arch::asm;
use core::mem::offset_of;
use core::ops::Range;
use perf::trace::Hex;
use perf::{InNmi, IrqsOff, trace};
use x86_64::instructions::segmentation::GS;
use x86_64::registers::control::Cr2;
use x86_64::registers::model_specific::GsBase;

pub mod vectors {
    pub const DEBUG: u8 = 1;
    pub const NMI: u8 = 2;
    pub const BREAKPOINT: u8 = 3;
    pub const DOUBLE_FAULT: u8 = 8;
    pub const GENERAL_PROTECTION: u8 = 13;
    pub const PAGE_FAULT: u8 = 14;
    pub const MACHINE_CHECK: u8 = 18;
    pub const TIMER: u8 = 32;
    /// From another CPU, or from this one's NMI: there is something to look at.
    pub const IPI: u8 = 33;
    pub const FIRST_DEVICE: u8 = 48;
    pub const SPURIOUS: u8 = 255;
}

/// A bit for each exception that pushes an error code.
pub(super) const ERROR_CODE_VECTORS: u32 = 1 << 8 | 0b11111 << 10 | 1 << 17 | 1 << 21 | 0b11 << 29;

core::arch::global_asm!(
    include_str!("entry.s"),
    ERROR_CODE_VECTORS = const ERROR_CODE_VECTORS,
    RBP = const offset_of!(Regs, rbp),
    R11 = const offset_of!(Regs, r11),
    ERROR_CODE = const offset_of!(Regs, orig_rax),
    RIP = const offset_of!(Regs, rip),
    CS = const offset_of!(Regs, cs),
    SS = const offset_of!(Regs, ss),
    RSP = const offset_of!(Regs, rsp),
    FRAME_SIZE = const size_of::<Regs>(),
    USER_CS = const USER_CS,
    USER_SS = const USER_SS,
    FRAME_END = const offset_of!(Cpu, frame_end),
    USER_RSP = const offset_of!(Cpu, user_rsp),
    kernel_trap = sym kernel_trap,
    user_trap = sym user::user_trap,
    syscall = sym user::syscall,
    nmi = sym nmi,
    IDLE_STATUS = const x86_pmu::breakpoints::IDLE_STATUS,
    kernel_debug = sym debug::in_kernel,
    user_debug = sym user::user_debug,
);

unsafe extern "C" {
    fn trap_stubs();
    fn nmi_entry();
    fn nmi_while_armed();
    fn debug_entry();
    fn syscall_entry();
    safe static entry_code_end: u64;
    /// Calls `work(argument, vector)` on the unused stack below `top`.
    pub fn call_on_stack(argument: *const (), vector: u8, top: u64, work: extern "C" fn(*const (), u8));
    pub(super) fn return_to_user() -> !;
}

/// The address for a vector's gate.
pub fn entry_point(vector: u8) -> u64 {
    match vector {
        vectors::NMI => nmi_entry as *const () as u64,
        _ => trap_stubs as *const () as u64 + 16 * u64::from(vector),
    }
}

/// The address for the gate of #DB, and the handler for the NMI's entry code, on a CPU that `has_breakpoints` or not.
pub(super) fn debug_and_nmi_handlers(has_breakpoints: bool) -> [u64; 2] {
    match has_breakpoints {
        true => [debug_entry as *const () as u64, nmi_while_armed as *const () as u64],
        false => [entry_point(vectors::DEBUG), nmi as *const () as u64],
    }
}

/// All of `entry.s`.
pub fn entry_code() -> Range<u64> {
    entry_point(0)..entry_code_end
}

pub(super) fn syscall_entry_point() -> u64 {
    syscall_entry as *const () as u64
}

/// The caller's frame pointer.
#[inline(always)]
pub(super) fn frame_pointer() -> u64 {
    let rbp;
    // SAFETY: this only reads a register.
    unsafe { asm!("mov {}, rbp", out(reg) rbp, options(pure, nomem, nostack, preserves_flags)) };
    rbp
}

/// Follows the kernel's frame records from `rbp`, across stacks, reading them through `read`.
///
/// A link must lead up its own stack or into another. Links can still go round between stacks, so
/// the caller takes only so many.
#[inline]
pub fn return_addresses(mut rbp: u64, read: impl Fn(u64) -> Option<[u64; 2]>) -> impl Iterator<Item = u64> {
    core::iter::from_fn(move || {
        let (_, range) =
            stack::slot_of(rbp).filter(|(_, range)| (range.start..=range.end - 16).contains(&rbp))?;
        let [link, address] = read(rbp)?;
        rbp = if (range.start..=rbp).contains(&link) { 0 } else { link };
        Some(address)
    })
}

/// Runs `work` with the kernel's GS base, for a trap that can land between a `swapgs` and the
/// change of ring. A program's GS base is always 0.
#[inline(always)]
pub(super) fn with_kernel_gs(cs: u64, work: impl FnOnce()) {
    let swap = || {
        // SAFETY: the swaps come in a pair, round code that needs the kernel's base.
        unsafe { GS::swap() };
        core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
    };
    let foreign = cs & 3 != 0 || GsBase::read().is_null();
    if foreign {
        swap();
    }
    work();
    if foreign {
        swap();
    }
}

/// For the #PF, #DB and NMI handlers; see [`Tables::nest_faults`](super::tables::Tables::nest_faults).
#[inline(always)]
fn nest_faults(work: impl FnOnce()) {
    // SAFETY: a handler cannot sleep, so it stays on its stack and its CPU.
    unsafe { cpu::this().tables.nest_faults(work) };
}

/// For a handler that may fault, and may have interrupted a #PF that has not read CR2 yet.
#[inline(always)]
pub(super) fn tolerate_faults(work: impl FnOnce()) {
    let cr2 = Cr2::read_raw();
    nest_faults(work);
    if Cr2::read_raw() != cr2 {
        // SAFETY: CR2 only reports; writing it changes nothing else.
        unsafe { asm!("mov cr2, {}", in(reg) cr2, options(nomem, nostack, preserves_flags)) };
    }
}

extern "C" fn kernel_trap(regs: &mut Regs, vector: u8) {
    if vector >= vectors::TIMER {
        // An NMI can come between the `sti` and the `hlt`, and let this interrupt in before the halt
        // that it was meant to end.
        regs.rip += u64::from(regs.rip == wait_for_interrupt as *const () as u64 + 1);
        return interrupt(regs, vector);
    }
    with_kernel_gs(regs.cs, || match vector {
        vectors::PAGE_FAULT => nest_faults(|| {
            // A fatal fault goes first, while CR2 and what is left of the stack are untouched.
            let (address, resume) = (Hex(Cr2::read_raw()), recover_or_crash(regs, vector));
            tracepoints::function_entry(kernel_trap as _);
            trace!(PageFaultKernel { address, ip: Hex(regs.rip), error_code: Hex(regs.orig_rax) });
            regs.rip = resume;
        }),
        vectors::GENERAL_PROTECTION => regs.rip = recover_or_crash(regs, vector),
        // A program's single step, put off by `mov ss` until it had entered the kernel.
        vectors::DEBUG => tolerate_faults(|| debug::report(regs, &[])),
        _ => crash::fatal_trap(regs, vector),
    });
}

/// Where to go on from.
fn recover_or_crash(regs: &Regs, vector: u8) -> u64 {
    let resume = recover::resume_point(regs.rip).unwrap_or_else(|| crash::fatal_trap(regs, vector));
    cpu::this().counts.recovered_faults.add_one();
    resume
}

pub(super) fn interrupt(regs: &Regs, vector: u8) {
    extern "C" fn on_its_stack(regs: *const (), vector: u8) {
        // SAFETY: `interrupt` passed its argument, and is still waiting. The gate masked interrupts.
        let (irqs, regs) = unsafe { (IrqsOff::new_unchecked(), &*regs.cast()) };
        upcalls::interrupt(&irqs, regs, vector);
    }
    // SAFETY: handlers keep interrupts off, so the interrupt stack is free.
    unsafe {
        call_on_stack(core::ptr::from_ref(regs).cast(), vector, cpu::this().interrupt_stack, on_its_stack)
    };
}

extern "C" fn nmi(regs: &Regs) {
    if regs.is_user() {
        // No #PF is waiting to read CR2.
        nmi_from(USER_CS.into(), || nest_faults(|| serve_nmi(regs)));
    } else {
        nmi_in_kernel(regs);
    }
}

#[inline(never)]
fn nmi_in_kernel(regs: &Regs) {
    nmi_from(regs.cs, || tolerate_faults(|| serve_nmi(regs)));
}

#[inline(always)]
fn nmi_from(cs: u64, serve: impl FnOnce()) {
    with_kernel_gs(cs, || if crash::is_under_way() { crash::stop_unless_reporting() } else { serve() });
}

#[inline(never)]
fn serve_nmi(regs: &Regs) {
    cpu::this().counts.nmis.add_one();
    // SAFETY: this is the NMI handler, and the token ends with the call.
    upcalls::nmi(&unsafe { InNmi::new_unchecked() }, regs);
}
