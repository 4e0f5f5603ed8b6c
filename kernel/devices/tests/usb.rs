//! What QEMU's controller cannot show: the firmware hand-off, and hardware that stops answering.
//! The whole-machine tests cover a controller that works.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use bareperf_devices::usb::{Controller, Error, Host, Stick};

const USBCMD: usize = 0x20;
const USBSTS: usize = 0x24;
const PORTSC: usize = 0x420;
const LEGACY: usize = 0x810;

/// Registers that start, stop and reset as they should, except for `stuck` bits. No command completes.
struct Fake {
    registers: RefCell<[u32; 1024]>,
    stuck: (usize, u32),
    clock: Cell<Duration>,
}

impl Fake {
    fn new(stuck: (usize, u32)) -> Self {
        let mut registers = [0; 1024];
        let values = [
            (0, 0x20),
            (4, 1 << 24 | 4),
            (8, 2 << 27),
            (0x10, 0x200 << 16 | 1),
            (0x14, 0x700),
            (0x18, 0x600),
        ];
        // A protocol capability, then the legacy one: owned by firmware, with all its SMIs on.
        let capabilities = [(0x800, 0x0402), (LEGACY, 1 << 16 | 1), (LEGACY + 4, 0xE011)];
        for (offset, value) in values.into_iter().chain(capabilities) {
            registers[offset / 4] = value;
        }
        Self { registers: registers.into(), stuck, clock: Cell::default() }
    }
}

impl Host for &Fake {
    fn read(&self, offset: usize) -> u32 {
        let stuck = if offset == self.stuck.0 { self.stuck.1 } else { 0 };
        self.registers.borrow().get(offset / 4).map_or(u32::MAX, |value| value | stuck)
    }

    fn write(&self, offset: usize, value: u32) {
        let mut registers = self.registers.borrow_mut();
        match offset {
            USBCMD => {
                assert_eq!(registers[LEGACY / 4] >> 16, 0x100, "used before the hand-off");
                registers[USBSTS / 4] = !value & 1;
            }
            LEGACY => registers[LEGACY / 4] = value & !(1 << 16),
            _ => registers[offset / 4] = value,
        }
    }

    fn physical(&self, block: *const u8) -> u64 {
        block as u64
    }

    fn now(&self) -> Duration {
        self.sleep(Duration::from_millis(1));
        self.clock.get()
    }

    fn sleep(&self, duration: Duration) {
        self.clock.set(self.clock.get() + duration);
    }
}

#[test]
fn the_firmware_is_asked_and_its_smis_end_whether_or_not_it_lets_go() {
    for (stuck, waited) in [((0, 0), 0), ((LEGACY, 1 << 16), 1)] {
        let fake = Fake::new(stuck);
        let _controller = Controller::start(&fake).unwrap();
        assert_eq!((&fake).read(LEGACY + 4), 0xE000_0000);
        assert_eq!(fake.clock.get().as_secs(), waited);
    }
}

#[test]
fn every_wait_ends_and_says_what_it_waited_for() {
    for (stuck, error) in [
        ((0, u32::MAX), Error::Dead),
        ((USBSTS, 1 << 11), Error::Timeout("the USB controller")),
        ((USBCMD, 1 << 1), Error::Timeout("the USB controller to reset")),
        ((USBSTS, 1), Error::Timeout("the USB controller to start")),
        ((PORTSC, 1), Error::Timeout("the port to reset")),
        ((PORTSC, 3 << 10 | 3), Error::Timeout("a USB command")),
    ] {
        let fake = Fake::new(stuck);
        let outcome = Controller::start(&fake).and_then(|mut xhci| Stick::attach(&mut xhci, 1).map(drop));
        assert_eq!(outcome, Err(error));
        assert!(fake.clock.get() < Duration::from_secs(6));
    }
}
