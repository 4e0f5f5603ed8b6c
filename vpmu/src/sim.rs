//! A small, repeatable simulation of caches, TLBs and a branch predictor.
//!
//! It shows where a program misses, and predicts no real processor's time. Each CPU has all levels to itself,
//! looked up by linear address, with LRU replacement and no prefetcher. An instruction takes one cycle, plus
//! the whole penalty of every miss.

use crate::{Event, Tally};

/// Top-down slots in a cycle.
pub const SLOTS_PER_CYCLE: u64 = 4;
const MISPREDICT_CYCLES: u64 = 15;
const WALK_CYCLES: u64 = 30;
const STORE_FORWARD_CYCLES: u64 = 10;

/// Where a line was found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    /// 32 KiB each for data and instructions, 8 ways.
    #[default]
    L1,
    /// 512 KiB, 8 ways.
    L2,
    /// 8 MiB, 16 ways.
    L3,
    /// In no cache.
    Memory,
}

impl Level {
    pub(crate) const ALL: [Level; 4] = [Level::L1, Level::L2, Level::L3, Level::Memory];

    /// The cycles that a load from this level takes.
    pub const fn latency(self) -> u64 {
        [5, 14, 50, 200][self as usize]
    }

    pub(crate) fn load_event(self) -> Event {
        [Event::LoadL1, Event::LoadL2, Event::LoadL3, Event::LoadMemory][self as usize]
    }
}

/// One load, store or fetch, and what it met.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// The linear address.
    pub address: u64,
    /// The level that had the line.
    pub level: Level,
    /// Whether it missed every TLB.
    pub walked: bool,
}

/// Why memory is accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To read data.
    Load,
    /// To write data.
    Store,
    /// To run it.
    Fetch,
}

impl Access {
    /// The cycles that it took.
    pub fn latency(self) -> u64 {
        self.level.latency() + if self.walked { WALK_CYCLES } else { 0 }
    }

    /// The miss events that it causes.
    pub fn misses(self, purpose: Purpose) -> impl Iterator<Item = Event> {
        use Event::*;
        let (walk, levels) = match purpose {
            Purpose::Load => (LoadWalk, [LoadL2, LoadL3, LoadMemory]),
            Purpose::Store => (StoreWalk, [StoreL2, StoreL3, StoreMemory]),
            Purpose::Fetch => (FetchWalk, [FetchL2, FetchL3, FetchMemory]),
        };
        let level = (self.level as usize).checked_sub(1).map(|below_l1| levels[below_l1]);
        self.walked.then_some(walk).into_iter().chain(level)
    }
}

/// The cycles that one such event adds. A store's own miss hides in the store buffer.
pub const fn penalty(event: Event) -> u64 {
    use Event::*;
    match event {
        Mispredicts => MISPREDICT_CYCLES,
        LoadL2 | FetchL2 => Level::L2.latency() - Level::L1.latency(),
        LoadL3 | FetchL3 => Level::L3.latency() - Level::L1.latency(),
        LoadMemory | FetchMemory => Level::Memory.latency() - Level::L1.latency(),
        LoadWalk | StoreWalk | FetchWalk => WALK_CYCLES,
        StoreForwardBlocks => STORE_FORWARD_CYCLES,
        _ => 0,
    }
}

/// Cycles spent retiring, on bad speculation, in the front end and in the back end.
pub(crate) fn top_down(tally: &Tally) -> [u64; 4] {
    use Event::*;
    let cycles = |events: &[Event]| events.iter().map(|&event| tally[event] * penalty(event)).sum::<u64>();
    let (speculation, front) = (cycles(&[Mispredicts]), cycles(&[FetchL2, FetchL3, FetchMemory, FetchWalk]));
    let retiring = tally[ReferenceCycles];
    [retiring, speculation, front, tally[Cycles].saturating_sub(retiring + speculation + front)]
}

/// A set-associative table of tags, each set ordered from the most recently used.
struct Cache<const SETS: usize, const WAYS: usize>(Box<[[u64; WAYS]; SETS]>);

impl<const SETS: usize, const WAYS: usize> Default for Cache<SETS, WAYS> {
    fn default() -> Self {
        Cache(vec![[u64::MAX; WAYS]; SETS].try_into().expect("the length is SETS"))
    }
}

impl<const SETS: usize, const WAYS: usize> Cache<SETS, WAYS> {
    #[inline]
    fn is_newest(&self, tag: u64) -> bool {
        self.0[tag as usize % SETS][0] == tag
    }

    fn holds(&self, tag: u64) -> bool {
        self.0[tag as usize % SETS].contains(&tag)
    }

    /// Makes `tag` the newest of its set, and says whether it was there.
    #[inline]
    fn touch(&mut self, tag: u64) -> bool {
        let mut carried = tag;
        self.0[tag as usize % SETS].iter_mut().any(|way| {
            carried = std::mem::replace(way, carried);
            carried == tag
        })
    }

    fn clear(&mut self) {
        self.0.fill([u64::MAX; WAYS]);
    }
}

/// The caches and TLBs of one CPU. The first-level arrays hold the data side, then the instruction side.
#[derive(Default)]
pub struct Memory {
    l1: [Cache<64, 8>; 2],
    l2: Cache<1024, 8>,
    l3: Cache<8192, 16>,
    /// Always in pieces of 4 KiB.
    tlb: [Cache<16, 4>; 2],
    /// Whole pages of any size.
    shared_tlb: Cache<256, 8>,
}

impl Memory {
    /// Whether the access hits and changes nothing, so that [`Memory::access`] can be skipped.
    #[inline]
    pub fn is_repeat(&self, address: u64, purpose: Purpose) -> bool {
        let side = usize::from(purpose == Purpose::Fetch);
        self.l1[side].is_newest(address >> 6) && self.tlb[side].is_newest(address >> 12)
    }

    /// Looks `address` up and brings it in. A page walk asks `page_shift` for the log2 of the page's size.
    #[inline]
    pub fn access(&mut self, address: u64, purpose: Purpose, page_shift: impl FnOnce() -> u32) -> Access {
        let (side, line) = (usize::from(purpose == Purpose::Fetch), address >> 6);
        let walked = !self.tlb[side].touch(address >> 12) && {
            let tag = |shift: u32| address >> shift | u64::from(shift) << 56;
            let known = [12, 21, 30].into_iter().find(|&shift| self.shared_tlb.holds(tag(shift)));
            !self.shared_tlb.touch(tag(known.unwrap_or_else(page_shift)))
        };
        let level = if self.l1[side].touch(line) {
            Level::L1
        } else if self.l2.touch(line) {
            Level::L2
        } else if self.l3.touch(line) {
            Level::L3
        } else {
            Level::Memory
        };
        Access { address, level, walked }
    }

    /// Forgets every translation, as a write to CR3 does.
    pub fn flush_tlbs(&mut self) {
        self.tlb.iter_mut().for_each(Cache::clear);
        self.shared_tlb.clear();
    }
}

const DIRECTIONS: usize = 1 << 14;
const TARGETS: usize = 1 << 12;
const RETURNS: usize = 32;

/// Two-bit counters indexed by address and global history, the last target of each indirect branch, and a
/// stack of return addresses. Each method says whether the branch was mispredicted.
pub struct Predictor {
    directions: [u8; DIRECTIONS],
    history: usize,
    targets: [u16; TARGETS],
    returns: [u16; RETURNS],
    depth: usize,
}

impl Default for Predictor {
    fn default() -> Predictor {
        Predictor {
            directions: [1; DIRECTIONS],
            history: 0,
            targets: [0; TARGETS],
            returns: [0; RETURNS],
            depth: 0,
        }
    }
}

impl Predictor {
    /// A conditional branch.
    #[inline]
    pub fn conditional(&mut self, address: u64, taken: bool) -> bool {
        let confidence = &mut self.directions[(address as usize ^ self.history) % DIRECTIONS];
        let wrong = (*confidence >= 2) != taken;
        *confidence = [[0, 0, 1, 2], [1, 2, 3, 3]][usize::from(taken)][usize::from(*confidence & 3)];
        self.history = self.history << 1 | usize::from(taken);
        wrong
    }

    /// An indirect jump or call. Targets are compared by their offset in the page.
    pub fn indirect(&mut self, address: u64, target: u16) -> bool {
        std::mem::replace(&mut self.targets[address as usize % TARGETS], target) != target
    }

    /// Notes where a call will return to.
    pub fn call(&mut self, back: u16) {
        self.depth = (self.depth + 1) % RETURNS;
        self.returns[self.depth] = back;
    }

    /// A return.
    pub fn back(&mut self, target: u16) -> bool {
        let expected = self.returns[self.depth];
        self.depth = (self.depth + RETURNS - 1) % RETURNS;
        expected != target
    }
}
