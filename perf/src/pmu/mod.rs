//! What the core asks of a PMU driver: plan, then commit.
//!
//! The core hands over the whole set of events that it wants counted. [`Pmu::plan`] is pure, so a set
//! that does not fit has touched nothing. [`Pmu::commit`] is the only call that reprograms, and the core
//! makes it for every reason alike: enabling, exec, rotation, a context switch, the end of a throttle.
//!
//! The driver is never re-entered. Its per-CPU state comes by `&mut`, and an NMI that lands inside any
//! call is postponed: the core makes the [`Pmu::interrupt`] call itself on its way out. The driver keeps
//! no reference to a counter, since each call brings the [`Schedule`] that is on the hardware.
//!
//! A CPU can have [several PMUs](crate::Perf::add_cpu_with). Each has its own plan, its own commit and its
//! own multiplexing, and every NMI is offered to all of them.

mod counter;
pub(crate) mod info;
pub(crate) mod kind;

use alloc::string::String;

use crate::abi::{Attr, BranchEntry, event_type, reg};
use crate::{ErrorKind, Result};
pub use counter::Counter;
use info::PmuInfo;
pub use kind::MAX_PMUS;

/// The most events that a [`Schedule`] holds.
pub const MAX_COUNTERS: usize = 32;

/// A performance monitoring unit of one CPU.
///
/// The methods without a `State` are pure, and are called from any CPU. The rest are called on the
/// PMU's own CPU with interrupts off, perhaps in an NMI: they must not allocate, lock or panic.
pub trait Pmu: Sized + Send + Sync + 'static {
    /// A validated event. The core never uses the default.
    type Config: Clone + Default + Send + Sync;
    /// An assignment of events to counters. The default is the empty plan. The core keeps each task's
    /// plan across context switches, so work done in planning is saved in committing.
    type Plan: Default + Send;
    /// What the driver remembers of the hardware.
    type State: Send;

    /// The name of this kind of PMU. CPUs that give the same name must accept each other's `Config`s.
    fn name(&self) -> &'static str;

    /// Its [`event_type`], if the ABI has one for it, or `None` to be given a number. The PMU of type `RAW`,
    /// or else the first CPU's, takes events that name no PMU. The default goes by Linux's names.
    fn fixed_type(&self) -> Option<u32> {
        matches!(self.name(), "cpu" | "cpu_core").then_some(event_type::RAW)
    }

    /// What it offers.
    fn describe(&self) -> PmuInfo;

    /// Checks an event. Its type is `HARDWARE`, `HW_CACHE`, `RAW` or `BREAKPOINT`, with no PMU number in it.
    /// Under `AttrFlags::FREQ` the period will vary, and the driver raises any that is too short.
    fn validate(&self, attr: &Attr) -> Result<Self::Config>;

    /// Whether the event's samples come with [branch records](Payload::branches). If not, the core refuses
    /// `SampleType::BRANCH_STACK`. The filter in `branch_sample_type` is for [`validate`](Self::validate) to check.
    fn records_branches(&self, _config: &Self::Config) -> bool {
        false
    }

    /// Checks a fixed period, at open and whenever it is changed.
    fn check_period(&self, _config: &Self::Config, _period: u64) -> Result<()> {
        Ok(())
    }

    /// Checks that the event may be in a group with this `leader`, which is `None` if the event is the leader or
    /// the leader is not of this PMU. A leader can be closed first, so [`plan`](Self::plan) may still get the event
    /// alone.
    fn check_leader(&self, _config: &Self::Config, _leader: Option<&Self::Config>) -> Result<()> {
        Ok(())
    }

    /// The event's code on a general-purpose counter, for [`Platform::fidelity`](crate::Platform::fidelity).
    fn code(&self, config: &Self::Config) -> u64;

    /// Empties `plan`.
    fn clear(&self, plan: &mut Self::Plan) {
        *plan = Self::Plan::default();
    }

    /// Extends `plan`, which places `counters[..placed]`, to place all of `counters`, moving earlier
    /// ones if that helps. If they cannot all fit, it returns false and `plan` still places the earlier
    /// ones. Each rotation calls this once for every waiting group, so failing should be quick.
    #[must_use]
    fn plan(&self, plan: &mut Self::Plan, counters: &[&Counter<Self::Config>], placed: usize) -> bool;

    /// Names the constraint that keeps `counters[placed..]` from joining the ones before them.
    fn conflict(&self, counters: &[&Counter<Self::Config>], placed: usize) -> String;

    /// Names the hardware counter that `plan` gives to the event at `index`.
    fn counter_name(&self, plan: &Self::Plan, index: usize) -> String;

    /// The counters' bits, for users of `rdpmc`.
    fn width(&self) -> u16;

    /// Replaces `old`, which is on the hardware, by `new`. They may be the same, and either may be empty.
    ///
    /// In order: stop; give `sink` every buffered record; [fold in](Counter::add) every count of `old`,
    /// and report each period that has [ended](Counter::left) so that no overflow is left pending; write
    /// what differs; start those of `new` that are not [stopped](Counter::is_stopped). The sink's indices
    /// refer to `old`. A counter that is in both keeps its period, unless the sink was called for it.
    fn commit(
        &self,
        state: &mut Self::State,
        old: Schedule<'_, Self>,
        new: Schedule<'_, Self>,
        sink: &mut impl Sink,
    );

    /// Brings the count of the event at `index` up to date.
    fn read(&self, state: &mut Self::State, live: Schedule<'_, Self>, index: usize, sink: &mut impl Sink);

    /// The signed value of the counter that was [loaded](Counter::loaded) with this `rdpmc_index`, which is not
    /// zero, exactly as a user of the mapped page would get it. Call it on the PMU's own CPU. The core
    /// does not use it, so a driver need not provide it.
    fn peek(&self, _rdpmc_index: u32) -> Option<i64> {
        None
    }

    /// Serves a performance interrupt, and unmasks the next. Returns whether there was any cause.
    fn interrupt(&self, state: &mut Self::State, live: Schedule<'_, Self>, sink: &mut impl Sink) -> bool;

    /// Starts again what a [debug exception](crate::hooks::debug_exception) has stopped. It is not called for one
    /// that lands inside the core.
    fn after_debug_exception(&self, _state: &mut Self::State) {}
}

/// A set of events, with their plan and their owner.
pub struct Schedule<'a, M: Pmu> {
    /// Where each event goes.
    pub plan: &'a M::Plan,
    /// The events. The members of a group are adjacent, in the order they were opened.
    pub counters: &'a [&'a Counter<M::Config>],
    /// The thread that runs under this schedule. Samples are attributed to the owner of the live one.
    pub owner: u32,
}

impl<M: Pmu> Clone for Schedule<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M: Pmu> Copy for Schedule<'_, M> {}

/// What a driver must do after reporting a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Verdict {
    /// Carry on.
    Continue,
    /// Some counters of the schedule have become [stopped](Counter::is_stopped). Do not restart them.
    /// Records that are already buffered are still wanted.
    Stop,
}

/// Where a driver reports samples. `index` is the event's place in the live schedule.
pub trait Sink {
    /// The event's period has ended: its count is folded in, and [`Counter::left`] is not above zero.
    /// This takes a sample and begins the next period, which the driver then loads.
    fn overflow(&mut self, index: usize) -> Verdict;

    /// The hardware wrote a record. `last` marks the event's last in this drain, which counts as an
    /// interrupt towards the cap and may change [`Counter::period`]. The driver itself begins the next
    /// period, with [`Counter::extend`] or [`Counter::set_left`].
    fn record(&mut self, index: usize, record: &Precise<'_>, last: bool) -> Verdict;

    /// The hardware dropped `samples`.
    fn lost(&mut self, index: usize, samples: u64);

    /// As [`overflow`](Self::overflow), for a sample with branch records or raw data.
    fn overflow_with(&mut self, index: usize, _payload: Payload<'_>) -> Verdict {
        self.overflow(index)
    }

    /// As [`record`](Self::record), for a sample with branch records or raw data.
    fn record_with(&mut self, index: usize, record: &Precise<'_>, last: bool, _: Payload<'_>) -> Verdict {
        self.record(index, record, last)
    }
}

/// What a PMU can add to a sample. Start from the default, which is empty. A sample that these make too
/// large for a record is counted as lost.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Payload<'a> {
    /// `SampleType::BRANCH_STACK`, newest first.
    pub branches: &'a [BranchEntry],
    /// The hardware's index of the newest branch, if it has one.
    pub hw_index: Option<u64>,
    /// `SampleType::RAW`, which is always four bytes and then whole words.
    pub raw: (u32, &'a [u64]),
}

/// A sample that the hardware took itself. Call chains and user registers come from the interrupt.
#[derive(Clone, Copy, Debug, Default)]
pub struct Precise<'a> {
    /// The instruction pointer.
    pub ip: u64,
    /// Whether `ip` is the very instruction that caused the event.
    pub exact: bool,
    /// Whether `ip` is in ring 3.
    pub user: bool,
    /// The time stamp counter, if the record has it.
    pub ticks: Option<u64>,
    /// The data address, or zero.
    pub addr: u64,
    /// In Linux's encoding, or zero if unknown.
    pub data_src: u64,
    /// As the attribute asks: `WEIGHT`, or the three parts of `WEIGHT_STRUCT`.
    pub weight: u64,
    /// The registers, by [number](reg). Segment registers are taken from the interrupt.
    pub regs: Option<&'a [u64; reg::COUNT]>,
}

/// The driver for a kernel that has none. It cannot be constructed.
#[derive(Debug)]
pub enum NoPmu {}

impl Pmu for NoPmu {
    type Config = ();
    type Plan = ();
    type State = ();

    fn name(&self) -> &'static str {
        match *self {}
    }

    fn describe(&self) -> PmuInfo {
        match *self {}
    }

    fn validate(&self, _: &Attr) -> Result<()> {
        Err(ErrorKind::NoSuchEvent.because("there is no PMU"))
    }

    fn code(&self, (): &()) -> u64 {
        match *self {}
    }

    fn plan(&self, (): &mut (), _: &[&Counter<()>], _: usize) -> bool {
        match *self {}
    }

    fn conflict(&self, _: &[&Counter<()>], _: usize) -> String {
        match *self {}
    }

    fn counter_name(&self, (): &(), _: usize) -> String {
        match *self {}
    }

    fn width(&self) -> u16 {
        match *self {}
    }

    fn commit(&self, (): &mut (), _: Schedule<'_, Self>, _: Schedule<'_, Self>, _: &mut impl Sink) {}

    fn read(&self, (): &mut (), _: Schedule<'_, Self>, _: usize, _: &mut impl Sink) {}

    fn interrupt(&self, (): &mut (), _: Schedule<'_, Self>, _: &mut impl Sink) -> bool {
        false
    }
}
