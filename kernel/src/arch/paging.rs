//! Four-level page tables.
//!
//! Entries are atomics, because the processor, other CPUs and NMIs read them with no lock. Whoever
//! changes a table holds the lock of its owner. A table is freed only with its whole address
//! space, so a walk never follows an entry into freed memory.

use crate::arch::context::OutsideNmi;
use crate::mm::{DEVICE_AREA, DIRECT_MAP, OutOfMemory, PAGE, SCATTERED_AREA, STACK_AREA, direct, frames};
use crate::sync::IrqLock;
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::Release};
use x86_64::registers::control::{Cr3, Cr3Flags};
use x86_64::structures::paging::{PageTableFlags as Flags, PhysFrame};
use x86_64::{PhysAddr, VirtAddr};

const ADDRESS_BITS: u64 = 0x000f_ffff_ffff_f000;
const ROOT_LEVEL: u32 = 3;
const HUGE_PAGE: u64 = 2 << 20;
/// Accessed and Dirty are set from the start, as the debug store requires.
pub(super) const KERNEL_DATA: Flags =
    Flags::WRITABLE.union(Flags::NO_EXECUTE).union(Flags::ACCESSED).union(Flags::DIRTY);

/// The size of the page that an entry at `level` maps.
const fn span(level: u32) -> u64 {
    PAGE << (9 * level)
}

fn slot(table: u64, address: u64, level: u32) -> u64 {
    table + address / span(level) % 512 * 8
}

fn entry_at(physical: u64) -> &'static AtomicU64 {
    // SAFETY: callers pass a slot of a live page table, which the direct map covers.
    unsafe { AtomicU64::from_ptr(direct(physical)) }
}

fn is_leaf(entry: u64, level: u32) -> bool {
    level == 0 || entry & Flags::HUGE_PAGE.bits() != 0
}

/// Where an address leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Translation {
    pub physical: u64,
    pub page_size: u64,
}

/// A tree of page tables, named by the physical address of its top one. It does not keep the tree alive,
/// so it stays inside `arch`; others use a [`Space`](super::space::Space).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Root(u64);

static KERNEL_ROOT: AtomicU64 = AtomicU64::new(0);
/// Held to change the upper half. It keeps the next free address of the device area.
static KERNEL_TABLES: IrqLock<u64> = IrqLock::new("kernel tables", DEVICE_AREA);

/// What CR3 holds when no program's memory is mapped.
pub fn kernel_root() -> u64 {
    Root::kernel().0
}

/// Looks `address` up in the tree that this CPU is using. Any context may call this, with any address: it
/// cannot fault.
#[inline]
pub fn translate(address: u64) -> Option<Translation> {
    Root::active().translate_with(address, |entry| entry.load(Relaxed))
}

impl Root {
    /// The tree with no program in it.
    pub fn kernel() -> Self {
        Self(KERNEL_ROOT.load(Relaxed))
    }

    /// The tree that this CPU is using.
    #[inline]
    pub fn active() -> Self {
        Self(Cr3::read_raw().0.start_address().as_u64())
    }

    /// A tree with the kernel in it and an empty lower half.
    pub fn new() -> Result<Self, OutOfMemory> {
        let root = frames::allocate_zeroed(1, 1).ok_or(OutOfMemory)?;
        for offset in (PAGE / 2..PAGE).step_by(8) {
            entry_at(root + offset).store(entry_at(Self::kernel().0 + offset).load(Relaxed), Relaxed);
        }
        Ok(Self(root))
    }

    /// # Safety
    /// `address` came from [`Root::address`], and that tree has not been freed.
    pub unsafe fn from_address(address: u64) -> Self {
        Self(address)
    }

    pub fn address(self) -> u64 {
        self.0
    }

    /// Makes this CPU use the tree, and forget every translation it had cached.
    ///
    /// # Safety
    /// The tree is not freed before this CPU has left it.
    pub unsafe fn activate(self) {
        // SAFETY: every tree maps the kernel in the same way.
        unsafe { Cr3::write(PhysFrame::containing_address(PhysAddr::new(self.0)), Cr3Flags::empty()) };
    }

    /// The walk itself. Each entry is read once, through `read`, and the answer comes from the
    /// leaf and its level alone: neither the frame nor anything kept about it is touched.
    #[inline]
    pub fn translate_with(
        self,
        address: u64,
        mut read: impl FnMut(&AtomicU64) -> u64,
    ) -> Option<Translation> {
        VirtAddr::try_new(address).ok()?;
        let mut table = self.0;
        for level in (0..=ROOT_LEVEL).rev() {
            let entry = read(entry_at(slot(table, address, level)));
            if entry & Flags::PRESENT.bits() == 0 {
                break;
            }
            table = entry & ADDRESS_BITS;
            if is_leaf(entry, level) {
                let page_size = span(level);
                return Some(Translation {
                    physical: table & !(page_size - 1) | address & (page_size - 1),
                    page_size,
                });
            }
        }
        None
    }

    /// The entry for `address` at `level`, with the tables above it made where they are missing.
    #[inline(always)]
    fn reach(self, address: u64, level: u32) -> Result<&'static AtomicU64, OutOfMemory> {
        #[cold]
        fn add_table(entry: &AtomicU64, address: u64) -> Result<u64, OutOfMemory> {
            let mut flags = Flags::PRESENT | Flags::WRITABLE | Flags::ACCESSED;
            flags.set(Flags::USER_ACCESSIBLE, address < DIRECT_MAP);
            let value = frames::allocate_zeroed(1, 1).ok_or(OutOfMemory)? | flags.bits();
            entry.store(value, Release);
            Ok(value)
        }
        let mut table = self.0;
        // With fixed bounds the loop is unrolled, and its shifts are constants.
        for above in (1..ROOT_LEVEL + 1).rev().take_while(|&above| above > level) {
            let entry = entry_at(slot(table, address, above));
            let value = match entry.load(Relaxed) {
                0 => add_table(entry, address)?,
                value => value,
            };
            assert!(!is_leaf(value, above), "mapping inside a huge page");
            table = value & ADDRESS_BITS;
        }
        Ok(entry_at(slot(table, address, level)))
    }

    /// Maps one page of 4 KiB, 2 MiB or 1 GiB. Returns what the entry held before.
    ///
    /// # Safety
    /// The frame may be shown at `address` with these rights for as long as it stays mapped, and
    /// the caller is the only one changing these tables.
    #[inline]
    pub unsafe fn map(
        self,
        address: u64,
        frame: u64,
        size: u64,
        mut flags: Flags,
    ) -> Result<Replaced, OutOfMemory> {
        let level = u32::from(size > PAGE) + u32::from(size > HUGE_PAGE);
        flags.set(Flags::HUGE_PAGE, level > 0);
        let old = self.reach(address, level)?.swap(frame | (flags | Flags::PRESENT).bits(), Release);
        Ok(match old {
            0 => Replaced::Nothing,
            _ if is_leaf(old, level) => Replaced::Page,
            _ => Replaced::Table(Subtree { table: old & ADDRESS_BITS, level: level - 1 }),
        })
    }

    /// Calls `visit` with the entry of every page that overlaps `range`.
    pub fn for_each_page(self, range: Range<u64>, visit: &mut dyn FnMut(&AtomicU64)) {
        fn descend(table: u64, level: u32, range: Range<u64>, visit: &mut dyn FnMut(&AtomicU64)) {
            let mut address = range.start;
            while address < range.end {
                let end = (address | (span(level) - 1)).saturating_add(1).min(range.end);
                let entry = entry_at(slot(table, address, level));
                match entry.load(Relaxed) {
                    0 => {}
                    value if is_leaf(value, level) => visit(entry),
                    value => descend(value & ADDRESS_BITS, level - 1, address..end, visit),
                }
                address = end;
            }
        }
        descend(self.0, ROOT_LEVEL, range, visit);
    }

    /// Frees the tables of the lower half, and the root. The mapped frames are their owner's.
    ///
    /// # Safety
    /// No CPU uses this tree, or will.
    pub unsafe fn free(self) {
        // SAFETY: passed on to the caller.
        unsafe { Subtree { table: self.0, level: ROOT_LEVEL }.free() };
    }
}

/// What a new mapping took the place of. Anything but `Nothing` may still be in a TLB.
pub(super) enum Replaced {
    Nothing,
    Page,
    Table(Subtree),
}

/// Page tables that have left their tree.
pub(super) struct Subtree {
    table: u64,
    level: u32,
}

impl Subtree {
    /// # Safety
    /// No CPU can still reach these tables, not even through its TLB.
    pub unsafe fn free(self) {
        let own_bytes = match self.level {
            0 => 0,
            ROOT_LEVEL => PAGE / 2,
            _ => PAGE,
        };
        for entry in (0..own_bytes).step_by(8).map(|offset| entry_at(self.table + offset).load(Relaxed)) {
            if entry != 0 && !is_leaf(entry, self.level) {
                // SAFETY: the only way to that table was through this one.
                unsafe { Subtree { table: entry & ADDRESS_BITS, level: self.level - 1 }.free() };
            }
        }
        // SAFETY: `reach` or `Root::new` allocated it, and the caller says that it is unused.
        unsafe { frames::free(self.table, 1) };
    }
}

/// The entry for a small page of the upper half, with the tables above it made where they are missing.
pub(super) fn kernel_entry(address: u64) -> Result<&'static AtomicU64, OutOfMemory> {
    KERNEL_TABLES.with(&OutsideNmi::check("mapping memory"), |_| Root::kernel().reach(address, 0))
}

/// Gives each page of `pages` a frame of its own, which `prepare` sees first. If this fails, some have one.
///
/// # Safety
/// The addresses are the caller's, in the upper half, and no CPU will use an old translation of them.
pub(super) unsafe fn map_fresh(pages: Range<u64>, prepare: impl Fn(u64)) -> Result<(), OutOfMemory> {
    pages.step_by(PAGE as usize).try_for_each(|page| {
        let (entry, frame) = (kernel_entry(page)?, frames::allocate(1, 1).ok_or(OutOfMemory)?);
        prepare(frame);
        entry.store(frame | (KERNEL_DATA | Flags::PRESENT).bits(), Release);
        Ok(())
    })
}

/// Undoes [`map_fresh`].
///
/// # Safety
/// No CPU uses the addresses again before it has flushed its TLB.
pub(super) unsafe fn free_fresh(pages: Range<u64>) {
    Root::kernel().for_each_page(pages, &mut |entry| {
        let old = entry.swap(0, Relaxed);
        if old & Flags::PRESENT.bits() != 0 {
            // SAFETY: `map_fresh` allocated it for this page alone.
            unsafe { frames::free(old & ADDRESS_BITS, 1) };
        }
    });
}

/// Maps device registers or firmware tables, uncached, for good. Returns where they appear.
pub fn map_device(physical: u64, length: u64) -> *mut u8 {
    let offset = physical % PAGE;
    let length = (offset + length).next_multiple_of(PAGE);
    let address = KERNEL_TABLES
        .with(&OutsideNmi::check("mapping memory"), |next| core::mem::replace(next, *next + length + PAGE));
    let flags = KERNEL_DATA | Flags::PRESENT | Flags::NO_CACHE | Flags::WRITE_THROUGH;
    for step in (0..length).step_by(PAGE as usize) {
        let entry = kernel_entry(address + step).expect("no memory to map a device");
        entry.store((physical - offset + step) | flags.bits(), Release);
    }
    core::ptr::with_exposed_provenance_mut((address + offset) as usize)
}

/// Maps a device's plain memory, cached, for good, if it is whole huge pages. Returns where it appears.
pub fn map_shared_memory(physical: u64, length: u64) -> Option<usize> {
    if !(physical | length).is_multiple_of(HUGE_PAGE) || length > 64 << 30 {
        return None;
    }
    KERNEL_TABLES.with(&OutsideNmi::check("mapping memory"), |next| {
        let address = next.next_multiple_of(HUGE_PAGE);
        *next = address + length + PAGE;
        for step in (0..length).step_by(HUGE_PAGE as usize) {
            // SAFETY: nothing else has these addresses, and the lock keeps other writers off the tables.
            unsafe { Root::kernel().map(address + step, physical + step, HUGE_PAGE, KERNEL_DATA) }.ok()?;
        }
        Some(address as usize)
    })
}

/// Adopts the boot tables as the kernel's: drops their lower half and completes the direct map.
///
/// # Safety
/// This runs once, before any other CPU.
pub(super) unsafe fn init(usable: crate::mm::Usable) {
    let root = Root::active();
    KERNEL_ROOT.store(root.0, Relaxed);
    (0..PAGE / 2).step_by(8).for_each(|offset| entry_at(root.0 + offset).store(0, Relaxed));
    usable(&mut |range| {
        for frame in (range.start & !(HUGE_PAGE - 1)..range.end).step_by(HUGE_PAGE as usize) {
            // SAFETY: the direct map shows each frame at its own offset; no other CPU runs yet.
            unsafe { root.map(DIRECT_MAP + frame, frame, HUGE_PAGE, KERNEL_DATA) }
                .expect("no memory for tables");
        }
    });
    // Programs' trees copy the root's upper half, so it must be complete before the first one.
    for area in [DEVICE_AREA, STACK_AREA, SCATTERED_AREA.start] {
        root.reach(area, ROOT_LEVEL - 1).expect("no memory for tables");
    }
    // SAFETY: the kernel's tree is never freed.
    unsafe { root.activate() };
}
