//! Memory: physical frames and the heap.
//!
//! The lower half of the address space belongs to the running program. The upper half is the same
//! under every page table, and is laid out by the constants below. Any of it may take a lock, so
//! each way in checks that it is not in an NMI.
#![allow(unsafe_code)]

mod clear;
pub mod frames;
mod heap;
pub mod reserve;
mod slab;

use core::ops::Range;

pub const PAGE: u64 = 4096;
/// Where all of physical memory appears.
pub const DIRECT_MAP: u64 = 0xffff_8000_0000_0000;
/// Device registers, mapped uncached in 4 KiB pages.
pub const DEVICE_AREA: u64 = 0xffff_c000_0000_0000;
pub const STACK_AREA: u64 = 0xffff_d000_0000_0000;
/// Where the loader may map the screen, the bundle and the first stack.
pub const LOADER_AREA: Range<u64> = 0xffff_e000_0000_0000..0xffff_f000_0000_0000;

/// Heap blocks whose frames are not in a row: what one entry of a root table maps.
pub const SCATTERED_AREA: Range<u64> = LOADER_AREA.end..LOADER_AREA.end + (1 << 39);

/// Memory has run out.
#[derive(Clone, Copy, Debug)]
pub struct OutOfMemory;

/// Calls its argument with each range of physical memory that is ours to use.
pub type Usable<'a> = &'a dyn Fn(&mut dyn FnMut(Range<u64>));

/// A physical address as a pointer into the direct map.
#[inline]
pub fn direct<T>(physical: u64) -> *mut T {
    core::ptr::with_exposed_provenance_mut((DIRECT_MAP + physical) as usize)
}

/// The physical address of a pointer into the direct map.
#[inline]
pub fn physical<T: ?Sized>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64 - DIRECT_MAP
}

/// Whether `pointer` is into the direct map, so that its block is in one run of physical memory.
pub fn is_direct(pointer: *const u8) -> bool {
    (DIRECT_MAP..DEVICE_AREA).contains(&(pointer.addr() as u64))
}

/// Bytes of memory, in all and free.
pub fn usage() -> (u64, u64) {
    let (total, free) = frames::usage();
    (total * PAGE, free * PAGE + slab::free_bytes() + (reserve::BYTES - reserve::used()) as u64)
}

/// Charges `bytes` of heap: says whether they can be had without the reserve.
pub fn has_room(bytes: usize) -> bool {
    bytes as u64 <= frames::spare() * PAGE
}
