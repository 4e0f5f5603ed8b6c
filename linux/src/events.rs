//! `perf_event_open` and its descriptor, over the perf core.

use alloc::{boxed::Box, sync::Arc, vec, vec::Vec};
use core::{
    ptr::NonNull,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    task::Waker,
};

use linux_raw_sys::general::*;
use perf::{
    Mapping, Overflowed, Scope, Settings, Target,
    abi::{Attr, ioctl},
};
use spin::Mutex;

use crate::{
    errno::*,
    fs::{Kind, Readiness, when},
    heap,
    memory::{Backing, Foreign, PAGE},
    signal::{self, Info},
    thread::Call,
};

/// What an event is called where a file has a path.
pub const LABEL: &str = "anon_inode:[perf_event]";

/// The flags of `perf_event_open`.
const FD_NO_GROUP: u64 = 1;
const FD_OUTPUT: u64 = 2;
const FD_CLOEXEC: u64 = 8;

/// What an event's descriptor stands for.
pub struct Event {
    core: Arc<dyn perf::Event>,
    route: Mutex<Route>,
    /// How often it has been found readable.
    wakeups: AtomicU64,
}

/// Where `fcntl` has sent an event's overflow signals.
#[derive(Clone, Copy, Default)]
struct Route {
    /// `F_OWNER_TID` or `F_OWNER_PID`, and the id.
    owner: [u32; 2],
    /// Zero for a plain SIGIO.
    signal: u32,
}

/// Overflows whose signals are yet to be queued.
pub struct Overflows {
    route: Route,
    fd: u32,
    /// Those to report as `POLL_IN`, and as `POLL_HUP`.
    due: [AtomicU32; 2],
}

impl From<perf::Error> for Errno {
    fn from(error: perf::Error) -> Errno {
        Errno(error.errno() as u16)
    }
}

impl Event {
    /// Reads into `words`, up to `most` bytes, and returns those. It never waits.
    #[inline(always)]
    pub fn read<'a>(&self, words: &'a mut Vec<u64>, most: u64) -> Result<&'a [u64]> {
        let room = (most as usize / 8).min(Settings::MAX_READ_WORDS);
        if words.len() < room {
            core::hint::cold_path();
            heap::reserve(words, room)?;
            words.resize(room, 0);
        }
        let words = &mut words[..room];
        let length = self.core.read(words)?;
        Ok(&words[..length])
    }

    pub fn poll(&self, waker: &Waker) -> Readiness {
        let now = self.core.poll(Some(waker));
        let added = u64::from(now.readable);
        let changes = 2 * (self.wakeups.fetch_add(added, Relaxed) + added) + u64::from(now.hung_up);
        Readiness { events: when(now.readable, POLLIN) | when(now.hung_up, POLLHUP), changes }
    }

    /// The user page and ring behind a mapping of `length` bytes.
    pub fn map(&self, length: u64, writable: bool) -> Result<Backing> {
        Ok(Backing::Foreign(Arc::new(self.core.clone().map((length / PAGE - 1) as usize, !writable)?)))
    }
}

// SAFETY: a ring's block is made to be shown to programs, and the mapping keeps it alive.
#[allow(unsafe_code)]
unsafe impl Foreign for Mapping {
    fn page(&self, index: u64) -> Option<(NonNull<u8>, bool)> {
        let block = self.memory();
        let page = block.cast::<u8>().as_ptr().wrapping_add((index * PAGE) as usize);
        NonNull::new(page).filter(|_| index < block.len() as u64 / PAGE).map(|page| (page, index == 0))
    }
}

impl Overflows {
    pub fn drain(&self, mut send: impl FnMut(Option<u32>, Info)) {
        let Route { owner: [kind, id], signal } = self.route;
        let reports = [(POLL_IN, POLLIN | POLLRDNORM), (POLL_HUP, POLLHUP | POLLERR)];
        for (due, (code, band)) in self.due.iter().zip(reports) {
            let info = match signal {
                0 => Info::new(SIGIO, SI_KERNEL as i32, [0, 0]),
                _ => Info::new(signal, code as i32, [band.into(), self.fd.into()]),
            };
            for _ in 0..due.swap(0, Relaxed).min(crate::limits::SIGNALS as u32) {
                send((kind == F_OWNER_TID).then_some(id), info);
            }
        }
    }
}

impl Call<'_> {
    pub fn perf_event_open(
        &mut self,
        address: u64,
        pid: i32,
        cpu: i32,
        group: i32,
        flags: u64,
    ) -> Result<u64> {
        require(flags & !(FD_NO_GROUP | FD_OUTPUT | FD_CLOEXEC) == 0, EINVAL)?;
        let attr = self.read_attr(address)?;
        let other = (group != -1).then(|| self.event(group as u32)).transpose()?;
        let task = match pid {
            -1 => None,
            0 => Some(self.own.task.clone()),
            _ => Some(self.run().owner(pid as u32)?.state.lock().member(pid as u32)?.task.clone()),
        };
        let target = match (&task, cpu) {
            (Some(task), -1) => Target::Task(task),
            (Some(task), 0..) => Target::TaskOnCpu(task, cpu as u32),
            (None, 0..) => Target::Cpu(cpu as u32),
            _ => return Err(EINVAL),
        };
        self.afford()?;
        let leader = other.as_deref().filter(|_| flags & FD_NO_GROUP == 0);
        let core = self.run().linux.perf.open(&attr, target, leader)?;
        // All clocks but the raw one start afresh in each run. The event has no ring yet, and so no records.
        if let Some(lead) = attr.clock().and_then(|id| self.run().clock.lead(id)) {
            core.set_clock_offset(lead)?;
        }
        if flags & FD_OUTPUT != 0 && other.is_some() {
            core.set_output(other.as_deref())?;
        }
        heap::push_weak(&mut self.own.opened, &core)?;
        let event = Kind::Event(Event { core, route: Mutex::default(), wakeups: AtomicU64::new(0) });
        self.open_unnamed(event, LABEL, O_RDWR | when(flags & FD_CLOEXEC != 0, O_CLOEXEC))
    }

    #[inline(always)]
    pub fn event_ioctl(&self, event: &Event, request: u32, argument: u64) -> Result<u64> {
        let scope = if argument as u32 & ioctl::FLAG_GROUP != 0 { Scope::Group } else { Scope::Event };
        match request {
            ioctl::ENABLE => event.core.enable(scope),
            ioctl::DISABLE => event.core.disable(scope),
            ioctl::RESET => event.core.reset(scope),
            ioctl::REFRESH => event.core.refresh(argument as u32)?,
            ioctl::PERIOD => event.core.set_period(self.read(argument)?)?,
            ioctl::ID => self.write(argument, &event.core.id())?,
            ioctl::PAUSE_OUTPUT => event.core.pause_output(argument != 0)?,
            ioctl::SET_OUTPUT if argument as i32 == -1 => event.core.set_output(None)?,
            ioctl::SET_OUTPUT => event.core.set_output(Some(&*self.event(argument as u32)?))?,
            ioctl::MODIFY_ATTRIBUTES => self.modify_event(event, argument)?,
            _ => return Err(ENOTTY),
        }
        Ok(0)
    }

    /// The `fcntl` commands that direct signals. `enabled` says whether the file has `O_ASYNC`.
    pub fn event_fcntl(
        &self,
        event: &Event,
        fd: u32,
        command: u32,
        argument: u64,
        enabled: bool,
    ) -> Result<u64> {
        let mut route = *event.route.lock();
        match command {
            F_GETOWN => return Ok(route.owner[1].into()),
            F_GETSIG => return Ok(route.signal.into()),
            F_GETOWN_EX => return self.write(argument, &route.owner).map(|()| 0),
            F_SETOWN => route.owner = [F_OWNER_PID, argument as u32],
            F_SETOWN_EX => route.owner = self.read(argument)?,
            F_SETSIG => route.signal = argument as u32,
            _ => {}
        }
        require(route.signal <= signal::LAST && route.owner[0] <= F_OWNER_PID, EINVAL)?;
        let id = route.owner[1];
        let owner = (id != 0).then(|| self.run().owner(id)).transpose()?;
        *event.route.lock() = route;
        let handler = owner.filter(|_| enabled).and_then(|owner| {
            let mut state = owner.state.lock();
            let thread = state.members.get(&id)?.handle.clone();
            let overflows = Arc::new(Overflows { route, fd, due: Default::default() });
            Some(state.signals.add_source(&overflows, fd as u8).map(|due| {
                Box::new(move |why| {
                    overflows.due[usize::from(why == Overflowed::Limit)].fetch_add(1, Relaxed);
                    due.set(fd as u8);
                    thread.kick();
                }) as perf::SignalHandler
            }))
        });
        event.core.set_signal_handler(handler.transpose()?);
        Ok(0)
    }

    /// Queues the SIGTRAP of an event with `sigtrap`. Unlike a fault's, it can be blocked, and then says that it is late.
    #[cold]
    pub fn send_sigtrap(&self, trap: perf::Sigtrap) {
        let (mut state, tid) = (self.process.state.lock(), self.own.tid);
        let is_late = state.blocked(tid) & signal::bit(SIGTRAP) != 0;
        _ = state.send(Some(tid), Info::overflow(trap, is_late));
    }

    /// Switches every event that this thread opened.
    pub fn switch_events(&self, on: bool) {
        for event in self.own.opened.iter().filter_map(|event| event.upgrade()) {
            if on { event.enable(Scope::Event) } else { event.disable(Scope::Event) }
        }
    }

    /// One of a size that is refused gets this version's size written into it.
    fn read_attr(&self, address: u64) -> Result<Attr> {
        self.decode_attr(address).inspect_err(|&errno| {
            if errno == E2BIG {
                _ = self.write(address + 4, &Attr::SIZE);
            }
        })
    }

    #[cold]
    fn modify_event(&self, event: &Event, address: u64) -> Result<()> {
        Ok(event.core.modify(&self.read_attr(address)?)?)
    }

    fn decode_attr(&self, address: u64) -> Result<Attr> {
        let [_, size] = self.read::<[u32; 2]>(address)?;
        let mut bytes = vec![0; Attr::declared_size(size)?];
        self.read_bytes(address, &mut bytes)?;
        Ok(Attr::from_bytes(&bytes)?)
    }

    fn event(&self, fd: u32) -> Result<Arc<dyn perf::Event>> {
        match &self.file(fd)?.node.kind {
            Kind::Event(event) => Ok(event.core.clone()),
            _ => Err(EBADF),
        }
    }
}
