//! Checking an attribute once, at the edge. What is not provided is refused, never ignored.

use alloc::format;

use crate::{
    Cpu,
    ErrorKind::{Invalid, NoSuchEvent, NotSupported, Overflow},
    Fidelity, Perf, Platform, Result,
    abi::{
        Attr, AttrFlags as F, MAX_STACK, PMU_TYPE_SHIFT, ReadFormat, SampleType as S, event_type, software,
    },
    event::{Source, Spec},
    overflow::SECOND_NS,
    pmu::Pmu,
    sample,
    software::MIN_CLOCK_PERIOD_NS,
};

/// `CLOCK_MONOTONIC`, `CLOCK_MONOTONIC_RAW` and `CLOCK_BOOTTIME`, which are all the platform's one clock.
const CLOCKS: [i32; 3] = [1, 4, 7];

const UNSUPPORTED_FLAGS: F = F::EXCLUDE_HOST
    .union(F::CONTEXT_SWITCH)
    .union(F::NAMESPACES)
    .union(F::AUX_OUTPUT)
    .union(F::CGROUP)
    .union(F::SIGTRAP);

/// The checks that every type of event shares.
fn check_layout<P: Platform>(attr: &Attr) -> Result<()> {
    let fields = attr.sample_type;
    Invalid.when(F::from_bits(attr.flags.bits()).is_none(), "the attribute has unknown flags")?;
    Invalid.when(S::from_bits(fields.bits()).is_none(), "the sample type has unknown fields")?;
    Invalid.when(
        ReadFormat::from_bits(attr.read_format.bits()).is_none(),
        "the read format has unknown fields",
    )?;
    Invalid.when(attr.reserved != 0 || attr.aux_action != 0, "a reserved field of the attribute is set")?;
    Invalid.when(
        fields.contains(S::WEIGHT | S::WEIGHT_STRUCT),
        "a sample has room for only one form of weight",
    )?;
    for (field, mask) in [(S::REGS_USER, attr.sample_regs_user), (S::REGS_INTR, attr.sample_regs_intr)] {
        let bad = mask == 0 || mask & !P::REGISTERS != 0;
        Invalid
            .when(fields.contains(field) && bad, "the register mask is empty or names an unknown register")?;
    }
    let bad_stack = attr.sample_stack_user >= u16::MAX.into() || !attr.sample_stack_user.is_multiple_of(8);
    Invalid.when(
        fields.contains(S::STACK_USER) && bad_stack,
        "the stack size must be a multiple of 8 below 65535",
    )?;
    let too_deep = fields.contains(S::CALLCHAIN) && attr.sample_max_stack > MAX_STACK;
    Overflow.when(too_deep, "a call chain can have 127 frames at most")?;
    Invalid.when(attr.has(F::INHERIT_THREAD) && !attr.has(F::INHERIT), "inherit_thread needs inherit")?;
    Invalid.when(
        attr.has(F::ENABLE_ON_EXEC | F::REMOVE_ON_EXEC),
        "exec cannot both enable and remove an event",
    )?;
    let anonymous_counts = attr.has(F::INHERIT) && fields & (S::READ | S::TID) == S::READ;
    Invalid.when(
        anonymous_counts,
        "an inherited event's samples hold each thread's own counts, so they need TID",
    )?;
    Invalid.when(
        attr.has(F::USE_CLOCKID) && !CLOCKS.contains(&attr.clockid),
        "only the monotonic clocks can stamp samples",
    )?;
    let flag = (attr.flags & UNSUPPORTED_FLAGS).iter_names().map(|(name, _)| name).next();
    let field = (fields - sample::SUPPORTED).iter_names().map(|(name, _)| name).next();
    match flag.or(field) {
        Some(name) => Err(NotSupported.because(format!("{} is not supported", name.to_ascii_lowercase()))),
        None => Ok(()),
    }
}

impl<P: Platform> Perf<P> {
    /// Checks `attr`, and says how true its figures will be.
    pub(crate) fn validate(&self, attr: &Attr) -> Result<(Spec<P::Pmu>, Fidelity)> {
        check_layout::<P>(attr)?;
        let (mut config, mut fidelity) = (Default::default(), Fidelity::Measured);
        let source = match (attr.type_, attr.config) {
            (event_type::SOFTWARE, software::CPU_CLOCK | software::TASK_CLOCK) => Source::Clock,
            (event_type::SOFTWARE, number @ ..=software::DUMMY) => Source::Hook(number),
            (event_type::SOFTWARE, _) => return Err(NoSuchEvent.because("there is no such software event")),
            (event_type::BREAKPOINT, _) => return Err(NoSuchEvent.because("breakpoints are not supported")),
            (event_type::TRACEPOINT, id) => {
                let found = self.tracepoints.lock().iter().copied().find(|tracepoint| tracepoint.id() == id);
                Source::Tracepoint(found.ok_or_else(|| Invalid.because("there is no such tracepoint"))?)
            }
            _ => {
                let (cpu, plain) = self.route(attr)?;
                let pmu = cpu.pmu.as_ref().map_err(Clone::clone)?;
                config = pmu.validate(&plain)?;
                NotSupported
                    .when(attr.has(F::EXCLUDE_IDLE), "a hardware counter cannot leave out the idle task")?;
                fidelity = P::fidelity(pmu.code(&config));
                NoSuchEvent
                    .when(fidelity == Fidelity::NotModelled, "the virtual PMU does not model this event")?;
                Source::Hardware(cpu.pmu_type)
            }
        };
        let period = if attr.is_sampling() {
            self.first_period(attr, source, &config, attr.sample_period)?
        } else {
            0
        };
        Ok((Spec { attr: *attr, source, config, period }, fidelity))
    }

    /// Finds a CPU with the PMU that `attr` is for, and rewrites `attr` as that PMU's driver expects it.
    fn route(&self, attr: &Attr) -> Result<(&'static Cpu<P>, Attr)> {
        let mut plain = *attr;
        let type_ = if matches!(attr.type_, event_type::HARDWARE | event_type::HW_CACHE) {
            plain.config &= u64::from(u32::MAX);
            Some((attr.config >> PMU_TYPE_SHIFT) as u32)
                .filter(|&named| named != 0)
                .unwrap_or(event_type::RAW)
        } else {
            core::mem::replace(&mut plain.type_, event_type::RAW)
        };
        let cpu = self.cpu_with(type_).or_else(|| self.cpu(0).ok().filter(|_| type_ == event_type::RAW));
        Ok((cpu.ok_or_else(|| NoSuchEvent.because(format!("there is no PMU of type {type_}")))?, plain))
    }

    /// Checks a period or a frequency, whichever `attr` has, and returns the period to begin with.
    pub(crate) fn first_period(
        &self,
        attr: &Attr,
        source: Source,
        config: &<P::Pmu as Pmu>::Config,
        value: u64,
    ) -> Result<u64> {
        Invalid.when(value == 0 || value > i64::MAX as u64, "a period must be from 1 to 2^63 - 1")?;
        let (frequency, cap) = (attr.has(F::FREQ), self.max_sample_rate.get());
        if frequency && value > cap {
            return Err(Invalid.because(format!("the highest sampling frequency is {cap} Hz")));
        }
        Ok(match source {
            Source::Clock => (if frequency { SECOND_NS / value } else { value }).max(MIN_CLOCK_PERIOD_NS),
            _ if frequency => 1,
            _ => {
                self.pmu_with(source.pmu()).map_or(Ok(()), |pmu| pmu.check_period(config, value))?;
                value
            }
        })
    }
}
