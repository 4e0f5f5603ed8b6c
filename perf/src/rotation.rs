//! Whose turn it is, when flexible groups do not all fit.
//!
//! Those that have had the fewest turns go first, so equal groups' shares differ by one slice at most.
//! Among those the order is random. A fixed order would show a group the same phase every time, of any
//! workload that repeats in step with the rotation. The seed is fixed, so a repeatable machine repeats.

use alloc::sync::Arc;

use crate::{event::Event, pmu::Pmu};

/// How far ahead of the last a group is remembered to be. One with a counter to itself is always ahead.
const MAX_LEAD: u64 = 8;

/// How a group fared when counters were given out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Seat {
    /// It is off, or belongs on another CPU.
    Absent,
    /// It does not fit even when it goes first, so no rotation can help it.
    Blocked,
    /// It needs no counter.
    Unneeded,
    Waiting,
    Taken,
}

impl Seat {
    #[inline(always)]
    pub fn runs(self) -> bool {
        matches!(self, Self::Unneeded | Self::Taken)
    }
}

/// Ends a time slice, and orders `leaders` for the next. This takes time in step with their number.
pub(crate) fn rotate<M: Pmu>(leaders: &mut [Arc<Event<M>>], random: &mut u64) {
    let mut fewest = MAX_LEAD;
    for index in 0..leaders.len() {
        let (seat, turns) = (leaders[index].seat.get(), &leaders[index].turns);
        if seat == Seat::Taken as u64 {
            turns.set((turns.get() + 1).min(MAX_LEAD));
        }
        if seat >= Seat::Waiting as u64 {
            fewest = fewest.min(turns.get());
        }
        // Knuth's generator, and Fisher and Yates's shuffle.
        *random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        leaders.swap(index, (((*random >> 32) * (index as u64 + 1)) >> 32) as usize);
    }
    // Blocked groups go first of all, where it shows whether they still are.
    let mut rest = move_to_front(leaders, |leader| {
        leader.turns.set(leader.turns.get().saturating_sub(fewest));
        leader.seat.get() == Seat::Blocked as u64
    });
    for turns in 0..MAX_LEAD {
        if rest.len() > 1 {
            rest = move_to_front(rest, |leader| leader.turns.get() == turns);
        }
    }
}

/// Moves the chosen items to the front, and returns the others.
#[inline(always)]
fn move_to_front<T>(items: &mut [T], chosen: impl Fn(&T) -> bool) -> &mut [T] {
    let mut front = 0;
    for index in 0..items.len() {
        if chosen(&items[index]) {
            items.swap(front, index);
            front += 1;
        }
    }
    &mut items[front..]
}
