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
    peaks::Peaks,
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

#[derive(Clone)]
pub struct Areas {
    by_start: BTreeMap<u64, Area>,
    /// The length of each free range, by its start.
    gaps: Peaks<u64>,
    bytes: u64,
    /// A copy of the area that [`Areas::at_again`] found last, until anything changes.
    latest: Option<Area>,
}

impl Default for Areas {
    fn default() -> Areas {
        let mut gaps = Peaks::default();
        gaps.set(0, u64::MAX);
        Areas { by_start: BTreeMap::new(), gaps, bytes: 0, latest: None }
    }
}

impl Areas {
    /// The length of all areas together.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn len(&self) -> usize {
        self.by_start.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Area> {
        self.by_start.values()
    }

    pub fn at(&self, address: u64) -> Option<&Area> {
        self.by_start.range(..=address).next_back().map(|(_, area)| area).filter(|area| address < area.end)
    }

    /// The same, and quicker if it is the area that this found last, as for most faults.
    #[inline]
    pub fn at_again(&mut self, address: u64) -> Option<&Area> {
        if !self.latest.as_ref().is_some_and(|area| (area.start..area.end).contains(&address)) {
            self.latest = self.at(address).cloned();
        }
        self.latest.as_ref()
    }

    pub fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &Area> {
        let first = self.at(range.start).filter(|_| !range.is_empty()).map_or(range.start, |area| area.start);
        self.by_start.range(first..range.end.max(first)).map(|(_, area)| area)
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
        let fit = |(gap, size): (u64, u64)| {
            let start = (gap + size).min(within.end).checked_sub(length)? & !(align - 1);
            (start >= gap).then_some(start)
        };
        self.gaps.below(within.end, length).find_map(fit).filter(|&start| start >= within.start)
    }

    /// The gap that holds a free address.
    fn gap_at(&self, address: u64) -> Range<u64> {
        let start = self.by_start.range(..address).next_back().map_or(0, |(_, below)| below.end);
        start..self.by_start.range(address..).next().map_or(u64::MAX, |(&above, _)| above)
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
        self.latest = None;
        for edge in [range.start, range.end] {
            if let Some((_, area)) =
                self.by_start.range_mut(..edge).next_back().filter(|(_, area)| edge < area.end)
            {
                let upper = area.clipped(&(edge..area.end));
                area.end = edge;
                self.by_start.insert(edge, upper);
            }
        }
        for (_, area) in self.by_start.extract_if(range.clone(), |_, _| true) {
            self.gaps.set(area.end, 0);
            self.bytes -= area.end - area.start;
        }
        let gap = self.gap_at(range.start);
        self.gaps.set(gap.start, gap.end - gap.start);
    }

    /// Adds an area in a free range.
    pub fn insert(&mut self, mut area: Area) {
        self.latest = None;
        let gap = self.gap_at(area.start);
        self.gaps.set(gap.start, area.start - gap.start);
        self.gaps.set(area.end, gap.end - area.end);
        self.bytes += area.end - area.start;
        if let Some(next) = self.by_start.get(&area.end).filter(|next| area.absorbs(next)) {
            let (start, end) = (next.start, next.end);
            self.by_start.remove(&start);
            area.end = end;
        }
        match self.by_start.range_mut(..area.start).next_back() {
            Some((_, before)) if before.absorbs(&area) => before.end = area.end,
            _ => drop(self.by_start.insert(area.start, area)),
        }
    }
}
