//! `epoll`, as a remembered `poll`: every wait looks at every watched file.

use alloc::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    vec::Vec,
};
use core::task::Waker;

use linux_raw_sys::general::{
    EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLERR, EPOLLET, EPOLLHUP, EPOLLONESHOT,
};
use spin::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{File, Kind};
use crate::{errno::*, wait::Waiters};

/// `struct epoll_event`.
#[repr(C, packed)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Interest {
    events: u32,
    data: u64,
}

#[derive(Default)]
pub struct Epoll(Mutex<(BTreeMap<u32, Watch>, Waiters)>);

struct Watch {
    file: Weak<File>,
    interest: Interest,
    /// The file's count of changes when it was last reported.
    reported: Option<u64>,
}

impl Epoll {
    pub fn control(&self, operation: u32, fd: u32, file: &Arc<File>, mut interest: Interest) -> Result<()> {
        match file.node.kind {
            Kind::Pipe(_) | Kind::Socket(_) | Kind::Stream(_) | Kind::Counter(_) | Kind::Event(_) => {}
            // Sets do not nest, so a wait never recurses.
            Kind::Epoll(_) => return Err(EINVAL),
            _ => return Err(EPERM),
        }
        let (watches, waiters) = &mut *self.0.lock();
        let known = watches.get(&fd).is_some_and(|watch| watch.file.as_ptr() == Arc::as_ptr(file));
        match operation {
            EPOLL_CTL_ADD => require(!known, EEXIST)?,
            EPOLL_CTL_MOD | EPOLL_CTL_DEL => require(known, ENOENT)?,
            _ => return Err(EINVAL),
        }
        watches.remove(&fd);
        if operation != EPOLL_CTL_DEL {
            interest.events |= EPOLLERR | EPOLLHUP;
            watches.insert(fd, Watch { file: Arc::downgrade(file), interest, reported: None });
        }
        waiters.wake();
        Ok(())
    }

    /// Up to `most` events. With `take` they count as reported.
    pub fn ready(&self, most: usize, take: bool, waker: &Waker) -> Vec<Interest> {
        let (watches, waiters) = &mut *self.0.lock();
        waiters.enrol(waker);
        let mut ready = Vec::new();
        watches.retain(|_, watch| {
            let Some(file) = watch.file.upgrade() else { return false };
            let (now, wanted) = (file.poll(waker), watch.interest.events);
            let news = wanted & EPOLLET == 0 || watch.reported != Some(now.changes);
            if ready.len() < most && news && now.events & wanted != 0 {
                ready.push(Interest { events: now.events & wanted, data: watch.interest.data });
                if take {
                    watch.reported = Some(now.changes);
                    watch.interest.events = if wanted & EPOLLONESHOT == 0 { wanted } else { 0 };
                }
            }
            true
        });
        ready
    }
}
