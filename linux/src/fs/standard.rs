//! A standard stream as programs see it.
//!
//! The console's streams cannot be asked whether input is there, so `poll` reads ahead and the bytes wait
//! here. Output always counts as ready.

use alloc::{sync::Arc, vec, vec::Vec};
use core::task::{Poll, Waker};

use linux_raw_sys::general::{POLLHUP, POLLIN, POLLOUT};
use spin::Mutex;

use super::Readiness;
use crate::Stream;

pub struct Standard {
    pub stream: Arc<dyn Stream>,
    /// What was read ahead, and how many reads have brought something.
    ahead: Mutex<(Vec<u8>, u64)>,
}

impl Standard {
    pub fn new(stream: Arc<dyn Stream>) -> Standard {
        Standard { stream, ahead: Mutex::default() }
    }

    pub fn read(&self, buffer: &mut [u8], waker: &Waker) -> Poll<usize> {
        let (ahead, _) = &mut *self.ahead.lock();
        if ahead.is_empty() {
            return self.stream.read(buffer, waker);
        }
        let length = ahead.len().min(buffer.len());
        buffer[..length].copy_from_slice(ahead.drain(..length).as_slice());
        Poll::Ready(length)
    }

    pub fn poll(&self, reading: bool, waker: &Waker) -> Readiness {
        let (ahead, reads) = &mut *self.ahead.lock();
        let mut events = if reading { POLLIN } else { POLLOUT };
        if reading && ahead.is_empty() {
            let mut bytes = vec![0; 4096];
            match self.stream.read(&mut bytes, waker) {
                Poll::Ready(0) => return Readiness { events: POLLIN | POLLHUP, changes: u64::MAX },
                Poll::Ready(length) => {
                    bytes.truncate(length);
                    (*ahead, *reads) = (bytes, *reads + 1);
                }
                Poll::Pending => events = 0,
            }
        }
        Readiness { events, changes: *reads }
    }
}
