//! USB: the results area on the stick that the machine booted from, and keyboards.

use alloc::{boxed::Box, string::String, string::ToString, sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::task::Waker;
use core::time::Duration;

use devices::iommu::Iommu;
use devices::pci::Xhci;
use devices::results::{self, Identity, Kind};
use devices::usb::{self, Controller, Store, Usb};

use crate::arch::context::OutsideNmi;
use crate::arch::{paging, time};
use crate::drivers::acpi;
use crate::drivers::pci::{self, Config};
use crate::sync::SpinLock;
use crate::{log, mm};

/// As far as a controller's list of capabilities can start. Only offsets that it names are touched.
const XHCI_BYTES: usize = 256 << 10;
/// How often a controller is read until it has interrupted: at the prompt, and for Ctrl-C while a command runs.
const POLL: u64 = time::SECOND / 50;
const POLL_WHILE_BUSY: u64 = time::SECOND / 2;

/// A device's mapped registers. A write can start DMA, so they go to its driver and nowhere else.
struct Registers {
    start: usize,
    bytes: usize,
}

impl Registers {
    fn map(physical: u64, bytes: usize) -> Self {
        Self { start: paging::map_device(physical, bytes as u64) as usize, bytes }
    }

    fn at(&self, offset: usize) -> Option<*mut u32> {
        (offset < self.bytes && offset.is_multiple_of(4)).then(|| (self.start + offset) as *mut u32)
    }
}

impl usb::Host for Registers {
    fn read(&self, offset: usize) -> u32 {
        // SAFETY: `at` gives only aligned addresses within the mapping.
        self.at(offset).map_or(u32::MAX, |register| unsafe { register.read_volatile() })
    }

    fn write(&self, offset: usize, value: u32) {
        if let Some(register) = self.at(offset) {
            // SAFETY: as above. The driver keeps all memory that it names until the controller is done with it.
            unsafe { register.write_volatile(value) };
        }
    }

    fn physical(&self, block: *const u8) -> u64 {
        mm::physical(block)
    }

    fn now(&self) -> Duration {
        Duration::from_nanos(time::now())
    }

    fn sleep(&self, duration: Duration) {
        time::spin_for(duration);
    }
}

struct State {
    usb: Usb<Controller<Registers>>,
    store: Option<Store<Controller<Registers>>>,
    /// Each controller, and whether it has ever interrupted.
    controllers: Vec<(Xhci, Arc<AtomicBool>)>,
}

/// Only threads of the console's CPU use it, and none sleeps meanwhile.
static STATE: SpinLock<Option<State>> = SpinLock::new(None);

fn with_state<R>(work: impl FnOnce(&mut State) -> R) -> Option<R> {
    STATE.with(&OutsideNmi::check("using USB"), |state| state.as_mut().map(work))
}

fn end_dma_protection() {
    for unit in [b"DMAR", b"IVRS"].into_iter().filter_map(acpi::table).flat_map(Iommu::all_in) {
        match unit.switch_off(&Registers::map(unit.address(), mm::PAGE as usize)) {
            Ok(false) => {}
            Ok(true) => log::warn(format_args!("the firmware had left DMA protection on; it is off now")),
            Err(error) => log::warn(format_args!("the IOMMU at {:#x}: {error}", unit.address())),
        }
    }
}

/// Takes the USB controllers from the firmware and brings up their devices. If the image has a results area, this
/// looks for its stick, and says what it finds.
pub fn start(identity: Option<Identity>, shell: &Waker) -> Option<Box<dyn shell::Results>> {
    log::stage("DMA protection");
    end_dma_protection();
    log::stage(if identity.is_some() { "USB stick" } else { "USB" });
    let found = Xhci::prepare_all(&Config, &pci::functions()).into_iter().filter_map(|xhci| {
        let mut function = pci::endpoint(xhci.function)?;
        // SAFETY: the controller reaches only the firmware's memory until our driver has reset it.
        let address = pci::memory_address(unsafe { pci::enable(&mut function, 0) }?)?;
        let has_interrupted = Arc::new(AtomicBool::new(false));
        let (flag, shell) = (has_interrupted.clone(), shell.clone());
        let handler = Box::new(move |_: &_| {
            flag.store(true, Relaxed);
            shell.wake_by_ref();
        });
        // SAFETY: we drive this function. If there is no way to connect it, it is polled.
        unsafe { pci::connect(&mut function, handler) };
        Some((Controller::new(Registers::map(address, XHCI_BYTES)), (xhci, has_interrupted)))
    });
    let (buses, controllers): (Vec<_>, Vec<_>) = found.unzip();
    let (mut usb, mut store) = (Usb::start(buses), identity.map(Store::new));
    let outcome = store.as_mut().map(|store| store.find(&mut usb));
    usb.settle();
    match outcome {
        Some(Ok((boot, free))) => {
            usb.passed_over().iter().for_each(|problem| log::line(format_args!("{problem}")));
            log::line(format_args!(
                "results go to the USB stick as boot {boot}; {} KiB are free",
                free >> 10
            ));
        }
        Some(Err(error)) => {
            let text = alloc::format!("results will NOT be saved for now: {error}");
            text.lines().for_each(|line| log::line(format_args!("{line}")));
        }
        None => {}
    }
    if usb.has_keyboard() {
        log::line(format_args!("found a USB keyboard"));
    }
    STATE.with(&OutsideNmi::check("using USB"), |state| *state = Some(State { usb, store, controllers }));
    identity.map(|_| Box::new(Results { has_warned: false }) as _)
}

/// Leaves the controllers halted, and the stick with all its data, before the power goes.
pub fn stop() {
    let Some(State { usb, store, controllers }) = STATE.with(&OutsideNmi::check("using USB"), Option::take)
    else {
        return;
    };
    store.into_iter().for_each(|store| store.finish(&usb));
    drop(usb);
    controllers.iter().for_each(|(xhci, _)| xhci.give_back_ports(&Config));
}

/// Saves a crash report without waiting for a lock or allocating. Gives `None` if there is no results area, or
/// the crash came while USB was in use.
pub fn save_at_once(name: &str, report: &[u8]) -> Option<Result<(), results::Error<usb::Error>>> {
    STATE.try_with(|state| Some(state.as_mut()?.store.as_mut()?.save_at_once(name, report)))?
}

struct Results {
    has_warned: bool,
}

impl Results {
    fn append(
        &mut self,
        kind: Kind,
        name: &str,
        size: u64,
        read: &mut dyn FnMut(u64, &mut [u8]),
    ) -> Result<(), String> {
        let saved = with_state(|State { usb, store, .. }| {
            Some(store.as_mut()?.save(usb, kind, name, size, read).map_err(|error| error.to_string()))
        });
        saved.flatten().unwrap_or_else(|| Err("USB has been stopped".into()))
    }
}

impl shell::Results for Results {
    fn log(&mut self, text: &[u8]) -> Result<(), String> {
        self.append(Kind::Log, "console.log", text.len() as u64, &mut results::reader(&[text]))
    }

    fn save(&mut self, name: &str, pieces: &[Vec<u8>]) -> Result<(), String> {
        self.save_from(
            name,
            pieces.iter().map(|piece| piece.len() as u64).sum(),
            &mut results::reader(pieces),
        )
    }

    fn save_from(
        &mut self,
        name: &str,
        size: u64,
        read: &mut dyn FnMut(u64, &mut [u8]),
    ) -> Result<(), String> {
        self.append(Kind::File, name, size, read)
    }

    fn take_warning(&mut self) -> Option<String> {
        let is_due = with_state(|state| state.store.as_ref().is_some_and(Store::has_given_up_flushing))?;
        (is_due && !core::mem::replace(&mut self.has_warned, true)).then(|| {
            "the USB stick fails to flush, and is no longer asked to; end with `poweroff` before you pull it out".into()
        })
    }

    /// Nobody can plug a stick into a virtual machine that runs unattended.
    fn patience_ns(&self) -> Option<u64> {
        crate::arch::cpu::in_guest().then_some(60 * time::SECOND)
    }
}

/// Deals with what was plugged in or out, and calls `pressed` with the bytes of each key.
pub(super) fn drain(is_busy: bool, pressed: &mut dyn FnMut(&[u8])) {
    with_state(|state| state.usb.poll(is_busy, pressed));
}

/// When [`drain`] must be called, if no interrupt comes first.
pub(super) fn poll_after_ns(is_busy: bool) -> Option<u64> {
    with_state(|State { usb, controllers, .. }| {
        let mut controllers = controllers.iter().enumerate();
        let is_silent = controllers.any(|(index, (_, flag))| usb.is_running(index) && !flag.load(Relaxed));
        let poll = if is_busy { usb.has_keyboard().then_some(POLL_WHILE_BUSY) } else { Some(POLL) };
        let due = usb.due_in(is_busy).map(|due| due.as_nanos() as u64);
        poll.filter(|_| is_silent).into_iter().chain(due).min()
    })?
}
