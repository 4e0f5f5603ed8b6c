//! Choosing which groups get a PMU's counters.
//!
//! Groups are tried in the order CPU-pinned, task-pinned, CPU-flexible, task-flexible. One that does not fit
//! is skipped, so it holds up nobody behind it.

use alloc::sync::Arc;
use core::hint::cold_path;

use super::{assignment::Assignment, multiplex::GroupState};
use crate::event::context::{ContextGuard, GroupQueue, Slots};
use crate::event::{Event, State};
use crate::pmu::{Pmu, kind::TypedPmu};
use crate::{abi::AttrFlags, platform::Platform, sync::OnCpu};

/// After this many groups of a queue have not fitted, the rest wait for the next rotation, which tries them
/// all. So opening, closing and switching an event cost no more in a long queue.
pub(super) const MAX_MISSES: usize = 64;

/// Fills `assignment`, which has no events, from a CPU's context and a task's, and starts and stops their
/// groups. Returns whether the CPU's running groups may have changed.
#[inline(always)]
pub(super) fn choose<P: Platform, M: Pmu>(
    pmu: &TypedPmu<M>,
    slot: usize,
    assignment: &mut Assignment<M>,
    on: &OnCpu,
    [own, task]: [&mut ContextGuard; 2],
    now: u64,
) -> bool {
    let mut pass = |context: &ContextGuard, queue: &GroupQueue| match queue.leaders.is_empty() {
        true => Outcome::default(),
        false => try_queue::<P, M>(pmu, assignment, on, context, queue, now),
    };
    let (of_cpu, of_task) = (&own.pmus[slot], &task.pmus[slot]);
    let (own_pinned, task_pinned) = (pass(own, &of_cpu.pinned), pass(task, &of_task.pinned));
    let (own_flexible, task_flexible) = (pass(own, &of_cpu.flexible), pass(task, &of_task.flexible));
    if own_pinned.waiting || task_pinned.waiting {
        cold_path();
        own.drop_failed::<P>(on, now);
        task.drop_failed::<P>(on, now);
    }
    if own_flexible.waiting || task_flexible.waiting {
        super::multiplex::close_up(own, slot);
        super::multiplex::close_up(task, slot);
    }
    if own_flexible.waiting || task_flexible.waiting || task.multiplexed != [0; 2] {
        for (slots, waiting) in task.multiplexed.iter_mut().zip([own_flexible.waiting, task_flexible.waiting])
        {
            *slots = *slots & !(1 << slot) | Slots::from(waiting) << slot;
        }
    }
    own_pinned.changed || own_flexible.changed
}

/// What a pass over one queue has done.
#[derive(Default)]
struct Outcome {
    /// Whether any group has started or stopped.
    changed: bool,
    /// Whether any waits for another of the queue. A pinned group that would wait goes to the error state.
    waiting: bool,
}

#[inline(never)]
fn try_queue<P: Platform, M: Pmu>(
    pmu: &TypedPmu<M>,
    assignment: &mut Assignment<M>,
    on: &OnCpu,
    context: &ContextGuard,
    queue: &GroupQueue,
    now: u64,
) -> Outcome {
    let tried = place_groups(pmu, assignment, on, queue);
    let Outcome { changed, waiting } = act_on_states::<P>(on, context, &queue.leaders[..tried], now);
    Outcome { changed, waiting: waiting || tried < queue.leaders.len() }
}

/// Gives the groups of a queue their [`GroupState`]s, and returns how many it has tried.
#[inline(never)]
fn place_groups<M: Pmu>(
    pmu: &TypedPmu<M>,
    assignment: &mut Assignment<M>,
    on: &OnCpu,
    queue: &GroupQueue,
) -> usize {
    let (reach, mut misses) = (queue.reach.replace(0), 0);
    for (index, leader) in queue.leaders.iter().enumerate() {
        if assignment.try_add(pmu, on, leader) {
            leader.group_state.set(GroupState::Running as u64);
            queue.reach.set(index + 1);
            continue;
        }
        misses += 1;
        if leader.attr.has(AttrFlags::PINNED) {
            cold_path();
            leader.set_state(State::Error);
            leader.group_state.set(GroupState::Waiting as u64);
            continue;
        }
        leader.group_state.set(if misses > index { GroupState::Blocked } else { GroupState::Waiting } as u64);
        if misses >= MAX_MISSES && index + 1 >= reach {
            return index + 1;
        }
    }
    queue.leaders.len()
}

/// Starts and stops groups.
#[inline(always)]
fn act_on_states<P: Platform>(
    on: &OnCpu,
    context: &ContextGuard,
    leaders: &[Arc<Event>],
    now: u64,
) -> Outcome {
    let (clock, mut outcome) = (context.context().clock.at(now), Outcome::default());
    for leader in leaders {
        let (state, ran) = (leader.group_state.get(), leader.times.running.is_going());
        if state != GroupState::Running as u64 {
            outcome.waiting |= state == GroupState::Waiting as u64;
            if ran {
                context.give_counters::<P>(on, leader, false, clock);
                outcome.changed = true;
            }
        } else if !ran {
            context.give_counters::<P>(on, leader, true, clock);
            outcome.changed = true;
        }
    }
    outcome
}
