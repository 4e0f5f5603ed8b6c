//! The events chosen to run together on one PMU, with their plan.
//!
//! A task keeps its assignments while it is switched out. If neither its events nor its CPU's have changed
//! when it comes back, the context switch commits them again without looking at any event.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use core::{hint::cold_path, iter, ptr, slice};

use arrayvec::ArrayVec;

use crate::abi::AttrFlags;
use crate::event::{Event, Events, State};
use crate::pmu::{Counter, MAX_COUNTERS, Pmu, Schedule, kind::TypedPmu};
use crate::sync::OnCpu;

pub(crate) struct Assignment<M: Pmu> {
    events: Events,
    /// Their counters, as the driver is lent them.
    counters: ArrayVec<*const Counter<M::Config>, MAX_COUNTERS>,
    plan: M::Plan,
    /// Whether they are an exclusive group, which is the first on the PMU and the last.
    is_exclusive: bool,
    /// The task's thread, and the PMU's stamp when this was chosen.
    pub owner: u32,
    pub stamp: u64,
}

// SAFETY: the pointers stand for shared references into `events`, which are `Sync`.
unsafe impl<M: Pmu> Send for Assignment<M> {}

impl<M: Pmu> Default for Assignment<M> {
    fn default() -> Self {
        let (events, counters, plan) = Default::default();
        Self { events, counters, plan, is_exclusive: false, owner: 0, stamp: 0 }
    }
}

impl<M: Pmu> Assignment<M> {
    pub fn events(&self) -> &Events {
        &self.events
    }

    /// The index of `event`, if it is among them.
    #[inline(always)]
    pub fn place_of(&self, event: &Event) -> Option<usize> {
        let is_its = |counter: &*const Counter<M::Config>| ptr::addr_eq(*counter, &*event.counter);
        let likely = event.place.get() as usize;
        if self.counters.get(likely).is_some_and(is_its) {
            return Some(likely);
        }
        cold_path();
        self.counters.iter().position(is_its)
    }

    #[inline]
    pub fn clear(&mut self, pmu: &TypedPmu<M>) {
        self.counters.clear();
        self.events.clear();
        self.is_exclusive = false;
        pmu.pmu.clear(&mut self.plan);
    }

    /// Adds the members of a group that want a counter of this PMU, if the driver finds room for them all.
    #[inline(always)]
    pub fn try_add(&mut self, pmu: &TypedPmu<M>, on: &OnCpu, leader: &Arc<Event>) -> bool {
        // Most groups are one event, for which the loops here and in the driver fall away.
        let is_plain = leader.is_last(on) && !self.is_exclusive && !leader.attr.has(AttrFlags::EXCLUSIVE);
        if is_plain && leader.pmu() == Some(pmu.kind()) {
            self.try_add_all(pmu, iter::once(&**leader), |_| leader.clone())
        } else {
            self.try_add_group(pmu, on, leader)
        }
    }

    #[inline(never)]
    fn try_add_group(&mut self, pmu: &TypedPmu<M>, on: &OnCpu, leader: &Event) -> bool {
        let wants_counter = |event: &&Event| event.pmu() == Some(pmu.kind()) && event.is(State::On);
        let is_exclusive = leader.attr.has(AttrFlags::EXCLUSIVE);
        let may_join = !self.is_exclusive && (!is_exclusive || self.events.is_empty());
        let fits = may_join && self.try_add_all(pmu, leader.members(on).filter(wants_counter), Event::share);
        self.is_exclusive |= fits && is_exclusive;
        fits
    }

    /// The `events` must be of this PMU.
    #[inline(always)]
    fn try_add_all<'a>(
        &mut self,
        pmu: &TypedPmu<M>,
        events: impl Iterator<Item = &'a Event> + Clone,
        share: impl Fn(&Event) -> Arc<Event>,
    ) -> bool {
        let placed = self.counters.len();
        let lend = |event: &Event| self.counters.try_push(ptr::from_ref(&*event.counter).cast()).is_ok();
        let fits = events.clone().all(lend) && {
            // SAFETY: as in `schedule`. The new events are borrowed, and are of the kind whose driver is `M`.
            let counters =
                unsafe { slice::from_raw_parts(self.counters.as_ptr().cast(), self.counters.len()) };
            pmu.pmu.plan(&mut self.plan, counters, placed)
        };
        if !fits {
            self.counters.truncate(placed);
            return false;
        }
        for event in events {
            event.place.set(self.events.len() as u64);
            self.events.push(share(event));
        }
        true
    }

    pub fn schedule(&self) -> Schedule<'_, M> {
        // SAFETY: a reference has a pointer's layout, and `events` keeps the counters alive.
        let counters = unsafe { slice::from_raw_parts(self.counters.as_ptr().cast(), self.counters.len()) };
        Schedule { plan: &self.plan, counters, owner: self.owner }
    }
}
