//! The counters: what runs, how it counts, and when it interrupts.
//!
//! Register writes (`msr`) only store what software wrote. [`Pmu::rewire`] then derives from all of them which
//! counters run and what they see, so counting never decodes a register.

use std::cell::Cell;

use crate::catalog::{self, CYCLES, EXACT, Extra, Fidelity, KINDS, SLOTS};
use crate::event::{Signal, bits};
use crate::interrupts::Line;
use crate::kvm::{Backing, Host};
use crate::lbr::Lbr;
use crate::metrics::Metrics;
use crate::profile::{Core, FIXED, Shape};
use crate::silicon::Silicon;
use crate::timing::Design;
use crate::{Event, Machine, Options, Profile, Ring, Tally, Violation, amd, placement};

pub(crate) const COUNTER_MASK: u64 = (1 << 48) - 1;
pub(crate) const SLOTS_COUNTER: usize = FIXED + 3;

/// Bits of IA32_PERFEVTSELx. A fixed counter's control field is translated into the same bits.
pub(crate) mod select {
    pub const USR: u64 = 1 << 16;
    pub const OS: u64 = 1 << 17;
    pub const INT: u64 = 1 << 20;
    pub const ANY_THREAD: u64 = 1 << 21;
    pub const EN: u64 = 1 << 22;
    pub const ADAPTIVE: u64 = 1 << 34;
}

/// Bits of IA32_PERF_GLOBAL_STATUS and IA32_PERF_GLOBAL_CTRL that are not counters.
pub(crate) mod global {
    pub const METRICS: u64 = 1 << 48;
    pub const FROZEN: u64 = 1 << 59;
    pub const BUFFER_THRESHOLD: u64 = 1 << 62;
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counter {
    pub value: u64,
    pub select: u64,
    pub signal: Signal,
    /// It has overflowed with PEBS on, and its next event writes a record.
    pub armed: bool,
    /// CFG_C, for architectural PEBS.
    pub pebs_configuration: u64,
}

/// The PMU of one logical CPU.
#[derive(Clone, Debug)]
pub struct Pmu {
    pub(crate) shape: Shape,
    pub(crate) options: Options,
    pub(crate) counters: [Counter; FIXED + 7],
    pub(crate) fixed_control: u64,
    pub(crate) control: u64,
    pub(crate) status: u64,
    pub(crate) pebs_enable: u64,
    pub(crate) pebs_data: u64,
    pub(crate) ds_area: u64,
    pub(crate) pebs_base: u64,
    pub(crate) pebs_index: u64,
    pub(crate) extra: Extra,
    pub(crate) debug_control: u64,
    pub(crate) misc_enable: u64,
    pub(crate) metrics: Metrics,
    pub(crate) lbr: Option<Lbr>,
    /// The counters that run in each ring.
    running: [u64; 2],
    /// The counters that stand still however they are programmed.
    pub(crate) still: u64,
    host: Host,
    ring: Ring,
    pub(crate) line: Line,
    pub(crate) silicon: Option<Silicon>,
    violations: Vec<Violation>,
    totals: [Tally; 2],
    pub(crate) accesses: Cell<u64>,
    pub(crate) pmis: u64,
    pub(crate) smis: u64,
    /// Those that were counted as an instruction, in each ring.
    pub(crate) interrupts: [u64; 2],
    pub(crate) records: u64,
    pub(crate) overflows: u64,
}

impl Pmu {
    /// The PMU of CPU number `cpu`, as after reset. Events count as ring 3 until [`Pmu::set_ring`].
    pub fn new(profile: Profile, cpu: usize, options: &Options) -> Pmu {
        let shape = Shape::new(profile, cpu, options);
        let mut pmu = Pmu {
            shape,
            options: options.clone(),
            counters: [Counter::default(); FIXED + 7],
            fixed_control: 0,
            control: shape.general(),
            status: 0,
            pebs_enable: 0,
            pebs_data: 0,
            ds_area: 0,
            pebs_base: 0,
            pebs_index: 0,
            extra: Extra::default(),
            debug_control: 0,
            misc_enable: crate::msr::misc_enable_at_reset(&shape),
            metrics: Metrics::default(),
            lbr: shape.lbr.map(Lbr::new),
            running: [0; 2],
            still: options.broken,
            host: Host::default(),
            ring: Ring::User,
            line: Line::default(),
            silicon: options.silicon.then(|| Silicon::new(options.seed.unwrap_or(1), cpu)),
            violations: Vec::new(),
            totals: [Tally::default(); 2],
            accesses: Cell::new(0),
            pmis: 0,
            smis: 0,
            interrupts: [0; 2],
            records: 0,
            overflows: 0,
        };
        if options.firmware {
            let branches = if shape.core.is_amd() { 0x00C2 } else { 0x00C4 };
            pmu.counters[0].select = select::EN | select::INT | select::OS | select::USR | branches;
            pmu.counters[0].value = COUNTER_MASK - 1_000_000;
            pmu.set_fixed_control(if shape.has(FIXED) { 0b1011 } else { 0 });
            (pmu.control, pmu.status) = (shape.counters, 1);
            pmu.switch_lbr(true);
        }
        pmu.rewire();
        pmu
    }

    /// Sets the privilege of the events that follow.
    pub fn set_ring(&mut self, ring: Ring) {
        self.ring = ring;
    }

    /// The privilege at which events count.
    pub fn ring(&self) -> Ring {
        self.ring
    }

    /// Lets `event` happen `times` times in a row. The time taken grows with the overflows, not with `times`.
    pub fn count(&mut self, event: Event, times: u64, machine: &mut impl Machine) {
        self.totals[self.ring as usize][event] += times;
        self.explain_slots(|signal| if signal.has(event) { times } else { 0 });
        self.in_turn(times, |counter| counter.signal.has(event), machine);
        self.pass_instructions(if event == Event::Instructions { times } else { 0 });
    }

    /// Like [`Pmu::count`], for the counters that select `code` (`0xUUEE`), be it modelled or not.
    /// Fixed counters answer to their pseudo codes, 0x0100 and up.
    pub fn count_code(&mut self, code: u16, times: u64, machine: &mut impl Machine) {
        self.in_turn(times, |counter| counter.select as u16 == code, machine);
    }

    fn in_turn(&mut self, mut times: u64, sees: impl Fn(&Counter) -> bool, machine: &mut impl Machine) {
        while times > 0 {
            let seeing = bits(self.running_now()).filter(|&counter| sees(&self.counters[counter]));
            let step = seeing.map(|counter| self.headroom_of(counter)).fold(times, u64::min);
            self.advance(|counter| if sees(counter) { step } else { 0 }, machine);
            times -= step;
        }
    }

    /// Lets all the events of `tally` happen at once. A counter writes at most one PEBS record for them.
    pub fn retire(&mut self, tally: &Tally, machine: &mut impl Machine) {
        self.totals[self.ring as usize] += tally;
        self.explain_slots(|signal| signal.sum(tally));
        self.advance(|counter| counter.signal.sum(tally), machine);
        self.pass_instructions(tally[Event::Instructions]);
    }

    fn counts_metrics(&self) -> bool {
        self.control & !self.still & global::METRICS != 0 && self.running_now() >> SLOTS_COUNTER & 1 != 0
    }

    fn explain_slots(&mut self, events: impl Fn(Signal) -> u64) {
        if self.counts_metrics() {
            self.metrics.explain(events);
        }
    }

    pub(crate) fn advance(&mut self, events: impl Fn(&Counter) -> u64, machine: &mut impl Machine) {
        if self.counts_metrics() {
            let counter = &self.counters[SLOTS_COUNTER];
            if let slots @ 1.. = events(counter) {
                self.metrics.pass(counter.value, slots);
            }
        }
        let mut recording = 0;
        for index in bits(self.running_now()) {
            let has_pebs = self.pebs() >> index & 1 != 0;
            let counter = &mut self.counters[index];
            let (events, was_armed) = (events(counter), counter.armed);
            let sum = counter.value + events;
            counter.value = sum & COUNTER_MASK;
            let overflowed = sum > COUNTER_MASK;
            let at_once =
                has_pebs && placement::has_precise_distribution(self.shape.core, index, counter.select);
            counter.armed |= overflowed && has_pebs;
            if events > 0 && counter.armed && (was_armed || at_once || counter.value > 0) {
                counter.armed = false;
                // From here the value is the number of events that came after the recorded one.
                counter.value -= u64::from(was_armed || !at_once).min(counter.value);
                recording |= 1 << index;
            }
            let interrupts = counter.select & select::INT != 0;
            if overflowed && !self.carry(index) {
                self.status |= 1 << index;
                self.overflows += 1;
                if interrupts {
                    self.raise_pmi();
                }
            }
        }
        if recording != 0 {
            self.assist(recording, machine);
        }
    }

    fn headroom_of(&self, index: usize) -> u64 {
        let counter = &self.counters[index];
        if counter.armed { 1 } else { COUNTER_MASK + 1 - counter.value }
    }

    /// Whether a counter that runs, in either ring, could overflow or write a record within this many of its events.
    pub fn may_overflow_within(&self, events: u64) -> bool {
        bits(self.running()).any(|index| self.headroom_of(index) <= events)
    }

    /// The least number of further cycles that could overflow a counter or write a record, if an instruction
    /// takes a cycle or more.
    pub fn headroom(&self) -> u64 {
        self.instruction_headroom().min(self.slot_headroom().div_ceil(self.design().width))
    }

    /// The least number of further instructions or string elements that could do so, other than by taking time.
    pub fn instruction_headroom(&self) -> u64 {
        const RESULTS: Signal = Signal::of(&[Event::SingleResults, Event::DoubleResults]);
        const ACCESSES: Signal = Signal::of(&[Event::Loads, Event::Stores]);
        const ARITHMETIC: Signal = Signal::range(Event::ScalarDouble, Event::Single256);
        let left = |index: usize| match (self.counters[index].signal, self.headroom_of(index)) {
            (signal, _) if signal == Signal::default() || signal.meets(SLOTS.and(CYCLES)) => u64::MAX,
            (signal, events) if signal.has(Event::BusCycles) => {
                (events - 1) * Event::REFERENCE_CYCLES_PER_BUS_CYCLE + 1
            }
            (signal, events) if signal.meets(RESULTS) => events.div_ceil(16),
            (signal, events) if signal.meets(ARITHMETIC) || signal == ACCESSES => events.div_ceil(2),
            (_, events) => events,
        };
        bits(self.running_now()).map(left).min().unwrap_or(u64::MAX)
    }

    /// The least number of further slots whose passing could do so.
    pub fn slot_headroom(&self) -> u64 {
        let left = |index: usize| match (self.counters[index].signal, self.headroom_of(index)) {
            (signal, events) if signal.meets(SLOTS) => events,
            // The current cycle may be all but over.
            (signal, events) if signal.meets(CYCLES) => (events - 1) * self.design().width + 1,
            _ => u64::MAX,
        };
        bits(self.running_now()).map(left).min().unwrap_or(u64::MAX)
    }

    /// The core whose events it counts.
    pub fn design(&self) -> &'static Design {
        Design::of_core(self.shape.core)
    }

    pub(crate) fn running_now(&self) -> u64 {
        self.running[self.ring as usize] & !self.still
    }

    /// The counters that are enabled both locally and globally, in either ring.
    pub(crate) fn running(&self) -> u64 {
        self.running[0] | self.running[1]
    }

    /// The counters that have PEBS enabled. On older cores the upper half of the register means other things.
    pub(crate) fn pebs(&self) -> u64 {
        let on_all = self.shape.baseline || self.shape.has_architectural_pebs;
        self.pebs_enable & if on_all { self.shape.counters } else { self.shape.general() }
    }

    /// Whether some counter counts the instructions of ring 3.
    pub fn counts_user_instructions(&self) -> bool {
        let running = self.running[Ring::User as usize] & !self.still;
        bits(running).any(|index| self.counters[index].signal == Signal::of(&[Event::Instructions]))
    }

    /// Whether a running counter writes PEBS records, which need to know the very instruction.
    pub fn writes_records(&self) -> bool {
        self.running() & self.pebs() != 0
    }

    /// Whether a running counter's records hold more than can be worked out after their instruction's block.
    pub fn needs_stepping(&self) -> bool {
        self.writes_records() && self.records_registers()
    }

    /// Whether a running counter needs [`crate::timing::Core::explain`].
    pub fn needs_explanation(&self) -> bool {
        const REASONS: Signal = Signal::range(Event::WrongPathSlots, Event::TwoUopCycles)
            .and(Signal::of(&[Event::CodeMissCycles]));
        let has_metrics = self.control & global::METRICS != 0 && self.running() >> SLOTS_COUNTER & 1 != 0;
        let needs = |index: usize| match self.counters[index].signal {
            signal if signal.meets(SLOTS.and(CYCLES)) => signal.meets(REASONS),
            signal => signal.has(Event::FillBufferHits) || self.pebs() >> index & 1 != 0,
        };
        has_metrics || self.records_branches() || bits(self.running()).any(needs)
    }

    /// Whether a running counter tells kinds of branch or of arithmetic apart, as [`crate::timing::Op::count`] does.
    pub fn needs_kinds(&self) -> bool {
        bits(self.running()).any(|index| self.counters[index].signal.meets(KINDS))
    }

    /// Whether a running counter counts a simulated event, or records the data source of accesses; or whether
    /// branches are recorded, with their mispredicts and cycles.
    pub fn needs_simulation(&self) -> bool {
        const FREE: Signal =
            Signal::of(&[Event::Instructions, Event::Branches, Event::ReferenceCycles, Event::BusCycles])
                .and(Signal::range(Event::NotTaken, Event::DoubleResults));
        self.records_branches()
            || bits(self.running()).any(|index| {
                let (signal, has_pebs) = (self.counters[index].signal, self.pebs() >> index & 1 != 0);
                signal != Signal::default() && !signal.meets(FREE) && (has_pebs || !signal.meets(EXACT))
            })
    }

    pub(crate) fn set_fixed_control(&mut self, control: u64) {
        self.fixed_control = control;
        for number in bits(self.shape.fixed()) {
            let field = control >> (4 * number);
            let meanings = [
                (0, select::OS | select::EN),
                (1, select::USR | select::EN),
                (3, select::INT),
                (32, select::ADAPTIVE),
            ];
            let flags =
                meanings.iter().filter(|(bit, _)| field >> bit & 1 != 0).fold(0, |all, (_, flag)| all | flag);
            self.counters[FIXED + number].select = flags | u64::from(catalog::pseudo_code(number));
        }
    }

    /// Works out what runs, after a change to any register.
    pub(crate) fn rewire(&mut self) {
        let enabled = if self.status & global::FROZEN != 0 { 0 } else { self.control & self.shape.counters };
        self.running = [0; 2];
        for index in bits(enabled) {
            let counter = &mut self.counters[index];
            if counter.select & select::EN != 0
                && !(self.shape.core.is_amd() && amd::is_for_svm(counter.select))
            {
                counter.signal = catalog::signal(self.shape.core, counter.select, &self.extra);
                self.running[Ring::Kernel as usize] |= u64::from(counter.select & select::OS != 0) << index;
                self.running[Ring::User as usize] |= u64::from(counter.select & select::USR != 0) << index;
            }
        }
        if self.shape.under_kvm() {
            let backing = |counter: usize| Backing {
                counter,
                select: self.counters[counter].select,
                has_pebs: self.pebs() >> counter & 1 != 0,
            };
            let enabled = Vec::from_iter(bits(self.running()).map(backing));
            self.still = self.options.broken | self.host.schedule(&enabled, self.options.watchdog);
        }
        for index in bits(self.running() & self.shape.general()) {
            if let Some(violation) = self.misplaced(index) {
                self.violate(violation);
            }
        }
        self.rewire_lbr();
    }

    fn misplaced(&self, counter: usize) -> Option<Violation> {
        let (core, select) = (self.shape.core, self.counters[counter].select);
        let code = select as u16;
        let is_latency = code == catalog::load_latency_code(core);
        if core.is_amd() {
            self.misplaced_on_amd(counter)
        } else if code as u8 == 0 && code != 0 {
            Some(Violation::PseudoCode { counter, code })
        } else if self.shape.under_kvm() {
            None // the host chooses the real counter
        } else if placement::counting(core, select) >> counter & 1 == 0 {
            Some(Violation::WrongCounter { counter, code })
        } else if self.pebs() >> counter & 1 == 0 {
            None
        } else if placement::precise(core, select) >> counter & 1 == 0 {
            Some(Violation::NotPrecise { counter, select })
        } else if is_latency && core == Core::Skylake && self.pebs_enable >> (32 + counter) & 1 == 0 {
            Some(Violation::LoadLatency { counter, problem: "without its enable bit in PEBS_ENABLE" })
        } else if is_latency && self.extra.load_latency < 3 {
            Some(Violation::LoadLatency { counter, problem: "with a threshold below 3" })
        } else {
            None
        }
    }

    pub(crate) fn violate(&mut self, violation: Violation) {
        if !self.violations.contains(&violation) {
            self.violations.push(violation);
        }
    }

    /// The distinct violations since the last call.
    pub fn take_violations(&mut self) -> Vec<Violation> {
        self.metrics.take_violation().into_iter().for_each(|violation| self.violate(violation));
        std::mem::take(&mut self.violations)
    }

    /// Makes the lowest counter that samples by interrupt overflow now, as if the rest of its period had passed.
    /// One that the global control has stopped comes last. Returns false if there is none.
    pub fn force_overflow(&mut self) -> bool {
        let samples = |counter: &Counter| {
            counter.select & (select::EN | select::INT) == select::EN | select::INT
                && counter.value >> 32 == 0xFFFF
        };
        let mut counters = bits(self.shape.counters & self.control).chain(bits(self.shape.counters));
        let Some(index) = counters.find(|&index| samples(&self.counters[index])) else {
            return false;
        };
        self.counters[index].value = 0;
        self.status |= 1 << index;
        self.overflows += 1;
        self.freeze();
        true
    }

    /// Everything that has happened in `ring` since reset, whether or not a counter saw it.
    pub fn total(&self, ring: Ring) -> &Tally {
        &self.totals[ring as usize]
    }

    /// How many `rdmsr`, `wrmsr` and `rdpmc` instructions have reached the PMU.
    pub fn accesses(&self) -> u64 {
        self.accesses.get()
    }

    /// How far this CPU's count of a raw event configuration can be believed.
    pub fn fidelity(&self, config: u64) -> Fidelity {
        catalog::fidelity(self.shape.core, config)
    }
}
