//! Frames of memory that programs can see.
//!
//! Ring 3 may write to a frame at any moment, so no reference to its bytes is ever made: they are only
//! copied in and out, and any value that they hold is valid.

#![allow(unsafe_code)]

use alloc::sync::Arc;
use core::ptr::{self, NonNull};

use crate::kernel::{Kernel, OutOfMemory, PageSize};

/// An owned page of any size.
pub struct Frame {
    kernel: &'static dyn Kernel,
    start: NonNull<u8>,
    size: PageSize,
}

// SAFETY: a frame is plain memory that belongs to no thread, and is reached only by copying.
unsafe impl Send for Frame {}
// SAFETY: as above.
unsafe impl Sync for Frame {}

impl Frame {
    pub fn zeroed(kernel: &'static dyn Kernel, size: PageSize) -> Result<Arc<Frame>, OutOfMemory> {
        Ok(Arc::new(Frame { kernel, start: kernel.allocate_frame(size)?, size }))
    }

    /// A small frame that starts with `bytes`, and has zeros after them.
    pub fn holding(kernel: &'static dyn Kernel, bytes: &[u8]) -> Result<Arc<Frame>, OutOfMemory> {
        let size = PageSize::Small;
        let make = if bytes.len() as u64 == size.bytes() { Frame::uncleared } else { Frame::zeroed };
        make(kernel, size).inspect(|frame| frame.write(0, bytes))
    }

    /// The caller fills all of it at once.
    fn uncleared(kernel: &'static dyn Kernel, size: PageSize) -> Result<Arc<Frame>, OutOfMemory> {
        Ok(Arc::new(Frame { kernel, start: kernel.allocate_uncleared_frame(size)?, size }))
    }

    pub fn duplicate(&self) -> Result<Arc<Frame>, OutOfMemory> {
        let copy = Frame::uncleared(self.kernel, self.size)?;
        // SAFETY: both frames are live, distinct and of this size.
        unsafe { copy.start.copy_from_nonoverlapping(self.start, self.size.bytes() as usize) };
        Ok(copy)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn size(&self) -> PageSize {
        self.size
    }

    pub fn read(&self, offset: usize, to: &mut [u8]) {
        // SAFETY: `at` checks the range, and no slice overlaps a frame.
        unsafe { ptr::copy_nonoverlapping(self.at(offset, to.len()), to.as_mut_ptr(), to.len()) }
    }

    pub fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: `at` checks the range, and no slice overlaps a frame.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), self.at(offset, from.len()), from.len()) }
    }

    /// Zeroes the frame from `offset` to its end.
    pub fn clear_from(&self, offset: usize) {
        let length = self.size.bytes() as usize - offset;
        // SAFETY: `at` checks the range.
        unsafe { self.at(offset, length).write_bytes(0, length) }
    }

    fn at(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset.checked_add(length).is_some_and(|end| end as u64 <= self.size.bytes()));
        self.start.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        // SAFETY: the frame came from this kernel. An address space holds a count on each frame that it
        // maps, and unmaps it before letting go.
        unsafe { self.kernel.free_frame(self.start, self.size) }
    }
}
