//! Events, their groups and their contexts: the state that the rest of the core works on.
//!
//! Only the holder of its [context] changes an event. Samples can be taken meanwhile, on that CPU, so
//! whatever they use is a single word.

pub(crate) mod context;
mod group;
pub(crate) mod layout;
pub(crate) mod period;
mod read_format;
pub(crate) mod reading;
pub(crate) mod set;
pub(crate) mod sigtrap;
mod time;
mod user_page;
pub(crate) mod watch;

use alloc::sync::{Arc, Weak};
use alloc::{boxed::Box, vec::Vec};
use core::iter;

use arrayvec::ArrayVec;
use spin::Mutex;

use crate::abi::{Attr, AttrFlags, Breakpoint, ReadFormat, SampleType, software};
use crate::pmu::kind::{AnyCounter, PmuKind};
use crate::pmu::{Counter, MAX_COUNTERS};
use crate::ring::{Buffer, wakeup::Notifier};
use crate::sync::{NmiPtr, OnCpu, RelaxedBool, RelaxedU64};
use crate::trace::Tracepoint;
use context::{Context, REVIEW, Slots};
use layout::SampleLayout;
use period::{Frequency, Limit, Throttle};
use reading::{Reading, SliceLog, TaskReading};
use set::EventSet;
use time::Times;
use watch::{BREAKPOINT_KEY, Watch};

/// What makes an event count.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Hardware(&'static PmuKind),
    /// Its own running time.
    Clock,
    /// A hook, by its number in [`software`].
    Hook(u64),
    Tracepoint(&'static Tracepoint),
    /// The hits of its [`Event::watch`]. Its register is reserved when it is opened, so it needs no planning.
    Breakpoint,
}

impl Source {
    /// Its PMU, unless it needs no counter.
    pub fn pmu(self) -> Option<&'static PmuKind> {
        if let Self::Hardware(kind) = self { Some(kind) } else { None }
    }
}

/// The [key](Event::key) of a tracepoint's events, which is above that of any software event.
pub(crate) fn tracepoint_key(tracepoint: &Tracepoint) -> u64 {
    (1 << 30) + software::DUMMY + tracepoint.id()
}

/// What has been asked of an event. Whether it is counting is up to the scheduler.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Off,
    On,
    /// Pinned, and there was no room.
    Error,
    /// Closed, removed by exec, or its task has exited. This is final.
    Exited,
}

/// What an opened event shares with the copies that children inherit.
#[derive(Default)]
pub(crate) struct Shared {
    pub id: u64,
    pub output: NmiPtr<Buffer>,
    pub lost: RelaxedU64,
    /// Added to the system time in its records. The sum wraps.
    pub clock_offset: RelaxedU64,
    /// Whether the event, or the leader that it was opened under, asked for inheritance.
    pub inherits: bool,
    pub has_signal_handler: RelaxedBool,
    /// The attribute's, which can be modified.
    pub sig_data: RelaxedU64,
    pub notifier: Arc<Notifier>,
    pub children: Mutex<Children>,
}

#[derive(Default)]
pub(crate) struct Children {
    pub live: EventSet,
    /// The sum of those that have exited.
    pub exited: Reading,
    /// Each of those, under `INHERIT_STAT`. It always has room for the live ones too.
    pub exited_by_task: Vec<TaskReading>,
    /// The number of the latest read, and its sum.
    sum: (u64, Reading),
}

impl Children {
    /// The sum of the children that the read numbered `read` has seen so far.
    pub fn sum(&mut self, read: u64) -> &mut Reading {
        if self.sum.0 != read {
            self.sum = (read, self.exited);
        }
        &mut self.sum.1
    }
}

/// A validated request for an event. A hardware event's counter has come from its PMU.
pub(crate) struct Spec {
    pub attr: Attr,
    pub source: Source,
    pub counter: Box<AnyCounter>,
}

/// The events that are on one PMU together.
pub(crate) type Events = ArrayVec<Arc<Event>, MAX_COUNTERS>;

/// One event in one context.
pub(crate) struct Event {
    this: Weak<Self>,
    pub attr: Attr,
    pub source: Source,
    pub counter: Box<AnyCounter>,
    /// Its own number. The shared one is that of the event that was opened.
    pub stream_id: u64,
    /// The number by which a hook or the timer finds it, if one must.
    pub key: Option<u64>,
    /// [`REVIEW`] if its starting and stopping matter to the timer or the debug registers, or else zero.
    pub review: Slots,
    pub watch: Watch,
    pub cpu: Option<u32>,
    pub context: Arc<Context>,
    pub shared: Arc<Shared>,
    state: RelaxedU64,
    pub enable_on_exec: RelaxedBool,
    pub times: Times,
    page_is_parked: RelaxedBool,
    slices: Mutex<SliceLog>,

    pub layout: SampleLayout,
    pub throttle: Throttle,
    pub frequency: Frequency,
    pub limit: Limit,
    /// Whether a sample may have more to do than be written: a limit, a signal or `wakeup_events`.
    pub has_side_effects: RelaxedBool,

    /// Empty in a leader.
    leader: NmiPtr<Self>,
    next_member: NmiPtr<Self>,
    /// A leader's is the last member of its group.
    previous_member: NmiPtr<Self>,
    /// In a leader: how many siblings it has, and the bits of every `read_format` that has read its whole group.
    pub siblings: RelaxedU64,
    pub group_formats: RelaxedU64,
    /// Its neighbours among the running events in one list of its context.
    next_watcher: NmiPtr<Self>,
    previous_watcher: NmiPtr<Self>,
    /// In a leader, for multiplexing: its place in the queue, how it fared when counters were last given
    /// out, and how many slices it is ahead of the others.
    pub rank: RelaxedU64,
    pub group_state: RelaxedU64,
    pub slices_run: RelaxedU64,
    /// Its index in the assignment that it last joined. One of a CPU may have another in each task's.
    pub place: RelaxedU64,
}

impl Event {
    pub fn new(
        spec: Spec,
        id: u64,
        cpu: Option<u32>,
        context: Arc<Context>,
        shared: Arc<Shared>,
    ) -> Arc<Self> {
        let Spec { attr, source, mut counter } = spec;
        counter.reads_group = attr.sample_type.contains(SampleType::READ);
        let key = match source {
            Source::Hardware(_) => None,
            Source::Clock => attr.is_sampling().then_some(software::CPU_CLOCK),
            Source::Hook(number) => Some(number),
            Source::Tracepoint(tracepoint) => Some(tracepoint_key(tracepoint)),
            Source::Breakpoint => Some(BREAKPOINT_KEY),
        };
        let review = if matches!(key, Some(software::CPU_CLOCK | BREAKPOINT_KEY)) { REVIEW } else { 0 };
        let watch = Watch::default();
        if matches!(source, Source::Breakpoint) {
            watch.set(Breakpoint::of(&attr));
        }
        let state = if attr.has(AttrFlags::DISABLED) { State::Off } else { State::On };
        let (frequency, layout) = (Frequency::new(&attr, source), SampleLayout::new(&attr));
        let notifies = layout.wakeup_events != 0 || attr.has(AttrFlags::SIGTRAP);
        let has_side_effects = RelaxedBool::new(notifies);
        let (times, slices, throttle, limit, rank, group_state, slices_run) = Default::default();
        let (leader, next_member, previous_member, siblings, group_formats) = Default::default();
        let (next_watcher, previous_watcher, place, page_is_parked) = Default::default();
        #[rustfmt::skip]
        let build = |this: &Weak<Self>| Self {
            this: this.clone(),
            stream_id: id,
            state: RelaxedU64::new(state as u64),
            enable_on_exec: RelaxedBool::new(attr.has(AttrFlags::ENABLE_ON_EXEC)),
            attr, source, counter, key, cpu, context, shared, times, slices, layout, throttle, frequency, limit,
            has_side_effects, leader, next_member, previous_member, siblings, group_formats, next_watcher,
            previous_watcher, rank, group_state, slices_run, place, page_is_parked, review, watch,
        };
        let event = Arc::new_cyclic(build);
        event.begin_batch(1);
        event
    }

    /// The copy for a child's `context`. It goes on from this one's state and period.
    pub fn inherit(&self, stream_id: u64, context: Arc<Context>) -> Arc<Self> {
        let counter = match self.pmu() {
            Some(kind) => kind.pmu.copy_counter(&self.counter),
            None => Box::new(Counter::new((), self.counter.period())),
        };
        let spec = Spec { attr: self.attr, source: self.source, counter };
        let copy = Self::new(spec, stream_id, self.cpu, context, self.shared.clone());
        copy.set_state(if self.is(State::On) { State::On } else { State::Off });
        copy.enable_on_exec.set(self.enable_on_exec.get());
        copy.frequency.interval_ns.set(self.frequency.interval_ns.get());
        copy.frequency.is_calibrating.set(self.frequency.is_calibrating.get());
        copy.has_side_effects.set(self.has_side_effects.get());
        copy.begin_batch(1);
        copy.watch.copy(&self.watch);
        copy
    }

    pub fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("an event that can be reached is alive")
    }

    pub fn pmu(&self) -> Option<&'static PmuKind> {
        self.source.pmu()
    }

    pub fn is_breakpoint(&self) -> bool {
        matches!(self.source, Source::Breakpoint)
    }

    pub fn is(&self, state: State) -> bool {
        self.state.get() == state as u64
    }

    /// This takes effect when its group is [updated](context::ContextGuard::update_group).
    pub fn set_state(&self, state: State) {
        if !self.is(State::Exited) {
            self.state.set(state as u64);
        }
    }

    /// The system time `time`, on the clock of its records.
    #[inline(always)]
    pub fn stamp(&self, time: u64) -> u64 {
        time.wrapping_add(self.shared.clock_offset.get())
    }

    pub fn is_copy(&self) -> bool {
        self.stream_id != self.shared.id
    }

    pub fn may_run_on(&self, cpu: u32) -> bool {
        self.cpu.is_none_or(|own| own == cpu)
    }

    pub fn leader<'a>(&'a self, on: &'a OnCpu) -> &'a Self {
        self.leader.get(on).unwrap_or(self)
    }

    /// Its `read_format`, if that reads its whole group.
    pub fn group_format(&self) -> u64 {
        if self.attr.read_format.contains(ReadFormat::GROUP) { self.attr.read_format.bits() } else { 0 }
    }

    pub fn is_leader(&self, on: &OnCpu) -> bool {
        self.leader.get(on).is_none()
    }

    /// Whether no member of its group comes after it.
    pub fn is_last(&self, on: &OnCpu) -> bool {
        self.next_member.get(on).is_none()
    }

    /// This event and the later members of its group.
    pub fn members<'a>(&'a self, on: &'a OnCpu) -> impl Iterator<Item = &'a Self> + Clone {
        let mut next = Some(self);
        iter::from_fn(move || next.inspect(|member| next = member.next_member.get(on)))
    }

    /// Its whole group, or else only itself.
    pub fn group_if<'a>(&'a self, on: &'a OnCpu, whole: bool) -> impl Iterator<Item = &'a Self> + Clone {
        let mut next = Some(if whole { self.leader(on) } else { self });
        iter::from_fn(move || next.inspect(|member| next = member.next_member.get(on).filter(|_| whole)))
    }
}
