//! The records of architectural PEBS.
//!
//! Each is one or more fragments, whose headers give their size and their groups. Every counter chooses its own
//! groups, so there is no layout to compare with: a record is damaged if its headers contradict their sizes.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use perf::abi::reg;
use perf::pmu::Precise;

use super::Writers;
use super::fields::{self, BRANCH_WORDS, REGISTER_ORDER};
use crate::branches::{Decoder, Filter, List};
use crate::config::PebsConfig;
use crate::memory::Encoding;
use crate::registers::{Counter, Counters, architectural as bits, group};

// Sizes in words, in the order of the groups.
const HEADER_WORDS: usize = 2;
const BASIC_WORDS: usize = 6;
const MEMORY_WORDS: usize = 8;
const REGISTER_WORDS: usize = 20;
/// What comes before the branches.
const BRANCH_HEADER_WORDS: usize = 6;
// Places in the memory group, and in the header of the branches.
const ADDRESS: usize = 0;
const SOURCE: usize = 5;
const LATENCY: usize = 6;
const DEPTH: usize = 2;

// A header's own bits. Its groups have those of `CFG_C`.
const SIZE: u64 = 0xFFFF;
const CONTINUES: u64 = 1 << 31;
const BASIC: u64 = 1 << 63;
/// The vector registers, which the driver never asks for, and which would lie before the branches.
const VECTORS: u64 = 0x7F << 49;
/// In the basic group's word for the retire latency.
const RETIRE_LATENCY_IS_VALID: u64 = 1 << 16;

/// The words of a record with these [groups](group), if it is one fragment.
pub fn record_words(groups: u64) -> usize {
    let size = |group, words| if groups & group != 0 { words } else { 0 };
    let branches = BRANCH_HEADER_WORDS + BRANCH_WORDS * group::depth(groups);
    HEADER_WORDS
        + BASIC_WORDS
        + size(group::MEMORY, MEMORY_WORDS)
        + size(group::REGISTERS, REGISTER_WORDS)
        + size(group::BRANCHES, branches)
}

type Words = &'static [AtomicU64];

/// Takes the header and the groups of one fragment off `words`.
fn take_fragment(words: &mut Words) -> Option<(u64, Words)> {
    let header = words.first()?.load(Relaxed);
    let bytes = Some((header & SIZE) as usize).filter(|bytes| bytes.is_multiple_of(8))?;
    let groups = words.get(HEADER_WORDS..bytes / 8)?;
    *words = &words[bytes / 8..];
    Some((header, groups))
}

#[derive(Clone)]
pub struct Records {
    pub rest: Words,
    pub writers: Writers,
    pub sources: &'static Encoding,
}

impl Records {
    /// The next record and what follows it, unless there is none or it is malformed. Steps over what begins none.
    fn parse(&mut self) -> Option<(Record, Words)> {
        let mut rest = self.rest;
        let (mut header, mut groups) = take_fragment(&mut rest)?;
        while header & BASIC == 0 {
            self.rest = rest;
            (header, groups) = take_fragment(&mut rest)?;
        }
        let [ip, applicable, tsc, retirement, ..] = groups.split_off(..BASIC_WORDS)? else { return None };
        let mut record = Record {
            sources: self.sources,
            applicable: Counters(applicable.load(Relaxed)),
            ip: ip.load(Relaxed),
            tsc: tsc.load(Relaxed),
            retirement: retirement.load(Relaxed),
            memory: &[],
            registers: &[],
            branches: &[],
        };
        loop {
            record.take_groups(header, groups)?;
            // A header with nothing but a size is padding, inside the record.
            if header & CONTINUES == 0 && header & !SIZE != 0 {
                return Some((record, rest));
            }
            (header, groups) = take_fragment(&mut rest).filter(|(header, _)| header & BASIC == 0)?;
        }
    }
}

impl super::Records for Records {
    type Record = Record;

    fn next_of(&mut self, counter: Counter) -> Option<Record> {
        loop {
            let (record, rest) = self.parse()?;
            if (record.applicable & self.writers.counters).is_empty() {
                return None;
            }
            self.rest = rest;
            if record.applicable.contains(counter) {
                return Some(record);
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    fn at_least(&self) -> u32 {
        self.rest.len().div_ceil(record_words(self.writers.groups)) as u32
    }

    fn written_by(&self, counter: Counter) -> u32 {
        let mut rest = self.clone();
        let whole = core::iter::from_fn(|| rest.next_of(counter)).count() as u32;
        whole + if self.writers.counters.0 == counter.bit() { rest.at_least() } else { 0 }
    }
}

/// A group that it lacks is empty.
#[derive(Clone, Copy)]
pub struct Record {
    sources: &'static Encoding,
    /// The counters that it is a sample for.
    applicable: Counters,
    ip: u64,
    tsc: u64,
    retirement: u64,
    memory: Words,
    registers: Words,
    branches: Words,
}

impl Record {
    /// Adds the optional groups of one fragment, unless they are not as its `header` says.
    fn take_groups(&mut self, header: u64, mut groups: Words) -> Option<()> {
        if header & VECTORS != 0 {
            return None;
        }
        if header & bits::MEMORY != 0 {
            self.memory = groups.split_off(..MEMORY_WORDS)?;
        }
        if header & bits::REGISTERS != 0 {
            self.registers = groups.split_off(..REGISTER_WORDS)?;
        }
        if header & bits::BRANCHES != 0 {
            let depth = groups.split_off(..BRANCH_HEADER_WORDS)?[DEPTH].load(Relaxed);
            let entries = match header & bits::BRANCHES {
                bits::BRANCHES => usize::from(depth as u8),
                code => 8 * (code >> bits::BRANCHES.trailing_zeros()) as usize,
            };
            self.branches = groups.get(..BRANCH_WORDS * entries)?;
        }
        Some(())
    }
}

impl super::Record for Record {
    #[inline]
    fn fill<'r>(
        self,
        wanted: &PebsConfig,
        regs: &'r mut [u64; reg::COUNT],
        sample: &mut Precise<'r>,
    ) -> Option<()> {
        let memory = |field: usize| self.memory.get(field).map_or(0, |word| word.load(Relaxed));
        fields::set_place(sample, wanted, self.ip, self.tsc);
        if wanted.groups & group::MEMORY != 0 {
            sample.addr = self.memory.get(ADDRESS)?.load(Relaxed) & wanted.address_mask;
        }
        if wanted.source_or_weight {
            let is_valid = self.retirement & RETIRE_LATENCY_IS_VALID != 0;
            let retirement = if is_valid { self.retirement << 48 } else { 0 };
            sample.data_src = self.sources.decode(wanted.access, memory(SOURCE));
            sample.weight = fields::weight(wanted, self.sources, memory(LATENCY), retirement);
        }
        if wanted.groups & group::REGISTERS != 0 {
            self.registers.first()?;
            fields::copy_registers(self.registers, &REGISTER_ORDER, self.ip, regs);
            sample.regs = Some(regs);
        }
        Some(())
    }

    fn branches(self, filter: Filter, decoder: &Decoder, list: &mut List) -> Option<()> {
        fields::branches(self.branches, filter, decoder, list)
    }
}
