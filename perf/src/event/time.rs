//! Enabled and running times, which are derived and never stored.
//!
//! A context's clock is a stopwatch on the system clock, and an event's two times are stopwatches on its
//! context's clock. Stopping the context therefore stops all its events, on a counter or not, without
//! touching them.
//!
//! A user page is the one copy. So the stopwatches are private to this file, and the functions that start or stop
//! one also rewrite the pages.

use super::{Event, State, context::ContextGuard};
use crate::platform::Platform;
use crate::sync::{OnCpu, RelaxedU64};

/// Time that passes, while it is going, at the rate of another clock.
///
/// Bit 0 says whether it is going. The rest is its value, less that clock's if so. Being one word, it
/// cannot be seen half changed.
#[derive(Default)]
pub(crate) struct Stopwatch(RelaxedU64);

impl Stopwatch {
    pub fn is_going(&self) -> bool {
        self.0.get() & 1 != 0
    }

    /// Its value when the driving clock reads `now`.
    pub fn at(&self, now: u64) -> u64 {
        let word = self.0.get();
        ((word & 1) * now).wrapping_add_signed(word as i64 >> 1)
    }

    /// Starts or stops it, and says whether that was a change.
    fn set_going(&self, going: bool, now: u64) -> bool {
        let changed = going != self.is_going();
        if changed {
            let start = 1u64.wrapping_sub(now << 1);
            self.0.add(if going { start } else { start.wrapping_neg() });
        }
        changed
    }
}

#[derive(Default)]
pub(crate) struct Times {
    pub enabled: Stopwatch,
    pub running: Stopwatch,
}

impl Event {
    /// The enabled and running times at system time `now`. `read`, samples and the user page all use this.
    pub fn times_at(&self, now: u64) -> (u64, u64) {
        let clock = self.context.clock.at(now);
        (self.times.enabled.at(clock), self.times.running.at(clock))
    }
}

impl ContextGuard {
    /// Starts or stops the context's clock, and rewrites every page that is not parked, on a counter or not.
    pub fn set_clock<P: Platform>(&self, on: &OnCpu, going: bool, now: u64) {
        self.context().clock.set_going(going, now);
        self.mapped.iter().for_each(|event| event.refresh_page::<P>(on));
    }

    /// Makes the times of `event`, or of its `whole` group, agree with their states and with whether the group
    /// `runs`. Hooks find a member while it runs.
    #[inline(always)]
    pub fn set_running<P: Platform>(&self, on: &OnCpu, event: &Event, whole: bool, runs: bool, now: u64) {
        let (leader, clock) = (event.leader(on), self.context().clock.at(now));
        let leader_is_on = leader.is(State::On);
        for member in event.group_if(on, whole) {
            let enabled = leader_is_on && member.is(State::On);
            let moved = member.times.running.set_going(enabled && runs, clock);
            if let Some(key) = member.key.filter(|_| moved) {
                self.set_watching(on, member, key, enabled && runs);
            }
            if member.times.enabled.set_going(enabled, clock) || moved {
                member.refresh_page::<P>(on);
            }
        }
    }

    /// Starts or stops the running times of a group whose enabled times are right. `clock` is the context's time.
    #[inline(always)]
    pub fn give_counters<P: Platform>(&self, on: &OnCpu, leader: &Event, runs: bool, clock: u64) {
        for member in leader.members(on) {
            if member.times.enabled.is_going() && member.times.running.set_going(runs, clock) {
                if let Some(key) = member.key {
                    self.set_watching(on, member, key, runs);
                }
                member.refresh_page::<P>(on);
            }
        }
    }
}
