//! Finding out what one CPU's PMU has, and taking it over from firmware.
//!
//! CPUID says what should be there, and a write and a read that may fault say what is: hypervisors show the
//! host's model number without its registers, and emulators accept writes and drop them. After this module
//! the driver touches only registers that have answered, so no later access needs to recover from a fault.

use thiserror::Error;

use crate::generation::{self, Core, Generation};
use crate::hardware::{Cpuid, Hardware};
use crate::registers::{Counter, Counters, MISC_PEBS_UNAVAILABLE, capabilities, msr, select};

/// Which core this is, in the terms of Intel's `mapfile.csv`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// The family, with its extension.
    pub family: u32,
    /// The model, with its extension.
    pub model: u32,
    /// The stepping.
    pub stepping: u32,
    /// On a hybrid part, `0x20` for an efficient core and `0x40` for a performance core. Otherwise 0.
    pub core_type: u32,
    /// On a hybrid part, the generation within `core_type`. Otherwise 0.
    pub native_model: u32,
    /// Whether CPUID reports a hypervisor. Only the wording of messages depends on it.
    pub hypervisor: bool,
}

impl Identity {
    /// Whether this is an efficient core of a hybrid part.
    pub fn is_atom(&self) -> bool {
        self.core_type == 0x20
    }

    /// Whether this is the older of the two kinds of efficient core in Arrow Lake-H.
    pub(crate) fn is_low_power(&self) -> bool {
        self.is_atom() && (self.family, self.model, self.native_model) == (6, 0xC5, 2)
    }
}

/// Why a CPU has no PMU that this driver can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum NoPmu {
    /// Another vendor's CPU.
    #[error("the CPU is not Intel's (its vendor is {}), and only Intel's PMU is supported", .0.escape_ascii())]
    Vendor([u8; 12]),
    /// A virtual machine that was given no PMU.
    #[error(
        "the hypervisor gives this machine no PMU. KVM needs `-cpu host` and `kvm.enable_pmu=Y` on a host \
         that has a PMU, and passes none on from a hybrid CPU (most Intel client parts since Alder Lake)"
    )]
    Hidden,
    /// A PMU older than architectural version 2, which is Core 2's.
    #[error("the PMU has architectural version {0}, and version 2 or later is needed")]
    Version(u32),
    /// A PMU that CPUID lists and whose registers do not work.
    #[error("CPUID lists a PMU, but none of its counters holds a value written to it")]
    Dead,
}

/// Why a PMU takes no precise samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum NoPebs {
    /// The CPU, its firmware or a hypervisor has PEBS switched off.
    #[error("the CPU does not offer PEBS")]
    Absent,
    /// PEBS is listed, and its registers fault.
    #[error("the CPU lists PEBS, but its registers do not work")]
    Faults,
    /// A record format other than 3 to 6.
    #[error("the CPU writes PEBS records of format {0}, and only formats 3 to 6 are supported")]
    Format(u8),
    /// A model without a table, so that its precise events are unknown.
    #[error("there is no table of precise events for this CPU model")]
    UnknownModel,
    /// The kernel gave the driver no debug store.
    #[error("there was no memory for the PEBS buffer")]
    NoMemory,
}

/// What PEBS can do on one CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pebs {
    /// The record format, 3 to 6.
    pub format: u8,
    /// Whether records have optional groups. Without them, formats from 4 on hold only the IP and the time.
    pub adaptive: bool,
    /// Whether records say how long the instruction took to retire.
    pub retire_latency: bool,
    /// The counters that can write records.
    pub counters: Counters,
}

impl Pebs {
    /// Whether records can hold a data address, its source and latency, and the registers.
    pub fn has_details(&self) -> bool {
        self.adaptive || self.format == 3
    }
}

/// An MSR that holds an event's parameter, of which a CPU has one however many counters want it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shared {
    Offcore0,
    Offcore1,
    LoadLatency,
    Frontend,
}

impl Shared {
    /// Their addresses, in the order of the variants.
    pub const MSRS: [u32; 4] = [msr::OFFCORE_RSP_0, msr::OFFCORE_RSP_1, msr::PEBS_LD_LAT, msr::PEBS_FRONTEND];
}

/// What one CPU's PMU has.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Which core this is.
    pub identity: Identity,
    /// The architectural version.
    pub version: u32,
    /// The counters that work.
    pub counters: Counters,
    /// The counters that CPUID lists and that do not hold a value. They are never used.
    pub dead: Counters,
    /// PEBS, or why there is none.
    pub pebs: Result<Pebs, NoPebs>,
    /// The widths in bits of general-purpose and of fixed counters.
    pub(crate) widths: [u32; 2],
    /// Whether a write sets all of a general-purpose counter, rather than 32 bits with their sign extended.
    pub(crate) full_width: bool,
    /// Bit `k` is set if architectural event `k` exists.
    pub(crate) architectural_events: u32,
    /// The bits of an event select that a user's configuration may set.
    pub(crate) config_bits: u64,
    /// The bits that each [`Shared`] MSR accepts; 0 if it does not exist.
    pub(crate) shared_bits: [u64; 4],
}

/// Where the driver reaches one counter.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub count: u32,
    /// Meaningless for a fixed counter.
    pub select: u32,
}

impl Capabilities {
    /// The width of `counter` in bits.
    pub fn width(&self, counter: Counter) -> u32 {
        self.widths[usize::from(counter.is_fixed())]
    }

    /// The most events that one load of `counter` can cover while its value stays negative.
    pub(crate) fn longest_leg(&self, counter: Counter) -> i64 {
        let bits = if self.full_width || counter.is_fixed() { self.width(counter) } else { 32 };
        (1 << (bits - 1)) - 1
    }

    pub(crate) fn generation(&self) -> &'static Generation {
        generation::identify(&self.identity)
    }

    pub(crate) fn addresses(&self, counter: Counter) -> Addresses {
        let n = counter.number();
        let (count, select) = match (self.version >= 6, counter.is_fixed()) {
            (true, false) => (msr::V6_GP0_CTR + 4 * n, msr::V6_GP0_CTR + 4 * n + 1),
            (true, true) => (msr::V6_FIXED0_CTR + 4 * n, 0),
            (false, false) => {
                (n + if self.full_width { msr::A_PMC0 } else { msr::PMC0 }, msr::PERFEVTSEL0 + n)
            }
            (false, true) => (msr::FIXED_CTR0 + n, 0),
        };
        Addresses { count, select }
    }
}

/// The most counters of each kind that the driver uses. No part has more than 10 and 6.
const USABLE: Counters = Counters(0xFF << 32 | 0xFFFF);

fn field(value: u32, low: u32, bits: u32) -> u32 {
    (value >> low) & ((1 << bits) - 1)
}

fn flag(value: u32, bit: u32) -> bool {
    field(value, bit, 1) != 0
}

/// Stops whatever firmware left running on this CPU's PMU, and finds what the PMU has.
///
/// Also returns the counters that were running.
pub fn take_over(hardware: &impl Hardware) -> Result<(Capabilities, Counters), NoPmu> {
    let (mut found, unlisted) = enumerate(hardware)?;
    hardware.try_wrmsr(msr::GLOBAL_CTRL, 0).map_err(|_| NoPmu::Dead)?;
    if found.pebs != Err(NoPebs::Absent) && hardware.try_wrmsr(msr::PEBS_ENABLE, 0).is_err() {
        found.pebs = found.pebs.and(Err(NoPebs::Faults));
    }

    let fixed_control = hardware.try_rdmsr(msr::FIXED_CTR_CTRL).unwrap_or(0);
    let fixed_work = hardware.try_wrmsr(msr::FIXED_CTR_CTRL, 0).is_ok();
    let (mut running, mut working) = (Counters::NONE, Counters::NONE);
    for counter in (found.counters | unlisted).iter() {
        let Addresses { count, select } = found.addresses(counter);
        let (was_on, stopped) = if counter.is_fixed() {
            (fixed_control >> (4 * counter.number()) & 3 != 0, fixed_work)
        } else {
            let was_on = hardware.try_rdmsr(select).is_ok_and(|value| value & select::ENABLE != 0);
            (was_on, hardware.try_wrmsr(select, 0).is_ok())
        };
        if was_on {
            running.0 |= counter.bit();
        }
        if stopped && [0x5555_5555, 0x2AAA_AAAA, 0].into_iter().all(|value| holds(hardware, count, value)) {
            working.0 |= counter.bit();
        }
    }
    if (working & Counters::GENERAL).is_empty() {
        return Err(NoPmu::Dead);
    }
    (found.dead, found.counters) = (found.counters - working, working);
    if let Ok(pebs) = &mut found.pebs {
        pebs.counters = pebs.counters & working;
    }

    let status = hardware.try_rdmsr(msr::GLOBAL_STATUS).map_err(|_| NoPmu::Dead)?;
    hardware.try_wrmsr(msr::GLOBAL_STATUS_RESET, status).map_err(|_| NoPmu::Dead)?;
    // Branch recording, branch tracing into the debug store, and freezing on a PMI.
    clear_bits(hardware, msr::DEBUGCTL, 1 | 0b111 << 6 | 0b11 << 11);

    let generation = found.generation();
    let threshold = if generation.load_latency.is_some() && found.pebs.is_ok() { 0xFFFF } else { 0 };
    let wanted = [generation.offcore.bits, generation.offcore.bits, threshold, generation.frontend.bits];
    found.shared_bits = core::array::from_fn(|i| accepted_bits(hardware, Shared::MSRS[i], wanted[i]));
    Ok((found, running))
}

fn holds(hardware: &impl Hardware, msr: u32, value: u64) -> bool {
    hardware.try_wrmsr(msr, value).is_ok() && hardware.try_rdmsr(msr) == Ok(value)
}

fn clear_bits(hardware: &impl Hardware, msr: u32, bits: u64) {
    if let Ok(value) = hardware.try_rdmsr(msr)
        && value & bits != 0
    {
        // If the register is locked, what follows copes with the bits as they are.
        _ = hardware.try_wrmsr(msr, value & !bits);
    }
}

/// Those of `bits` that `msr` takes. Parts of one generation differ in them.
fn accepted_bits(hardware: &impl Hardware, msr: u32, bits: u64) -> u64 {
    if bits == 0 || hardware.try_rdmsr(msr).is_err() {
        return 0;
    }
    if holds(hardware, msr, bits) {
        return bits;
    }
    (0..64).map(|n| bits & 1 << n).filter(|&bit| bit != 0 && holds(hardware, msr, bit)).sum()
}

/// What CPUID and the capability registers list, and further counters that may exist without being listed.
fn enumerate(hardware: &impl Hardware) -> Result<(Capabilities, Counters), NoPmu> {
    let Cpuid { eax: highest, ebx, ecx, edx } = hardware.cpuid(0, 0);
    let mut vendor = [0; 12];
    vendor.copy_from_slice([ebx, edx, ecx].map(u32::to_le_bytes).as_flattened());
    if &vendor != b"GenuineIntel" {
        return Err(NoPmu::Vendor(vendor));
    }
    if highest < 0xA {
        // Firmware can cap CPUID at leaf 2, for the sake of old systems.
        clear_bits(hardware, msr::MISC_ENABLE, 1 << 22);
    }
    // A leaf out of range answers with the data of the highest one.
    let highest = hardware.cpuid(0, 0).eax;
    let cpuid =
        |leaf, subleaf| if leaf <= highest { hardware.cpuid(leaf, subleaf) } else { Cpuid::default() };

    let (features, extended, pmu) = (cpuid(1, 0), cpuid(7, 0), cpuid(0xA, 0));
    let hybrid = flag(extended.edx, 15);
    let identity = identity(features, if hybrid { cpuid(0x1A, 0).eax } else { 0 });
    let generation = generation::identify(&identity);
    let version = field(pmu.eax, 0, 8);
    match version {
        0 if identity.hypervisor => return Err(NoPmu::Hidden),
        0 | 1 => return Err(NoPmu::Version(version)),
        _ => {}
    }

    let lowest = |count: u32| (1u64 << count.min(32)) - 1;
    let fixed = lowest(field(pmu.edx, 0, 5)) | if version >= 5 { u64::from(pmu.ecx) } else { 0 };
    let mut counters = Counters(lowest(field(pmu.eax, 8, 8)) | fixed << 32);
    let mut unlisted = Counters::NONE;
    let mut architectural_events = !pmu.ebx & lowest(field(pmu.eax, 24, 8)) as u32;
    let mut config_bits = select::CODE | select::EDGE | select::INVERT | select::CMASK;
    if version >= 3 && !flag(pmu.edx, 15) {
        config_bits |= select::ANY_THREAD;
    }
    // On a hybrid part leaf 0xA gives what all cores have in common, and leaf 0x23 what this one has.
    let own = if extended.eax >= 1 && flag(cpuid(7, 1).eax, 8) { cpuid(0x23, 0) } else { Cpuid::default() };
    config_bits |= if flag(own.ebx, 0) { select::UMASK2 } else { 0 };
    config_bits |= if flag(own.ebx, 1) { select::EQUAL } else { 0 };
    if flag(own.eax, 1) {
        let own = cpuid(0x23, 1);
        counters = Counters(u64::from(own.eax) | u64::from(own.ebx) << 32);
    } else if hybrid && generation.core == Some(Core::GoldenCove) {
        unlisted = (Counters::general(0, 7) | Counters::fixed(3)) - counters;
    }
    if flag(own.eax, 3) {
        architectural_events |= cpuid(0x23, 3).eax;
    }
    // With the TSX_FORCE_ABORT microcode, counter 3 is right only while every transaction is made to abort.
    if generation.core == Some(Core::Skylake) && flag(extended.edx, 13) && !flag(extended.edx, 11) {
        counters = counters - Counters::general(3, 3);
    }
    let widths = [field(pmu.eax, 16, 8), field(pmu.edx, 5, 8)];
    for (width, kind) in widths.into_iter().zip([Counters::GENERAL, Counters::ALL - Counters::GENERAL]) {
        if !(32..64).contains(&width) {
            counters = counters - kind;
        }
    }

    let has_capabilities = flag(features.ecx, 15);
    let listed = if has_capabilities { hardware.try_rdmsr(msr::PERF_CAPABILITIES).unwrap_or(0) } else { 0 };
    let found = Capabilities {
        identity,
        version,
        counters: counters & USABLE,
        dead: Counters::NONE,
        pebs: pebs(hardware, features, listed, generation),
        widths,
        full_width: version >= 6 || listed & capabilities::FULL_WIDTH_WRITES != 0,
        architectural_events,
        config_bits,
        shared_bits: [0; 4],
    };
    Ok((found, unlisted))
}

fn identity(features: Cpuid, hybrid: u32) -> Identity {
    let base = field(features.eax, 8, 4);
    Identity {
        family: base + if base == 15 { field(features.eax, 20, 8) } else { 0 },
        model: field(features.eax, 4, 4) | field(features.eax, 16, 4) << 4,
        stepping: field(features.eax, 0, 4),
        core_type: field(hybrid, 24, 8),
        native_model: field(hybrid, 0, 24),
        hypervisor: flag(features.ecx, 31),
    }
}

fn pebs(
    hardware: &impl Hardware,
    features: Cpuid,
    listed: u64,
    generation: &Generation,
) -> Result<Pebs, NoPebs> {
    let format = (listed >> capabilities::PEBS_FORMAT_SHIFT & 0xF) as u8;
    let store = flag(features.edx, 21) && flag(features.ecx, 2);
    let off = || hardware.try_rdmsr(msr::MISC_ENABLE).is_ok_and(|misc| misc & MISC_PEBS_UNAVAILABLE != 0);
    // QEMU shows a debug store with format 0 when it holds PEBS back for the sake of migration.
    if !store || format == 0 || off() {
        return Err(NoPebs::Absent);
    }
    let adaptive = format >= 4 && listed & capabilities::PEBS_BASELINE != 0;
    // The counters that have a reload value in the debug store.
    let counters = match format {
        3 => Counters::general(0, 3),
        4 => Counters(0xF << 32 | 0xFF),
        5 | 6 => USABLE,
        _ => return Err(NoPebs::Format(format)),
    };
    if generation.core.is_none() {
        return Err(NoPebs::UnknownModel);
    }
    Ok(Pebs {
        format,
        adaptive,
        retire_latency: format >= 4 && listed & capabilities::RETIRE_LATENCY != 0,
        counters: if adaptive { counters } else { counters & Counters::GENERAL },
    })
}
