//! `chase [SIZE [PAGE_SIZE [STEPS]]]`: follows one random cycle through every cache line of a buffer.
//!
//! Each step is 3 instructions: 1 load, which depends on the one before, and 1 branch among them. It
//! prints where that load and the buffer are, to compare with precise samples.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

use bareperf_workloads::{Arguments, Failure, SEED, program, say, system, xorshift};

program!(run, "chase [SIZE [4K|2M|1G [STEPS]]]");

const WORDS_PER_LINE: usize = 8;
/// The length of the two instructions that come before the load in `chase`.
const PROLOGUE_BYTES: usize = 4;

fn run(mut arguments: Arguments) -> Result<(), Failure> {
    let size = arguments.size(1 << 20, 64..=1 << 40)?;
    let page_size = arguments.page_size()?;
    let steps = arguments.count(1_000_000, 1..=u64::MAX)?;
    arguments.end()?;
    let (lines, _) = system::map(size, page_size)?.as_chunks_mut();
    link_lines(lines);
    let buffer = lines.as_ptr_range();
    // SAFETY: the first word of every line points to a line, and `steps` is at least 1.
    let last = unsafe { chase(buffer.start, steps) };
    say!(
        "chase: {steps} steps, load at {:#x}, buffer {:#x} to {:#x}, ended on line {}",
        chase as *const () as usize + PROLOGUE_BYTES,
        buffer.start as usize,
        buffer.end as usize,
        (last as usize - buffer.start as usize) / size_of::<Line>(),
    );
    Ok(())
}

type Line = [u64; WORDS_PER_LINE];

/// Sattolo's shuffle, which always gives a single cycle.
#[inline(never)]
#[unsafe(no_mangle)]
fn link_lines(lines: &mut [Line]) {
    for line in lines.iter_mut() {
        line[0] = line.as_ptr() as u64;
    }
    let mut random = SEED;
    for i in (1..lines.len()).rev() {
        let other = xorshift(&mut random) as usize % i;
        (lines[i][0], lines[other][0]) = (lines[other][0], lines[i][0]);
    }
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "sysv64" fn chase(start: *const Line, steps: u64) -> *const Line {
    core::arch::naked_asm!(
        "push rbp",
        "mov rbp, rsp",
        "2: mov rdi, [rdi]",
        "dec rsi",
        "jnz 2b",
        "mov rax, rdi",
        "pop rbp",
        "ret",
    )
}
