//! One CPU's state, and the rule that keeps NMIs out of it.
//!
//! Masking interrupts does not stop an NMI, and an NMI must not wait. So the CPU marks itself busy while it
//! works on its [`Scheduler`]. An NMI that finds the mark only leaves a note, and the interrupted code
//! serves the PMUs on its way out. No sample is lost, since the hardware holds its status until then.
//!
//! Tracepoints fire anywhere, busy or not. They use only [`PerCpu`].
#![allow(unsafe_code)]

use alloc::{boxed::Box, vec::Vec};
use core::cell::UnsafeCell;
use core::hint::cold_path;
use core::sync::atomic::{Ordering::SeqCst, compiler_fence};

use super::Scheduler;
use super::driver::{CpuPmu, Driver};
use super::slices::Slicer;
use crate::event::context::{ContextGuard, CpuInfo};
use crate::platform::Platform;
use crate::sample::{Here, PerCpu, Tunables};
use crate::sync::{IrqsOff, OnCpu, RelaxedBool, Stay};

/// One CPU's part of the core. [`Perf::add_cpu`](crate::Perf::add_cpu) makes it, and [`Platform::cpu`] hands
/// it back.
pub struct Cpu<P: Platform> {
    pub(crate) state: PerCpu,
    pub(crate) info: &'static CpuInfo,
    busy: RelaxedBool,
    postponed: RelaxedBool,
    scheduler: UnsafeCell<Scheduler<P>>,
}

// SAFETY: the scheduler is reached only through `try_enter`, on the CPU itself and by one level at a time.
unsafe impl<P: Platform> Sync for Cpu<P> {}

/// A CPU that has marked itself busy.
pub(crate) struct CpuGuard<'a, P: Platform> {
    pub cpu: &'a Cpu<P>,
    pub scheduler: &'a mut Scheduler<P>,
    stay: Stay<'a>,
}

impl<P: Platform> Cpu<P> {
    pub(crate) fn new(
        id: u32,
        tunables: &'static Tunables,
        core: Option<CpuPmu<P::Pmu, true>>,
        extra: Vec<Box<dyn Driver<P>>>,
    ) -> Self {
        let (state, mut info) = (PerCpu::new(id, tunables), CpuInfo { id, pmus: Default::default() });
        for kind in core.iter().map(Driver::<P>::kind).chain(extra.iter().map(|pmu| pmu.kind())) {
            assert!(info.pmus[kind.slot].replace(kind).is_none(), "a CPU has two PMUs of one kind");
        }
        let info = &*Box::leak(Box::new(info));
        let [mut own, mut task] = [&state.own, &state.idle].map(|context| context.hold(id));
        (own.cpu, task.cpu) = (Some(info), Some(info));
        // SAFETY: the token is used only on a context that has no events, and that no other CPU knows yet.
        own.set_clock::<P>(&unsafe { OnCpu::new_unchecked() }, true, P::now());
        let slicer = Slicer::new(state.progress.get());
        let (deadline, unthrottle_at, armed, needs_review) = Default::default();
        let scheduler =
            Scheduler { core, extra, own, task, slicer, deadline, unthrottle_at, armed, needs_review };
        let (busy, postponed) = Default::default();
        Self { state, info, busy, postponed, scheduler: UnsafeCell::new(scheduler) }
    }

    /// The number under which it was added.
    pub fn id(&self) -> u32 {
        self.state.id
    }

    /// Runs `work` as the only user of the scheduler, unless this CPU is already busy. This must be the
    /// caller's CPU, with interrupts masked.
    #[inline(always)]
    pub(crate) fn try_enter<R>(&self, on: &OnCpu, work: impl FnOnce(&mut CpuGuard<'_, P>) -> R) -> Option<R> {
        if self.busy.get() {
            cold_path();
            return None;
        }
        let result = self.while_busy(on, work);
        if self.postponed.get() {
            self.serve_postponed(on);
        }
        Some(result)
    }

    #[inline(always)]
    fn while_busy<R>(&self, on: &OnCpu, work: impl FnOnce(&mut CpuGuard<'_, P>) -> R) -> R {
        // An NMI that comes before this store has left again by the time of it.
        self.busy.set(true);
        compiler_fence(SeqCst);
        // SAFETY: nothing else on this CPU gets here until the mark is cleared.
        let scheduler = unsafe { &mut *self.scheduler.get() };
        let result = work(&mut CpuGuard { cpu: self, scheduler, stay: Stay::new(on) });
        compiler_fence(SeqCst);
        self.busy.set(false);
        compiler_fence(SeqCst);
        result
    }

    /// As `try_enter`, for callers that cannot have interrupted the core.
    #[inline(always)]
    pub(crate) fn enter<R>(&self, irqs: &IrqsOff, work: impl FnOnce(&mut CpuGuard<'_, P>) -> R) -> R {
        self.try_enter(irqs, work).expect("the perf core was called from inside itself")
    }

    /// Leaves an NMI for the busy code that it interrupted.
    #[cold]
    pub(crate) fn postpone(&self) {
        self.state.tally.postponed_nmis.add_atomic(1);
        self.postponed.set(true);
    }

    #[cold]
    #[inline(never)]
    fn serve_postponed(&self, on: &OnCpu) {
        while self.postponed.take() {
            self.while_busy(on, |cpu| cpu.interrupt(None));
        }
    }
}

impl<'a, P: Platform> CpuGuard<'a, P> {
    pub fn here(&self) -> Here<'a> {
        Here::new(&self.cpu.state, self.stay.token())
    }

    /// Makes `next` the running task, and returns the one before.
    #[inline]
    pub fn replace_task(&mut self, next: ContextGuard) -> ContextGuard {
        // SAFETY: the scheduler keeps the context alive until this pointer has been changed again.
        unsafe { self.cpu.state.current.set(Some(next.context())) };
        self.cpu.state.current_ids.set(next.context().ids());
        core::mem::replace(&mut self.scheduler.task, next)
    }
}
