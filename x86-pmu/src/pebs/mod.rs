//! The PEBS buffer of one CPU, of either kind: the [debug store](store) with its [records](record), or the buffer of
//! [architectural] PEBS with its [fragments]. A drain sees both as [`Contents`].
//!
//! The CPU writes there only while a PEBS counter runs, and the driver reads only while none does, so all
//! accesses are relaxed.

pub mod architectural;
mod fields;
mod fragments;
mod record;
mod store;

use perf::abi::reg;
use perf::pmu::Precise;

use crate::branches::{Decoder, Filter, List};
use crate::config::PebsConfig;
use crate::registers::{Counter, Counters};
pub use store::DebugStore;

/// Who writes records, and what they ask of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Writers {
    pub counters: Counters,
    /// Those of them that get the optional groups.
    pub adaptive: Counters,
    /// The optional groups: all that any counter wants.
    pub groups: u64,
    /// How many records may wait for one interrupt. More than one is large PEBS.
    pub batch: u32,
    /// Whether the batch, or what some counter is reloaded with, may change at an interrupt.
    pub retunes: bool,
}

impl Default for Writers {
    fn default() -> Self {
        let (counters, adaptive, groups, retunes) = Default::default();
        Self { counters, adaptive, groups, batch: u32::MAX, retunes }
    }
}

impl Writers {
    /// Adds what the event on `counter`, which is one of them, asks for. It lets a `batch` of its records wait.
    #[inline]
    pub fn add(&mut self, counter: Counter, wanted: &PebsConfig, batch: u32) {
        self.groups |= wanted.groups;
        self.adaptive.0 |= if wanted.groups != 0 { counter.bit() } else { 0 };
        self.batch = self.batch.min(batch);
        self.retunes |= wanted.large && !wanted.is_fixed;
    }
}

/// The contents of the buffer, as one drain finds them.
pub struct Contents<R> {
    pub records: R,
    /// Whether the CPU may have skipped records for want of room.
    pub full: bool,
    /// Whether it says that it has. A counter may then have gone on as if it had written them.
    pub dropped: bool,
    /// Whether the index itself made no sense, so that no record can be trusted.
    pub wild: bool,
}

/// What is left in the buffer.
pub trait Records: Clone {
    type Record: Record;

    /// The next record that is a sample for `counter`. Stops at the end, or before a malformed record.
    fn next_of(&mut self, counter: Counter) -> Option<Self::Record>;

    fn is_empty(&self) -> bool;

    /// The least number of records that these can be, whatever damage they have.
    fn at_least(&self) -> u32;

    /// How many of them `counter` wrote. If no other counter writes any, damaged ones count too.
    fn written_by(&self, counter: Counter) -> u32;
}

/// One record, whose size has been checked.
pub trait Record: Copy {
    /// Adds to `sample` what this is for an event that wants `wanted`, unless it is too short for that.
    fn fill<'r>(
        self,
        wanted: &PebsConfig,
        regs: &'r mut [u64; reg::COUNT],
        sample: &mut Precise<'r>,
    ) -> Option<()>;

    /// Adds its branches to `list`, unless it is too short to have any.
    fn branches(self, filter: Filter, decoder: &Decoder, list: &mut List) -> Option<()>;
}
