//! The short way to write a sample.
//!
//! A record can meet the ring's end, the reader's tail, a wake-up mark, a pause or an unreported loss. One
//! limit stands for all five: a record that ends below it needs no other check, and is written in one piece.
//! Any other takes the long way, which then works out the next limit. A limit that has gone out of date is
//! too low, never too high, since the tail only moves on.

use core::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, SeqCst},
};

use super::{
    Reservation, Ring, header,
    protocol::{Cell, Protocol},
};
use crate::{OnCpu, abi::PAGE_SIZE};

/// All that a quick record can reach. The ring's block has this much to spare after its data.
pub(super) type Window = [AtomicU64; 256];

/// Somewhere to put a record's words.
pub(crate) trait Push {
    fn push(&mut self, word: u64);

    #[inline(always)]
    fn push_all(&mut self, words: &[u64]) {
        words.iter().for_each(|&word| self.push(word));
    }
}

impl Push for Reservation<'_> {
    #[inline(always)]
    fn push(&mut self, word: u64) {
        Reservation::push(self, word);
    }
}

pub(crate) struct Cursor<'a>(&'a Window, u8);

impl Push for Cursor<'_> {
    #[inline(always)]
    fn push(&mut self, word: u64) {
        self.0[usize::from(self.1)].store(word, Relaxed);
        self.1 = self.1.wrapping_add(1);
    }

    #[inline(always)]
    fn push_all(&mut self, words: &[u64]) {
        for (cell, &word) in self.0[usize::from(self.1)..].iter().zip(words) {
            cell.store(word, Relaxed);
        }
        self.1 = self.1.wrapping_add(words.len() as u8);
    }
}

impl Ring {
    /// Writes a record of `words`, its header included and at most 256, unless that takes the long way.
    #[inline(always)]
    pub(crate) fn write_quickly(
        &self,
        _: &OnCpu,
        (type_, misc, words): (u32, u16, usize),
        body: impl FnOnce(&mut Cursor<'_>),
    ) -> bool {
        let Some(start) = self.begin_below(words as u64 * 8, self.quick_limit.load(Relaxed)) else {
            self.finish();
            return false;
        };
        // SAFETY: the limit is zero unless there are data pages, and every record has a header. The mask
        // keeps the window's start aligned and in those pages, and the slack after them holds the rest.
        let window = unsafe { self.memory.add(PAGE_SIZE + (start & self.mask) as usize).cast().as_ref() };
        let mut cursor = Cursor(window, 0);
        cursor.push(header(type_, misc, words));
        body(&mut cursor);
        self.finish();
        true
    }

    /// Lets quick records go as far as they can, but not past the position `mark`.
    pub(crate) fn open_quick(&self, mark: u64) {
        if self.mode.backward || self.mode.overwrite || !self.has_data() {
            return;
        }
        let (reserved, tail) = (self.load(Cell::Reserved, Relaxed), self.load(Cell::Tail, Acquire));
        let room = (self.capacity - 1).saturating_sub(reserved.wrapping_sub(tail));
        let to_end = self.capacity - (reserved & self.mask);
        // Either this sees the pause, or the pauser's own store to the limit comes later.
        self.quick_limit.store(mark.min(reserved + room.min(to_end)), SeqCst);
        if self.paused.load(SeqCst) || self.lost.load(Relaxed) != 0 {
            self.close_quick();
        }
    }

    pub(crate) fn close_quick(&self) {
        self.quick_limit.store(0, SeqCst);
    }

    pub(crate) fn pause(&self, paused: bool) {
        self.paused.store(paused, SeqCst);
        self.close_quick();
    }
}
