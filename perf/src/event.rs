//! An event's state.
//!
//! Only the holder of its [context](crate::context) changes an event. Samples can be taken meanwhile, on
//! that CPU, so whatever they use is a single [`Word`], [`Stopwatch`] or [`Link`].

use alloc::{sync::Arc, vec::Vec};
use core::iter;

use spin::Mutex;

use crate::{
    OnCpu, Reading, Slices, TaskReading,
    abi::{Attr, AttrFlags, ReadFormat, SampleType, software},
    context::Context,
    link::Link,
    notify::Notifier,
    output::Buffer,
    overflow::Pace,
    pmu::{Counter, Pmu},
    sample,
    stopwatch::Stopwatch,
    trace::Tracepoint,
    word::{Flag, Word},
};

/// What makes an event count.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    /// The PMU with this type number.
    Hardware(u32),
    /// Its own running time.
    Clock,
    /// A hook, by its number in [`software`].
    Hook(u64),
    Tracepoint(&'static Tracepoint),
}

impl Source {
    /// The PMU's type number, or zero for an event that needs no counter.
    #[inline(always)]
    pub fn pmu(self) -> u32 {
        if let Self::Hardware(type_) = self { type_ } else { 0 }
    }

    /// The number by which hooks find the event. Hardware events need none.
    #[inline(always)]
    pub fn key(self) -> Option<u64> {
        match self {
            Self::Hardware(_) => None,
            Self::Clock => Some(software::CPU_CLOCK),
            Self::Hook(number) => Some(number),
            Self::Tracepoint(tracepoint) => Some(Self::tracepoint_key(tracepoint)),
        }
    }

    #[inline(always)]
    pub fn tracepoint_key(tracepoint: &Tracepoint) -> u64 {
        software::DUMMY + tracepoint.id()
    }
}

/// What has been asked of an event. Whether it is counting is up to the scheduler.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Off,
    On,
    /// Pinned, and there was no room.
    Error,
    /// Out of its context for good.
    Removed,
}

/// What an opened event shares with the copies that children inherit.
pub(crate) struct Family<M: Pmu> {
    pub id: u64,
    pub output: Link<Buffer>,
    pub lost: Word,
    /// Whether the event, or the leader that it was opened under, asked for inheritance.
    pub inherits: bool,
    pub has_signal_handler: Flag,
    pub notifier: Arc<Notifier>,
    pub copies: Mutex<Copies<M>>,
}

pub(crate) struct Copies<M: Pmu> {
    pub live: Vec<Arc<Event<M>>>,
    /// The sum of those that have ended.
    pub ended: Reading,
    /// Each of those, under `INHERIT_STAT`.
    pub ended_by_task: Vec<TaskReading>,
}

/// The time slices so far, and where the current one began.
#[derive(Clone, Copy, Default)]
pub(crate) struct SliceLog {
    slices: Slices,
    total: u64,
    running: u64,
}

impl SliceLog {
    #[inline]
    fn cut(&mut self, total: u64, running: u64) {
        if running > self.running {
            self.slices.push(total.wrapping_sub(self.total), running - self.running);
            (self.total, self.running) = (total, running);
        }
    }
}

/// One event in one context. The counter comes first, so that a driver can be lent just that.
#[repr(C)]
pub(crate) struct Event<M: Pmu> {
    pub counter: Counter<M::Config>,
    pub attr: Attr,
    /// Its own number. The family's is that of the event that was opened.
    pub stream_id: u64,
    pub source: Source,
    pub key: u64,
    pub cpu: Option<u32>,
    pub context: Arc<Context<M>>,
    pub family: Arc<Family<M>>,
    /// The words of a sample that do not vary in number.
    pub sample_words: usize,
    pub pace: Pace,
    pub enable_on_exec: Flag,
    state: Word,

    pub enabled: Stopwatch,
    pub running: Stopwatch,

    slices: Mutex<SliceLog>,

    /// Empty in a leader.
    pub leader: Link<Self>,
    pub next_member: Link<Self>,
    /// The next running event in the same list of its context.
    pub next_watcher: Link<Self>,
    /// In a leader: how the group fared when counters were last given out, and its turns in this round.
    pub seat: Word,
    pub turns: Word,
}

/// A validated request for an event.
pub(crate) struct Spec<M: Pmu> {
    pub attr: Attr,
    pub source: Source,
    pub config: M::Config,
    /// The first period.
    pub period: u64,
}

impl<M: Pmu> Family<M> {
    pub fn new(id: u64, inherits: bool) -> Arc<Self> {
        Arc::new(Self {
            id,
            output: Link::default(),
            lost: Word::default(),
            inherits,
            has_signal_handler: Flag::default(),
            notifier: Arc::default(),
            copies: Mutex::new(Copies {
                live: Vec::new(),
                ended: Reading::default(),
                ended_by_task: Vec::new(),
            }),
        })
    }
}

impl<M: Pmu> Event<M> {
    pub fn new(
        spec: Spec<M>,
        stream_id: u64,
        cpu: Option<u32>,
        context: Arc<Context<M>>,
        family: Arc<Family<M>>,
    ) -> Arc<Self> {
        let Spec { attr, source, config, period } = spec;
        let mut counter = Counter::new(config, period);
        counter.reads_group = attr.sample_type.contains(SampleType::READ);
        let event = Self {
            counter,
            attr,
            stream_id,
            source,
            key: source.key().unwrap_or(u64::MAX),
            cpu,
            context,
            family,
            sample_words: sample::fixed_words(&attr),
            pace: Pace::new(&attr, source),
            enable_on_exec: Flag::default(),
            state: Word::default(),
            enabled: Stopwatch::default(),
            running: Stopwatch::default(),

            slices: Mutex::default(),

            leader: Link::default(),
            next_member: Link::default(),
            next_watcher: Link::default(),
            seat: Word::default(),
            turns: Word::default(),
        };
        event.set_state(if attr.has(AttrFlags::DISABLED) { State::Off } else { State::On });
        event.enable_on_exec.set(attr.has(AttrFlags::ENABLE_ON_EXEC));
        Arc::new(event)
    }

    /// The copy for a child's `context`. It goes on from this one's state and period.
    pub fn inherit(&self, stream_id: u64, context: Arc<Context<M>>) -> Arc<Self> {
        let (config, period) = (self.counter.config.clone(), self.counter.period());
        let spec = Spec { attr: self.attr, source: self.source, config, period };
        let copy = Self::new(spec, stream_id, self.cpu, context, self.family.clone());
        copy.set_state(if self.is(State::On) { State::On } else { State::Off });
        copy.enable_on_exec.set(self.enable_on_exec.get());
        copy.pace.inherit(&self.pace);
        copy
    }

    #[inline(always)]
    pub fn is(&self, state: State) -> bool {
        self.state.get() == state as u64
    }

    #[inline(always)]
    pub fn set_state(&self, state: State) {
        if !self.is(State::Removed) {
            self.state.set(state as u64);
        }
    }

    pub fn is_copy(&self) -> bool {
        self.stream_id != self.family.id
    }

    #[inline(always)]
    pub fn may_run_on(&self, cpu: u32) -> bool {
        self.cpu.is_none_or(|own| own == cpu)
    }

    #[inline(always)]
    pub fn leader<'a>(&'a self, on: &'a OnCpu) -> &'a Self {
        self.leader.get(on).unwrap_or(self)
    }

    /// This event and the later members of its group.
    #[inline(always)]
    pub fn members<'a>(&'a self, on: &'a OnCpu) -> impl Iterator<Item = &'a Self> {
        let mut next = Some(self);
        iter::from_fn(move || next.inspect(|member| next = member.next_member.get(on)))
    }

    /// The enabled and running times at system time `now`. `read`, samples and the user page all use this.
    #[inline(always)]
    pub fn times(&self, now: u64) -> (u64, u64) {
        let clock = self.context.clock.at(now);
        (self.enabled.at(clock), self.running.at(clock))
    }

    /// The total as last folded in, or for a clock as of `now`.
    #[inline(always)]
    pub fn total(&self, now: u64) -> u64 {
        if let Source::Clock = self.source { self.times(now).1 } else { self.counter.total() }
    }

    #[inline(always)]
    pub fn count(&self, now: u64) -> u64 {
        self.total(now).wrapping_sub(self.counter.zero.get())
    }

    /// Ends a time slice. The count must have been folded in.
    #[inline]
    pub fn end_slice(&self, now: u64) {
        self.slices.lock().cut(self.counter.total(), self.times(now).1);
    }

    pub fn reset(&self, now: u64) {
        let (total, running) = (self.total(now), self.times(now).1);
        self.counter.zero.set(total);
        *self.slices.lock() = SliceLog { slices: Slices::default(), total, running };
    }

    /// This copy's totals. Losses belong to the family, and are left out.
    pub fn reading(&self, now: u64) -> Reading {
        let (enabled, running) = self.times(now);
        let mut log = *self.slices.lock();
        log.cut(self.total(now), running);
        Reading { count: self.count(now), enabled, running, lost: 0, slices: log.slices }
    }

    /// The length of the read-out in words.
    pub fn read_words(&self, on: &OnCpu) -> usize {
        self.attr.read_format.words(self.leader(on).members(on).count())
    }

    /// Gives `push` this copy's read-out.
    pub fn read_out(&self, on: &OnCpu, now: u64, push: impl FnMut(u64)) {
        let format = self.attr.read_format;
        let group = format.contains(ReadFormat::GROUP);
        let first = if group { self.leader(on) } else { self };
        let members = if group { first.members(on).count() } else { 1 };
        let values = first.members(on).map(|member| member.value(now));
        format_read_out(format, first.times(now), members, values, push);
    }

    #[inline(always)]
    pub fn value(&self, now: u64) -> Value {
        Value { count: self.count(now), id: self.family.id, lost: self.family.lost.get() }
    }
}

/// One member's part of a read-out.
pub(crate) struct Value {
    pub count: u64,
    pub id: u64,
    pub lost: u64,
}

/// Lays out the first `members` of `values` in `format`. Without `GROUP`, that must be one.
#[inline(always)]
pub(crate) fn format_read_out(
    format: ReadFormat,
    (enabled, running): (u64, u64),
    members: usize,
    values: impl Iterator<Item = Value>,
    mut push: impl FnMut(u64),
) {
    let group = format.contains(ReadFormat::GROUP);
    let mut push_if = |wanted, word| {
        if wanted {
            push(word);
        }
    };
    for (index, value) in values.take(members).enumerate() {
        if index == 0 {
            push_if(true, if group { members as u64 } else { value.count });
            push_if(format.contains(ReadFormat::TOTAL_TIME_ENABLED), enabled);
            push_if(format.contains(ReadFormat::TOTAL_TIME_RUNNING), running);
        }
        push_if(group, value.count);
        push_if(format.contains(ReadFormat::ID), value.id);
        push_if(format.contains(ReadFormat::LOST), value.lost);
    }
}
