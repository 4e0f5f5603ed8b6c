//! One USB device: addressing it, finding its bulk-only storage interface, and moving bytes.
//!
//! Section numbers are those of the xHCI specification, revision 1.2.

use alloc::vec;
use core::time::Duration;

use super::ring::{Dma, PAGE, Ring, Trb};
use super::xhci::{Controller, SUCCESS};
use super::{Error, Host};

/// The most bytes in one transfer. A TRB's buffer must not cross a multiple of this either.
pub(super) const LONGEST_TRANSFER: usize = 64 << 10;
pub(super) const STALL: u8 = 6;
const SHORT_PACKET: u8 = 13;

// TRB types and flags (6.4).
const NORMAL: u32 = 1;
const SETUP_STAGE: u32 = 2;
const DATA_STAGE: u32 = 3;
const STATUS_STAGE: u32 = 4;
const ENABLE_SLOT: u32 = 9;
const DISABLE_SLOT: u32 = 10;
const ADDRESS_DEVICE: u32 = 11;
const CONFIGURE_ENDPOINT: u32 = 12;
const EVALUATE_CONTEXT: u32 = 13;
const RESET_ENDPOINT: u32 = 14;
const SET_DEQUEUE: u32 = 16;
const TRANSFER_EVENT: u32 = 32;
const REPORT_COMPLETION: u32 = 1 << 5;
const IMMEDIATE: u32 = 1 << 6;
const INWARD: u32 = 1 << 16;

// Standard requests, as `bmRequestType` and `bRequest`.
const GET_DESCRIPTOR: [u8; 2] = [0x80, 6];
const SET_CONFIGURATION: [u8; 2] = [0x00, 9];
const CLEAR_ENDPOINT_FEATURE: [u8; 2] = [0x02, 1];

const FULL_SPEED: u32 = 1;
const LOW_SPEED: u32 = 2;
const HIGH_SPEED: u32 = 3;

/// An endpoint of a storage device.
#[derive(Clone, Copy)]
pub(super) enum Pipe {
    Control,
    Out,
    In,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Endpoint {
    address: u8,
    packet_bytes: u16,
    burst: u8,
}

impl Endpoint {
    /// Its device context index (4.5.1).
    fn index(self) -> u32 {
        u32::from(self.address & 0xF) * 2 + u32::from(self.address >= 0x80 || self.address == 0)
    }
}

/// A configured storage device. Every call takes the controller that it is attached to.
pub(super) struct Device {
    slot: u8,
    endpoints: [Endpoint; 3],
    rings: [Ring; 3],
    /// Twice the longest transfer, so that an aligned window lies within it.
    buffer: Dma,
}

impl Device {
    /// Brings up whatever is on the port (4.3), if it is a storage device.
    pub(super) fn attach<H: Host>(xhci: &mut Controller<H>, port: u8) -> Result<Self, Error> {
        let speed = xhci.enable_port(port)?;
        if speed == LOW_SPEED {
            return Err(Error::NotStorage);
        }
        let rings = [xhci.lend(PAGE)?, xhci.lend(PAGE)?, xhci.lend(PAGE)?].map(Ring::new);
        let buffer = xhci.lend(2 * LONGEST_TRANSFER)?;
        let slot = (xhci.command(Trb::new(ENABLE_SLOT, 0, 0, 0))?.control >> 24) as u8;
        let mut device = Self { slot, endpoints: Default::default(), rings, buffer };
        device.set_up(xhci, port, speed).inspect_err(|_| device.detach(xhci))?;
        Ok(device)
    }

    /// Frees the slot for the next device.
    pub(super) fn detach<H: Host>(&self, xhci: &mut Controller<H>) {
        _ = xhci.command(Trb::new(DISABLE_SLOT, 0, 0, u32::from(self.slot) << 24));
    }

    fn set_up<H: Host>(&mut self, xhci: &mut Controller<H>, port: u8, speed: u32) -> Result<(), Error> {
        const HUB: u8 = 9;
        xhci.give_context(self.slot)?;
        let slot_context = [speed << 20, u32::from(port) << 16];
        self.endpoints[0].packet_bytes = if speed <= HIGH_SPEED { 64 } else { 512 };
        self.describe(xhci, ADDRESS_DEVICE, slot_context, &[Pipe::Control])?;
        xhci.host.sleep(Duration::from_millis(10));

        // Eight bytes fit any packet size, and hold the class and the real packet size.
        let mut head = [0; 9];
        self.control(xhci, GET_DESCRIPTOR, 0x100, 0, &mut head[..8])?;
        if head[4] == HUB {
            return Err(Error::Hub);
        } else if speed == FULL_SPEED && head[7] != 64 {
            self.endpoints[0].packet_bytes = head[7].into();
            self.describe(xhci, EVALUATE_CONTEXT, slot_context, &[Pipe::Control])?;
        }
        self.control(xhci, GET_DESCRIPTOR, 0x200, 0, &mut head)?;
        let mut descriptors = vec![0; usize::from(u16::from_le_bytes([head[2], head[3]])).max(head.len())];
        self.control(xhci, GET_DESCRIPTOR, 0x200, 0, &mut descriptors)?;
        [self.endpoints[1], self.endpoints[2]] =
            bulk_only_endpoints(&descriptors).ok_or(Error::NotStorage)?;
        self.describe(xhci, CONFIGURE_ENDPOINT, slot_context, &[Pipe::Out, Pipe::In])?;
        self.control(xhci, SET_CONFIGURATION, head[5].into(), 0, &mut [])
    }

    /// Runs a command whose input context holds the slot and these endpoints (6.2.5).
    fn describe<H: Host>(
        &self,
        xhci: &mut Controller<H>,
        command: u32,
        slot_context: [u32; 2],
        pipes: &[Pipe],
    ) -> Result<(), Error> {
        const THREE_TRIES: u32 = 3 << 1;
        let (input, words) = (xhci.lend(PAGE)?, xhci.context_words());
        let mut added = u32::from(command != EVALUATE_CONTEXT);
        for &pipe in pipes {
            let endpoint = self.endpoints[pipe as usize];
            let (kind, typical_bytes) = [(4, 8), (2, 3072), (6, 3072)][pipe as usize];
            let context = (endpoint.index() as usize + 1) * words;
            let sizes = u32::from(endpoint.packet_bytes) << 16 | u32::from(endpoint.burst) << 8;
            input.set(context + 1, sizes | kind << 3 | THREE_TRIES);
            input.set_address(context + 2, self.rings[pipe as usize].start());
            input.set(context + 4, typical_bytes);
            added |= 1 << endpoint.index();
        }
        input.set(1, added);
        input.set(words, slot_context[0] | added.ilog2() << 27);
        input.set(words + 1, slot_context[1]);
        xhci.command(Trb::new(command, input.physical, 0, u32::from(self.slot) << 24)).map(drop)
    }

    /// A request on the control endpoint, which fills `answer` or has no data.
    fn control<H: Host>(
        &mut self,
        xhci: &mut Controller<H>,
        [kind, request]: [u8; 2],
        value: u16,
        index: u16,
        answer: &mut [u8],
    ) -> Result<(), Error> {
        let fields = [u16::from_le_bytes([kind, request]), value, index, answer.len() as u16];
        let setup = fields.iter().rfold(0, |setup, &field| setup << 16 | u64::from(field));
        let (window, ring) = (self.window(), &mut self.rings[Pipe::Control as usize]);
        if answer.is_empty() {
            ring.push(Trb::new(SETUP_STAGE, setup, 8, IMMEDIATE));
            ring.push(Trb::new(STATUS_STAGE, 0, 0, INWARD | REPORT_COMPLETION));
        } else {
            ring.push(Trb::new(SETUP_STAGE, setup, 8, IMMEDIATE | 3 << 16));
            ring.push(Trb::new(
                DATA_STAGE,
                self.buffer.physical + window as u64,
                answer.len() as u32,
                INWARD,
            ));
            ring.push(Trb::new(STATUS_STAGE, 0, 0, REPORT_COMPLETION));
        }
        self.run(xhci, Pipe::Control, Duration::from_secs(5))?;
        self.buffer.copy_out(window, answer);
        Ok(())
    }

    pub(super) fn send<H: Host>(&mut self, xhci: &mut Controller<H>, bytes: &[u8]) -> Result<usize, Error> {
        self.buffer.copy_in(self.window(), bytes);
        self.bulk(xhci, Pipe::Out, bytes.len())
    }

    pub(super) fn receive<H: Host>(
        &mut self,
        xhci: &mut Controller<H>,
        bytes: &mut [u8],
    ) -> Result<usize, Error> {
        let length = self.bulk(xhci, Pipe::In, bytes.len())?;
        self.buffer.copy_out(self.window(), &mut bytes[..length]);
        Ok(length)
    }

    /// Gives the bytes moved. A stall is cleared (4.6.8) before it is reported.
    fn bulk<H: Host>(&mut self, xhci: &mut Controller<H>, pipe: Pipe, length: usize) -> Result<usize, Error> {
        let address = self.buffer.physical + self.window() as u64;
        self.rings[pipe as usize].push(Trb::new(NORMAL, address, length as u32, REPORT_COMPLETION));
        // A stick can pause for many seconds while it erases.
        let left = self.run(xhci, pipe, Duration::from_secs(30));
        if left == Err(Error::Completion(STALL)) {
            let endpoint = self.endpoints[pipe as usize];
            let target = u32::from(self.slot) << 24 | endpoint.index() << 16;
            xhci.command(Trb::new(RESET_ENDPOINT, 0, 0, target))?;
            xhci.command(Trb::new(SET_DEQUEUE, self.rings[pipe as usize].start(), 0, target))?;
            self.control(xhci, CLEAR_ENDPOINT_FEATURE, 0, endpoint.address.into(), &mut [])?;
        }
        Ok(length.saturating_sub(left?))
    }

    /// Starts what is queued on a pipe and waits for it. Gives the bytes that were not moved.
    fn run<H: Host>(&self, xhci: &mut Controller<H>, pipe: Pipe, limit: Duration) -> Result<usize, Error> {
        let index = self.endpoints[pipe as usize].index();
        xhci.ring_doorbell(self.slot, index);
        let source = u32::from(self.slot) << 8 | index;
        let is_ours = |event: &Trb| event.kind() == TRANSFER_EVENT && event.control >> 16 & 0xFF1F == source;
        let event = xhci.event("the device to answer", limit, is_ours)?;
        match (event.status >> 24) as u8 {
            SUCCESS | SHORT_PACKET => Ok(event.status as usize & 0xFF_FFFF),
            code => Err(Error::Completion(code)),
        }
    }

    /// Where in the buffer transfers go.
    fn window(&self) -> usize {
        (self.buffer.physical.next_multiple_of(LONGEST_TRANSFER as u64) - self.buffer.physical) as usize
    }
}

/// The out and in endpoints of a configuration's first SCSI bulk-only interface.
fn bulk_only_endpoints(mut descriptors: &[u8]) -> Option<[Endpoint; 2]> {
    const INTERFACE: u8 = 4;
    const ENDPOINT: u8 = 5;
    const COMPANION: u8 = 0x30;
    const BULK: u8 = 2;
    let (mut found, mut inside, mut last) = ([None::<Endpoint>; 2], false, None);
    while let Some(descriptor) =
        descriptors.first().and_then(|&length| descriptors.split_off(..usize::from(length)))
    {
        match *descriptor {
            [] => break,
            [_, INTERFACE, ..] if inside => break,
            // Alternate setting 0 of class "mass storage", subclass "SCSI", protocol "bulk-only".
            [_, INTERFACE, _, 0, _, 8, 6, 0x50, ..] => inside = true,
            [_, ENDPOINT, address, attributes, low, high, ..] if inside => {
                last = (attributes & 3 == BULK && address & 0xF != 0).then_some(usize::from(address >> 7));
                let packet_bytes = u16::from_le_bytes([low, high]) & 0x7FF;
                last.inspect(|&direction| {
                    found[direction] = Some(Endpoint { address, packet_bytes, burst: 0 })
                });
            }
            [_, COMPANION, burst, ..] => {
                last.and_then(|direction| found[direction].as_mut())
                    .into_iter()
                    .for_each(|it| it.burst = burst);
            }
            _ => {}
        }
    }
    Some([found[0]?, found[1]?])
}

#[test]
fn the_bulk_only_interface_is_found_beside_others() {
    let hid = [[9, 4, 0, 0, 1, 3, 1, 1, 0].as_slice(), &[7, 5, 0x83, 3, 8, 0, 10]].concat();
    let storage = [
        [9, 4, 1, 0, 2, 8, 6, 0x50, 0].as_slice(),
        &[7, 5, 0x81, 2, 0, 4, 0],
        &[6, 0x30, 15, 0, 0, 0],
        &[7, 5, 0x02, 2, 0, 4, 0],
    ]
    .concat();
    let uas = [[9, 4, 1, 1, 4, 8, 6, 0x62, 0].as_slice(), &[7, 5, 0x84, 2, 0, 4, 0]].concat();
    let endpoint = |address, burst| Endpoint { address, packet_bytes: 1024, burst };
    let whole = [hid.as_slice(), &storage, &uas].concat();
    assert_eq!(bulk_only_endpoints(&whole), Some([endpoint(0x02, 0), endpoint(0x81, 15)]));
    for cut in 0..hid.len() + storage.len() {
        assert_eq!(bulk_only_endpoints(&whole[..cut]), None);
    }
    assert_eq!(bulk_only_endpoints(&[0, 4, 0, 0]), None);
}
