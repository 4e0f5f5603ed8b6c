//! Switching off and restarting.

use super::acpi;
use crate::arch::{paging, time};
use crate::log;
use core::time::Duration;
use devices::acpi::{PowerOff, Register};
use x86_64::instructions::port::Port;
use x86_64::instructions::{hlt, interrupts};

// The bits of a PM1 control register. A sleep control register has the last two 8 bits lower.
const IN_ACPI_MODE: u16 = 1;
const SLEEP_TYPE_SHIFT: u16 = 10;
const SLEEP_ENABLE: u16 = 1 << 13;
/// How long the chipset is given to act.
const PAUSE: Duration = Duration::from_millis(100);

fn give_up(advice: &str) -> ! {
    log::line(format_args!("the firmware did not respond; {advice}"));
    loop {
        hlt();
    }
}

/// # Safety
/// The value does nothing to that register but switch the machine off or reset it.
unsafe fn write(register: Register, value: u8) {
    // SAFETY: passed on to the caller.
    unsafe {
        match register {
            Register::Port(port) => Port::new(port).write(value),
            Register::Memory(at) if acpi::is_addressable(at, 1) => {
                paging::map_device(at, 1).write_volatile(value)
            }
            Register::Memory(_) => {}
        }
    }
}

fn sleep_request(kind: u8) -> u16 {
    u16::from(kind) << SLEEP_TYPE_SHIFT | SLEEP_ENABLE
}

fn off_through_pm1(controls: &[(u16, u8)], enable: Option<(u16, u8)>) {
    // SAFETY: ACPI names these ports, and reading them has no side effect.
    let read = |port| unsafe { Port::<u16>::new(port).read() };
    let is_ours = || controls.iter().any(|&(port, _)| read(port) & IN_ACPI_MODE != 0);
    // Only now, since in ACPI mode the firmware no longer minds the power button or, on some laptops, the fans.
    if let Some((port, value)) = enable.filter(|_| !is_ours()) {
        // SAFETY: ACPI names this port and this value for entering its mode.
        unsafe { Port::new(port).write(value) };
        (0..30).take_while(|_| !is_ours()).for_each(|_| time::spin_for(PAUSE));
    }
    for &(port, kind) in controls {
        // SAFETY: ACPI names this port and this value for switching off.
        unsafe { Port::new(port).write(read(port) & !(7 << SLEEP_TYPE_SHIFT) | sleep_request(kind)) };
    }
}

pub fn off() -> ! {
    interrupts::disable();
    match &acpi::firmware().fadt.power_off {
        Some(PowerOff::Pm1 { controls, enable }) => off_through_pm1(controls, *enable),
        // SAFETY: ACPI names this register and this value for switching off.
        &Some(PowerOff::SleepControl(register, kind)) => unsafe {
            write(register, (sleep_request(kind) >> 8) as u8)
        },
        None => {}
    }
    time::spin_for(PAUSE);
    give_up("it is safe to switch the machine off")
}

pub fn restart() -> ! {
    const RESET_CONTROL: (Register, u8) = (Register::Port(0xcf9), 6);
    const KEYBOARD_CONTROLLER: (Register, u8) = (Register::Port(0x64), 0xfe);
    interrupts::disable();
    for (register, value) in
        acpi::firmware().fadt.reset.into_iter().chain([RESET_CONTROL, KEYBOARD_CONTROLLER])
    {
        // SAFETY: each of these resets the machine or does nothing.
        unsafe { write(register, value) };
        time::spin_for(PAUSE);
    }
    give_up("it is safe to reset the machine")
}
