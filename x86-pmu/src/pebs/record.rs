//! The records of the debug store: their layout, walking through them, and the sample that each one is.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use perf::abi::reg::{self, AX, BP, BX, CX, DI, DX, FLAGS, IP, SI, SP};
use perf::pmu::Precise;

use super::Writers;
use super::fields::{self, BRANCH_WORDS, REGISTER_ORDER};
use crate::branches::{Decoder, Filter, List};
use crate::capabilities::Pebs;
use crate::config::PebsConfig;
use crate::memory::Encoding;
use crate::registers::{Counter, Counters, group};

/// A record of format 3, in words. It begins with the registers.
mod format_3 {
    pub const APPLICABLE_COUNTERS: usize = 18;
    pub const MEMORY: usize = 19;
    pub const EVENTING_IP: usize = 22;
    pub const TSC: usize = 24;
    pub const WORDS: usize = 25;
}

// The groups of an adaptive record, in words and in their order.
const BASIC_WORDS: usize = 4;
const MEMORY_WORDS: usize = 4;
const REGISTER_WORDS: usize = 18;
// The memory fields, which every format has in this order.
const ADDRESS: usize = 0;
const SOURCE: usize = 1;
const LATENCY: usize = 2;

/// In an adaptive record's header, between its groups and its size.
const RETIRE_LATENCY: u64 = 0xFFFF << 32;

/// As [`REGISTER_ORDER`].
const FORMAT_3_ORDER: [usize; 10] = [FLAGS, IP, AX, BX, CX, DX, SI, DI, BP, SP];

/// The first word of an adaptive record.
const fn header(groups: u64, words: usize) -> u64 {
    groups | (8 * words as u64) << 48
}

/// What the records of one configuration look like. Sizes and places are in words.
#[derive(Debug)]
pub struct Layout {
    pub writers: Writers,
    pub sources: &'static Encoding,
    pub shortest: usize,
    pub longest: usize,
    /// The header of the longest records. Format 3 has none.
    header: Option<u64>,
    memory: usize,
    registers: usize,
    branches: usize,
    register_order: &'static [usize; 10],
}

impl Layout {
    pub fn new(pebs: Pebs, sources: &'static Encoding, writers: Writers) -> Self {
        if pebs.format == 3 {
            return Self {
                writers,
                sources,
                shortest: format_3::WORDS,
                longest: format_3::WORDS,
                header: None,
                memory: format_3::MEMORY,
                registers: 0,
                branches: format_3::WORDS,
                register_order: &FORMAT_3_ORDER,
            };
        }
        let size = |group, words| if writers.groups & group != 0 { words } else { 0 };
        let registers = BASIC_WORDS + size(group::MEMORY, MEMORY_WORDS);
        let branches = registers + size(group::REGISTERS, REGISTER_WORDS);
        let longest = branches + size(group::BRANCHES, BRANCH_WORDS * group::depth(writers.groups));
        Self {
            writers,
            sources,
            shortest: if writers.adaptive == writers.counters { longest } else { BASIC_WORDS },
            longest,
            header: Some(header(writers.groups, longest)),
            memory: BASIC_WORDS,
            registers,
            branches,
            register_order: &REGISTER_ORDER,
        }
    }

    /// The record that `words` begin with, unless there is none or it is malformed.
    #[inline]
    fn parse<'a>(&'a self, words: &'a [AtomicU64]) -> Option<Record<'a>> {
        let record = |words, applicable: &AtomicU64, ip: &AtomicU64, tsc: &AtomicU64| Record {
            layout: self,
            words,
            applicable: Counters(applicable.load(Relaxed)),
            ip: ip.load(Relaxed),
            tsc: tsc.load(Relaxed),
        };
        let Some(longest) = self.header else {
            core::hint::cold_path();
            use format_3::{APPLICABLE_COUNTERS, EVENTING_IP, TSC, WORDS};
            let words = words.get(..WORDS)?;
            return Some(record(words, &words[APPLICABLE_COUNTERS], &words[EVENTING_IP], &words[TSC]));
        };
        let basic @ [first, ip, applicable, tsc] = words.first_chunk::<BASIC_WORDS>()?;
        let first = first.load(Relaxed) & !RETIRE_LATENCY;
        if first == longest {
            return Some(record(words.get(..self.longest)?, applicable, ip, tsc));
        }
        core::hint::cold_path();
        // Intel does not say which size a record has that counters of both kinds share.
        let basic = record(basic, applicable, ip, tsc);
        let asked = basic.applicable & (self.writers.counters - self.writers.adaptive);
        (first == header(0, BASIC_WORDS) && !asked.is_empty()).then_some(basic)
    }
}

#[derive(Clone)]
pub struct Records<'a> {
    rest: &'a [AtomicU64],
    layout: &'a Layout,
}

impl<'a> Records<'a> {
    #[inline]
    pub fn new(words: &'a [AtomicU64], layout: &'a Layout) -> Self {
        Self { rest: words, layout }
    }

    #[inline(never)]
    fn count(mut self, counter: Counter) -> u32 {
        core::iter::from_fn(|| super::Records::next_of(&mut self, counter)).count() as u32
    }
}

impl<'a> super::Records for Records<'a> {
    type Record = Record<'a>;

    #[inline]
    fn next_of(&mut self, counter: Counter) -> Option<Record<'a>> {
        loop {
            let record = self.layout.parse(self.rest)?;
            let is_wanted = record.applicable.contains(counter);
            if !is_wanted && (record.applicable & self.layout.writers.counters).is_empty() {
                return None;
            }
            self.rest = &self.rest[record.words.len()..];
            if is_wanted {
                return Some(record);
            }
        }
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    #[inline]
    fn at_least(&self) -> u32 {
        (self.rest.len() as u32).div_ceil(self.layout.longest as u32)
    }

    #[inline(always)]
    fn written_by(&self, counter: Counter) -> u32 {
        if self.layout.writers.counters.0 == counter.bit() {
            self.at_least()
        } else {
            Self { ..*self }.count(counter)
        }
    }
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    layout: &'a Layout,
    words: &'a [AtomicU64],
    /// The counters that it is a sample for.
    applicable: Counters,
    ip: u64,
    tsc: u64,
}

impl super::Record for Record<'_> {
    #[inline(always)]
    fn fill<'r>(
        self,
        wanted: &PebsConfig,
        regs: &'r mut [u64; reg::COUNT],
        sample: &mut Precise<'r>,
    ) -> Option<()> {
        let Self { layout, words, ip, tsc, .. } = self;
        // Zero for a record that ends before it.
        let memory = |field: usize| words.get(layout.memory + field).map_or(0, |word| word.load(Relaxed));
        fields::set_place(sample, wanted, ip, tsc);
        if wanted.groups & group::MEMORY != 0 {
            sample.addr = words.get(layout.memory + ADDRESS)?.load(Relaxed) & wanted.address_mask;
        }
        if wanted.source_or_weight {
            let retirement = if wanted.retire_latency { words[0].load(Relaxed) & RETIRE_LATENCY } else { 0 };
            sample.weight = fields::weight(wanted, layout.sources, memory(LATENCY), retirement << 16);
            sample.data_src = layout.sources.decode(wanted.access, memory(SOURCE));
        }
        if wanted.groups & group::REGISTERS != 0 {
            words.get(layout.registers)?;
            fields::copy_registers(&words[layout.registers..], layout.register_order, ip, regs);
            sample.regs = Some(regs);
        }
        Some(())
    }

    #[inline]
    fn branches(self, filter: Filter, decoder: &Decoder, list: &mut List) -> Option<()> {
        fields::branches(self.words.get(self.layout.branches..)?, filter, decoder, list)
    }
}
