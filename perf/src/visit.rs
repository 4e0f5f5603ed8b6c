//! Getting at a context from a thread, wherever that context is.
//!
//! If a CPU holds it, the work is sent there. Otherwise its task is not running, and is kept from starting
//! until the work is done. The task can move at any time in between, so a miss is simply tried again.

use alloc::{sync::Arc, vec::Vec};

use crate::{
    IrqsOff, Platform,
    context::{Context, Hold, VISITOR},
    cpu::{Busy, masked, this_cpu},
    event::{Event, State},
    page,
};

/// A held context, on a busy CPU.
pub(crate) struct Visit<'a, 'b, P: Platform> {
    pub busy: &'a mut Busy<'b, P>,
    pub irqs: &'a IrqsOff,
    pub now: u64,
    place: Place<P>,
}

enum Place<P: Platform> {
    Cpu,
    RunningTask,
    SleepingTask(Hold<P::Pmu>),
}

type Work<'a, P> = &'a mut (dyn FnMut(&mut Visit<'_, '_, P>) + Send);

/// Runs `work` while `context` is held, on whichever CPU that takes.
#[inline(always)]
pub(crate) fn visit<P: Platform, R: Send>(
    context: &Arc<Context<P::Pmu>>,
    work: impl FnOnce(&mut Visit<'_, '_, P>) -> R + Send,
) -> R {
    let (mut work, mut result) = (Some(work), None);
    chase::<P>(context, &mut |visit| result = work.take().map(|work| work(visit)));
    result.expect("a chase ends only when the work has run")
}

#[inline(never)]
fn chase<P: Platform>(context: &Arc<Context<P::Pmu>>, work: Work<'_, P>) {
    let mut outcome = masked::<P, _>(|irqs| try_here(irqs, context, work));
    while let Err(holder) = outcome {
        if holder == VISITOR || holder == this_cpu::<P>().id {
            core::hint::spin_loop();
            outcome = masked::<P, _>(|irqs| try_here(irqs, context, work));
        } else {
            P::run_on(holder, &mut |irqs| outcome = try_here(irqs, context, work));
        }
    }
}

/// Runs `work` on this CPU, or says who has the context.
#[inline(always)]
fn try_here<P: Platform>(
    irqs: &IrqsOff,
    context: &Arc<Context<P::Pmu>>,
    work: Work<'_, P>,
) -> Result<(), u32> {
    let cpu = this_cpu::<P>();
    let place = if !context.is_held_by(cpu.id) {
        Place::SleepingTask(context.clone().try_hold(VISITOR)?)
    } else if Arc::ptr_eq(context, &cpu.own) {
        Place::Cpu
    } else {
        Place::RunningTask
    };
    cpu.enter(irqs, |busy| {
        busy.local.toggled = 0;
        work(&mut Visit { busy, irqs, now: P::now(), place });
    });
    Ok(())
}

impl<P: Platform> Visit<'_, '_, P> {
    #[inline(always)]
    pub fn hold(&mut self) -> &mut Hold<P::Pmu> {
        match &mut self.place {
            Place::Cpu => &mut self.busy.local.own,
            Place::RunningTask => &mut self.busy.local.task,
            Place::SleepingTask(hold) => hold,
        }
    }

    /// Makes changes to the context's events take effect: now, or when its task next runs.
    #[inline(always)]
    pub fn reschedule(&mut self) {
        match &mut self.place {
            Place::SleepingTask(hold) => return hold.program.stamp = 0,
            Place::Cpu => self.busy.local.stamp += 1,
            Place::RunningTask => {}
        }
        self.busy.reschedule(self.irqs, self.now);
    }

    /// Brings the count of `event` up to date. A sleeping task's already are.
    #[inline(always)]
    pub fn fold(&mut self, event: &Event<P::Pmu>) {
        self.busy.fold(event);
    }

    /// Runs `change` while the driver has none of the context's events loaded.
    pub fn unloaded(&mut self, change: impl FnOnce()) {
        if !matches!(self.place, Place::SleepingTask(_)) {
            self.busy.unload();
        }
        change();
        self.reschedule();
    }

    pub fn refresh_page(&self, event: &Event<P::Pmu>) {
        page::refresh(self.busy.cpu, self.irqs, event, self.now);
    }

    /// Takes the events that `chosen` picks out of the context, and returns them with their final counts.
    pub fn remove(&mut self, chosen: impl Fn(&Event<P::Pmu>) -> bool) -> Vec<Arc<Event<P::Pmu>>> {
        let (irqs, now) = (self.irqs, self.now);
        let (mut was_enabled, mut leaves_orphans) = (false, false);
        for event in self.hold().events.iter().filter(|event| chosen(event)) {
            event.set_state(State::Removed);
            was_enabled |= event.enabled.is_going();
            leaves_orphans |= event.leader.get(irqs).is_none() && event.next_member.get(irqs).is_some();
        }
        if was_enabled {
            self.reschedule();
        }
        let removed = self.hold().remove(irqs, now);
        if leaves_orphans {
            self.reschedule();
        }
        removed.iter().for_each(|event| self.refresh_page(event));
        removed
    }
}
