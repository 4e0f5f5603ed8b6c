//! One CPU's counters at work: committing a plan, reading, and the performance interrupt.
//!
//! **One way to reprogram.** [`State::settle`] stops the counters, drains PEBS and folds in every count, and
//! [`State::start`] programs a schedule. A commit is the two in a row. The interrupt handler deals only with
//! the usual case, and for anything else (a throttle, a full buffer) commits the live
//! schedule again. So no record outlives the configuration or the owner under which it was written.
//!
//! **Few MSR accesses.** The state mirrors every register that the driver writes, and only differences are
//! written. A counter that is not wanted is stopped by `GLOBAL_CTRL` alone and keeps its select and its
//! value, so a task that comes back to its counters costs one write.
//!
//! **Overflow bits are hints.** A sample is due when an event's own count says so. A commit therefore leaves
//! `GLOBAL_STATUS` alone: the interrupt that is on its way clears the bit, and finds nothing due.

use perf::abi::reg;
use perf::pmu::{Sink, Verdict};

use crate::Event;
use crate::config::Config;
use crate::generation::Unmask;
use crate::hardware::Hardware;
use crate::memory::Access;
use crate::pebs::{Buffer, Contents, Delivery, Layout};
use crate::plan::Plan;
use crate::probe::{Capabilities, Shared};
use crate::registers::{Counter, Counters, STATUS_PEBS_BUFFER, msr, select};
use crate::slot::Slot;

/// Events with their plan.
#[derive(Clone, Copy)]
pub struct Live<'a> {
    pub plan: &'a Plan,
    pub events: &'a [&'a Event],
}

impl<'a> Live<'a> {
    /// The event on `counter`, with its index.
    #[inline(always)]
    fn on(self, counter: Counter) -> Option<(usize, &'a Event)> {
        let index = self.plan.event(counter);
        Some((index, self.events.get(index)?))
    }
}

/// What the driver remembers of one CPU's PMU.
#[derive(Debug)]
pub struct State {
    slots: [Slot; 64],
    /// The value of `GLOBAL_CTRL`, outside the driver.
    enabled: u64,
    /// The running counters that interrupt on overflow.
    plain: Counters,
    /// The running counters that write records.
    precise: Counters,
    /// Whether a running counter would count the interrupt handler, or writes records.
    must_stop: bool,
    /// Whether a running event's samples hold other events' counts.
    reads_group: bool,
    unmask: Unmask,
    fixed_control: u64,
    pebs_enable: u64,
    pebs_groups: u64,
    shared: [Option<u64>; 4],
    buffer: Option<Buffer>,
    /// Room for the registers of one record.
    regs: [u64; reg::COUNT],
}

impl State {
    /// The state of a PMU that has just been taken over.
    pub(crate) fn new(found: &Capabilities, buffer: Option<Buffer>) -> Self {
        let mut slots = [Slot::default(); 64];
        for counter in found.counters.iter() {
            slots[counter.index()] = Slot::new(found, counter);
        }
        Self {
            slots,
            enabled: 0,
            plain: Counters::NONE,
            precise: Counters::NONE,
            must_stop: false,
            reads_group: false,
            unmask: found.generation().unmask,
            fixed_control: 0,
            pebs_enable: 0,
            pebs_groups: 0,
            shared: [None; 4],
            buffer,
            regs: [0; reg::COUNT],
        }
    }

    /// Stops the counters, and brings `old` up to date: its records, its counts and the samples it is due.
    #[inline]
    pub(crate) fn settle(&mut self, hardware: &impl Hardware, old: Live<'_>, sink: &mut impl Sink) {
        if self.enabled == 0 {
            return;
        }
        hardware.wrmsr(msr::GLOBAL_CTRL, 0);
        self.enabled = 0;
        let mut due = Counters::NONE;
        for counter in core::mem::take(&mut self.plain).iter() {
            let Some((_, event)) = old.on(counter) else { continue };
            self.slots[counter.index()].fold(hardware, event);
            if event.period() != 0 && event.left() <= 0 {
                due.0 |= counter.bit();
            }
        }
        if !self.precise.is_empty() {
            self.settle_precise(hardware, old, sink);
        }
        // Whatever the sink stops, `start` leaves off.
        for counter in due.iter() {
            _ = sink.overflow(old.plan.event(counter));
        }
    }

    #[inline(never)]
    fn settle_precise(&mut self, hardware: &impl Hardware, old: Live<'_>, sink: &mut impl Sink) {
        self.drain(hardware, old, sink);
        // An overflow only arms PEBS, and the next event writes the record. That may be another owner's.
        let overflowed = |counter: &Counter| self.slots[counter.index()].value >= 0;
        let armed: u64 = self.precise.iter().filter(overflowed).map(Counter::bit).sum();
        if armed != 0 {
            write_changed(hardware, msr::PEBS_ENABLE, &mut self.pebs_enable, 0);
            hardware.wrmsr(msr::GLOBAL_STATUS_RESET, armed);
        }
        self.precise = Counters::NONE;
    }

    /// Programs `new` on counters that are settled, and starts them.
    #[inline]
    pub(crate) fn start(&mut self, hardware: &impl Hardware, found: &Capabilities, new: Live<'_>) {
        (self.enabled, self.precise) = (0, Counters::NONE);
        (self.must_stop, self.reads_group) = (false, false);
        let fixed_control = self.fixed_control;
        for (event, counter) in new.events.iter().zip(new.plan.counters()) {
            if event.is_stopped() {
                continue;
            }
            let (config, slot) = (event.config(), &mut self.slots[counter.index()]);
            slot.load(hardware, event);
            self.enabled |= slot.bit;
            self.must_stop |= config.counts_driver;
            self.reads_group |= event.reads_group();
            if config.precise.is_none() {
                event.loaded(slot.rdpmc + 1, slot.value);
            } else {
                self.precise.0 |= slot.bit;
            }
            if slot.control != config.control[usize::from(counter.is_fixed())] || config.parameter.is_some() {
                self.select(hardware, found, new.plan, *counter, config);
            }
        }
        self.plain = Counters(self.enabled) - self.precise;
        if self.enabled == 0 {
            return;
        }
        if self.fixed_control != fixed_control {
            hardware.wrmsr(msr::FIXED_CTR_CTRL, self.fixed_control);
        }
        if !new.plan.needs.is_empty() {
            self.start_shared(hardware, found, new.plan);
        }
        if self.precise.0 | self.pebs_enable != 0 {
            self.start_precise(hardware, found, new);
        }
        hardware.wrmsr(msr::GLOBAL_CTRL, self.enabled);
    }

    /// Tells `counter` what to count. Fixed counters share one register, which the caller writes.
    #[inline(never)]
    fn select(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        plan: &Plan,
        counter: Counter,
        config: &Config,
    ) {
        let slot = &mut self.slots[counter.index()];
        let [mut control, fixed] = config.control;
        if counter.is_fixed() {
            let shift = 4 * counter.number();
            self.fixed_control ^= (core::mem::replace(&mut slot.control, fixed) ^ fixed) << shift;
            return;
        }
        if let Some((Shared::Offcore0, value)) = config.parameter
            && plan.needs.value(Shared::Offcore0 as usize) != Some(value)
            && let [_, twin] = found.generation().offcore.codes
        {
            control = control & !select::CODE | u64::from(*twin);
        }
        write_changed(hardware, slot.select_msr, &mut slot.control, control);
    }

    #[inline(never)]
    fn start_shared(&mut self, hardware: &impl Hardware, found: &Capabilities, plan: &Plan) {
        for (index, (msr, held)) in Shared::MSRS.into_iter().zip(&mut self.shared).enumerate() {
            if let Some(value) = plan.needs.value(index)
                && held.replace(value) != Some(value)
            {
                hardware.wrmsr(msr, value);
            }
        }
        if let (Some(counter), Some(code)) = (plan.auxiliary(), found.generation().auxiliary) {
            let slot = &mut self.slots[counter.index()];
            let control = u64::from(code) | select::USR | select::OS | select::ENABLE;
            write_changed(hardware, slot.select_msr, &mut slot.control, control);
            // Its count means nothing and is never read, so the next event here must load the counter.
            slot.value = 0;
            self.enabled |= counter.bit();
        }
    }

    #[inline(never)]
    fn start_precise(&mut self, hardware: &impl Hardware, found: &Capabilities, new: Live<'_>) {
        let (Some(buffer), Ok(pebs)) = (&mut self.buffer, found.pebs) else { return };
        let mut layout = Layout { counters: self.precise, ..Layout::default() };
        let mut enable = self.precise.0;
        for counter in self.precise.iter() {
            let Some((_, event)) = new.on(counter) else { continue };
            let Some(wanted) = &event.config().precise else { continue };
            let slot = &mut self.slots[counter.index()];
            // A period that may change must wait for the driver, so the counter is parked far from overflow.
            slot.reload = if wanted.auto_reload { event.period() as i64 } else { slot.longest_leg };
            buffer.set_reload(counter, -slot.reload as u64 & slot.mask);
            layout.groups |= wanted.groups;
            layout.detailed.0 |= if wanted.groups != 0 { counter.bit() } else { 0 };
            layout.urgent |= !wanted.can_wait;
            if pebs.format == 3 && wanted.access == Access::TimedLoad {
                enable |= counter.bit() << 32;
            }
            event.loaded(0, slot.value);
            self.must_stop = true;
        }
        if layout != buffer.layout() {
            buffer.configure(layout);
        }
        if pebs.adaptive && layout.groups != 0 {
            write_changed(hardware, msr::PEBS_DATA_CFG, &mut self.pebs_groups, layout.groups);
        }
        write_changed(hardware, msr::PEBS_ENABLE, &mut self.pebs_enable, enable);
    }

    #[cold]
    #[inline(never)]
    fn recommit(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        live: Live<'_>,
        sink: &mut impl Sink,
    ) {
        self.settle(hardware, live, sink);
        self.start(hardware, found, live);
    }

    /// Brings the count of the event at `index` up to date.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        live: Live<'_>,
        index: usize,
        sink: &mut impl Sink,
    ) {
        let counter = live.plan.counter(index);
        if self.plain.contains(counter)
            && let Some(event) = live.events.get(index)
        {
            self.slots[counter.index()].fold(hardware, event);
        } else if self.precise.contains(counter) {
            // The count of a counter that reloads itself is mostly in its records.
            self.recommit(hardware, found, live, sink);
        }
    }

    /// Serves a PMI, and returns whether there was a cause.
    #[inline(always)]
    pub(crate) fn interrupt(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        live: Live<'_>,
        sink: &mut impl Sink,
    ) -> bool {
        if self.unmask == Unmask::Early {
            hardware.unmask_pmi();
        }
        let stopped = self.must_stop;
        if stopped {
            hardware.wrmsr(msr::GLOBAL_CTRL, 0);
        }
        let status = acknowledge(hardware);
        if self.reads_group || !self.serve(hardware, status, live, sink) {
            self.serve_all(hardware, found, live, sink);
            return status != 0;
        }
        if self.unmask == Unmask::Mid {
            hardware.unmask_pmi();
        }
        if stopped {
            hardware.wrmsr(msr::GLOBAL_CTRL, self.enabled);
        }
        if self.unmask == Unmask::Late {
            hardware.unmask_pmi();
            // The counters ran for a moment with LVTPC masked, and an interrupt raised then is gone.
            if stopped && hardware.rdmsr(msr::GLOBAL_STATUS) & (self.plain.0 | STATUS_PEBS_BUFFER) != 0 {
                acknowledge(hardware);
                self.serve_all(hardware, found, live, sink);
            }
        }
        status != 0
    }

    /// The usual interrupt. Returns false if the counters need more than their next period.
    #[inline(always)]
    fn serve(&mut self, hardware: &impl Hardware, status: u64, live: Live<'_>, sink: &mut impl Sink) -> bool {
        if status & STATUS_PEBS_BUFFER != 0 && !self.drain(hardware, live, sink) {
            return false;
        }
        for counter in (Counters(status) & self.plain).iter() {
            let Some((index, event)) = live.on(counter) else { continue };
            let slot = &mut self.slots[counter.index()];
            slot.fold(hardware, event);
            if event.period() != 0 && event.left() <= 0 && sink.overflow(index) == Verdict::Stop {
                return false;
            }
            slot.load(hardware, event);
            event.loaded(slot.rdpmc + 1, slot.value);
        }
        true
    }

    /// Any other interrupt. It unmasks while the counters are stopped, when no PMI can be missed.
    #[cold]
    #[inline(never)]
    fn serve_all(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        live: Live<'_>,
        sink: &mut impl Sink,
    ) {
        self.settle(hardware, live, sink);
        hardware.unmask_pmi();
        self.start(hardware, found, live);
    }

    /// With the counters stopped: folds in the counts of precise events, then delivers their records.
    /// Returns whether the counters can go on as they are.
    #[inline(never)]
    fn drain(&mut self, hardware: &impl Hardware, live: Live<'_>, sink: &mut impl Sink) -> bool {
        let Some(buffer) = &self.buffer else { return true };
        let Contents { records, full, wild } = buffer.take();
        let mut undisturbed = true;
        for counter in self.precise.iter() {
            let Some((index, event)) = live.on(counter) else { continue };
            let slot = &mut self.slots[counter.index()];
            slot.records = buffer.count(&records, counter) as u32;
            if let Some(missed) = slot.fold_reloading(hardware, event, full) {
                undisturbed = false;
                if missed != 0 {
                    sink.lost(index, missed);
                }
            }
        }
        for counter in self.precise.iter() {
            let Some((index, event)) = live.on(counter) else { continue };
            let Some(wanted) = &event.config().precise else { continue };
            let slot = &mut self.slots[counter.index()];
            let mut delivery =
                Delivery { records: records.clone(), counter, due: slot.records, index, wanted };
            undisturbed &= match buffer.is_simple(wanted) {
                true => delivery.run::<true>(&mut self.regs, sink),
                false => delivery.run::<false>(&mut self.regs, sink),
            };
            let rest = delivery.records;
            // Nothing says whose the unread records were, so the first event is told.
            if (wild || !rest.is_empty()) && self.precise.first() == Some(counter) {
                sink.lost(index, buffer.unread(&rest).max(1));
                undisturbed = false;
            }
            if !wanted.auto_reload && slot.records != 0 {
                slot.load(hardware, event);
            }
        }
        undisturbed
    }
}

/// Reads and clears the causes of an interrupt.
#[inline(always)]
fn acknowledge(hardware: &impl Hardware) -> u64 {
    let status = hardware.rdmsr(msr::GLOBAL_STATUS);
    if status != 0 {
        hardware.wrmsr(msr::GLOBAL_STATUS_RESET, status);
    }
    status
}

#[inline(always)]
fn write_changed(hardware: &impl Hardware, msr: u32, mirror: &mut u64, value: u64) {
    if *mirror != value {
        *mirror = value;
        hardware.wrmsr(msr, value);
    }
}
