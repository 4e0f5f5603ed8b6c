//! From the user's event lists to open events.
//!
//! Whatever can be refused is found out here, before the program starts: a selection holds only
//! groups that can fit, and events that the machine either has or is known to lack.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;

use events::Catalog;
use perf::abi::{Attr, AttrFlags, SampleType, event_type, software};
use perf::{ErrorKind, Event, Fidelity, Placement, PmuInfo, Service};

use crate::command::Target;
use crate::error::Error;
use crate::job::Job;
use crate::machine::Launch;
use crate::room;

/// A generous figure for the memory that it takes to parse and select one event.
pub(crate) const SELECTED_BYTES: usize = 2048;

/// An event that the user asked for.
#[derive(Clone, Default)]
pub(crate) struct Chosen {
    pub name: String,
    pub attr: Attr,
    /// The CPUs that have its PMU, on a machine with several kinds.
    pub only_on: Option<Vec<u32>>,
    pub fidelity: Option<Fidelity>,
    /// The variable or function that it is a breakpoint on, if it was given by name.
    pub symbol: Option<String>,
    /// What its count is to be multiplied by, if its name says so.
    pub scale: Option<u64>,
    /// Whether it is a top-down metric, which cannot leave its leader.
    pub is_metric: bool,
    /// Why the machine cannot count it.
    pub unsupported: Option<perf::Error>,
}

impl Chosen {
    pub fn simulated(&self) -> bool {
        self.fidelity == Some(Fidelity::Simulated)
    }

    pub fn is_clock(&self) -> bool {
        self.attr.type_ == event_type::SOFTWARE
            && matches!(self.attr.config, software::CPU_CLOCK | software::TASK_CLOCK)
    }

    /// Whether it is one of the times that `stat` takes by itself.
    pub fn is_tool(&self) -> bool {
        self.attr.type_ == events::tool::TYPE
    }

    /// Its name in a profile. The label has no space, since tools split `perf script` lines at them.
    pub fn labelled(&self) -> String {
        let memory = SampleType::DATA_SRC | SampleType::WEIGHT | SampleType::WEIGHT_STRUCT;
        let from_model = self.fidelity == Some(Fidelity::Exact) && self.attr.precise_ip() > 0;
        match () {
            () if self.simulated() => format!("{}(simulated)", self.name),
            () if from_model && self.attr.sample_type.intersects(memory) => {
                format!("{}(simulated-caches)", self.name)
            }
            () => self.name.clone(),
        }
    }
}

/// Events in the user's order, and the groups in which those that can be counted are opened.
pub(crate) struct Selection {
    pub events: Vec<Chosen>,
    /// Indices into `events`, the leader first.
    pub groups: Vec<Vec<usize>>,
    /// What was changed on the user's behalf.
    pub notes: Vec<String>,
    /// How the program has to run for these events to count.
    pub launch: Launch,
    /// Whether they wait for a region to begin.
    pub starts_off: bool,
}

/// Parses each of `lists`.
pub(crate) fn parse(job: &Job, lists: &[impl AsRef<str>]) -> Result<Vec<events::Group>, Error> {
    let (catalog, mut count) = (Catalog::of(job.perf), 0);
    for list in lists.iter().map(AsRef::as_ref) {
        // A name on a hybrid machine stands for two events, and a pattern for any number.
        count += 2 * list.split(',').count();
        room::charge(job, count * SELECTED_BYTES)?;
        count += events::globbed(list, &catalog);
        room::charge(job, count * SELECTED_BYTES)?;
    }
    let advised = |error: events::Error| {
        if job.machine.facts().is_amd() { error.without_intels_lists() } else { error }
    };
    Ok(events::parse_lists(lists, &catalog).map_err(advised)?)
}

impl Selection {
    /// `fill` sets what the command wants in the attribute of a group's member, given by its index.
    pub fn new(
        perf: &dyn Service,
        parsed: &[events::Group],
        target: &Target,
        fill: impl Fn(&events::Group, usize, &mut Attr),
    ) -> Result<Self, Error> {
        let pmus = perf.pmus();
        let launch = Launch {
            efficiency_core: is_only_for_efficiency_cores(parsed, &pmus, target),
            ring_times: false,
        };
        let (events, groups, notes) = Default::default();
        let mut selection = Self { events, groups, notes, launch, starts_off: target.region.starts_off() };
        for group in parsed {
            let mut members = Vec::new();
            for (index, event) in group.events.iter().enumerate() {
                let mut attr = event.attr;
                attr.flags.set(AttrFlags::INHERIT, !target.no_inherit && !target.system_wide());
                if target.all_user || target.all_kernel {
                    attr.flags.set(AttrFlags::EXCLUDE_KERNEL, target.all_user);
                    attr.flags.set(AttrFlags::EXCLUDE_USER, target.all_kernel);
                }
                fill(group, index, &mut attr);
                event.terms.apply(&mut attr);
                if event.precise_max {
                    let _ = (0..=3).rev().find(|&level| {
                        attr.set_precise_ip(level);
                        perf.probe(&attr).is_ok()
                    });
                }
                let only_on = event.pmu.filter(|_| pmus.len() > 1).map(|pmu| pmus[pmu].cpus.clone());
                let mut chosen = Chosen { name: event.name.clone(), attr, only_on, ..Chosen::default() };
                chosen.symbol = event.symbol.as_ref().map(|symbol| symbol.name.clone());
                (chosen.scale, chosen.is_metric) = (event.scale, event.is_metric);
                match perf.probe(&attr) {
                    _ if chosen.is_tool() => {
                        chosen.unsupported = Some(ErrorKind::NoSuchEvent.because("only `stat` has it"))
                    }
                    Ok(fidelity) => chosen.fidelity = Some(fidelity),
                    Err(cause) if cause.is_unsupported() => chosen.unsupported = Some(cause),
                    Err(cause) => return Err(Error::Refused { what: chosen.name, cause }),
                }
                let is_counter = event.pmu.is_some() && chosen.unsupported.is_none();
                if is_counter && target.system_wide() && attr.has(AttrFlags::EXCLUDE_IDLE) {
                    selection
                        .notes
                        .push(format!("{} takes in the idle task: hardware ignores :I.", chosen.name));
                }
                members.extend(chosen.unsupported.is_none().then_some(selection.events.len()));
                selection.events.push(chosen);
            }
            selection.add_group(perf, members, group.weak)?;
        }
        Ok(selection)
    }

    fn add_group(&mut self, perf: &dyn Service, members: Vec<usize>, weak: bool) -> Result<(), Error> {
        let placement = (members.len() > 1).then(|| perf.explain(&[&self.attrs(&members)]).pop()).flatten();
        match placement {
            Some(Placement::Refused(cause)) if weak => {
                self.notes.push(format!("{} is split, since {cause}.", self.group_name(&members)));
                let stays = |&member: &usize| member == members[0] || self.events[member].is_metric;
                let (led, others): (Vec<_>, Vec<_>) = members.iter().copied().partition(stays);
                self.add_group(perf, led, false)?;
                self.groups.extend(others.into_iter().map(|member| alloc::vec![member]));
            }
            Some(Placement::Refused(cause)) => {
                let name = self.group_name(&members);
                let can_split = members[1..].iter().any(|&member| !self.events[member].is_metric);
                let advice = if can_split { " With :W after it, it would be split." } else { "" };
                return Err(Error::Request(format!("{name}: {cause}.{advice}")));
            }
            _ => self.groups.extend(Some(members).filter(|members| !members.is_empty())),
        }
        Ok(())
    }

    /// Calls one of the core's planning services on `groups`.
    pub fn plan<T>(&self, groups: &[impl AsRef<[usize]>], service: impl FnOnce(&[&[Attr]]) -> T) -> T {
        let attrs: Vec<Vec<Attr>> = groups.iter().map(|group| self.attrs(group.as_ref())).collect();
        service(&attrs.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    fn attrs(&self, group: &[usize]) -> Vec<Attr> {
        group.iter().map(|&member| self.events[member].attr).collect()
    }

    /// The CPUs that can count a group, unless all can.
    pub fn home(&self, group: &[usize]) -> Option<&[u32]> {
        group.iter().find_map(|&member| self.events[member].only_on.as_deref())
    }

    fn group_name(&self, group: &[usize]) -> String {
        format!(
            "{{{}}}",
            group.iter().map(|&member| &*self.events[member].name).collect::<Vec<_>>().join(",")
        )
    }

    /// `attr`, switched off until the run begins, or until its region does.
    pub fn held(&self, attr: Attr, on: perf::Target) -> Attr {
        if self.starts_off { attr.with(AttrFlags::DISABLED) } else { held(attr, on) }
    }

    /// Opens a group that is [held](Self::held): a task's comes on at its exec, and a CPU's when it is enabled.
    /// On a CPU that lacks the group's PMU, this opens nothing.
    pub fn open(
        &self,
        perf: &dyn Service,
        group: &[usize],
        on: perf::Target,
    ) -> Result<Vec<Arc<dyn Event>>, Error> {
        let mut opened: Vec<Arc<dyn Event>> = Vec::new();
        if let perf::Target::Cpu(cpu) | perf::Target::TaskOnCpu(_, cpu) = on
            && self.home(group).is_some_and(|cpus| !cpus.contains(&cpu))
        {
            return Ok(opened);
        }
        for event in group.iter().map(|&member| &self.events[member]) {
            let attr = if opened.is_empty() { self.held(event.attr, on) } else { event.attr };
            let leader = opened.first().map(|leader| &**leader);
            opened.push(perf.open(&attr, on, leader).map_err(Error::refused(&event.name))?);
        }
        Ok(opened)
    }
}

/// Whether only efficiency cores are measured, or there are hardware events and all of them are theirs.
fn is_only_for_efficiency_cores(parsed: &[events::Group], pmus: &[PmuInfo], target: &Target) -> bool {
    let is_measured = |cpu: &u32| target.cpus.as_ref().is_none_or(|named| named.contains(&(*cpu as usize)));
    let used = parsed.iter().flat_map(|group| &group.events).filter_map(|event| pmus.get(event.pmu?));
    let mut used = used.filter(|pmu| pmu.cpus.iter().any(is_measured)).peekable();
    let is_atom = |pmu: &PmuInfo| pmu.name == "cpu_atom";
    match used.peek() {
        Some(_) => used.all(is_atom),
        None => !pmus.is_empty() && pmus.iter().filter(|pmu| pmu.cpus.iter().any(is_measured)).all(is_atom),
    }
}

/// `attr`, switched off until the run begins.
pub(crate) fn held(mut attr: Attr, on: perf::Target) -> Attr {
    attr.flags.set(AttrFlags::ENABLE_ON_EXEC, !matches!(on, perf::Target::Cpu(_)));
    attr.with(AttrFlags::DISABLED)
}

/// The CPUs that `-C` names, or all of them.
pub(crate) fn cpus(perf: &dyn Service, target: &Target) -> Result<Vec<u32>, Error> {
    let count = perf.cpus();
    let Some(named) = &target.cpus else { return Ok((0..count).collect()) };
    match named.iter().find(|&&cpu| cpu >= count as usize) {
        Some(cpu) => Err(Error::Request(format!("there is no CPU {cpu}; the last one is {}", count - 1))),
        None => Ok(named.iter().map(|&cpu| cpu as u32).collect()),
    }
}
