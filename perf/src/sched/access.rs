//! Getting at a context from a thread, wherever that context is.
//!
//! If a CPU holds it, the work is sent there by an IPI. Otherwise its task is not running, and is kept from
//! starting until the work is done. The task can move at any time in between, so a miss is simply tried again.

use alloc::sync::Arc;

use super::Scheduler;
use super::cpu::{Cpu, CpuGuard};
use crate::event::context::{Context, ContextGuard, Slots, THREAD};
use crate::event::{Event, State};
use crate::platform::{Platform, masked};
use crate::sync::IrqsOff;

type Work<'a, P, R> = dyn FnMut(&mut Access<'_, '_, P>) -> R + Send + 'a;

/// A held context, on a busy CPU.
pub(crate) struct Access<'a, 'b, P: Platform> {
    pub cpu: &'a mut CpuGuard<'b, P>,
    pub irqs: &'a IrqsOff,
    pub now: u64,
    /// The context, if no CPU has it; and otherwise whether it is the CPU's own, or the running task's.
    sleeping: Option<&'a mut ContextGuard>,
    of_cpu: bool,
    /// Whether the context has been lent out, and so may have changed.
    touched: bool,
}

/// Runs `work` while `context` is held, on whichever CPU that takes. Its changes have taken effect by the
/// time that this returns.
#[inline(always)]
pub(crate) fn with_context<P: Platform, R: Send>(
    context: &Arc<Context>,
    mut work: impl FnMut(&mut Access<'_, '_, P>) -> R + Send,
) -> R {
    // A program that measures itself asks about the running task, which this CPU holds already.
    let done = masked::<P, _>(
        #[inline(always)]
        |irqs| {
            let cpu = P::cpu().filter(|cpu| cpu.state.current.is(context))?;
            Some(run(cpu, irqs, None, false, &mut work))
        },
    );
    match done {
        Some(result) => result,
        None => chase::<P, R>(context, &mut { work }),
    }
}

/// Tries `work` wherever the context is, until it finds it there.
#[cold]
#[inline(never)]
fn chase<P: Platform, R: Send>(context: &Arc<Context>, work: &mut Work<'_, P, R>) -> R {
    let mut attempt = |irqs: &IrqsOff| try_here(irqs, context, work);
    let mut outcome = masked::<P, _>(&mut attempt);
    loop {
        match outcome {
            Ok(result) => return result,
            Err(holder) if holder == THREAD || P::cpu().is_some_and(|cpu| cpu.state.id == holder) => {
                core::hint::spin_loop();
                outcome = masked::<P, _>(&mut attempt);
            }
            Err(holder) => P::run_on(holder, &mut |irqs| outcome = attempt(irqs)),
        }
    }
}

/// Runs `work` on this CPU, or says who has the context.
fn try_here<P: Platform, R>(
    irqs: &IrqsOff,
    context: &Arc<Context>,
    mut work: &mut Work<'_, P, R>,
) -> Result<R, u32> {
    let cpu = P::cpu().expect("the perf core was called on a CPU that it does not know");
    let of_cpu = Arc::ptr_eq(context, &cpu.state.own);
    let here = of_cpu || core::ptr::eq(cpu.state.current(irqs), &**context);
    let mut sleeping = if here { None } else { Some(context.try_hold(THREAD)?) };
    Ok(run(cpu, irqs, sleeping.as_mut(), of_cpu, &mut work))
}

#[inline(always)]
fn run<P: Platform, R>(
    cpu: &Cpu<P>,
    irqs: &IrqsOff,
    sleeping: Option<&mut ContextGuard>,
    of_cpu: bool,
    work: &mut impl FnMut(&mut Access<'_, '_, P>) -> R,
) -> R {
    cpu.enter(
        irqs,
        #[inline(always)]
        |cpu| {
            let mut access = Access { cpu, irqs, now: P::now(), sleeping, of_cpu, touched: false };
            let result = work(&mut access);
            access.apply();
            result
        },
    )
}

impl<P: Platform> Access<'_, '_, P> {
    #[inline(always)]
    pub fn context(&mut self) -> &mut ContextGuard {
        let Scheduler { own, task, .. } = &mut *self.cpu.scheduler;
        self.touched = true;
        self.sleeping.as_deref_mut().unwrap_or(if self.of_cpu { own } else { task })
    }

    /// Makes the changes to the context's groups take effect: now, or when its task next runs.
    #[inline(always)]
    fn apply(&mut self) {
        if self.touched && self.context().changed != 0 {
            match &mut self.sleeping {
                Some(context) => context.pmus.iter_mut().for_each(|pmu| pmu.assignment = None),
                None => self.cpu.reschedule(self.irqs, self.now, false),
            }
        }
    }

    /// Acts on the state of `event`, or for a leader on those of its group.
    #[inline(always)]
    pub fn update_group(&mut self, event: &Event) {
        let (irqs, now) = (self.irqs, self.now);
        self.context().update_group::<P>(irqs, event, now);
    }

    /// Acts on the states of all groups. Samples that the hardware still holds are written, and
    /// [`now`](Self::now) moves past them.
    pub fn update_all(&mut self) {
        let (irqs, now) = (self.irqs, self.now);
        self.context().update_all::<P>(irqs, now);
        self.apply();
        self.now = P::now();
    }

    /// Takes the context's events off the hardware, for a change that a driver must not see halfway.
    pub fn unload(&mut self) {
        if self.sleeping.is_none() {
            self.cpu.unload();
        }
        self.context().changed = Slots::MAX;
    }

    /// Stops `event` for good, and takes it out of the context once its last samples are written.
    pub fn remove(&mut self, event: &Event) {
        let (irqs, now) = (self.irqs, self.now);
        if !event.is(State::Exited) {
            event.set_state(State::Exited);
            self.update_group(event);
            self.apply();
        }
        self.context().remove::<P>(irqs, event, now);
    }
}
