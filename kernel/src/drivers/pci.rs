//! PCI configuration space, through the I/O ports that every PC has.

use crate::arch::context::OutsideNmi;
use crate::arch::{paging, time};
use crate::drivers::irq;
use crate::sync::IrqLock;
use alloc::vec::Vec;
use core::ops::RangeInclusive;
use core::time::Duration;
use devices::pci::Function;
use pci_types::capability::PciCapability;
use pci_types::{Bar, CommandRegister, ConfigRegionAccess, EndpointHeader, PciAddress, PciHeader};
use x86_64::instructions::port::Port;

/// The address and data ports work as a pair.
static PORTS: IrqLock<(Port<u32>, Port<u32>)> = IrqLock::new("PCI", (Port::new(0xcf8), Port::new(0xcfc)));

#[derive(Clone, Copy)]
pub struct Config;

fn select<R>(at: PciAddress, offset: u16, work: impl FnOnce(&mut Port<u32>) -> R) -> R {
    let word = u32::from_be_bytes([0x80, at.bus(), at.device() << 3 | at.function(), offset as u8 & !3]);
    PORTS.with(&OutsideNmi::check("using PCI"), |(address, data)| {
        // SAFETY: this only selects a register.
        unsafe { address.write(word) };
        work(data)
    })
}

impl ConfigRegionAccess for Config {
    unsafe fn read(&self, at: PciAddress, offset: u16) -> u32 {
        // SAFETY: reading configuration space has no side effect.
        select(at, offset, |data| unsafe { data.read() })
    }

    unsafe fn write(&self, at: PciAddress, offset: u16, value: u32) {
        // SAFETY: passed on to the caller.
        select(at, offset, |data| unsafe { data.write(value) });
    }
}

fn address_of(function: Function) -> PciAddress {
    let [bus, rest] = function.to_be_bytes();
    PciAddress::new(0, bus, rest >> 3, rest & 7)
}

/// A write can move a device or start its DMA, so only [`devices::pci`] is given this.
impl devices::pci::Config for Config {
    fn read(&self, function: Function, offset: u8) -> u32 {
        // SAFETY: reading configuration space has no side effect.
        unsafe { ConfigRegionAccess::read(self, address_of(function), offset.into()) }
    }

    fn write(&self, function: Function, offset: u8, value: u32) {
        // SAFETY: that module only opens the way to controllers that we are about to drive, and moves none.
        unsafe { ConfigRegionAccess::write(self, address_of(function), offset.into(), value) }
    }

    fn sleep(&self, duration: Duration) {
        time::spin_for(duration);
    }
}

/// Every function but the bridges, bus by bus. The scan goes only as far as the caller reads.
pub fn endpoints() -> impl Iterator<Item = EndpointHeader> {
    endpoints_on(0..=u8::MAX)
}

pub fn endpoints_on(buses: RangeInclusive<u8>) -> impl Iterator<Item = EndpointHeader> {
    functions_on(buses).filter_map(endpoint)
}

pub fn endpoint(function: Function) -> Option<EndpointHeader> {
    EndpointHeader::from_header(PciHeader::new(address_of(function)), Config)
}

/// Every function, bridges included.
pub fn functions() -> Vec<Function> {
    functions_on(0..=u8::MAX).collect()
}

fn functions_on(buses: RangeInclusive<u8>) -> impl Iterator<Item = Function> {
    let header =
        |function| Some(PciHeader::new(address_of(function))).filter(|found| found.id(Config).0 != u16::MAX);
    buses.flat_map(|bus| (0..32).map(move |device| u16::from(bus) << 8 | device << 3)).flat_map(
        move |first| {
            let count =
                header(first).map_or(0, |first| if first.has_multiple_functions(Config) { 8 } else { 1 });
            (0..count).map(move |number| first | number).filter(move |&function| header(function).is_some())
        },
    )
}

/// Lets the function answer at its addresses and reach memory, and returns where one of its BARs points.
///
/// # Safety
/// The caller drives this function, and answers for what it then does to memory.
pub unsafe fn enable(function: &mut EndpointHeader, bar: u8) -> Option<Bar> {
    let decoding = CommandRegister::IO_ENABLE | CommandRegister::MEMORY_ENABLE;
    // Reading a BAR also sizes it, which moves it for a moment.
    function.update_command(Config, |command| command - decoding);
    let bar = function.bar(bar, Config);
    function.update_command(Config, |command| command | decoding | CommandRegister::BUS_MASTER_ENABLE);
    bar
}

/// The address of a BAR in memory space, if the firmware gave it one.
pub fn memory_address(bar: Bar) -> Option<u64> {
    match bar {
        Bar::Memory32 { address: address @ 1.., .. } => Some(address.into()),
        Bar::Memory64 { address: address @ 1.., .. } => Some(address),
        _ => None,
    }
}

/// Has the function's first message-signalled interrupt run `handler`, if there is a way to. MSI-X is preferred.
///
/// # Safety
/// As for [`enable`].
pub unsafe fn connect(function: &mut EndpointHeader, handler: irq::Handler) -> Option<()> {
    let (mut msi, mut msi_x) = (None, None);
    // The list may be a loop.
    for capability in function.capabilities(Config).take(48) {
        match capability {
            PciCapability::Msi(found) => msi = Some(found),
            PciCapability::MsiX(found) => msi_x = Some(found),
            _ => {}
        }
    }
    function.update_command(Config, |command| command | CommandRegister::INTERRUPT_DISABLE);
    msi.inspect(|msi| msi.set_enabled(false, Config));
    let (address, data) = irq::connect_message(handler)?;
    if let Some(mut msi_x) = msi_x {
        // SAFETY: passed on to the caller.
        let base = memory_address(unsafe { enable(function, msi_x.table_bar()) }?)?;
        let table = paging::map_device(base + u64::from(msi_x.table_offset()), 16).cast::<u32>();
        // SAFETY: these are the four words of the table's first entry, the last of which unmasks it.
        unsafe {
            for (index, word) in [address as u32, (address >> 32) as u32, data, 0].into_iter().enumerate() {
                table.add(index).write_volatile(word);
            }
        }
        msi_x.set_enabled(true, Config);
    } else {
        let msi = msi?;
        msi.set_message_info(address, data, Config);
        msi.set_message_mask(0, Config);
        msi.set_enabled(true, Config);
    }
    Some(())
}
