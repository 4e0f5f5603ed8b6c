//! The xHCI controller: taking it from the firmware, starting it, its ports, commands and events.
//!
//! Section numbers are those of the xHCI specification, revision 1.2.

use alloc::{vec, vec::Vec};
use core::time::Duration;

use super::ring::{Dma, PAGE, Ring, Trb};
use super::{Error, Host, poll};

// Capability registers (5.3).
const HCSPARAMS1: usize = 0x04;
const HCSPARAMS2: usize = 0x08;
const HCCPARAMS1: usize = 0x10;
const DBOFF: usize = 0x14;
const RTSOFF: usize = 0x18;

// Operational registers (5.4).
const USBCMD: usize = 0x00;
const RUN: u32 = 1 << 0;
const RESET: u32 = 1 << 1;
const USBSTS: usize = 0x04;
const HALTED: u32 = 1 << 0;
const SYSTEM_ERROR: u32 = 1 << 2;
const NOT_READY: u32 = 1 << 11;
const CONTROLLER_ERROR: u32 = 1 << 12;
const CRCR: usize = 0x18;
const DCBAAP: usize = 0x30;
const CONFIG: usize = 0x38;

// PORTSC (5.4.8). Writing back what was read would disable the port, so writes start from `POWER` alone.
const CONNECTED: u32 = 1 << 0;
const ENABLED: u32 = 1 << 1;
const PORT_RESET: u32 = 1 << 4;
const POWER: u32 = 1 << 9;
const RESET_CHANGED: u32 = 1 << 21;
const COLD_ATTACH: u32 = 1 << 24;
const WARM_RESET: u32 = 1 << 31;

// The first interrupter's registers (5.5.2).
const ERSTSZ: usize = 0x28;
const ERSTBA: usize = 0x30;
const ERDP: usize = 0x38;

const COMMAND_COMPLETION: u32 = 33;
pub(super) const SUCCESS: u8 = 1;
const SECOND: Duration = Duration::from_secs(1);

/// A running controller. Dropping it halts it.
pub(super) struct Controller<H: Host> {
    pub(super) host: H,
    operational: usize,
    contexts: Dma,
    commands: Ring,
    events: Ring,
    /// A handle on all memory that it was given, so that none is freed before it has halted.
    lent: Vec<Dma>,
}

impl<H: Host> Controller<H> {
    /// Takes the controller from the firmware, resets it and powers its ports (4.2).
    pub(super) fn start(host: H) -> Result<Self, Error> {
        if host.read(0) == u32::MAX {
            return Err(Error::Dead);
        }
        let lent = vec![allocate(&host, PAGE)?, allocate(&host, PAGE)?, allocate(&host, PAGE)?];
        let (contexts, commands, events) =
            (lent[0].clone(), Ring::new(lent[1].clone()), Ring::new(lent[2].clone()));
        let operational = host.read(0) as usize & 0xFF;
        let mut this = Self { host, operational, contexts, commands, events, lent };
        this.take_from_firmware();
        this.halt()?;
        this.host.write(operational + USBCMD, RESET);
        // Some Intel controllers hang the machine if they are read straight after a reset.
        this.host.sleep(Duration::from_millis(1));
        this.wait("the USB controller to reset", operational + USBCMD, RESET, 0)?;
        this.wait("the USB controller to reset", operational + USBSTS, NOT_READY, 0)?;

        this.give_scratchpad()?;
        this.host.write(operational + CONFIG, this.host.read(HCSPARAMS1) & 0xFF);
        write_address(&this.host, operational + DCBAAP, this.contexts.physical);
        write_address(&this.host, operational + CRCR, this.commands.start());
        let segments = this.lend(PAGE)?;
        segments.set_address(0, this.events.position());
        segments.set(2, Ring::LENGTH);
        this.host.write(this.runtime() + ERSTSZ, 1);
        write_address(&this.host, this.runtime() + ERDP, this.events.position());
        write_address(&this.host, this.runtime() + ERSTBA, segments.physical);
        this.host.write(operational + USBCMD, RUN);
        this.wait("the USB controller to start", operational + USBSTS, HALTED, 0)?;
        this.ports().for_each(|port| this.host.write(this.portsc(port), POWER));
        Ok(this)
    }

    /// The numbers of its root ports.
    pub(super) fn ports(&self) -> impl Iterator<Item = u8> + use<H> {
        1..=(self.host.read(HCSPARAMS1) >> 24) as u8
    }

    /// Whether something is plugged in there. After [`Self::start`], a device can take a second to show.
    pub(super) fn is_connected(&self, port: u8) -> bool {
        let status = self.host.read(self.portsc(port));
        status != u32::MAX && (status & (CONNECTED | COLD_ATTACH) != 0 || link_has_failed(status))
    }

    /// Resets the port if it needs that, and gives its speed (4.3.1).
    pub(super) fn enable_port(&self, port: u8) -> Result<u32, Error> {
        let register = self.portsc(port);
        let status = self.host.read(register);
        // A USB 3 link enables itself; a USB 2 one needs a reset.
        if status & ENABLED == 0 {
            let reset =
                if status & COLD_ATTACH != 0 || link_has_failed(status) { WARM_RESET } else { PORT_RESET };
            self.host.write(register, POWER | RESET_CHANGED);
            self.host.write(register, POWER | reset);
            self.wait("the port to reset", register, RESET_CHANGED | ENABLED, RESET_CHANGED | ENABLED)?;
            self.host.sleep(Duration::from_millis(50));
        }
        Ok(self.host.read(register) >> 10 & 0xF)
    }

    /// The size of a slot or endpoint context, in words.
    pub(super) fn context_words(&self) -> usize {
        if self.host.read(HCCPARAMS1) & 1 << 2 != 0 { 16 } else { 8 }
    }

    /// Allocates memory for the controller to use.
    pub(super) fn lend(&mut self, bytes: usize) -> Result<Dma, Error> {
        allocate(&self.host, bytes).inspect(|memory| self.lent.push(memory.clone()))
    }

    /// Gives a slot the memory for its device context.
    pub(super) fn give_context(&mut self, slot: u8) -> Result<(), Error> {
        let context = self.lend(PAGE)?;
        self.contexts.set_address(usize::from(slot) * 2, context.physical);
        Ok(())
    }

    pub(super) fn ring_doorbell(&self, slot: u8, endpoint: u32) {
        let doorbells = self.host.read(DBOFF) as usize & !0x3;
        self.host.write(doorbells + 4 * usize::from(slot), endpoint);
    }

    /// Runs a command, and gives its completion event.
    pub(super) fn command(&mut self, command: Trb) -> Result<Trb, Error> {
        let address = self.commands.position();
        self.commands.push(command);
        self.ring_doorbell(0, 0);
        let is_ours = |event: &Trb| event.kind() == COMMAND_COMPLETION && event.parameter == address;
        let event = self.event("a USB command", 5 * SECOND, is_ours)?;
        match (event.status >> 24) as u8 {
            SUCCESS => Ok(event),
            code => Err(Error::Completion(code)),
        }
    }

    /// Waits for an event that `wanted` accepts. Others, such as port changes, are dropped.
    pub(super) fn event(
        &mut self,
        what: &'static str,
        limit: Duration,
        wanted: impl Fn(&Trb) -> bool,
    ) -> Result<Trb, Error> {
        const HANDLED: u64 = 1 << 3;
        let (host, dequeue) = (&self.host, self.runtime() + ERDP);
        poll(host, what, limit, || match self.events.pop() {
            Some(event) => {
                write_address(host, dequeue, self.events.position() | HANDLED);
                Ok(Some(event).filter(&wanted))
            }
            None if host.read(self.operational + USBSTS) & (HALTED | SYSTEM_ERROR | CONTROLLER_ERROR)
                != 0 =>
            {
                Err(Error::Dead)
            }
            None => Ok(None),
        })
    }

    /// The hand-off of 4.22.1. Firmware that does not let go within a second loses the controller anyway.
    fn take_from_firmware(&self) {
        const LEGACY_SUPPORT: u32 = 1;
        const FIRMWARE_OWNS: u32 = 1 << 16;
        const SYSTEM_OWNS: u32 = 1 << 24;
        const SMI_ENABLES: u32 = 0xE011;
        const SMI_EVENTS: u32 = 0xE000_0000;
        let (mut offset, mut step) = (0, self.host.read(HCCPARAMS1) >> 16);
        while step != 0 {
            offset += step as usize * 4;
            let capability = self.host.read(offset);
            if capability & 0xFF == LEGACY_SUPPORT {
                self.host.write(offset, capability | SYSTEM_OWNS);
                if self.wait("the firmware", offset, FIRMWARE_OWNS, 0).is_err() {
                    self.host.write(offset, capability & !FIRMWARE_OWNS | SYSTEM_OWNS);
                }
                self.host.write(offset + 4, self.host.read(offset + 4) & !SMI_ENABLES | SMI_EVENTS);
            }
            // The list only runs forward, and all ones lie beyond the registers, so this ends.
            step = if capability == u32::MAX { 0 } else { capability >> 8 & 0xFF };
        }
    }

    /// Pages that the controller wants for its own use (4.20).
    fn give_scratchpad(&mut self) -> Result<(), Error> {
        let parameters = self.host.read(HCSPARAMS2) as usize;
        let pages = (parameters >> 21 & 0x1F) << 5 | parameters >> 27;
        if pages > 0 {
            let (list, pad) = (self.lend(pages * 8)?, self.lend(pages * PAGE)?);
            (0..pages).for_each(|page| list.set_address(page * 2, pad.physical + (page * PAGE) as u64));
            self.contexts.set_address(0, list.physical);
        }
        Ok(())
    }

    fn halt(&self) -> Result<(), Error> {
        self.wait("the USB controller", self.operational + USBSTS, NOT_READY, 0)?;
        self.host.write(self.operational + USBCMD, 0);
        self.wait("the USB controller to halt", self.operational + USBSTS, HALTED, HALTED)
    }

    fn wait(&self, what: &'static str, register: usize, mask: u32, wanted: u32) -> Result<(), Error> {
        poll(&self.host, what, SECOND, || match self.host.read(register) {
            u32::MAX => Err(Error::Dead),
            value => Ok((value & mask == wanted).then_some(())),
        })
    }

    fn runtime(&self) -> usize {
        self.host.read(RTSOFF) as usize & !0x1F
    }

    fn portsc(&self, port: u8) -> usize {
        self.operational + 0x3F0 + 0x10 * usize::from(port)
    }
}

impl<H: Host> Drop for Controller<H> {
    fn drop(&mut self) {
        if self.halt().is_err() {
            // It may still write to its memory, so that must never be used for anything else.
            core::mem::forget(core::mem::take(&mut self.lent));
        }
    }
}

/// Memory that this controller can address.
fn allocate(host: &dyn Host, bytes: usize) -> Result<Dma, Error> {
    Dma::new(host, bytes, if host.read(HCCPARAMS1) & 1 != 0 { u64::MAX } else { u32::MAX.into() })
}

fn write_address(host: &dyn Host, register: usize, address: u64) {
    host.write(register, address as u32);
    host.write(register + 4, (address >> 32) as u32);
}

/// Whether a USB 3 link is inactive or in compliance mode, which only a warm reset ends.
fn link_has_failed(portsc: u32) -> bool {
    matches!(portsc >> 5 & 0xF, 6 | 10)
}
