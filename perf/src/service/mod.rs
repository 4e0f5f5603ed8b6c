//! The core as threads use it: opening events, the requests to an open one, and the life of a task.

pub(crate) mod api;
mod breakpoints;
pub(crate) mod cpus;
mod handle;
mod mapping;
mod placement;
mod side_band;
mod task;
mod validate;

use alloc::{sync::Arc, vec::Vec};

use spin::{Mutex, Once};

use crate::ErrorKind::{Invalid, NoMemory, NoSuchEvent, NoSuchTask, TooBig};
use crate::abi::{Attr, AttrFlags, ReadFormat};
use crate::event::{Event, Shared, context::Context, period::SECOND_NS};
use crate::pmu::info::{Fidelity, PmuInfo};
use crate::sample::{Tally, Tunables};
use crate::sync::{OnCpu, RelaxedBool, RelaxedU64};
use crate::trace::{Text, Tracepoint};
use crate::{Error, Result, platform::Platform, sched::access::with_context, software};
use api::{MappedFile, Placement, Service, Settings, Statistics, Target, Task};
use breakpoints::Reservations;
use cpus::Topology;
use handle::Handle;

/// More than an event takes, with its counter and its places in lists.
const EVENT_BYTES: usize = 2 * size_of::<Event>();

/// A kernel's perf core. Keep it in a `static`, add each CPU, call the [hooks](crate::hooks), and use it as
/// a [`Service`].
pub struct Perf<P: Platform> {
    /// Itself, for its events to keep, once a CPU has been added.
    this: Once<&'static Self>,
    topology: Mutex<Topology<P>>,
    tracepoints: Mutex<Vec<&'static Tracepoint>>,
    /// Held while events are made, closed or inherited, and while an event's children are walked. It is taken
    /// with interrupts on, before any other lock, and kept across IPIs.
    serial: Mutex<Serial>,
    tunables: Tunables,
}

/// The last numbers given out. Events get theirs under the lock, so they join contexts in that order.
struct Serial {
    event: u64,
    read: u64,
    /// Kept here since the lock also keeps their copies from coming and going.
    breakpoints: Reservations,
}

impl<P: Platform> Default for Perf<P> {
    fn default() -> Self {
        Self::new()
    }
}

impl<P: Platform> Perf<P> {
    /// A core with no CPUs and the default settings.
    pub const fn new() -> Self {
        Self {
            this: Once::new(),
            topology: Mutex::new(Topology::new()),
            tracepoints: Mutex::new(Vec::new()),
            serial: Mutex::new(Serial { event: 0, read: 0, breakpoints: Reservations::new() }),
            tunables: Tunables {
                rotation_ns: RelaxedU64::new(Settings::DEFAULT.rotation_ns),
                adaptive_slices: RelaxedBool::new(Settings::DEFAULT.adaptive_slices),
                max_sample_rate: RelaxedU64::new(Settings::DEFAULT.max_sample_rate as u64),
            },
        }
    }

    /// Makes `tracepoints` available to events. The core's own are always there.
    pub fn register(&self, tracepoints: &[&'static Tracepoint]) {
        static LAST_ID: RelaxedU64 = RelaxedU64::new(0);
        let mut known = self.tracepoints.lock();
        for &tracepoint in tracepoints {
            let mut is_new = false;
            tracepoint.handler.call_once(|| {
                is_new = true;
                tracepoint.id.set(LAST_ID.add_atomic(1));
                if tracepoint.is_syscall() { software::on_syscall::<P> } else { software::on_tracepoint::<P> }
            });
            if is_new || !known.iter().any(|other| other.id() == tracepoint.id()) {
                known.push(tracepoint);
            }
        }
    }
}

/// Checks that `new` may join the group of `leader`, whose context the caller holds.
fn check_member(on: &OnCpu, leader: &Event, new: &Event) -> Result<()> {
    let leaders_only = new.attr.flags.intersects(AttrFlags::PINNED | AttrFlags::EXCLUSIVE);
    Invalid.when(leaders_only, "only a group's leader can be pinned or exclusive")?;
    let leads = leader.is_leader(on) && !leader.is(crate::event::State::Exited);
    Invalid.when(!leads, "the event given as leader is not the leader of a group")?;
    validate::check_same_clock(&leader.attr, &new.attr)?;
    let (group, size) = (leader.members(on).chain([new]), leader.siblings.get() as usize + 2);
    let too_big = |format| ReadFormat::from_bits_retain(format).words(size) > Settings::MAX_READ_WORDS;
    let may_be = too_big(leader.group_formats.get() | new.group_format());
    let is = may_be && group.clone().any(|member| too_big(member.group_format()));
    TooBig.when(is, "reading the group would take more than 16 KiB")?;
    let counters = group.map(|member| (member.source, &*member.counter));
    new.pmu().map_or(Ok(()), |_| placement::check_group(counters))
}

impl<P: Platform> Service for Perf<P> {
    fn open(
        &self,
        attr: &Attr,
        target: Target<'_>,
        leader: Option<&dyn api::Event>,
    ) -> Result<Arc<dyn api::Event>> {
        let (context, cpu) = match target {
            Target::Task(task) => (&task.context, None),
            Target::TaskOnCpu(task, cpu) => (&task.context, Some(self.cpu(cpu)?.info)),
            Target::Cpu(cpu) => self.cpu(cpu).map(|cpu| (&cpu.state.own, Some(cpu.info)))?,
        };
        let perf = *self.this.get().ok_or_else(|| Invalid.because("there is no CPU"))?;
        let (spec, _) = self.validate(attr)?;
        let leader = leader.map(Handle::<P>::of).transpose()?.map(|handle| &*handle.event);
        let of_cpu = matches!(target, Target::Cpu(_));
        let inherits =
            leader.map_or(attr.has(AttrFlags::INHERIT), |leader| leader.shared.inherits) && !of_cpu;
        Invalid.when(of_cpu && attr.has(AttrFlags::SIGTRAP), "sigtrap needs a task to signal")?;
        NoMemory.when(!P::has_memory_for(EVENT_BYTES), "there is no memory for events")?;

        let mut serial = self.serial.lock();
        serial.event += 1;
        let clock_offset = RelaxedU64::new(attr.clock().and_then(P::clock_offset).unwrap_or(0) as u64);
        let shared = Arc::new(Shared { id: serial.event, inherits, clock_offset, ..Shared::default() });
        shared.sig_data.set(attr.sig_data);
        let event = Event::new(spec, serial.event, cpu.map(|cpu| cpu.id), context.clone(), shared);
        let elsewhere = cpu.zip(event.pmu()).is_some_and(|(cpu, kind)| !cpu.has(kind));
        NoSuchEvent.when(elsewhere, "that CPU has another kind of PMU")?;
        let apart =
            leader.is_some_and(|leader| !Arc::ptr_eq(&leader.context, context) || leader.cpu != event.cpu);
        Invalid.when(apart, "a group's members must watch the same task and CPU")?;
        if leader.is_none() {
            placement::check_group([(event.source, &*event.counter)].into_iter())?;
        }
        if event.is_breakpoint() {
            serial.breakpoints.reserve::<P>(&event, of_cpu)?;
        }
        let added = with_context::<P, _>(context, |access| {
            access.cpu.scheduler.needs_review |= event.is_breakpoint();
            let (on, now, context) = (access.irqs, access.now, access.context());
            NoSuchTask.when(context.exited, "the task has exited")?;
            leader.map_or(Ok(()), |leader| check_member(on, leader, &event))?;
            let full = context.events.len() >= Settings::MAX_EVENTS;
            NoMemory.when(full, "a task or CPU can have 8192 events at most")?;
            context.add::<P>(on, &event, leader, now)
        });
        added.inspect_err(|_| serial.breakpoints.release(&event))?;
        Ok::<_, Error>(Arc::new(Handle { perf, event, output: Mutex::new(None) }))
    }

    fn probe(&self, attr: &Attr) -> Result<Fidelity> {
        let (spec, fidelity) = self.validate(attr)?;
        if spec.source.pmu().is_some_and(|kind| kind.pmu.check_counter_leader(&*spec.counter, None).is_err())
        {
            return Ok(fidelity);
        }
        placement::check_group([(spec.source, &*spec.counter)].into_iter()).map(|()| fidelity)
    }

    fn explain(&self, groups: &[&[Attr]]) -> Vec<Placement> {
        self.place_groups(groups)
    }

    fn pack(&self, groups: &[&[Attr]]) -> Vec<Vec<usize>> {
        self.split_groups(groups)
    }

    fn pmus(&self) -> Vec<PmuInfo> {
        self.topology.lock().describe(true)
    }

    fn extra_pmus(&self) -> Vec<PmuInfo> {
        self.topology.lock().describe(false)
    }

    fn tracepoints(&self) -> Vec<&'static Tracepoint> {
        self.tracepoints.lock().clone()
    }

    fn cpus(&self) -> u32 {
        self.topology.lock().cpus.len() as u32
    }

    fn now(&self) -> u64 {
        P::now()
    }

    fn settings(&self) -> Settings {
        let Tunables { rotation_ns, max_sample_rate, adaptive_slices } = &self.tunables;
        Settings {
            rotation_ns: rotation_ns.get(),
            max_sample_rate: max_sample_rate.get() as u32,
            adaptive_slices: adaptive_slices.get(),
        }
    }

    fn configure(&self, settings: Settings) -> Result<()> {
        let Settings { rotation_ns, max_sample_rate, adaptive_slices } = settings;
        let sane = (10_000..=3600 * SECOND_NS).contains(&rotation_ns);
        Invalid.when(!sane, "the rotation interval must be from 10 microseconds to an hour")?;
        let sane = (1..=SECOND_NS).contains(&max_sample_rate.into());
        Invalid.when(!sane, "the sample cap must be from 1 to 1,000,000,000 a second")?;
        self.tunables.rotation_ns.set(rotation_ns);
        self.tunables.adaptive_slices.set(adaptive_slices);
        self.tunables.max_sample_rate.set(max_sample_rate.into());
        Ok(())
    }

    fn statistics(&self) -> Statistics {
        let cpus = &self.topology.lock().cpus;
        let sum = |word: &dyn Fn(&Tally) -> &RelaxedU64| {
            cpus.iter().flatten().map(|cpu| word(&cpu.state.tally).get()).sum()
        };
        Statistics {
            unclaimed_nmis: sum(&|tally| &tally.unclaimed_nmis),
            postponed_nmis: sum(&|tally| &tally.postponed_nmis),
            recursion: core::array::from_fn(|level| sum(&|tally| &tally.recursion[level])),
            rotations: sum(&|tally| &tally.rotations),
            stretched_slices: sum(&|tally| &tally.stretched_slices),
            throttles: sum(&|tally| &tally.throttles),
            held_wakeups: sum(&|tally| &tally.held_wakeups),
        }
    }

    fn new_task(&self, pid: u32, tid: u32, name: &[u8]) -> Task {
        Task { context: Context::new(pid, tid, Text::new(name)) }
    }

    fn fork(&self, parent: &Task, pid: u32, tid: u32) -> Result<Task> {
        self.fork_task(&parent.context, pid, tid).map(|context| Task { context })
    }

    fn exec(&self, task: &Task, name: &[u8]) {
        self.exec_task(&task.context, name);
    }

    fn rename(&self, task: &Task, name: &[u8]) {
        with_context::<P, _>(&task.context, |access| side_band::comm(access, name, 0));
    }

    fn mmap(&self, task: &Task, map: &MappedFile<'_>) {
        with_context::<P, _>(&task.context, |access| side_band::mmap(access, map));
    }

    fn switch_task(&self, task: &Task, ids: &[u64], on: bool) -> Result<()> {
        Self::switch_own(&task.context, ids, on);
        Ok(())
    }

    fn read_task(&self, task: &Task, ids: &[u64], each: &mut api::EachReading<'_>) -> Result<()> {
        Self::read_own(&task.context, ids, each);
        Ok(())
    }

    fn exit(&self, task: &Task) {
        self.exit_task(&task.context);
    }
}
