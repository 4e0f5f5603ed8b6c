//! The event scheduler: which groups count, on each PMU of one CPU.
//!
//! Every change goes the same way, whether it is an open, an enable, an exec, a rotation or a context switch:
//! [choose] a whole new assignment for each PMU that it touches, then have that PMU's driver commit it.

pub(crate) mod access;
mod assignment;
pub(crate) mod breakpoints;
mod choose;
pub(crate) mod cpu;
pub(crate) mod driver;
mod multiplex;
mod slices;
mod timer;

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::ptr;

use crate::abi::software::CPU_CLOCK;
use crate::event::Event;
use crate::event::context::{Context, ContextGuard};
use crate::platform::Platform;
use crate::sample::switch;
use crate::sync::IrqsOff;
use cpu::CpuGuard;
use driver::{CpuPmu, Driver};

pub(crate) struct Scheduler<P: Platform> {
    core: Option<CpuPmu<P::Pmu, true>>,
    extra: Vec<Box<dyn Driver<P>>>,
    /// The contexts that the CPU holds: its own, and the running task's.
    pub own: ContextGuard,
    task: ContextGuard,
    /// What the timer is set to.
    deadline: Option<u64>,
    unthrottle_at: Option<u64>,
    /// What the debug registers hold.
    armed: breakpoints::Armed,
    /// The timer or the debug registers are in use, or may be about to be, whichever task runs.
    pub needs_review: bool,
    slicer: slices::Slicer,
}

/// Runs `body` for each PMU of a scheduler. The type of the core's own is known, so calls to it are direct.
macro_rules! for_each_pmu {
    ($scheduler:expr, |$pmu:ident| $body:expr) => {
        if let Some($pmu) = $scheduler.core.as_mut().map(|pmu| pmu as &mut dyn Driver<P>) {
            $body;
        }
        for $pmu in &mut $scheduler.extra {
            core::hint::cold_path();
            $body;
        }
    };
}

impl<P: Platform> CpuGuard<'_, P> {
    /// Acts on changes to the groups of the CPU and of the running task. With `rotated`, that ends a time slice.
    pub fn reschedule(&mut self, irqs: &IrqsOff, now: u64, rotated: bool) {
        let (here, this) = (self.here(), &mut *self.scheduler);
        for_each_pmu!(this, |pmu| pmu.reschedule(here, [&mut this.own, &mut this.task], now, rotated));
        (this.own.changed, this.task.changed) = (0, 0);
        self.review(irqs);
    }

    /// Takes every event off the hardware, until the next `reschedule`. Their times go on.
    pub fn unload(&mut self) {
        let here = self.here();
        for_each_pmu!(self.scheduler, |pmu| pmu.unload(here));
    }

    /// The context switch: hands the CPU to `next`. Returns whether that task last ran elsewhere.
    pub fn switch(&mut self, irqs: &IrqsOff, next: &Arc<Context>, preempted: bool) -> bool {
        let (here, this) = (self.here(), &mut *self.scheduler);
        let (mut next, now) = (next.hold(here.cpu.id), P::now());
        let migrated = next.cpu.is_some_and(|last| !ptr::eq(last, self.cpu.info));
        if migrated || next.cpu.is_none() {
            next.move_to::<P>(irqs, self.cpu.info, now);
        }
        for_each_pmu!(this, |pmu| pmu.switch(here, &mut this.task, [&mut this.own, &mut next], now));
        (this.own.changed, next.changed) = (0, 0);
        if this.task.context().has_stopped.get() {
            // The task may wake on another CPU, which could not write to this one's ring.
            timer::resume::<P>(here, &mut this.task, now);
        }
        // The old task's last samples are written by now.
        switch::announce::<P>(here, [&this.own, &this.task, &next], preempted);
        this.task.set_clock::<P>(irqs, false, now);
        next.set_clock::<P>(irqs, true, now);
        drop(self.replace_task(next));
        self.review(irqs);
        migrated
    }

    /// Sets the timer and the debug registers, if they are in use or anything may need them.
    #[inline]
    fn review(&mut self, irqs: &IrqsOff) {
        let Scheduler { task, needs_review, .. } = &*self.scheduler;
        let of_task = task.multiplexed != [0; 2] || task.breakpoints != 0;
        if *needs_review || of_task || self.cpu.state.is_watching(irqs, CPU_CLOCK) {
            self.review_now(irqs);
        }
    }

    #[inline(never)]
    fn review_now(&mut self, irqs: &IrqsOff) {
        let Scheduler { own, task, armed, .. } = &*self.scheduler;
        let has_breakpoints = own.breakpoints | task.breakpoints != 0;
        if has_breakpoints || !armed.is_empty() {
            self.load_breakpoints(irqs);
        }
        self.set_timer(irqs);
        self.scheduler.needs_review = has_breakpoints || self.scheduler.deadline.is_some();
    }

    /// Offers an NMI, which interrupted `regs`, to each PMU. Returns whether any had a cause for it.
    #[inline(always)]
    pub fn interrupt(&mut self, regs: Option<&P::Regs>) -> bool {
        let (here, mut claimed) = (self.here(), false);
        for_each_pmu!(self.scheduler, |pmu| claimed |= pmu.interrupt(here, regs));
        claimed
    }

    pub fn after_debug_exception(&mut self) {
        for_each_pmu!(self.scheduler, |pmu| pmu.after_debug_exception());
    }

    /// Has its driver fold in the count of `event`, if that is on this CPU's hardware.
    #[inline(always)]
    pub fn fold(&mut self, event: &Event) {
        let here = self.here();
        for_each_pmu!(self.scheduler, |pmu| pmu.fold(here, event));
    }
}
