//! What an address space holds for each page that is in use.
//!
//! Neighbouring pages share a group, so that most faults only fill a slot, and search a tree that is much smaller
//! than one of pages.

use alloc::{boxed::Box, collections::BTreeMap, collections::btree_map::Entry};
use core::ops::Range;

use super::PAGE;

const SLOTS: usize = 64;
/// The addresses that one group covers.
const SPAN: u64 = SLOTS as u64 * PAGE;
/// A generous figure for the heap that a group of pointers takes, with its place in the tree.
pub const GROUP_BYTES: u64 = 640;

/// A map whose keys are the addresses of pages. No group is empty.
#[derive(Clone)]
pub struct Resident<T> {
    groups: BTreeMap<u64, Box<[Option<T>; SLOTS]>>,
    len: u64,
}

impl<T> Default for Resident<T> {
    fn default() -> Self {
        Self { groups: BTreeMap::new(), len: 0 }
    }
}

impl<T> Resident<T> {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// At most how much heap the pages of a range of this `length` take.
    pub fn heap_bytes(&self, length: u64) -> u64 {
        (self.groups.len() as u64).min(length / SPAN + 2) * GROUP_BYTES
    }

    /// What `page` has, which `make` gives if that is nothing yet.
    #[inline]
    pub fn get_or_make<E>(&mut self, page: u64, make: impl FnOnce() -> Result<T, E>) -> Result<&mut T, E> {
        let (entry, index) = (self.groups.entry(page / SPAN), (page / PAGE) as usize % SLOTS);
        let is_there = matches!(&entry, Entry::Occupied(group) if group.get()[index].is_some());
        let made = if is_there { None } else { Some(make()?) };
        let slot = &mut entry.or_insert_with(|| Box::new([const { None }; SLOTS]))[index];
        self.len += u64::from(!is_there);
        Ok(match made {
            Some(value) => slot.insert(value),
            None => slot.as_mut().expect("it was there"),
        })
    }

    /// Adds a page that has nothing yet.
    pub fn insert(&mut self, page: u64, value: T) {
        let Ok(_) = self.get_or_make(page, || Ok::<T, core::convert::Infallible>(value));
    }

    /// Takes out the pages of `range`, and hands each to `each`.
    pub fn remove(&mut self, range: Range<u64>, mut each: impl FnMut(u64, T)) {
        let emptied =
            self.groups.extract_if(range.start / SPAN..range.end.div_ceil(SPAN), |number, group| {
                let start = number * SPAN;
                for page in (range.start.max(start)..range.end.min(start + SPAN)).step_by(PAGE as usize) {
                    if let Some(value) = group[(page / PAGE) as usize % SLOTS].take() {
                        self.len -= 1;
                        each(page, value);
                    }
                }
                group.iter().all(Option::is_none)
            });
        emptied.for_each(drop);
    }

    /// Moves the pages of `range` so that it starts at `to`, where there are none. They may then take twice the heap.
    pub fn shift(&mut self, range: Range<u64>, to: u64) {
        let (mut moved, from, length) = (Self::default(), range.start, range.end - range.start);
        self.remove(range, |page, value| moved.insert(page - from + to, value));
        moved.remove(to..to + length, |page, value| self.insert(page, value));
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    #[test]
    fn it_agrees_with_a_tree_of_pages_and_keeps_no_empty_group() {
        let (mut resident, mut model) = (Resident::default(), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..5000 {
            let (start, to) = (PAGE * random.u64(..400), PAGE * random.u64(..400));
            let range = start..start + PAGE * random.u64(..150);
            let target = to..to + (range.end - start);
            match random.u8(..20) {
                0 => {
                    let mut taken = Vec::new();
                    resident.remove(range.clone(), |page, value| taken.push((page, value)));
                    assert_eq!(taken, Vec::from_iter(model.extract_if(range, |_, _| true)));
                }
                1 if model.range(target).next().is_none() => {
                    resident.shift(range.clone(), to);
                    let moved = Vec::from_iter(model.extract_if(range, |_, _| true));
                    model.extend(moved.into_iter().map(|(page, value)| (page - start + to, value)));
                }
                2..10 => assert_eq!(resident.get_or_make(start, || Err(())).ok(), model.get_mut(&start)),
                _ => assert_eq!(
                    resident.get_or_make(start, || Ok::<_, ()>(step)),
                    Ok(model.entry(start).or_insert(step))
                ),
            }
            assert_eq!(resident.len(), model.len() as u64);
            assert!(resident.groups.values().all(|group| group.iter().any(Option::is_some)));
        }
    }
}
