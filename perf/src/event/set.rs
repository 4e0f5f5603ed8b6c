//! Ordered sets of events. Room is reserved when an event is made, so that later changes cannot fail.

use alloc::{sync::Arc, vec::Vec};
use core::ops::Deref;

use super::Event;
use crate::{ErrorKind::NoMemory, Result};

/// Events in the order of their opening, or with `RANKED` in the order of their [ranks](Event::rank).
#[derive(Default)]
pub(crate) struct EventSet<const RANKED: bool = false>(Vec<Arc<Event>>);

/// Makes room for `total` items.
pub(crate) fn reserve<T>(items: &mut Vec<T>, total: usize) -> Result<()> {
    NoMemory
        .when(items.try_reserve(total.saturating_sub(items.len())).is_err(), "there is no memory for events")
}

impl<const RANKED: bool> EventSet<RANKED> {
    pub fn reserve(&mut self, total: usize) -> Result<()> {
        reserve(&mut self.0, total)
    }

    /// Puts `event` in or takes it out, and says whether it was in before.
    #[inline(always)]
    pub fn set(&mut self, event: &Event, wanted: bool) -> bool {
        let key = |event: &Event| if RANKED { event.rank.get() } else { event.stream_id };
        let found = self.0.binary_search_by_key(&key(event), |other| key(other));
        match found {
            Err(index) if wanted && index == self.0.len() => self.0.push(event.share()),
            Err(index) if wanted => self.0.insert(index, event.share()),
            Ok(index) if !wanted && index + 1 == self.0.len() => drop(self.0.pop()),
            Ok(index) if !wanted => drop(self.0.remove(index)),
            _ => {}
        }
        found.is_ok()
    }
}

impl EventSet<true> {
    /// Moves the `chosen` events to the end, in their order, with new ranks from `ranks`.
    pub fn send_back(&mut self, ranks: &mut u64, chosen: impl Fn(&Event) -> bool) {
        give_ranks(move_to_back(&mut self.0, |event| chosen(event)), ranks);
    }

    /// Lets `shuffle` change the order, and gives out new ranks from `ranks`.
    pub fn reorder(&mut self, ranks: &mut u64, shuffle: impl FnOnce(&mut [Arc<Event>])) {
        shuffle(&mut self.0);
        give_ranks(&self.0, ranks);
    }
}

/// Moves the chosen items to the end, and returns them. Both lots keep their order.
fn move_to_back<T>(items: &mut [T], chosen: impl Fn(&T) -> bool) -> &[T] {
    // The last unbroken run of them goes first. It is usually the only one.
    let (mut end, mut unseen) = (items.len(), items.len());
    while let Some(last) = items[..unseen].iter().rposition(&chosen) {
        unseen = items[..last].iter().rposition(|item| !chosen(item)).map_or(0, |other| other + 1);
        items[unseen..end].rotate_left(last + 1 - unseen);
        end -= last + 1 - unseen;
    }
    &items[end..]
}

fn give_ranks(events: &[Arc<Event>], ranks: &mut u64) {
    events.iter().zip(*ranks..).for_each(|(event, rank)| event.rank.set(rank));
    *ranks += events.len() as u64;
}

impl<const RANKED: bool> Deref for EventSet<RANKED> {
    type Target = [Arc<Event>];

    fn deref(&self) -> &[Arc<Event>] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_to_the_back_is_a_stable_partition() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut items = Vec::from_iter((0..random.usize(..24)).map(|place| (place, random.bool())));
            let (chosen, others): (Vec<_>, Vec<_>) = items.iter().copied().partition(|item| item.1);
            assert_eq!(move_to_back(&mut items, |item| item.1), chosen);
            assert_eq!(items, [others, chosen].concat());
        }
    }
}
