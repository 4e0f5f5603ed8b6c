//! The core itself: its CPUs, its settings, and opening events.

use alloc::{boxed::Box, format, sync::Arc, vec::Vec};

use spin::Mutex;

use crate::{
    Cpu, Error,
    ErrorKind::{Invalid, NoMemory, NoSuchEvent, NoSuchTask, TooBig},
    Fidelity, MappedFile, Placement, Platform, PmuInfo, Result, Service, Settings, Statistics, Target, Task,
    abi::{Attr, AttrFlags, event_type},
    context::Context,
    cpu::this_cpu,
    event::{Event, Family, State},
    handle::Handle,
    overflow::{SECOND_NS, TICK_NS},
    pmu::Pmu,
    service, software, task,
    trace::{Function, Text, Trace, Tracepoint, WriteSample},
    visit::{Visit, visit},
    word::Word,
};

/// The type number of the first PMU that is not the main one.
const FIRST_EXTRA_TYPE: u32 = 8;

/// A kernel's perf core. Keep it in a `static`, add each CPU, call the [hooks](crate::hooks), and use it as
/// a [`Service`].
pub struct Perf<P: Platform> {
    cpus: Mutex<Vec<Option<&'static Cpu<P>>>>,
    pub(crate) tracepoints: Mutex<Vec<&'static Tracepoint>>,
    /// Held while events join or leave groups and families, and while a family is walked. It is taken with
    /// interrupts on, before any other lock, and kept across visits to other CPUs.
    pub(crate) families: Mutex<()>,
    last_id: Word,
    pub(crate) rotation_ns: Word,
    pub(crate) max_sample_rate: Word,
    pub(crate) samples_per_tick: Word,
}

const fn per_tick(rate: u32) -> u64 {
    (rate as u64).div_ceil(SECOND_NS / TICK_NS)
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
            cpus: Mutex::new(Vec::new()),
            tracepoints: Mutex::new(Vec::new()),
            families: Mutex::new(()),
            last_id: Word::new(0),
            rotation_ns: Word::new(Settings::DEFAULT.rotation_ns),
            max_sample_rate: Word::new(Settings::DEFAULT.max_sample_rate as u64),
            samples_per_tick: Word::new(per_tick(Settings::DEFAULT.max_sample_rate)),
        }
    }

    /// Adds the CPU numbered `id`, with its PMU or the reason why it has none. From then on
    /// [`Platform::cpu`] must return the result on that CPU. Numbers start at zero and leave no gaps, but
    /// can be added in any order.
    pub fn add_cpu(
        &'static self,
        id: u32,
        pmu: core::result::Result<(P::Pmu, <P::Pmu as Pmu>::State), Error>,
    ) -> &'static Cpu<P> {
        self.register(&[Function::TRACEPOINT, WriteSample::TRACEPOINT]);
        let mut cpus = self.cpus.lock();
        let pmu_type = pmu.as_ref().map_or(0, |(pmu, _)| {
            let known = cpus.iter().flatten();
            match known.clone().find(|cpu| cpu.pmu.as_ref().is_ok_and(|other| other.name() == pmu.name())) {
                Some(same) => same.pmu_type,
                None if matches!(pmu.name(), "cpu" | "cpu_core") => event_type::RAW,
                None => known.map(|cpu| cpu.pmu_type + 1).fold(FIRST_EXTRA_TYPE, u32::max),
            }
        });
        let cpu = Box::leak(Box::new(Cpu::new(self, id, pmu_type, pmu)));
        let length = cpus.len().max(id as usize + 1);
        cpus.resize(length, None);
        cpus[id as usize].insert(cpu)
    }

    /// Makes `tracepoints` available to events. The core's own are always there.
    pub fn register(&self, tracepoints: &[&'static Tracepoint]) {
        static LAST_ID: Word = Word::new(0);
        let mut known = self.tracepoints.lock();
        for &tracepoint in tracepoints {
            tracepoint.handler.call_once(|| {
                tracepoint.id.set(LAST_ID.add_atomic(1));
                software::on_tracepoint::<P>
            });
            if !known.iter().any(|other| other.id() == tracepoint.id()) {
                known.push(tracepoint);
            }
        }
    }

    pub(crate) fn new_id(&self) -> u64 {
        self.last_id.add_atomic(1)
    }

    pub(crate) fn cpu(&self, id: u32) -> Result<&'static Cpu<P>> {
        let cpu = self.cpus.lock().get(id as usize).copied().flatten();
        cpu.ok_or_else(|| Invalid.because(format!("there is no CPU {id}")))
    }

    /// The first CPU whose PMU has this type.
    pub(crate) fn cpu_with(&self, type_: u32) -> Option<&'static Cpu<P>> {
        self.cpus.lock().iter().flatten().copied().find(|cpu| type_ != 0 && cpu.pmu_type == type_)
    }

    pub(crate) fn pmu_with(&self, type_: u32) -> Option<&'static P::Pmu> {
        self.cpu_with(type_)?.pmu.as_ref().ok()
    }

    /// The members of the group of `leader`, if `new` may join them.
    fn group_for(&self, leader: &Event<P::Pmu>, new: &Event<P::Pmu>) -> Result<Vec<Arc<Event<P::Pmu>>>> {
        let same_place = Arc::ptr_eq(&leader.context, &new.context) && leader.cpu == new.cpu;
        Invalid.when(!same_place, "a group's members must watch the same task and CPU")?;
        let leaders_only = new.attr.flags.intersects(AttrFlags::PINNED | AttrFlags::EXCLUSIVE);
        Invalid.when(leaders_only, "only a group's leader can be pinned or exclusive")?;
        let members: Vec<_> = visit::<P, _>(&leader.context, |visit: &mut Visit<'_, '_, P>| {
            let on = visit.irqs;
            NoSuchTask.when(visit.hold().exited, "the task has exited")?;
            Ok::<_, Error>(
                visit
                    .hold()
                    .events
                    .iter()
                    .filter(|event| core::ptr::eq(event.leader(on), leader))
                    .cloned()
                    .collect(),
            )
        })?;
        Invalid.when(members.is_empty(), "the event given as leader is not the leader of a group")?;
        let formats = members.iter().map(|member| member.attr.read_format).chain([new.attr.read_format]);
        let longest = formats.map(|format| format.words(members.len() + 1)).max();
        TooBig.when(
            longest > Some(Settings::MAX_READ_WORDS),
            "reading the group would take more than 16 KiB",
        )?;
        Ok(members)
    }
}

impl<P: Platform> Service for Perf<P> {
    fn open(
        &self,
        attr: &Attr,
        target: Target<'_>,
        leader: Option<&dyn service::Event>,
    ) -> Result<Arc<dyn service::Event>> {
        let (context, cpu) = match target {
            Target::Task(task) => (task.context(), None),
            Target::TaskOnCpu(task, cpu) => (task.context(), Some(self.cpu(cpu)?)),
            Target::Cpu(cpu) => self.cpu(cpu).map(|cpu| (cpu.own.clone(), Some(cpu)))?,
        };
        let (spec, _) = self.validate(attr)?;
        let elsewhere = spec.source.pmu() != 0 && cpu.is_some_and(|cpu| cpu.pmu_type != spec.source.pmu());
        NoSuchEvent.when(elsewhere, "that CPU has another kind of PMU")?;
        let leader = leader.map(Handle::<P>::of).transpose()?.map(|handle| &*handle.event);
        let inherits = leader.map_or(attr.has(AttrFlags::INHERIT), |leader| leader.family.inherits);
        let id = self.new_id();
        let family = Family::new(id, inherits && !matches!(target, Target::Cpu(_)));
        let event = Event::new(spec, id, cpu.map(|cpu| cpu.id), context, family);

        let families = self.families.lock();
        let others = leader.map(|leader| self.group_for(leader, &event)).transpose()?.unwrap_or_default();
        let members = others.iter().chain([&event]).map(|member| (member.source.pmu(), &member.counter));
        self.check_group(members.filter(|&(pmu, _)| pmu != 0))?;
        visit::<P, _>(&event.context, |visit| {
            let (on, hold) = (visit.irqs, visit.hold());
            NoSuchTask.when(hold.exited, "the task has exited")?;
            NoMemory.when(
                hold.events.len() >= Settings::MAX_EVENTS,
                "a task or CPU can have 8192 events at most",
            )?;
            hold.add(on, event.clone(), leader);
            if event.is(State::On) && event.leader(on).is(State::On) {
                visit.reschedule();
            }
            Ok::<_, Error>(())
        })?;
        drop(families);
        let reads_count_only = attr.read_format.is_empty() && !event.family.inherits;
        Ok(Arc::new(Handle { perf: this_cpu::<P>().perf, event, reads_count_only, output: Mutex::new(None) }))
    }

    fn probe(&self, attr: &Attr) -> Result<Fidelity> {
        let (spec, fidelity) = self.validate(attr)?;
        let counter = crate::pmu::Counter::new(spec.config, spec.period);
        self.check_group([(spec.source.pmu(), &counter)].into_iter()).map(|()| fidelity)
    }

    fn explain(&self, groups: &[&[Attr]]) -> Vec<Placement> {
        self.place_groups(groups)
    }

    fn pack(&self, groups: &[&[Attr]]) -> Vec<Vec<usize>> {
        self.split_groups(groups)
    }

    fn pmus(&self) -> Vec<PmuInfo> {
        let mut pmus: Vec<PmuInfo> = Vec::new();
        for cpu in self.cpus.lock().iter().flatten() {
            match (pmus.iter_mut().find(|info| info.type_ == cpu.pmu_type), &cpu.pmu) {
                (Some(info), _) => info.cpus.push(cpu.id),
                (None, Ok(pmu)) => {
                    pmus.push(PmuInfo { type_: cpu.pmu_type, cpus: [cpu.id].into(), ..pmu.describe() })
                }
                (None, Err(_)) => {}
            }
        }
        pmus.sort_by_key(|info| info.type_);
        pmus
    }

    fn tracepoints(&self) -> Vec<&'static Tracepoint> {
        self.tracepoints.lock().clone()
    }

    fn cpus(&self) -> u32 {
        self.cpus.lock().len() as u32
    }

    fn now(&self) -> u64 {
        P::now()
    }

    fn settings(&self) -> Settings {
        Settings { rotation_ns: self.rotation_ns.get(), max_sample_rate: self.max_sample_rate.get() as u32 }
    }

    fn configure(&self, settings: Settings) -> Result<()> {
        let Settings { rotation_ns, max_sample_rate } = settings;
        let sane = (10_000..=3600 * SECOND_NS).contains(&rotation_ns);
        Invalid.when(!sane, "the rotation interval must be from 10 microseconds to an hour")?;
        let sane = (1..=SECOND_NS).contains(&max_sample_rate.into());
        Invalid.when(!sane, "the sample cap must be from 1 to 1,000,000,000 a second")?;
        self.rotation_ns.set(rotation_ns);
        self.max_sample_rate.set(max_sample_rate.into());
        self.samples_per_tick.set(per_tick(max_sample_rate));
        Ok(())
    }

    fn statistics(&self) -> Statistics {
        let cpus = self.cpus.lock();
        let sum = |word: &dyn Fn(&Cpu<P>) -> &Word| cpus.iter().flatten().map(|cpu| word(cpu).get()).sum();
        Statistics {
            unclaimed_nmis: sum(&|cpu| &cpu.tally.unclaimed_nmis),
            postponed_nmis: sum(&|cpu| &cpu.tally.postponed_nmis),
            recursion: core::array::from_fn(|level| sum(&|cpu| &cpu.tally.recursion[level])),
            rotations: sum(&|cpu| &cpu.tally.rotations),
            throttles: sum(&|cpu| &cpu.tally.throttles),
        }
    }

    fn new_task(&self, pid: u32, tid: u32, name: &[u8]) -> Task {
        Task::new(Context::<P::Pmu>::new(pid, tid, Text::new(name), 0))
    }

    fn fork(&self, parent: &Task, pid: u32, tid: u32) -> Result<Task> {
        self.fork_task(parent, pid, tid)
    }

    fn exec(&self, task: &Task, name: &[u8]) {
        self.exec_task(task, name);
    }

    fn rename(&self, task: &Task, name: &[u8]) {
        task::rename::<P>(task, name);
    }

    fn mmap(&self, task: &Task, map: &MappedFile<'_>) {
        task::mmap::<P>(task, map);
    }

    fn exit(&self, task: &Task) {
        self.exit_task(task);
    }
}
