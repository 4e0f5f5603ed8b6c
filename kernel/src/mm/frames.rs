//! The allocator of physical memory: one bit per 4 KiB frame, lowest free run first.
//!
//! Taking the lowest run keeps addresses repeatable and leaves the top of memory whole for huge
//! pages. Charged frames, which are what programs and their page tables get, come from the CPU's own NUMA
//! node first. Summaries above the bits find the next free frame without a walk over those in use.
//! Every charge comes down to [`spare`], which is where a test can make memory run out.

use super::{PAGE, clear, direct};
use crate::arch::context::OutsideNmi;
use crate::sync::IrqLock;
use crate::upcalls;
use core::ops::Range;
use core::sync::atomic::AtomicU64;

/// The first megabyte is left for starting other CPUs.
const FIRST: u64 = 0x10_0000 / PAGE;

/// Each is a 64th of the one below, so the last is one word for up to 256 TiB.
const LEVELS: usize = 6;

struct Bitmap {
    /// In the first, a set bit is a free frame. In each other, it is a word of the level below that is not zero.
    levels: [&'static mut [u64]; LEVELS],
    /// No frame below this one is free.
    lowest: u64,
    free: u64,
    total: u64,
    /// The frames' worth that the heap has taken from the reserve.
    debt: u64,
    shortage: Shortage,
    /// Whether some memory is nearer to a CPU than the rest.
    has_nodes: bool,
}

/// A lack of memory that a test has planned.
#[derive(Clone, Copy)]
pub struct Shortage {
    /// The charge that fails, counted from 1.
    pub after: u64,
    /// Whether no frame can be had from then on.
    pub lasts: bool,
}

impl Shortage {
    pub const NONE: Self = Self { after: 0, lasts: false };
}

static FRAMES: IrqLock<Bitmap> = IrqLock::new(
    "frames",
    Bitmap {
        levels: [&mut [], &mut [], &mut [], &mut [], &mut [], &mut []],
        lowest: 0,
        free: 0,
        total: 0,
        debt: 0,
        shortage: Shortage::NONE,
        has_nodes: false,
    },
);

fn with_frames<R>(work: impl FnOnce(&mut Bitmap) -> R) -> R {
    FRAMES.with(&OutsideNmi::check("allocating or freeing frames"), work)
}

/// Splits a run of frames into word indices and the bits that it covers in each.
fn masks(run: Range<u64>) -> impl Iterator<Item = (usize, u64)> {
    (run.start / 64..run.end.div_ceil(64)).map(move |word| {
        let (low, high) = (run.start.saturating_sub(word * 64), (run.end - word * 64).min(64));
        (word as usize, (u64::MAX << low) & (u64::MAX >> (64 - high)))
    })
}

impl Bitmap {
    fn release(&mut self, run: Range<u64>) {
        self.lowest = self.lowest.min(run.start);
        self.free += run.end - run.start;
        for (word, mask) in masks(run) {
            assert!(self.levels[0][word] & mask == 0, "a frame was freed twice");
            self.flip(word, mask);
        }
    }

    /// Flips the bits of `mask` in a word of frames, and has the summaries follow.
    fn flip(&mut self, mut word: usize, mut mask: u64) {
        for words in &mut self.levels {
            words[word] ^= mask;
            if words[word] != 0 && words[word] != mask {
                break;
            }
            (word, mask) = (word / 64, 1 << (word % 64));
        }
    }

    /// The first set bit of a level at or after `start`.
    fn next_set(&self, level: usize, start: u64) -> Option<u64> {
        let words = self.levels.get(level)?;
        let (word, bits) = match words.get(start as usize / 64)? & u64::MAX << (start % 64) {
            0 => self.next_set(level + 1, start / 64 + 1).map(|word| (word, words[word as usize]))?,
            bits => (start / 64, bits),
        };
        Some(word * 64 + u64::from(bits.trailing_zeros()))
    }

    fn first_used(&self, run: Range<u64>) -> Option<u64> {
        masks(run).find_map(|(word, mask)| {
            let bits = !self.levels[0][word] & mask;
            (bits != 0).then(|| word as u64 * 64 + u64::from(bits.trailing_zeros()))
        })
    }

    fn unused(&self) -> u64 {
        if self.shortage.lasts && self.shortage.after == 0 { 0 } else { self.free }
    }

    fn spare(&mut self) -> u64 {
        let refused = self.shortage.after == 1;
        self.shortage.after = self.shortage.after.saturating_sub(1);
        if refused { 0 } else { self.unused().saturating_sub(self.debt) }
    }

    fn end(&self) -> u64 {
        self.levels[0].len() as u64 * 64
    }

    #[inline]
    fn take(&mut self, count: u64, align: u64, tries: u64) -> Option<u64> {
        self.unused().checked_sub(count)?;
        // Most calls are for one frame, and find it in the word of the last, which they do not use up.
        match self.levels[0].get_mut(self.lowest as usize / 64) {
            Some(word) if count == 1 && align == 1 && *word & word.wrapping_sub(1) != 0 => {
                self.lowest = self.lowest / 64 * 64 + u64::from(word.trailing_zeros());
                *word &= *word - 1;
                self.free -= 1;
                Some(self.lowest)
            }
            _ => self.take_lowest(count, align, tries),
        }
    }

    #[inline(never)]
    fn take_lowest(&mut self, count: u64, align: u64, tries: u64) -> Option<u64> {
        self.lowest = self.next_set(0, self.lowest)?;
        self.take_within(self.lowest..self.end(), count, align, tries)
    }

    /// The first run on this CPU's node, or else anywhere.
    #[inline(never)]
    fn take_near(&mut self, count: u64, align: u64) -> Option<u64> {
        let near = upcalls::nearby_memory().iter().cloned().map(whole_frames).find_map(|within| {
            let within = self.next_set(0, within.start)?..within.end.min(self.end());
            self.take_within(within, count, align, u64::MAX)
        });
        near.or_else(|| self.take(count, align, u64::MAX))
    }

    #[inline(always)]
    fn take_within(&mut self, within: Range<u64>, count: u64, align: u64, mut tries: u64) -> Option<u64> {
        let Range { mut start, end } = within;
        loop {
            tries = tries.checked_sub(1)?;
            start = start.next_multiple_of(align);
            let run = start..start.checked_add(count).filter(|&last| last <= end)?;
            match self.first_used(run.clone()) {
                Some(used) => start = self.next_set(0, used)?,
                None => break masks(run).for_each(|(word, mask)| self.flip(word, mask)),
            }
        }
        self.free -= count;
        Some(start)
    }
}

/// The whole frames of a range of bytes that this allocator manages.
fn whole_frames(bytes: Range<u64>) -> Range<u64> {
    bytes.start.div_ceil(PAGE).max(FIRST)..bytes.end / PAGE
}

/// # Safety
/// This runs once, and nothing else uses the ranges.
pub unsafe fn init(usable: super::Usable) {
    clear::init();
    let mut end = 0;
    usable(&mut |range| end = if range.is_empty() { end } else { end.max(range.end / PAGE) });
    let lengths: [u64; LEVELS] = core::array::from_fn(|level| end.div_ceil(64 << (6 * level)));
    let words: u64 = lengths.iter().sum();
    let own_frames = (words * 8).div_ceil(PAGE);
    let mut home = u64::MAX;
    usable(&mut |range| {
        let run = whole_frames(range);
        if run.start + own_frames <= run.end {
            home = home.min(run.start);
        }
    });
    with_frames(|frames| {
        // SAFETY: the frames at `home` are usable, low enough to be mapped, and never released.
        let mut all: &mut [u64] = unsafe {
            direct::<u64>(home * PAGE).write_bytes(0, words as usize);
            core::slice::from_raw_parts_mut(direct(home * PAGE), words as usize)
        };
        frames.levels = lengths.map(|length| all.split_off_mut(..length as usize).unwrap_or_default());
        usable(&mut |range| {
            let mut run = whole_frames(range);
            run.start += if run.start == home { own_frames } else { 0 };
            if !run.is_empty() {
                frames.release(run);
            }
        });
        frames.total = frames.free;
    });
}

/// `count` frames in a row, aligned to `align` frames, with any content and uncharged.
pub fn allocate(count: u64, align: u64) -> Option<u64> {
    search(count, align, u64::MAX)
}

/// Like [`allocate`], but it looks in at most `tries` places.
pub(super) fn search(count: u64, align: u64, tries: u64) -> Option<u64> {
    with_frames(|frames| frames.take(count, align, tries)).map(|frame| frame * PAGE)
}

/// How many frames [`allocate`] could give, one at a time.
pub fn unused() -> u64 {
    with_frames(|frames| frames.unused())
}

/// How many frames programs and commands may still take. Each call is a charge.
pub fn spare() -> u64 {
    with_frames(Bitmap::spare)
}

pub(super) fn set_debt(count: u64) {
    with_frames(|frames| frames.debt = count);
}

/// Plans a shortage, and returns what was left of the last plan.
pub fn plan(shortage: Shortage) -> Shortage {
    with_frames(|frames| core::mem::replace(&mut frames.shortage, shortage))
}

/// `count` frames in a row, aligned to `align` frames and with any content, if there are that many to spare.
#[inline]
pub fn allocate_charged(count: u64, align: u64) -> Option<u64> {
    let take = |frames: &mut Bitmap| match frames.has_nodes {
        true => frames.take_near(count, align),
        false => frames.take(count, align, u64::MAX),
    };
    Some(with_frames(|frames| (frames.spare() >= count).then(|| take(frames)))?? * PAGE)
}

/// The same, zeroed.
pub fn allocate_zeroed(count: u64, align: u64) -> Option<u64> {
    let address = allocate_charged(count, align)?;
    // SAFETY: the frames were just allocated, and the direct map covers them.
    unsafe { clear::frames(address, count) };
    Some(address)
}

/// `count` zeroed words that are the caller's for good, and that hardware may write to: they are in every
/// address space, with their Accessed and Dirty bits set.
pub fn leak_words(count: usize) -> Option<&'static [AtomicU64]> {
    let start = allocate_zeroed((count as u64 * 8).div_ceil(PAGE), 1)?;
    // SAFETY: the frames are zeroed, and are never freed.
    Some(unsafe { core::slice::from_raw_parts(direct(start), count) })
}

/// Gives frames back.
///
/// # Safety
/// They came from this allocator, and nothing uses or maps them any more.
pub unsafe fn free(address: u64, count: u64) {
    with_frames(|frames| frames.release(address / PAGE..address / PAGE + count));
}

/// From now on, charged frames come from [`upcalls::nearby_memory`] first.
pub fn prefer_nearby() {
    with_frames(|frames| frames.has_nodes = true);
}

/// An address that no frame is at or above.
pub fn end() -> u64 {
    with_frames(|frames| frames.end() * PAGE)
}

/// The bytes that are free among these addresses.
pub fn free_within(bytes: Range<u64>) -> u64 {
    let run = whole_frames(bytes.start..bytes.end.min(end()));
    let free = |(word, mask): (usize, u64)| with_frames(|frames| frames.levels[0][word] & mask).count_ones();
    if run.is_empty() { 0 } else { masks(run).map(|word| u64::from(free(word)) * PAGE).sum() }
}

/// Frames in all, and free.
pub(super) fn usage() -> (u64, u64) {
    with_frames(|frames| (frames.total, frames.free))
}
