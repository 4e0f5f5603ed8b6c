//! Address spaces.
//!
//! A [`Space`] holds the truth: its areas, and a counted reference to the frame of each page in use. The
//! kernel's page table is only a cache of that, filled by faults, so any part of it can be thrown away.
//! A private page whose frame has another holder (a forked relative, or a file) is mapped read-only and
//! copied on the first write. A frame is always unmapped before its reference is dropped.

mod areas;
mod frame;
mod resident;

use alloc::{sync::Arc, vec::Vec};
use core::{ops::Range, ptr::NonNull};

pub use areas::{Area, Areas, Backing};
pub use frame::Frame;
use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use resident::{GROUP_BYTES, Resident};
use spin::Mutex;

use crate::{
    errno::{EACCES, EEXIST, EFAULT, EINVAL, ENOMEM, Result, require},
    heap,
    kernel::{Kernel, OutOfMemory, PageSize, PageTable, Rights, USER_END},
    limits,
};

pub const PAGE: u64 = PageSize::Small.bytes();
/// Nothing is mapped below this, so that a null pointer faults.
pub const LOWEST: u64 = 0x1_0000;
/// The main thread's stack ends here.
pub const STACK_TOP: u64 = USER_END;
/// Mappings go downwards from here, which leaves the stack room for its largest size and a gap.
pub const MAPPINGS_TOP: u64 = (STACK_TOP - 2 * limits::STACK.1) & !(PageSize::Huge.bytes() - 1);
pub const ANYWHERE: Range<u64> = LOWEST..MAPPINGS_TOP;
/// A generous figure for the heap that the bookkeeping of one area takes.
const AREA_BYTES: u64 = 320;

/// Small pages that a program may map although another part of the kernel owns them.
///
/// # Safety
/// Each page returned may be shown to the program, and lives as long as `self`.
#[allow(unsafe_code)]
pub unsafe trait Foreign: Send + Sync {
    /// The kernel address of page `index`, and whether the program may write to it.
    fn page(&self, index: u64) -> Option<(NonNull<u8>, bool)>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Execute,
}

/// Why an access cannot be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Unmapped,
    Denied,
    PastEndOfFile,
    OutOfMemory,
}

impl From<OutOfMemory> for Fault {
    fn from(_: OutOfMemory) -> Fault {
        Fault::OutOfMemory
    }
}

/// Where a new area goes.
pub enum Place {
    /// At its own start, in place of whatever is there.
    Replacing,
    /// At its own start, which must be free.
    Exactly,
    /// At its own start if that is free, and otherwise as high in this range as it fits.
    Within(Range<u64>),
}

pub struct Space {
    pub table: Arc<dyn PageTable>,
    kernel: &'static dyn Kernel,
    map: Mutex<Map>,
}

type Frames = Resident<Arc<Frame>>;

#[derive(Clone, Default)]
struct Map {
    areas: Areas,
    frames: Frames,
    /// What the large frames hold beyond a small page each.
    large_bytes: u64,
    /// From where the break began to where it is.
    heap: Range<u64>,
}

/// The pages of `length` bytes from `start`, if a program can have them.
pub fn pages(start: u64, length: u64) -> Option<Range<u64>> {
    let end = start.checked_add(length)?.checked_next_multiple_of(PAGE)?;
    (start.is_multiple_of(PAGE) && end <= USER_END).then_some(start..end)
}

impl Space {
    pub fn new(kernel: &'static dyn Kernel) -> Result<Space, OutOfMemory> {
        Ok(Space { table: kernel.new_page_table()?, kernel, map: Mutex::default() })
    }

    /// A copy for a child. As on Linux, the rings of perf events are left out.
    pub fn fork(&self) -> Result<Space, OutOfMemory> {
        let child = Space::new(self.kernel)?;
        let map = self.map.lock();
        self.afford(map.frames.heap_bytes(USER_END) + map.areas.len() as u64 * AREA_BYTES)?;
        self.table.write_protect(0, USER_END);
        let mut copy = map.clone();
        for ring in map.areas.iter().filter(|area| matches!(area.backing, Backing::Foreign(_))) {
            copy.areas.remove(&(ring.start..ring.end));
        }
        *child.map.lock() = copy;
        Ok(child)
    }

    /// Looks at the areas.
    pub fn areas<T>(&self, look: impl FnOnce(&Areas) -> T) -> T {
        look(&self.map.lock().areas)
    }

    /// The areas in `range`, one at a time and with no lock held in between.
    pub fn each(&self, mut range: Range<u64>) -> impl Iterator<Item = Area> {
        core::iter::from_fn(move || {
            self.areas(|areas| areas.first_in(range.clone())).inspect(|area| range.start = area.end)
        })
    }

    /// The bytes of memory in use.
    pub fn resident(&self) -> u64 {
        let map = self.map.lock();
        map.frames.len() * PAGE + map.large_bytes
    }

    /// Adds an area and returns it as placed. Large pages are taken at once, so that a lack of them is an
    /// error here and not a crash later.
    pub fn map(&self, mut area: Area, place: Place) -> Result<Area> {
        let (length, step) = (area.end - area.start, area.page.bytes());
        let mut large = Vec::new();
        if area.page != PageSize::Small {
            self.afford(length)?;
            heap::reserve(&mut large, (length / step) as usize)?;
            for _ in 0..length / step {
                large.push(Frame::zeroed(self.kernel, area.page)?);
            }
        }
        let mut map = self.map.lock();
        require(map.areas.len() < limits::MAPPINGS, ENOMEM)?;
        self.afford(AREA_BYTES + large.len() as u64 * GROUP_BYTES)?;
        let asked = area.start..area.end;
        let possible = asked.start >= LOWEST && asked.end <= USER_END && asked.start.is_multiple_of(step);
        match place {
            Place::Within(_) if possible && map.areas.is_free(&asked) => {}
            Place::Within(range) => {
                area.start = map.areas.find_room(range, length, step).ok_or(ENOMEM)?;
                area.end = area.start + length;
            }
            _ if !possible => return Err(EINVAL),
            Place::Exactly => require(map.areas.is_free(&asked), EEXIST)?,
            Place::Replacing => self.remove(&mut map, &asked)?,
        }
        map.large_bytes += large.len() as u64 * (step - PAGE);
        for (page, frame) in (area.start..area.end).step_by(step as usize).zip(large) {
            map.frames.insert(page, frame);
        }
        map.areas.insert(area.clone());
        Ok(area)
    }

    pub fn unmap(&self, range: &Range<u64>) -> Result<()> {
        self.remove(&mut self.map.lock(), range)
    }

    pub fn protect(&self, range: &Range<u64>, protection: u32) -> Result<()> {
        let mut map = self.map.lock();
        require(map.areas.covers(range), ENOMEM)?;
        require(
            protection & PROT_WRITE == 0 || map.areas.overlapping(range).all(|area| area.may_write),
            EACCES,
        )?;
        map.areas.check_cut(range)?;
        self.afford(AREA_BYTES)?;
        let mut done = range.start;
        while let Some(area) = map.areas.first_in(done..range.end) {
            done = area.end;
            let lost = area.protection & !protection;
            if lost & (PROT_READ | PROT_EXEC) != 0 || (protection == 0 && lost != 0) {
                self.table.unmap(area.start, area.end);
            } else if lost != 0 {
                self.table.write_protect(area.start, area.end);
            }
            map.areas.remove(&(area.start..area.end));
            map.areas.insert(Area { protection, ..area });
        }
        Ok(())
    }

    /// Forgets what private pages in `range` hold: they read as their backing again.
    pub fn discard(&self, range: &Range<u64>) -> Result<()> {
        let mut map = self.map.lock();
        require(map.areas.covers(range), ENOMEM)?;
        map.areas.check_cut(range)?;
        let mut done = range.start;
        while let Some(area) = map.areas.first_in(done..range.end) {
            done = area.end;
            if !area.shared {
                self.drop_frames(&mut map, area.start..area.end);
            }
        }
        Ok(())
    }

    /// Gives the pages of `old`, which lie in one area, a new `length`. They move to `target` if there is
    /// one, and otherwise only if they must and `may_move`.
    pub fn remap(&self, old: &Range<u64>, length: u64, target: Option<u64>, may_move: bool) -> Result<Area> {
        let mut map = self.map.lock();
        let mut area = map.areas.at(old.start).filter(|area| old.end <= area.end).ok_or(EFAULT)?.clipped(old);
        require(area.page == PageSize::Small && !matches!(area.backing, Backing::Foreign(_)), EINVAL)?;
        map.areas.check_cut(old)?;
        let fits = pages(old.start, length).is_some_and(|new| map.areas.is_free(&(old.end..new.end)));
        let moved = if fits && target.is_none() { 0 } else { map.frames.heap_bytes(old.end - old.start) };
        self.afford(AREA_BYTES + moved)?;
        let start = match target {
            Some(start) => {
                let new = pages(start, length).filter(|new| new.end <= old.start || old.end <= new.start);
                self.remove(&mut map, &new.filter(|_| start >= LOWEST).ok_or(EINVAL)?)?;
                start
            }
            None if fits => old.start,
            None => map.areas.find_room(ANYWHERE, length, PAGE).filter(|_| may_move).ok_or(ENOMEM)?,
        };
        let kept = old.start..old.end.min(old.start + length);
        self.drop_frames(&mut map, kept.end..old.end);
        if start != old.start {
            self.table.unmap(kept.start, kept.end);
            map.frames.shift(kept, start);
        }
        map.areas.remove(old);
        (area.start, area.end) = (start, start + length);
        map.areas.insert(area.clone());
        Ok(area)
    }

    pub fn start_heap(&self, start: u64) {
        self.map.lock().heap = start..start;
    }

    /// Moves the break if it can, and returns where it then is.
    pub fn set_break(&self, wanted: u64) -> u64 {
        let mut map = self.map.lock();
        let Range { start, end } = map.heap;
        if wanted < start || wanted > MAPPINGS_TOP || wanted.saturating_sub(end) > self.kernel.total_memory()
        {
            return end;
        }
        let (old, new) = (end.next_multiple_of(PAGE), wanted.next_multiple_of(PAGE));
        if new > old && map.areas.is_free(&(old..new)) {
            map.areas.insert(Area::zeroed(old..new, "[heap]"));
        } else if new > old || self.remove(&mut map, &(new..old)).is_err() {
            return end;
        }
        map.heap.end = wanted;
        wanted
    }

    /// Lets the main thread's stack reach `size` bytes, if nothing is in the way.
    pub fn grow_stack(&self, size: u64) {
        let mut map = self.map.lock();
        let start = STACK_TOP - size.min(limits::STACK.1).next_multiple_of(PAGE);
        let Some(lowest) = map.areas.overlapping(&(start..STACK_TOP)).next() else { return };
        if matches!(lowest.backing, Backing::Zero("[stack]")) && start < lowest.start {
            let more = Area { start, end: lowest.start, ..lowest.clone() };
            map.areas.insert(more);
        }
    }

    /// Makes `access` to `address` possible, or says why it is not.
    #[allow(unsafe_code)]
    pub fn fault(&self, address: u64, access: Access) -> Result<(), Fault> {
        let mut guard = self.map.lock();
        let Map { areas, frames, large_bytes, .. } = &mut *guard;
        let area = areas.at_again(address).ok_or(Fault::Unmapped)?;
        let needed = match access {
            Access::Read => PROT_READ | PROT_WRITE | PROT_EXEC,
            Access::Write => PROT_WRITE,
            Access::Execute => PROT_EXEC,
        };
        if area.protection & needed == 0 {
            return Err(Fault::Denied);
        }
        let page = address & !(area.page.bytes() - 1);
        let (frame, writable) = if let Backing::Foreign(owner) = &area.backing {
            let found = owner.page((area.offset + (page - area.start)) / PAGE);
            found.filter(|&(_, writable)| writable || access != Access::Write).ok_or(Fault::Denied)?
        } else {
            let frame = self.frame(area, (frames, large_bytes), page, access == Access::Write)?;
            (frame.start(), area.shared || Arc::strong_count(frame) == 1)
        };
        let rights =
            Rights { write: writable && area.protection & PROT_WRITE != 0, execute: area.is_executable() };
        // SAFETY: `frames` or the area keeps the frame alive, and each is unmapped before it is let go.
        Ok(unsafe { self.table.map(page, frame, area.page, rights) }?)
    }

    /// Stores into mapped memory whatever its protection, as a loader must. The space need not be in use.
    pub fn store(&self, mut address: u64, mut bytes: &[u8]) -> Result<(), Fault> {
        let mut guard = self.map.lock();
        let Map { areas, frames, large_bytes, .. } = &mut *guard;
        while !bytes.is_empty() {
            let area = areas.at(address).ok_or(Fault::Unmapped)?;
            let offset = address % area.page.bytes();
            let (now, later) = bytes.split_at(bytes.len().min((area.page.bytes() - offset) as usize));
            self.frame(area, (frames, large_bytes), address - offset, true)?.write(offset as usize, now);
            (address, bytes) = (address + now.len() as u64, later);
        }
        Ok(())
    }

    /// Reads mapped memory without bringing it into the page table, and returns how many bytes there were.
    pub fn load(&self, address: u64, to: &mut [u8]) -> usize {
        let mut guard = self.map.lock();
        let Map { areas, frames, large_bytes, .. } = &mut *guard;
        let mut done = 0;
        while done < to.len() {
            let at = address.wrapping_add(done as u64);
            let Some(area) = areas.at(at).filter(|area| !matches!(area.backing, Backing::Foreign(_))) else {
                break;
            };
            let offset = at % area.page.bytes();
            let Ok(frame) = self.frame(area, (frames, large_bytes), at - offset, false) else { break };
            let length = (to.len() - done).min((area.page.bytes() - offset) as usize);
            frame.read(offset as usize, &mut to[done..done + length]);
            done += length;
        }
        done
    }

    /// A name for the byte at `address` that is the same in every process that shares it.
    pub fn identify(&self, address: u64) -> Result<(usize, u64), Fault> {
        let mut guard = self.map.lock();
        let Map { areas, frames, large_bytes, .. } = &mut *guard;
        let area = areas.at(address).ok_or(Fault::Unmapped)?;
        if !area.shared || matches!(area.backing, Backing::Foreign(_)) {
            return Ok((core::ptr::from_ref(self).addr(), address));
        }
        let offset = address % area.page.bytes();
        Ok((self.frame(area, (frames, large_bytes), address - offset, false)?.start().addr().get(), offset))
    }

    /// The frame of `page`: made if it is missing, and if it is private and to be written, ours alone.
    fn frame<'a>(
        &self,
        area: &Area,
        (frames, large_bytes): (&'a mut Frames, &mut u64),
        page: u64,
        write: bool,
    ) -> Result<&'a Arc<Frame>, Fault> {
        let frame = frames.get_or_make(page, || match &area.backing {
            Backing::File(node) => {
                self.afford(GROUP_BYTES)?;
                let index = (area.offset + (page - area.start)) / PAGE;
                let mut data = node.data().map_err(|_| Fault::PastEndOfFile)?;
                data.page(index, area.shared && area.may_write)
            }
            _ => {
                let frame = Frame::zeroed(self.kernel, area.page)?;
                *large_bytes += area.page.bytes() - PAGE;
                Ok(frame)
            }
        })?;
        if write && !area.shared && Arc::strong_count(frame) > 1 {
            let copy = frame.duplicate()?;
            self.table.unmap(page, page + area.page.bytes());
            *frame = copy;
        }
        Ok(frame)
    }

    fn remove(&self, map: &mut Map, range: &Range<u64>) -> Result<()> {
        if !map.areas.is_free(range) {
            map.areas.check_cut(range)?;
            if map.areas.at(range.start).is_some_and(|area| area.start < range.start && range.end < area.end)
            {
                self.afford(AREA_BYTES)?;
            }
            self.drop_frames(map, range.clone());
            map.areas.remove(range);
        }
        Ok(())
    }

    fn drop_frames(&self, map: &mut Map, range: Range<u64>) {
        if !range.is_empty() {
            self.table.unmap(range.start, range.end);
            map.frames.remove(range, |_, frame| map.large_bytes -= frame.size().bytes() - PAGE);
        }
    }

    fn afford(&self, bytes: u64) -> Result<(), OutOfMemory> {
        heap::charge(self.kernel, bytes)
    }
}
