//! The events of one task, or of one CPU.
//!
//! A context has at most one holder, and only the holder touches its [`Members`] or changes its events. A
//! CPU holds its own context for ever, and a task's for as long as the task runs there. Anyone else who
//! wants it [visits](crate::visit) that CPU, or holds the context briefly if the task is not running.
#![allow(unsafe_code)]

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::{
    cell::UnsafeCell,
    iter,
    ops::{Deref, DerefMut},
    ptr,
    sync::atomic::{
        AtomicU32,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crate::{
    OnCpu,
    abi::AttrFlags,
    cpu::NEVER,
    event::{Event, Source, State},
    link::Link,
    pmu::Pmu,
    program::Program,
    stopwatch::Stopwatch,
    task::Name,
    trace::Text,
    word::Flag,
};

/// Values of the holder word that are not CPUs.
const FREE: u32 = u32::MAX;
pub(crate) const VISITOR: u32 = u32::MAX - 1;

const LISTS: usize = 32;

pub(crate) struct Context<M: Pmu> {
    holder: AtomicU32,
    pub pid: u32,
    pub tid: u32,
    pub name: Arc<Name>,
    /// Goes while the task runs. A CPU's always goes.
    pub clock: Stopwatch,
    /// A sample has stopped one of the events, at the cap or at its limit.
    pub has_stopped: Flag,
    /// The running events that need no counter, by their key.
    watchers: [Link<Event<M>>; LISTS],
    members: UnsafeCell<Members<M>>,
}

// SAFETY: only a `Hold` reaches `members`, and there is one at a time.
unsafe impl<M: Pmu> Sync for Context<M> {}

pub(crate) struct Members<M: Pmu> {
    /// Every event, in the order of opening. This keeps the targets of their links alive.
    pub events: Vec<Arc<Event<M>>>,
    /// The leaders of groups, in the order in which they get counters.
    pub pinned: Vec<Arc<Event<M>>>,
    pub flexible: Vec<Arc<Event<M>>>,
    /// How many events have a user page.
    pub mapped: usize,
    /// When the time slice ends, on the context's clock.
    pub rotate_at: u64,
    /// What a task runs with: its own events and its CPU's.
    pub program: Box<Program<M>>,

    pub parent_pid: u32,
    pub last_cpu: Option<u32>,
    pub exited: bool,
}

impl<M: Pmu> Context<M> {
    pub fn new(pid: u32, tid: u32, name: Text<16>, parent_pid: u32) -> Arc<Self> {
        Arc::new(Self {
            holder: AtomicU32::new(FREE),
            pid,
            tid,
            name: Arc::new(Name::new(name)),
            clock: Stopwatch::default(),
            has_stopped: Flag::default(),
            watchers: Default::default(),
            members: UnsafeCell::new(Members {
                events: Vec::new(),
                pinned: Vec::new(),
                flexible: Vec::new(),
                mapped: 0,
                rotate_at: NEVER,
                program: Box::default(),
                parent_pid,
                last_cpu: None,
                exited: false,
            }),
        })
    }

    /// Takes the context for `holder`, or says who has it.
    #[inline]
    pub fn try_hold(self: Arc<Self>, holder: u32) -> Result<Hold<M>, u32> {
        self.holder.compare_exchange(FREE, holder, Acquire, Relaxed).map(|_| Hold(self))
    }

    /// Takes the context of a task that is not running, once any visitor has left.
    #[inline]
    pub fn hold(self: Arc<Self>, cpu: u32) -> Hold<M> {
        while self.holder.compare_exchange(FREE, cpu, Acquire, Relaxed).is_err() {
            core::hint::spin_loop();
        }
        Hold(self)
    }

    #[inline(always)]
    pub fn is_held_by(&self, cpu: u32) -> bool {
        self.holder.load(Relaxed) == cpu
    }

    /// The process and thread, as a record holds them.
    #[inline(always)]
    pub fn ids(&self) -> u64 {
        u64::from(self.pid) | u64::from(self.tid) << 32
    }

    /// The list for `key`, which other keys may share.
    #[inline(always)]
    pub fn list(&self, key: u64) -> &Link<Event<M>> {
        &self.watchers[key as usize % LISTS]
    }

    /// The running events with `key`.
    #[inline(always)]
    pub fn watchers<'a>(&'a self, on: &'a OnCpu, key: u64) -> impl Iterator<Item = &'a Event<M>> {
        let mut next = self.list(key).get(on);
        iter::from_fn(move || next.inspect(|event| next = event.next_watcher.get(on)))
            .filter(move |event| event.key == key)
    }
}

/// The right to a context.
pub(crate) struct Hold<M: Pmu>(Arc<Context<M>>);

impl<M: Pmu> Deref for Hold<M> {
    type Target = Members<M>;

    #[inline(always)]
    fn deref(&self) -> &Members<M> {
        // SAFETY: this is the only hold on the context.
        unsafe { &*self.0.members.get() }
    }
}

impl<M: Pmu> DerefMut for Hold<M> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Members<M> {
        // SAFETY: this is the only hold on the context, and it is borrowed mutably.
        unsafe { &mut *self.0.members.get() }
    }
}

impl<M: Pmu> Drop for Hold<M> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.holder.store(FREE, Release);
    }
}

impl<M: Pmu> Hold<M> {
    #[inline(always)]
    pub fn context(&self) -> &Arc<Context<M>> {
        &self.0
    }

    /// Starts or stops a member's times, and lets hooks find it while it runs.
    #[inline(always)]
    pub fn set_running(&self, on: &OnCpu, event: &Event<M>, enabled: bool, running: bool, clock: u64) {
        event.enabled.set_going(enabled, clock);
        if event.running.set_going(running, clock) && event.source.pmu() == 0 {
            self.set_watching(on, event, running);
        }
    }

    fn set_watching(&self, on: &OnCpu, event: &Event<M>, watching: bool) {
        let list = self.0.list(event.key);
        if watching {
            // SAFETY: members are alive, and `remove` takes each off its list first.
            unsafe {
                event.next_watcher.set(list.get(on));
                list.set(Some(event));
            }
        } else {
            unlink(on, list, event, |event| &event.next_watcher);
        }
    }

    /// Adds `event`, alone or to the group of `leader`, which is a member.
    pub fn add(&mut self, on: &OnCpu, event: Arc<Event<M>>, leader: Option<&Event<M>>) {
        if self.events.is_empty() {
            self.rotate_at = NEVER;
        }
        match leader {
            // SAFETY: both are members, and `remove` clears the links to each before it goes.
            Some(leader) => unsafe {
                event.leader.set(Some(leader));
                leader.members(on).last().unwrap_or(leader).next_member.set(Some(&event));
            },
            None if event.attr.has(AttrFlags::PINNED) => self.pinned.push(event.clone()),
            None => self.flexible.push(event.clone()),
        }
        if let Source::Tracepoint(tracepoint) = event.source {
            tracepoint.watchers.fetch_add(1, Relaxed);
        }
        self.events.push(event);
    }

    /// Takes out the events that are marked as removed, and returns them. They must be off the hardware.
    /// The other members of a removed leader's group go on alone.
    pub fn remove(&mut self, on: &OnCpu, now: u64) -> Vec<Arc<Event<M>>> {
        let removed: Vec<_> = self.events.extract_if(.., |event| event.is(State::Removed)).collect();
        let Members { events, pinned, flexible, .. } = &mut **self;
        pinned.retain(|leader| !leader.is(State::Removed));
        flexible.retain(|leader| !leader.is(State::Removed));
        for orphan in events.iter().filter(|event| event.leader(on).is(State::Removed)) {
            orphan.leader.clear();
            orphan.next_member.clear();
            orphan.counter.stopped.set(orphan.pace.is_spent());
            flexible.push(orphan.clone());
        }
        for event in &removed {
            self.set_running(on, event, false, false, self.0.clock.at(now));
            if let Some(leader) = event.leader.get(on).filter(|leader| !leader.is(State::Removed)) {
                unlink(on, &leader.next_member, event, |member| &member.next_member);
            }
            event.leader.clear();
            event.next_member.clear();
            if let Source::Tracepoint(tracepoint) = event.source {
                tracepoint.watchers.fetch_sub(1, Relaxed);
            }
        }
        removed
    }
}

/// Takes `event` out of the list that starts at `link`.
fn unlink<'a, M: Pmu>(
    on: &'a OnCpu,
    mut link: &'a Link<Event<M>>,
    event: &Event<M>,
    next: fn(&Event<M>) -> &Link<Event<M>>,
) {
    while let Some(found) = link.get(on) {
        if ptr::eq(found, event) {
            // SAFETY: the new target was already on the list, and leaves it the same way.
            return unsafe { link.set(next(event).get(on)) };
        }
        link = next(found);
    }
}
