//! The perf core and the PMU driver, wired to this kernel.

mod hardware;
pub mod labels;
mod platform;

pub use hardware::Processor;
pub use platform::Kernel;

use crate::sched::Running;
use crate::{cpu, tracepoints};
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use perf::{ErrorKind, Perf};
use spin::Once;
use x86_pmu::{Capabilities, Counters, Driver, Identity, ListedEvent};

pub static PERF: Perf<Kernel> = Perf::new();
/// Why `--event-data` added no events for some CPU, if it did not.
pub static EVENT_LIST_PROBLEM: Once<String> = Once::new();
static CAPABILITIES: Once<Vec<Option<Capabilities>>> = Once::new();

/// What the driver found on a CPU, if it has a PMU.
pub fn capabilities(cpu: u32) -> Option<&'static Capabilities> {
    CAPABILITIES.get()?.get(cpu as usize)?.as_ref()
}

/// The events that Intel's lists give for this kind of core.
fn listed_events(lists: &[u8], identity: &Identity) -> Arc<[ListedEvent]> {
    let Identity { family, model, stepping, core_type, native_model, .. } = *identity;
    let selected =
        events::intel::select(lists, events::intel::Cpu { family, model, stepping, core_type, native_model });
    let events = selected
        .inspect_err(|error| _ = EVENT_LIST_PROBLEM.call_once(|| error.to_string()))
        .unwrap_or_default();
    let convert = |event: events::intel::Event| ListedEvent {
        event: event.named,
        counters: Counters(event.counters),
        pebs_counters: Counters(event.pebs_counters),
    };
    events.into_iter().map(convert).collect()
}

/// Visits every CPU and takes over its PMU. `event_lists` is Intel's, as the host packed them.
pub fn init(running: &mut Running, event_lists: Option<&[u8]>) {
    PERF.register(tracepoints::ALL);
    let mut by_core_type = alloc::collections::BTreeMap::new();
    let mut found = Vec::new();
    for cpu in cpu::all() {
        running.move_to(cpu.index);
        let mut probed = Driver::probe(Processor);
        if let (Ok((driver, _)), Some(lists)) = (&mut probed, event_lists) {
            let identity = driver.capabilities().identity;
            let kind = by_core_type.entry((identity.core_type, identity.native_model));
            driver.set_listed_events(kind.or_insert_with(|| listed_events(lists, &identity)).clone());
        }
        found.push(probed.as_ref().ok().map(|(driver, _)| driver.capabilities().clone()));
        let probed = probed.map_err(|reason| ErrorKind::NoSuchEvent.because(reason.to_string()));
        cpu.set_perf(PERF.add_cpu(cpu.index as u32, probed));
        // The core has not yet heard which thread is running here.
        perf::hooks::switch::<Kernel>(&crate::sync::IrqsOff::new(), running.thread().task.as_ref());
    }
    running.move_to(0);
    CAPABILITIES.call_once(|| found);
}
