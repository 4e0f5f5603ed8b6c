//! Events that the kernel counts itself: hooks, clocks and tracepoints.
//!
//! Taking a sample can cause another hit: the ring's own path has a tracepoint, and a call chain can
//! fault. Each level has one slot, and a hit that finds its level's slot taken is dropped and counted.

use core::mem::MaybeUninit;

use crate::{
    Cpu, IrqsOff, OnCpu, Platform,
    abi::{AttrFlags, software},
    cpu::masked,
    event::{Event, Source},
    overflow,
    sample::Occurrence,
    trace::{Fill, MAX_RAW_WORDS, Tracepoint},
};

/// The shortest period of a clock.
pub(crate) const MIN_CLOCK_PERIOD_NS: u64 = 10_000;

/// Whether any running event may have `key`.
#[inline(always)]
pub(crate) fn is_watched<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, key: u64) -> bool {
    cpu.current(on).list(key).get(on).is_some() || cpu.own.list(key).get(on).is_some()
}

/// Calls `work` for each running event with `key` that counts here and now.
#[inline(always)]
fn for_watchers<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, key: u64, mut work: impl FnMut(&Event<P::Pmu>)) {
    let mut next = cpu.current(on).list(key).get(on);
    let mut then = cpu.own.list(key).get(on);
    while let Some(event) = next.or_else(|| then.take()) {
        next = event.next_watcher.get(on);
        if event.key == key && !event.counter.is_stopped() {
            work(event);
        }
    }
}

#[inline(always)]
fn is_excluded<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event<P::Pmu>, user: bool) -> bool {
    let ring = if user { AttrFlags::EXCLUDE_USER } else { AttrFlags::EXCLUDE_KERNEL };
    event.attr.flags.intersects(ring | AttrFlags::EXCLUDE_IDLE)
        && (event.attr.has(ring) || cpu.current(on).tid == 0)
}

/// Counts one hit, and says whether it ends a period. Hits at different levels can interleave.
#[inline(always)]
fn count_hit<P: Platform>(event: &Event<P::Pmu>) -> bool {
    let counter = &event.counter;
    counter.total.add_atomic(1);
    while counter.period() != 0 {
        let due = counter.due.get();
        if due.wrapping_sub(counter.total()) as i64 > 0 {
            break;
        }
        if counter.due.swap_if(due, due.wrapping_add(counter.period())) {
            return true;
        }
    }
    false
}

#[inline(always)]
fn sample<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event<P::Pmu>, occurrence: &Occurrence<'_, P>) {
    if event.counter.reads_group() {
        fold_group(cpu, on, event);
    }
    // Stopping is left to the deferred interrupt, since no driver is there to do it.
    let _ = overflow::sample(cpu, on, event, P::now(), occurrence, true);
}

/// Inside the core itself, a sample makes do with the counts as they were last folded in.
#[inline(never)]
fn fold_group<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event<P::Pmu>) {
    cpu.try_enter(on, |busy| event.leader(on).members(on).for_each(|member| busy.fold(member)));
}

/// Counts one of the [`software`] events, at `regs` or else here.
#[inline(always)]
pub(crate) fn count<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, key: u64, regs: Option<&P::Regs>, addr: u64) {
    if is_watched(cpu, on, key) {
        count_watched(cpu, on, key, regs, addr);
    }
}

#[inline(never)]
fn count_watched<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, key: u64, regs: Option<&P::Regs>, addr: u64) {
    let level = P::level() as usize;
    if cpu.counting[level].get() {
        cpu.tally.recursion[level].add_atomic(1);
        return;
    }
    cpu.counting[level].set(true);
    for_watchers(cpu, on, key, |event| {
        if !is_excluded(cpu, on, event, regs.is_some_and(P::is_user)) && count_hit::<P>(event) {
            let regs = regs.cloned().unwrap_or_else(P::current_regs);
            sample(cpu, on, event, &Occurrence { addr, ..Occurrence::at(&regs, event.counter.period()) });
        }
    });
    cpu.counting[level].set(false);
}

/// Takes the samples of clocks whose periods have ended.
pub(crate) fn sample_clocks<P: Platform>(cpu: &Cpu<P>, irqs: &IrqsOff, regs: &P::Regs) {
    for_watchers(cpu, irqs, software::CPU_CLOCK, |event| {
        let (counter, now) = (&event.counter, P::now());
        counter.total.set(event.total(now));
        if counter.period() == 0 || counter.left() > 0 {
            return;
        }
        let period = overflow::next_period(event);
        if !is_excluded(cpu, irqs, event, P::is_user(regs)) {
            let _ = overflow::count_interrupt(cpu, irqs, event, now);
            sample(cpu, irqs, event, &Occurrence::at(regs, period));
        }
        // However slow that was, leave the interrupted code some time before the next.
        counter.total.set(event.total(P::now()));
        counter.set_left(counter.left().max(MIN_CLOCK_PERIOD_NS as i64 / 2));
    });
}

/// Handles a hit of `tracepoint`, at any level.
pub(crate) fn on_tracepoint<P: Platform>(tracepoint: &'static Tracepoint, ip: u64, fill: Fill<'_>) {
    masked::<P, _>(
        #[inline(always)]
        |on| {
            let key = Source::tracepoint_key(tracepoint);
            let Some(cpu) = P::cpu().filter(|cpu| is_watched(cpu, on, key)) else { return };
            let level = P::level() as usize;
            if cpu.tracing[level].get().is_some() {
                tracepoint.dropped.add_atomic(1);
                cpu.tally.recursion[level].add_atomic(1);
                return;
            }
            cpu.tracing[level].set(Some(tracepoint));
            let mut buffer = [MaybeUninit::uninit(); MAX_RAW_WORDS];
            let raw = fill(&mut buffer, (cpu.current_ids.get() >> 32) as u32);
            for_watchers(
                cpu,
                on,
                key,
                #[inline(always)]
                |event| {
                    if is_excluded(cpu, on, event, false) || !count_hit::<P>(event) {
                        return;
                    }
                    // The short way needs only the privilege level, and the compiler gathers no more for it.
                    let period = event.counter.period();
                    if !overflow::sample_quickly(
                        cpu,
                        on,
                        event,
                        P::now(),
                        &Occurrence { ip, raw, ..Occurrence::at(&P::current_regs(), period) },
                    ) {
                        sample(
                            cpu,
                            on,
                            event,
                            &Occurrence { ip, raw, ..Occurrence::at(&P::current_regs(), period) },
                        );
                    }
                },
            );
            cpu.tracing[level].set(None);
        },
    );
}
