//! The core as its users see it: a system call layer, or a console. The traits are object-safe, so
//! those users compile once, without knowing the kernel or the PMU.
//!
//! Call everything here from a thread, with interrupts on: a request for an event that is running on
//! another CPU is carried out there, and the caller waits for it. Nothing here sleeps.

use alloc::{string::String, sync::Arc, vec::Vec};
use core::{any::Any, ops::Deref, task::Waker};

use crate::event::context::Context;
use crate::event::reading::{Reading, TaskReading};
use crate::event::sigtrap::Sigtrap;
use crate::pmu::info::{Fidelity, PmuInfo};
use crate::ring::{Buffer, Ring, wakeup::SignalHandler};
use crate::trace::{Text, Tracepoint};
use crate::{Error, ErrorKind, Result, abi::Attr};

pub use crate::abi::Mmap as MappedFile;

/// A thread, as the core knows it. Clones are the same thread.
#[derive(Clone)]
pub struct Task {
    pub(crate) context: Arc<Context>,
}

impl Task {
    /// Its process.
    pub fn pid(&self) -> u32 {
        self.context.pid
    }

    /// Its own number.
    pub fn tid(&self) -> u32 {
        self.context.tid
    }

    /// Its name. This takes no lock, so it can be called at any level.
    pub fn name(&self) -> Text<16> {
        self.context.name()
    }

    /// The SIGTRAP that an overflow has raised for it, if one has. Only its own thread may ask.
    #[inline]
    pub fn take_sigtrap(&self) -> Option<Sigtrap> {
        self.context.sigtrap.take()
    }
}

impl core::fmt::Debug for Task {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "Task({}/{})", self.pid(), self.tid())
    }
}

/// What an event watches.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// A thread, wherever it runs.
    Task(&'a Task),
    /// A thread, while it is on one CPU. To sample a task and its children, open one of these with a
    /// ring for each CPU: the copies that children inherit share that ring.
    TaskOnCpu(&'a Task, u32),
    /// Everything on one CPU.
    Cpu(u32),
}

/// Which events a request applies to. Inherited copies are always included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// This event.
    Event,
    /// Every member of its group.
    Group,
}

/// What `poll` says of an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    /// The ring passed a wake-up mark since the last poll.
    pub readable: bool,
    /// Nothing more will come: the task and its children have exited, or there is no ring.
    pub hung_up: bool,
}

/// An event's ring and user page. It keeps the event open, and dropping the last one detaches the ring.
#[derive(Clone)]
pub struct Mapping {
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) _attachment: Arc<dyn Send + Sync>,
}

impl Deref for Mapping {
    type Target = Ring;

    fn deref(&self) -> &Ring {
        &self.buffer.ring
    }
}

/// An open event. Dropping the last reference closes it.
pub trait Event: Any + Send + Sync {
    /// The attribute that it was opened with.
    fn attr(&self) -> &Attr;

    /// The number that its records carry.
    fn id(&self) -> u64;

    /// Fills the start of `out` in the attribute's read format, as `read` does, and returns how many
    /// words that took. A pinned event that lost its counter gives 0. No read-out exceeds
    /// [`Settings::MAX_READ_WORDS`], and without `ReadFormat::GROUP` none exceeds 5.
    fn read(&self, out: &mut [u64]) -> Result<usize>;

    /// Its totals and those of all its inherited copies, whatever the read format.
    fn reading(&self) -> Reading;

    /// The same by thread. Children that have exited are listed only under `AttrFlags::INHERIT_STAT`.
    fn readings_by_task(&self) -> Vec<TaskReading>;

    /// Switches on. This also clears the error state.
    fn enable(&self, scope: Scope);

    /// Switches off.
    fn disable(&self, scope: Scope);

    /// Sets the count to zero. The times go on.
    fn reset(&self, scope: Scope);

    /// Switches on, for `overflows` more samples.
    fn refresh(&self, overflows: u32) -> Result<()>;

    /// Starts a new period at once, or sets the frequency of an event that has one.
    fn set_period(&self, period: u64) -> Result<()>;

    /// Gives a breakpoint, and its inherited copies, the address, length, access and `sig_data` of `attr`, and
    /// switches it on or off as that says. Nothing else may differ from [`attr`](Self::attr), which stays as it is.
    fn modify(&self, _attr: &Attr) -> Result<()> {
        Err(ErrorKind::NotSupported.because("the event's attribute cannot be modified"))
    }

    /// Tells a breakpoint that what it watches is at `address` in the memory of `task`, or is nowhere there. This
    /// reaches only that task's copy, and later children's. A breakpoint on a CPU takes the latest address.
    fn move_breakpoint(&self, _task: &Task, _address: Option<u64>) -> Result<()> {
        Err(ErrorKind::NotSupported.because("the event cannot be moved"))
    }

    /// Gives the event a user page and a ring of `data_pages`, which is zero or a power of two. With
    /// `overwrite`, as for a mapping without `PROT_WRITE`, new records replace old ones.
    fn map(self: Arc<Self>, data_pages: usize, overwrite: bool) -> Result<Mapping>;

    /// Sends its records to the ring of `other`, or nowhere.
    fn set_output(&self, other: Option<&dyn Event>) -> Result<()>;

    /// Makes its ring drop records, and count them as lost, or stop doing so.
    fn pause_output(&self, paused: bool) -> Result<()>;

    /// Says whether there is anything to read. `waker` is woken once, when that may have changed.
    fn poll(&self, waker: Option<&Waker>) -> Readiness;

    /// Sets what to call after each overflow, as `O_ASYNC` does.
    fn set_signal_handler(&self, handler: Option<SignalHandler>);

    /// Stamps its later records `nanoseconds` ahead of [`Service::now`], in place of the
    /// [platform's offset](crate::Platform::clock_offset). This is for a kernel whose programs have clocks of their
    /// own. The event must have been opened with `AttrFlags::USE_CLOCKID`.
    fn set_clock_offset(&self, _nanoseconds: i64) -> Result<()> {
        Err(ErrorKind::NotSupported.because("the event's clock cannot be moved"))
    }
}

/// What an administrator can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The length of a time slice, when events are multiplexed. From 10 µs to an hour.
    pub rotation_ns: u64,
    /// The most interrupts that one event may cause in a second. It is applied to each millisecond,
    /// rounded up.
    pub max_sample_rate: u32,
    /// Whether slices begin as short as a rotation's cost allows, and grow to `rotation_ns`. A short run then gets
    /// many.
    pub adaptive_slices: bool,
}

impl Settings {
    /// One rotation a millisecond, and 100,000 samples a second.
    pub const DEFAULT: Self =
        Self { rotation_ns: 1_000_000, max_sample_rate: 100_000, adaptive_slices: false };
    /// The same, with slices that take two or three seconds to grow to the millisecond.
    pub const ADAPTIVE: Self = Self { adaptive_slices: true, ..Self::DEFAULT };
    /// The longest read-out of a group, in words.
    pub const MAX_READ_WORDS: usize = 2048;
    /// The most events that one task or one CPU can have.
    pub const MAX_EVENTS: usize = 8192;
}

/// What the core has done since boot, over all CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// NMIs that the PMU had no cause for.
    pub unclaimed_nmis: u64,
    /// NMIs that landed inside the core, and were served as it left.
    pub postponed_nmis: u64,
    /// Tracepoint hits dropped as recursion, by [`Level`](crate::Level).
    pub recursion: [u64; 4],
    /// Time slices ended.
    pub rotations: u64,
    /// Time slices made longer than the rotation interval, since rotating took more than an eighth of it.
    pub stretched_slices: u64,
    /// Groups stopped at the sample cap.
    pub throttles: u64,
    /// Times that wake-ups and signals were held back until the next millisecond, because they might have
    /// been causing each other. Those that fell due meanwhile were merged.
    pub held_wakeups: u64,
}

/// Where a group would run, were the groups before it already there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// At once. Each member has the name of its counter, or `software`.
    Runs(Vec<String>),
    /// In its turn, for this reason.
    Waits(String),
    /// Never: opening it would fail.
    Refused(Error),
}

/// What [`Service::read_task`] calls.
pub type EachReading<'a> = dyn FnMut(usize, Reading) + Send + 'a;

/// The core's services.
pub trait Service: Sync {
    /// `perf_event_open`. The event joins the group of `leader`, if there is one.
    fn open(&self, attr: &Attr, target: Target<'_>, leader: Option<&dyn Event>) -> Result<Arc<dyn Event>>;

    /// Whether an event with `attr` could be opened, under the right leader if it needs one, and how true its
    /// figures would be.
    fn probe(&self, attr: &Attr) -> Result<Fidelity>;

    /// Says for each of `groups` where it would run on an idle PMU. Nothing is opened.
    fn explain(&self, groups: &[&[Attr]]) -> Vec<Placement>;

    /// Splits `groups` into the fewest sets that each fit at once, given as indices. Groups that would be
    /// refused are put in the first set. A search too long to finish gives the best split found.
    fn pack(&self, groups: &[&[Attr]]) -> Vec<Vec<usize>>;

    /// The PMU of each kind of core. With none, [`probe`](Self::probe) of a hardware event gives the reason.
    fn pmus(&self) -> Vec<PmuInfo>;

    /// Each kind of [`ExtraPmu`](crate::ExtraPmu).
    fn extra_pmus(&self) -> Vec<PmuInfo> {
        Vec::new()
    }

    /// Every tracepoint.
    fn tracepoints(&self) -> Vec<&'static Tracepoint>;

    /// How many CPUs there are. They are numbered from zero.
    fn cpus(&self) -> u32;

    /// The clock of the samples, in nanoseconds.
    fn now(&self) -> u64;

    /// The current settings.
    fn settings(&self) -> Settings;

    /// Changes the settings.
    fn configure(&self, settings: Settings) -> Result<()>;

    /// What the core has done since boot.
    fn statistics(&self) -> Statistics;

    /// A thread with no parent and no events. End every task with [`exit`](Self::exit).
    fn new_task(&self, pid: u32, tid: u32, name: &[u8]) -> Task;

    /// A child of `parent`, which inherits its name and events. It is a thread of the same process if
    /// `pid` is the parent's. Writes FORK.
    fn fork(&self, parent: &Task, pid: u32, tid: u32) -> Result<Task>;

    /// `task` is past the point of no return in exec. Applies `enable_on_exec` and `remove_on_exec`, and
    /// writes COMM. Report the new image's mappings after this.
    fn exec(&self, task: &Task, name: &[u8]);

    /// `task` has a new name. Writes COMM.
    fn rename(&self, task: &Task, name: &[u8]);

    /// `task` has mapped something, or made it executable. Writes MMAP or MMAP2.
    fn mmap(&self, task: &Task, map: &MappedFile<'_>);

    /// Switches those of `task`'s events that have one of these `ids`, which ascend, all at one moment. Unlike
    /// [`Event::enable`], this reaches only the copies that this task has, and no other's.
    fn switch_task(&self, _task: &Task, _ids: &[u64], _on: bool) -> Result<()> {
        Err(ErrorKind::NotSupported.because("a task's events cannot be switched alone"))
    }

    /// Gives `each` the totals of the same events, with the place of each in `ids`. It runs with interrupts
    /// masked, perhaps on another CPU.
    fn read_task(&self, _task: &Task, _ids: &[u64], _each: &mut EachReading<'_>) -> Result<()> {
        Err(ErrorKind::NotSupported.because("a task's events cannot be read alone"))
    }

    /// `task` will run no more of its program. Writes EXIT, and hands its counts to the events it
    /// inherited from. Events opened on it keep their totals. A second call does nothing.
    fn exit(&self, task: &Task);
}
