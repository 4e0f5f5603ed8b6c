//! The perf core, wired to this kernel.

pub mod labels;
mod platform;

pub use platform::PerfPlatform;

use crate::arch::context::{self, MayLock};
use crate::arch::cpu;
use crate::glue::pmu::Prober;
use crate::sched::Running;
use crate::tracepoints;
use alloc::vec::Vec;
use perf::{ErrorKind, Perf, Service, Settings, Task};

pub static PERF: Perf<PerfPlatform> = Perf::new();

/// Tells the core that this CPU runs `task` from now on.
pub fn switch_task(proof: &impl MayLock, task: Option<&Task>) {
    context::irqs_off(proof, |irqs| perf::hooks::switch::<PerfPlatform>(irqs, task));
}

/// Visits every CPU and takes over its PMU. `event_lists` is Intel's, as the host packed them.
pub fn init(running: &mut Running, event_lists: Option<&[u8]>) {
    PERF.configure(Settings::ADAPTIVE).expect("the core accepts its own settings");
    PERF.register(tracepoints::FIRST);
    let mut prober = Prober::new(event_lists);
    for cpu in cpu::all() {
        running.move_to(cpu.index);
        let probed = prober.probe().map_err(|reason| ErrorKind::NoSuchEvent.because(reason));
        cpu.set_perf(PERF.add_cpu(cpu.index as u32, probed));
        // The core has not yet heard which thread is running here.
        switch_task(running, running.thread().task.as_ref());
    }
    running.move_to(0);
    PERF.register(&Vec::from_iter(tracepoints::later()));
    prober.finish();
}
