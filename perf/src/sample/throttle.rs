//! Throttling: the cap on an event's interrupts, and the bound on wake-ups that cause each other.
//!
//! This runs at any level, so it changes nothing on the hardware. To stop a group it marks the members, and
//! the driver or the next deferred interrupt does the rest. There is no timer tick: the cap's milliseconds
//! are told from the samples' own times.

use super::{Here, PerCpu, output::Output};
use crate::abi::{AttrFlags, record_type};
use crate::event::{Event, context::ContextGuard, period::SECOND_NS};
use crate::sync::{RelaxedBool, RelaxedU64};
use crate::{platform::Platform, pmu::Verdict};

/// The span that the cap applies to.
const TICK_NS: u64 = 1_000_000;

/// However high the cap is, the CPU must show progress after this many interrupts.
const MAX_UNCHECKED: u64 = 100;
/// The most wake-ups that hits may cause, while no program enters the kernel, before they wait for the timer.
const MAX_ECHOES: u64 = 16;

/// Finds wake-ups and signals that feed themselves: the interrupt that delivers one hits a tracepoint, overflows a
/// counter or leads to a context switch, and that asks for the next.
#[derive(Default)]
pub(crate) struct Echoes {
    /// A hit, or an overflow in the kernel, has asked for the deferred interrupt.
    pub by_hit: RelaxedBool,
    /// The latest NMI interrupted the kernel, and has not asked yet.
    pub nmi_in_kernel: RelaxedBool,
    /// No wake-up is delivered until throttling next ends.
    pub holding: RelaxedBool,
    count: RelaxedU64,
    entries: RelaxedU64,
    last_at: RelaxedU64,
}

impl Echoes {
    /// Counts a deferred interrupt, and says whether that has begun a hold.
    pub fn begins_hold<P: Platform>(&self) -> bool {
        let Some(entries) = P::kernel_entries() else { return false };
        let since_last = P::now().saturating_sub(self.last_at.get());
        self.last_at.add(since_last);
        if entries != self.entries.get() || since_last > SECOND_NS {
            self.entries.set(entries);
            self.count.set(0);
        }
        let begins = self.by_hit.take() && self.count.add(1) > MAX_ECHOES && !self.holding.get();
        self.holding.set(self.holding.get() || begins);
        begins
    }
}

pub(crate) fn end_of_tick(now: u64) -> u64 {
    now - now % TICK_NS + TICK_NS
}

/// Counts an interrupt of `event` towards the cap.
#[inline(always)]
pub(crate) fn count_interrupt<P: Platform>(here: Here<'_>, event: &Event, now: u64) -> Verdict {
    if now >= event.throttle.tick_end.get() {
        begin_tick::<P>(here.cpu, event, now);
    }
    let spent = event.throttle.allowance.add(u64::MAX) as i64 <= 0;
    if spent { throttle::<P>(here, event, now) } else { Verdict::Continue }
}

#[cold]
fn begin_tick<P: Platform>(cpu: &PerCpu, event: &Event, now: u64) {
    let (state, cap) = (&event.throttle, cpu.tunables.max_sample_rate.get().div_ceil(SECOND_NS / TICK_NS));
    let (is_first, left) = (state.tick_end.get() == 0, state.allowance.get());
    state.tick_end.set(end_of_tick(now));
    state.allowance.set(cap);
    // An event that counts the handler's own exit can interrupt again before anything else has run. If
    // the handler is slow, that stays under the cap for ever. So once in a while, ask for
    // an ordinary interrupt, and throttle if the last one has still not got through.
    if event.attr.has(AttrFlags::EXCLUDE_KERNEL) || event.pmu().is_none() {
        return;
    }
    let used = if is_first { 0 } else { cap.saturating_sub(left) };
    if state.unchecked.add(used) >= cap.min(MAX_UNCHECKED) {
        state.unchecked.set(0);
        if state.progress.get() == cpu.progress.get() {
            state.allowance.set(1);
        }
        state.progress.set(cpu.progress.get());
        P::raise_deferred();
    }
}

#[cold]
fn throttle<P: Platform>(here: Here<'_>, event: &Event, now: u64) -> Verdict {
    let leader = event.leader(here.on());
    // A member may have joined, or been enabled again, since the group was throttled.
    leader.members(here.on()).for_each(|member| member.counter.stopped.set(true));
    stop::<P>(leader);
    if !leader.throttle.throttled.get() {
        leader.throttle.throttled.set(true);
        here.cpu.tally.throttles.add_atomic(1);
        log::<P>(here, leader, record_type::THROTTLE, now);
    }
    Verdict::Stop
}

/// Marks `event` as stopped, and asks for the interrupt in which the scheduler acts on that.
#[cold]
pub(crate) fn stop<P: Platform>(event: &Event) {
    event.counter.stopped.set(true);
    event.context.has_stopped.set(true);
    P::raise_deferred();
}

/// Lets a context's throttled groups go on. The caller reschedules.
pub(crate) fn unthrottle<P: Platform>(here: Here<'_>, context: &ContextGuard, now: u64) {
    for leader in context.events.iter().filter(|event| event.throttle.throttled.take()) {
        log::<P>(here, leader, record_type::UNTHROTTLE, now);
        for member in leader.members(here.on()) {
            member.counter.stopped.set(false);
            // This matters only before the tick's end, when a context switch cuts the throttling short.
            member.throttle.allowance.set((member.throttle.allowance.get() as i64).max(1) as u64);
        }
    }
}

/// The record is the leader's, unless only another member has a ring.
fn log<P: Platform>(here: Here<'_>, leader: &Event, type_: u32, now: u64) {
    if let Some(out) = leader.members(here.on()).find_map(|member| Output::of(here, member, now)) {
        out.record_words::<P>(type_, &[out.stamp(), out.event.shared.id, out.event.stream_id]);
    }
}
