//! The mechanisms that need no threads, over a kernel that has only frames and page tables. Whole programs
//! are tested in the booted machine.

#![allow(unsafe_code)]

mod elf;
mod files;
mod memory;

use alloc::{
    alloc::{Layout, alloc_zeroed, dealloc},
    boxed::Box,
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    vec::Vec,
};
use core::ptr::NonNull;

use spin::Mutex;

use crate::kernel::*;

/// Checks the promises that the kernel's traits ask of this crate.
struct Fake {
    memory: u64,
    frames: Mutex<BTreeSet<usize>>,
    tables: Mutex<Vec<Weak<Table>>>,
}

#[derive(Default)]
struct Table(Mutex<BTreeMap<u64, (usize, Rights)>>);

fn kernel(frames: u64) -> &'static Fake {
    Box::leak(Box::new(Fake { memory: frames << 12, frames: Mutex::default(), tables: Mutex::default() }))
}

fn layout(size: PageSize) -> Layout {
    Layout::from_size_align(size.bytes() as usize, 4096).unwrap()
}

impl Kernel for Fake {
    fn machine(&self) -> Machine {
        Machine { cpus: 1, tsc_mult: 1 << 32, vector_bytes: 512, vector_features: 0 }
    }

    fn now(&self) -> u64 {
        0
    }

    fn total_memory(&self) -> u64 {
        self.memory
    }

    fn available_memory(&self) -> u64 {
        self.memory - 4096 * self.frames.lock().len() as u64
    }

    fn allocate_frame(&self, size: PageSize) -> Result<NonNull<u8>, OutOfMemory> {
        if self.available_memory() < size.bytes() {
            return Err(OutOfMemory);
        }
        // SAFETY: the layout is not empty.
        let frame = NonNull::new(unsafe { alloc_zeroed(layout(size)) }).unwrap();
        self.frames.lock().insert(frame.addr().get());
        Ok(frame)
    }

    unsafe fn free_frame(&self, frame: NonNull<u8>, size: PageSize) {
        assert!(self.frames.lock().remove(&frame.addr().get()), "freed twice");
        for table in self.tables.lock().iter().filter_map(Weak::upgrade) {
            assert!(table.0.lock().values().all(|page| page.0 != frame.addr().get()), "freed while mapped");
        }
        // SAFETY: it was allocated with this layout.
        unsafe { dealloc(frame.as_ptr(), layout(size)) }
    }

    fn new_page_table(&self) -> Result<Arc<dyn PageTable>, OutOfMemory> {
        let table = Arc::new(Table::default());
        self.tables.lock().push(Arc::downgrade(&table));
        Ok(table)
    }

    fn new_thread(&self, _: NewThread<'_>) -> Result<Arc<dyn Handle>, OutOfMemory> {
        Err(OutOfMemory)
    }
}

impl PageTable for Table {
    unsafe fn map(
        &self,
        address: u64,
        frame: NonNull<u8>,
        _: PageSize,
        rights: Rights,
    ) -> Result<(), OutOfMemory> {
        if let Some((old, had)) = self.0.lock().insert(address, (frame.as_ptr().expose_provenance(), rights))
        {
            assert_eq!(old, frame.addr().get(), "replaced without a shootdown");
            assert!(rights.write >= had.write && rights.execute >= had.execute, "a right was taken away");
        }
        Ok(())
    }

    fn unmap(&self, start: u64, end: u64) {
        self.0.lock().retain(|address, _| !(start..end).contains(address));
    }

    fn write_protect(&self, start: u64, end: u64) {
        self.0.lock().range_mut(start..end).for_each(|(_, page)| page.1.write = false);
    }
}
