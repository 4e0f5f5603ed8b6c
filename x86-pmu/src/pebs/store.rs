//! The debug store: the PEBS buffer of one CPU.
//!
//! Every record in the buffer was written under the [`Layout`] that the store holds, because only a commit
//! changes that, and a commit drains first. So a record of any other shape is damage: it is counted, and
//! nothing after it is trusted.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::record::{Layout, Records};
use super::{Contents, Writers};
use crate::capabilities::Pebs;
use crate::hardware::Hardware;
use crate::memory::Encoding;
use crate::registers::Counter;

/// The whole debug store, 64 KiB.
const STORE_WORDS: usize = 8192;
// The management area, in words. The buffer follows it.
const BASE: usize = 4;
const INDEX: usize = 5;
const MAXIMUM: usize = 6;
const THRESHOLD: usize = 7;
const RELOAD: usize = 8;
const AREA_WORDS: usize = 64;

/// One CPU's debug store.
#[derive(Debug)]
pub struct DebugStore {
    area: &'static [AtomicU64; AREA_WORDS],
    buffer: &'static [AtomicU64],
    /// The words of it that the CPU may fill.
    capacity: usize,
    /// The most that may be filled before the interrupt is raised.
    highest_threshold: usize,
    pub pebs: Pebs,
    layout: Layout,
}

impl DebugStore {
    /// An empty buffer, with the address for `IA32_DS_AREA`.
    pub fn new(hardware: &impl Hardware, pebs: Pebs, sources: &'static Encoding) -> Option<(Self, u64)> {
        let words = hardware.debug_store(STORE_WORDS)?;
        let aligned = words.get(words.as_ptr().addr().wrapping_neg() % 64 / 8..)?;
        let (area, buffer) = aligned.split_first_chunk().filter(|_| words.len() >= STORE_WORDS)?;
        let layout = Layout::new(pebs, sources, Writers::default());
        let mut store = Self { area, buffer, capacity: 0, highest_threshold: 0, pebs, layout };
        area[BASE].store(store.address(0), Relaxed);
        area[INDEX].store(store.address(0), Relaxed);
        store.set_limits();
        store.set_threshold();
        Some((store, area.as_ptr().expose_provenance() as u64))
    }

    #[inline]
    fn address(&self, word: usize) -> u64 {
        (self.buffer.as_ptr().expose_provenance() + 8 * word) as u64
    }

    /// Prepares the buffer, which must be empty, for the records of `writers`.
    #[inline]
    pub fn configure(&mut self, writers: Writers) {
        if writers != self.layout.writers {
            // A frequency's batch differs from task to task, and changes nothing else.
            self.layout.writers.batch = writers.batch;
            if writers != self.layout.writers {
                self.layout = Layout::new(self.pebs, self.layout.sources, writers);
                self.set_limits();
            }
            self.set_threshold();
        }
    }

    #[cold]
    fn set_limits(&mut self) {
        let longest = self.layout.longest;
        // Intel's manual stops the CPU when the index equals the maximum, which is to be a whole number of
        // records. Records of two sizes can straddle any maximum, so there is room for one beyond it.
        self.capacity = (self.buffer.len() / longest - 1) * longest;
        self.area[MAXIMUM].store(self.address(self.capacity), Relaxed);
        // Every counter may write one more record before the interrupt arrives.
        self.highest_threshold = self.capacity - self.pebs.counters.len() as usize * longest;
    }

    #[inline]
    fn set_threshold(&self) {
        let threshold = self.highest_threshold.min(self.layout.writers.batch as usize * self.layout.shortest);
        self.area[THRESHOLD].store(self.address(threshold), Relaxed);
    }

    /// Sets what the CPU loads into `counter` after each record.
    #[inline]
    pub fn set_reload(&self, counter: Counter, value: u64) {
        let general = if self.pebs.format >= 5 { 32 } else { 8 };
        let place = counter.number() as usize + if counter.is_fixed() { general } else { 0 };
        self.area[RELOAD + place].store(value, Relaxed);
    }

    /// Takes the records out, and rewinds. They stay valid until a PEBS counter runs again.
    #[inline]
    pub fn take(&self) -> Contents<Records<'_>> {
        let bytes = self.area[INDEX].load(Relaxed).wrapping_sub(self.address(0)) as usize;
        self.area[INDEX].store(self.address(0), Relaxed);
        let written = self.buffer.get(..bytes / 8).filter(|_| bytes.is_multiple_of(8));
        Contents {
            records: Records::new(written.unwrap_or(&[]), &self.layout),
            full: bytes / 8 + self.layout.longest >= self.capacity,
            dropped: false,
            wild: written.is_none(),
        }
    }
}
