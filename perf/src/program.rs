//! The hardware events chosen to run together, with their plan.
//!
//! A task keeps its program while it is switched out. If neither its events nor its CPU's have changed
//! when it comes back, the switch commits that program again without looking at any event.
#![allow(unsafe_code)]

use core::{ptr::NonNull, slice};

use arrayvec::ArrayVec;

use crate::{
    event::Event,
    pmu::{Counter, MAX_COUNTERS, Pmu, Schedule},
};

/// A program's events are pointers that own nothing, so two rules keep them valid. An event leaves its
/// context only after the live program has been replaced by one without it. And that replacement changes
/// the stamp, so that any other program that names it is cleared before its events are looked at again.
pub(crate) struct Program<M: Pmu> {
    events: ArrayVec<NonNull<Event<M>>, MAX_COUNTERS>,
    plan: M::Plan,
    /// The CPU's stamp when this was chosen, or zero if it is known to be out of date.
    pub stamp: u64,
    /// Whether the CPU's and the task's flexible groups must take turns.
    pub rotates: [bool; 2],
    /// Whether anything in it, software events too, needs the timer.
    pub timed: bool,
}

// SAFETY: the pointers stand for shared references to events, which are `Sync`.
unsafe impl<M: Pmu> Send for Program<M> {}

impl<M: Pmu> Default for Program<M> {
    fn default() -> Self {
        Self {
            events: ArrayVec::new(),
            plan: M::Plan::default(),
            stamp: 0,
            rotates: [false; 2],
            timed: false,
        }
    }
}

impl<M: Pmu> Program<M> {
    #[inline(always)]
    pub fn events(&self) -> &[&Event<M>] {
        // SAFETY: a reference has a pointer's layout, and the type's rules keep the targets alive.
        unsafe { slice::from_raw_parts(self.events.as_ptr().cast(), self.events.len()) }
    }

    #[inline(always)]
    pub fn schedule(&self, owner: u32) -> Schedule<'_, M> {
        Schedule { plan: &self.plan, counters: counters(&self.events), owner }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.events.len()
    }

    #[inline(always)]
    pub fn clear(&mut self, pmu: Option<&M>) {
        if let Some(pmu) = pmu {
            pmu.clear(&mut self.plan);
        }
        self.events.clear();
        (self.rotates, self.timed) = ([false; 2], false);
    }

    /// Adds an event, for `place` to find room for. Returns false if the program is full.
    #[inline(always)]
    pub fn push(&mut self, event: &Event<M>) -> bool {
        self.events.try_push(event.into()).is_ok()
    }

    /// Extends the plan to the events after the first `placed`.
    #[inline(always)]
    pub fn place(&mut self, pmu: &M, placed: usize) -> bool {
        pmu.plan(&mut self.plan, counters(&self.events), placed)
    }

    #[inline(always)]
    pub fn truncate(&mut self, placed: usize) {
        self.events.truncate(placed);
    }

    #[inline(always)]
    pub fn position(&self, event: &Event<M>) -> Option<usize> {
        self.events.iter().position(|&other| other == event.into())
    }
}

#[inline(always)]
fn counters<M: Pmu>(events: &[NonNull<Event<M>>]) -> &[&Counter<M::Config>] {
    // SAFETY: as in `Program::events`; and an event is `repr(C)` with its counter first.
    unsafe { slice::from_raw_parts(events.as_ptr().cast(), events.len()) }
}
