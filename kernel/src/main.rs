//! The bareperf kernel: traps and stacks, memory, CPUs, threads and devices, and the wiring between
//! the crates that hold the logic.

#![no_std]
#![no_main]

extern crate alloc;

mod board;
mod boot;
mod cpu;
mod log;
mod machine;
mod mem;
mod pmu;
mod program;
mod sched;
mod selftest;
mod symbols;
mod sync;
mod time;
mod tracepoints;
mod trap;

use sched::Running;

/// The first CPU, from the loader's hand-over until it has threads.
fn start(handover: boot::Handover) -> ! {
    log::stage("memory");
    mem::init(&handover);
    let low_memory = cpu::smp::find_low_memory(handover.usable);
    log::stage("ACPI tables");
    let board = board::discover(handover.rsdp);
    log::stage("interrupts");
    board::irq::silence();
    cpu::Cpu::new(cpu::apic::init(board.needs_x2apic)).expect("no memory for the first CPU").activate();
    log::stage("clock");
    board::clocks::calibrate();
    sched::spawn(move |running| first_thread(running, low_memory, handover.bundle))
        .expect("no memory for a thread");
    sched::become_idle()
}

/// The rest of the boot, which may sleep. This thread goes on to be the console.
fn first_thread(running: &mut Running, low_memory: Option<u64>, _bundle: &'static [u8]) {
    log::stage("other CPUs");
    cpu::smp::start_all(&board::board().apic_ids, low_memory, running);
    sched::rank_cpus();
    log::stage("console");
    board::power::off()
}
