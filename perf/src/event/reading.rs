//! Counts, and how much a scaled one can be trusted.
//!
//! A multiplexed event sees some of the run's time slices. Its scaled count is a ratio estimate from
//! a sample of those slices, so the spread of their rates gives its standard error, as in any survey.
//!
//! That alone is too sure of itself when a rare phase has been missed, since the slices then all agree. So
//! the spread is taken as if one more slice had been seen, with no events in it.
//!
//! Turns in a fixed order are a systematic sample. That is usually closer than a random one, but not for a workload
//! that is nearly in step with it, and nothing in the slices shows which it is. So their spread counts for more.

use alloc::string::String;
use core::ops::AddAssign;

/// How many times a slice's spread counts if the turns were in a fixed order. With this, the interval holds about as
/// often for the workloads that are worst for that order as it does for those that are worst for a random one.
const DESIGN_EFFECT: f64 = 3.0;

/// An event's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    /// Events seen, unscaled.
    pub count: u64,
    /// Nanoseconds for which it was switched on.
    pub enabled: u64,
    /// Nanoseconds for which it was counting.
    pub running: u64,
    /// Samples that were dropped.
    pub lost: u64,
    /// Its time slices.
    pub slices: Slices,
}

/// One thread's part of an inherited event.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TaskReading {
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// The thread's last name.
    pub name: String,
    /// Its totals.
    pub reading: Reading,
}

/// Sums over the time slices in which an event counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slices {
    number: u64,
    /// How many of them came in a fixed order.
    in_order: u64,
    count: u64,
    time: u64,
    count_count: u128,
    count_time: u128,
    time_time: u128,
}

/// A range that holds the true count with 95% confidence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    /// Never below what was actually counted.
    pub low: u64,
    /// The upper end.
    pub high: u64,
}

impl Slices {
    /// Adds a slice of `time` nanoseconds that saw `count` events.
    pub fn push(&mut self, count: u64, time: u64) {
        let product = |a, b| u128::from(a) * u128::from(b);
        *self += Self {
            number: 1,
            in_order: 0,
            count,
            time,
            count_count: product(count, count),
            count_time: product(count, time),
            time_time: product(time, time),
        };
    }

    /// How many slices there were.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The variance of the mean rate in events per nanosecond, were the run endless.
    fn rate_variance(&self) -> f64 {
        let (n, time) = (self.number as f64, self.time as f64);
        let rate = self.count as f64 / time;
        let residuals = self.count_count as f64 - 2.0 * rate * self.count_time as f64
            + rate * rate * self.time_time as f64;
        let one_empty_slice = (self.count as f64 / n) * (self.count as f64 / n);
        let weight = 1.0 + (DESIGN_EFFECT - 1.0) * self.in_order as f64 / n;
        (weight * residuals.max(0.0) + one_empty_slice) * n / (n - 1.0) / (time * time)
    }
}

/// An event's time slices so far, and where the current one began.
#[derive(Clone, Copy, Default)]
pub(super) struct SliceLog {
    pub slices: Slices,
    total: u64,
    running: u64,
}

impl SliceLog {
    pub fn cut(&mut self, total: u64, running: u64, in_order: bool) {
        if running > self.running {
            self.slices.push(total.wrapping_sub(self.total), running - self.running);
            self.slices.in_order += u64::from(in_order);
            (self.total, self.running) = (total, running);
        }
    }

    pub fn restart(&mut self, total: u64, running: u64) {
        *self = Self { slices: Slices::default(), total, running };
    }
}

impl AddAssign for Slices {
    fn add_assign(&mut self, other: Self) {
        self.number = self.number.wrapping_add(other.number);
        self.in_order = self.in_order.wrapping_add(other.in_order);
        self.count = self.count.wrapping_add(other.count);
        self.time = self.time.wrapping_add(other.time);
        self.count_count = self.count_count.wrapping_add(other.count_count);
        self.count_time = self.count_time.wrapping_add(other.count_time);
        self.time_time = self.time_time.wrapping_add(other.time_time);
    }
}

impl AddAssign for Reading {
    fn add_assign(&mut self, other: Self) {
        self.count = self.count.wrapping_add(other.count);
        self.enabled = self.enabled.wrapping_add(other.enabled);
        self.running = self.running.wrapping_add(other.running);
        self.lost = self.lost.wrapping_add(other.lost);
        self.slices += other.slices;
    }
}

impl Reading {
    /// What was added between an `earlier` reading of the same event and this one.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let (new, old) = (&self.slices, &earlier.slices);
        // A slice that was under way at the earlier reading is in both. The difference then holds that
        // slice's change of rate, which is near enough to its later part.
        let slices = Slices {
            number: new.number.saturating_sub(old.number),
            in_order: new.in_order.saturating_sub(old.in_order),
            count: new.count.saturating_sub(old.count),
            time: new.time.saturating_sub(old.time),
            count_count: new.count_count.saturating_sub(old.count_count),
            count_time: new.count_time.saturating_sub(old.count_time),
            time_time: new.time_time.saturating_sub(old.time_time),
        };
        Self {
            count: self.count.wrapping_sub(earlier.count),
            enabled: self.enabled.wrapping_sub(earlier.enabled),
            running: self.running.wrapping_sub(earlier.running),
            lost: self.lost.wrapping_sub(earlier.lost),
            slices,
        }
    }

    /// The count scaled up to the enabled time, or `None` if the event never ran.
    pub fn scaled(&self) -> Option<u64> {
        let scaled = (u128::from(self.count) * u128::from(self.enabled)).checked_div(self.running.into())?;
        Some(scaled.try_into().unwrap_or(u64::MAX))
    }

    /// The 95% interval round [`scaled`](Self::scaled), or `None` with fewer than two slices to judge by.
    /// An event that ran all the time has an interval of no width.
    pub fn interval(&self) -> Option<Interval> {
        let scaled = self.scaled()?;
        if self.running >= self.enabled {
            return Some(Interval { low: scaled, high: scaled });
        }
        let freedom = self.slices.number.checked_sub(1).filter(|&freedom| freedom > 0)?;
        let unseen = (self.enabled - self.running) as f64;
        let variance = self.slices.rate_variance() * self.enabled as f64 * unseen;
        let margin = (student_t(freedom) * ((variance as u128).isqrt() + 1) as f64) as u64;
        Some(Interval {
            low: scaled.saturating_sub(margin).max(self.count),
            high: scaled.saturating_add(margin),
        })
    }
}

/// The 97.5% quantile of Student's t distribution, within 0.3%.
fn student_t(freedom: u64) -> f64 {
    let n = freedom as f64;
    let few = [12.706, 4.303, 3.182, 2.776, 2.571];
    few.get(freedom as usize - 1).copied().unwrap_or(1.96 + 2.373 / n + 3.2 / (n * n))
}
