//! When an event's next sample is due: its period, frequency mode, and the limit that `REFRESH` sets.
//!
//! There is no tick, so a frequency is retuned after a *batch* of samples, from the rate since the last one. A batch is
//! one sample while the rate moves, and doubles while it holds. A counter's first instants say little about its rate,
//! so it starts with a few overflows that take no sample, each timed from the one before.

use super::{Event, Source};
use crate::abi::{Attr, AttrFlags};
use crate::sync::{RelaxedBool, RelaxedU64};

pub(crate) const SECOND_NS: u64 = 1_000_000_000;

/// While a frequency calibrates, each period is meant to last this many times as long as all before it. A program
/// starts cold, at many cycles for each instruction, and a longer step would carry that rate far into its run.
const CALIBRATION_STEP: u64 = 2;
/// The largest batch, and the longest at the wanted rate. Its records may wait in the hardware's buffer, where no
/// reader sees them.
const MAX_BATCH: u64 = 16;
const MAX_BATCH_NS: u64 = 4_000_000;

/// How near an event is to the sample cap. [`crate::sample::throttle`] keeps this.
#[derive(Default)]
pub(crate) struct Throttle {
    /// When this tick ends, and how many more interrupts it allows.
    pub tick_end: RelaxedU64,
    pub allowance: RelaxedU64,
    /// In a leader: the group is stopped at the cap.
    pub throttled: RelaxedBool,
    /// Interrupts since the CPU was last asked to show progress, and its progress word then.
    pub unchecked: RelaxedU64,
    pub progress: RelaxedU64,
}

#[derive(Default)]
pub(crate) struct Frequency {
    /// The time wanted between samples, or zero for a fixed period.
    pub interval_ns: RelaxedU64,
    /// It is still finding its first period, and takes no samples.
    pub is_calibrating: RelaxedBool,
    /// The samples that are left of the batch, as a signed number. With a fixed period they never run out, unless
    /// samples have side effects: then none is ever left.
    countdown: RelaxedU64,
    /// The system time from which a sample ends the batch anyway, since the rate has fallen.
    deadline: RelaxedU64,
    /// The total and the running time when it was last retuned.
    last_total: RelaxedU64,
    last_running: RelaxedU64,
}

impl Frequency {
    /// A clock's frequency is only another way to give its period.
    pub fn new(attr: &Attr, source: Source) -> Self {
        let varies = attr.has(AttrFlags::FREQ) && !matches!(source, Source::Clock);
        let interval = SECOND_NS.checked_div(attr.sample_period).filter(|_| varies).unwrap_or(0);
        let is_calibrating = RelaxedBool::new(interval != 0 && source.pmu().is_some());
        let [countdown, deadline] = [i64::MAX as u64, u64::MAX].map(RelaxedU64::new);
        Self {
            interval_ns: RelaxedU64::new(interval),
            is_calibrating,
            countdown,
            deadline,
            ..Self::default()
        }
    }

    /// Counts a sample that was taken at `time`, and says whether it has more to do than be written:
    /// [`Event::retune`], or side effects.
    #[inline(always)]
    pub fn ends_batch(&self, time: u64) -> bool {
        self.countdown.add(u64::MAX) as i64 <= 0 || time > self.deadline.get()
    }
}

/// Samples until the event switches itself off. Hits at different levels can interleave, so each change is
/// one step.
#[derive(Default)]
pub(crate) struct Limit(RelaxedU64);

/// What a [`Limit`] says of one sample.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Allowed {
    Yes,
    Last,
    No,
}

impl Limit {
    const NONE: u64 = 0;
    /// It has been reached, and the event is yet to be switched off.
    const SPENT: u64 = u64::MAX;

    /// Counts one sample.
    pub fn spend(&self) -> Allowed {
        let less = |left| if left == 1 { Self::SPENT } else { left - 1 };
        match self.0.try_update(|left| (left != Self::NONE && left != Self::SPENT).then(|| less(left))) {
            Ok(1) => Allowed::Last,
            Err(Self::SPENT) => Allowed::No,
            _ => Allowed::Yes,
        }
    }

    pub fn is_spent(&self) -> bool {
        self.0.get() == Self::SPENT
    }
}

impl Event {
    /// Raises the limit by `samples`. If it had been reached, the event is no longer stopped for that.
    pub fn rearm(&self, samples: u64) {
        self.note_side_effects();
        let raised = |left| Some(if left == Limit::SPENT { samples } else { left + samples });
        if self.limit.0.try_update(raised) == Ok(Limit::SPENT) {
            self.counter.stopped.set(false);
        }
    }

    /// Begins the period after the one that has ended. Returns that one's length, and how many more have ended
    /// since, which get no sample.
    #[inline(always)]
    pub fn next_period(&self) -> (u64, u64) {
        let (counter, period) = (&self.counter, self.counter.period());
        let late = counter.total().wrapping_sub(counter.due.add(period));
        if (late as i64) < 0 {
            return (period, 0);
        }
        core::hint::cold_path();
        let skipped = late / period.max(1) + 1;
        counter.due.add(skipped * period);
        (period, skipped)
    }

    /// From now on each sample has more to do than be written, so none should wait.
    pub fn note_side_effects(&self) {
        self.has_side_effects.set(true);
        self.begin_batch(1);
    }

    /// Whether records of a frequency may be waiting for the end of their batch.
    pub fn has_long_batch(&self) -> bool {
        self.frequency.interval_ns.get() != 0 && self.counter.batch() > 1
    }

    /// If it has a frequency, has that retuned after so many `samples`.
    pub fn begin_batch(&self, samples: u64) {
        if self.frequency.interval_ns.get() != 0 {
            self.counter.batch.set(samples);
            self.frequency.countdown.set(samples);
        } else if self.has_side_effects.get() {
            self.frequency.countdown.set(0);
        }
    }

    /// At the end of a batch. The period must not be adjusted while records that were taken under it are still to
    /// come, so that waits for the `last`. Returns whether the sample is to be taken.
    #[inline(never)]
    pub fn retune(&self, now: u64, last: bool) -> bool {
        if last {
            self.adjust_period(now);
        } else {
            // Records that wait in a buffer cannot time the next overflow.
            self.frequency.is_calibrating.set(false);
        }
        !self.frequency.is_calibrating.get()
    }

    /// Moves the period, which has just begun, halfway to the one that would have given the wanted interval.
    /// While calibrating it moves all the way, and takes in the events so far, for which the first sample stands.
    fn adjust_period(&self, now: u64) {
        let (frequency, counter) = (&self.frequency, &self.counter);
        let (total, running, old) = (counter.total(), self.times_at(now).1, counter.period());
        let (interval, step) = (frequency.interval_ns.get(), running.saturating_mul(CALIBRATION_STEP));
        let was_calibrating = frequency.is_calibrating.get();
        let calibrates = was_calibrating && step < interval;
        frequency.is_calibrating.set(calibrates);
        let elapsed = running.saturating_sub(frequency.last_running.get());
        if elapsed == 0 {
            return;
        }
        let events = total.wrapping_sub(frequency.last_total.get()).max(1);
        frequency.last_total.set(total);
        frequency.last_running.set(running);
        let (span, parts) = (if calibrates { step } else { interval }, if was_calibrating { 1 } else { 2 });
        let wanted = (u128::from(events) * u128::from(span) + u128::from(elapsed / 2)) / u128::from(elapsed);
        let wanted = wanted.clamp(1, i64::MAX as u128) as u64;
        let holds = !was_calibrating && wanted.abs_diff(old) <= old / 4 && !self.has_side_effects.get();
        let most = (MAX_BATCH_NS / interval).clamp(1, MAX_BATCH);
        self.begin_batch(if holds { most.min(2 * counter.batch()) } else { 1 });
        frequency.deadline.set(now.saturating_add(interval * counter.batch()));
        // The step rounds up, so that small errors are corrected too.
        let step = wanted.abs_diff(old).div_ceil(parts);
        let new = if wanted > old { old + step } else { old - step };
        let left = counter.left().saturating_add(new as i64 - old as i64).max(1);
        counter.period.set(if calibrates {
            total.saturating_add(left as u64).min(i64::MAX as u64)
        } else {
            new
        });
        counter.set_left(left);
    }
}
