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
use crate::generation::Unmask;
use crate::hardware::Hardware;
use crate::memory::Access;
use crate::pebs::{Buffer, Contents, Layout};
use crate::plan::Plan;
use crate::probe::{Capabilities, Shared};
use crate::registers::{Counter, Counters, STATUS_PEBS_BUFFER, msr, select};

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

/// One counter, and what the driver last saw in it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Slot {
    /// The value as last read or written: negative, until the counter overflows.
    value: i64,
    /// All the counter's bits.
    mask: u64,
    /// The most events that one load of the counter can cover.
    longest_leg: i64,
    /// Its event select, or its bits of `FIXED_CTR_CTRL`.
    control: u64,
    /// How far below zero PEBS reloads it.
    reload: i64,
    /// During a drain, how many records it has written.
    records: u32,
    rdpmc: u32,
    count_msr: u32,
    select_msr: u32,
}

impl Slot {
    /// Adds what a counter without PEBS has counted to its event.
    #[inline(always)]
    fn fold(&mut self, hardware: &impl Hardware, event: &Event) {
        let events = hardware.rdpmc(self.rdpmc).wrapping_sub(self.value as u64) & self.mask;
        self.value = self.value.wrapping_add_unsigned(events);
        event.add(events);
    }

    /// Makes the counter overflow at the end of the event's period, or of as much of it as fits.
    #[inline(always)]
    fn load(&mut self, hardware: &impl Hardware, event: &Event) {
        let value = if event.period() != 0 {
            -event.left().max(event.config().min_period).min(self.longest_leg)
        } else if self.value < -(self.longest_leg >> 1) {
            // Any value far from overflow serves an event that only counts.
            return;
        } else {
            -self.longest_leg
        };
        if value != self.value {
            self.value = value;
            hardware.wrmsr(self.count_msr, value as u64 & self.mask);
        }
    }

    /// Adds what a PEBS counter has counted to its event. It has been reloaded once for each record.
    ///
    /// A counter that finds no room for its record is not reloaded, and runs on from zero. Then it needs
    /// loading again, and this returns how many samples it missed.
    #[inline(always)]
    fn fold_reloading(&mut self, hardware: &impl Hardware, event: &Event, full: bool) -> Option<u64> {
        let sign = self.mask / 2 + 1;
        let value = (hardware.rdpmc(self.rdpmc) ^ sign).wrapping_sub(sign) as i64;
        let advance = value - core::mem::replace(&mut self.value, value);
        let mut periods = i64::from(self.records);
        if periods == 0 && advance < 0 {
            // It was reloaded for a record that could not be read.
            periods = 1;
        }
        event.add(periods.wrapping_mul(self.reload).wrapping_add(advance).max(0) as u64);
        let period = event.period();
        let stuck = value >= 0 && (full || value > self.reload) && (advance != 0 || periods != 0);
        let missed = stuck.then(|| (value as u64).div_ceil(period.max(1)));
        let ended = (periods as u64 + missed.unwrap_or(0)).wrapping_mul(period);
        event.set_left(event.left().wrapping_add_unsigned(ended));
        missed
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
            let addresses = found.addresses(counter);
            slots[counter.index()] = Slot {
                mask: (1 << found.width(counter)) - 1,
                longest_leg: found.longest_leg(counter),
                rdpmc: counter.rdpmc_index(),
                count_msr: addresses.count,
                select_msr: addresses.select,
                ..Slot::default()
            };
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
        (self.must_stop, self.reads_group) = (false, false);
        let mut fixed_control = self.fixed_control;
        let (mut plain, mut precise) = (Counters::NONE, Counters::NONE);
        for (index, event) in new.events.iter().enumerate().filter(|(_, event)| !event.is_stopped()) {
            let (counter, config) = (new.plan.counter(index), event.config());
            let slot = &mut self.slots[counter.index()];
            slot.load(hardware, event);
            let mut control = config.control[usize::from(counter.is_fixed())];
            if let Some((Shared::Offcore0, value)) = config.parameter {
                control = offcore_select(found, new.plan, control, value);
            }
            if slot.control != control && counter.is_fixed() {
                let shift = 4 * counter.number();
                fixed_control = fixed_control & !(slot.control << shift) | control << shift;
                slot.control = control;
            }
            write_changed(hardware, slot.select_msr, &mut slot.control, control);
            self.must_stop |= config.counts_driver;
            self.reads_group |= event.reads_group();
            if config.precise.is_none() {
                plain.0 |= counter.bit();
                event.loaded(slot.rdpmc + 1, slot.value);
            } else {
                precise.0 |= counter.bit();
                event.loaded(0, slot.value);
            }
        }
        (self.plain, self.precise, self.enabled) = (plain, precise, (plain | precise).0);
        if self.enabled == 0 {
            return;
        }
        write_changed(hardware, msr::FIXED_CTR_CTRL, &mut self.fixed_control, fixed_control);
        if !new.plan.needs.is_empty() {
            self.start_shared(hardware, found, new.plan);
        }
        if precise.0 | self.pebs_enable != 0 {
            self.start_precise(hardware, found, new);
        }
        hardware.wrmsr(msr::GLOBAL_CTRL, self.enabled);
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
            let (mut rest, mut left) = (records.clone(), slot.records);
            while let Some(record) = rest.next_for(counter) {
                left = left.wrapping_sub(1);
                let sample = buffer.sample(record, wanted, &mut self.regs);
                undisturbed &= sink.record(index, &sample, left == 0) == Verdict::Continue;
            }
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

/// `control` with the code of whichever twin reads the offcore register that holds `value`.
#[cold]
fn offcore_select(found: &Capabilities, plan: &Plan, control: u64, value: u64) -> u64 {
    let twin = usize::from(plan.needs.value(Shared::Offcore0 as usize) != Some(value));
    found
        .generation()
        .offcore
        .codes
        .get(twin)
        .map_or(control, |&code| control & !select::CODE | u64::from(code))
}
