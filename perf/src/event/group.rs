//! Groups: joining and leaving them, and acting on a change of state.
//!
//! A group that needs no counter starts and stops here. One that does is put in its PMU's queue, or taken out
//! of it, and the context is marked for the scheduler. Only the group is looked at, however many others
//! there are; and for a sibling that needs no counter, only that sibling.
#![allow(unsafe_code)]

use super::context::{ContextGuard, CpuInfo, Members, PmuContext, Slots, Turns};
use super::{Event, Source, State};
use crate::abi::AttrFlags as F;
use crate::sync::{NmiPtr, OnCpu};
use crate::{Result, platform::Platform, pmu::kind::PmuKind};

const SIDE_BAND: F = F::TASK.union(F::COMM).union(F::MMAP).union(F::MMAP2).union(F::MMAP_DATA);

impl Event {
    /// Its tracepoint's bit if a hit can reach it while its task sleeps, and otherwise zero.
    pub fn wakeable_bit(&self) -> u64 {
        match self.source {
            Source::Tracepoint(point) if self.cpu.is_some() && !point.is_syscall() => point.bit(),
            _ => 0,
        }
    }
}

impl ContextGuard {
    /// Adds `event`, alone or to the group of `leader`, which is a member. It must be the newest.
    pub fn add<P: Platform>(
        &mut self,
        on: &OnCpu,
        event: &Event,
        leader: Option<&Event>,
        now: u64,
    ) -> Result<()> {
        let (total, side_band) = (self.events.len() + 1, event.attr.flags.intersects(SIDE_BAND));
        self.events.reserve(total)?;
        self.side_band.reserve(if side_band { total } else { 0 })?;
        let switching = event.attr.has(F::CONTEXT_SWITCH);
        self.switching.reserve(if switching { total } else { 0 })?;
        let bit = event.wakeable_bit();
        self.wakeable.reserve(if bit != 0 { total } else { 0 })?;
        if let Some(kind) = event.pmu() {
            let (pmu, pinned) = (&mut self.pmus[kind.slot], leader.unwrap_or(event).attr.has(F::PINNED));
            pmu.flexible.leaders.reserve(total)?;
            pmu.pinned.leaders.reserve(if pinned { total } else { 0 })?;
        }
        self.events.set(event, true);
        self.side_band.set(event, side_band);
        self.switching.set(event, switching);
        event.rank.set(self.next_rank);
        self.next_rank += 1;
        if event.pmu().is_some() {
            self.turns = Turns::default();
        }
        self.breakpoints += usize::from(event.is_breakpoint());
        if let Some(leader) = leader {
            let last = leader.previous_member.get(on).unwrap_or(leader);
            // SAFETY: all are members, and `remove` clears the pointers to each before it goes.
            unsafe {
                event.leader.set(Some(leader));
                event.previous_member.set(Some(last));
                last.next_member.set(Some(event));
                leader.previous_member.set(Some(event));
            }
            leader.siblings.add(1);
        }
        let formats = &event.leader(on).group_formats;
        formats.set(formats.get() | event.group_format());
        if let Source::Tracepoint(tracepoint) = event.source {
            tracepoint.set_watched(true);
            self.wakeable.set(event, bit != 0);
            self.context().wakeable.set(self.context().wakeable.get() | bit);
        }
        self.update_group::<P>(on, event, now);
        Ok(())
    }

    /// Takes out `event`, if it is still a member. The others of a leader's group go on alone.
    pub fn remove<P: Platform>(&mut self, on: &OnCpu, event: &Event, now: u64) {
        assert!(event.is(State::Exited) && !event.times.enabled.is_going());
        if !self.events.set(event, false) {
            return;
        }
        self.side_band.set(event, false);
        self.switching.set(event, false);
        self.breakpoints -= usize::from(event.is_breakpoint());
        let mut next = event.next_member.get(on);
        if let Some((leader, previous)) = event.leader.get(on).zip(event.previous_member.get(on)) {
            // SAFETY: the new targets were already in the group, and leave it the same way.
            unsafe {
                previous.next_member.set(next);
                next.take().unwrap_or(leader).previous_member.set(Some(previous));
            }
            leader.siblings.add(u64::MAX);
        }
        let unlink = |event: &Event| {
            [&event.leader, &event.next_member, &event.previous_member].into_iter().for_each(NmiPtr::clear)
        };
        unlink(event);
        event.siblings.set(0);
        while let Some(orphan) = next {
            next = orphan.next_member.get(on);
            unlink(orphan);
            orphan.group_formats.set(orphan.group_format());
            orphan.counter.stopped.set(orphan.limit.is_spent());
            self.update_group::<P>(on, orphan, now);
        }
        if let Source::Tracepoint(tracepoint) = event.source {
            tracepoint.set_watched(false);
            let bit = event.wakeable_bit();
            if self.wakeable.set(event, false)
                && self.wakeable.iter().all(|other| other.wakeable_bit() != bit)
            {
                self.context().wakeable.set(self.context().wakeable.get() & !bit);
            }
        }
        if self.events.is_empty() {
            (self.events, self.side_band, self.switching, self.wakeable, self.rotate_at) = Default::default();
            self.pmus.iter_mut().for_each(|pmu| (pmu.pinned, pmu.flexible) = Default::default());
        }
    }

    /// Acts on the state of `event`. For a leader, that takes in the states of its whole group.
    #[inline(always)]
    pub fn update_group<P: Platform>(&mut self, on: &OnCpu, event: &Event, now: u64) {
        let (leader, members): (_, &mut Members) = (event.leader(on), self);
        if event.pmu().is_none() && !event.is_leader(on) {
            members.changed |= event.review;
            return self.set_running::<P>(on, event, false, leader.times.running.is_going(), now);
        }
        let (mut kind, mut needs_counters, mut review) = (None, false, 0);
        for member in leader.members(on) {
            kind = member.pmu().or(kind);
            needs_counters |= member.pmu().is_some() && member.is(State::On);
            review |= member.review;
        }
        members.changed |= review;
        let suits = |cpu: &CpuInfo| leader.may_run_on(cpu.id) && kind.is_none_or(|kind| cpu.has(kind));
        let can_run = leader.is(State::On) && members.cpu.is_some_and(suits);
        if let Some(&PmuKind { slot, .. }) = kind {
            let (pmu, queued) = (&mut members.pmus[slot], can_run && needs_counters);
            let queue = if leader.attr.has(F::PINNED) { &mut pmu.pinned } else { &mut pmu.flexible };
            members.changed |= Slots::from(queue.leaders.set(leader, queued) || queued) << slot;
            *queue.reach.get_mut() += usize::from(queued);
        }
        self.set_running::<P>(on, leader, true, can_run && !needs_counters, now);
    }

    /// Acts on the states of all groups.
    pub fn update_all<P: Platform>(&mut self, on: &OnCpu, now: u64) {
        for index in 0..self.events.len() {
            let event = self.events[index].clone();
            if event.is_leader(on) {
                self.update_group::<P>(on, &event, now);
            }
        }
        self.changed = Slots::MAX;
    }

    /// Acts on the pinned groups that the scheduler has put in the error state.
    pub fn drop_failed<P: Platform>(&mut self, on: &OnCpu, now: u64) {
        let failed =
            |pmu: &PmuContext| pmu.pinned.leaders.iter().rfind(|leader| leader.is(State::Error)).cloned();
        while let Some(leader) = self.pmus.iter().find_map(failed) {
            self.update_group::<P>(on, &leader, now);
        }
    }

    /// Notes that the context is on `cpu` from now on, which changes the groups that can run.
    pub fn move_to<P: Platform>(&mut self, on: &OnCpu, cpu: &'static CpuInfo, now: u64) {
        (self.cpu, self.multiplexed) = (Some(cpu), [0; 2]);
        self.update_all::<P>(on, now);
        self.park_pages::<P>(on);
    }
}
