//! The ranges of an address space that a program has mapped, and what stands behind each.
//!
//! This is bookkeeping alone: no page table, no frame. Ranges are page-aligned and never overlap.

use alloc::{collections::BTreeMap, sync::Arc};
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use super::Foreign;
use crate::{
    errno::{EINVAL, ENOMEM, Result, require},
    fs::Node,
    kernel::PageSize,
    limits,
};

/// Where an area's pages come from.
#[derive(Clone)]
pub enum Backing {
    /// Zeroed on first use. The label is what `/proc/self/maps` shows.
    Zero(&'static str),
    /// A file, which for shared anonymous memory has no name.
    File(Arc<Node>),
    /// Pages that another part of the kernel owns.
    Foreign(Arc<dyn Foreign>),
}

#[derive(Clone)]
pub struct Area {
    pub start: u64,
    pub end: u64,
    /// `PROT_*` bits.
    pub protection: u32,
    /// Whether `mprotect` may add the right to write.
    pub may_write: bool,
    pub shared: bool,
    pub page: PageSize,
    pub backing: Backing,
    /// The place in the backing of the area's first byte.
    pub offset: u64,
}

impl Area {
    /// Private, zeroed, readable and writable memory.
    pub fn zeroed(range: Range<u64>, label: &'static str) -> Area {
        Area {
            start: range.start,
            end: range.end,
            protection: PROT_READ | PROT_WRITE,
            may_write: true,
            shared: false,
            page: PageSize::Small,
            backing: Backing::Zero(label),
            offset: 0,
        }
    }

    pub fn is_executable(&self) -> bool {
        self.protection & PROT_EXEC != 0
    }

    /// The part of the area inside `range`, which overlaps it.
    pub fn clipped(&self, range: &Range<u64>) -> Area {
        let start = self.start.max(range.start);
        Area {
            start,
            end: self.end.min(range.end),
            offset: self.offset + (start - self.start),
            ..self.clone()
        }
    }

    /// Whether `next` only continues this area. An allocator makes thousands of such neighbours.
    fn absorbs(&self, next: &Area) -> bool {
        let alike = match (&self.backing, &next.backing) {
            (Backing::Zero(ours), Backing::Zero(theirs)) => ours == theirs,
            (Backing::File(ours), Backing::File(theirs)) => {
                Arc::ptr_eq(ours, theirs) && next.offset == self.offset + (self.end - self.start)
            }
            _ => false,
        };
        let traits = |area: &Area| (area.protection, area.may_write, area.shared, area.page);
        alike && self.end == next.start && traits(self) == traits(next)
    }
}

#[derive(Clone, Default)]
pub struct Areas(BTreeMap<u64, Area>);

impl Areas {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Area> {
        self.0.values()
    }

    pub fn at(&self, address: u64) -> Option<&Area> {
        self.0.range(..=address).next_back().map(|(_, area)| area).filter(|area| address < area.end)
    }

    pub fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &Area> {
        let first = self.at(range.start).filter(|_| !range.is_empty()).map_or(range.start, |area| area.start);
        self.0.range(first..range.end.max(first)).map(|(_, area)| area)
    }

    pub fn is_free(&self, range: &Range<u64>) -> bool {
        self.overlapping(range).next().is_none()
    }

    pub fn covers(&self, range: &Range<u64>) -> bool {
        let reached =
            self.overlapping(range).try_fold(range.start, |at, area| (area.start <= at).then_some(area.end));
        reached.is_some_and(|end| end >= range.end)
    }

    /// The highest free range of `length` bytes inside `within` that starts on a multiple of `align`.
    pub fn find_room(&self, within: Range<u64>, length: u64, align: u64) -> Option<u64> {
        let mut top = within.end;
        for area in self.0.range(..within.end).rev().map(|(_, area)| area) {
            if top.checked_sub(length)? & !(align - 1) >= area.end {
                break;
            }
            top = area.start;
        }
        Some(top.checked_sub(length)? & !(align - 1)).filter(|&start| start >= within.start)
    }

    /// Checks that `range` can be taken out: it cuts no large page, and does not make too many areas.
    pub fn check_cut(&self, range: &Range<u64>) -> Result<()> {
        for edge in [range.start, range.end] {
            if let Some(area) = self.at(edge).filter(|area| area.start != edge) {
                require(edge.is_multiple_of(area.page.bytes()), EINVAL)?;
                require(self.len() < limits::MAPPINGS, ENOMEM)?;
            }
        }
        Ok(())
    }

    /// The part inside `range` of the first area that overlaps it.
    pub fn first_in(&self, range: Range<u64>) -> Option<Area> {
        self.overlapping(&range).next().map(|area| area.clipped(&range))
    }

    /// Takes out what lies in `range`, cutting the areas at its edges.
    pub fn remove(&mut self, range: &Range<u64>) {
        for edge in [range.start, range.end] {
            if let Some((_, area)) = self.0.range_mut(..edge).next_back().filter(|(_, area)| edge < area.end)
            {
                let upper = area.clipped(&(edge..area.end));
                area.end = edge;
                self.0.insert(edge, upper);
            }
        }
        self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
    }

    /// Adds an area in a free range.
    pub fn insert(&mut self, mut area: Area) {
        if let Some(next) = self.0.get(&area.end).filter(|next| area.absorbs(next)) {
            let (start, end) = (next.start, next.end);
            self.0.remove(&start);
            area.end = end;
        }
        match self.0.range_mut(..area.start).next_back() {
            Some((_, before)) if before.absorbs(&area) => before.end = area.end,
            _ => drop(self.0.insert(area.start, area)),
        }
    }
}
