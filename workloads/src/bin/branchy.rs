//! `branchy [ROUNDS [PERCENT]]`: a branch that is taken at random, PERCENT times in a hundred.
//!
//! Whichever way it goes, a round is 7 instructions with 2 branches and no load or store. So only the
//! mispredictions change with PERCENT: none at 0 and 100, and about one in two rounds at 50.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

use bareperf_workloads::{Arguments, Failure, SEED, program, say};

program!(run, "branchy [ROUNDS [PERCENT]]");

/// Knuth's MMIX generator. Its high bits, which decide the comparison, are its good ones.
const MULTIPLIER: u64 = 6_364_136_223_846_793_005;

fn run(mut arguments: Arguments) -> Result<(), Failure> {
    let rounds = arguments.count(1_000_000, 1..=u64::MAX)?;
    let percent = arguments.count(50, 0..=100)?;
    arguments.end()?;
    let taken = branchy(rounds, u64::MAX / 100 * percent, SEED, MULTIPLIER);
    say!("branchy: {rounds} rounds, {taken} taken");
    Ok(())
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "sysv64" fn branchy(rounds: u64, threshold: u64, seed: u64, multiplier: u64) -> u64 {
    core::arch::naked_asm!(
        "push rbp",
        "mov rbp, rsp",
        "xor eax, eax",
        "2: imul rdx, rcx",
        "inc rdx",
        "cmp rdx, rsi",
        "jb 3f",
        "nop",
        "dec rdi",
        "jnz 2b",
        "pop rbp",
        "ret",
        "3: inc rax",
        "dec rdi",
        "jnz 2b",
        "pop rbp",
        "ret",
    )
}
