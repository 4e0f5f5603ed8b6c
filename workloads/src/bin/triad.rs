//! `triad [ELEMENTS [ROUNDS]]`: STREAM's triad, `a[i] = b[i] + 3 * c[i]`, on 64-bit integers.
//!
//! Each element of each round is 6 instructions: 2 loads, 1 store and 1 branch among them. The arrays
//! are static, so a memory profile can name them.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

use bareperf_workloads::{Arguments, Failure, program, say};

program!(run, "triad [ELEMENTS [ROUNDS]]");

const MOST_ELEMENTS: usize = 1 << 21;

#[repr(align(4096))]
struct Array([u64; MOST_ELEMENTS]);

#[unsafe(no_mangle)]
static mut TRIAD_A: Array = Array([0; MOST_ELEMENTS]);
#[unsafe(no_mangle)]
static mut TRIAD_B: Array = Array([0; MOST_ELEMENTS]);
#[unsafe(no_mangle)]
static mut TRIAD_C: Array = Array([0; MOST_ELEMENTS]);

fn run(mut arguments: Arguments) -> Result<(), Failure> {
    let elements = arguments.count(32_768, 1..=MOST_ELEMENTS as u64)? as usize;
    let rounds = arguments.count(50, 1..=u64::MAX)?;
    arguments.end()?;
    let [a, b, c] = [&raw mut TRIAD_A, &raw mut TRIAD_B, &raw mut TRIAD_C]
        // SAFETY: there is one thread, and these are the only references to the arrays.
        .map(|array| &mut unsafe { &mut *array }.0[..elements]);
    for (i, (b, c)) in b.iter_mut().zip(c.iter_mut()).enumerate() {
        (*b, *c) = (i as u64, 2);
    }
    for _ in 0..rounds {
        // SAFETY: each array has `elements` words, and that is at least 1.
        unsafe { triad(a.as_mut_ptr(), b.as_ptr(), c.as_ptr(), elements) };
    }
    say!("triad: {elements} elements, {rounds} rounds, sum {}", a.iter().sum::<u64>());
    Ok(())
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "sysv64" fn triad(a: *mut u64, b: *const u64, c: *const u64, elements: usize) {
    core::arch::naked_asm!(
        "push rbp",
        "mov rbp, rsp",
        // Index from the end with a negative count, so that the increment also ends the loop.
        "lea rdi, [rdi + 8 * rcx]",
        "lea rsi, [rsi + 8 * rcx]",
        "lea rdx, [rdx + 8 * rcx]",
        "neg rcx",
        "2: mov rax, [rdx + 8 * rcx]",
        "lea rax, [rax + 2 * rax]",
        "add rax, [rsi + 8 * rcx]",
        "mov [rdi + 8 * rcx], rax",
        "inc rcx",
        "jnz 2b",
        "pop rbp",
        "ret",
    )
}
