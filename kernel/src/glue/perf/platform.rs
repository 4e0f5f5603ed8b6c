//! What the perf core needs from the kernel.

use super::labels;
use crate::arch::regs::Regs;
use crate::arch::time::{self, Purpose};
use crate::arch::user::{self, USER_END};
use crate::arch::{apic, context, cpu, debug, ipi, paging, recover, trap};
use crate::glue::pmu::Processor;
use crate::mm::{self, PAGE};
use crate::sched;
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;
use perf::abi::{Breakpoint, clock, reg};
use perf::{ClockScale, Fidelity, IrqsOff, Level, Platform};
use zerocopy::transmute_ref;

const SMALLEST_STACK: u64 = 2 * PAGE;

/// Where [`Regs`] has each register, by perf's number. It has none of the four segment registers after `ss`.
const REGISTER_OFFSETS: [usize; reg::COUNT] = {
    macro_rules! offsets {
        ($($before:ident)*; $($after:ident)*) => {
            [$(offset_of!(Regs, $before),)* NONE, NONE, NONE, NONE, $(offset_of!(Regs, $after),)*]
        };
    }
    const NONE: usize = size_of::<Regs>();
    offsets!(rax rbx rcx rdx rsi rdi rbp rsp rip rflags cs ss; r8 r9 r10 r11 r12 r13 r14 r15)
};

/// Names this kernel to the core.
pub enum PerfPlatform {}

// SAFETY: `init` stores in each CPU the value made for it, threads are never preempted in the kernel,
// the heap's lock masks interrupts, and `ipi::run_on` is synchronous.
#[allow(unsafe_code)]
unsafe impl Platform for PerfPlatform {
    type Pmu = x86_pmu::Driver<Processor>;
    type Regs = Regs;
    const BREAKPOINTS: usize = x86_pmu::breakpoints::COUNT;
    const SIGTRAP: bool = true;

    #[inline(always)]
    fn cpu() -> Option<&'static perf::Cpu<Self>> {
        cpu::this().perf()
    }

    #[inline]
    fn level() -> Level {
        context::level()
    }

    #[inline(always)]
    fn now() -> u64 {
        time::now()
    }

    #[inline(always)]
    fn clock_scale() -> Option<ClockScale> {
        Some(time::clock_scale())
    }

    /// The machine has no date of its own, so every clock starts at its reset. Each run has its own, which `linux`
    /// sets in the events that its programs open.
    fn clock_offset(id: i32) -> Option<i64> {
        use clock::*;
        matches!(id, REALTIME | MONOTONIC | MONOTONIC_RAW | BOOTTIME | TAI).then_some(0)
    }

    #[inline(always)]
    fn mask_interrupts() -> bool {
        context::mask_interrupts()
    }

    #[inline(always)]
    unsafe fn unmask_interrupts() {
        // SAFETY: the caller makes the same promise.
        unsafe { context::unmask_interrupts() };
    }

    fn run_on(cpu: u32, work: &mut (dyn FnMut(&IrqsOff) + Send)) {
        ipi::run_on(cpu::get(cpu as usize).expect("the core knows only running CPUs"), work);
    }

    #[inline]
    fn set_timer(irqs: &IrqsOff, deadline: Option<u64>) {
        cpu::this().timer.set(Purpose::Perf, deadline, irqs);
    }

    fn raise_deferred() {
        apic::send_self_ipi();
    }

    #[inline(always)]
    fn register(r: &Regs, number: usize) -> u64 {
        let words: &[u64; size_of::<Regs>() / 8] = transmute_ref!(r);
        REGISTER_OFFSETS.get(number).and_then(|&offset| words.get(offset / 8)).copied().unwrap_or(0)
    }

    #[inline(always)]
    fn is_user(regs: &Regs) -> bool {
        regs.is_user()
    }

    #[inline(always)]
    fn current_regs() -> Regs {
        Regs::here()
    }

    fn user_regs() -> Option<Regs> {
        user::regs()
    }

    #[inline(always)]
    fn call_chain(regs: &Regs, mut push: impl FnMut(u64) -> bool) {
        if !Self::is_user(regs) {
            trap::return_addresses(regs.rbp, recover::read_frame).all(push);
            return;
        }
        let mut rbp = regs.rbp;
        while (PAGE..USER_END).contains(&rbp)
            && let Some([link, address]) = recover::read_frame(rbp)
            && push(address)
        {
            // A link a little way down the stack is a loop. One far down leads to another stack, as
            // from a signal handler's or a coroutine's.
            rbp = if rbp.wrapping_sub(link) < SMALLEST_STACK { 0 } else { link };
        }
    }

    fn read_user(address: u64, out: &mut [u8]) -> usize {
        user::copy_in(address, out)
    }

    #[inline]
    fn translate(address: u64) -> Option<(u64, u64)> {
        paging::translate(address).map(|page| (page.physical, page.page_size))
    }

    fn kernel_entries() -> Option<u64> {
        Some(cpu::this().counts.entries.get())
    }

    fn fidelity(code: u64) -> Fidelity {
        labels::fidelity(code)
    }

    fn check_breakpoint(breakpoint: &Breakpoint, in_kernel: bool) -> perf::Result<()> {
        debug::check(breakpoint, in_kernel)
    }

    fn set_breakpoints(irqs: &IrqsOff, breakpoints: &[Breakpoint]) {
        debug::arm(irqs, breakpoints, labels::is_emulated());
    }

    fn notice_sigtrap() {
        sched::with_current(|thread| thread.kicked.store(true, Relaxed));
    }

    fn live_wakers() -> usize {
        linux::live_wakers()
    }

    fn has_memory_for(bytes: usize) -> bool {
        mm::has_room(bytes)
    }
}
