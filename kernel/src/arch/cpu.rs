//! The processors, and the state that each keeps for itself.
//!
//! In ring 0 the GS base points at the CPU's [`Cpu`]. Threads are not preempted in the kernel, so
//! [`this`] stays true until the thread parks or yields.

use crate::arch::paging::Root;
use crate::arch::stack::{Kind, Stack};
use crate::arch::{apic, ipi, tables, time, tsc_sync, vector};
use crate::mm::OutOfMemory;
use crate::upcalls::{PerfPlatform, RunQueue};
use alloc::boxed::Box;
use core::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, Ordering::Acquire, Ordering::Relaxed,
    Ordering::Release,
};
use raw_cpuid::{CpuId, TopologyType, cpuid};
use spin::Once;
use x86_64::VirtAddr;
use x86_64::registers::model_specific::{GsBase, KernelGsBase};

/// The most CPUs that are started.
pub const MAX_CPUS: usize = 1024;

/// One processor's state.
#[repr(C)]
pub struct Cpu {
    /// This structure's address, so that one load through GS finds it.
    address: AtomicUsize,
    /// Where the running thread's ring 3 registers end on its stack, or 0. The entry code puts RSP there.
    pub(super) frame_end: AtomicU64,
    /// The program's stack pointer, for the first instructions of a system call.
    pub(super) user_rsp: AtomicU64,
    pub interrupt_stack: u64,
    /// The number that users and programs know it by.
    pub index: usize,
    pub apic_id: u32,
    pub topology: Once<Topology>,
    /// The page tables in use, so that a shootdown interrupts only the CPUs that it must.
    pub(super) root: AtomicU64,
    /// See [`crate::arch::stack::forget_freed`].
    pub(super) stacks_freed: AtomicU64,
    /// The vector components that are open to the running thread.
    pub(super) vector_mask: AtomicU32,
    /// Null until the perf core has added this CPU.
    perf: AtomicPtr<perf::Cpu<PerfPlatform>>,
    /// Whether it has halted for a crash report.
    pub(super) stopped: AtomicBool,
    pub counts: Counts,
    pub(super) call_slot: ipi::CallSlot,
    pub queue: RunQueue,
    pub timer: time::Timer,
    pub tables: tables::Tables,
}

/// Where a CPU sits in the machine.
#[derive(Clone, Copy)]
pub struct Topology {
    /// Equal for the threads of one core.
    pub core: u32,
    /// Its socket, if the processor says.
    pub package: Option<u32>,
    /// Whether it is the small kind of core in a hybrid part.
    pub efficiency_core: bool,
}

/// A count that only its own CPU changes.
#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    #[inline]
    pub fn add_one(&self) {
        self.0.store(self.get() + 1, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// What has interrupted a CPU.
#[derive(Default)]
pub struct Counts {
    pub interrupts: Count,
    /// The interrupts among those that only came to read these counts.
    pub query_ipis: Count,
    pub nmis: Count,
    pub recovered_faults: Count,
    /// System calls and exceptions from ring 3.
    pub entries: Count,
}

static CPUS: [Once<&'static Cpu>; MAX_CPUS] = [const { Once::new() }; MAX_CPUS];
static ONLINE: AtomicUsize = AtomicUsize::new(0);

/// The CPU that runs the caller.
#[inline]
pub fn this() -> &'static Cpu {
    let cpu: *const Cpu;
    // SAFETY: `Cpu::activate` points GS at a leaked `Cpu`, whose first field is its own address.
    unsafe {
        core::arch::asm!("mov {}, gs:[0]", out(reg) cpu, options(nostack, preserves_flags, readonly));
        &*cpu
    }
}

/// How many CPUs are running.
pub fn count() -> usize {
    ONLINE.load(Acquire)
}

#[inline]
pub fn get(index: usize) -> Option<&'static Cpu> {
    CPUS.get(index)?.get().copied()
}

pub fn all() -> impl Iterator<Item = &'static Cpu> {
    (0..count()).filter_map(get)
}

/// Sets up the calling processor as CPU 0.
pub fn start_first(ids_need_x2apic: bool) {
    assert!(count() == 0, "the first CPU is running already");
    Cpu::new(apic::init(ids_need_x2apic)).expect("no memory for the first CPU").activate();
}

impl Cpu {
    /// Prepares the state of the next CPU to start.
    pub(super) fn new(apic_id: u32) -> Result<&'static Cpu, OutOfMemory> {
        let index = count();
        let cpu = Box::leak(Box::new(Cpu {
            address: AtomicUsize::new(0),
            frame_end: AtomicU64::new(0),
            user_rsp: AtomicU64::new(0),
            interrupt_stack: Stack::new(Kind::Interrupt)?.leak(),
            index,
            apic_id,
            topology: Once::new(),
            root: AtomicU64::new(Root::kernel().address()),
            stacks_freed: AtomicU64::new(0),
            vector_mask: AtomicU32::new(0),
            perf: AtomicPtr::default(),
            stopped: AtomicBool::new(false),
            counts: Counts::default(),
            call_slot: ipi::CallSlot::default(),
            queue: RunQueue::new(index)?,
            timer: time::Timer::new(),
            tables: tables::Tables::new()?,
        }));
        cpu.address.store(core::ptr::from_ref(cpu).expose_provenance(), Relaxed);
        Ok(cpu)
    }

    /// Sets up the calling processor as this CPU, and counts it as running.
    pub(super) fn activate(&'static self) {
        // The handlers in its tables find their CPU through GS.
        GsBase::write(VirtAddr::from_ptr(self));
        KernelGsBase::write(VirtAddr::zero());
        self.tables.load();
        super::pat::load();
        vector::enable();
        tsc_sync::prepare();
        apic::enable();
        self.topology.call_once(|| Topology::read(self.apic_id));
        CPUS[self.index].call_once(|| self);
        ONLINE.store(self.index + 1, Release);
    }

    /// The perf core's state for this CPU.
    #[inline(always)]
    pub fn perf(&self) -> Option<&'static perf::Cpu<PerfPlatform>> {
        // SAFETY: the pointer is null, or came from `set_perf`.
        unsafe { self.perf.load(Acquire).as_ref() }
    }

    pub fn set_perf(&self, state: &'static perf::Cpu<PerfPlatform>) {
        assert!(state.id() as usize == self.index && self.perf().is_none(), "that is not this CPU's state");
        self.perf.store(core::ptr::from_ref(state).cast_mut(), Release);
    }

    /// Loads the page tables of the thread that is running, or is about to.
    ///
    /// # Safety
    /// This is the caller's CPU. `root` is the kernel's, or a `Space`'s that lives until another is loaded.
    #[inline]
    pub unsafe fn load_root(&self, root: u64) {
        if self.root.load(Relaxed) != root {
            self.root.store(root, core::sync::atomic::Ordering::SeqCst);
            // SAFETY: passed on to the caller.
            unsafe { Root::from_address(root).activate() };
        }
    }

    /// Where the running thread's ring 3 registers end, or 0 if it has none.
    #[inline]
    pub fn user_frame(&self) -> u64 {
        self.frame_end.load(Acquire)
    }

    /// Sets where traps from ring 3 put their registers.
    ///
    /// # Safety
    /// This is the caller's CPU, with interrupts off. `end` is that of the running thread's frame, or 0 if
    /// the CPU will not enter ring 3 before the next call.
    #[inline]
    pub unsafe fn set_user_frame(&self, end: u64) {
        self.frame_end.store(end, Release);
        self.tables.set_thread_stack(end);
    }
}

impl Topology {
    fn read(apic_id: u32) -> Self {
        const HYBRID_LEAF: u32 = 0x1a;
        const ATOM: u32 = 0x20;
        let levels = || CpuId::new().get_extended_topology_info().into_iter().flatten();
        let threads = levels().find(|level| level.level_type() == TopologyType::SMT);
        Self {
            core: apic_id >> threads.map_or(0, |level| level.shift_right_for_next_apic_id()),
            package: levels().last().map(|level| apic_id >> level.shift_right_for_next_apic_id()),
            efficiency_core: cpuid!(0).eax >= HYBRID_LEAF && cpuid!(HYBRID_LEAF, 0).eax >> 24 == ATOM,
        }
    }
}

/// Whether a hypervisor or an emulator runs this machine, and says so.
pub fn in_guest() -> bool {
    raw_cpuid::CpuId::new().get_feature_info().is_some_and(|features| features.has_hypervisor())
}
