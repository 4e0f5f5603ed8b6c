//! Timers that send signals: `alarm`, `setitimer` and `timer_create`.
//!
//! One thread of the process has a kick set for the earliest of them, and any thread that looks for signals
//! first fires those that are due. A timer on CPU time is looked at when it could be due at the earliest.

use alloc::collections::BTreeMap;

use super::Info;
use crate::{clock::Clock, process::State};

/// The least wait between two looks, so that a program with a tiny interval still gets to run.
const BREATH: u64 = 20_000;

/// By id. The three interval timers have negative ids.
#[derive(Default)]
pub struct Timers(pub BTreeMap<i32, Timer>);

#[derive(Clone, Copy)]
pub struct Timer {
    /// The `CLOCK_*` that the program named.
    pub clock: i32,
    /// It counts CPU time: that of this thread, or with `Some(None)` that of the process.
    pub cpu: Option<Option<u32>>,
    pub deadline: Option<u64>,
    pub interval: u64,
    /// The periods that the last signal stood for, less one.
    pub overrun: u64,
    /// What it sends, and to which thread if not to any.
    pub signal: Option<(Option<u32>, Info)>,
}

impl Timer {
    pub fn new(clock: i32, cpu: Option<Option<u32>>, signal: Option<(Option<u32>, Info)>) -> Timer {
        Timer { clock, cpu, deadline: None, interval: 0, overrun: 0, signal }
    }
}

impl Timers {
    pub fn forget_posix(&mut self) {
        self.0.retain(|&id, _| id < 0);
    }
}

impl State {
    /// The time on the clock that a timer's deadline is on.
    pub fn timer_time(&self, timer: &Timer, clock: &Clock) -> u64 {
        match timer.cpu {
            None => clock.monotonic(),
            Some(None) => self.cpu_time(),
            Some(Some(tid)) => self.members.get(&tid).map_or(0, |member| member.handle.cpu_time()),
        }
    }

    pub fn run_timers(&mut self, clock: &Clock) {
        if self.timers.0.is_empty() {
            return;
        }
        let (mut timers, mut soonest) = (core::mem::take(&mut self.timers), None);
        for timer in timers.0.values_mut() {
            let now = self.timer_time(timer, clock);
            if let Some(late) = timer.deadline.and_then(|deadline| now.checked_sub(deadline)) {
                timer.overrun = late.checked_div(timer.interval).unwrap_or(0);
                timer.deadline =
                    late.checked_rem(timer.interval).map(|part| (now - part).saturating_add(timer.interval));
                if let Some((tid, info)) = timer
                    .signal
                    .filter(|(tid, info)| self.pending(tid.unwrap_or(0)) & super::bit(info.signal) == 0)
                {
                    _ = self.send(tid, info);
                }
            }
            soonest = soonest.into_iter().chain(timer.deadline.map(|deadline| deadline - now)).min();
        }
        self.timers = timers;
        if let Some(keeper) = self.members.values().next() {
            keeper.handle.kick_at(soonest.map(|span: u64| clock.for_kernel(clock.after(span.max(BREATH)))));
        }
    }
}
