//! All that a module takes from those above it: where the boot and each trap lead, the state that a
//! CPU keeps for the scheduler and the perf core, where the log goes, the heap's page tables and its
//! overdrafts, which memory is near, and the `selftest` command.

use crate::arch::cpu;
use crate::arch::regs::Regs;
use crate::arch::time::{self, Purpose};
use crate::arch::trap::vectors;
use crate::arch::{apic, ipi};
use crate::drivers::irq;
use crate::sched;
use crate::tracepoints::{IrqHandlerEntry, IrqHandlerExit, LocalTimerEntry, NmiHandler};
use core::sync::atomic::Ordering::Relaxed;
use perf::abi::Breakpoint;
use perf::trace::{Hex, Text, Trace};
use perf::{InNmi, IrqsOff, hooks, trace};
use spin::Once;

pub use crate::arch::scattered;
pub use crate::drivers::{crash_report, print, print_unlocked};
pub use crate::glue::linux::ProgramThread;
pub use crate::glue::perf::{PERF, PerfPlatform};
pub use crate::sched::nodes::nearby_memory;
pub use crate::sched::{RunQueue, become_idle};
pub use crate::selftest::{list as selftests, run as run_selftest};
pub(crate) use crate::start;

/// Runs in each NMI that the PMU had no cause for. Only selftests set it.
pub static ON_UNCLAIMED_NMI: Once<fn(&InNmi)> = Once::new();

/// An NMI has interrupted `regs`. Faults in here are recovered like any other.
#[inline(always)]
pub fn nmi(proof: &InNmi, regs: &Regs) {
    if NmiHandler::is_on() {
        traced_nmi(proof, regs);
    } else if !hooks::nmi::<PerfPlatform>(proof, regs) {
        unclaimed_nmi(proof);
    }
}

#[cold]
#[inline(never)]
fn traced_nmi(proof: &InNmi, regs: &Regs) {
    let (start, claimed) = (time::now(), hooks::nmi::<PerfPlatform>(proof, regs));
    let handler = Hex(crate::arch::trap::entry_point(vectors::NMI));
    trace!(NmiHandler { handler, delta_ns: (time::now() - start) as i64, handled: claimed.into() });
    if !claimed {
        unclaimed_nmi(proof);
    }
}

#[cold]
fn unclaimed_nmi(proof: &InNmi) {
    ON_UNCLAIMED_NMI.get().inspect(|handler| handler(proof));
}

/// A #DB has interrupted `regs`, for these breakpoints or for none.
pub fn debug_exception(proof: &InNmi, regs: &Regs, hits: &[Breakpoint]) {
    if !hits.is_empty() {
        hooks::breakpoint::<PerfPlatform>(proof, regs, hits);
    }
    hooks::debug_exception::<PerfPlatform>(proof);
}

/// The running thread has taken more of the reserve than it should. A program's looks into that before it goes on.
pub fn overdraft() {
    if cpu::count() > 0 {
        sched::with_current(|thread| thread.kicked.store(true, Relaxed));
    }
}

/// A program has faulted on `address`, and the fault has yet to be handled.
pub fn user_page_fault(irqs: &IrqsOff, regs: &Regs, address: u64) {
    hooks::page_fault::<PerfPlatform>(irqs, regs, address);
}

/// A maskable interrupt has interrupted `regs`. This runs on the CPU's interrupt stack.
pub fn interrupt(irqs: &IrqsOff, regs: &Regs, vector: u8) {
    let (cpu, irq) = (cpu::this(), i32::from(vector));
    cpu.counts.interrupts.add_one();
    sched::with_current(|thread| thread.count_interrupt(irqs));
    if vector == vectors::SPURIOUS {
        return;
    }
    apic::end_of_interrupt();
    let start = time::now();
    match vector {
        vectors::TIMER => {
            trace!(IrqHandlerEntry { irq, name: Text::new("timer") });
            trace!(LocalTimerEntry { vector: irq });
            cpu.timer.expire(irqs, start, |purpose| match purpose {
                Purpose::Slice => cpu.queue.must_yield.store(true, Relaxed),
                Purpose::Perf => hooks::timer::<PerfPlatform>(irqs, regs),
            });
        }
        vectors::IPI => {
            trace!(IrqHandlerEntry { irq, name: Text::new("IPI") });
            ipi::serve(irqs);
            cpu.queue.hurry_if_woken(&cpu.timer, irqs, || hooks::deferred::<PerfPlatform>(irqs));
            cpu.queue.review(&cpu.timer, irqs);
        }
        _ => {
            trace!(IrqHandlerEntry { irq, name: Text::new("device") });
            irq::dispatch(irqs, vector);
        }
    }
    trace!(IrqHandlerExit { irq, ret: 1 });
    if vector == vectors::TIMER {
        cpu.timer.rest(irqs, start);
    }
}
