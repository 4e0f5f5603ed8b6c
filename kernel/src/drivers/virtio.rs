//! The bulk link under QEMU: a virtio console, through the legacy PCI interface (virtio 1.2, 4.1.4.10).
//!
//! Sending lends the caller's bytes to the device and waits for them back. QEMU, with `ioeventfd`
//! off, writes them out before the port write that notifies it returns. So a message costs a fixed
//! few instructions and no interrupt, and guest time does not depend on how fast the host reads.

use crate::arch::context::OutsideNmi;
use crate::arch::paging;
use crate::drivers::pci::{self, Config};
use crate::mm::{self, PAGE, frames};
use crate::sync::SpinLock;
use alloc::{boxed::Box, sync::Arc};
use core::sync::atomic::{AtomicU16, Ordering};
use core::task::Waker;
use pci_types::Bar;
use x86_64::instructions::port::{Port, PortRead, PortWrite};

const CONSOLE: (u16, u16) = (0x1af4, 0x1003);

// Registers, by their offset in the I/O range.
const DEVICE_FEATURES: u16 = 0;
const QUEUE_FRAME: u16 = 8;
const QUEUE_SIZE: u16 = 12;
const QUEUE_SELECT: u16 = 14;
const QUEUE_NOTIFY: u16 = 16;
const STATUS: u16 = 18;
const QUEUE_VECTOR: u16 = 22;

const MULTIPORT: u32 = 1 << 1;
const ACKNOWLEDGE_AND_DRIVER: u8 = 3;
const DRIVER_OK: u8 = 4;
const DEVICE_WRITES: u16 = 2;
const NO_INTERRUPT: u16 = 1;

/// QEMU fills at most a page at a time. This many take a whole message without our help.
const RECEIVE_PAGES: u16 = 32;

#[derive(Clone, Copy)]
struct Registers(u16);

impl Registers {
    fn read<T: PortRead>(self, offset: u16) -> T {
        // SAFETY: the range is this device's, and none of the reads has a side effect.
        unsafe { Port::new(self.0 + offset).read() }
    }

    fn write<T: PortWrite>(self, offset: u16, value: T) {
        // SAFETY: the range is this device's, and it is given only memory that is set aside for it.
        unsafe { Port::new(self.0 + offset).write(value) }
    }
}

#[repr(C)]
struct Descriptor {
    address: u64,
    length: u32,
    flags: u16,
    next: u16,
}

/// A split virtqueue: descriptors, then the available ring, then on a new page the used ring.
struct Queue {
    registers: Registers,
    number: u16,
    size: u16,
    /// Physical addresses.
    descriptors: u64,
    available: u64,
    used: u64,
    offered: u16,
    taken: u16,
}

impl Queue {
    fn new(registers: Registers, number: u16) -> Option<Self> {
        registers.write(QUEUE_SELECT, number);
        let size = Some(registers.read::<u16>(QUEUE_SIZE)).filter(|&size| size >= RECEIVE_PAGES)?;
        let entries = u64::from(size);
        let used_offset = (16 * entries + 6 + 2 * entries).next_multiple_of(PAGE);
        let descriptors = frames::allocate_zeroed((used_offset + 6 + 8 * entries).div_ceil(PAGE), 1)?;
        registers.write(QUEUE_FRAME, (descriptors / PAGE) as u32);
        let (available, used) = (descriptors + 16 * entries, descriptors + used_offset);
        Some(Self { registers, number, size, descriptors, available, used, offered: 0, taken: 0 })
    }

    /// Each ring is 16-bit words: flags, an index, then its entries.
    fn word(&self, ring: u64, index: u16) -> &AtomicU16 {
        // SAFETY: callers stay inside the rings, which are never freed.
        unsafe { &*mm::direct(ring + 2 * u64::from(index)) }
    }

    /// Gives the device a buffer, as descriptor `id`, which it must not hold already.
    fn offer(&mut self, id: u16, address: u64, length: u32, flags: u16) {
        let slot = mm::direct::<Descriptor>(self.descriptors).wrapping_add(id.into());
        // SAFETY: every id is below `RECEIVE_PAGES`, and so inside the table.
        unsafe { slot.write_volatile(Descriptor { address, length, flags, next: 0 }) };
        self.word(self.available, 2 + self.offered % self.size).store(id, Ordering::Relaxed);
        self.offered = self.offered.wrapping_add(1);
        // Publishes the buffer, and comes before the notification.
        self.word(self.available, 1).store(self.offered, Ordering::SeqCst);
        self.registers.write(QUEUE_NOTIFY, self.number);
    }

    /// The next descriptor that the device is done with, and how many bytes it wrote.
    fn take(&mut self) -> Option<(u16, u16)> {
        if self.word(self.used, 1).load(Ordering::Acquire) == self.taken {
            return None;
        }
        // An entry is two 32-bit numbers, of which ours use only the low halves.
        let entry = 2 + 4 * (self.taken % self.size);
        self.taken = self.taken.wrapping_add(1);
        let read = |index| self.word(self.used, index).load(Ordering::Relaxed);
        Some((read(entry), read(entry + 2)))
    }
}

struct Console {
    receive: SpinLock<Queue>,
    send: SpinLock<Queue>,
    /// The physical address of the receive buffers.
    pages: u64,
}

/// Starts the host's device, if the machine has one. Input wakes `shell`.
pub fn find(shell: Waker) -> Option<Arc<dyn shell::Port>> {
    let mut function = pci::endpoints().find(|function| function.header().id(Config) == CONSOLE)?;
    // SAFETY: this is the device's only driver.
    let Bar::Io { port } = unsafe { pci::enable(&mut function, 0) }? else { return None };
    let registers = Registers(port as u16);
    // One with several ports is a hypervisor's own, as for a guest agent, and no host listens there.
    if registers.read::<u32>(DEVICE_FEATURES) & MULTIPORT != 0 {
        return None;
    }
    registers.write(STATUS, 0u8);
    registers.write(STATUS, ACKNOWLEDGE_AND_DRIVER);
    // SAFETY: as above.
    unsafe { pci::connect(&mut function, Box::new(move |_| shell.wake_by_ref())) }?;
    let mut receive = Queue::new(registers, 0)?;
    registers.write(QUEUE_VECTOR, 0u16);
    let send = Queue::new(registers, 1)?;
    send.word(send.available, 0).store(NO_INTERRUPT, Ordering::Relaxed);
    registers.write(STATUS, ACKNOWLEDGE_AND_DRIVER | DRIVER_OK);
    let pages = frames::allocate(RECEIVE_PAGES.into(), 1)?;
    (0..RECEIVE_PAGES)
        .for_each(|id| receive.offer(id, pages + u64::from(id) * PAGE, PAGE as u32, DEVICE_WRITES));
    Some(Arc::new(Console { receive: SpinLock::new(receive), send: SpinLock::new(send), pages }))
}

impl shell::Port for Console {
    fn read(&self, buffer: &mut [u8]) -> usize {
        self.receive.with(&OutsideNmi::check("reading the link"), |queue| {
            let mut filled = 0;
            while buffer.len() - filled >= PAGE as usize
                && let Some((id, length)) = queue.take()
            {
                let (id, length) = (id % RECEIVE_PAGES, usize::from(length).min(PAGE as usize));
                let page = self.pages + u64::from(id) * PAGE;
                // SAFETY: the page is ours, and the device has handed it back.
                buffer[filled..][..length]
                    .copy_from_slice(unsafe { core::slice::from_raw_parts(mm::direct(page), length) });
                filled += length;
                queue.offer(id, page, PAGE as u32, DEVICE_WRITES);
            }
            filled
        })
    }

    fn write(&self, bytes: &[u8]) -> usize {
        self.send.with(&OutsideNmi::check("writing to the link"), |queue| {
            let mut rest = bytes;
            while let Some(place) =
                paging::translate(rest.as_ptr().addr() as u64).filter(|_| !rest.is_empty())
            {
                // Outside the direct map, the next page may be anywhere.
                let most = if mm::is_direct(rest.as_ptr()) { u64::MAX } else { PAGE - place.physical % PAGE };
                let length = rest.len().min(most as usize);
                queue.offer(0, place.physical, length as u32, 0);
                // A virtio console never holds a buffer back, and the host keeps the deadline.
                while queue.take().is_none() {
                    core::hint::spin_loop();
                }
                rest = &rest[length..];
            }
        });
        bytes.len()
    }
}
