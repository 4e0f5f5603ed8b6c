//! Rings of records in Linux's format: a user page, then the data.
//!
//! One CPU at a time writes to a ring, from any level, nested. A [`Reservation`] borrows the token that
//! keeps the writer on that CPU, and remembers its ring, so it cannot be committed anywhere else.
//!
//! ```
//! # use bareperf_core::{OnCpu, ring::Ring};
//! fn sleep(_: &mut OnCpu) {}
//!
//! fn write(ring: &Ring, thread: &mut OnCpu) {
//!     if let Some(mut record) = ring.reserve(thread, 100, 0, 1) {
//!         record.push(7);
//!         record.commit();
//!     }
//!     sleep(thread);
//! }
//! ```
//!
//! Sleeping with the reservation open does not compile:
//!
//! ```compile_fail,E0502
//! # use bareperf_core::{OnCpu, ring::Ring};
//! fn sleep(_: &mut OnCpu) {}
//!
//! fn write(ring: &Ring, thread: &mut OnCpu) {
//!     if let Some(record) = ring.reserve(thread, 100, 0, 1) {
//!         sleep(thread);
//!         record.commit();
//!     }
//! }
//! ```
//!
//! Nor does handing it to another CPU:
//!
//! ```compile_fail,E0277
//! fn send(_: impl Send) {}
//!
//! fn migrate(record: bareperf_core::ring::Reservation<'_>) {
//!     send(record);
//! }
//! ```
#![allow(unsafe_code)]

mod buffer;
mod protocol;
#[cfg(test)]
mod tests;
pub(crate) mod waiters;
pub(crate) mod wakeup;

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use alloc::vec::Vec;
use core::mem::{ManuallyDrop, offset_of};
use core::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, fence};
use core::{marker::PhantomData, ptr::NonNull};

pub(crate) use self::buffer::Buffer;
use self::protocol::{Cell, Protocol};
use crate::abi::{PAGE_SIZE, UserPage, records};
use crate::{ErrorKind, OnCpu, Result};

/// The most data pages in a ring: 1 GiB.
pub const MAX_PAGES: usize = 1 << 18;
/// The most words in a record, with its header.
pub(crate) const MAX_RECORD_WORDS: usize = u16::MAX as usize / 8;

const HEAD: usize = offset_of!(UserPage, data_head);
const TAIL: usize = offset_of!(UserPage, data_tail);

/// A user page and a ring of records, in one page-aligned block.
///
/// Every word that it reads back is accessed atomically, so a program that has the block mapped can spoil only
/// what it reads itself. So can writers on two CPUs at once.
#[derive(Debug)]
pub struct Ring {
    memory: NonNull<u8>,
    capacity: u64,
    /// Turns a position into the offset of a word in the data.
    mask: u64,
    direction: u64,
    /// The word of the user page that is [`Cell::Oldest`].
    oldest: NonNull<AtomicU64>,
    reserved: AtomicU64,
    depth: AtomicU64,
    scribbled: AtomicU64,
    /// Records dropped, and not yet reported in the ring.
    pub(crate) lost: AtomicU64,
    /// The capacity, or zero while it is paused.
    room: AtomicU64,
}

// SAFETY: the ring owns `memory`, and touches it only through atomics, but for `Reservation::push_with`.
unsafe impl Send for Ring {}
// SAFETY: as above.
unsafe impl Sync for Ring {}

impl Ring {
    /// A ring of `data_pages`, which is zero or a power of two. With `overwrite`, new records replace
    /// old ones; otherwise a full ring drops them. With `backward`, each record lies before the last.
    pub fn new(data_pages: usize, overwrite: bool, backward: bool) -> Result<Self> {
        let regular = data_pages == 0 || data_pages.is_power_of_two();
        ErrorKind::Invalid.when(!regular, "a ring's size must be a power of two of pages")?;
        ErrorKind::NoMemory.when(data_pages > MAX_PAGES, "a ring can be 1 GiB at most")?;
        let capacity = (data_pages * PAGE_SIZE) as u64;
        // SAFETY: the layout is at least a page.
        let memory = NonNull::new(unsafe { alloc_zeroed(Self::layout(capacity)) });
        let memory = memory.ok_or_else(|| ErrorKind::NoMemory.because("there is no memory for the ring"))?;
        let ring = Self {
            memory,
            capacity,
            mask: capacity.saturating_sub(8),
            direction: if backward { u64::MAX } else { 1 },
            // SAFETY: both lie in the first page.
            oldest: unsafe { memory.add(if overwrite { HEAD } else { TAIL }) }.cast(),
            reserved: AtomicU64::new(0),
            depth: AtomicU64::new(0),
            scribbled: AtomicU64::new(0),
            lost: AtomicU64::new(0),
            room: AtomicU64::new(capacity),
        };
        ring.page::<{ offset_of!(UserPage, size) }>().store(96, Relaxed);
        ring.page::<{ offset_of!(UserPage, data_offset) }>().store(PAGE_SIZE as u64, Relaxed);
        ring.page::<{ offset_of!(UserPage, data_size) }>().store(capacity, Relaxed);
        Ok(ring)
    }

    fn layout(capacity: u64) -> Layout {
        Layout::from_size_align(PAGE_SIZE + capacity as usize, PAGE_SIZE).expect("the size is bounded")
    }

    /// The whole block, to map into a program. It is valid until the ring is dropped.
    pub fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.memory, PAGE_SIZE + self.capacity as usize)
    }

    /// The word of the user page at `OFFSET`.
    pub(crate) fn page<const OFFSET: usize>(&self) -> &AtomicU64 {
        const { assert!(OFFSET < PAGE_SIZE && OFFSET.is_multiple_of(8)) };
        // SAFETY: the word is aligned and in the first page.
        unsafe { self.memory.add(OFFSET).cast().as_ref() }
    }

    /// A copy of the user page, from between two updates.
    pub fn user_page(&self) -> UserPage {
        // SAFETY: the structure lies in the first page.
        let words: &[AtomicU64; size_of::<UserPage>() / 8] = unsafe { self.memory.cast().as_ref() };
        let lock = || self.page::<{ offset_of!(UserPage, lock) }>().load(Acquire);
        loop {
            let before = lock();
            let copy = words.each_ref().map(|word| word.load(Relaxed));
            fence(Acquire);
            if before & 1 == 0 && before == lock() {
                return zerocopy::transmute!(copy);
            }
            core::hint::spin_loop();
        }
    }

    /// Appends the unread records to `out`, oldest first, and frees their space. Only one reader may do
    /// so. A ring that overwrites or runs backward gives nothing; see [`snapshot`](Self::snapshot).
    pub fn drain(&self, out: &mut Vec<u8>) {
        if self.oldest == NonNull::from(self.page::<TAIL>()) && self.direction == 1 {
            Protocol::drain(self, out);
        }
    }

    /// The whole records of a backward ring, oldest first. Any that a writer overwrites meanwhile are
    /// left out. A forward ring gives nothing, since its oldest record's start cannot be found.
    pub fn snapshot(&self) -> Vec<u8> {
        if self.direction != 1 { oldest_first(&self.copy_backward()) } else { Vec::new() }
    }

    /// Records dropped since the last LOST record. Add these after the final drain.
    pub fn unreported_lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// The bytes claimed so far. By the time a reader is woken, they have all been published.
    pub(crate) fn written(&self) -> u64 {
        self.reserved.load(Relaxed).wrapping_mul(self.direction)
    }

    pub(crate) fn has_data(&self) -> bool {
        self.capacity != 0
    }

    pub(crate) fn pause(&self, paused: bool) {
        self.room.store(if paused { 0 } else { self.capacity }, Relaxed);
    }

    /// How many reservations are open.
    pub fn depth(&self) -> u64 {
        self.depth.load(Relaxed)
    }

    /// Begins a record of `words` after its header. If there is no room, it is counted as lost.
    pub fn reserve<'a>(
        &'a self,
        cpu: &'a OnCpu,
        type_: u32,
        misc: u16,
        words: usize,
    ) -> Option<Reservation<'a>> {
        let mut record = if words < MAX_RECORD_WORDS { self.reserve_raw(cpu, words + 1) } else { None };
        match &mut record {
            Some(record) => record.header(type_, misc, words + 1),
            None => _ = self.lost.fetch_add(1, Relaxed),
        }
        record
    }

    /// Claims `words`, for the caller to fill with whole records.
    #[inline(always)]
    pub(crate) fn reserve_raw<'a>(&'a self, _: &'a OnCpu, words: usize) -> Option<Reservation<'a>> {
        let size = words as u64 * 8;
        let Some(start) = self.begin(size) else {
            self.finish();
            return None;
        };
        // SAFETY: `begin` succeeded, so there are data pages after the first.
        let data = unsafe { self.memory.add(PAGE_SIZE) };
        let (ring, mask, offset) = (self, self.mask, start & self.mask);
        Some(Reservation { ring, data, mask, start, size, offset, cpu: PhantomData })
    }

    fn cell(&self, cell: Cell) -> &AtomicU64 {
        match cell {
            Cell::Head => self.page::<HEAD>(),
            Cell::Tail => self.page::<TAIL>(),
            // SAFETY: it is one of those two.
            Cell::Oldest => unsafe { self.oldest.as_ref() },
            Cell::Reserved => &self.reserved,
            Cell::Depth => &self.depth,
            Cell::Scribbled => &self.scribbled,
            Cell::Data(position) => {
                assert!(self.capacity != 0);
                // SAFETY: the mask keeps the word aligned and inside the data pages, which exist.
                unsafe { self.memory.add(PAGE_SIZE + (position & self.mask) as usize).cast().as_ref() }
            }
        }
    }
}

/// Reverses the whole records at the start of `bytes`.
fn oldest_first(bytes: &[u8]) -> Vec<u8> {
    let mut whole: Vec<&[u8]> = records(bytes).flatten().map(|(_, record)| record).collect();
    whole.reverse();
    whole.concat()
}

impl Protocol for Ring {
    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn room(&self) -> u64 {
        self.room.load(Relaxed)
    }

    fn direction(&self) -> u64 {
        self.direction
    }

    fn load(&self, cell: Cell, order: Ordering) -> u64 {
        self.cell(cell).load(order)
    }

    fn store(&self, cell: Cell, value: u64, order: Ordering) {
        self.cell(cell).store(value, order);
    }

    fn swap_if(&self, cell: Cell, old: u64, new: u64) -> bool {
        self.cell(cell).compare_exchange(old, new, Release, Relaxed).is_ok()
    }

    fn fence(&self, order: Ordering) {
        fence(order);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the block with this layout.
        unsafe { dealloc(self.memory.as_ptr(), Self::layout(self.capacity)) };
    }
}

/// Space in a ring. Fill it and [`commit`](Self::commit) it; dropping it discards the record.
#[must_use]
pub struct Reservation<'a> {
    ring: &'a Ring,
    data: NonNull<u8>,
    mask: u64,
    start: u64,
    size: u64,
    /// Where in the data the next word goes. It has no bit beyond the mask.
    offset: u64,
    cpu: PhantomData<&'a OnCpu>,
}

impl Reservation<'_> {
    /// Writes the next word. Words beyond the reserved number spoil other records.
    pub fn push(&mut self, word: u64) {
        // SAFETY: the mask keeps the word aligned and inside the ring's data pages.
        let cell: &AtomicU64 = unsafe { self.data.add(self.offset as usize).cast().as_ref() };
        cell.store(word, Relaxed);
        self.offset = (self.offset + 8) & self.mask;
    }

    pub(crate) fn push_all(&mut self, words: &[u64]) {
        words.iter().for_each(|&word| self.push(word));
    }

    /// Writes `bytes`, with zeros up to a whole word.
    pub(crate) fn push_bytes(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks::<8>();
        words.iter().for_each(|word| self.push(u64::from_le_bytes(*word)));
        if !rest.is_empty() {
            self.push(rest.iter().rev().fold(0, |high, &byte| high << 8 | u64::from(byte)));
        }
    }

    /// Has `fill` write the next `words`, as far as they are reserved, in place: in one piece, or in two if they wrap.
    /// It gets the offset of each, and says how many bytes it has written. Returns their sum. The last word that it
    /// begins ends with zeros.
    pub(crate) fn push_with(
        &mut self,
        words: usize,
        mut fill: impl FnMut(usize, &mut [u8]) -> usize,
    ) -> usize {
        let left = self.size.saturating_sub(self.offset.wrapping_sub(self.start) & self.mask);
        let (room, mut filled) = ((words * 8).min(left as usize), 0);
        while filled < room {
            let offset = ((self.offset + filled as u64) & self.mask) as usize;
            let length = (room - filled).min(self.ring.capacity as usize - offset);
            // SAFETY: the piece lies in the data pages, and in this reservation, which readers do not get before the
            // commit. Only in a ring that overwrites can a snapshot or a nested writer reach it meanwhile. That
            // spoils the bytes and nothing else: none is read back, here or by `Platform::read_user`.
            let piece = unsafe { core::slice::from_raw_parts_mut(self.data.add(offset).as_ptr(), length) };
            let written = fill(filled, piece).min(length);
            filled += written;
            if written < length {
                piece[written..written.next_multiple_of(8)].fill(0);
                break;
            }
        }
        self.offset = (self.offset + room as u64) & self.mask;
        filled
    }

    /// Writes the header of a record of `words`, itself included.
    pub(crate) fn header(&mut self, type_: u32, misc: u16, words: usize) {
        self.push(u64::from(type_) | u64::from(misc) << 32 | (words as u64) << 51);
    }

    /// Ends the record. Readers see it once every reservation that it interrupted has ended too.
    #[inline(always)]
    pub fn commit(self) {
        ManuallyDrop::new(self).ring.finish();
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.ring.give_back(self.start, self.size);
        self.ring.finish();
    }
}
