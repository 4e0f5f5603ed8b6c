//! Advisory locks on ranges of a file, for `fcntl` and `flock`. The two kinds see each other.

use alloc::vec::Vec;
use core::{ops::Range, task::Waker};

use super::File;
use crate::wait::Waiters;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Process(u32),
    /// An open file, by its address.
    File(usize),
}

impl Owner {
    pub fn file(file: &File) -> Owner {
        Owner::File(core::ptr::from_ref(file).addr())
    }
}

#[derive(Clone)]
pub struct Lock {
    pub owner: Owner,
    pub range: Range<u64>,
    pub exclusive: bool,
}

#[derive(Default)]
pub struct Locks {
    held: Vec<Lock>,
    waiters: Waiters,
}

impl Lock {
    fn touches(&self, range: &Range<u64>) -> bool {
        self.range.start < range.end && range.start < self.range.end
    }
}

impl Locks {
    /// Another owner's lock that stands in the way of `wanted`.
    pub fn obstacle(&self, wanted: &Lock) -> Option<Lock> {
        let blocks = |held: &&Lock| held.owner != wanted.owner && (held.exclusive || wanted.exclusive);
        self.held.iter().filter(blocks).find(|held| held.touches(&wanted.range)).cloned()
    }

    /// Takes the lock, or has `waker` woken when it is worth trying again.
    pub fn acquire(&mut self, wanted: &Lock, waker: &Waker) -> bool {
        if self.obstacle(wanted).is_some() {
            self.waiters.enrol(waker);
            return false;
        }
        self.release(wanted.owner, &wanted.range);
        self.held.push(wanted.clone());
        true
    }

    pub fn release(&mut self, owner: Owner, range: &Range<u64>) {
        let ended: Vec<Lock> =
            self.held.extract_if(.., |held| held.owner == owner && held.touches(range)).collect();
        for lock in ended {
            let rests = [lock.range.start..range.start, range.end..lock.range.end];
            self.held.extend(
                rests.into_iter().filter(|rest| !rest.is_empty()).map(|range| Lock { range, ..lock }),
            );
            self.waiters.wake();
        }
    }
}
