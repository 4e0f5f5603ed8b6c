//! How long the time slices of multiplexing are.
//!
//! A fixed slice is as long as was asked for. An *adaptive* one begins as short as the cost of a rotation allows, and
//! grows with the time for which the groups have taken turns, until it is as long as a fixed one. On the way it wanders
//! about that length, so that no workload stays in step with it.

use crate::event::context::Turns;
use crate::sample::Tunables;

/// In the mean, an adaptive slice is at least this long, and this many times as long as a rotation takes. With
/// their interrupts, rotations then take a little less of the time than Linux's do at one a millisecond.
const SHORTEST_NS: u64 = 100_000;
const SLICE_PER_ROTATION: u64 = 42;
/// To that comes one part in so many of the time for which the groups have taken turns.
const AGE_PER_SLICE: u64 = 4096;
/// It wanders by steps of one part in `WHOLE`, up to `STRAY` of them either way. Small steps keep neighbours alike, so
/// the groups of one round have equal shares of it.
const WHOLE: u64 = 64;
const STRAY: u64 = 16;

/// Knuth's generator. The seed is fixed, so a repeatable machine repeats.
pub(super) struct Random(u64);

impl Random {
    pub fn below(&mut self, end: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((self.0 >> 32) * end) >> 32
    }
}

/// What one CPU keeps between rotations.
pub(super) struct Slicer {
    pub random: Random,
    /// The parts of its mean length that a slice has now, and those that it is on its way to.
    parts: u64,
    goal: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Slice {
    pub nanoseconds: u64,
    pub wanders: bool,
}

impl Slicer {
    pub fn new(seed: u64) -> Self {
        Self { random: Random(seed), parts: WHOLE, goal: WHOLE }
    }

    /// The slice that begins at this time of the `clock` of a context with these `turns`.
    #[inline]
    pub fn next(&mut self, tunables: &Tunables, turns: &mut Turns, clock: u64) -> Slice {
        let age = clock.saturating_sub(*turns.since.get_or_insert(clock));
        let mean = (turns.cost * SLICE_PER_ROTATION).max(SHORTEST_NS) + age / AGE_PER_SLICE;
        let longest = tunables.rotation_ns.get();
        if !tunables.adaptive_slices.get() || mean / WHOLE * (WHOLE + STRAY) > longest {
            return Slice { nanoseconds: longest, wanders: false };
        }
        if self.parts == self.goal {
            self.goal = WHOLE - STRAY + self.random.below(2 * STRAY + 1);
        }
        self.parts = self.parts.wrapping_add_signed(self.goal.cmp(&self.parts) as i64);
        Slice { nanoseconds: mean * self.parts / WHOLE, wanders: true }
    }
}
