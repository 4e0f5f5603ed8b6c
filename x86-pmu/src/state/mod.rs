//! One CPU's counters at work: committing a plan, reading, and the performance interrupt.
//!
//! **One way to reprogram.** [`State::settle`] stops the counters, drains PEBS and folds in every count. It
//! alone gives a [`Settled`](settle::Settled), and only that can start a schedule. A commit is the two in a
//! row. So no record outlives the configuration or the owner under which it was written. Branch records and
//! top-down metrics stop and start in the same two steps.
//!
//! **Few MSR accesses.** The state mirrors every register that the driver writes, and only differences are
//! written. A counter that is not wanted is stopped by `GLOBAL_CTRL` alone and keeps its select and its
//! value, so a task that comes back to its counters costs one write.
//!
//! **Overflow bits are hints.** A sample is due when an event's own count says so. A commit therefore leaves
//! `GLOBAL_STATUS` alone: the interrupt that is on its way clears the bit, and finds nothing due.

mod amd;
mod branches;
mod counter;
mod drain;
mod interrupt;
mod misuse;
mod settle;
mod start;
mod topdown;

use alloc::boxed::Box;
use core::iter::{self, Once};

use perf::abi::reg;
use perf::pmu::Sink;

use crate::Event;
use crate::branches::Recorder;
use crate::capabilities::Capabilities;
use crate::generation::Unmask;
use crate::hardware::Hardware;
use crate::pebs::{DebugStore, architectural::Buffer};
use crate::plan::Plan;
use crate::registers::{Counter, Counters};
use counter::CounterState;

/// A counter, the place of its event in the schedule, and that event.
type Placed<'a> = (Counter, usize, &'a Event);

/// Events with their plan.
#[derive(Clone, Copy)]
pub struct Live<'a> {
    pub plan: &'a Plan,
    pub events: &'a [&'a Event],
}

// A function that is not inlined takes the two parts, which travel in registers. Otherwise its caller would store a
// whole one, even where the call is seldom made.
impl<'a> Live<'a> {
    /// The events on `counters`.
    fn on(self, counters: Counters) -> impl Iterator<Item = Placed<'a>> + Clone {
        counters.iter().filter_map(move |counter| {
            let index = self.plan.event(counter);
            Some((counter, index, *self.events.get(index)?))
        })
    }

    /// The same, if that is just one. It usually is among precise counters, and then nothing need be kept for a loop.
    #[inline(always)]
    fn only(self, counters: Counters) -> Option<Once<Placed<'a>>> {
        let counter = counters.first().filter(|_| counters.0 & (counters.0 - 1) == 0)?;
        let index = self.plan.event(counter);
        Some(iter::once((counter, index, *self.events.get(index)?)))
    }
}

/// What the interrupt handler does first. One test serves all the exceptions, so they cost the others nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Prologue {
    None,
    Unmask,
    /// Some counter writes records, which the handler for plain counters need not think of.
    Precise,
    /// Another handler serves it: AMD's, or the one that keeps the status until the samples are taken.
    Divert,
}

/// What the driver remembers of one CPU's PMU.
#[derive(Debug)]
pub struct State {
    counters: [CounterState; Counter::LIMIT],
    /// The register that a commit writes first to stop, and last to start: the global control, if there is one.
    gate: u32,
    has_global_control: bool,
    /// Its value, outside the driver.
    enabled: u64,
    /// The running counters that interrupt on overflow.
    plain: Counters,
    /// The running counters that write records.
    precise: Counters,
    /// The running top-down metrics, with their fixed counter 3.
    metrics: Counters,
    /// Whether anything runs but plain counters, so that settling takes more than folding those.
    has_extras: bool,
    /// Not zero if the next start has more to do even without a precise event: to switch records off, or to do without
    /// a global control. It is a word, so that one test serves it and `precise`.
    has_chores: u64,
    prologue: Prologue,
    /// That of plain counters.
    usual_prologue: Prologue,
    /// Whether a running counter would count the interrupt handler, or writes records.
    must_stop: bool,
    /// Whether each interrupt needs a commit: a sample holds other events' counts, or metrics run.
    recommits: bool,
    /// See [`Writers::retunes`](crate::pebs::Writers::retunes).
    retunes: bool,
    unmask: Unmask,
    fixed_control: u64,
    pebs_enable: u64,
    pebs_groups: u64,
    shared: [Option<u64>; 4],
    /// A CPU with PEBS has one of these two.
    store: Option<DebugStore>,
    buffer: Option<Box<Buffer>>,
    amd: Option<amd::Amd>,
    recorder: Option<Recorder>,
    /// Set while the live schedule is committed again, with no gap in its branch records.
    keeps_branches: bool,
    /// Room for the registers of one record.
    regs: [u64; reg::COUNT],
}

impl State {
    /// The state of a PMU that has just been taken over.
    pub(crate) fn new(
        found: &Capabilities,
        store: Option<DebugStore>,
        buffer: Option<Box<Buffer>>,
        recorder: Option<Recorder>,
    ) -> Self {
        let mut counters = [CounterState::inert(); Counter::LIMIT];
        for counter in found.counters.iter() {
            counters[counter.index()] = CounterState::new(found, counter);
        }
        let prologue = match found.generation().unmask {
            _ if found.is_amd() => Prologue::Divert,
            Unmask::Early => Prologue::Unmask,
            _ => Prologue::None,
        };
        Self {
            counters,
            gate: found.global_control().unwrap_or(0),
            has_global_control: found.global_control().is_some(),
            enabled: 0,
            plain: Counters::NONE,
            precise: Counters::NONE,
            must_stop: false,
            recommits: false,
            retunes: false,
            metrics: Counters::NONE,
            has_extras: false,
            has_chores: found.global_control().is_none().into(),
            prologue,
            usual_prologue: prologue,
            unmask: found.generation().unmask,
            fixed_control: 0,
            pebs_enable: 0,
            pebs_groups: 0,
            shared: [None; 4],
            store,
            buffer,
            amd: found.is_amd().then(amd::Amd::default),
            recorder,
            keeps_branches: false,
            regs: [0; reg::COUNT],
        }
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
        let held = &mut self.counters[counter.index()];
        if self.plain.0 & held.bit != 0
            && let Some(event) = live.events.get(index)
        {
            held.fold(hardware, event);
            return;
        }
        core::hint::cold_path();
        if self.precise.contains(counter)
            || self.metrics.contains(counter) && hardware.rdpmc(Counter::SLOTS.rdpmc_index()) != 0
        {
            // The count of a counter that reloads itself is mostly in its records, and metrics are read all at once.
            self.recommit(hardware, found, live.plan, live.events, sink, || {});
        }
    }

    /// Something has been started that both settling and the interrupt handler must know of.
    fn note_extras(&mut self) {
        (self.has_extras, self.prologue) = (true, Prologue::Divert);
    }

    /// Commits the live schedule again, and calls `meanwhile` while no counter runs.
    #[cold]
    #[inline(never)]
    fn recommit(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        plan: &Plan,
        events: &[&Event],
        sink: &mut impl Sink,
        meanwhile: impl FnOnce(),
    ) {
        let live = Live { plan, events };
        self.keeps_branches = self.records_branches();
        let settled = self.settle(hardware, live, sink);
        meanwhile();
        settled.start(hardware, found, live);
        self.keeps_branches = false;
    }
}

fn write_changed(hardware: &impl Hardware, msr: u32, mirror: &mut u64, value: u64) {
    if *mirror != value {
        *mirror = value;
        hardware.wrmsr(msr, value);
    }
}
