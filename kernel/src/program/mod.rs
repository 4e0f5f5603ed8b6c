//! Ring 3: what the `linux` crate needs from the kernel to run programs.
#![allow(unsafe_code)]

mod space;
mod thread;

pub use thread::{Frame, syscall};

use crate::cpu::{self, vector};
use crate::mem::{self, PAGE, frames};
use crate::time;
use alloc::sync::Arc;
use core::ptr::NonNull;
use linux::kernel::{Handle, Machine, NewThread, OutOfMemory, PageSize, PageTable};

pub struct Kernel;

impl linux::kernel::Kernel for Kernel {
    fn machine(&self) -> Machine {
        let vector::Layout { features, bytes } = vector::layout();
        Machine {
            cpus: cpu::count(),
            tsc_mult: time::tsc_mult(),
            vector_bytes: bytes,
            vector_features: features,
        }
    }

    fn now(&self) -> u64 {
        time::now()
    }

    fn total_memory(&self) -> u64 {
        mem::usage().0
    }

    fn available_memory(&self) -> u64 {
        frames::spare() * PAGE
    }

    fn allocate_frame(&self, size: PageSize) -> Result<NonNull<u8>, OutOfMemory> {
        let count = size.bytes() / PAGE;
        frames::allocate_zeroed(count, count)
            .and_then(|frame| NonNull::new(mem::direct(frame)))
            .ok_or(OutOfMemory)
    }

    unsafe fn free_frame(&self, frame: NonNull<u8>, size: PageSize) {
        // SAFETY: the caller makes the same promise.
        unsafe { frames::free(mem::physical(frame.as_ptr()), size.bytes() / PAGE) };
    }

    fn new_page_table(&self) -> Result<Arc<dyn PageTable>, OutOfMemory> {
        Ok(Arc::new(space::Space::new()?))
    }

    fn new_thread(&self, thread: NewThread<'_>) -> Result<Arc<dyn Handle>, OutOfMemory> {
        Ok(Arc::new(thread::create(thread)?))
    }
}
