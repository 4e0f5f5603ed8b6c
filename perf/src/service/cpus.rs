//! The machine's CPUs, and their kinds of PMU.

use alloc::{boxed::Box, format, vec::Vec};

use super::Perf;
use crate::ErrorKind::{Invalid, NoSuchEvent};
use crate::pmu::kind::{MAX_PMUS, PmuKind, TypedPmu};
use crate::pmu::{Pmu, info::PmuInfo};
use crate::sched::cpu::Cpu;
use crate::sched::driver::{CpuPmu, Driver};
use crate::trace::{Function, Trace, WriteSample};
use crate::{Error, Result, abi::event_type, platform::Platform};

/// The first type number of a PMU that has no fixed one.
const FIRST_DYNAMIC_TYPE: u32 = 8;

pub(super) struct Topology<P: Platform> {
    pub cpus: Vec<Option<&'static Cpu<P>>>,
    /// In the order of their type numbers, with their names.
    kinds: Vec<(&'static str, &'static PmuKind)>,
    /// The PMU of CPU 0's core, or why it has none.
    first: Option<Result<&'static PmuKind>>,
}

/// A PMU of one CPU besides that of its core, such as its breakpoints. Its driver can be of any type.
pub struct ExtraPmu<P: Platform>(Box<AddPmu<P>>);

type AddPmu<P> = dyn FnOnce(&mut Topology<P>) -> Box<dyn Driver<P>>;

impl<P: Platform> ExtraPmu<P> {
    /// Takes a driver and its state. Drivers of different types must have different names.
    pub fn new<M: Pmu>(pmu: M, state: M::State) -> Self {
        Self(Box::new(|topology| Box::new(topology.add_pmu::<M, false>(pmu, state))))
    }
}

impl<P: Platform> Topology<P> {
    pub const fn new() -> Self {
        Self { cpus: Vec::new(), kinds: Vec::new(), first: None }
    }

    fn add_pmu<M: Pmu, const IS_CORE: bool>(&mut self, pmu: M, state: M::State) -> CpuPmu<M, IS_CORE> {
        let pmu: &'static M = Box::leak(Box::new(pmu));
        let known = self.kinds.iter().find(|(name, _)| *name == pmu.name()).map(|&(_, kind)| kind);
        let kind = known.unwrap_or_else(|| {
            let next = self.kinds.iter().map(|(_, kind)| kind.type_ + 1).fold(FIRST_DYNAMIC_TYPE, u32::max);
            let extras = self.kinds.iter().filter(|(_, kind)| kind.slot != 0).count();
            let (type_, slot) = (pmu.fixed_type().unwrap_or(next), if IS_CORE { 0 } else { 1 + extras });
            assert!(slot < MAX_PMUS, "there are too many kinds of PMU");
            let kind: &PmuKind = Box::leak(Box::new(PmuKind { type_, slot, width: pmu.width(), pmu }));
            let place = self.kinds.partition_point(|(_, other)| other.type_ <= type_);
            self.kinds.insert(place, (pmu.name(), kind));
            kind
        });
        assert!(kind.slot == 0 || !IS_CORE, "a core's PMU and an extra one have the name {}", pmu.name());
        CpuPmu::new(TypedPmu::new(pmu, kind), state)
    }

    pub fn pmu_of_type(&self, type_: u32) -> Result<&'static PmuKind> {
        match (self.kinds.iter().find(|(_, kind)| kind.type_ == type_), &self.first) {
            (Some((_, kind)), _) => Ok(kind),
            (None, Some(first)) if type_ == event_type::RAW => first.clone(),
            _ if type_ == event_type::BREAKPOINT => Err(NoSuchEvent.because("breakpoints are not supported")),
            _ => Err(NoSuchEvent.because(format!("there is no PMU of type {type_}"))),
        }
    }

    /// The PMUs of the cores, or else the extra ones.
    pub fn describe(&self, of_cores: bool) -> Vec<PmuInfo> {
        let describe = |&(_, kind): &(_, &'static PmuKind)| {
            let cpus = self.cpus.iter().flatten().filter(|cpu| cpu.info.has(kind));
            PmuInfo { type_: kind.type_, cpus: cpus.map(|cpu| cpu.info.id).collect(), ..kind.pmu.info() }
        };
        self.kinds.iter().filter(|(_, kind)| (kind.slot == 0) == of_cores).map(describe).collect()
    }
}

impl<P: Platform> Perf<P> {
    /// Adds the CPU numbered `id`, with its PMU or the reason why it has none. From then on
    /// [`Platform::cpu`] must return the result on that CPU. Numbers start at zero and leave no gaps, but
    /// can be added in any order.
    pub fn add_cpu(
        &'static self,
        id: u32,
        pmu: core::result::Result<(P::Pmu, <P::Pmu as Pmu>::State), Error>,
    ) -> &'static Cpu<P> {
        self.add_cpu_with(id, pmu, Vec::new())
    }

    /// As [`add_cpu`](Self::add_cpu), for a CPU that also has `extra` PMUs. A group stays on one PMU.
    ///
    /// # Panics
    /// With more than [`MAX_PMUS`] kinds, with two PMUs of one name on one CPU, or if the core's has the
    /// name of an extra one.
    pub fn add_cpu_with(
        &'static self,
        id: u32,
        pmu: core::result::Result<(P::Pmu, <P::Pmu as Pmu>::State), Error>,
        extra: Vec<ExtraPmu<P>>,
    ) -> &'static Cpu<P> {
        self.this.call_once(|| self);
        self.register(&[Function::TRACEPOINT, WriteSample::TRACEPOINT]);
        let topology = &mut *self.topology.lock();
        let core = pmu.map(|(pmu, state)| topology.add_pmu(pmu, state));
        if id == 0 {
            topology.first = Some(core.as_ref().map(Driver::<P>::kind).map_err(Error::clone));
        }
        let extra = extra.into_iter().map(|ExtraPmu(add)| add(topology)).collect();
        topology.cpus.resize(topology.cpus.len().max(id as usize + 1), None);
        topology.cpus[id as usize].insert(Box::leak(Box::new(Cpu::new(id, &self.tunables, core.ok(), extra))))
    }

    pub(super) fn cpu(&self, id: u32) -> Result<&'static Cpu<P>> {
        let cpu = self.topology.lock().cpus.get(id as usize).copied().flatten();
        cpu.ok_or_else(|| Invalid.because(format!("there is no CPU {id}")))
    }
}
