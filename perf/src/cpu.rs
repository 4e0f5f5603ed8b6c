//! One CPU's state, and the rule that keeps NMIs out of it.
//!
//! Masking interrupts does not stop an NMI, and an NMI must not wait. So the CPU marks itself busy while it
//! works on its [`Local`] state. An NMI that finds the mark only leaves a note, and the interrupted code
//! serves the PMU on its way out. No sample is lost, since the hardware holds its status until then.
//!
//! Tracepoints fire anywhere, busy or not. They use only the rest of [`Cpu`].
#![allow(unsafe_code)]

use alloc::{boxed::Box, sync::Arc};
use core::{
    cell::UnsafeCell,
    sync::atomic::{Ordering::SeqCst, compiler_fence},
};

use crate::{
    Error, IrqsOff, OnCpu, Perf, Platform,
    context::{Context, Hold},
    link::{Link, StaticLink},
    notify::Queue,
    overflow::Flush,
    pmu::{Pmu, Schedule},
    program::Program,
    trace::{Text, Tracepoint},
    word::{Flag, Word},
};

/// The time of something that is not due.
pub(crate) const NEVER: u64 = u64::MAX;

/// One CPU's part of the core. [`Perf::add_cpu`] makes it, and [`Platform::cpu`] hands it back.
pub struct Cpu<P: Platform> {
    pub(crate) id: u32,
    pub(crate) perf: &'static Perf<P>,
    pub(crate) pmu: Result<P::Pmu, Error>,
    /// The PMU's type number, or zero.
    pub(crate) pmu_type: u32,
    pub(crate) own: Arc<Context<P::Pmu>>,
    /// Stands in for a task while none is running.
    pub(crate) idle: Arc<Context<P::Pmu>>,
    current: Link<Context<P::Pmu>>,
    /// Its process and thread, as a record holds them.
    pub(crate) current_ids: Word,
    /// The tracepoint being handled at each level, and whether a software event is.
    pub(crate) tracing: [StaticLink<Tracepoint>; 4],
    pub(crate) counting: [Flag; 4],
    pub(crate) wake_ups: Queue,
    /// Changes whenever deferred work runs, and differs between CPUs.
    pub(crate) progress: Word,
    pub(crate) tally: Tally,
    busy: Flag,
    postponed: Flag,
    local: UnsafeCell<Local<P::Pmu>>,
}

// SAFETY: `local` is reached only through `try_enter`, on the CPU itself and by one level at a time.
unsafe impl<P: Platform> Sync for Cpu<P> {}

/// This CPU's part of the [`Statistics`](crate::Statistics).
#[derive(Default)]
pub(crate) struct Tally {
    pub unclaimed_nmis: Word,
    pub postponed_nmis: Word,
    pub recursion: [Word; 4],
    pub rotations: Word,
    pub throttles: Word,
}

pub(crate) struct Local<M: Pmu> {
    pub driver: Option<M::State>,
    pub own: Hold<M>,
    /// Its program is the live one.
    pub task: Hold<M>,
    /// Where the next program is built.
    pub spare: Box<Program<M>>,
    /// The group whose switching on or off was the last change, and changed nothing else; or zero. The spare
    /// is then the program from before, and serves for switching it back.
    pub toggled: u64,
    /// Changes whenever the CPU's own events do, and differs between CPUs.
    pub stamp: u64,
    /// What the timer is set to.
    pub deadline: u64,
    /// When throttled groups go on.
    pub resume_at: u64,
    pub random: u64,
}

/// A CPU that has marked itself busy.
pub(crate) struct Busy<'a, P: Platform> {
    pub cpu: &'a Cpu<P>,
    pub local: &'a mut Local<P::Pmu>,
    pub on: &'a OnCpu,
}

impl<P: Platform> Cpu<P> {
    pub(crate) fn new(
        perf: &'static Perf<P>,
        id: u32,
        pmu_type: u32,
        pmu: Result<(P::Pmu, <P::Pmu as Pmu>::State), Error>,
    ) -> Self {
        let (pmu, driver) = match pmu {
            Ok((pmu, state)) => (Ok(pmu), Some(state)),
            Err(error) => (Err(error), None),
        };
        let [own, idle] = [(); 2].map(|()| Context::new(0, 0, Text::new("swapper"), 0));
        own.clock.set_going(true, P::now());
        let unique = u64::from(id) << 48 | 1;
        let local = Local {
            driver,
            own: own.clone().hold(id),
            task: idle.clone().hold(id),
            spare: Box::default(),
            toggled: 0,
            stamp: unique,
            deadline: NEVER,
            resume_at: NEVER,
            random: unique,
        };
        Self {
            id,
            perf,
            pmu,
            pmu_type,
            own,
            idle,
            current: Link::default(),
            current_ids: Word::default(),
            tracing: Default::default(),
            counting: Default::default(),
            wake_ups: Queue::default(),
            progress: Word::new(unique),
            tally: Tally::default(),
            busy: Flag::default(),
            postponed: Flag::default(),
            local: UnsafeCell::new(local),
        }
    }

    /// The context of the running task.
    #[inline(always)]
    pub(crate) fn current<'a>(&'a self, on: &'a OnCpu) -> &'a Context<P::Pmu> {
        self.current.get(on).unwrap_or(&self.idle)
    }

    /// Runs `work` as the only user of the local state, unless this CPU is already busy. This must be the
    /// caller's CPU, with interrupts masked.
    #[inline(always)]
    pub(crate) fn try_enter<R>(&self, on: &OnCpu, work: impl FnOnce(&mut Busy<'_, P>) -> R) -> Option<R> {
        if self.busy.get() {
            return None;
        }
        let result = self.while_busy(on, work);
        if self.postponed.get() {
            self.serve_postponed(on);
        }
        Some(result)
    }

    #[inline(always)]
    fn while_busy<R>(&self, on: &OnCpu, work: impl FnOnce(&mut Busy<'_, P>) -> R) -> R {
        // An NMI that comes before this store has left again by the time of it.
        self.busy.set(true);
        compiler_fence(SeqCst);
        // SAFETY: nothing else on this CPU gets here until the mark is cleared.
        let result = work(&mut Busy { cpu: self, local: unsafe { &mut *self.local.get() }, on });
        compiler_fence(SeqCst);
        self.busy.set(false);
        compiler_fence(SeqCst);
        result
    }

    /// As `try_enter`, for callers that cannot have interrupted the core.
    #[inline(always)]
    pub(crate) fn enter<R>(&self, irqs: &IrqsOff, work: impl FnOnce(&mut Busy<'_, P>) -> R) -> R {
        self.try_enter(irqs, work).expect("the perf core was called from inside itself")
    }

    /// Leaves an NMI for the busy code that it interrupted.
    #[cold]
    pub(crate) fn postpone(&self) {
        self.tally.postponed_nmis.add_atomic(1);
        self.postponed.set(true);
    }

    #[cold]
    #[inline(never)]
    fn serve_postponed(&self, on: &OnCpu) {
        while self.postponed.take() {
            self.while_busy(on, |busy| {
                busy.with_driver(|pmu, state, live, program| {
                    pmu.interrupt(state, live, &mut Flush::new(self, on, program))
                });
            });
        }
    }
}

impl<P: Platform> Busy<'_, P> {
    /// Calls the driver, if there is one, with the live schedule.
    #[inline(always)]
    pub fn with_driver<R>(
        &mut self,
        call: impl FnOnce(&P::Pmu, &mut <P::Pmu as Pmu>::State, Schedule<'_, P::Pmu>, &Program<P::Pmu>) -> R,
    ) -> Option<R> {
        let Local { driver, task, .. } = &mut *self.local;
        let state = driver.as_mut()?;
        // SAFETY: `Cpu::new` keeps a driver's state only together with its PMU.
        let pmu = unsafe { self.cpu.pmu.as_ref().unwrap_unchecked() };
        Some(call(pmu, state, task.program.schedule(task.context().tid), &task.program))
    }

    /// Makes `next` the running task, and returns the one before.
    #[inline(always)]
    pub fn replace_task(&mut self, next: Hold<P::Pmu>) -> Hold<P::Pmu> {
        // SAFETY: `local.task` keeps the context alive until this link has been changed again.
        unsafe { self.cpu.current.set(Some(next.context())) };
        self.cpu.current_ids.set(next.context().ids());
        core::mem::replace(&mut self.local.task, next)
    }
}

/// Runs `work` with interrupts masked. In an NMI, the token must be used only as an [`OnCpu`].
#[inline(always)]
pub(crate) fn masked<P: Platform, R>(work: impl FnOnce(&IrqsOff) -> R) -> R {
    let were_on = P::mask_interrupts();
    // SAFETY: interrupts stay masked until `work` has returned.
    let result = work(&unsafe { IrqsOff::new_unchecked() });
    if were_on {
        // SAFETY: the token is gone, and with interrupts on before there was no other.
        unsafe { P::unmask_interrupts() };
    }
    result
}

/// The caller's CPU, which must have been added.
#[inline(always)]
pub(crate) fn this_cpu<P: Platform>() -> &'static Cpu<P> {
    P::cpu().expect("the perf core was called on a CPU that it does not know")
}
