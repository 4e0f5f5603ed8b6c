//! One PMU of one CPU: its driver with its state, and each operation of the scheduler as it applies to that PMU.

use alloc::boxed::Box;
use core::mem;

use super::{assignment::Assignment, choose::choose};
use crate::event::{Event, context::ContextGuard};
use crate::platform::Platform;
use crate::pmu::Pmu;
use crate::pmu::kind::{PmuKind, TypedPmu};
use crate::sample::{Here, overflow::SampleSink};

/// A [`CpuPmu`] with any driver. A pair of contexts is the CPU's own, then a task's.
pub(crate) trait Driver<P: Platform>: Send {
    fn kind(&self) -> &'static PmuKind;
    /// If the contexts' groups on this PMU have changed, chooses again and commits. With `rotated`, that ends a
    /// time slice.
    fn reschedule(&mut self, here: Here<'_>, contexts: [&mut ContextGuard; 2], now: u64, rotated: bool);
    /// Takes every event off the hardware.
    fn unload(&mut self, here: Here<'_>);
    /// Commits the assignment of the next task, which is chosen again only if it is out of date. The task that
    /// was running keeps its own.
    fn switch(&mut self, here: Here<'_>, old: &mut ContextGuard, next: [&mut ContextGuard; 2], now: u64);
    /// Folds in the count of `event`, if that is on this PMU.
    fn fold(&mut self, here: Here<'_>, event: &Event);
    /// Returns whether the PMU had a cause for the interrupt.
    fn interrupt(&mut self, here: Here<'_>, regs: Option<&P::Regs>) -> bool;
    fn after_debug_exception(&mut self);
}

/// `IS_CORE` marks the PMU of the CPU's core.
pub(crate) struct CpuPmu<M: Pmu, const IS_CORE: bool> {
    typed: TypedPmu<M>,
    state: M::State,
    /// What is on the hardware.
    live: Box<Assignment<M>>,
    /// Where the next assignment is built. Between changes it is empty.
    spare: Box<Assignment<M>>,
    /// Changes whenever the CPU's own running groups do, since tasks' assignments include those.
    stamp: u64,
}

impl<M: Pmu, const IS_CORE: bool> CpuPmu<M, IS_CORE> {
    pub fn new(typed: TypedPmu<M>, state: M::State) -> Self {
        Self { typed, state, live: Box::default(), spare: Box::default(), stamp: 1 }
    }

    #[inline(always)]
    fn slot(&self) -> usize {
        if IS_CORE { 0 } else { self.typed.kind().slot }
    }

    /// Fills the spare assignment.
    #[inline(always)]
    fn choose<P: Platform>(&mut self, here: Here<'_>, [own, task]: [&mut ContextGuard; 2], now: u64) {
        let changed = choose::<P, M>(&self.typed, self.slot(), &mut self.spare, here.on(), [own, task], now);
        self.stamp += u64::from(changed || own.has_changed(self.slot()));
        (self.spare.owner, self.spare.stamp) = (task.context().tid, self.stamp);
    }

    /// Puts the spare assignment on the hardware. The one that it replaces becomes the spare. If any event
    /// is `mapped`, this rewrites the user pages of those that may have moved.
    #[inline(always)]
    fn commit<P: Platform>(&mut self, here: Here<'_>, mapped: bool) {
        mem::swap(&mut self.live, &mut self.spare);
        let (old, new) = (&self.spare, &self.live);
        if !old.events().is_empty() || !new.events().is_empty() {
            let sink = &mut SampleSink::<P> { here, events: old.events(), regs: None };
            self.typed.pmu.commit(&mut self.state, old.schedule(), new.schedule(), sink);
        }
        if mapped {
            old.events().iter().chain(new.events()).for_each(|event| event.refresh_page::<P>(here.on()));
        }
    }
}

impl<P: Platform, M: Pmu, const IS_CORE: bool> Driver<P> for CpuPmu<M, IS_CORE> {
    fn kind(&self) -> &'static PmuKind {
        self.typed.kind()
    }

    #[inline]
    fn reschedule(&mut self, here: Here<'_>, [own, task]: [&mut ContextGuard; 2], now: u64, rotated: bool) {
        if own.has_changed(self.slot()) || task.has_changed(self.slot()) {
            self.choose::<P>(here, [own, task], now);
            self.commit::<P>(here, !own.mapped.is_empty() || !task.mapped.is_empty());
            if rotated {
                self.spare.events().iter().for_each(|event| event.end_slice(now));
            }
            self.spare.clear(&self.typed);
        }
    }

    fn unload(&mut self, here: Here<'_>) {
        self.commit::<P>(here, true);
        self.spare.clear(&self.typed);
    }

    #[inline]
    fn switch(&mut self, here: Here<'_>, old: &mut ContextGuard, next: [&mut ContextGuard; 2], now: u64) {
        let ([own, next], slot) = (next, self.slot());
        let kept = next.pmus[slot].assignment.take().and_then(|kept| kept.downcast().ok());
        let empty = mem::replace(&mut self.spare, kept.unwrap_or_default());
        if next.has_changed(slot) || self.spare.stamp != self.stamp {
            self.spare.clear(&self.typed);
            self.choose::<P>(here, [own, next], now);
        }
        // The tasks' own pages are rewritten as their clocks stop and start.
        self.commit::<P>(here, !own.mapped.is_empty());
        let replaced = mem::replace(&mut self.spare, empty);
        old.pmus[slot].assignment = Some(replaced);
    }

    #[inline(always)]
    fn fold(&mut self, here: Here<'_>, event: &Event) {
        if let Some(index) = self.live.place_of(event) {
            let sink = &mut SampleSink::<P> { here, events: self.live.events(), regs: None };
            self.typed.pmu.read(&mut self.state, self.live.schedule(), index, sink);
        }
    }

    #[inline(always)]
    fn interrupt(&mut self, here: Here<'_>, regs: Option<&P::Regs>) -> bool {
        let sink = &mut SampleSink::<P> { here, events: self.live.events(), regs };
        self.typed.pmu.interrupt(&mut self.state, self.live.schedule(), sink)
    }

    fn after_debug_exception(&mut self) {
        self.typed.pmu.after_debug_exception(&mut self.state);
    }
}
