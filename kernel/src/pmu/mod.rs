//! The perf core and the PMU driver, wired to this kernel.

mod hardware;
pub mod labels;
mod platform;

pub use hardware::Processor;
pub use platform::Kernel;

use crate::cpu::{self, call};
use crate::{log, tracepoints};
use perf::Perf;

pub static PERF: Perf<Kernel> = Perf::new();

/// Takes over every CPU's PMU. `event_data` is Intel's event lists, as the host packed them.
pub fn init(event_data: Option<&'static [u8]>) {
    PERF.register(tracepoints::ALL);
    for cpu in cpu::all() {
        call::run_on(cpu, &mut |_| {
            cpu.perf.call_once(|| PERF.add_cpu(cpu.index as u32, PROBE));
        });
    }
}
