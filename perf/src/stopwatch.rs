//! Time that is derived, never stored.
//!
//! A context's clock is a stopwatch on the system clock, and an event's two times are stopwatches on its
//! context's clock. Stopping the context therefore stops all its events, on a counter or not, without
//! touching them: there is no copy of the time that could go stale.

use crate::word::Word;

/// Time that passes, while it is going, at the rate of another clock.
///
/// Bit 0 says whether it is going. The rest is its value, less that clock's if so. Being one word, it
/// cannot be seen half changed.
#[derive(Debug, Default)]
pub(crate) struct Stopwatch(Word);

impl Stopwatch {
    #[inline(always)]
    pub fn is_going(&self) -> bool {
        self.0.get() & 1 != 0
    }

    /// Its value when the driving clock reads `now`.
    #[inline(always)]
    pub fn at(&self, now: u64) -> u64 {
        let word = self.0.get();
        (if word & 1 != 0 { now } else { 0 }).wrapping_add_signed(word as i64 >> 1)
    }

    /// Starts or stops it, and says whether that was a change.
    #[inline(always)]
    pub fn set_going(&self, going: bool, now: u64) -> bool {
        let changed = going != self.is_going();
        if changed {
            let start = 1u64.wrapping_sub(now << 1);
            self.0.add(if going { start } else { start.wrapping_neg() });
        }
        changed
    }
}
