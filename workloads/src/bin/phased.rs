//! `phased [REPEATS [LENGTH...]]`: phases whose event rates differ, to put multiplexing to the test.
//!
//! It runs the list of phases REPEATS times. A LENGTH is in instructions, rounded down to a multiple of
//! 10. The first, third, ... phase is `phase_branches`: 5 branches and no load in 10 instructions. The
//! others are `phase_loads`: 1 branch and 8 loads in 10.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

use bareperf_workloads::{Arguments, Failure, program, say};

program!(run, "phased [REPEATS [LENGTH...]], with at most 64 lengths");

fn run(mut arguments: Arguments) -> Result<(), Failure> {
    let repeats = arguments.count(10, 1..=1 << 24)?;
    let mut tens = [0; 64];
    let mut phases = 0;
    while phases < tens.len() && (phases < 2 || !arguments.is_empty()) {
        // A single length serves both kinds of phase.
        let default = if phases == 0 { 1_000_000 } else { tens[0] * 10 };
        tens[phases] = arguments.count(default, 10..=1 << 32)? / 10;
        phases += 1;
    }
    arguments.end()?;
    let (mut branches, mut loads) = (0, 0);
    for _ in 0..repeats {
        for (phase, &tens) in tens[..phases].iter().enumerate() {
            if phase % 2 == 0 {
                phase_branches(5 * tens);
                branches += 5 * tens;
            } else {
                phase_loads(tens, &repeats);
                branches += tens;
                loads += 8 * tens;
            }
        }
    }
    say!("phased: {branches} branches and {loads} loads in the phases");
    Ok(())
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "sysv64" fn phase_branches(rounds: u64) {
    core::arch::naked_asm!("push rbp", "mov rbp, rsp", "2: dec rdi", "jnz 2b", "pop rbp", "ret")
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "sysv64" fn phase_loads(rounds: u64, word: &u64) {
    core::arch::naked_asm!(
        "push rbp",
        "mov rbp, rsp",
        "2:",
        ".rept 8",
        "mov rax, [rsi]",
        ".endr",
        "dec rdi",
        "jnz 2b",
        "pop rbp",
        "ret",
    )
}
