//! Lets QEMU's own TLB grow with the program.
//!
//! That table is direct-mapped and starts with 256 entries. QEMU resizes it only as it is flushed, and then at most
//! doubles it (`tlb_mmu_resize_locked` in `accel/tcg/cputlb.c`). A program that has its CPU to itself causes hardly any
//! flush, so it would walk the page tables for most accesses to a large heap. A flush from here costs the guest no
//! instruction and no time, and the timing model's TLBs do not see it.

use crate::qemu::{CR3, RIP};

/// The instructions between two flushes. Refilling a large table is dear, so they become rarer as the run goes on.
const LEAST: u64 = 1 << 20;
const MOST: u64 = 1 << 26;

/// Flushes it, and returns the number of retired instructions at which to do that again.
pub fn flush(retired: u64) -> u64 {
    // In 32-bit code QEMU would write only the low half.
    let root = CR3.get();
    if root >> 32 == 0 || RIP.get() >> 32 != 0 {
        CR3.set(root);
    }
    retired + (retired / 8).clamp(LEAST, MOST)
}
