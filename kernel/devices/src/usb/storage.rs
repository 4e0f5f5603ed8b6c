//! A USB stick as a [`Disk`]: SCSI commands over the bulk-only transport, on logical unit 0.

use alloc::sync::Arc;
use core::time::Duration;

use spin::Mutex;

use super::device::{Device, LONGEST_TRANSFER, STALL};
use super::{Controller, Error, Host};
use crate::disk::{BLOCK, Disk};

const TEST_UNIT_READY: [u8; 6] = [0; 6];
const REQUEST_SENSE: [u8; 6] = [0x03, 0, 0, 0, 18, 0];
const INQUIRY: [u8; 6] = [0x12, 0, 0, 0, 36, 0];
const READ_CAPACITY: [u8; 10] = [0x25, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const SYNCHRONIZE_CACHE: [u8; 10] = [0x35, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const READ: u8 = 0x28;
const WRITE: u8 = 0x2A;

// Sense keys, and one additional sense code.
const NOT_READY: u8 = 2;
const ILLEGAL_REQUEST: u8 = 5;
const UNIT_ATTENTION: u8 = 6;
const DATA_PROTECT: u8 = 7;
const NO_MEDIUM: u8 = 0x3A;

enum Data<'a> {
    None,
    In(&'a mut [u8]),
    Out(&'a [u8]),
}

/// A stick that is ready for use. Its controller halts once nothing else uses it.
pub struct Stick<H: Host> {
    xhci: Arc<Mutex<Controller<H>>>,
    device: Device,
    blocks: u64,
    tag: u32,
}

impl<H: Host> Stick<H> {
    /// Brings up the device on a port. This writes nothing to it.
    pub(super) fn attach(xhci: &Arc<Mutex<Controller<H>>>, port: u8) -> Result<Self, Error> {
        let device = Device::attach(&mut xhci.lock(), port)?;
        let mut stick = Self { xhci: xhci.clone(), device, blocks: 0, tag: 0 };
        // Every other system starts with this, so some sticks depend on it.
        stick.command(&INQUIRY, Data::In(&mut [0; 36]))?;
        for tries_left in (0..50).rev() {
            match stick.command(&TEST_UNIT_READY, Data::None) {
                Err(Error::Refused { key: NOT_READY | UNIT_ATTENTION, code })
                    if code != NO_MEDIUM && tries_left > 0 =>
                {
                    xhci.lock().host.sleep(Duration::from_millis(100));
                }
                outcome => {
                    outcome?;
                    break;
                }
            }
        }
        let mut capacity = [[0; 4]; 2];
        stick.command(&READ_CAPACITY, Data::In(capacity.as_flattened_mut()))?;
        let [last_block, block_bytes] = capacity.map(u32::from_be_bytes);
        if block_bytes as usize != BLOCK {
            return Err(Error::BlockSize(block_bytes));
        }
        stick.blocks = u64::from(last_block) + 1;
        Ok(stick)
    }

    /// A READ (10) or WRITE (10).
    fn blocks_command(&self, operation: u8, first: u64, bytes: usize) -> Result<[u8; 10], Error> {
        let count = (bytes / BLOCK) as u16;
        if first.saturating_add(count.into()) > self.blocks {
            return Err(Error::PastEnd);
        }
        let ([a, b, c, d], [high, low]) = ((first as u32).to_be_bytes(), count.to_be_bytes());
        Ok([operation, 0, a, b, c, d, 0, high, low, 0])
    }

    /// Runs a command, and asks for the reason if it fails.
    fn command(&mut self, command: &[u8], data: Data) -> Result<(), Error> {
        if self.exchange(command, data)? {
            return Ok(());
        }
        let mut sense = [0; 18];
        self.exchange(&REQUEST_SENSE, Data::In(&mut sense))?;
        Err(match sense[2] & 0xF {
            DATA_PROTECT => Error::ReadOnly,
            key => Error::Refused { key, code: sense[12] },
        })
    }

    /// The command wrapper, the data and the status wrapper. Gives whether the command passed.
    fn exchange(&mut self, command: &[u8], data: Data) -> Result<bool, Error> {
        let (length, direction) = match &data {
            Data::None => (0, 0),
            Data::In(bytes) => (bytes.len(), 0x80),
            Data::Out(bytes) => (bytes.len(), 0),
        };
        let xhci = &mut *self.xhci.lock();
        self.tag = self.tag.wrapping_add(1);
        let (tag, flags) = (self.tag.to_le_bytes(), [direction, 0, command.len() as u8]);
        let mut wrapper = [&b"USBC"[..], &tag, &(length as u32).to_le_bytes(), &flags, command].concat();
        wrapper.resize(31, 0);
        self.device.send(xhci, &wrapper)?;

        let moved = match data {
            Data::None => Ok(0),
            Data::In(bytes) => self.device.receive(xhci, bytes),
            Data::Out(bytes) => self.device.send(xhci, bytes),
        };
        // A stall is how a stick ends the data early, and it may stall once more before its status.
        let moved = if moved == Err(Error::Completion(STALL)) { 0 } else { moved? };
        let mut status = [0; 13];
        let mut received = self.device.receive(xhci, &mut status);
        if matches!(received, Ok(0) | Err(Error::Completion(STALL))) {
            received = self.device.receive(xhci, &mut status);
        }
        let short = moved != length && matches!(command[0], READ | WRITE);
        match status[12] {
            _ if received? != status.len() || status[..4] != *b"USBS" || status[4..8] != tag => {
                Err(Error::Protocol)
            }
            0 if !short => Ok(true),
            1 => Ok(false),
            _ => Err(Error::Protocol),
        }
    }
}

impl<H: Host> Disk for Stick<H> {
    type Error = Error;

    fn read(&mut self, first: u64, buffer: &mut [u8]) -> Result<(), Error> {
        for (piece, first) in
            buffer.chunks_mut(LONGEST_TRANSFER).zip((first..).step_by(LONGEST_TRANSFER / BLOCK))
        {
            self.command(&self.blocks_command(READ, first, piece.len())?, Data::In(piece))?;
        }
        Ok(())
    }

    fn write(&mut self, first: u64, buffer: &[u8]) -> Result<(), Error> {
        for (piece, first) in buffer.chunks(LONGEST_TRANSFER).zip((first..).step_by(LONGEST_TRANSFER / BLOCK))
        {
            self.command(&self.blocks_command(WRITE, first, piece.len())?, Data::Out(piece))?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Error> {
        match self.command(&SYNCHRONIZE_CACHE, Data::None) {
            // A stick without a cache need not know the command.
            Err(Error::Refused { key: ILLEGAL_REQUEST, .. }) => Ok(()),
            outcome => outcome,
        }
    }
}

impl<H: Host> Drop for Stick<H> {
    fn drop(&mut self) {
        self.device.detach(&mut self.xhci.lock());
    }
}
