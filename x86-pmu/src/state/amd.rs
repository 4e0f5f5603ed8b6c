//! What AMD's counters need at run time and Intel's do not. All of it is reached from steps that a plain commit or
//! interrupt on Intel's skips.
//!
//! **Without PerfMonV2** no register starts or stops all counters, and none says which have overflowed. Each is
//! switched by its own select. The lowest one's select serves as the [gate](State::gate), and the others follow here.
//!
//! **The merge event** lends an odd counter to the even one below it, and holds that one's top 16 bits.
//!
//! **Late NMIs.** An overflow's NMI can come after another NMI, or a commit, has served it. So each overflow that is
//! served excuses one NMI that finds no cause.

use perf::pmu::Sink;

use super::counter::period_has_ended;
use super::{Live, State, write_changed};
use crate::capabilities::Capabilities;
use crate::hardware::Hardware;
use crate::registers::{Counters, amd, select};

/// No more NMIs than a core has counters can be on their way.
const MOST_LATE_NMIS: u32 = 6;

#[derive(Clone, Copy, Debug, Default)]
pub struct Amd {
    /// The counters that their own selects have started.
    selected: Counters,
    /// The counters that have the merge event.
    merged: Counters,
    late_nmis: u32,
}

impl Amd {
    fn expect_nmis(&mut self, overflowed: Counters) {
        self.late_nmis = (self.late_nmis + overflowed.len()).min(MOST_LATE_NMIS);
    }
}

impl State {
    /// Puts the merge event on those of `counters` whose even neighbour is about to run.
    pub(super) fn start_merges(&mut self, hardware: &impl Hardware, counters: Counters) {
        let Some(own) = &mut self.amd else { return };
        own.merged = counters & Counters(self.plain.0 << 1);
        for counter in own.merged.iter() {
            let held = &mut self.counters[counter.index()];
            held.extend_sign(hardware);
            held.control = amd::MERGE | select::ENABLE;
            if self.has_global_control {
                hardware.wrmsr(held.select_msr, held.control);
            }
        }
        self.enabled |= own.merged.0;
        // An overflow clears the top bits, and only a commit writes them.
        (self.has_extras, self.recommits) = (true, true);
    }

    /// Without PerfMonV2: starts every counter but the lowest, and makes that one's select the gate.
    pub(super) fn start_by_selects(&mut self, hardware: &impl Hardware) {
        let Some(own) = &mut self.amd else { return };
        own.selected = self.plain;
        let mut selected = own.selected.iter().map(|counter| &self.counters[counter.index()]);
        let Some(lowest) = selected.next() else { return };
        for held in own.merged.iter().map(|counter| &self.counters[counter.index()]).chain(selected) {
            hardware.wrmsr(held.select_msr, held.control);
        }
        (self.gate, self.enabled, self.has_extras) = (lowest.select_msr, lowest.control, true);
    }

    /// Stops what the gate has not, and folds in what that has counted since. Returns the samples that are now due.
    pub(super) fn settle_amd(&mut self, hardware: &impl Hardware, old: Live<'_>) -> Counters {
        let Some(own) = &mut self.amd else { return Counters::NONE };
        let (selected, merged) = (core::mem::take(&mut own.selected), core::mem::take(&mut own.merged));
        for counter in selected.iter().skip(1) {
            hardware.wrmsr(self.counters[counter.index()].select_msr, 0);
        }
        // Neither half of a pair may be left for the next event on the other.
        for counter in Counters(merged.0 >> 1 | merged.0).iter() {
            let held = &mut self.counters[counter.index()];
            write_changed(hardware, held.select_msr, &mut held.control, 0);
        }
        let (mut due, mut overflowed) = (Counters::NONE, Counters::NONE);
        for (counter, _, event) in old.on(selected) {
            let held = &mut self.counters[counter.index()];
            held.fold(hardware, event);
            due.0 |= if period_has_ended(event) { held.bit } else { 0 };
            overflowed.0 |= if held.value >= 0 { held.bit } else { 0 };
        }
        own.expect_nmis(overflowed);
        due
    }

    /// Serves a PMI, and returns whether it had a cause or was to be expected.
    #[inline(never)]
    pub(super) fn interrupt_amd(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        live: Live<'_>,
        sink: &mut impl Sink,
    ) -> bool {
        // Delivery does not mask LVTPC, but some hypervisors do.
        hardware.unmask_pmi();
        let stopped = self.must_stop && self.has_global_control;
        if stopped {
            hardware.wrmsr(amd::GLOBAL_CTRL, 0);
        }
        let overflowed = self.acknowledge_amd(hardware, found);
        // A counter that would count this handler can be stopped only by a commit, if there is no global control.
        let recommits = self.recommits || self.must_stop && !stopped;
        if overflowed.is_empty()
            || !recommits && self.next_periods::<false>(hardware, overflowed.0, live, sink)
        {
            if stopped {
                hardware.wrmsr(amd::GLOBAL_CTRL, self.enabled);
            }
        } else {
            self.recommit(hardware, found, live.plan, live.events, sink, || {});
        }
        let Some(own) = &mut self.amd else { return false };
        own.expect_nmis(overflowed);
        let is_ours = own.late_nmis != 0;
        own.late_nmis -= u32::from(is_ours && overflowed.is_empty());
        is_ours
    }

    /// The counters that have overflowed. With PerfMonV2, this clears their status.
    fn acknowledge_amd(&self, hardware: &impl Hardware, found: &Capabilities) -> Counters {
        if !self.has_global_control {
            let running = self.plain.iter().map(|counter| &self.counters[counter.index()]);
            return Counters(running.filter(|held| held.has_overflowed(hardware)).map(|held| held.bit).sum());
        }
        // Some microcode sets bits that mean nothing.
        let status = Counters(hardware.rdmsr(amd::GLOBAL_STATUS)) & found.counters;
        if !status.is_empty() {
            hardware.wrmsr(amd::GLOBAL_STATUS_CLEAR, status.0);
        }
        status
    }
}
