//! The first half of a commit, and the proof that it has happened.

use perf::pmu::Sink;

use super::counter::period_has_ended;
use super::{Live, State, write_changed};
use crate::Event;
use crate::hardware::Hardware;
use crate::plan::Plan;
use crate::registers::{Counter, Counters, msr};

/// A PMU on which no counter runs, no record waits and no count is left to fold in.
///
/// Its field is private to this file, so only [`State::settle`] makes one. It borrows the state until it is
/// used up, so it cannot go stale.
#[must_use = "the counters stay stopped until it is started"]
pub struct Settled<'a>(&'a mut State);

impl<'a> Settled<'a> {
    pub(super) fn into_state(self) -> &'a mut State {
        self.0
    }
}

impl State {
    /// Stops the counters, and brings `old` up to date: its records, its counts and the samples it is due.
    #[inline(always)]
    pub(crate) fn settle(
        &mut self,
        hardware: &impl Hardware,
        old: Live<'_>,
        sink: &mut impl Sink,
    ) -> Settled<'_> {
        if self.enabled == 0 {
            return Settled(self);
        }
        hardware.wrmsr(self.gate, 0);
        self.enabled = 0;
        let mut due = Counters::NONE;
        for (counter, _, event) in old.on(core::mem::take(&mut self.plain)) {
            self.counters[counter.index()].fold(hardware, event);
            if period_has_ended(event) {
                due.0 |= counter.bit();
            }
        }
        if self.has_extras {
            due = self.settle_extras(hardware, old.plan, old.events, due, sink);
        }
        // Whatever the sink stops, `start` leaves off.
        for counter in due.iter() {
            core::hint::cold_path();
            _ = sink.overflow(old.plan.event(counter));
        }
        Settled(self)
    }

    /// Returns those of the `due` samples that are still to be taken.
    #[cold]
    fn settle_extras(
        &mut self,
        hardware: &impl Hardware,
        plan: &Plan,
        events: &[&Event],
        due: Counters,
        sink: &mut impl Sink,
    ) -> Counters {
        let old = Live { plan, events };
        (self.has_extras, self.prologue) = (false, self.usual_prologue);
        if self.amd.is_some() {
            return due | self.settle_amd(hardware, old);
        }
        if !self.metrics.is_empty() {
            self.fold_metrics(hardware, old);
        }
        let Some(recorder) = self.recorder.as_mut().filter(|recorder| recorder.is_running()) else {
            if !self.precise.is_empty() {
                self.settle_pebs::<false>(hardware, old, sink);
            }
            return due;
        };
        recorder.stop(hardware);
        if !self.precise.is_empty() {
            self.settle_pebs::<true>(hardware, old, sink);
        }
        for (_, index, event) in old.on(due) {
            _ = self.overflow::<true>(hardware, index, event, sink);
        }
        Counters::NONE
    }

    fn settle_pebs<const BRANCHES: bool>(
        &mut self,
        hardware: &impl Hardware,
        old: Live<'_>,
        sink: &mut impl Sink,
    ) {
        self.drain::<BRANCHES>(hardware, old.plan, old.events, sink);
        // An overflow only arms PEBS, and the next event writes the record. That may be another owner's.
        let precise = core::mem::take(&mut self.precise);
        let overflowed = |counter: &Counter| self.counters[counter.index()].value >= 0;
        let armed: u64 = precise.iter().filter(overflowed).map(Counter::bit).sum();
        if armed != 0 {
            match &mut self.buffer {
                Some(buffer) => buffer.disable(hardware, Counters(armed)),
                None => write_changed(hardware, msr::PEBS_ENABLE, &mut self.pebs_enable, 0),
            }
            hardware.wrmsr(msr::GLOBAL_STATUS_RESET, armed);
        }
    }
}
