//! The console's devices, and the glue that starts the shell on them.

mod services;
pub mod uart;
mod virtio;

use crate::board::power;
use crate::sched::Running;
use alloc::sync::Arc;
use link::bundle::Bundle;
use linux::Linux;
use shell::{Devices, Power};

/// Makes the calling thread the shell's, until the machine is switched off or restarted.
pub fn start(running: &mut Running, linux: Arc<Linux>, bundle: Bundle<'static>) -> ! {
    let waker = running.waker();
    let mut devices = Devices { bulk: virtio::find(waker.clone()), ..Devices::default() };
    if devices.bulk.is_none() {
        (devices.screen, devices.results) =
            crate::pc::devices(waker.clone(), bundle.manifest.settings.results);
        devices.serial = uart::start(waker);
    }
    let services = Arc::new(services::Services(linux));
    match shell::run(running, services, devices, bundle) {
        Power::Off => power::off(),
        Power::Restart => power::restart(),
    }
}
