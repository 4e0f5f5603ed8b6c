//! Giving events their counters and shared MSRs, without touching either.
//!
//! Counters are a bipartite matching, grown one event at a time along augmenting paths: if any assignment of
//! the events exists, this finds one. Shared MSRs are independent of counters, and are just values claimed.

use alloc::format;
use alloc::string::String;
use core::ops::Range;

use perf::pmu::MAX_COUNTERS;

use crate::capabilities::{Capabilities, SharedMsr};
use crate::config::Config;
use crate::registers::{Counter, Counters};
use crate::topdown::Role;
use crate::{Event, amd};

/// The place in a plan of the auxiliary event, which belongs to no user. No PMU has this many counters.
const AUXILIARY: usize = MAX_COUNTERS - 1;
/// The places of AMD's merge events begin here, one for each pair of counters. Its PMUs have 15 counters at most.
const FIRST_MERGE: usize = AUXILIARY - 8;
const AUXILIARY_COUNTERS: Counters = Counters::general(0, 3);
/// In [`Needs::claimed`], after the shared MSRs.
const METRICS: u8 = 1 << 4;
const BRANCH_FILTER: u8 = 1 << 5;
const MERGES: u8 = 1 << 6;

/// An assignment of events to counters.
#[derive(Clone, Debug)]
pub struct Plan {
    used: Counters,
    /// Counters that the events on them cannot leave, as a failed search has shown.
    crowded: Counters,
    pub(crate) needs: Needs,
    counter_of: [Counter; MAX_COUNTERS],
    allowed: [Counters; MAX_COUNTERS],
    event_on: [u8; Counter::LIMIT],
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            used: Counters::NONE,
            crowded: Counters::NONE,
            needs: Needs::default(),
            counter_of: Default::default(),
            allowed: Default::default(),
            event_on: [0; Counter::LIMIT],
        }
    }
}

/// What the events of a plan need besides a counter each.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// Bit `k` is set if `values[k]` is claimed.
    claimed: u8,
    auxiliary: bool,
    /// Where load latency excludes other events with PEBS: which of the two the plan has.
    is_load_latency: Option<bool>,
    /// The one filter of the branch records, if that is claimed.
    branch_filter: u64,
    /// The counters that have the merge event, if those are claimed.
    merges: Counters,
    /// By [`SharedMsr`].
    values: [u64; 4],
}

impl Needs {
    /// Whether there is nothing but counters to program.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.claimed == 0
    }

    /// Whether some events are top-down metrics of the event on fixed counter 3.
    pub fn has_metrics(&self) -> bool {
        self.claimed & METRICS != 0
    }

    /// The value of the register that filters branch records, if an event records them.
    pub fn branch_filter(&self) -> Option<u64> {
        (self.claimed & BRANCH_FILTER != 0).then_some(self.branch_filter)
    }

    /// The counters that have AMD's merge event.
    pub fn merges(&self) -> Counters {
        if self.claimed & MERGES != 0 { self.merges } else { Counters::NONE }
    }

    /// The value of the shared MSR at `index`, if an event depends on it.
    #[inline]
    pub fn value(&self, index: usize) -> Option<u64> {
        self.values.get(index).copied().filter(|_| self.claimed >> index & 1 != 0)
    }

    /// Claims a register for `value`, sharing one that has it already.
    fn claim(&mut self, found: &Capabilities, shared: SharedMsr, value: u64) -> bool {
        let first = shared as usize;
        let choices =
            first..=if shared == SharedMsr::Offcore0 { SharedMsr::Offcore1 as usize } else { first };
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
pub enum Obstacle {
    /// Every counter that it and the events in its way could use is taken.
    Counters(Counters),
    Shared(SharedMsr),
    /// Load latency and another event with PEBS.
    LoadLatency,
    /// Another event has a counter that this one reserves.
    Reserved,
    /// A metric has no `slots` before it, or another group has the register.
    Metrics,
    /// Another event filters branch records differently.
    BranchFilter,
    /// There is no counter for an event's merge event.
    Merge,
}

impl Plan {
    #[inline]
    pub(crate) fn clear(&mut self) {
        (self.used, self.crowded) = (Counters::NONE, Counters::NONE);
        (self.needs.claimed, self.needs.auxiliary, self.needs.is_load_latency) = (0, false, None);
    }

    /// The counter of the event at `index`, which must be in the plan.
    #[inline]
    pub fn counter(&self, index: usize) -> Counter {
        self.counter_of[index]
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
    #[inline(always)]
    pub(crate) fn extend(
        &mut self,
        found: &Capabilities,
        events: &[&Event],
        placed: usize,
    ) -> Result<(), Obstacle> {
        let mut needs_more = false;
        for (index, event) in (placed..).zip(&events[placed..]) {
            if index >= AUXILIARY {
                self.release(placed..index);
                return Err(Obstacle::Counters(found.counters));
            }
            let config = event.config();
            if let Err(full) = self.place(index, config.allowed_on(found)) {
                // The newcomers leave again, so only a search that met none of them holds for the next.
                if index == placed {
                    self.crowded = full;
                }
                self.release(placed..index);
                return Err(Obstacle::Counters(full));
            }
            needs_more |= config.has_needs;
        }
        if needs_more {
            self.meet_needs(found, events, placed).inspect_err(|_| self.release(placed..events.len()))?;
        }
        Ok(())
    }

    /// Claims what `events[placed..]` need besides their own counters, all or nothing.
    #[cold]
    fn meet_needs(&mut self, found: &Capabilities, events: &[&Event], placed: usize) -> Result<(), Obstacle> {
        let (mut needs, mut reserved) = (self.needs, Counters::NONE);
        for (index, config) in events.iter().map(|event| event.config()).enumerate().skip(placed) {
            if config.role == Role::Metric {
                self.give_slots_the_register(&events[..index], placed, config)?;
                needs.claimed |= METRICS;
            }
            if let Some((shared, value)) = config.parameter
                && !needs.claim(found, shared, value)
            {
                return Err(Obstacle::Shared(shared));
            }
            if let Some(filter) = config.branches {
                if needs.branch_filter().is_some_and(|other| other != filter.control) {
                    return Err(Obstacle::BranchFilter);
                }
                (needs.claimed, needs.branch_filter) = (needs.claimed | BRANCH_FILTER, filter.control);
            }
            if let Some(kind) = config.is_load_latency
                && *needs.is_load_latency.get_or_insert(kind) != kind
            {
                return Err(Obstacle::LoadLatency);
            }
            needs.auxiliary |= config.needs_auxiliary;
            reserved = reserved | config.reserves;
        }
        // One of them is the event's own.
        if (self.used & reserved).len() > 1 {
            return Err(Obstacle::Reserved);
        }
        if needs.auxiliary && !self.needs.auxiliary {
            self.place(AUXILIARY, AUXILIARY_COUNTERS & found.counters).map_err(Obstacle::Counters)?;
        }
        if found.is_amd() {
            needs.merges = self.place_merges(found, events, placed)?;
            needs.claimed |= MERGES;
        }
        (self.needs, self.used, self.crowded) = (needs, self.used | reserved, self.crowded | reserved);
        Ok(())
    }

    /// Confines each of `events[placed..]` that needs the merge event to an even counter, and takes the next one too.
    /// Returns all the merge events' counters. Every other event can move, so any pair will do.
    fn place_merges(
        &mut self,
        found: &Capabilities,
        events: &[&Event],
        placed: usize,
    ) -> Result<Counters, Obstacle> {
        let (before, mut taken) = (self.needs.merges(), Counters::NONE);
        for index in (placed..events.len()).filter(|&index| events[index].config().needs_merge) {
            self.release(index..index + 1);
            let odd = (amd::merge_counters(found) - before - taken).last().filter(|odd| {
                self.place(index, Counters(odd.bit() >> 1)).is_ok()
                    && self.place(FIRST_MERGE + odd.index() / 2, Counters(odd.bit())).is_ok()
            });
            let Some(odd) = odd else {
                self.used = self.used - taken;
                return Err(Obstacle::Merge);
            };
            taken.0 |= odd.bit();
        }
        Ok(before | taken)
    }

    /// Confines the `slots` of `metric`, which is among `before[placed..]`, to fixed counter 3.
    fn give_slots_the_register(
        &mut self,
        before: &[&Event],
        placed: usize,
        metric: &Config,
    ) -> Result<(), Obstacle> {
        let leads = |config: &Config| config.role == Role::Slots && config.rings == metric.rings;
        let slots = (placed..before.len()).rfind(|&index| leads(before[index].config()));
        let slots = slots.ok_or(Obstacle::Metrics)?;
        self.release(slots..slots + 1);
        self.place(slots, Counters::SLOTS).map_err(|_| Obstacle::Metrics)
    }

    /// Frees the counters of these events. Others may have moved for them, but each to a counter that suits it.
    #[inline]
    fn release(&mut self, events: Range<usize>) {
        for index in events {
            self.used.0 &= !self.counter(index).bit();
        }
    }

    /// Gives the event at `index` one of `allowed`, or returns the counters that are too few.
    #[inline]
    fn place(&mut self, index: usize, allowed: Counters) -> Result<(), Counters> {
        let mut tried = self.crowded;
        if (allowed - tried).is_empty() {
            return Err(tried);
        }
        self.allowed[index] = allowed;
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
    #[cold]
    fn displace(&mut self, index: usize, tried: &mut Counters) -> bool {
        let candidates = self.allowed[index] - *tried;
        *tried = *tried | candidates;
        for counter in candidates.iter() {
            let other = self.event(counter);
            let elsewhere = self.allowed[other] - *tried;
            if !elsewhere.is_empty() && (self.take_free(other, elsewhere) || self.displace(other, tried)) {
                self.assign(index, counter);
                return true;
            }
        }
        false
    }

    #[inline]
    fn assign(&mut self, index: usize, counter: Counter) {
        self.counter_of[index] = counter;
        self.event_on[counter.index()] = index as u8;
    }
}

/// Names the constraint that keeps `events` from running together.
pub fn conflict(found: &Capabilities, events: &[&Event]) -> String {
    match Plan::default().extend(found, events, 0) {
        Ok(()) => "the events fit together".into(),
        Err(Obstacle::Shared(SharedMsr::LoadLatency)) => {
            "there is one load-latency threshold register, and the events want different ldlat values".into()
        }
        Err(Obstacle::Shared(SharedMsr::Frontend)) => {
            "there is one front-end register, and the events want different frontend values".into()
        }
        Err(Obstacle::Shared(_)) => {
            "there are two offcore response registers, and the events want more offcore_rsp values".into()
        }
        Err(Obstacle::LoadLatency) => {
            "this core cannot sample load latency beside another precise event".into()
        }
        Err(Obstacle::Reserved) => {
            "under this hypervisor a precise event must have the general counters to itself, and cycles must \
             not need one of them"
                .into()
        }
        Err(Obstacle::BranchFilter) => {
            "a CPU has one filter for branch records, and the events want different ones".into()
        }
        Err(Obstacle::Merge) => {
            format!("event 0x003 takes two counters, and this PMU has {}", found.counters)
        }
        Err(Obstacle::Metrics) => {
            "there is one top-down metrics register, for one group of slots at a time".into()
        }
        Err(Obstacle::Counters(full)) if !(full & Counters::METRICS).is_empty() => {
            "the top-down metrics register gives each metric to one event at a time".into()
        }
        Err(Obstacle::Counters(full)) => {
            let confined = |allowed: Counters| (allowed - full).is_empty();
            let rivals = events.iter().filter(|event| confined(event.config().allowed_on(found))).count();
            let auxiliary = confined(AUXILIARY_COUNTERS & found.counters)
                && events.iter().any(|event| event.config().needs_auxiliary);
            let also = if auxiliary { " and the auxiliary event of load latency" } else { "" };
            format!("{rivals} events{also} can run only on {full}")
        }
    }
}
