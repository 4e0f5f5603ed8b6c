//! The instructions that the PMU driver runs.
#![allow(unsafe_code)]

use crate::cpu::{apic, recover};
use crate::mem::{self, PAGE, frames};
use core::arch::asm;
use core::sync::atomic::AtomicU64;
use x86_64::registers::model_specific::Msr;
use x86_pmu::{Cpuid, GeneralProtection, Hardware};

/// The processor that the caller is on.
#[derive(Clone, Copy)]
pub struct Processor;

impl Hardware for Processor {
    fn cpuid(&self, leaf: u32, subleaf: u32) -> Cpuid {
        let raw_cpuid::CpuIdResult { eax, ebx, ecx, edx } = raw_cpuid::cpuid!(leaf, subleaf);
        Cpuid { eax, ebx, ecx, edx }
    }

    #[inline(always)]
    fn rdmsr(&self, msr: u32) -> u64 {
        // SAFETY: the driver reads only registers that it has found.
        unsafe { Msr::new(msr).read() }
    }

    #[inline(always)]
    fn wrmsr(&self, msr: u32, value: u64) {
        // SAFETY: the driver writes only PMU registers. They reach no memory but its debug store.
        unsafe { Msr::new(msr).write(value) };
    }

    fn try_rdmsr(&self, msr: u32) -> Result<u64, GeneralProtection> {
        recover::read_msr(msr).ok_or(GeneralProtection)
    }

    fn try_wrmsr(&self, msr: u32, value: u64) -> Result<(), GeneralProtection> {
        // SAFETY: as for `wrmsr`.
        unsafe { recover::write_msr(msr, value) }.then_some(()).ok_or(GeneralProtection)
    }

    #[inline(always)]
    fn rdpmc(&self, index: u32) -> u64 {
        let (low, high): (u64, u64);
        // SAFETY: the driver reads only counters that it has found.
        unsafe { asm!("rdpmc", in("ecx") index, out("rax") low, out("rdx") high, options(nostack)) };
        high << 32 | low
    }

    #[inline(always)]
    fn unmask_pmi(&self) {
        apic::unmask_pmi();
    }

    fn debug_store(&self, words: usize) -> Option<&'static [AtomicU64]> {
        let frames = frames::allocate_zeroed((words as u64 * 8).div_ceil(PAGE), 1)?;
        // SAFETY: the frames are zeroed and ours for good. The direct map is in every address space,
        // with its Accessed and Dirty bits set.
        Some(unsafe { core::slice::from_raw_parts(mem::direct(frames), words) })
    }
}
