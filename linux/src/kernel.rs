//! What this crate needs from the kernel beneath it.
//!
//! The kernel is taken to be non-preemptive: a thread leaves its CPU only in [`Current::park`],
//! [`Current::yield_now`] and [`Current::set_affinity`], or on its way to ring 3. Spin locks guard all
//! shared state here, and none is held across those three. Interrupts must stay on while a lock is awaited,
//! because its holder may be waiting for a TLB shootdown.
//!
//! The kernel never calls back into this crate from a fault of its own: a copy that faults just stops, and
//! the caller here brings the page in and tries again.

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::{any::Any, ptr::NonNull, task::Waker};

use crate::{Regs, Thread};

/// The first address that a program cannot map.
pub const USER_END: u64 = 0x7fff_ffff_f000;

/// Memory has run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfMemory;

/// The size of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u64)]
pub enum PageSize {
    /// 4 KiB.
    Small = 1 << 12,
    /// 2 MiB.
    Large = 1 << 21,
    /// 1 GiB.
    Huge = 1 << 30,
}

impl PageSize {
    /// The size in bytes.
    pub const fn bytes(self) -> u64 {
        self as u64
    }
}

/// What a program may do with a mapped page besides reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights {
    /// It may store to the page.
    pub write: bool,
    /// It may run the page.
    pub execute: bool,
}

/// A set of CPUs, by the numbers that programs see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuSet(pub [u64; CpuSet::CAPACITY / 64]);

impl CpuSet {
    /// How many CPUs a set can hold.
    pub const CAPACITY: usize = 1024;

    /// Whether `cpu` is in the set.
    pub fn contains(&self, cpu: usize) -> bool {
        self.0.get(cpu / 64).is_some_and(|word| word >> (cpu % 64) & 1 != 0)
    }

    /// The members, in order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..CpuSet::CAPACITY).filter(|&cpu| self.contains(cpu))
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> CpuSet {
        let mut set = CpuSet::default();
        for cpu in cpus.into_iter().filter(|&cpu| cpu < CpuSet::CAPACITY) {
            set.0[cpu / 64] |= 1 << (cpu % 64);
        }
        set
    }
}

/// The facts about the machine that never change.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// The CPUs are numbered from 0 to one less than this.
    pub cpus: usize,
    /// [`Kernel::now`] advances by `(TSC ticks * tsc_mult) >> 32`, with the product taken in 128 bits.
    /// The TSC reads the same on every CPU, and ring 3 may read it. The perf core's clock is taken to be that
    /// product for the whole TSC.
    pub tsc_mult: u64,
    /// The size of a thread's vector state in the standard `xsave` layout, or 512 if it is `fxsave`'s.
    pub vector_bytes: usize,
    /// The value of XCR0, or 0 without `xsave`.
    pub vector_features: u64,
}

/// What a cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// Data alone.
    Data,
    /// Code alone.
    Instruction,
    /// Both.
    Unified,
}

/// One of a CPU's caches. Its size is the product of its last four fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cache {
    /// From 1, for the nearest.
    pub level: u8,
    /// What it holds.
    pub kind: CacheKind,
    /// The number that programs see. On a hybrid part, two caches of one level may have the same.
    pub id: u32,
    /// Names the first hardware thread that could use it. CPUs share a cache if this, its level and its kind agree.
    pub first_thread: u32,
    /// The size of a line.
    pub line_bytes: usize,
    /// The lines that share a tag.
    pub partitions: usize,
    /// The tags in a set.
    pub ways: usize,
    /// How many sets it has.
    pub sets: usize,
}

/// The kernel's services that belong to no thread.
pub trait Kernel: Sync {
    /// Describes the machine.
    fn machine(&self) -> Machine;

    /// How much of [`Machine::vector_bytes`] holds all but AMX's tiles.
    fn vector_bytes_without_tiles(&self) -> usize {
        self.machine().vector_bytes
    }

    /// A number that is equal for the hardware threads of one core.
    fn core_of(&self, cpu: usize) -> u32 {
        cpu as u32
    }

    /// The number of a CPU's socket.
    fn package_of(&self, _cpu: usize) -> u32 {
        0
    }

    /// The number of its NUMA node.
    fn node_of(&self, _cpu: usize) -> u32 {
        0
    }

    /// A CPU's caches, the nearest first. This is asked once, with interrupts on.
    fn caches_of(&self, _cpu: usize) -> Vec<Cache> {
        Vec::new()
    }

    /// Nanoseconds since boot. Deadlines are on this clock.
    fn now(&self) -> u64;

    /// Wakes `waker` at `deadline`, from an interrupt handler, unless the result has been dropped by then. Without
    /// this, a `timerfd` wakes nobody.
    fn alarm(&self, _deadline: u64, _waker: Waker) -> Option<Box<dyn Send + Sync>> {
        None
    }

    /// All memory, in bytes.
    fn total_memory(&self) -> u64;

    /// The bytes that programs may still take: what is free beyond the kernel's own reserve. Called before
    /// each step by which a program grows the heap, so it should be quick.
    fn available_memory(&self) -> u64;

    /// Whether small steps that nobody charged have taken too much of the reserve. The kernel kicks each thread
    /// that takes more, and its run is then ended.
    fn is_overdrawn(&self) -> bool {
        false
    }

    /// A zeroed frame, aligned to its size both physically and at the kernel address returned.
    /// Fails rather than touch the kernel's reserve.
    fn allocate_frame(&self, size: PageSize) -> Result<NonNull<u8>, OutOfMemory>;

    /// The same with any content, for a caller that overwrites all of it.
    fn allocate_uncleared_frame(&self, size: PageSize) -> Result<NonNull<u8>, OutOfMemory> {
        self.allocate_frame(size)
    }

    /// Gives a frame back.
    ///
    /// # Safety
    /// `frame` came from either of those with this `size`, and nothing maps or uses it any more.
    #[allow(unsafe_code)]
    unsafe fn free_frame(&self, frame: NonNull<u8>, size: PageSize);

    /// A page table that maps the kernel alone.
    fn new_page_table(&self) -> Result<Arc<dyn PageTable>, OutOfMemory>;

    /// Makes a thread that does not run until [`Handle::start`]. It then starts as if it had been kicked.
    /// Once it has its handle, this crate always starts it.
    fn new_thread(&self, thread: NewThread<'_>) -> Result<Arc<dyn Handle>, OutOfMemory>;
}

/// The lower half of one address space. Calls on one table never overlap. Dropping it frees the tables,
/// and never the frames that they map.
pub trait PageTable: Any + Send + Sync {
    /// Maps a page for ring 3 at `address`, which is aligned to `size` and below [`USER_END`].
    ///
    /// `frame` is the page's kernel address. The range is either unmapped (though empty tables may be left
    /// in it) or mapped to this very frame with no more rights than these, so no shootdown is needed.
    ///
    /// # Safety
    /// The frame may be shown to the program, and stays allocated until it is unmapped or the table is
    /// no longer in use.
    #[allow(unsafe_code)]
    unsafe fn map(
        &self,
        address: u64,
        frame: NonNull<u8>,
        size: PageSize,
        rights: Rights,
    ) -> Result<(), OutOfMemory>;

    /// Removes every page in `start..end`, and returns once no CPU can still reach one. The range may be
    /// vast and mostly empty, and never cuts a large page.
    fn unmap(&self, start: u64, end: u64);

    /// Makes every page in `start..end` read-only, with the same promises as [`PageTable::unmap`].
    fn write_protect(&self, start: u64, end: u64);
}

/// What a new thread starts with.
pub struct NewThread<'a> {
    /// The state to pass traps to. The kernel drops it when a call returns [`crate::Next::Exit`].
    pub thread: Box<Thread>,
    /// The thread as the perf core knows it. This crate reports its `exec`, its mappings and its exit.
    pub task: perf::Task,
    /// Its process.
    pub pid: u32,
    /// Its own id, which is 1,000 or more.
    pub tid: u32,
    /// Its registers in ring 3.
    pub regs: Regs,
    /// Its FS base.
    pub fs_base: u64,
    /// Its vector state, from [`Current::save_vector`], or `None` for the initial state.
    pub vector: Option<&'a [u8]>,
    /// Its address space.
    pub page_table: Arc<dyn PageTable>,
    /// The CPUs that it may run on: never empty, and all of them exist.
    pub affinity: CpuSet,
}

/// A thread as others see it. Every call is harmless once the thread has ended.
pub trait Handle: Send + Sync {
    /// Lets the thread run. Called once.
    fn start(&self);

    /// Ends the thread's current or next [`Current::park`], brings it out of ring 3, and has the kernel call
    /// [`Thread::resume`] before it next runs there. Safe to call from an interrupt handler.
    fn kick(&self);

    /// Kicks the thread at `deadline`, in place of any earlier such request.
    fn kick_at(&self, deadline: Option<u64>);

    /// The nanoseconds that the thread has spent on a CPU so far.
    fn cpu_time(&self) -> u64;

    /// Whether it is in [`Current::park`].
    fn is_asleep(&self) -> bool {
        false
    }
}

/// The running thread's own powers. Holding it mutably is the right to sleep.
pub trait Current {
    /// Sleeps until this thread's waker is woken, it is kicked, or `deadline` passes. A wake-up since the
    /// last park ends the sleep at once, and it may end for no reason.
    fn park(&mut self, deadline: Option<u64>);

    /// The waker that ends [`Current::park`].
    fn waker(&self) -> Waker;

    /// Lets other threads on this CPU run.
    fn yield_now(&mut self);

    /// Hears that this thread has woken another from a futex. A lock that it hardly ever lets go of is free now.
    fn woke_waiter(&mut self) {}

    /// The CPU that the thread is on.
    fn cpu(&self) -> usize;

    /// Confines the thread to `cpus` (never empty, all exist), and moves it there before returning.
    fn set_affinity(&mut self, cpus: &CpuSet);

    /// Switches to another address space, or with `None` to the kernel's alone, and drops the old one.
    fn set_page_table(&mut self, table: Option<Arc<dyn PageTable>>);

    /// Copies from the program and returns how many bytes came before the first fault.
    /// The whole range is below [`USER_END`].
    fn copy_in(&self, address: u64, to: &mut [u8]) -> usize;

    /// Copies to the program, like [`Current::copy_in`]. A read-only page is a fault.
    fn copy_out(&self, address: u64, from: &[u8]) -> usize;

    /// The thread's FS base.
    fn fs_base(&self) -> u64;

    /// Sets the FS base to an address below [`USER_END`].
    fn set_fs_base(&mut self, base: u64);

    /// Stores the thread's vector state. `to` has [`Machine::vector_bytes`] zero bytes, aligned to 64.
    fn save_vector(&self, to: &mut [u8]);

    /// Loads the thread's vector state, or with `None` the initial state. The bytes are laid out and aligned
    /// as for [`Current::save_vector`], and their header and MXCSR have been checked, so loading cannot fault.
    fn load_vector(&mut self, from: Option<&[u8]>);

    /// Lets the thread use AMX's tiles, where a new thread's first use raises #NM. Returns whether they were closed.
    fn open_tiles(&mut self) -> bool {
        false
    }

    /// Loads the initial state, and closes the tiles.
    fn reset_vector(&mut self) {
        self.load_vector(None);
    }
}
