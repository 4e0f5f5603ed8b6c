//! The part of an event that its driver works on.

use crate::ring::Buffer;
use crate::sync::{NmiPtr, RelaxedBool, RelaxedU64};

/// An event as its driver sees it: a configuration, a count, and the distance to the next sample.
#[repr(C)]
pub struct Counter<C: ?Sized> {
    /// Never reset, so that `due` and `bias` need no adjusting.
    pub(crate) total: RelaxedU64,
    /// The value of `total` at which the period ends.
    pub(crate) due: RelaxedU64,
    pub(crate) period: RelaxedU64,
    pub(crate) batch: RelaxedU64,
    pub(crate) stopped: RelaxedBool,
    pub(crate) reads_group: bool,
    pub(crate) rdpmc_index: RelaxedU64,
    /// `total`, less the hardware's signed value.
    pub(crate) bias: RelaxedU64,
    /// `total` at the last reset.
    pub(crate) zero: RelaxedU64,
    /// The event's own mapping.
    pub(crate) page: NmiPtr<Buffer>,
    /// Last, so that the core can hold the counters of every driver alike.
    pub(crate) config: C,
}

impl<C> Counter<C> {
    /// A counter at zero. A `period` of zero only counts.
    pub fn new(config: C, period: u64) -> Self {
        let (total, stopped, reads_group, rdpmc_index, bias, zero, page) = Default::default();
        let [due, period, batch] = [period, period, u64::MAX].map(RelaxedU64::new);
        Self { total, due, period, batch, stopped, reads_group, rdpmc_index, bias, zero, page, config }
    }
}

impl<C: ?Sized> Counter<C> {
    /// What [`Pmu::validate`](super::Pmu::validate) made of the event.
    pub fn config(&self) -> &C {
        &self.config
    }

    /// All the events folded in so far.
    pub fn total(&self) -> u64 {
        self.total.get()
    }

    /// Folds in `events` that the hardware has counted.
    pub fn add(&self, events: u64) {
        self.total.add(events);
    }

    /// The sampling period, below 2^63, or zero if the event only counts.
    pub fn period(&self) -> u64 {
        self.period.get()
    }

    /// How many samples are taken with that period before it may change, which for a fixed one is `u64::MAX`. So many
    /// records may wait for one interrupt. It changes only when the period may.
    pub fn batch(&self) -> u64 {
        self.batch.get()
    }

    /// Events until the period ends; zero or less once it has. Meaningless without a period.
    pub fn left(&self) -> i64 {
        self.due.get().wrapping_sub(self.total.get()) as i64
    }

    /// Sets [`left`](Self::left), for periods that the hardware ends by itself.
    pub fn set_left(&self, left: i64) {
        self.due.set(self.total.get().wrapping_add_signed(left));
    }

    /// Moves the end of the period on by `events`.
    pub fn extend(&self, events: u64) {
        self.due.add(events);
    }

    /// Whether the event keeps its counter but must not count, as when it is throttled.
    pub fn is_stopped(&self) -> bool {
        self.stopped.get()
    }

    /// Whether its samples hold other events' counts. If so, fold in every count before reporting one.
    pub fn reads_group(&self) -> bool {
        self.reads_group
    }

    /// Call after every write to the hardware counter, with all earlier events folded in. `value` is what
    /// was written, signed, and must not count up into the sign bit. `rdpmc_index` is one more than the
    /// argument of `rdpmc`, or zero if the hardware reloads the counter by itself.
    pub fn loaded(&self, rdpmc_index: u32, value: i64) {
        self.rdpmc_index.set(rdpmc_index.into());
        let bias = self.total.get().wrapping_sub(value as u64);
        self.bias.set(bias);
        if let Some(page) = self.page.get_for_driver().filter(|_| rdpmc_index != 0) {
            page.set_offset(bias.wrapping_sub(self.zero.get()));
        }
    }
}
