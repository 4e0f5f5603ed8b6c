//! What the virtual PMU says about itself. This is for labels and for the list of events; the
//! driver never asks.

use crate::arch::cpu;
use alloc::string::String;
use perf::Fidelity;
use raw_cpuid::{CpuId, CpuIdResult, Hypervisor, cpuid};
use spin::Once;

const SIGNATURE_LEAF: u32 = 0x4250_0000;
const NAME_LEAF: u32 = SIGNATURE_LEAF + 1;
const EVENT_LEAF: u32 = SIGNATURE_LEAF + 2;
const VERSION_LEAF: u32 = SIGNATURE_LEAF + 5;
const CLOCK_LEAF: u32 = SIGNATURE_LEAF + 6;
/// The first of 2^16 leaves that are [`EVENT_LEAF`] for each value of an event's bits 47:32.
const WIDE_EVENT_LEAF: u32 = SIGNATURE_LEAF + 0x1_0000;

fn text(CpuIdResult { eax, ebx, ecx, edx }: CpuIdResult) -> [u8; 16] {
    zerocopy::transmute!([eax, ebx, ecx, edx])
}

/// The virtual PMU's profile, if the PMU is virtual.
pub fn virtual_profile() -> Option<&'static str> {
    static PROFILE: Once<Option<String>> = Once::new();
    let read = || {
        let is_ours = cpu::in_guest() && text(cpuid!(SIGNATURE_LEAF, 0)).ends_with(b"bareperfvPMU");
        is_ours.then(|| String::from_utf8_lossy(&text(cpuid!(NAME_LEAF, 0))).trim_end_matches('\0').into())
    };
    PROFILE.call_once(read).as_deref()
}

/// Whether QEMU's emulator runs the machine. A profile of the virtual PMU may pass for KVM.
pub fn is_emulated() -> bool {
    static ANSWER: Once<bool> = Once::new();
    let hypervisor = || CpuId::new().get_hypervisor_info().map(|hypervisor| hypervisor.identify());
    *ANSWER.call_once(|| virtual_profile().is_some() || hypervisor() == Some(Hypervisor::QEMU))
}

/// The answer of a leaf that the first virtual PMU lacked.
fn newer(leaf: u32) -> Option<CpuIdResult> {
    virtual_profile().filter(|_| cpuid!(SIGNATURE_LEAF, 0).eax >= leaf).map(|_| cpuid!(leaf, 0))
}

pub fn simulation_version() -> Option<u32> {
    virtual_profile().map(|_| newer(VERSION_LEAF).map_or(1, |answer| answer.eax))
}

/// The ticks from ring 3's first reading of a clock to its last, since this was last asked.
pub fn timed_ticks() -> u64 {
    let [first, latest]: [u64; 2] = zerocopy::transmute!(newer(CLOCK_LEAF).map(text).unwrap_or_default());
    latest.saturating_sub(first)
}

/// How true the figures for a raw event are. On a hybrid part, either kind of core may model it.
pub fn fidelity(code: u64) -> Fidelity {
    if virtual_profile().is_none() {
        return Fidelity::Measured;
    }
    let wide = WIDE_EVENT_LEAF + u32::from((code >> 32) as u16);
    let is_wide = wide != WIDE_EVENT_LEAF && cpuid!(SIGNATURE_LEAF, 0).eax >= wide;
    let answer = cpuid!(if is_wide { wide } else { EVENT_LEAF }, code as u32);
    match answer.eax.max(answer.ebx) {
        1 => Fidelity::Exact,
        2 => Fidelity::Simulated,
        _ => Fidelity::NotModelled,
    }
}
