//! Choosing which groups count, and switching between tasks.
//!
//! Every change goes the same way: choose a whole new program, then have the driver commit it. Groups are
//! tried in the order CPU-pinned, task-pinned, CPU-flexible, task-flexible. One that does not fit is
//! skipped, so it holds up nobody behind it.

use alloc::sync::Arc;
use core::mem;

use crate::{
    Cpu, IrqsOff, OnCpu, Platform,
    abi::{AttrFlags, software},
    context::{Context, Hold},
    cpu::{Busy, Local, NEVER},
    event::{Event, Source, State},
    overflow::{self, Flush},
    page,
    pmu::Pmu,
    program::Program,
    rotation::{self, Seat},
};

/// One pass over the groups, filling a program.
struct Chooser<'a, P: Platform> {
    cpu: &'a Cpu<P>,
    on: &'a OnCpu,
    program: &'a mut Program<P::Pmu>,
    /// An exclusive group has the PMU.
    closed: bool,
    now: u64,
    /// How many groups have started or stopped running.
    changes: usize,
}

impl<P: Platform> Chooser<'_, P> {
    /// Adds the group's hardware events to the program, if they all fit.
    #[inline(always)]
    fn try_group(&mut self, leader: &Event<P::Pmu>) -> Seat {
        if !leader.is(State::On) || !leader.may_run_on(self.cpu.id) {
            return Seat::Absent;
        }
        let (placed, mut fits) = (self.program.len(), !self.closed);
        let mut needs_counters = false;
        for member in leader.members(self.on).filter(|member| member.source.pmu() != 0) {
            if member.source.pmu() != self.cpu.pmu_type {
                return Seat::Absent;
            }
            if member.is(State::On) {
                needs_counters = true;
                fits &= self.program.push(member);
            }
        }
        if !needs_counters {
            return Seat::Unneeded;
        }
        let exclusive = leader.attr.has(AttrFlags::EXCLUSIVE);
        fits &= !exclusive || placed == 0;
        if fits && self.cpu.pmu.as_ref().is_ok_and(|pmu| self.program.place(pmu, placed)) {
            self.closed = exclusive;
            return Seat::Taken;
        }
        self.program.truncate(placed);
        Seat::Waiting
    }

    /// Tries one context's pinned or flexible groups. Returns whether any has started or stopped
    /// running, and whether any waits for one of the others.
    #[inline(never)]
    fn try_all(&mut self, hold: &Hold<P::Pmu>, leaders: &[Arc<Event<P::Pmu>>], pinned: bool) -> (bool, bool) {
        let (clock, placed) = (hold.context().clock.at(self.now), self.program.len());
        let (mut changed, mut waiting) = (0, false);
        for leader in leaders {
            let mut seat = self.try_group(leader);
            if seat == Seat::Waiting {
                if pinned {
                    leader.set_state(State::Error);
                } else if self.program.len() == placed {
                    seat = Seat::Blocked;
                } else {
                    waiting = true;
                }
            }
            leader.seat.set(seat as u64);
            let (enabled, running) = (leader.is(State::On), seat.runs());
            changed += usize::from(running != leader.running.is_going());
            for member in leader.members(self.on) {
                let on = member.is(State::On);
                hold.set_running(self.on, member, enabled && on, running && on, clock);
                if matches!(member.source, Source::Clock) {
                    self.program.timed |= running && on && member.attr.is_sampling();
                }
            }
        }
        self.changes += changed;
        (changed > 0, waiting)
    }

    #[inline(always)]
    fn try_list(&mut self, hold: &Hold<P::Pmu>, pinned: bool) -> (bool, bool) {
        let leaders = if pinned { &hold.pinned } else { &hold.flexible };
        if leaders.is_empty() { (false, false) } else { self.try_all(hold, leaders, pinned) }
    }
}

impl<P: Platform> Busy<'_, P> {
    /// Fills the spare program for `task`, or for the running one. Returns how many groups start or stop.
    #[inline(always)]
    fn choose(&mut self, task: Option<&Hold<P::Pmu>>, now: u64) -> usize {
        let Local { own, task: running, spare, stamp, .. } = &mut *self.local;
        let task = task.unwrap_or(running);
        spare.clear(self.cpu.pmu.as_ref().ok());
        let mut chooser =
            Chooser { cpu: self.cpu, on: self.on, program: spare, closed: false, now, changes: 0 };
        let (pinned_changed, _) = chooser.try_list(own, true);
        chooser.try_list(task, true);
        let (flexible_changed, own_waits) = chooser.try_list(own, false);
        let (_, task_waits) = chooser.try_list(task, false);
        let changes = chooser.changes;
        // Other tasks' programs assume that the same groups of the CPU's are running.
        *stamp += u64::from(pinned_changed | flexible_changed);
        (spare.stamp, spare.rotates) = (*stamp, [own_waits, task_waits]);
        spare.timed |= own_waits | task_waits;
        changes
    }

    /// Puts the spare program on the hardware. The one it replaces becomes the spare.
    #[inline(always)]
    fn load_spare(&mut self) {
        let Local { driver, task, spare, .. } = &mut *self.local;
        let owner = task.context().tid;
        commit(self.cpu, self.on, driver, (&task.program, owner), (spare, owner));
        mem::swap(&mut task.program, spare);
    }

    /// Chooses again for the running task, and commits. Returns how many groups started or stopped.
    #[inline(never)]
    pub fn reschedule(&mut self, irqs: &IrqsOff, now: u64) -> usize {
        self.local.toggled = 0;
        let changes = self.choose(None, now);
        self.load_spare();
        self.finish_change(irqs, now);
        changes
    }

    /// Switches a leader of the running task from off to on, or back. A program that measures parts of
    /// itself does so over and over, and then two programs take turns with nothing to choose.
    #[inline(always)]
    pub fn toggle(&mut self, irqs: &IrqsOff, leader: &Event<P::Pmu>, on: bool) {
        let now = P::now();
        leader.set_state(if on { State::On } else { State::Off });
        if self.local.toggled != leader.stream_id {
            let ran = leader.running.is_going();
            let alone = self.reschedule(irqs, now) == 1 && ran != on && leader.running.is_going() == on;
            let local = &mut *self.local;
            if alone && !local.spare.timed && !local.task.program.timed {
                local.toggled = leader.stream_id;
            }
            return;
        }
        let clock = leader.context.clock.at(now);
        for member in leader.members(irqs) {
            let runs = on && member.is(State::On);
            self.local.task.set_running(irqs, member, runs, runs, clock);
        }
        self.load_spare();
        // Other events may have moved to other counters.
        self.refresh_pages(&self.local.own, now);
        self.refresh_pages(&self.local.task, now);
    }

    /// Takes every event off the hardware, until the next `reschedule`. Their times go on.
    pub fn unload(&mut self) {
        self.local.spare.clear(self.cpu.pmu.as_ref().ok());
        self.load_spare();
    }

    #[inline(always)]
    fn finish_change(&mut self, irqs: &IrqsOff, now: u64) {
        self.refresh_pages(&self.local.own, now);
        self.refresh_pages(&self.local.task, now);
        if self.local.task.program.timed || self.local.deadline != NEVER {
            self.set_timer(irqs);
        }
    }

    #[inline(always)]
    fn refresh_pages(&self, hold: &Hold<P::Pmu>, now: u64) {
        if hold.mapped > 0 {
            hold.events.iter().for_each(|event| page::refresh(self.cpu, self.on, event, now));
        }
    }

    /// Has the driver fold in the count of `event`, if that is on this CPU's hardware.
    #[inline]
    pub fn fold(&mut self, event: &Event<P::Pmu>) {
        let (cpu, on) = (self.cpu, self.on);
        self.with_driver(|pmu, state, live, program| {
            if let Some(index) = program.position(event) {
                pmu.read(state, live, index, &mut Flush::new(cpu, on, program));
            }
        });
    }

    /// Hands the CPU to `next`. Returns whether that task last ran elsewhere.
    #[inline(always)]
    pub fn switch(&mut self, irqs: &IrqsOff, next: Arc<Context<P::Pmu>>) -> bool {
        let mut next = next.hold(self.cpu.id);
        self.local.toggled = 0;
        let now = P::now();
        self.local.task.context().clock.set_going(false, now);
        next.context().clock.set_going(true, now);
        if next.program.stamp != self.local.stamp {
            self.choose(Some(&next), now);
            mem::swap(&mut next.program, &mut self.local.spare);
        }
        let Local { driver, task, .. } = &mut *self.local;
        commit(
            self.cpu,
            self.on,
            driver,
            (&task.program, task.context().tid),
            (&next.program, next.context().tid),
        );
        if task.context().has_stopped.get() {
            // The task may wake on another CPU, which could not write to this one's ring.
            overflow::resume(self.cpu, self.on, task);
            task.program.stamp = 0;
        }
        let migrated = next.last_cpu.replace(self.cpu.id).is_some_and(|last| last != self.cpu.id);
        let previous = self.replace_task(next);
        self.refresh_pages(&previous, now);
        self.finish_change(irqs, now);
        migrated
    }

    /// Sets the timer for the first thing that is due. With nothing due, the CPU takes no interrupt.
    #[inline(never)]
    pub fn set_timer(&mut self, irqs: &IrqsOff) {
        let Local { own, task, deadline, resume_at, .. } = &mut *self.local;
        let (now, rotates) = (P::now(), task.program.rotates);
        let mut first = *resume_at;
        for (hold, rotates) in [(own, rotates[0]), (task, rotates[1])] {
            if rotates {
                let clock = hold.context().clock.at(now);
                if hold.rotate_at == NEVER {
                    hold.rotate_at = clock + self.cpu.perf.rotation_ns.get();
                }
                first = first.min(now + hold.rotate_at.saturating_sub(clock));
            }
            for event in hold.context().watchers(irqs, software::CPU_CLOCK) {
                if event.attr.is_sampling() && !event.counter.is_stopped() {
                    let left = event.counter.due.get().wrapping_sub(event.total(now)) as i64;
                    first = first.min(now + left.max(0) as u64);
                }
            }
        }
        if mem::replace(deadline, first) != first {
            P::set_timer(irqs, Some(first).filter(|&first| first != NEVER));
        }
    }

    /// Ends the time slices and the throttling that are due.
    pub fn tick(&mut self, irqs: &IrqsOff) {
        let Local { own, task, deadline, resume_at, random, stamp, .. } = &mut *self.local;
        let (now, rotates) = (P::now(), task.program.rotates);
        let (resumes, mut rotated) = (*resume_at <= now, false);
        *deadline = NEVER;
        if resumes {
            *resume_at = NEVER;
            *stamp += 1;
            overflow::resume(self.cpu, irqs, own);
            overflow::resume(self.cpu, irqs, task);
        }
        for (hold, rotates) in [(own, rotates[0]), (task, rotates[1])] {
            if rotates && let Some(late) = hold.context().clock.at(now).checked_sub(hold.rotate_at) {
                // Slices keep their beat, unless that would leave the next one little time.
                let length = self.cpu.perf.rotation_ns.get();
                hold.rotate_at = if late < length / 2 { hold.rotate_at + length } else { NEVER };
                rotation::rotate(&mut hold.flexible, random);
                rotated = true;
            }
        }
        if resumes || rotated {
            self.reschedule(irqs, now);
        } else {
            self.set_timer(irqs);
        }
        if rotated {
            self.cpu.tally.rotations.add(1);
            self.local.spare.events().iter().for_each(|event| event.end_slice(now));
        }
    }

    /// Acts on events that samples have stopped: makes sure they are off the hardware, and plans their return.
    pub fn settle_stopped(&mut self, irqs: &IrqsOff) {
        let (local, now) = (&mut *self.local, P::now());
        overflow::switch_off_spent(&local.own);
        overflow::switch_off_spent(&local.task);
        local.stamp += 1;
        local.resume_at = local.resume_at.min(overflow::end_of_tick(now));
        self.reschedule(irqs, now);
        self.set_timer(irqs);
    }
}

/// Replaces one program by another on the hardware. Each comes with its owner.
#[inline(always)]
fn commit<P: Platform>(
    cpu: &Cpu<P>,
    on: &OnCpu,
    driver: &mut Option<<P::Pmu as Pmu>::State>,
    (old, old_owner): (&Program<P::Pmu>, u32),
    (new, new_owner): (&Program<P::Pmu>, u32),
) {
    if let (Ok(pmu), Some(state)) = (&cpu.pmu, driver)
        && old.len() + new.len() > 0
    {
        pmu.commit(state, old.schedule(old_owner), new.schedule(new_owner), &mut Flush::new(cpu, on, old));
    }
}
