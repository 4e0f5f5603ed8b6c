//! The scheduler's timer: it ends time slices and throttling, and paces the clock events.
//!
//! With nothing due, the CPU takes no interrupt.

use core::mem;

use super::multiplex::rotate_if_due;
use super::slices::Slicer;
use super::{Scheduler, cpu::CpuGuard};
use crate::event::State;
use crate::event::context::{ContextGuard, Slots};
use crate::sample::{Here, Tunables, throttle};
use crate::sync::{IrqsOff, OnCpu};
use crate::{abi::software::CPU_CLOCK, platform::Platform};

/// Whatever was asked for, a time slice is at least this many times as long as the rotation before it, so that programs
/// get to run.
const LEAST_SLICE_PER_ROTATION: u64 = 8;
const NEVER: u64 = u64::MAX;

/// Switches off the events that have reached their limit.
fn switch_off_spent<P: Platform>(on: &OnCpu, context: &mut ContextGuard, now: u64) {
    for event in context.events.iter().filter(|event| event.limit.is_spent()) {
        event.set_state(State::Off);
        event.rearm(0);
    }
    context.update_all::<P>(on, now);
}

/// Deals with all that samples have stopped in `context`, which then needs rescheduling.
#[cold]
pub(super) fn resume<P: Platform>(here: Here<'_>, context: &mut ContextGuard, now: u64) {
    if context.context().has_stopped.take() {
        switch_off_spent::<P>(here.on(), context, now);
        throttle::unthrottle::<P>(here, context, P::now());
    }
}

/// The time until the first thing that `context` is due, or [`NEVER`]. Its groups on some PMUs may be `multiplexed`.
#[inline(always)]
fn first_wait(
    on: &OnCpu,
    context: &mut ContextGuard,
    multiplexed: Slots,
    tunables: &Tunables,
    slicer: &mut Slicer,
    now: u64,
) -> u64 {
    let mut wait = NEVER;
    if multiplexed != 0 {
        let clock = context.context().clock.at(now);
        let end = context
            .rotate_at
            .unwrap_or_else(|| clock + slicer.next(tunables, &mut context.turns, clock).nanoseconds);
        (context.rotate_at, wait) = (Some(end), end.saturating_sub(clock));
    }
    let clocks = context.context().watchers(on, CPU_CLOCK).filter(|event| !event.counter.is_stopped());
    clocks.fold(wait, |wait, event| {
        wait.min((event.counter.due.get().wrapping_sub(event.total(now)) as i64).max(0) as u64)
    })
}

impl<P: Platform> CpuGuard<'_, P> {
    /// Sets the timer for the first thing that is due.
    #[inline(always)]
    pub(super) fn set_timer(&mut self, irqs: &IrqsOff) {
        let Scheduler { own, task, deadline, unthrottle_at, slicer, .. } = &mut *self.scheduler;
        let (now, [of_cpu, of_task], tunables) = (P::now(), task.multiplexed, self.cpu.state.tunables);
        let wait = first_wait(irqs, own, of_cpu, tunables, slicer, now)
            .min(first_wait(irqs, task, of_task, tunables, slicer, now));
        let first =
            Some(now.saturating_add(wait).min(unthrottle_at.unwrap_or(NEVER))).filter(|&at| at != NEVER);
        if mem::replace(deadline, first) != first {
            P::set_timer(irqs, first);
        }
    }

    /// Ends the time slices and the throttling that are due.
    pub fn timer_expired(&mut self, irqs: &IrqsOff) {
        let here = self.here();
        let Scheduler { own, task, deadline, unthrottle_at, slicer, .. } = &mut *self.scheduler;
        let (tunables, now, [of_cpu, of_task]) = (here.cpu.tunables, P::now(), task.multiplexed);
        *deadline = None;
        if unthrottle_at.take_if(|at| *at <= now).is_some() {
            here.cpu.echoes.holding.set(false);
            resume::<P>(here, own, now);
            resume::<P>(here, task, now);
        }
        let mut rotate = |context, slots| slots != 0 && rotate_if_due(context, slots, tunables, slicer, now);
        let (own_rotated, task_rotated) = (rotate(own, of_cpu), rotate(task, of_task));
        let rotated = own_rotated || task_rotated;
        self.reschedule(irqs, now, rotated);
        if !rotated {
            return;
        }
        let cost = P::now() - now;
        here.cpu.tally.rotations.add(1);
        let Scheduler { own, task, .. } = &mut *self.scheduler;
        if own_rotated {
            own.turns.note_cost(cost);
        }
        if task_rotated {
            task.turns.note_cost(cost);
        }
        if let stretch @ 1.. = (cost * LEAST_SLICE_PER_ROTATION).saturating_sub(tunables.rotation_ns.get()) {
            own.rotate_at.iter_mut().chain(&mut task.rotate_at).for_each(|end| *end += stretch);
            here.cpu.tally.stretched_slices.add(1);
            self.review_now(irqs);
        }
    }

    /// Acts on events that samples have stopped: makes sure that they are off the hardware, and plans the
    /// end of their throttling.
    pub fn settle_stopped(&mut self, irqs: &IrqsOff) {
        let (Scheduler { own, task, unthrottle_at, .. }, now) = (&mut *self.scheduler, P::now());
        [own, task].into_iter().for_each(|context| switch_off_spent::<P>(irqs, context, now));
        unthrottle_at.get_or_insert(throttle::end_of_tick(now));
        self.scheduler.needs_review = true;
        self.reschedule(irqs, now, false);
    }
}
