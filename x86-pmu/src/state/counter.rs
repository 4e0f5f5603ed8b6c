//! The arithmetic of one counter: from its value to its event's count, and from a period to its value.
//!
//! A counter is always loaded with a negative number and overflows at zero. A period above the counter's
//! maximum takes several overflows, and an event that only counts runs with that maximum.

use crate::Event;
use crate::capabilities::Capabilities;
use crate::config::PebsConfig;
use crate::hardware::Hardware;
use crate::registers::Counter;

/// Whether `event` is due a sample, by the count that has been folded in.
#[inline]
pub fn period_has_ended(event: &Event) -> bool {
    event.period() != 0 && event.left() <= 0
}

/// One counter, and what the driver last saw in it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
pub struct CounterState {
    /// The value as last read or written: negative, until the counter overflows.
    pub value: i64,
    /// Its bit in `GLOBAL_CTRL`.
    pub bit: u64,
    /// All the counter's bits.
    pub mask: u64,
    /// The most events that one load of the counter can cover.
    pub max_period: i64,
    /// Its event select, or its bits of `FIXED_CTR_CTRL`.
    pub control: u64,
    /// How far below zero PEBS reloads it.
    pub reload: i64,
    /// During a drain, how many records it has written.
    pub records: u32,
    rdpmc: u32,
    count_msr: u32,
    pub select_msr: u32,
}

impl CounterState {
    /// A counter that has just been cleared.
    pub fn new(found: &Capabilities, counter: Counter) -> Self {
        let addresses = found.addresses(counter);
        Self {
            bit: counter.bit(),
            mask: (1 << found.width(counter)) - 1,
            max_period: found.max_period(counter),
            rdpmc: counter.rdpmc_index(),
            count_msr: addresses.count,
            select_msr: addresses.select,
            ..Self::default()
        }
    }

    /// Stands for a byte of the metrics register. Loading, publishing and enabling it do nothing, so that a commit
    /// need not ask each event whether it is a metric.
    pub fn inert() -> Self {
        Self { value: -1, rdpmc: u32::MAX, ..Self::default() }
    }

    /// Makes the counter count up from zero. The next event that is loaded here gets a write.
    pub fn clear(&mut self, hardware: &impl Hardware) {
        self.value = 0;
        hardware.wrmsr(self.count_msr, 0);
    }

    /// Makes it the top 16 bits of a negative number, for AMD's merge event. The next event here gets a write.
    pub fn extend_sign(&mut self, hardware: &impl Hardware) {
        self.value = 0;
        hardware.wrmsr(self.count_msr, 0xFFFF);
    }

    /// Whether it has passed zero since it was loaded.
    pub fn has_overflowed(&self, hardware: &impl Hardware) -> bool {
        hardware.rdpmc(self.rdpmc) & (self.mask / 2 + 1) == 0
    }

    /// Adds what a counter without PEBS has counted to its event.
    #[inline]
    pub fn fold(&mut self, hardware: &impl Hardware, event: &Event) {
        let events = hardware.rdpmc(self.rdpmc).wrapping_sub(self.value as u64) & self.mask;
        self.value = self.value.wrapping_add_unsigned(events);
        event.add(events);
    }

    /// Makes the counter overflow at the end of the event's period, or of as much of it as fits.
    #[inline(always)]
    pub fn load(&mut self, hardware: &impl Hardware, event: &Event) {
        let value = if event.period() != 0 {
            -event.left().max(event.config().min_period).min(self.max_period)
        } else if self.value < -(self.max_period >> 1) {
            // Any value far from overflow serves an event that only counts.
            return;
        } else {
            -self.max_period
        };
        if value != self.value {
            self.value = value;
            hardware.wrmsr(self.count_msr, value as u64 & self.mask);
        }
    }

    /// Tells the core how `rdpmc` gives the count of `event`, which has no PEBS.
    #[inline]
    pub fn publish(&self, event: &Event) {
        event.loaded(self.rdpmc.wrapping_add(1), self.value);
    }

    /// Chooses how far below zero PEBS is to reload it, which is `most` at most, and tells the core that `rdpmc` is
    /// of no use. Returns how many of its records may wait for one interrupt.
    #[inline]
    pub fn begin_reloading(&mut self, event: &Event, wanted: &PebsConfig, most: i64) -> u32 {
        let period = event.period() as i64;
        let may_wait = wanted.large && (event.config().min_period..=most).contains(&period);
        let batch = if may_wait { event.batch().try_into().unwrap_or(u32::MAX) } else { 1 };
        // A period that may change with the next record must wait for the driver, so the counter is parked far from
        // overflow.
        self.reload = if wanted.is_fixed || batch > 1 { period } else { most };
        event.loaded(0, self.value);
        batch
    }

    /// Adds what a PEBS counter has counted to its event. It has been reloaded once for each record.
    ///
    /// A counter that finds no room for its record is not reloaded, and runs on from zero. Then it needs
    /// loading again, and this returns how many samples it missed.
    #[inline]
    pub fn fold_reloading(&mut self, hardware: &impl Hardware, event: &Event, full: bool) -> Option<u64> {
        let sign = self.mask / 2 + 1;
        let value = (hardware.rdpmc(self.rdpmc) ^ sign).wrapping_sub(sign) as i64;
        let advance = value - core::mem::replace(&mut self.value, value);
        let mut periods = i64::from(self.records);
        if periods == 0 && advance < 0 {
            core::hint::cold_path();
            // It was reloaded for a record that could not be read.
            periods = 1;
        }
        event.add(periods.wrapping_mul(self.reload).wrapping_add(advance).max(0) as u64);
        let (period, mut missed) = (event.period(), None);
        if value >= 0 && (full || value > self.reload) && (advance != 0 || periods != 0) {
            core::hint::cold_path();
            periods += *missed.insert((value as u64).div_ceil(period.max(1))) as i64;
        }
        event.extend((periods as u64).wrapping_mul(period));
        missed
    }
}
