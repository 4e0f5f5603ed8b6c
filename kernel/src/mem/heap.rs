//! The global allocator.
//!
//! Blocks smaller than a page come from one arena. Larger ones, and small ones once the arena is
//! full, are whole frames, so they are page-aligned and physically contiguous.
#![allow(unsafe_code)]

use super::{PAGE, direct, frames, physical};
use crate::sync::IrqLock;
use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};
use linked_list_allocator::Heap;

/// A block this large is never essential to the kernel, so it may not come from the reserve.
const BULK_FRAMES: u64 = 256;

struct Allocator(IrqLock<Heap>);

#[global_allocator]
static HEAP: Allocator = Allocator(IrqLock::new("heap", Heap::empty()));

fn frame_count(bytes: usize) -> u64 {
    (bytes as u64).div_ceil(PAGE)
}

// SAFETY: each block comes from the arena or from the frame allocator, with the size and
// alignment asked for, and goes back to the one whose range holds it.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() < PAGE as usize
            && let Ok(block) = self.0.with(|arena| arena.allocate_first_fit(layout))
        {
            return block.as_ptr();
        }
        let count = frame_count(layout.size());
        if count >= BULK_FRAMES && frames::spare() < count {
            return ptr::null_mut();
        }
        frames::allocate(count, frame_count(layout.align())).map_or(ptr::null_mut(), direct)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller got `block` from `alloc` with this layout, and is done with it.
        self.0.with(|arena| unsafe {
            if (arena.bottom()..arena.top()).contains(&block) {
                arena.deallocate(NonNull::new_unchecked(block), layout);
            } else {
                frames::free(physical(block), frame_count(layout.size()));
            }
        });
    }
}

pub(super) fn init() {
    let count = (frames::usage().0 / 32).clamp(1024, 16384);
    let arena = frames::allocate(count, 1).expect("no memory for the heap");
    // SAFETY: the frames are ours for good, and this runs once.
    HEAP.0.with(|heap| unsafe { heap.init(direct(arena), (count * PAGE) as usize) });
}

pub(super) fn free_bytes() -> u64 {
    HEAP.0.with(|arena| arena.free() as u64)
}
