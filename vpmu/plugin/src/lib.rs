//! The PMU model as a QEMU plugin.
//!
//! QEMU tells a plugin what it is about to attempt, and a PMU counts what has retired. `block` works out, once
//! per translation, what each basic block adds; `hooks` makes the generated code add it inline; and `cpu`
//! hands the sum to the model when something is due, less whatever did not finish. Only `special`
//! instructions, and runs that need `simulation`, `branches` or PEBS, pay for calls into the plugin.

mod block;
mod branches;
mod clock_reads;
mod cpu;
mod executed;
mod guest;
mod hooks;
mod icount_smp;
mod page_sizes;
mod qemu;
mod scoreboard;
mod simulation;
mod soft_tlb;
mod spaces;
mod special;
mod timer;
mod trace;
mod watchpoints;
mod worker;

use std::io::Write;

/// Writes a line on QEMU's standard error, in one piece even when several CPUs speak at once.
fn say(message: std::fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("vpmu: {message}\n").as_bytes());
}
