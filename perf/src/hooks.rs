//! What a kernel must tell the core. Each hook does nothing on a CPU that has not been added.

use crate::abi::Breakpoint;
use crate::abi::software::{CONTEXT_SWITCHES, CPU_CLOCK, CPU_MIGRATIONS, PAGE_FAULTS, PAGE_FAULTS_MIN};
use crate::sync::{InNmi, IrqsOff, Level, StaticPtr};
use crate::trace::{self, Fill, Trace, Tracepoint};
use crate::{platform::Platform, service::api::Task, software};

/// This CPU is about to run `next`, or to idle. This also counts context switches and migrations.
///
/// Call it while the old task's address space and registers are still current, since its last samples
/// are taken here, and before that task can be switched to on another CPU.
///
/// Context-switch records say that the old task gave up the CPU. A kernel that preempts calls [`switch_with`].
pub fn switch<P: Platform>(irqs: &IrqsOff, next: Option<&Task>) {
    switch_with::<P>(irqs, next, false);
}

/// As [`switch`], where the old task is `preempted` if it could have run on. Linux says so of a task that yields,
/// and of the idle task.
pub fn switch_with<P: Platform>(irqs: &IrqsOff, next: Option<&Task>, preempted: bool) {
    let Some(cpu) = P::cpu() else { return };
    let next = next.map_or(&cpu.state.idle, |task| &task.context);
    if core::ptr::eq(&**next, cpu.state.current(irqs)) {
        return;
    }
    software::count(cpu, irqs, CONTEXT_SWITCHES, None, 0);
    if cpu.enter(irqs, |cpu| cpu.switch(irqs, next, preempted)) {
        software::count(cpu, irqs, CPU_MIGRATIONS, None, 0);
    }
}

/// An NMI has interrupted `regs`. It may be nested, and it need not be a PMU's. Returns false, and counts
/// the NMI as unclaimed, if no PMU had a cause for it. One that lands inside the core is postponed, and
/// passes for claimed.
#[inline(always)]
pub fn nmi<P: Platform>(nmi: &InNmi, regs: &P::Regs) -> bool {
    let Some(cpu) = P::cpu() else { return false };
    cpu.state.echoes.nmi_in_kernel.set(!P::is_user(regs));
    let claimed = cpu.try_enter(
        nmi,
        #[inline(always)]
        |cpu| cpu.interrupt(Some(regs)),
    );
    match claimed {
        None => cpu.postpone(),
        Some(false) => {
            core::hint::cold_path();
            cpu.state.tally.unclaimed_nmis.add_atomic(1);
        }
        Some(true) => {}
    }
    claimed != Some(false)
}

/// The code at `regs` has hit these of the breakpoints that [`Platform::set_breakpoints`] armed. Like an NMI, that can
/// happen anywhere, so this takes the same token. No breakpoint may be armed during the call.
pub fn breakpoint<P: Platform>(proof: &InNmi, regs: &P::Regs, hits: &[Breakpoint]) {
    if let Some(cpu) = P::cpu() {
        software::count_breakpoints(cpu, proof, regs, hits);
    }
}

/// A debug exception is about to return. It may have landed anywhere, as an NMI may. On x86 it has switched the
/// branch records off; without this call they stay so until the next sample.
pub fn debug_exception<P: Platform>(nmi: &InNmi) {
    P::cpu().and_then(|cpu| cpu.try_enter(nmi, |cpu| cpu.after_debug_exception()));
}

/// The timer that [`Platform::set_timer`] asked for has interrupted `regs`. Extra calls do no harm.
pub fn timer<P: Platform>(irqs: &IrqsOff, regs: &P::Regs) {
    let Some(cpu) = P::cpu() else { return };
    if cpu.state.is_watching(irqs, CPU_CLOCK) {
        software::sample_clocks(cpu, irqs, regs);
    }
    cpu.enter(irqs, |cpu| cpu.timer_expired(irqs));
    cpu.state.deliver_wakeups(irqs);
}

/// The interrupt that [`Platform::raise_deferred`] asked for. It wakes readers and raises signals. Those that
/// keep causing each other are held back for the timer, and merge meanwhile.
pub fn deferred<P: Platform>(irqs: &IrqsOff) {
    let Some(cpu) = P::cpu() else { return };
    cpu.state.progress.add(1);
    // An overflow inside a context switch may have given notice to the thread before.
    if cpu.state.current(irqs).sigtrap.is_due() {
        P::notice_sigtrap();
    }
    let hold = cpu.state.echoes.begins_hold::<P>();
    if hold || cpu.state.own.has_stopped.get() || cpu.state.current(irqs).has_stopped.get() {
        cpu.enter(irqs, |cpu| cpu.settle_stopped(irqs));
    }
    cpu.state.tally.held_wakeups.add(hold.into());
    cpu.state.deliver_wakeups(irqs);
}

/// The code at `regs` has faulted on `address`. Every fault counts as minor, and none inside an NMI.
#[inline]
pub fn page_fault<P: Platform>(irqs: &IrqsOff, regs: &P::Regs, address: u64) {
    if let Some(cpu) = P::cpu().filter(|_| P::level() != Level::Nmi) {
        software::count(cpu, irqs, PAGE_FAULTS, Some(regs), address);
        software::count(cpu, irqs, PAGE_FAULTS_MIN, Some(regs), address);
    }
}

/// Hits a tracepoint at the address `ip` about a `task` that is on no CPU, such as one that is being woken. The
/// hit also reaches those of that task's events that are bound to this CPU. Call it if [`Trace::is_on`].
#[cold]
#[inline(never)]
pub fn trace_about<P: Platform, T: Trace>(task: Option<&Task>, ip: u64, fields: impl Fn() -> T) {
    T::hit(ip, &fields);
    if let Some(task) = task {
        let fill: Fill = &|buffer, tid| trace::fill(buffer, tid, &fields);
        software::on_tracepoint_about::<P>(&task.context, T::TRACEPOINT, ip, fill);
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
        .and_then(|cpu| cpu.state.tracing.iter().find_map(StaticPtr::get))
        .map_or(Ok(()), |tracepoint| Err(InTracepoint(tracepoint)))
}
