//! The ring's lock-free protocol, over any memory, so that tests can interrupt it at each step.
//!
//! All writers are on one CPU, and nest strictly: an inner one ends before the outer one goes on.
//! `reserved` is how far they have claimed. Only the outermost writer copies it to `head`, since by then
//! all the inner ones have finished. Positions count bytes and never wrap; a backward ring counts down.
//!
//! The reader is on any CPU:
//! - the release store of `head` pairs with its acquire load, so it sees the records' words;
//! - its release store of `tail` pairs with the acquire load here, so no word is reused while it is read;
//! - an overwriting writer does not wait for `tail`. It fences between claiming and writing, and the
//!   reader fences between copying and looking at the claim, so the reader knows what it must discard.
//!
//! `tail` may hold anything, since programs can write to it. A wild one only makes the ring look full.

use alloc::vec::Vec;
use core::hint::cold_path;
use core::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::compiler_fence;

/// The words that the protocol shares.
#[derive(Clone, Copy)]
pub(crate) enum Cell {
    Head,
    Tail,
    /// The start of what must not be reused: `Tail`, or in an overwriting ring `Head`.
    Oldest,
    Reserved,
    /// How many writers are active.
    Depth,
    /// The furthest that a discarded record reached.
    Scribbled,
    /// The data word at this position.
    Data(u64),
}

pub(crate) trait Protocol {
    /// The data's bytes: zero, or a power of two.
    fn capacity(&self) -> u64;
    /// How many of them may be claimed now.
    fn room(&self) -> u64 {
        self.capacity()
    }
    /// 1, or in a backward ring -1.
    fn direction(&self) -> u64;
    fn load(&self, cell: Cell, order: Ordering) -> u64;
    fn store(&self, cell: Cell, value: u64, order: Ordering);
    /// Changes `cell` from `old` to `new`, with release ordering, unless a nested writer came first.
    fn swap_if(&self, cell: Cell, old: u64, new: u64) -> bool;
    fn fence(&self, order: Ordering);

    /// Claims `size` bytes and returns their position. Call `finish` afterwards, even on failure.
    #[inline(always)]
    fn begin(&self, size: u64) -> Option<u64> {
        // A nested writer leaves the depth as it found it, so these two steps need not be one.
        self.store(Cell::Depth, self.load(Cell::Depth, Relaxed) + 1, Relaxed);
        compiler_fence(SeqCst);
        let direction = self.direction();
        loop {
            let old = self.load(Cell::Reserved, Relaxed);
            let new = old.wrapping_add(size.wrapping_mul(direction));
            let used = new.wrapping_sub(self.load(Cell::Oldest, Acquire)).wrapping_mul(direction);
            if used >= self.room() {
                cold_path();
                return None;
            }
            if self.swap_if(Cell::Reserved, old, new) {
                self.fence(Release);
                return Some(if direction == 1 { old } else { new });
            }
            cold_path();
        }
    }

    /// Ends a write. The outermost writer publishes.
    #[inline(always)]
    fn finish(&self) {
        compiler_fence(SeqCst);
        let depth = self.load(Cell::Depth, Relaxed);
        if depth > 1 {
            cold_path();
            return self.store(Cell::Depth, depth - 1, Relaxed);
        }
        loop {
            let head = self.load(Cell::Reserved, Relaxed);
            // The depth is still 1, so no nested writer can publish a newer head for this one to undo.
            self.store(Cell::Head, head, Release);
            compiler_fence(SeqCst);
            self.store(Cell::Depth, 0, Relaxed);
            compiler_fence(SeqCst);
            // One that came just before the depth fell has left its record for this writer to publish.
            if self.load(Cell::Reserved, Relaxed) == head {
                return;
            }
            cold_path();
            self.store(Cell::Depth, 1, Relaxed);
            compiler_fence(SeqCst);
        }
    }

    /// Gives back the `size` bytes at `start`. Records that nested writers have put after them are whole
    /// and not yet published, so they slide into the gap and the format needs no padding record.
    fn give_back(&self, start: u64, size: u64) {
        let backward = self.direction() != 1;
        let (step, shift) = if backward { (8u64.wrapping_neg(), size) } else { (8, size.wrapping_neg()) };
        let mut moved = if backward { start } else { start.wrapping_add(size) };
        loop {
            let reserved = self.load(Cell::Reserved, Relaxed);
            while moved != reserved {
                let from = if backward { moved.wrapping_sub(8) } else { moved };
                let word = self.load(Cell::Data(from), Relaxed);
                self.store(Cell::Data(from.wrapping_add(shift)), word, Relaxed);
                moved = moved.wrapping_add(step);
            }
            if backward {
                self.scribble(reserved);
            }
            if self.swap_if(Cell::Reserved, reserved, reserved.wrapping_add(shift)) {
                return;
            }
        }
    }

    /// Notes that a backward ring's old records are damaged up to `position`, whatever `Reserved` says.
    fn scribble(&self, position: u64) {
        loop {
            let known = self.load(Cell::Scribbled, Relaxed);
            if position.wrapping_sub(known) as i64 >= 0 || self.swap_if(Cell::Scribbled, known, position) {
                return;
            }
        }
    }

    fn copy(&self, start: u64, size: u64, out: &mut Vec<u8>) {
        let from = out.len();
        out.resize(from + size as usize, 0);
        for (offset, word) in (0..).step_by(8).zip(out[from..].as_chunks_mut::<8>().0) {
            *word = self.load(Cell::Data(start.wrapping_add(offset)), Relaxed).to_le_bytes();
        }
    }

    /// Moves the published records of a forward ring to `out`.
    fn drain(&self, out: &mut Vec<u8>) {
        let (head, tail) = (self.load(Cell::Head, Acquire), self.load(Cell::Tail, Relaxed));
        let size = head.wrapping_sub(tail);
        if size <= self.capacity() && size % 8 == 0 {
            self.copy(tail, size, out);
        }
        self.store(Cell::Tail, head, Release);
    }

    /// Copies a backward ring, newest record first. The last record may be cut short, but no byte is
    /// from a later record than the rest.
    fn copy_backward(&self) -> Vec<u8> {
        let head = self.load(Cell::Head, Acquire);
        let mut bytes = Vec::new();
        self.copy(head, head.wrapping_neg().min(self.capacity()) & !7, &mut bytes);
        self.fence(Acquire);
        let past_head = |cell| (head.wrapping_sub(self.load(cell, Acquire)) as i64).max(0) as u64;
        let overwritten = past_head(Cell::Reserved).max(past_head(Cell::Scribbled));
        bytes.truncate(self.capacity().saturating_sub(overwritten) as usize);
        bytes
    }
}
