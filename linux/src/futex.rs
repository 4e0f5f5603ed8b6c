//! Futexes.
//!
//! A run has one list of sleepers in order of arrival, which its limit on threads keeps short. A sleeper
//! checks its word and joins the list under the lock that wakers take, and has been woken once it is no
//! longer on the list.

use alloc::vec::Vec;
use core::task::{Poll, Waker};

use linux_raw_sys::general::*;
use spin::Mutex;

use crate::{clock::REAL_OFFSET, errno::*, thread::Call};

/// How far a list of robust futexes is followed, in case it is a loop.
const ROBUST_LIST: usize = 2048;

/// A futex's memory and its place there.
type Key = (usize, u64);

/// Taken before an address space's lock.
#[derive(Default)]
pub struct Futexes(Mutex<Vec<Sleeper>>);

struct Sleeper {
    tid: u32,
    key: Key,
    bits: u32,
    waker: Waker,
}

fn wake(sleepers: &mut Vec<Sleeper>, key: Key, bits: u32, most: u32) -> u64 {
    let chosen = sleepers.extract_if(.., |sleeper| sleeper.key == key && sleeper.bits & bits != 0);
    chosen.take(most as usize).map(|sleeper| sleeper.waker.wake()).count() as u64
}

impl Call<'_> {
    pub fn futex(&mut self, address: u64, operation: u32, value: u32, extra: [u64; 3]) -> Result<u64> {
        let [timeout, other, third] = extra;
        let (key, clock, bits) = (self.futex_key(address)?, &self.run().clock, third as u32);
        let sleepers = &self.run().futexes.0;
        match operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) {
            FUTEX_WAIT => {
                let deadline = self.read_timeout(timeout)?.map(|span| clock.after(span));
                self.sleep_on(address, key, value, u32::MAX, deadline)
            }
            FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if bits == 0 => Err(EINVAL),
            FUTEX_WAIT_BITSET => {
                let offset = if operation & FUTEX_CLOCK_REALTIME != 0 { REAL_OFFSET } else { 0 };
                let deadline = self.read_timeout(timeout)?.map(|time| time.saturating_sub(offset));
                self.sleep_on(address, key, value, bits, deadline)
            }
            FUTEX_WAKE => Ok(wake(&mut sleepers.lock(), key, u32::MAX, value.max(1))),
            FUTEX_WAKE_BITSET => Ok(wake(&mut sleepers.lock(), key, bits, value.max(1))),
            kind @ (FUTEX_REQUEUE | FUTEX_CMP_REQUEUE) => {
                let (other, mut sleepers) = (self.futex_key(other)?, sleepers.lock());
                require(kind == FUTEX_REQUEUE || self.read::<u32>(address)? == third as u32, EAGAIN)?;
                let woken = wake(&mut sleepers, key, u32::MAX, value);
                let moving =
                    sleepers.iter_mut().filter(|sleeper| sleeper.key == key).take(timeout as u32 as usize);
                Ok(woken + moving.map(|sleeper| sleeper.key = other).count() as u64)
            }
            _ => Err(ENOSYS),
        }
    }

    pub fn wake_futex(&self, address: u64, most: u32) -> Result<u64> {
        let key = self.futex_key(address)?;
        Ok(wake(&mut self.run().futexes.0.lock(), key, u32::MAX, most))
    }

    /// Marks the robust mutexes that this thread holds as having a dead owner.
    pub fn release_robust_futexes(&self) -> Result<()> {
        let head = self.own.robust_list;
        let Some([mut entry, offset, pending]) = self.read_optional::<[u64; 3]>(head)? else { return Ok(()) };
        let release = |entry: u64| {
            let address = (entry & !1).wrapping_add(offset);
            if self.read::<u32>(address)? & FUTEX_TID_MASK == self.own.tid {
                // Others can only add the waiters bit meanwhile, so setting it loses nothing.
                self.write(address, &(FUTEX_WAITERS | FUTEX_OWNER_DIED))?;
                self.wake_futex(address, 1)?;
            }
            Ok(())
        };
        for _ in 0..ROBUST_LIST {
            if entry == head {
                break;
            }
            let next = self.read(entry & !1)?;
            release(entry)?;
            entry = next;
        }
        if pending == 0 { Ok(()) } else { release(pending) }
    }

    fn futex_key(&self, address: u64) -> Result<Key> {
        require(address.is_multiple_of(4), EINVAL)?;
        self.own.space.identify(address).map_err(|_| EFAULT)
    }

    fn sleep_on(
        &mut self,
        address: u64,
        key: Key,
        expected: u32,
        bits: u32,
        deadline: Option<u64>,
    ) -> Result<u64> {
        let (list, tid) = (&self.run().futexes.0, self.own.tid);
        let mut sleepers = list.lock();
        require(self.read::<u32>(address)? == expected, EAGAIN)?;
        sleepers.push(Sleeper { tid, key, bits, waker: self.current.waker() });
        drop(sleepers);
        let listed = |_: &Waker| list.lock().iter().any(|sleeper| sleeper.tid == tid);
        let waited = self.wait(deadline, |waker| if listed(waker) { Poll::Pending } else { Poll::Ready(0) });
        // A wake-up that came together with a signal or the deadline was meant for someone, so it counts.
        if waited.is_err() && list.lock().extract_if(.., |sleeper| sleeper.tid == tid).count() == 0 {
            return Ok(0);
        }
        waited.map_err(
            |errno| if errno == RESTART && deadline.is_some() { RESTART_UNLESS_HANDLED } else { errno },
        )
    }
}
