//! Finding our own stick among all that is plugged in. The search writes to no disk.

use alloc::{sync::Arc, vec::Vec};
use core::fmt;
use core::time::Duration;

use spin::Mutex;

use super::{Controller, Host, Stick};
use crate::results::{self, Area, Identity};

/// USB's debounce interval, and how often the ports are looked at.
const SETTLE: Duration = Duration::from_millis(100);
/// A stick restarts when its controller is reset, and some take seconds to come back.
const ROUNDS: u32 = 40;

/// Looks on each controller's ports for the results area with this identity. `note` is told why each
/// controller or device was passed over. The controllers without it are left halted.
pub fn find_results<H: Host>(
    hosts: impl IntoIterator<Item = H>,
    identity: Identity,
    note: &mut dyn FnMut(fmt::Arguments),
) -> Option<Area<Stick<H>>> {
    let mut unseen = Vec::new();
    for (number, host) in (1..).zip(hosts) {
        match Controller::start(host) {
            Ok(xhci) => {
                let (ports, xhci) = (xhci.ports(), Arc::new(Mutex::new(xhci)));
                unseen.extend(ports.map(|port| (number, port, xhci.clone())));
            }
            Err(error) => note(format_args!("USB controller {number}: {error}")),
        }
    }
    for _ in 0..ROUNDS {
        let clock = unseen.first()?.2.clone();
        let connected: Vec<_> =
            unseen.extract_if(.., |(_, port, xhci)| xhci.lock().is_connected(*port)).collect();
        clock.lock().host.sleep(SETTLE);
        for (number, port, xhci) in connected {
            let stick = Stick::attach(&xhci, port).map_err(results::Error::Disk);
            match stick.and_then(|stick| Area::open(stick, Some(identity), drop)) {
                Ok(area) => return Some(area),
                Err(error) => note(format_args!("USB controller {number}, port {port}: {error}")),
            }
        }
    }
    None
}
