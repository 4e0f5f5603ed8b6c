//! A thread's way in from the kernel, and the two things that every system call may need: the program's
//! memory, and sleep.

use alloc::{
    boxed::Box,
    string::String,
    sync::{Arc, Weak},
    vec::Vec,
};
use core::task::{Poll, Waker};

use perf::Task;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    Regs,
    errno::*,
    fs::Caller,
    inside::Follower,
    kernel::{Current, USER_END},
    limits,
    memory::{Access, Fault, PAGE, Space},
    process::{Member, Process, Run, Seat},
    signal::AltStack,
    wait::LiveWaker,
};

/// What the kernel does with a thread next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Next {
    /// Go back to ring 3 from a system call that changed only `rax`: `sysret` will do.
    Return,
    /// Go back to ring 3 with every register as given, which takes `iretq`.
    Restore,
    /// The thread has ended: drop its [`Thread`] and never return to ring 3.
    Exit,
}

/// The Linux side of one thread. The kernel owns it and passes it every trap from ring 3, with interrupts
/// on and on the thread's own stack. Dropping it frees memory and takes locks, and never sleeps.
pub struct Thread {
    own: Own,
    process: Arc<Process>,
    _live: LiveWaker,
    /// Last, so that all else is freed by the time the run is seen to be over.
    _seat: Seat,
}

/// What no other thread looks at.
pub(crate) struct Own {
    pub tid: u32,
    pub task: Task,
    pub space: Arc<Space>,
    /// It is a run's first thread, and has yet to announce its `exec`.
    pub held: bool,
    /// Where to store its id when it starts, and a zero when it ends.
    pub set_tid: u64,
    pub clear_tid: u64,
    pub robust_list: u64,
    pub alt_stack: AltStack,
    /// The signal mask to put back after a call that waited under another.
    pub saved_mask: Option<u64>,
    /// How the call that it is leaving gave up for a signal, if it did.
    pub cut_short: Option<Errno>,
    /// The signal of its last fault and the cause in words, in case it dies of it.
    pub crash: Option<(u32, String)>,
    /// The vector and error code of that fault.
    pub trap: (u8, u64),
    /// The perf events that it opened, which `prctl` switches together.
    pub opened: Vec<Weak<dyn perf::Event>>,
    /// Its place among the functions that are followed, if any are.
    pub follower: Option<Box<Follower>>,
    /// Bytes on their way between the program and a file.
    pub buffer: Vec<u8>,
    /// The same for an event's counts.
    pub read_out: Vec<u64>,
}

/// One visit of a thread to the kernel.
pub(crate) struct Call<'a> {
    pub own: &'a mut Own,
    pub process: &'a Arc<Process>,
    pub regs: &'a mut Regs,
    pub current: &'a mut dyn Current,
}

impl Thread {
    pub(crate) fn new(process: Arc<Process>, own: Own, seat: Seat) -> Thread {
        Thread { own, process, _live: LiveWaker::default(), _seat: seat }
    }

    /// Runs the system call in `regs`, whose number is still in `rax`.
    #[inline(always)]
    pub fn syscall(&mut self, regs: &mut Regs, current: &mut impl Current) -> Next {
        self.call(regs, current).syscall()
    }

    /// Handles exception `vector`. For a page fault `address` is CR2.
    pub fn exception(
        &mut self,
        regs: &mut Regs,
        current: &mut dyn Current,
        vector: u8,
        error_code: u64,
        address: u64,
    ) -> Next {
        self.call(regs, current).exception(vector, error_code, address)
    }

    /// Hears that the thread was stopped in ring 3, and may now lose its CPU.
    #[inline]
    pub fn pause(&mut self, regs: &mut Regs, current: &mut dyn Current) {
        self.call(regs, current).follow_pause();
    }

    /// Does what a kick asked for. The kernel clears its note of the kick first, and looks again afterwards.
    pub fn resume(&mut self, regs: &mut Regs, current: &mut dyn Current) -> Next {
        let mut call = self.call(regs, current);
        if core::mem::take(&mut call.own.held) {
            let name = call.member(|member| member.name.clone());
            call.run().linux.perf.exec(&call.own.task, &name);
            call.own.follower = call.run().meter.get().map(Follower::new);
            call.announce_areas();
        }
        call.end_if_overdrawn();
        let (address, tid) = (core::mem::take(&mut call.own.set_tid), call.own.tid);
        _ = call.write_optional(address, &tid);
        if let Some(cpus) = call.member(|own| core::mem::take(&mut own.must_move).then_some(own.affinity)) {
            call.current.set_affinity(&cpus);
        }
        call.deliver()
    }

    fn call<'a>(&'a mut self, regs: &'a mut Regs, current: &'a mut dyn Current) -> Call<'a> {
        Call { own: &mut self.own, process: &self.process, regs, current }
    }
}

/// Writes to the program. Returns false if some page has to be brought in first, or cannot be.
#[inline(always)]
pub(crate) fn try_write(current: &dyn Current, address: u64, from: &[u8]) -> bool {
    address <= USER_END
        && from.len() as u64 <= USER_END - address
        && current.copy_out(address, from) == from.len()
}

impl<'a> Call<'a> {
    /// The same visit, for a function that is not inlined. Only the copy then has to be in memory.
    #[inline(always)]
    pub fn lend(&mut self) -> Call<'_> {
        Call { own: self.own, process: self.process, regs: self.regs, current: self.current }
    }

    pub fn run(&self) -> &'a Arc<Run> {
        &self.process.run
    }

    pub fn caller(&self) -> Caller<'a> {
        Caller { process: self.process, tid: self.own.tid }
    }

    /// Looks at this thread's own entry in its process.
    pub fn member<T>(&self, look: impl FnOnce(&mut Member) -> T) -> T {
        look(self.process.state.lock().member(self.own.tid).expect("a running thread is a member"))
    }

    /// Checks that the heap can take one more small object of the program's.
    pub fn afford(&self) -> Result<()> {
        require(self.run().kernel.available_memory() > 0, ENOMEM)
    }

    /// A thread that may have taken from the reserve calls this before it goes back to ring 3, and before it sleeps.
    fn end_if_overdrawn(&self) {
        if self.run().kernel.is_overdrawn() {
            self.run().out_of_memory();
        }
    }

    pub fn read_bytes(&self, address: u64, to: &mut [u8]) -> Result<()> {
        self.copy(address, to.len(), Access::Read, |done| {
            self.current.copy_in(address + done as u64, &mut to[done..])
        })
    }

    #[inline(always)]
    pub fn write_bytes(&self, address: u64, from: &[u8]) -> Result<()> {
        if try_write(self.current, address, from) { Ok(()) } else { self.write_with_faults(address, from) }
    }

    #[cold]
    fn write_with_faults(&self, address: u64, from: &[u8]) -> Result<()> {
        self.copy(address, from.len(), Access::Write, |done| {
            self.current.copy_out(address + done as u64, &from[done..])
        })
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_bytes(address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub fn write<T: IntoBytes + Immutable>(&self, address: u64, value: &T) -> Result<()> {
        self.write_bytes(address, value.as_bytes())
    }

    /// Reads through a pointer that may be null.
    pub fn read_optional<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<Option<T>> {
        (address != 0).then(|| self.read(address)).transpose()
    }

    /// Writes through a pointer that may be null.
    pub fn write_optional<T: IntoBytes + Immutable>(&self, address: u64, value: &T) -> Result<()> {
        if address == 0 { Ok(()) } else { self.write(address, value) }
    }

    /// Reads a string up to its terminator, or its first `most` bytes.
    pub fn read_string(&self, address: u64, most: usize) -> Result<Vec<u8>> {
        let mut string = Vec::new();
        while string.len() < most {
            let at = address.checked_add(string.len() as u64).ok_or(EFAULT)?;
            // An aligned piece never reaches into a page that the string does not.
            let piece = &mut [0; 128][..(128 - at as usize % 128).min(most - string.len())];
            self.read_bytes(at, piece)?;
            let end = piece.iter().position(|&byte| byte == 0);
            string.extend_from_slice(&piece[..end.unwrap_or(piece.len())]);
            if end.is_some() {
                break;
            }
        }
        Ok(string)
    }

    pub fn read_path(&self, address: u64) -> Result<Vec<u8>> {
        self.read_string(address, limits::PATH)
    }

    /// Repeats a copy that stops at faults, bringing in each page that it stops at.
    fn copy(
        &self,
        address: u64,
        length: usize,
        access: Access,
        mut rest: impl FnMut(usize) -> usize,
    ) -> Result<()> {
        require(length == 0 || address.saturating_add(length as u64) <= USER_END, EFAULT)?;
        let (mut done, mut stuck) = (0, false);
        while done < length {
            let copied = rest(done);
            done += copied;
            if done < length {
                // A copy by words stops short of the page that it cannot reach.
                let at = address + done as u64;
                let beyond = (at + 1).next_multiple_of(PAGE);
                self.bring_in(at, access)?;
                if stuck && copied == 0 && beyond < address + length as u64 {
                    self.bring_in(beyond, access)?;
                }
                stuck = true;
            }
        }
        Ok(())
    }

    fn bring_in(&self, address: u64, access: Access) -> Result<()> {
        self.own.space.fault(address, access).map_err(|fault| {
            if fault == Fault::OutOfMemory {
                self.run().out_of_memory();
            }
            EFAULT
        })
    }

    /// Sleeps until `attempt` is ready. Fails with `ETIMEDOUT` at the deadline, and with [`RESTART`] when
    /// the thread has a signal to take or must stop or exit.
    pub fn wait<T>(
        &mut self,
        deadline: Option<u64>,
        mut attempt: impl FnMut(&Waker) -> Poll<T>,
    ) -> Result<T> {
        let (waker, clock) = (self.current.waker(), &self.run().clock);
        loop {
            if let Poll::Ready(value) = attempt(&waker) {
                return Ok(value);
            }
            require(deadline.is_none_or(|deadline| clock.monotonic() < deadline), ETIMEDOUT)?;
            require(!self.is_interrupted(), RESTART)?;
            self.end_if_overdrawn();
            self.current.park(deadline.map(|deadline| clock.for_kernel(deadline)));
        }
    }

    /// Like [`Call::wait`], but signals have to wait too.
    pub fn wait_unless_killed(&mut self, mut attempt: impl FnMut(&Waker) -> Poll<()>) -> Result<()> {
        let waker = self.current.waker();
        while attempt(&waker).is_pending() {
            self.end_if_overdrawn();
            require(!self.process.state.lock().must_exit(self.own.tid), EINTR)?;
            self.current.park(None);
        }
        Ok(())
    }
}
