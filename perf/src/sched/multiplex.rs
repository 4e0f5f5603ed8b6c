//! Multiplexing: whose turn it is, when a PMU's flexible groups do not all fit.
//!
//! Equal groups get the same number of time slices, within one for each order. Turns in a fixed order are spread the
//! most evenly, and so give the best estimates. But they would show a group the same phase every time, of any workload
//! that repeats in step with them. So the order is fixed only while the [slices](super::slices) wander. Otherwise those
//! that have run the fewest go first, in random order.

use alloc::sync::Arc;

use super::choose::MAX_MISSES;
use super::slices::{Random, Slice, Slicer};
use crate::event::Event;
use crate::event::context::{ContextGuard, GroupQueue, Members, Slots};
use crate::sample::Tunables;

/// How far ahead of the last a group is remembered to be. One with a counter to itself is always ahead.
const MAX_LEAD: u64 = 8;

/// How a group fared when counters were given out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum GroupState {
    Waiting,
    Running,
    /// It does not fit even when it goes first, so no rotation can help it.
    Blocked,
}

/// Rotates the flexible groups of the PMUs in `slots` if the context's time slice is over, and says whether
/// it did.
pub(super) fn rotate_if_due(
    context: &mut ContextGuard,
    slots: Slots,
    tunables: &Tunables,
    slicer: &mut Slicer,
    now: u64,
) -> bool {
    let clock = context.context().clock.at(now);
    let Some(end) = context.rotate_at.take_if(|end| *end <= clock) else { return false };
    let Slice { nanoseconds: slice_ns, wanders } = slicer.next(tunables, &mut context.turns, clock);
    context.context().turns_in_order.set(wanders);
    let Members { pmus, next_rank, rotate_at, changed, .. } = &mut **context;
    // Slices keep their beat, unless that would leave the next one little time.
    *rotate_at = (clock - end < slice_ns / 2).then_some(end + slice_ns);
    *changed |= slots;
    for (slot, pmu) in pmus.iter_mut().enumerate().take((Slots::BITS - slots.leading_zeros()) as usize) {
        if slots >> slot & 1 == 0 {
            continue;
        }
        let GroupQueue { leaders, reach } = &mut pmu.flexible;
        reach.set(leaders.len());
        if wanders {
            leaders.send_back(next_rank, |leader| leader.group_state.get() == GroupState::Running as u64);
            continue;
        }
        leaders.reorder(next_rank, |leaders| rotate(leaders, &mut slicer.random));
        // A rotation tries every group, so its share of the time would otherwise grow with their number.
        if let intervals @ 2.. = leaders.len().div_ceil(MAX_MISSES) as u64 {
            *rotate_at = (*rotate_at).max(Some(clock + intervals * slice_ns));
        }
    }
    true
}

/// Moves a long queue's running groups to its front, so that a change need not go far to reach them all.
#[inline]
pub(super) fn close_up(context: &mut Members, slot: usize) {
    let queue = &mut context.pmus[slot].flexible;
    if queue.reach.get() > 2 * MAX_MISSES {
        queue.leaders.reorder(&mut context.next_rank, |leaders| {
            let waiting = move_to_front(leaders, |leader| leader.times.running.is_going()).len();
            queue.reach.set(leaders.len() - waiting);
        });
    }
}

/// Orders `leaders` at random for the next slice. This takes time in step with their number.
fn rotate(leaders: &mut [Arc<Event>], random: &mut Random) {
    let mut fewest = MAX_LEAD;
    for index in 0..leaders.len() {
        let (state, slices) = (leaders[index].group_state.get(), &leaders[index].slices_run);
        if state == GroupState::Running as u64 {
            slices.set((slices.get() + 1).min(MAX_LEAD));
        }
        if state != GroupState::Blocked as u64 {
            fewest = fewest.min(slices.get());
        }
        // Fisher and Yates's shuffle.
        leaders.swap(index, random.below(index as u64 + 1) as usize);
    }
    // Blocked groups go first of all, where it shows whether they still are.
    let mut rest = move_to_front(leaders, |leader| {
        leader.slices_run.set(leader.slices_run.get().saturating_sub(fewest));
        leader.group_state.get() == GroupState::Blocked as u64
    });
    for slices in 0..MAX_LEAD {
        if rest.len() > 1 {
            rest = move_to_front(rest, |leader| leader.slices_run.get() == slices);
        }
    }
}

/// Moves the chosen items to the front, and returns the others.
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
