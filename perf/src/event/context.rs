//! Contexts: the events of one task, or of one CPU.
//!
//! A context has at most one holder, and only the holder touches its [`Members`] or changes its events. A
//! CPU holds its own context for ever, and a task's for as long as the task runs there. Anyone else who
//! wants it [sends that CPU an IPI](crate::sched::access), or holds it briefly if the task is not running.
#![allow(unsafe_code)]

use alloc::{boxed::Box, sync::Arc};
use core::cell::{Cell, UnsafeCell};
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::{any::Any, iter};

use zerocopy::transmute;

use super::{Event, set::EventSet, sigtrap::PendingSigtrap, time::Stopwatch};
use crate::pmu::kind::{MAX_PMUS, PmuKind};
use crate::sync::{NmiPtr, OnCpu, RelaxedBool, RelaxedU64};
use crate::trace::Text;

/// Values of the holder word that are not CPUs.
const FREE: u32 = u32::MAX;
pub(crate) const THREAD: u32 = u32::MAX - 1;

const LISTS: usize = 32;

#[derive(Default)]
pub(crate) struct Context {
    holder: AtomicU32,
    pub pid: u32,
    pub tid: u32,
    /// A reader that races with a change may see half of each name.
    name: [RelaxedU64; 2],
    /// Goes while the task runs. A CPU's always goes.
    pub clock: Stopwatch,
    /// A sample has stopped one of the events, at the cap or at its limit.
    pub has_stopped: RelaxedBool,
    /// Its groups take their turns in a fixed order.
    pub turns_in_order: RelaxedBool,
    pub sigtrap: PendingSigtrap,
    /// The running events that have a key, hashed by it.
    watchers: [NmiPtr<Event>; LISTS],
    /// The [bits](Event::wakeable_bit) of [`Members::wakeable`], for those who do not hold the context.
    pub wakeable: RelaxedU64,
    members: UnsafeCell<Members>,
}

// SAFETY: only a `ContextGuard` reaches `members`, and there is one at a time.
unsafe impl Sync for Context {}

/// What decides which of a context's groups can run on a CPU.
pub(crate) struct CpuInfo {
    pub id: u32,
    /// By slot.
    pub pmus: [Option<&'static PmuKind>; MAX_PMUS],
}

impl CpuInfo {
    pub fn has(&self, kind: &PmuKind) -> bool {
        self.pmus.get(kind.slot) == Some(&Some(kind))
    }
}

/// The leaders of the groups that want counters, in the order in which they get them.
#[derive(Default)]
pub(crate) struct GroupQueue {
    pub leaders: EventSet<true>,
    /// None beyond this many is on the PMU.
    pub reach: Cell<usize>,
}

/// A context's groups on one PMU.
#[derive(Default)]
pub(crate) struct PmuContext {
    pub pinned: GroupQueue,
    pub flexible: GroupQueue,
    /// What a task that is switched out last ran with: its own events and its CPU's. The scheduler knows the type.
    pub assignment: Option<Box<dyn Any + Send>>,
}

/// How a context's groups have taken turns, since it last got a hardware event.
#[derive(Default)]
pub(crate) struct Turns {
    /// When they began, on its clock.
    pub since: Option<u64>,
    /// A moving mean of the nanoseconds that a rotation takes, or zero before the first.
    pub cost: u64,
}

impl Turns {
    pub fn note_cost(&mut self, nanoseconds: u64) {
        self.cost = if self.cost == 0 { nanoseconds } else { (7 * self.cost + nanoseconds) / 8 };
    }
}

/// One bit for each PMU's slot.
pub(crate) type Slots = u16;
/// A further bit, for a change that matters only to the timer or the debug registers.
pub(crate) const REVIEW: Slots = 1 << MAX_PMUS;

#[derive(Default)]
pub(crate) struct Members {
    /// Every event. This keeps the targets of their pointers alive.
    pub events: EventSet,
    /// Those whose user page follows the clock, those that want side-band records, and those that want context
    /// switches.
    pub mapped: EventSet,
    pub side_band: EventSet,
    pub switching: EventSet,
    /// Those that a hit can reach while the task sleeps.
    pub wakeable: EventSet,
    pub pmus: [PmuContext; MAX_PMUS],
    /// How many of its events are breakpoints.
    pub breakpoints: usize,
    pub next_rank: u64,
    /// When the time slice ends, on the context's clock.
    pub rotate_at: Option<u64>,
    pub turns: Turns,
    /// The PMUs whose groups have changed since counters were given out.
    pub changed: Slots,
    /// Where it runs, or last ran.
    pub cpu: Option<&'static CpuInfo>,
    /// In a task: the PMUs on which its CPU's flexible groups must take turns, and those on which its own must.
    pub multiplexed: [Slots; 2],
    pub parent_pid: u32,
    pub exited: bool,
}

impl Members {
    pub fn has_changed(&self, slot: usize) -> bool {
        self.changed >> slot & 1 != 0
    }
}

impl Context {
    pub fn new(pid: u32, tid: u32, name: Text<16>) -> Arc<Self> {
        let context = Arc::new(Self { holder: AtomicU32::new(FREE), pid, tid, ..Self::default() });
        context.set_name(name);
        context
    }

    pub fn name(&self) -> Text<16> {
        Text(transmute!(self.name.each_ref().map(RelaxedU64::get)))
    }

    pub fn set_name(&self, name: Text<16>) {
        let words: [u64; 2] = transmute!(name.0);
        self.name.iter().zip(words).for_each(|(slot, word)| slot.set(word));
    }

    /// The process and thread, as a record holds them.
    pub fn ids(&self) -> u64 {
        u64::from(self.pid) | u64::from(self.tid) << 32
    }

    /// Takes the context for `holder`, or says who has it.
    pub fn try_hold(self: &Arc<Self>, holder: u32) -> Result<ContextGuard, u32> {
        self.holder.compare_exchange(FREE, holder, Acquire, Relaxed).map(|_| ContextGuard(self.clone()))
    }

    /// Takes the context of a task that is not running, once any thread has let go of it.
    pub fn hold(self: &Arc<Self>, holder: u32) -> ContextGuard {
        loop {
            match self.try_hold(holder) {
                Ok(guard) => return guard,
                Err(_) => core::hint::spin_loop(),
            }
        }
    }

    /// Whether any running event may have `key`.
    pub fn is_watching(&self, on: &OnCpu, key: u64) -> bool {
        self.watchers[key as usize % LISTS].get(on).is_some()
    }

    /// The running events with `key`.
    pub fn watchers<'a>(&'a self, on: &'a OnCpu, key: u64) -> impl Iterator<Item = &'a Event> {
        let mut next = self.watchers[key as usize % LISTS].get(on);
        iter::from_fn(move || next.inspect(|event| next = event.next_watcher.get(on)))
            .filter(move |event| event.key == Some(key))
    }
}

/// The right to a context.
pub(crate) struct ContextGuard(Arc<Context>);

impl Deref for ContextGuard {
    type Target = Members;

    fn deref(&self) -> &Members {
        // SAFETY: this is the only guard of the context.
        unsafe { &*self.0.members.get() }
    }
}

impl DerefMut for ContextGuard {
    fn deref_mut(&mut self) -> &mut Members {
        // SAFETY: this is the only guard of the context, and it is borrowed mutably.
        unsafe { &mut *self.0.members.get() }
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        self.0.holder.store(FREE, Release);
    }
}

impl ContextGuard {
    pub fn context(&self) -> &Arc<Context> {
        &self.0
    }

    /// Puts a member that is not on the list for `key` there, or takes one off that is.
    pub(super) fn set_watching(&self, on: &OnCpu, event: &Event, key: u64, watching: bool) {
        let list = &self.0.watchers[key as usize % LISTS];
        let neighbours = (event.previous_watcher.get(on), event.next_watcher.get(on));
        let (previous, next) = if watching { (None, list.get(on)) } else { neighbours };
        let this = watching.then_some(event);
        // SAFETY: only members are on a list, and each stops running before it is removed.
        unsafe {
            event.previous_watcher.set(previous);
            event.next_watcher.set(next);
            next.inspect(|next| next.previous_watcher.set(this.or(previous)));
            previous.map_or(list, |previous| &previous.next_watcher).set(this.or(next));
        }
    }
}
