//! What a kernel must tell the core. Each hook does nothing on a CPU that has not been added.

use alloc::sync::Arc;

use crate::{
    InNmi, IrqsOff, Level, Platform, Task,
    abi::software::{CONTEXT_SWITCHES, CPU_MIGRATIONS, PAGE_FAULTS, PAGE_FAULTS_MIN},
    link::StaticLink,
    overflow::Samples,
    pmu::Pmu,
    software,
    trace::Tracepoint,
};

/// This CPU is about to run `next`, or to idle. This also counts context switches and migrations.
///
/// Call it while the old task's address space and registers are still current, since its last samples
/// are taken here, and before that task can be switched to on another CPU.
pub fn switch<P: Platform>(irqs: &IrqsOff, next: Option<&Task>) {
    let Some(cpu) = P::cpu() else { return };
    let next = next.map_or_else(|| cpu.idle.clone(), Task::context::<P::Pmu>);
    if core::ptr::eq(Arc::as_ptr(&next), cpu.current(irqs)) {
        return;
    }
    software::count(cpu, irqs, CONTEXT_SWITCHES, None, 0);
    if cpu.enter(irqs, |busy| busy.switch(irqs, next)) {
        software::count(cpu, irqs, CPU_MIGRATIONS, None, 0);
    }
}

/// An NMI has interrupted `regs`. It may be nested, and it need not be the PMU's. Returns false, and counts
/// the NMI as unclaimed, if the PMU had no cause for it. One that lands inside the core is postponed, and
/// passes for claimed.
#[inline(always)]
pub fn nmi<P: Platform>(nmi: &InNmi, regs: &P::Regs) -> bool {
    let Some(cpu) = P::cpu() else { return false };
    let claimed = cpu.try_enter(
        nmi,
        #[inline(always)]
        |busy| {
            Some(true)
                == busy.with_driver(
                    #[inline(always)]
                    |pmu, state, live, program| {
                        pmu.interrupt(state, live, &mut Samples::at(cpu, nmi, program, regs))
                    },
                )
        },
    );
    match claimed {
        None => cpu.postpone(),
        Some(false) => _ = cpu.tally.unclaimed_nmis.add_atomic(1),
        Some(true) => {}
    }
    claimed != Some(false)
}

/// The timer that [`Platform::set_timer`] asked for has interrupted `regs`. Extra calls do no harm.
pub fn timer<P: Platform>(irqs: &IrqsOff, regs: &P::Regs) {
    let Some(cpu) = P::cpu() else { return };
    software::sample_clocks(cpu, irqs, regs);
    cpu.enter(irqs, |busy| busy.tick(irqs));
}

/// The interrupt that [`Platform::raise_deferred`] asked for. It wakes readers and raises signals.
pub fn deferred<P: Platform>(irqs: &IrqsOff) {
    let Some(cpu) = P::cpu() else { return };
    cpu.progress.add(1);
    if cpu.own.has_stopped.get() || cpu.current(irqs).has_stopped.get() {
        cpu.enter(irqs, |busy| busy.settle_stopped(irqs));
    }
    cpu.wake_ups.deliver(irqs);
}

/// The code at `regs` has faulted on `address`. Every fault counts as minor, and none inside an NMI.
#[inline]
pub fn page_fault<P: Platform>(irqs: &IrqsOff, regs: &P::Regs, address: u64) {
    if let Some(cpu) = P::cpu().filter(|_| P::level() != Level::Nmi) {
        software::count(cpu, irqs, PAGE_FAULTS, Some(regs), address);
        software::count(cpu, irqs, PAGE_FAULTS_MIN, Some(regs), address);
    }
}

/// An attempt to leave the CPU from inside a tracepoint.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the tracepoint {0} tried to sleep, yield or migrate")]
pub struct InTracepoint(pub &'static Tracepoint);

/// Checks that the caller may sleep, yield or migrate. Types already forbid that inside a tracepoint;
/// this catches code that gets round them, as by forging its token.
#[inline]
pub fn may_sleep<P: Platform>() -> Result<(), InTracepoint> {
    P::cpu()
        .and_then(|cpu| cpu.tracing.iter().find_map(StaticLink::get))
        .map_or(Ok(()), |tracepoint| Err(InTracepoint(tracepoint)))
}
