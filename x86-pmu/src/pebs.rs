//! The debug store: the PEBS buffer of one CPU, and reading its records.
//!
//! Every record in the buffer was written under the [`Layout`] that the buffer holds, because the only way
//! to change it, [`Buffer::configure`], is reached through a commit, which drains first. So a record of any
//! other shape is damage: it is counted, and nothing after it is trusted.
//!
//! The CPU writes here only while a PEBS counter runs, and the driver reads only while none does, so all
//! accesses are relaxed.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use perf::abi::reg;
use perf::pmu::{Precise, Sink, Verdict};

use crate::config::Precision;
use crate::hardware::Hardware;
use crate::memory::{Access, Encoding};
use crate::probe::Pebs;
use crate::registers::{Counter, Counters, group};

/// The whole debug store, 64 KiB.
const STORE_WORDS: usize = 8192;
// The management area, in words. The buffer follows it.
const BASE: usize = 4;
const INDEX: usize = 5;
const MAXIMUM: usize = 6;
const THRESHOLD: usize = 7;
const RELOAD: usize = 8;
const AREA_WORDS: usize = 64;

// Sizes in words: the groups of an adaptive record, and a record of format 3.
const BASIC_WORDS: usize = 4;
const MEMORY_WORDS: usize = 4;
const REGISTER_WORDS: usize = 18;
const FORMAT_3_WORDS: usize = 25;
/// In an adaptive record's first word, beside its groups and its size.
const RETIRE_LATENCY: u64 = 0xFFFF << 32;

/// perf's numbers for the first ten registers of a record. `r8` to `r15` follow them.
const ADAPTIVE_ORDER: [usize; 10] =
    [reg::FLAGS, reg::IP, reg::AX, reg::CX, reg::DX, reg::BX, reg::SP, reg::BP, reg::SI, reg::DI];
const FORMAT_3_ORDER: [usize; 10] =
    [reg::FLAGS, reg::IP, reg::AX, reg::BX, reg::CX, reg::DX, reg::SI, reg::DI, reg::BP, reg::SP];

/// Who writes records, and what they hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The counters that write records.
    pub counters: Counters,
    /// Those of them that get the optional groups.
    pub detailed: Counters,
    /// The optional groups: all that any counter wants.
    pub groups: u64,
    /// Whether some event needs an interrupt for each record.
    pub urgent: bool,
}

/// One record, whose size has been checked.
#[derive(Clone, Copy)]
struct Record {
    basic: &'static [AtomicU64; BASIC_WORDS],
    words: &'static [AtomicU64],
}

impl Record {
    #[inline(always)]
    fn word(self, index: usize) -> u64 {
        self.basic.get(index).or(self.words.get(index)).map_or(0, |word| word.load(Relaxed))
    }
}

/// What is left in the buffer.
#[derive(Clone)]
pub struct Records<'a> {
    rest: &'static [AtomicU64],
    buffer: &'a Buffer,
}

impl Records<'_> {
    /// The next record that is a sample for `counter`. Stops at the end, or before a malformed record.
    /// `SIMPLE` is true only for a [simple](Buffer::is_simple) event, and leaves out what that cannot need.
    #[inline(always)]
    fn next_for<const SIMPLE: bool>(&mut self, counter: Counter) -> Option<Record> {
        let Buffer { header, longest, layout, .. } = self.buffer;
        loop {
            let basic @ [first, _, owners, _] = self.rest.first_chunk()?;
            let (first, mut owners) = (first.load(Relaxed) & !RETIRE_LATENCY, owners.load(Relaxed));
            let mut size = *longest;
            if !SIMPLE && *header == 0 {
                owners = self.rest.get(18)?.load(Relaxed);
            } else if first != *header {
                if first != header_of(0) || owners & layout.detailed.0 != 0 {
                    return None;
                }
                size = BASIC_WORDS;
            }
            let (words, rest) = self.rest.split_at_checked(size)?;
            if Counters(owners).contains(counter) {
                self.rest = rest;
                return Some(Record { basic, words });
            }
            if owners & layout.counters.0 == 0 {
                return None;
            }
            self.rest = rest;
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }
}

/// One event's share of a drain.
pub struct Delivery<'a> {
    pub records: Records<'a>,
    pub counter: Counter,
    /// How many of the records are the event's.
    pub due: u32,
    /// The event's place in the schedule.
    pub index: usize,
    pub wanted: &'a Precision,
}

impl Delivery<'_> {
    /// Hands over the event's records, all of them even if it is throttled meanwhile, and leaves only what
    /// is malformed. Returns whether every counter may go on.
    #[inline(never)]
    pub fn run<const SIMPLE: bool>(&mut self, regs: &mut [u64; reg::COUNT], sink: &mut impl Sink) -> bool {
        let mut go_on = true;
        // Copies, which the compiler can keep in registers across the sink's stores.
        let Self { counter, mut due, index, wanted, .. } = *self;
        let mut records = self.records.clone();
        while let Some(record) = records.next_for::<SIMPLE>(counter) {
            due = due.wrapping_sub(1);
            let sample = records.buffer.sample::<SIMPLE>(record, wanted, regs);
            if sink.record(index, &sample, due == 0) == Verdict::Stop {
                go_on = false;
            }
        }
        self.records = records;
        go_on
    }
}

/// The first word of an adaptive record with these groups.
#[inline]
const fn header_of(groups: u64) -> u64 {
    let memory = if groups & group::MEMORY != 0 { MEMORY_WORDS } else { 0 };
    let registers = if groups & group::REGISTERS != 0 { REGISTER_WORDS } else { 0 };
    groups | (8 * (BASIC_WORDS + memory + registers) as u64) << 48
}

/// The contents of the buffer, as one drain finds them.
pub struct Contents<'a> {
    pub records: Records<'a>,
    /// Whether the CPU may have skipped records for want of room.
    pub full: bool,
    /// Whether the index itself made no sense, so that no record can be trusted.
    pub wild: bool,
}

/// One CPU's debug store.
#[derive(Debug)]
pub struct Buffer {
    area: &'static [AtomicU64; AREA_WORDS],
    words: &'static [AtomicU64],
    pebs: Pebs,
    sources: &'static Encoding,
    layout: Layout,
    /// The first word of a record with the optional groups, or 0 in format 3.
    header: u64,
    /// The size of the longest record, in words.
    longest: usize,
}

impl Buffer {
    /// An empty buffer, with the address for `IA32_DS_AREA`.
    pub fn new(hardware: &impl Hardware, pebs: Pebs, sources: &'static Encoding) -> Option<(Self, u64)> {
        let store = hardware.debug_store(STORE_WORDS)?;
        let aligned = store.get(store.as_ptr().addr().wrapping_neg() % 64 / 8..)?;
        let (area, words) = aligned.split_first_chunk().filter(|_| store.len() >= STORE_WORDS)?;
        let mut buffer =
            Self { area, words, pebs, sources, layout: Layout::default(), header: 0, longest: 0 };
        area[BASE].store(buffer.address(0), Relaxed);
        area[INDEX].store(buffer.address(0), Relaxed);
        area[MAXIMUM].store(buffer.address(words.len()), Relaxed);
        buffer.configure(Layout::default());
        Some((buffer, area.as_ptr().expose_provenance() as u64))
    }

    #[inline]
    fn address(&self, word: usize) -> u64 {
        (self.words.as_ptr().expose_provenance() + 8 * word) as u64
    }

    #[inline]
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Prepares the buffer, which must be empty, for other records.
    pub fn configure(&mut self, layout: Layout) {
        let fixed_size = self.pebs.format == 3;
        self.layout = layout;
        self.header = if fixed_size { 0 } else { header_of(layout.groups) };
        self.longest = if fixed_size { FORMAT_3_WORDS } else { (self.header >> 48) as usize / 8 };
        let threshold = if !layout.urgent {
            // Every counter may write one more record before the interrupt arrives.
            (self.words.len() / self.longest - self.pebs.counters.len() as usize) * self.longest
        } else if fixed_size || layout.detailed == layout.counters {
            self.longest
        } else {
            BASIC_WORDS
        };
        self.area[THRESHOLD].store(self.address(threshold), Relaxed);
    }

    /// Sets what the CPU loads into `counter` after each record.
    #[inline]
    pub fn set_reload(&self, counter: Counter, value: u64) {
        let general_slots = if self.pebs.format >= 5 { 32 } else { 8 };
        let slot = counter.number() as usize + if counter.is_fixed() { general_slots } else { 0 };
        self.area[(RELOAD + slot) % AREA_WORDS].store(value, Relaxed);
    }

    /// Takes the records out, and rewinds. They stay valid until a PEBS counter runs again.
    #[inline(always)]
    pub fn take(&self) -> Contents<'_> {
        let bytes = self.area[INDEX].load(Relaxed).wrapping_sub(self.address(0)) as usize;
        self.area[INDEX].store(self.address(0), Relaxed);
        let written = self.words.get(..bytes / 8).filter(|_| bytes.is_multiple_of(8));
        Contents {
            records: Records { rest: written.unwrap_or(&[]), buffer: self },
            full: bytes / 8 + self.longest >= self.words.len(),
            wild: written.is_none(),
        }
    }

    /// How many of `records` `counter` wrote. If no other counter writes any, damaged ones count too.
    #[inline(always)]
    pub fn count(&self, records: &Records, counter: Counter) -> u64 {
        #[inline(never)]
        fn one_by_one(mut records: Records, counter: Counter) -> u64 {
            core::iter::from_fn(|| records.next_for::<false>(counter)).count() as u64
        }
        if self.layout.counters.0 == counter.bit() {
            self.unread(records)
        } else {
            one_by_one(records.clone(), counter)
        }
    }

    /// The least number of records that `records` can be.
    #[inline(always)]
    pub fn unread(&self, records: &Records) -> u64 {
        (records.rest.len() as u32).div_ceil(self.longest as u32).into()
    }

    /// Whether an event's samples take only the IP, the time and the address from adaptive records.
    #[inline(always)]
    pub fn is_simple(&self, wanted: &Precision) -> bool {
        self.header != 0 && !wanted.source_or_weight && wanted.groups & group::REGISTERS == 0
    }

    /// The sample that `record` is for an event that wants `wanted`.
    #[inline(always)]
    fn sample<'a, const SIMPLE: bool>(
        &self,
        record: Record,
        wanted: &Precision,
        regs: &'a mut [u64; reg::COUNT],
    ) -> Precise<'a> {
        let [ip, ticks, addr] = if SIMPLE || self.header != 0 { [1, 3, 4] } else { [22, 24, 19] };
        let (ip, ticks, addr) = (record.word(ip), Some(record.word(ticks)), record.word(addr));
        let mut sample = Precise { ip, exact: true, user: ip as i64 >= 0, ticks, addr, ..Precise::default() };
        if !SIMPLE && wanted.source_or_weight {
            (sample.data_src, sample.weight) = self.source_and_weight(record, wanted);
        }
        if !SIMPLE && wanted.groups & group::REGISTERS != 0 {
            self.copy_registers(record, regs);
            // The record has the instruction after the sampled one.
            regs[reg::IP] = ip;
            sample.regs = Some(regs);
        }
        sample
    }

    fn source_and_weight(&self, record: Record, wanted: &Precision) -> (u64, u64) {
        let word = |index| record.word(index);
        let (source, latency) = if self.header == 0 { (word(20), word(21)) } else { (word(5), word(6)) };
        let weight = match wanted.access {
            Access::TimedLoad | Access::TimedStore if self.sources.split_latency => {
                latency >> 32 & 0xFFFF | (latency & 0xFFFF) << 32
            }
            Access::TimedLoad => latency & 0xFFFF_FFFF,
            _ => 0,
        };
        let retirement = if self.pebs.retire_latency { (word(0) & RETIRE_LATENCY) << 16 } else { 0 };
        (self.sources.decode(wanted.access, source), (weight | retirement) & wanted.weight_mask)
    }

    fn copy_registers(&self, record: Record, regs: &mut [u64; reg::COUNT]) {
        let (order, group) = match self.header {
            0 => (&FORMAT_3_ORDER, record.words.first_chunk::<REGISTER_WORDS>()),
            _ => (&ADAPTIVE_ORDER, record.words.last_chunk()),
        };
        for (number, value) in order.iter().copied().chain(reg::R8..).zip(group.into_iter().flatten()) {
            regs[number % reg::COUNT] = value.load(Relaxed);
        }
    }
}
