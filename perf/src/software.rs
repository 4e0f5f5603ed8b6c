//! Events that the kernel counts itself: hooks, clocks, tracepoints and breakpoints.
//!
//! Taking a sample can cause another hit: the ring's own path has a tracepoint, and a call chain can
//! fault. Each level has one recursion slot, and a hit that finds its level's slot taken is dropped and counted.

use alloc::sync::Arc;
use core::mem::MaybeUninit;
use core::ops::Range;

use crate::abi::{AttrFlags, Breakpoint, software};
use crate::event::context::{Context, ContextGuard, THREAD};
use crate::event::{Event, tracepoint_key, watch::BREAKPOINT_KEY};
use crate::platform::{Platform, masked};
use crate::pmu::{Payload, Precise};
use crate::sample::overflow::{next_period, take_sample};
use crate::sample::write::{NO_PAYLOAD, SampleData, place};
use crate::sample::{Here, PerCpu, throttle::count_interrupt};
use crate::sched::cpu::Cpu;
use crate::sync::{IrqsOff, OnCpu};
use crate::trace::{Fill, MAX_RAW_WORDS, Tracepoint};

/// The shortest period of a clock.
pub(crate) const MIN_CLOCK_PERIOD_NS: u64 = 10_000;
/// How often a waker tries for a sleeping task that a request holds, with a pause before each try. Past the fewest
/// tries it goes on only for `HOLD_NS`, which outlasts a host's suspending the holder's virtual CPU.
const HOLD_ATTEMPTS: Range<u32> = 10_000..1_000_000;
const HOLD_NS: u64 = 100_000_000;

/// Calls `work` for each running event with `key` that counts here and now.
#[inline(always)]
fn for_watchers(cpu: &PerCpu, on: &OnCpu, key: u64, mut work: impl FnMut(&Event)) {
    let (mut context, own) = (cpu.current(on), &*cpu.own);
    loop {
        for event in context.watchers(on, key).filter(|event| !event.counter.is_stopped()) {
            work(event);
        }
        if core::ptr::eq(context, own) || !own.is_watching(on, key) {
            return;
        }
        context = own;
    }
}

fn is_excluded(cpu: &PerCpu, on: &OnCpu, event: &Event, user: bool) -> bool {
    event.attr.has(if user { AttrFlags::EXCLUDE_USER } else { AttrFlags::EXCLUDE_KERNEL })
        || event.attr.has(AttrFlags::EXCLUDE_IDLE) && cpu.current(on).tid == 0
}

/// Counts one hit, and says whether it ends a period. Hits at different levels can interleave.
fn count_hit(event: &Event) -> bool {
    let (counter, period) = (&event.counter, event.counter.period());
    counter.total.add_atomic(1);
    let next = |due: u64| (due.wrapping_sub(counter.total()) as i64 <= 0).then(|| due.wrapping_add(period));
    period != 0 && counter.due.try_update(next).is_ok()
}

/// Inside the core itself, a sample makes do with the counts as they were last folded in.
#[inline(never)]
fn fold_group<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event) {
    cpu.try_enter(on, |cpu| event.leader(on).members(on).for_each(|member| cpu.fold(member)));
}

#[inline(always)]
fn sample<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event, data: &SampleData<'_, P>) {
    if event.counter.reads_group() {
        core::hint::cold_path();
        fold_group(cpu, on, event);
    }
    // Stopping is left to the deferred interrupt, since no driver is there to do it.
    _ = take_sample(Here::new(&cpu.state, on), event, data, true);
}

/// Takes the sample of a hit that has ended a period.
#[inline(always)]
fn sample_hit<P: Platform>(
    cpu: &Cpu<P>,
    on: &OnCpu,
    event: &Event,
    at: &Precise<'_>,
    regs: Option<&P::Regs>,
    payload: &Payload<'_>,
) {
    sample(cpu, on, event, &SampleData { at, regs, time: P::now(), period: event.counter.period(), payload });
}

/// Counts one of the [`software`] events, at `regs` or else here.
#[inline]
pub(crate) fn count<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, key: u64, regs: Option<&P::Regs>, addr: u64) {
    if cpu.state.is_watching(on, key) {
        count_watched(cpu, on, key, regs, addr);
    }
}

fn count_watched<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, key: u64, regs: Option<&P::Regs>, addr: u64) {
    let (state, level) = (&cpu.state, P::level() as usize);
    if state.counting[level].get() {
        state.tally.recursion[level].add_atomic(1);
        return;
    }
    state.counting[level].set(true);
    for_watchers(state, on, key, |event| {
        count_at(cpu, on, event, regs, addr);
    });
    state.counting[level].set(false);
}

#[inline(never)]
fn count_at<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event, regs: Option<&P::Regs>, addr: u64) {
    if !is_excluded(&cpu.state, on, event, regs.is_some_and(P::is_user)) && count_hit(event) {
        let regs = regs.cloned().unwrap_or_else(P::current_regs);
        sample_hit(cpu, on, event, &Precise { addr, ..place::<P>(&regs) }, Some(&regs), NO_PAYLOAD);
    }
}

/// Counts one debug exception in each breakpoint that one of its `hits` is a hit of. Those exceptions do not nest,
/// so none is dropped. One in the kernel takes its level's slot only to show that its wake-ups may feed themselves.
pub(crate) fn count_breakpoints<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, regs: &P::Regs, hits: &[Breakpoint]) {
    let slot = &cpu.state.counting[P::level() as usize];
    let was_taken = slot.get();
    slot.set(was_taken || !P::is_user(regs));
    for_watchers(&cpu.state, on, BREAKPOINT_KEY, |event| {
        if let Some(own) = event.watch.get().filter(|own| hits.iter().any(|hit| own.covers(hit))) {
            count_at(cpu, on, event, Some(regs), own.address);
        }
    });
    slot.set(was_taken);
}

/// Takes the samples of clocks whose periods have ended.
pub(crate) fn sample_clocks<P: Platform>(cpu: &Cpu<P>, irqs: &IrqsOff, regs: &P::Regs) {
    for_watchers(&cpu.state, irqs, software::CPU_CLOCK, |event| sample_clock(cpu, irqs, event, regs));
}

#[inline(never)]
fn sample_clock<P: Platform>(cpu: &Cpu<P>, irqs: &IrqsOff, event: &Event, regs: &P::Regs) {
    let (counter, now) = (&event.counter, P::now());
    counter.total.set(event.total(now));
    if counter.left() > 0 {
        return;
    }
    if is_excluded(&cpu.state, irqs, event, P::is_user(regs)) {
        event.next_period();
    } else {
        let here = Here::new(&cpu.state, irqs);
        _ = count_interrupt::<P>(here, event, now);
        let (at, period) = (&place::<P>(regs), next_period::<P>(here, event));
        sample(
            cpu,
            irqs,
            event,
            &SampleData { at, regs: Some(regs), time: now, period, payload: NO_PAYLOAD },
        );
    }
    // However slow that was, leave the interrupted code some time before the next.
    counter.total.set(event.total(P::now()));
    counter.set_left(counter.left().max(MIN_CLOCK_PERIOD_NS as i64 / 2));
}

/// Handles a hit of `tracepoint`, at any level.
pub(crate) fn on_tracepoint<P: Platform>(tracepoint: &'static Tracepoint, ip: u64, fill: Fill<'_>) {
    masked::<P, _>(|on| {
        let key = tracepoint_key(tracepoint);
        let Some(cpu) = P::cpu().filter(|cpu| cpu.state.is_watching(on, key)) else { return };
        with_raw_data(cpu, tracepoint, fill, |raw| {
            for_watchers(&cpu.state, on, key, |event| count_tracepoint(cpu, on, event, ip, raw));
        });
    });
}

/// Handles a hit of a [system call's](crate::trace::Syscall) tracepoint. As on Linux, it counts whichever ring an
/// event asks for, and its sample is placed where the program made the call.
pub(crate) fn on_syscall<P: Platform>(tracepoint: &'static Tracepoint, ip: u64, fill: Fill<'_>) {
    masked::<P, _>(|on| {
        let key = tracepoint_key(tracepoint);
        let Some(cpu) = P::cpu().filter(|cpu| cpu.state.is_watching(on, key)) else { return };
        with_raw_data(cpu, tracepoint, fill, |raw| {
            for_watchers(&cpu.state, on, key, |event| count_syscall(cpu, on, event, ip, raw));
        });
    });
}

#[inline(always)]
fn count_syscall<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event, ip: u64, raw: &Payload<'_>) {
    if count_hit(event) {
        let regs = P::user_regs();
        let at = &regs.as_ref().map_or(Precise { ip, ..Precise::default() }, place::<P>);
        sample_hit(cpu, on, event, at, regs.as_ref(), raw);
    }
}

/// Hands a hit to the events of a `task` that is not running. Only those bound to this CPU may write here.
pub(crate) fn on_tracepoint_about<P: Platform>(
    task: &Arc<Context>,
    tracepoint: &'static Tracepoint,
    ip: u64,
    fill: Fill<'_>,
) {
    if task.wakeable.get() & tracepoint.bit() == 0 {
        return;
    }
    masked::<P, _>(|on| {
        let (key, Some(cpu)) = (tracepoint_key(tracepoint), P::cpu()) else { return };
        let Some(task) = task.try_hold(THREAD).ok().or_else(|| wait_for(cpu, on, task)) else {
            tracepoint.missed.add_atomic(1);
            return;
        };
        let is_due = |event: &&Arc<Event>| {
            let is_its_copy = |other: &Event| Arc::ptr_eq(&other.shared, &event.shared);
            event.key == Some(key)
                && event.cpu == Some(cpu.state.id)
                && event.times.enabled.is_going()
                && !event.counter.is_stopped()
                // An event that both tasks have inherited has had this hit already.
                && !cpu.state.current(on).watchers(on, key).any(is_its_copy)
        };
        if let Some(first) = task.wakeable.iter().position(|event| is_due(&event)) {
            with_raw_data(cpu, tracepoint, fill, |raw| {
                task.wakeable[first..]
                    .iter()
                    .filter(is_due)
                    .for_each(|event| count_tracepoint(cpu, on, event, ip, raw));
            });
        }
    });
}

/// Waits for a request to let go of a sleeping `task`. The holder may want a lock that the waker has, so the wait
/// is bounded. Inside the core there is none, since this CPU may be the holder.
#[cold]
fn wait_for<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, task: &Arc<Context>) -> Option<ContextGuard> {
    cpu.try_enter(on, |_| ())?;
    let deadline = P::now() + HOLD_NS;
    let may_try = |&tries: &u32| tries < HOLD_ATTEMPTS.start || P::now() < deadline;
    (0..HOLD_ATTEMPTS.end).take_while(may_try).find_map(|_| {
        // Where emulated CPUs take turns, this is what lets the holder run.
        core::hint::spin_loop();
        task.try_hold(THREAD).ok()
    })
}

/// Takes this level's recursion slot and gives `work` the raw data of a hit, or else drops the hit.
#[inline(always)]
fn with_raw_data<P: Platform>(
    cpu: &Cpu<P>,
    tracepoint: &'static Tracepoint,
    fill: Fill<'_>,
    work: impl FnOnce(&Payload<'_>),
) {
    let (state, level) = (&cpu.state, P::level() as usize);
    if state.tracing[level].get().is_some() {
        tracepoint.dropped.add_atomic(1);
        state.tally.recursion[level].add_atomic(1);
        return;
    }
    state.tracing[level].set(Some(tracepoint));
    let mut buffer = [MaybeUninit::uninit(); MAX_RAW_WORDS];
    let raw = (tracepoint.id() as u32, fill(&mut buffer, (state.current_ids.get() >> 32) as u32));
    work(&Payload { raw, ..Payload::default() });
    state.tracing[level].set(None);
}

#[inline(always)]
fn count_tracepoint<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event, ip: u64, raw: &Payload<'_>) {
    if !is_excluded(&cpu.state, on, event, false) && count_hit(event) {
        sample_hit(cpu, on, event, &Precise { ip, ..Precise::default() }, None, raw);
    }
}
