//! The fields that records of every format have alike, wherever they keep them.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use perf::abi::BranchEntry;
use perf::abi::reg::{self, AX, BP, BX, CX, DI, DX, FLAGS, IP, SI, SP};
use perf::pmu::Precise;

use crate::branches::{Decoder, Filter, List};
use crate::config::PebsConfig;
use crate::memory::{Access, Encoding};

/// Each branch: `FROM`, `TO` and `INFO`.
pub const BRANCH_WORDS: usize = 3;

/// perf's numbers for the first ten registers of a record from format 4 on. `r8` to `r15` follow them.
pub const REGISTER_ORDER: [usize; 10] = [FLAGS, IP, AX, CX, DX, BX, SP, BP, SI, DI];

/// Sets the fields that every record has.
#[inline(always)]
pub fn set_place(sample: &mut Precise<'_>, wanted: &PebsConfig, ip: u64, tsc: u64) {
    (sample.ip, sample.exact, sample.user, sample.ticks) = (ip, wanted.exact, ip as i64 >= 0, Some(tsc));
}

/// A sample's weight, from the latency field and from the retire latency in the top 16 bits of `retirement`.
#[inline(always)]
pub fn weight(wanted: &PebsConfig, sources: &Encoding, latency: u64, retirement: u64) -> u64 {
    let weight = match wanted.access {
        Access::TimedLoad | Access::TimedStore if sources.split_latency => {
            latency >> 32 & 0xFFFF | (latency & 0xFFFF) << 32
        }
        Access::TimedLoad => latency & 0xFFFF_FFFF,
        _ => 0,
    };
    (weight | retirement) & wanted.weight_mask
}

/// Copies the registers that `words` begin with, of the instruction at `ip`.
pub fn copy_registers(words: &[AtomicU64], order: &[usize; 10], ip: u64, regs: &mut [u64; reg::COUNT]) {
    for (number, value) in order.iter().copied().chain(reg::R8..reg::R8 + 8).zip(words) {
        regs[number] = value.load(Relaxed);
    }
    // The record has the instruction after the sampled one.
    regs[IP] = ip;
}

/// Adds the branches in `words` to `list`, unless there are no words.
#[inline]
pub fn branches(words: &[AtomicU64], filter: Filter, decoder: &Decoder, list: &mut List) -> Option<()> {
    words.first()?;
    for entry in words.as_chunks::<BRANCH_WORDS>().0 {
        let [from, to, info] = entry.each_ref().map(|word| word.load(Relaxed));
        if from == 0 {
            break;
        }
        if filter.keeps(from, to) {
            let flags = decoder.flags(info);
            _ = list.try_push(BranchEntry { from: from.into(), to: to.into(), flags: flags.into() });
        }
    }
    Some(())
}
