//! Ring 3: what the `linux` crate needs from the kernel to run programs.

mod caches;
mod ring_times;
mod thread;

pub use thread::ProgramThread;

use crate::arch::regs::Regs;
use crate::arch::space::{self, Space};
use crate::arch::user::USER_END;
use crate::arch::{USER_CS, USER_SS, cpu, paging, time, vector};
use crate::mm::{self, PAGE, frames};
use crate::sched::nodes;
use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::offset_of;
use core::ptr::NonNull;
use core::task::Waker;
use linux::kernel::{Cache, Handle, Machine, NewThread, OutOfMemory, PageSize, PageTable, Rights};

/// The trap frame is handed to Linux in place, so the two must agree.
macro_rules! assert_same_offsets {
    ($($field:ident)*) => { $(assert!(offset_of!(Regs, $field) == offset_of!(linux::Regs, $field));)* };
}

const _: () = {
    assert_same_offsets!(r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs rflags rsp ss);
    assert!(USER_CS as u64 == linux::Regs::USER_CS && USER_SS as u64 == linux::Regs::USER_SS);
    assert!(USER_END == linux::kernel::USER_END);
};

pub struct LinuxKernel;

impl linux::kernel::Kernel for LinuxKernel {
    fn machine(&self) -> Machine {
        let vector::Layout { features, bytes, .. } = vector::layout();
        Machine {
            cpus: cpu::count(),
            tsc_mult: time::tsc_mult(),
            vector_bytes: bytes,
            vector_features: features,
        }
    }

    fn vector_bytes_without_tiles(&self) -> usize {
        vector::layout().bytes_without_tiles
    }

    fn core_of(&self, index: usize) -> u32 {
        cpu::get(index).and_then(|cpu| cpu.topology.get()).map_or(index as u32, |topology| topology.core)
    }

    fn package_of(&self, index: usize) -> u32 {
        cpu::get(index).and_then(|cpu| cpu.topology.get()?.package).unwrap_or(0)
    }

    fn node_of(&self, index: usize) -> u32 {
        cpu::get(index).map_or(0, nodes::of) as u32
    }

    fn caches_of(&self, index: usize) -> Vec<Cache> {
        cpu::get(index).map(caches::of).unwrap_or_default()
    }

    fn now(&self) -> u64 {
        time::now()
    }

    fn alarm(&self, deadline: u64, waker: Waker) -> Option<Box<dyn Send + Sync>> {
        Some(Box::new(time::Alarm::new(deadline, waker)))
    }

    fn total_memory(&self) -> u64 {
        mm::usage().0
    }

    fn available_memory(&self) -> u64 {
        frames::spare() * PAGE
    }

    fn is_overdrawn(&self) -> bool {
        mm::reserve::is_overdrawn()
    }

    fn allocate_frame(&self, size: PageSize) -> Result<NonNull<u8>, OutOfMemory> {
        frame_from(frames::allocate_zeroed, size)
    }

    fn allocate_uncleared_frame(&self, size: PageSize) -> Result<NonNull<u8>, OutOfMemory> {
        frame_from(frames::allocate_charged, size)
    }

    #[allow(unsafe_code)]
    unsafe fn free_frame(&self, frame: NonNull<u8>, size: PageSize) {
        // SAFETY: the caller makes the same promise.
        unsafe { frames::free(mm::physical(frame.as_ptr()), size.bytes() / PAGE) };
    }

    fn new_page_table(&self) -> Result<Arc<dyn PageTable>, OutOfMemory> {
        Ok(Arc::new(Space::new().map_err(|_| OutOfMemory)?))
    }

    fn new_thread(&self, thread: NewThread<'_>) -> Result<Arc<dyn Handle>, OutOfMemory> {
        Ok(Arc::new(thread::create(thread)?))
    }
}

fn frame_from(allocate: fn(u64, u64) -> Option<u64>, size: PageSize) -> Result<NonNull<u8>, OutOfMemory> {
    let count = size.bytes() / PAGE;
    allocate(count, count).and_then(|frame| NonNull::new(mm::direct(frame))).ok_or(OutOfMemory)
}

impl PageTable for Space {
    #[allow(unsafe_code)]
    unsafe fn map(
        &self,
        address: u64,
        frame: NonNull<u8>,
        size: PageSize,
        rights: Rights,
    ) -> Result<(), OutOfMemory> {
        // The loader puts the bundle, whose pages programs map where they lie, outside the direct map.
        let frame = match frame.addr().get() as u64 {
            page if page >= mm::LOADER_AREA.start => paging::translate(page).ok_or(OutOfMemory)?.physical,
            page => page - mm::DIRECT_MAP,
        };
        let rights = space::Rights { write: rights.write, execute: rights.execute };
        // SAFETY: the caller makes the same promises.
        unsafe { Space::map(self, address, frame, size.bytes(), rights) }.map_err(|_| OutOfMemory)
    }

    fn unmap(&self, start: u64, end: u64) {
        Space::unmap(self, start..end);
    }

    fn write_protect(&self, start: u64, end: u64) {
        Space::write_protect(self, start..end);
    }
}
