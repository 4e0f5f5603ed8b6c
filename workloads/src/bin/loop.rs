//! `loop [ROUNDS]`: each round is 3 instructions, of which 1 is a load and 1 a branch.
//!
//! It prints nothing, and what it runs besides the loop depends only on how many digits ROUNDS has.
//! The difference between two runs is therefore exact.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

use bareperf_workloads::{Arguments, Failure, program};

program!(run, "loop [ROUNDS]");

/// The word that every round loads.
#[unsafe(no_mangle)]
static LOOP_WORD: u64 = 1;

fn run(mut arguments: Arguments) -> Result<(), Failure> {
    let rounds = arguments.count(1_000_000, 0..=u64::MAX)?;
    arguments.end()?;
    loop_rounds(rounds, &LOOP_WORD);
    Ok(())
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "sysv64" fn loop_rounds(rounds: u64, word: &u64) {
    core::arch::naked_asm!(
        "push rbp",
        "mov rbp, rsp",
        "test rdi, rdi",
        "jz 3f",
        "2: mov rax, [rsi]",
        "dec rdi",
        "jnz 2b",
        "3: pop rbp",
        "ret",
    )
}
