//! What happens when a period ends: the cap, the frequency, limits and signals, then the sample.
//!
//! This runs at any level, so it changes nothing on the hardware. To stop a group it marks the members, and
//! the driver or the next deferred interrupt does the rest.
//!
//! There is no tick. The cap's milliseconds are told from the samples' own times, and a frequency is
//! retuned at each sample from the rate since the last.

use crate::{
    Cpu, OnCpu, Platform,
    abi::{Attr, AttrFlags, record_type},
    context::Hold,
    event::{Event, Source, State},
    output::{Output, notify, wake_reader},
    pmu::{Pmu, Precise, Sink, Verdict},
    program::Program,
    sample::{Occurrence, is_plain},
    token::Pinned,
    word::{Flag, Word},
};

/// The span that the cap applies to.
pub(crate) const TICK_NS: u64 = 1_000_000;
pub(crate) const SECOND_NS: u64 = 1_000_000_000;

pub(crate) fn end_of_tick(now: u64) -> u64 {
    now - now % TICK_NS + TICK_NS
}

/// How fast an event is taking samples, and how fast it may.
#[derive(Default)]
pub(crate) struct Pace {
    /// When this tick ends, and how many more interrupts it allows.
    tick_end: Word,
    allowance: Word,
    /// In a leader: the group is stopped at the cap.
    throttled: Flag,
    /// Interrupts since the CPU was last asked to show progress, and its progress word then.
    unchecked: Word,
    progress: Word,
    /// The nanoseconds wanted between samples, or zero for a fixed period.
    pub interval: Word,
    /// The total and the running time at the last sample.
    last_total: Word,
    last_running: Word,
    /// Samples until the event switches itself off, or zero for no limit.
    pub limit: Word,
    spent: Flag,
    /// Whether a sample has more to do than write its plain fields.
    pub has_duties: Flag,
}

impl Pace {
    pub fn new(attr: &Attr, source: Source) -> Self {
        let pace = Self::default();
        if attr.has(AttrFlags::FREQ) && !matches!(source, Source::Clock) {
            pace.interval.set(SECOND_NS.checked_div(attr.sample_period).unwrap_or(0));
        }
        pace.has_duties.set(pace.interval.get() != 0 || wakes_by_number(attr) || !is_plain(attr));
        pace
    }

    pub fn inherit(&self, parent: &Self) {
        self.interval.set(parent.interval.get());
        self.has_duties.set(parent.has_duties.get());
    }

    /// Whether it has reached its limit, and is yet to be switched off.
    pub fn is_spent(&self) -> bool {
        self.spent.get()
    }
}

fn wakes_by_number(attr: &Attr) -> bool {
    attr.wakeup_events != 0 && !attr.has(AttrFlags::WATERMARK)
}

/// Counts an interrupt of `event` towards the cap.
#[inline(always)]
pub(crate) fn count_interrupt<P: Platform>(
    cpu: &Cpu<P>,
    on: &OnCpu,
    event: &Event<P::Pmu>,
    now: u64,
) -> Verdict {
    if now >= event.pace.tick_end.get() {
        begin_tick(cpu, event, now);
    }
    if event.pace.allowance.add(u64::MAX) == 0 { throttle(cpu, on, event, now) } else { Verdict::Continue }
}

#[inline(never)]
fn begin_tick<P: Platform>(cpu: &Cpu<P>, event: &Event<P::Pmu>, now: u64) {
    let (pace, cap) = (&event.pace, cpu.perf.samples_per_tick.get());
    let used = if pace.tick_end.get() == 0 { 0 } else { cap.saturating_sub(pace.allowance.get()) };
    pace.tick_end.set(end_of_tick(now));
    pace.allowance.set(cap);
    // An event that counts the handler's own exit can interrupt again before anything else has run. If
    // the handler is slow, that stays under the cap for ever. So once per cap's worth of samples, ask for
    // an ordinary interrupt, and throttle if the last one has still not got through.
    if !event.attr.has(AttrFlags::EXCLUDE_KERNEL)
        && event.source.pmu() != 0
        && pace.unchecked.add(used) >= cap
    {
        pace.unchecked.set(0);
        if pace.progress.get() == cpu.progress.get() {
            pace.allowance.set(1);
        }
        pace.progress.set(cpu.progress.get());
        P::raise_deferred();
    }
}

#[cold]
#[inline(never)]
fn throttle<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event<P::Pmu>, now: u64) -> Verdict {
    let leader = event.leader(on);
    if !leader.pace.throttled.get() {
        leader.pace.throttled.set(true);
        leader.members(on).for_each(|member| member.counter.stopped.set(true));
        cpu.tally.throttles.add_atomic(1);
        event.context.has_stopped.set(true);
        P::raise_deferred();
        log_throttling(cpu, on, leader, record_type::THROTTLE, now);
    }
    Verdict::Stop
}

/// The record is the leader's, unless only another member has a ring.
fn log_throttling<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, leader: &Event<P::Pmu>, type_: u32, now: u64) {
    if let Some(out) = leader.members(on).find_map(|member| Output::of(cpu, on, member, now)) {
        out.record_words(type_, &[now, out.event.family.id, out.event.stream_id]);
    }
}

/// Switches off the events that have reached their limit. The caller reschedules.
pub(crate) fn switch_off_spent<M: Pmu>(hold: &Hold<M>) {
    for event in hold.events.iter().filter(|event| event.pace.spent.take()) {
        event.set_state(State::Off);
        event.counter.stopped.set(false);
    }
}

/// Lets a context's throttled groups go on. The caller reschedules.
#[cold]
pub(crate) fn resume<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, hold: &Hold<P::Pmu>) {
    if !hold.context().has_stopped.take() {
        return;
    }
    switch_off_spent(hold);
    let now = P::now();
    for leader in hold.events.iter().filter(|event| event.pace.throttled.take()) {
        log_throttling(cpu, on, leader, record_type::UNTHROTTLE, now);
        for member in leader.members(on) {
            member.counter.stopped.set(false);
            // This matters only before the tick's end, when a context switch cuts the throttling short.
            member.pace.allowance.set((member.pace.allowance.get() as i64).max(1) as u64);
        }
    }
}

/// Writes a sample that needs nothing else done, if that can go the short way.
#[inline(always)]
pub(crate) fn sample_quickly<P: Platform>(
    cpu: &Cpu<P>,
    on: &OnCpu,
    event: &Event<P::Pmu>,
    now: u64,
    occurrence: &Occurrence<'_, P>,
) -> bool {
    if event.pace.has_duties.get() {
        return false;
    }
    let Some(out) = Output::of(cpu, on, event, now) else { return true };
    occurrence.try_write(out)
}

/// Does what else a sample of `event` entails, and writes it. The period must not change while records
/// that were taken under it are still to come.
#[inline(never)]
pub(crate) fn sample<P: Platform>(
    cpu: &Cpu<P>,
    on: &OnCpu,
    event: &Event<P::Pmu>,
    now: u64,
    occurrence: &Occurrence<'_, P>,
    may_retune: bool,
) -> Verdict {
    let duties = if event.pace.has_duties.get() {
        do_duties(cpu, on, event, may_retune)
    } else {
        Some(Verdict::Continue)
    };
    if let Some(out) = Output::of(cpu, on, event, now).filter(|_| duties.is_some()) {
        occurrence.write(out);
    }
    duties.unwrap_or(Verdict::Stop)
}

/// Returns `None` if the event is past its limit, and takes no sample.
#[inline(always)]
fn do_duties<P: Platform>(
    cpu: &Cpu<P>,
    on: &OnCpu,
    event: &Event<P::Pmu>,
    may_retune: bool,
) -> Option<Verdict> {
    let (pace, family) = (&event.pace, &event.family);
    if pace.spent.get() {
        return None;
    }
    if may_retune && pace.interval.get() != 0 {
        retune(event, P::now());
    }
    let spent = pace.limit.get() != 0 && pace.limit.add(u64::MAX) == 0;
    if spent {
        pace.spent.set(true);
        event.counter.stopped.set(true);
        event.context.has_stopped.set(true);
        P::raise_deferred();
    }
    if family.has_signal_handler.get() {
        (if spent { &family.notifier.limit_reached } else { &family.notifier.period_ended }).set(true);
        notify(cpu, &family.notifier);
    }
    if let Some(buffer) = family.output.get(on).filter(|_| wakes_by_number(&event.attr))
        && buffer.samples.add(1) >= event.attr.wakeup_events.into()
    {
        buffer.samples.set(0);
        wake_reader(cpu, buffer);
    }
    Some(if spent { Verdict::Stop } else { Verdict::Continue })
}

/// Moves the period, which has just begun, halfway to the one that would have given the wanted interval.
#[inline(never)]
fn retune<M: Pmu>(event: &Event<M>, now: u64) {
    let (pace, counter) = (&event.pace, &event.counter);
    let (total, running, old) = (counter.total(), event.times(now).1, counter.period());
    let elapsed = running.saturating_sub(pace.last_running.get());
    if elapsed == 0 {
        return;
    }
    let events = total.wrapping_sub(pace.last_total.get()).max(1);
    pace.last_total.set(total);
    pace.last_running.set(running);
    let wanted = match events.checked_mul(pace.interval.get()) {
        Some(product) => product.saturating_add(elapsed / 2) / elapsed,
        None => (events / elapsed).saturating_mul(pace.interval.get()),
    };
    let wanted = wanted.clamp(1, i64::MAX as u64);
    // The step rounds up, so that small errors are corrected too.
    let step = wanted.abs_diff(old).div_ceil(2);
    let new = if wanted > old { old + step } else { old - step };
    counter.period.set(new);
    counter.set_left(counter.left().saturating_add(new as i64 - old as i64).max(1));
}

/// Begins the period after the one that has ended, and returns that one's length.
#[inline(always)]
pub(crate) fn next_period<M: Pmu>(event: &Event<M>) -> u64 {
    let (counter, period) = (&event.counter, event.counter.period());
    if counter.due.add(period).wrapping_sub(counter.total()) as i64 <= 0 {
        counter.set_left(period as i64);
    }
    period
}

/// Takes the driver's samples: in an interrupt, which has `regs`, or as the driver commits or reads.
pub(crate) struct Samples<'a, P: Platform, const INTERRUPT: bool> {
    cpu: &'a Cpu<P>,
    events: &'a [&'a Event<P::Pmu>],
    regs: Option<&'a P::Regs>,
    on: Pinned<'a>,
}

pub(crate) type Flush<'a, P> = Samples<'a, P, false>;

impl<'a, P: Platform> Flush<'a, P> {
    #[inline(always)]
    pub fn new(cpu: &'a Cpu<P>, on: &'a OnCpu, program: &'a Program<P::Pmu>) -> Self {
        Self { cpu, events: program.events(), regs: None, on: Pinned::new(on) }
    }
}

impl<'a, P: Platform> Samples<'a, P, true> {
    #[inline(always)]
    pub fn at(cpu: &'a Cpu<P>, on: &'a OnCpu, program: &'a Program<P::Pmu>, regs: &'a P::Regs) -> Self {
        Self { cpu, events: program.events(), regs: Some(regs), on: Pinned::new(on) }
    }
}

#[inline(always)]
fn overflow_at<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event<P::Pmu>, regs: &P::Regs) -> Verdict {
    let (period, now) = (next_period(event), P::now());
    let verdict = count_interrupt(cpu, on, event, now);
    if sample_quickly(cpu, on, event, now, &Occurrence::at(regs, period)) {
        return verdict;
    }
    either(verdict, sample(cpu, on, event, now, &Occurrence::at(regs, period), true))
}

/// There was no interrupt, or it has landed in the kernel. For an event of ring 3, the nearest true place
/// is then where the thread came in.
#[inline(never)]
fn overflow_in_kernel<P: Platform>(
    cpu: &Cpu<P>,
    on: &OnCpu,
    event: &Event<P::Pmu>,
    regs: Option<&P::Regs>,
) -> Verdict {
    let (here, user) =
        (P::current_regs(), event.attr.has(AttrFlags::EXCLUDE_KERNEL).then(P::user_regs).flatten());
    overflow_at(cpu, on, event, user.as_ref().or(regs).unwrap_or(&here))
}

#[inline(always)]
fn either(one: Verdict, other: Verdict) -> Verdict {
    if one == Verdict::Stop { one } else { other }
}

impl<P: Platform, const INTERRUPT: bool> Sink for Samples<'_, P, INTERRUPT> {
    #[inline(always)]
    fn overflow(&mut self, index: usize) -> Verdict {
        let (cpu, Some(event)) = (self.cpu, self.events.get(index)) else {
            return Verdict::Continue;
        };
        match self.regs {
            Some(regs) if INTERRUPT && P::is_user(regs) => overflow_at(cpu, &self.on, event, regs),
            regs => overflow_in_kernel(cpu, &self.on, event, regs),
        }
    }

    #[inline(always)]
    fn record(&mut self, index: usize, record: &Precise<'_>, last: bool) -> Verdict {
        let (cpu, Some(event)) = (self.cpu, self.events.get(index)) else {
            return Verdict::Continue;
        };
        let (on, period) = (&*self.on, event.counter.period());
        let verdict = if last { count_interrupt(cpu, on, event, P::now()) } else { Verdict::Continue };
        let time =
            record.ticks.zip(P::clock_scale()).map_or_else(P::now, |(ticks, scale)| scale.nanoseconds(ticks));
        // The short way takes nothing from the registers, so none are really gathered for it.
        if sample_quickly(cpu, on, event, time, &Occurrence::precise(&P::current_regs(), period, record)) {
            return verdict;
        }
        let here;
        let regs = match self.regs {
            Some(regs) => regs,
            None => {
                here = P::current_regs();
                &here
            }
        };
        either(verdict, sample(cpu, on, event, time, &Occurrence::precise(regs, period, &{ *record }), last))
    }

    #[inline(always)]
    fn lost(&mut self, index: usize, samples: u64) {
        if let (cpu, Some(event)) = (self.cpu, self.events.get(index)) {
            log_lost(cpu, &self.on, event, samples);
        }
    }
}

#[cold]
fn log_lost<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event<P::Pmu>, samples: u64) {
    event.family.lost.add_atomic(samples);
    if let Some(out) = Output::of(cpu, on, event, P::now()) {
        out.record_words(record_type::LOST_SAMPLES, &[samples]);
    }
}
