//! Memory that the host shares under QEMU: the [window](link::host_files::window) on its files, and the
//! [inbox](link::inbox) for standard input.

use crate::arch::{context::OutsideNmi, paging};
use crate::drivers::pci::{self, Config};
use crate::sync::SpinLock;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
use link::host_files::window::{ANSWERS, DOORBELL, MAGIC, QUESTION, Word};
use link::{inbox, message::CHUNK};
use pci_types::{Bar, EndpointHeader};
use x86_64::instructions::port::Port;

const IVSHMEM: (u16, u16) = (0x1af4, 0x1110);
const MEMORY_BAR: u8 = 2;
const EIO: u16 = 5;

pub struct Window {
    address: usize,
    size: u64,
    /// How many questions have been put.
    asked: SpinLock<u64>,
}

/// The address of the input in the inbox.
pub struct Inbox(usize);

/// The window, if the host serves its files, and the inbox, if it has given one. Each is known by its first word.
pub fn find() -> (Option<Window>, Option<Inbox>) {
    let (mut window, mut inbox) = (None, None);
    // QEMU's devices are all on the first bus.
    let devices = pci::endpoints_on(0..=0).filter(|device| device.header().id(Config) == IVSHMEM);
    for (address, size) in devices.filter_map(map) {
        let memory = Window { address, size, asked: SpinLock::new(0) };
        match memory.word(Word::Magic).load(SeqCst) {
            MAGIC => window = Some(memory),
            inbox::MAGIC if size >= inbox::SIZE as u64 => inbox = Some(Inbox(address + inbox::DATA)),
            _ => {}
        }
    }
    (window, inbox)
}

/// The address and size of a device's memory.
fn map(mut device: EndpointHeader) -> Option<(usize, u64)> {
    // SAFETY: the device is plain memory, and reaches no other.
    let bar = unsafe { pci::enable(&mut device, MEMORY_BAR) }?;
    let Bar::Memory64 { size, .. } = bar else { return None };
    Some((paging::map_shared_memory(pci::memory_address(bar)?, size)?, size))
}

impl shell::Inbox for Inbox {
    fn read(&self, offset: usize, buffer: &mut [u8]) {
        let offset = offset.min(CHUNK);
        let length = buffer.len().min(CHUNK - offset);
        let input = core::ptr::with_exposed_provenance::<u8>(self.0 + offset);
        // SAFETY: the bytes lie in the inbox, which is mapped for good, and no reference points into it.
        unsafe { input.copy_to_nonoverlapping(buffer.as_mut_ptr(), length) };
    }
}

impl Window {
    /// The host's answer to an encoded question, or its error number.
    pub fn ask(&self, question: &[u8]) -> Result<&'static [u8], u16> {
        self.asked.with(&OutsideNmi::check("asking the host"), |asked| self.exchange(question, asked))
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        // SAFETY: the window is mapped for good, and both ends use these words atomically.
        unsafe { &*core::ptr::with_exposed_provenance(self.address + 8 * word as usize) }
    }

    fn exchange(&self, question: &[u8], asked: &mut u64) -> Result<&'static [u8], u16> {
        if question.len() > ANSWERS - QUESTION {
            return Err(EIO);
        }
        let place = core::ptr::with_exposed_provenance_mut::<u8>(self.address + QUESTION);
        // SAFETY: it fits before the answers, and the host reads it only after the doorbell.
        unsafe { place.copy_from_nonoverlapping(question.as_ptr(), question.len()) };
        *asked += 1;
        self.word(Word::QuestionLength).store(question.len() as u64, SeqCst);
        for _ in 0..self.word(Word::Rings).load(SeqCst) {
            // SAFETY: the port only passes the byte to the host.
            unsafe { Port::new(DOORBELL).write(0u8) };
        }
        while self.word(Word::Answered).load(SeqCst) != *asked {
            core::hint::spin_loop();
        }
        let [errno, offset, length] =
            [Word::Errno, Word::Offset, Word::Length].map(|at| self.word(at).load(SeqCst));
        if errno != 0 || offset < ANSWERS as u64 || offset.saturating_add(length) > self.size {
            return Err(if errno == 0 { EIO } else { errno as u16 });
        }
        let answer = core::ptr::with_exposed_provenance(self.address + offset as usize);
        // SAFETY: it lies in the window, and neither end writes to an answer again.
        Ok(unsafe { core::slice::from_raw_parts(answer, length as usize) })
    }
}
