//! Where a sampled load or store found its data: from a PEBS record's data source to perf's
//! `perf_mem_data_src`.
//!
//! The low bits of the source are a code, which each generation reads its own way, and the bits above it are
//! flags that move about. Both are tables here.

// Fields of `perf_mem_data_src`.
const OP_NA: u64 = 0x01;
const OP_LOAD: u64 = 0x02;
const OP_STORE: u64 = 0x04;
const LEVEL_NA: u64 = 0x01 << 5;
const HIT: u64 = 0x02 << 5;
const MISS: u64 = 0x04 << 5;
const SNOOP_NA: u64 = 0x01 << 19;
const SNOOP_NONE: u64 = 0x02 << 19;
const SNOOP_HIT: u64 = 0x04 << 19;
const SNOOP_MISS: u64 = 0x08 << 19;
const SNOOP_HITM: u64 = 0x10 << 19;
const LOCK_NA: u64 = 0x01 << 24;
const LOCKED: u64 = 0x02 << 24;
const TLB_NA: u64 = 0x01 << 26;
const TLB_HIT_L1_OR_L2: u64 = (0x02 | 0x08 | 0x10) << 26;
const TLB_MISS_L2: u64 = (0x04 | 0x10) << 26;
const REMOTE: u64 = 1 << 37;
const SNOOP_FORWARD: u64 = 1 << 38;
const BLOCK_NA: u64 = 0x01 << 40;
const BLOCK_DATA: u64 = 0x02 << 40;
const BLOCK_ADDRESS: u64 = 0x04 << 40;

/// A level in both of perf's notations: the older flag, where there is one, and the number.
const fn level(flag: u64, number: u64) -> u64 {
    flag << 5 | number << 33
}

const L1: u64 = level(0x08, 1);
const L2: u64 = level(0x20, 2);
const L3: u64 = level(0x40, 3);
const L4: u64 = level(0, 4);
const L2_MISS_BUFFER: u64 = level(0, 5);
const MEMORY_SIDE_CACHE: u64 = level(0, 6);
const ANY_CACHE: u64 = level(0, 0xB);
const FILL_BUFFER: u64 = level(0x10, 0xC);
const LOCAL_RAM: u64 = level(0x80, 0xD);
const REMOTE_RAM: u64 = level(0, 0xD) | REMOTE;
const IO: u64 = level(0x1000, 0xF);
const UNCACHED: u64 = level(0x2000, 0xF);
const UNKNOWN: u64 = LEVEL_NA | level(0, 0xF) | SNOOP_NA;

/// What the records of an event say about memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Access {
    /// Nothing.
    #[default]
    None,
    /// An address alone, of a load.
    Load,
    /// An address alone, of a load or a store.
    Either,
    /// An address and, up to Ice Lake, whether the store hit the first-level cache.
    Store,
    /// An address, a source and a latency, of a load.
    TimedLoad,
    /// The same of a store.
    TimedStore,
}

/// One generation's layout of the data source and latency fields.
#[derive(Debug)]
pub struct Encoding {
    levels: &'static [u64],
    code_mask: u64,
    stlb_miss: u64,
    locked: u64,
    data_block: u64,
    address_block: u64,
    /// Whether the latency field holds the instruction's latency in bits 15:0 and the cache's in 47:32,
    /// rather than one value.
    pub split_latency: bool,
}

const BIG_CORE_LEVELS: [u64; 16] = [
    MISS | level(0, 3) | SNOOP_NA,
    HIT | L1 | SNOOP_NONE,
    HIT | FILL_BUFFER | SNOOP_NONE,
    HIT | L2 | SNOOP_NONE,
    HIT | L3 | SNOOP_NONE,
    HIT | L3 | SNOOP_MISS,
    HIT | L3 | SNOOP_HIT,
    HIT | L3 | SNOOP_HITM,
    HIT | L4 | SNOOP_HIT,
    HIT | L4 | REMOTE | SNOOP_HIT,
    HIT | LOCAL_RAM | SNOOP_HIT,
    HIT | REMOTE_RAM | SNOOP_NONE,
    HIT | ANY_CACHE | REMOTE | SNOOP_FORWARD,
    HIT | ANY_CACHE | REMOTE | SNOOP_HITM,
    HIT | IO | SNOOP_NONE,
    HIT | UNCACHED | SNOOP_NONE,
];

const fn amend<const N: usize>(mut levels: [u64; N], mut changes: &[(usize, u64)]) -> [u64; N] {
    while let [(code, level), rest @ ..] = changes {
        levels[*code] = *level;
        changes = rest;
    }
    levels
}

pub const SKYLAKE: Encoding = Encoding {
    levels: &BIG_CORE_LEVELS,
    code_mask: 0xF,
    stlb_miss: 1 << 4,
    locked: 1 << 5,
    data_block: 0,
    address_block: 0,
    split_latency: false,
};

pub const GOLDEN_COVE: Encoding =
    Encoding { data_block: 1 << 6, address_block: 1 << 7, split_latency: true, ..SKYLAKE };

pub const LION_COVE: Encoding = Encoding {
    levels: &amend(
        [UNKNOWN; 0x12],
        &[
            (0x01, HIT | L1 | SNOOP_NONE),
            (0x02, HIT | L1 | SNOOP_NONE),
            (0x03, HIT | FILL_BUFFER | SNOOP_NONE),
            (0x05, HIT | L2 | SNOOP_NONE),
            (0x06, HIT | L2_MISS_BUFFER | SNOOP_NONE),
            (0x08, HIT | L3 | SNOOP_NONE),
            (0x0C, HIT | L3 | SNOOP_FORWARD),
            (0x0D, HIT | L3 | SNOOP_HITM),
            (0x0F, MISS | L3 | SNOOP_HITM),
            (0x10, HIT | MEMORY_SIDE_CACHE | SNOOP_NONE),
            (0x11, HIT | LOCAL_RAM | SNOOP_NONE),
        ],
    ),
    code_mask: 0xFF,
    stlb_miss: 1 << 10,
    locked: 1 << 11,
    data_block: 1 << 12,
    address_block: 1 << 13,
    split_latency: true,
};

pub const GRACEMONT: Encoding = Encoding {
    levels: &amend(
        BIG_CORE_LEVELS,
        &[
            (0x5, HIT | L3 | SNOOP_HIT),
            (0x6, HIT | L3 | SNOOP_HITM),
            (0x8, HIT | L3 | SNOOP_FORWARD),
            (0x9, HIT | ANY_CACHE | REMOTE | SNOOP_HITM),
            (0xB, HIT | REMOTE_RAM | SNOOP_HIT),
            (0xC, HIT | LOCAL_RAM | SNOOP_NONE | SNOOP_MISS),
            (0xD, HIT | REMOTE_RAM | SNOOP_NONE | SNOOP_MISS),
        ],
    ),
    locked: 1 << 4,
    stlb_miss: 1 << 5,
    address_block: 0,
    ..GOLDEN_COVE
};

pub const CRESTMONT: Encoding = Encoding {
    levels: &amend(
        BIG_CORE_LEVELS,
        &[
            (0x7, HIT | L3 | SNOOP_FORWARD),
            (0x8, HIT | L3 | SNOOP_HITM),
            (0x9, HIT | ANY_CACHE | REMOTE | SNOOP_HITM),
            (0xA, HIT | LOCAL_RAM | SNOOP_NONE),
        ],
    ),
    code_mask: 0x1F,
    locked: 1 << 5,
    stlb_miss: 1 << 6,
    data_block: 1 << 7,
    ..GRACEMONT
};

impl Encoding {
    /// The `perf_mem_data_src` of a record whose data source field is `source`.
    #[inline]
    pub fn decode(&self, access: Access, source: u64) -> u64 {
        const NO_DETAIL: u64 = LOCK_NA | TLB_NA;
        let flag = |mask: u64, value: u64| if source & mask != 0 { value } else { 0 };
        let (operation, blocks) = match access {
            Access::None | Access::Either => return OP_NA | UNKNOWN | NO_DETAIL,
            Access::Load => return OP_LOAD | UNKNOWN | NO_DETAIL,
            Access::Store if self.split_latency => return OP_STORE | UNKNOWN | NO_DETAIL,
            Access::Store => {
                return OP_STORE | L1 | SNOOP_NA | NO_DETAIL | if source & 1 != 0 { HIT } else { MISS };
            }
            Access::TimedLoad => {
                (OP_LOAD, flag(self.data_block, BLOCK_DATA) | flag(self.address_block, BLOCK_ADDRESS))
            }
            Access::TimedStore => (OP_STORE, 0),
        };
        let level = self.levels.get((source & self.code_mask) as usize).copied().unwrap_or(UNKNOWN);
        let tlb = if source & self.stlb_miss != 0 { TLB_MISS_L2 } else { TLB_HIT_L1_OR_L2 };
        operation | level | tlb | flag(self.locked, LOCKED) | if blocks == 0 { BLOCK_NA } else { blocks }
    }
}
