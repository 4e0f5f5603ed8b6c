//! The second half of a commit: writing what differs, and starting the counters.

use super::settle::Settled;
use super::{Live, Prologue, State, write_changed};
use crate::Event;
use crate::capabilities::{Capabilities, SharedMsr};
use crate::config::Config;
use crate::hardware::Hardware;
use crate::memory::Access;
use crate::pebs::{Writers, architectural};
use crate::plan::Plan;
use crate::registers::{Counter, Counters, msr, select};

impl Settled<'_> {
    /// Programs `new`, and starts those of its events that are not stopped.
    #[inline(always)]
    pub fn start(self, hardware: &impl Hardware, found: &Capabilities, new: Live<'_>) {
        let state = self.into_state();
        let (mut must_stop, mut recommits, mut plain) = (false, false, Counters::NONE);
        let fixed_control = state.fixed_control;
        for (&event, &counter) in new.events.iter().zip(new.plan.counters()) {
            if event.is_stopped() {
                core::hint::cold_path();
                continue;
            }
            let (config, held) = (event.config(), &mut state.counters[counter.index()]);
            held.load(hardware, event);
            must_stop |= config.stops_for_interrupt;
            recommits |= event.reads_group();
            if config.pebs.is_none() {
                held.publish(event);
                plain.0 |= held.bit;
            } else {
                state.precise.0 |= held.bit;
            }
            if held.control != config.control(counter) || config.parameter.is_some() {
                state.select(hardware, found, new.plan, counter, config);
            }
        }
        (state.must_stop, state.recommits, state.plain) = (must_stop, recommits, plain);
        state.enabled = (state.plain | state.precise).0;
        if state.enabled == 0 {
            return;
        }
        if state.fixed_control != fixed_control {
            hardware.wrmsr(msr::FIXED_CTR_CTRL, state.fixed_control);
        }
        if !new.plan.needs.is_empty() {
            state.program_shared(hardware, found, new.plan, new.events);
        }
        if state.precise.0 | state.has_chores != 0 {
            state.program_pebs(hardware, new.plan, new.events);
        }
        hardware.wrmsr(state.gate, state.enabled);
    }
}

/// An offcore event whose `value` the plan has put in the second MSR takes that one's event code.
#[cold]
#[inline(never)]
fn offcore_control(found: &Capabilities, plan: &Plan, control: u64, value: u64) -> u64 {
    match found.generation().offcore.codes {
        [_, twin] if plan.needs.value(SharedMsr::Offcore0 as usize) != Some(value) => {
            control & !select::CODE | u64::from(*twin)
        }
        _ => control,
    }
}

impl State {
    /// Tells `counter` what to count. Fixed counters share one register, which the caller writes.
    #[inline(always)]
    fn select(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        plan: &Plan,
        counter: Counter,
        config: &Config,
    ) {
        let (held, mut control) = (&mut self.counters[counter.index()], config.control(counter));
        if counter.is_fixed() {
            core::hint::cold_path();
            let shift = 4 * counter.number();
            self.fixed_control ^= (core::mem::replace(&mut held.control, control) ^ control) << shift;
            return;
        }
        if let Some((SharedMsr::Offcore0, value)) = config.parameter {
            control = offcore_control(found, plan, control, value);
        }
        if self.has_global_control {
            write_changed(hardware, held.select_msr, &mut held.control, control);
        } else {
            // Writing it would start the counter.
            held.control = control;
        }
    }

    /// Writes the shared MSRs, and starts the metrics, the branch records, and the auxiliary and merge events.
    #[cold]
    fn program_shared(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        plan: &Plan,
        events: &[&Event],
    ) {
        let new = Live { plan, events };
        if self.amd.is_some() {
            return self.start_merges(hardware, plan.needs.merges());
        }
        if plan.needs.has_metrics() {
            self.start_metrics(hardware, new);
        }
        if let Some(control) = plan.needs.branch_filter() {
            self.start_branches(hardware, new, control);
        }
        for (index, (msr, held)) in SharedMsr::ADDRESSES.into_iter().zip(&mut self.shared).enumerate() {
            if let Some(value) = plan.needs.value(index)
                && held.replace(value) != Some(value)
            {
                hardware.wrmsr(msr, value);
            }
        }
        if let (Some(counter), Some(code)) = (plan.auxiliary(), found.generation().auxiliary) {
            let held = &mut self.counters[counter.index()];
            let control = u64::from(code) | select::USR | select::OS | select::ENABLE;
            write_changed(hardware, held.select_msr, &mut held.control, control);
            // Its count means nothing and is never read, so the next event here must load the counter.
            held.value = 0;
            self.enabled |= counter.bit();
        }
    }

    #[inline(never)]
    pub(super) fn program_pebs(&mut self, hardware: &impl Hardware, plan: &Plan, events: &[&Event]) {
        let new = Live { plan, events };
        if !self.precise.is_empty() {
            self.has_extras = true;
            self.prologue = self.prologue.max(Prologue::Precise);
        }
        let Some(store) = &mut self.store else {
            return self.program_without_debug_store(hardware, plan, events);
        };
        let mut writers = Writers { counters: self.precise, ..Writers::default() };
        let (mut enable, pebs) = (self.precise.0, store.pebs);
        self.has_chores = enable;
        for (counter, _, event) in new.on(self.precise) {
            let Some(wanted) = &event.config().pebs else { continue };
            let held = &mut self.counters[counter.index()];
            writers.add(counter, wanted, held.begin_reloading(event, wanted, held.max_period));
            store.set_reload(counter, -held.reload as u64 & held.mask);
            if pebs.format == 3 && wanted.access == Access::TimedLoad {
                enable |= counter.bit() << 32;
            }
        }
        self.retunes = writers.retunes;
        store.configure(writers);
        if pebs.adaptive && writers.groups != 0 {
            write_changed(hardware, msr::PEBS_DATA_CFG, &mut self.pebs_groups, writers.groups);
        }
        write_changed(hardware, msr::PEBS_ENABLE, &mut self.pebs_enable, enable);
    }

    /// Programs architectural PEBS. Where there is none either, the chore is AMD's.
    #[inline(never)]
    fn program_without_debug_store(&mut self, hardware: &impl Hardware, plan: &Plan, events: &[&Event]) {
        let new = Live { plan, events };
        let Some(buffer) = &mut self.buffer else { return self.start_by_selects(hardware) };
        let mut writers = Writers { counters: self.precise, ..Writers::default() };
        self.has_chores = self.precise.0;
        for (counter, _, event) in new.on(self.precise) {
            let Some(wanted) = &event.config().pebs else { continue };
            let held = &mut self.counters[counter.index()];
            writers.add(counter, wanted, held.begin_reloading(event, wanted, architectural::MAX_PERIOD));
            buffer.enable(hardware, counter, wanted.groups, held.reload);
        }
        self.retunes = writers.retunes;
        buffer.configure(hardware, writers);
    }
}
