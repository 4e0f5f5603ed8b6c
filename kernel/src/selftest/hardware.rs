//! What a maintainer needs of a machine that they cannot touch. It checks nothing: its steps are a part of the
//! report that `selftest -o` saves.

use super::pebs::{detailed_loads, precise};
use super::{Context, Recorder, Stop, Test, pebs_buffer};
use crate::arch::pmu::{loop_body, spin_on};
use crate::arch::recover;
use crate::glue::pmu::{self, Access};
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use perf::Target;
use perf::abi::{Attr, AttrFlags, SampleType, reg};
use raw_cpuid::{CpuIdResult, cpuid};
use x86_pmu::Pebs;

pub const TESTS: &[Test] = &[Test { name: console::HARDWARE_TEST, by_default: false, run: describe }];

fn describe(context: &mut Context) -> Result<String, Stop> {
    for (cpu, accesses) in pmu::kinds() {
        context.running.move_to(*cpu as usize);
        context.step(format_args!("CPUID of CPU {cpu}, the first of its kind:"));
        leaves(context);
        context.step(format_args!("The driver's probes of CPU {cpu}:"));
        for Access { msr, is_write, value, works } in accesses {
            let (name, outcome) =
                (if *is_write { "wrmsr" } else { "rdmsr" }, if *works { "" } else { " #GP" });
            context.step(format_args!("  {name} {msr:#010x} {value:#018x}{outcome}"));
        }
        let Some(found) = pmu::capabilities(*cpu) else { continue };
        context.step(format_args!("What it found, in hexadecimal: {found:x?}"));
        if let Ok(pebs) = found.pebs
            && let Err(Stop::Failed(why) | Stop::Skipped(why)) = records(context, *cpu, &pebs)
        {
            context.step(format_args!("No PEBS records of CPU {cpu}: {why}"));
        }
    }
    Ok(format!(
        "described CPU {}",
        Vec::from_iter(pmu::kinds().iter().map(|(cpu, _)| format!("{cpu}"))).join(" and ")
    ))
}

/// Those that are not all zero, as `cpuid -r` shows them.
fn leaves(context: &mut Context) {
    const WITH_SUBLEAVES: [u32; 11] =
        [4, 7, 0xb, 0xd, 0x14, 0x18, 0x1f, 0x23, 0x24, 0x8000_001d, 0x8000_0026];
    const MOST_LEAVES: u32 = 0x40;
    for first in
        [0].into_iter().chain(crate::arch::cpu::in_guest().then_some(0x4000_0000)).chain([0x8000_0000])
    {
        for leaf in first..=cpuid!(first, 0).eax.clamp(first, first + MOST_LEAVES) {
            for subleaf in 0..if WITH_SUBLEAVES.contains(&leaf) { 8u32 } else { 1 } {
                let CpuIdResult { eax, ebx, ecx, edx } = cpuid!(leaf, subleaf);
                if eax | ebx | ecx | edx != 0 {
                    context.step(format_args!(
                        "  {leaf:#010x} {subleaf:#04x}: eax={eax:#010x} ebx={ebx:#010x} ecx={ecx:#010x} edx={edx:#010x}"
                    ));
                }
            }
        }
    }
}

/// The buffer with a few records of a known load. It is not parsed, since the driver's reading of it may be the fault.
fn records(context: &mut Context, cpu: u32, pebs: &Pebs) -> Result<(), Stop> {
    const PERIOD: u64 = 20_011;
    const MARK: u64 = 0x5eed_0000;
    const MOST_WORDS: usize = 160;
    let attr = match detailed_loads(cpu) {
        Ok(loads) => {
            let fields = SampleType::ADDR | SampleType::WEIGHT | SampleType::REGS_INTR;
            Attr { sample_regs_intr: 1 << reg::AX, ..precise(loads, PERIOD, fields) }
        }
        Err(_) => precise(super::counters::kernel_branches(cpu)?, PERIOD, SampleType::empty()),
    };
    let (_recorder, word) = (Recorder::open(&attr.with(AttrFlags::PINNED), Target::Cpu(cpu))?, 0);
    spin_on(&word, 3 * PERIOD + PERIOD / 2, MARK);
    let waiting =
        pebs_buffer::waiting(pebs).ok_or_else(|| Stop::Failed("the buffer cannot be read".into()))?;
    let words: Vec<u64> = waiting.clone().step_by(8).take(MOST_WORDS).map_while(recover::read_word).collect();
    context.step(format_args!(
        "PEBS buffer of CPU {cpu}, with {} bytes: 3 records were due of event {:#x}, in a loop at {:#x} that loads from \
         {:p} with RAX = {MARK:#x}",
        waiting.end.wrapping_sub(waiting.start),
        attr.config,
        loop_body().start,
        &word,
    ));
    for (line, words) in words.chunks(4).enumerate() {
        let words = String::from_iter(words.iter().map(|word| format!(" {word:016x}")));
        context.step(format_args!("  {:04x}:{words}", 32 * line));
    }
    Ok(())
}
