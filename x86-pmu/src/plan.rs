//! Giving events their counters and shared MSRs, without touching either.
//!
//! Counters are a bipartite matching, grown one event at a time along augmenting paths: if any assignment of
//! the events exists, this finds one. Shared MSRs are independent of counters, and are just values claimed.

use alloc::format;
use alloc::string::String;

use perf::pmu::MAX_COUNTERS;

use crate::Event;
use crate::probe::{Capabilities, Shared};
use crate::registers::{Counter, Counters};

/// The place in a plan of the auxiliary event, which belongs to no user. No PMU has this many counters.
const AUXILIARY: usize = MAX_COUNTERS - 1;

/// An assignment of events to counters.
#[derive(Clone, Debug)]
pub struct Plan {
    used: Counters,
    /// Counters that the events on them cannot leave, as a failed search has shown.
    crowded: Counters,
    pub(crate) needs: Needs,
    counter_of: [Counter; MAX_COUNTERS],
    allowed: [Counters; MAX_COUNTERS],
    event_on: [u8; 64],
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            used: Counters::NONE,
            crowded: Counters::NONE,
            needs: Needs::default(),
            counter_of: Default::default(),
            allowed: Default::default(),
            event_on: [0; 64],
        }
    }
}

/// What the events of a plan need besides a counter each.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// Bit `k` is set if `values[k]` is claimed.
    claimed: u8,
    auxiliary: bool,
    /// By [`Shared`].
    values: [u64; 4],
}

impl Needs {
    /// Whether there is nothing but counters to program.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.claimed == 0
    }

    /// The value of the shared MSR at `index`, if an event depends on it.
    #[inline]
    pub fn value(&self, index: usize) -> Option<u64> {
        self.values.get(index).copied().filter(|_| self.claimed >> index & 1 != 0)
    }

    /// Claims a register for `value`, sharing one that has it already.
    fn claim(&mut self, found: &Capabilities, shared: Shared, value: u64) -> bool {
        let first = shared as usize;
        let choices = first..=if shared == Shared::Offcore0 { Shared::Offcore1 as usize } else { first };
        let accepts = |k: usize, value: u64| found.shared_bits[k] != 0 && value & !found.shared_bits[k] == 0;
        if choices.clone().any(|k| self.value(k) == Some(value)) {
            return true;
        }
        let Some(free) = choices.clone().find(|&k| self.value(k).is_none()) else { return false };
        // The two offcore registers need not have the same bits, so the earlier value may have to move over.
        let other = first + choices.end() - free;
        if accepts(free, value) {
            self.values[free] = value;
        } else if !accepts(other, value) {
            return false;
        } else if self.value(other).is_none() {
            self.values[other] = value;
            self.claimed |= 1 << other;
            return true;
        } else if accepts(free, self.values[other]) {
            self.values[free] = core::mem::replace(&mut self.values[other], value);
        } else {
            return false;
        }
        self.claimed |= 1 << free;
        true
    }
}

/// Why an event does not fit.
enum Obstacle {
    /// Every counter that it and the events in its way could use is taken.
    Counters(Counters),
    Shared(Shared),
}

impl Plan {
    #[inline]
    pub(crate) fn clear(&mut self) {
        (self.used, self.crowded) = (Counters::NONE, Counters::NONE);
        (self.needs.claimed, self.needs.auxiliary) = (0, false);
    }

    /// The counter of the event at `index`.
    #[inline]
    pub fn counter(&self, index: usize) -> Counter {
        self.counter_of[index % MAX_COUNTERS]
    }

    /// The counters of the events, in order, and then others that mean nothing.
    #[inline]
    pub(crate) fn counters(&self) -> &[Counter] {
        &self.counter_of
    }

    /// The counter that the plan spends on Golden Cove's auxiliary event, if any.
    #[inline]
    pub fn auxiliary(&self) -> Option<Counter> {
        self.needs.auxiliary.then(|| self.counter(AUXILIARY))
    }

    /// The index of the event on `counter`, which must be in use.
    #[inline]
    pub(crate) fn event(&self, counter: Counter) -> usize {
        self.event_on[counter.index()].into()
    }

    /// Places `events[placed..]`, all or none.
    #[inline]
    pub(crate) fn extend(&mut self, found: &Capabilities, events: &[&Event], placed: usize) -> bool {
        // A lone event without a shared MSR is the usual case, and has nothing to undo.
        match events.get(placed..) {
            Some([event]) if event.config().parameter.is_none() && placed < AUXILIARY => {
                let allowed = event.config().allowed_on(found);
                !(allowed - self.crowded).is_empty()
                    && self.place(placed, allowed).map_err(|full| self.crowded = self.crowded | full).is_ok()
            }
            _ => self.try_extend(found, events, placed).is_ok(),
        }
    }

    fn try_extend(&mut self, found: &Capabilities, events: &[&Event], placed: usize) -> Result<(), Obstacle> {
        let before = self.needs;
        let mut next = placed;
        let outcome = events.iter().skip(placed).try_for_each(|event| {
            let config = event.config();
            if next >= AUXILIARY {
                return Err(Obstacle::Counters(found.counters));
            }
            if let Some((shared, value)) = config.parameter
                && !self.needs.claim(found, shared, value)
            {
                return Err(Obstacle::Shared(shared));
            }
            if config.needs_auxiliary && !self.needs.auxiliary {
                self.place(AUXILIARY, Counters::general(0, 3) & found.counters)
                    .map_err(Obstacle::Counters)?;
                self.needs.auxiliary = true;
            }
            self.place(next, config.allowed_on(found)).map_err(Obstacle::Counters)?;
            next += 1;
            Ok(())
        });
        if outcome.is_err() {
            // Earlier events may have moved meanwhile, but each still has a counter that suits it.
            let auxiliary = (self.needs.auxiliary && !before.auxiliary).then_some(AUXILIARY);
            for index in (placed..next).chain(auxiliary) {
                self.used.0 &= !self.counter(index).bit();
            }
            self.needs = before;
        }
        outcome
    }

    /// Gives the event at `index` one of `allowed`, or returns the counters that are too few.
    #[inline]
    fn place(&mut self, index: usize, allowed: Counters) -> Result<(), Counters> {
        self.allowed[index % MAX_COUNTERS] = allowed;
        let mut tried = Counters::NONE;
        if self.take_free(index, allowed) || self.displace(index, &mut tried) { Ok(()) } else { Err(tried) }
    }

    /// Fixed counters go first, as no other event can use them.
    #[inline]
    fn take_free(&mut self, index: usize, allowed: Counters) -> bool {
        let free = allowed - self.used;
        let Some(counter) = (free - Counters::GENERAL).first().or(free.first()) else { return false };
        self.used.0 |= counter.bit();
        self.assign(index, counter);
        true
    }

    /// Finds the event at `index` a counter whose event can move on. Recurses once per counter at most.
    fn displace(&mut self, index: usize, tried: &mut Counters) -> bool {
        let candidates = self.allowed[index % MAX_COUNTERS] - *tried;
        *tried = *tried | candidates;
        for counter in candidates.iter() {
            let other = self.event(counter);
            let elsewhere = self.allowed[other % MAX_COUNTERS] - *tried;
            if !elsewhere.is_empty() && (self.take_free(other, elsewhere) || self.displace(other, tried)) {
                self.assign(index, counter);
                return true;
            }
        }
        false
    }

    #[inline]
    fn assign(&mut self, index: usize, counter: Counter) {
        self.counter_of[index % MAX_COUNTERS] = counter;
        self.event_on[counter.index()] = index as u8;
    }
}

/// Names the constraint that keeps `events` from running together.
pub fn conflict(found: &Capabilities, events: &[&Event]) -> String {
    match Plan::default().try_extend(found, events, 0) {
        Ok(()) => "the events fit together".into(),
        Err(Obstacle::Shared(Shared::LoadLatency)) => {
            "there is one load-latency threshold register, and the events want different ldlat values".into()
        }
        Err(Obstacle::Shared(Shared::Frontend)) => {
            "there is one front-end register, and the events want different frontend values".into()
        }
        Err(Obstacle::Shared(_)) => {
            "there are two offcore response registers, and the events want more offcore_rsp values".into()
        }
        Err(Obstacle::Counters(full)) => {
            let confined = |allowed: Counters| (allowed - full).is_empty();
            let rivals = events.iter().filter(|event| confined(event.config().allowed_on(found))).count();
            let auxiliary = confined(Counters::general(0, 3) & found.counters)
                && events.iter().any(|event| event.config().needs_auxiliary);
            let also = if auxiliary { " and the auxiliary event of load latency" } else { "" };
            format!("{rivals} events{also} can run only on {full}")
        }
    }
}
