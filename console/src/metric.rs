//! The metrics of one kind of core, and what their formulas come to on this machine.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use events::{Catalog, intel};
use link::bundle::METRIC_DATA;
use metrics::{Fact, Formula, Input, Metric, topdown};
use perf::abi::{Attr, SampleType};
use perf::{Fidelity, PmuInfo, Service};

use crate::error::Error;
use crate::io::IoError;
use crate::job::Job;
use crate::room;

/// A generous figure for the built-in metrics, while they are made.
const BUILT_IN_BYTES: usize = 1 << 20;
/// What leaf 0x1A of CPUID calls an efficiency core.
const ATOM: u32 = 0x20;

/// What is left of an input once the machine is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    /// An event, by its index.
    Count(usize),
    /// See [`Fact::Seconds`].
    Seconds,
    /// See [`Fact::CpuSeconds`].
    CpuSeconds,
}

/// Why a metric cannot be had.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lack {
    /// The first event or constant that is missing; none if the metric is malformed.
    pub input: Option<String>,
    pub reason: String,
}

/// An event that the machine can count.
pub(crate) struct Countable {
    /// It, alone and under the name that it is shown by.
    pub group: events::Group,
    pub needs_slots: bool,
    pub simulated: bool,
}

/// Which counts are asked for.
#[derive(Clone, Copy, Default)]
pub(crate) struct View {
    /// `u` or `k`, for those of one ring.
    pub ring: Option<char>,
    /// Those of CPUs, and not of a program.
    pub system_wide: bool,
}

/// One PMU's metrics, and the events of those that have been compiled.
pub(crate) struct Compiler<'a> {
    pub pmu: &'a PmuInfo,
    pub events: Vec<Countable>,
    perf: &'static dyn Service,
    catalog: &'a Catalog,
    ring: Option<char>,
    facts: Vec<(Fact, f64)>,
    known: BTreeMap<metrics::Event, Result<usize, String>>,
    /// They stand in for those of Intel's that this machine lacks an event of.
    built_in: Vec<Metric>,
}

/// The metrics of one PMU.
pub(crate) struct Listed {
    pub metrics: Vec<Metric>,
    /// Why they are only the built-in ones, if they are.
    pub no_file: Option<String>,
}

/// The machine's PMUs, unless it has none.
pub(crate) fn catalog(job: &Job) -> Result<Catalog, Error> {
    let pmus = job.perf.pmus();
    if pmus.is_empty() {
        let reason = job.machine.facts().no_pmu_reason.unwrap_or_default();
        return Err(Error::Request(format!("metrics need hardware events: {reason}")));
    }
    Ok(Catalog { pmus, ..Catalog::default() })
}

impl<'a> Compiler<'a> {
    pub fn new(job: &Job, catalog: &'a Catalog, pmu: &'a PmuInfo, view: View) -> Result<Self, Error> {
        room::charge(job, BUILT_IN_BYTES)?;
        let (perf, facts) = (job.perf, facts(job, pmu, view));
        let (events, known, built_in) = Default::default();
        let mut compiler = Self { pmu, events, perf, catalog, ring: view.ring, facts, known, built_in };
        for way in topdown::ways(&pmu.model) {
            let mut first_level =
                way.iter().filter(|it| it.node.as_ref().is_some_and(|node| node.level == 1));
            let works = first_level.all(|metric| compiler.compile_as_written(metric).is_ok());
            compiler.built_in = way;
            if works {
                break;
            }
        }
        Ok(compiler)
    }

    /// Intel's metrics for this PMU, or else the built-in ones.
    pub fn list(&self, job: &Job) -> Result<Listed, Error> {
        let only_built_in = |why: String| Ok(Listed { metrics: self.built_in.clone(), no_file: Some(why) });
        if job.machine.facts().is_amd() {
            return only_built_in(
                "`--event-data` reads only Intel's, which do not fit this processor".into(),
            );
        }
        let file = match job.machine.open(METRIC_DATA) {
            Err(IoError::NotFound) if job.machine.open(link::bundle::EVENT_DATA).is_ok() => {
                return only_built_in("the event data has no metrics".into());
            }
            Err(IoError::NotFound) => return only_built_in("`--event-data DIR` adds Intel's".into()),
            file => file.map_err(Error::file(METRIC_DATA))?,
        };
        let packed = room::read(job, &*file).map_err(Error::file(METRIC_DATA))?;
        let damaged = |error: intel::Error| Error::contents(METRIC_DATA, error.to_string());
        let bytes = match intel::find(&packed, self.identity(job)) {
            Err(intel::Error::NoList(_)) => {
                return only_built_in(format!("the event data has no metrics for this {}", self.pmu.model));
            }
            bytes => bytes.map_err(damaged)?,
        };
        room::charge(job, bytes.len() * metrics::intel::GROWTH)?;
        let metrics = metrics::intel::select(bytes).map_err(damaged)?.map_err(Error::Request)?;
        Ok(Listed { metrics, no_file: None })
    }

    fn identity(&self, job: &Job) -> intel::Cpu {
        let cpuid = job.machine.facts().cpuid;
        let [family, model, stepping] =
            [1, 2, 3].map(|at| cpuid.split(',').nth(at).and_then(|it| it.parse().ok()).unwrap_or(0));
        // A core that gives no type is taken for a performance core.
        let (core_type, native_model) = topdown::atom_model(&self.pmu.model).map_or((0, 0), |it| (ATOM, it));
        intel::Cpu { family, model, stepping, core_type, native_model }
    }

    /// The formula of `metric`, with only the events that this machine needs for it.
    pub fn compile(&mut self, metric: &Metric) -> Result<Formula<Operand>, Lack> {
        self.compile_as_written(metric).or_else(|lack| {
            let own = self.stand_in(metric).filter(|_| lack.input.is_some()).cloned();
            own.and_then(|own| self.compile_as_written(&own).ok()).ok_or(lack)
        })
    }

    fn stand_in(&self, metric: &Metric) -> Option<&Metric> {
        self.built_in.iter().find(|own| own.name == metric.name)
    }

    fn compile_as_written(&mut self, metric: &Metric) -> Result<Formula<Operand>, Lack> {
        let definition =
            metric.definition.as_ref().map_err(|why| Lack { input: None, reason: why.clone() })?;
        let settled = definition.formula().bind(|&input| {
            let known = self.facts.iter().find(|(fact, _)| *input == Input::Fact(*fact));
            known.map_or_else(|| Formula::input(input), |&(_, value)| Formula::number(value))
        });
        let mut lack = None;
        let formula = settled.bind(|input| {
            let operand = match input {
                Input::Event(event) => {
                    self.event(event).map(Operand::Count).map_err(|why| (&event.label, why))
                }
                Input::Fact(Fact::CpuSeconds) => Ok(Operand::CpuSeconds),
                Input::Fact(_) => Ok(Operand::Seconds),
                Input::Unavailable { name, reason } => Err((name, reason.clone())),
            };
            operand.map(Formula::input).unwrap_or_else(|(name, reason)| {
                lack.get_or_insert_with(|| Lack { input: Some(name.clone()), reason });
                Formula::number(0.0)
            })
        });
        lack.map_or(Ok(formula), Err)
    }

    /// Its index in [`events`](Self::events), or why it cannot be counted.
    pub fn event(&mut self, event: &metrics::Event) -> Result<usize, String> {
        if let Some(known) = self.known.get(event) {
            return known.clone();
        }
        let index = self.countable(event).map(|new| {
            let is_same = |old: &Countable| old.group.events[0].attr == new.group.events[0].attr;
            self.events.iter().position(is_same).unwrap_or_else(|| {
                self.events.push(new);
                self.events.len() - 1
            })
        });
        self.known.insert(event.clone(), index.clone());
        index
    }

    fn countable(&self, event: &metrics::Event) -> Result<Countable, String> {
        if self.ring.zip(event.ring).is_some_and(|(asked, own)| asked != own) {
            return Err("it counts in the ring that is left out".into());
        }
        let ring = String::from_iter(event.ring.or(self.ring));
        let mut group = self.parse(&event.terms, &ring)?;
        let fidelity = self.perf.probe(&group.events[0].attr).map_err(|cause| cause.to_string())?;
        group.events[0].name = self.spelled(&event.label, if event.ring.is_some() { "" } else { &ring });
        Ok(Countable { group, needs_slots: event.needs_slots(), simulated: fidelity == Fidelity::Simulated })
    }

    /// A group of just that event.
    fn parse(&self, terms: &str, modifiers: &str) -> Result<events::Group, String> {
        // The parser would search every name for one to suggest.
        let name = terms.split(',').next().filter(|name| name.contains(['.', '_']) && !name.contains('='));
        if name.is_some_and(|name| self.pmu.events.iter().all(|known| known.name != name)) {
            return Err("this CPU's event list does not have it".into());
        }
        let groups = events::parse(&format!("{}/{terms}/{modifiers}", self.pmu.name), self.catalog);
        let mut group = groups.map_err(|error| error.problem.to_string())?.pop().ok_or("it is no event")?;
        // A leader may have been added.
        group.events.drain(..group.events.len() - 1);
        Ok(group)
    }

    /// A name of this PMU's, as it is typed and shown.
    pub fn spelled(&self, name: &str, modifiers: &str) -> String {
        match modifiers {
            _ if self.catalog.pmus.len() > 1 || name.starts_with("event=") => {
                format!("{}/{name}/{modifiers}", self.pmu.name)
            }
            "" => name.into(),
            _ => format!("{name}:{modifiers}"),
        }
    }

    /// The options with which `record` shows where a category arises, if it can sample any event for that.
    pub fn locator(&self, metric: &Metric) -> Option<String> {
        let nodes = self.stand_in(metric).into_iter().chain([metric]).flat_map(|it| &it.node);
        let candidates = nodes.flat_map(|node| &node.locate).map(String::as_str);
        let can_sample = |terms: &str, modifiers| {
            let attr = |group: events::Group| Attr::sampling(group.events[0].attr, 100_003, SampleType::IP);
            self.parse(terms, modifiers).is_ok_and(|group| self.perf.probe(&attr(group)).is_ok())
        };
        let is_precise = |terms: &str| match self.pmu.events.iter().find(|known| known.name == terms) {
            Some(known) => known.precise,
            None => !terms.contains('='),
        };
        let precise = |terms: &str| is_precise(terms) && can_sample(terms, "pp");
        let fallback = self.stand_in(metric).map(|_| "cycles");
        let best = candidates.clone().find(|terms| precise(terms));
        let best = best.or_else(|| candidates.chain(fallback).find(|terms| can_sample(terms, "")))?;
        let modifiers = String::from_iter("pp".chars().filter(|_| precise(best)).chain(self.ring));
        let details = if best == "mem-loads" { "-d -W " } else { "" };
        Some(format!("{details}-e {}", self.spelled(best, &modifiers)))
    }
}

fn facts(job: &Job, pmu: &PmuInfo, view: View) -> Vec<(Fact, f64)> {
    let (mut cores, mut sockets) = (BTreeMap::<_, u32>::new(), BTreeMap::<_, u32>::new());
    for &cpu in &pmu.cpus {
        *cores.entry(job.machine.socket_and_core(cpu as usize).unwrap_or((0, cpu))).or_default() += 1;
    }
    cores.keys().for_each(|&(socket, _)| *sockets.entry(socket).or_default() += 1);
    let threads = cores.values().copied().max().unwrap_or(1);
    alloc::vec![
        // A program is given cores of its own, and its formulas would halve slots that nothing else competes for.
        (Fact::HyperThreading, (threads > 1 && view.system_wide).into()),
        (Fact::ThreadsPerCore, threads.into()),
        (Fact::CoresPerSocket, sockets.values().copied().max().unwrap_or(1).into()),
        (Fact::Sockets, sockets.len() as f64),
        (Fact::Cpus, job.perf.cpus().into()),
        (Fact::TscHz, job.machine.facts().tsc_hz as f64),
    ]
}
