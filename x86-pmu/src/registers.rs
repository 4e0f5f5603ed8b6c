//! The PMU's registers, by the names of the Intel SDM (volume 3, "Performance Monitoring", and volume 4),
//! those of AMD's that differ, and the numbering of its counters.

use core::fmt;

/// Addresses of model-specific registers.
pub mod msr {
    pub const PMC0: u32 = 0xC1;
    pub const PERFEVTSEL0: u32 = 0x186;
    pub const MISC_ENABLE: u32 = 0x1A0;
    pub const OFFCORE_RSP_0: u32 = 0x1A6;
    pub const OFFCORE_RSP_1: u32 = 0x1A7;
    pub const LBR_SELECT: u32 = 0x1C8;
    pub const LBR_TOS: u32 = 0x1C9;
    pub const DEBUGCTL: u32 = 0x1D9;
    pub const FIXED_CTR0: u32 = 0x309;
    pub const PERF_METRICS: u32 = 0x329;
    pub const PERF_CAPABILITIES: u32 = 0x345;
    pub const FIXED_CTR_CTRL: u32 = 0x38D;
    pub const GLOBAL_STATUS: u32 = 0x38E;
    pub const GLOBAL_CTRL: u32 = 0x38F;
    pub const GLOBAL_STATUS_RESET: u32 = 0x390;
    pub const PEBS_ENABLE: u32 = 0x3F1;
    pub const PEBS_DATA_CFG: u32 = 0x3F2;
    pub const PEBS_BASE: u32 = 0x3F4;
    pub const PEBS_INDEX: u32 = 0x3F5;
    pub const PEBS_LD_LAT: u32 = 0x3F6;
    pub const PEBS_FRONTEND: u32 = 0x3F7;
    /// The full-width alias of `PMC0`.
    pub const A_PMC0: u32 = 0x4C1;
    pub const DS_AREA: u32 = 0x600;
    /// The first of each bank of legacy branch records, and then of architectural ones.
    pub const LBR_FROM: u32 = 0x680;
    pub const LBR_TO: u32 = 0x6C0;
    pub const LBR_INFO: u32 = 0xDC0;
    pub const ARCH_LBR_INFO: u32 = 0x1200;
    pub const ARCH_LBR_FROM: u32 = 0x1500;
    pub const ARCH_LBR_TO: u32 = 0x1600;
    pub const ARCH_LBR_CTL: u32 = 0x14CE;
    pub const ARCH_LBR_DEPTH: u32 = 0x14CF;
    /// From version 6 each counter has a block of four registers: the count, the event select, `CFG_B`, `CFG_C`.
    pub const V6_GP0_CTR: u32 = 0x1900;
    pub const V6_FIXED0_CTR: u32 = 0x1980;
}

/// Fields of `IA32_PERFEVTSELx`.
pub mod select {
    /// The event and its unit mask: together, the event's code.
    pub const CODE: u64 = 0xFFFF;
    pub const USR: u64 = 1 << 16;
    pub const OS: u64 = 1 << 17;
    pub const EDGE: u64 = 1 << 18;
    pub const INT: u64 = 1 << 20;
    pub const ANY_THREAD: u64 = 1 << 21;
    pub const ENABLE: u64 = 1 << 22;
    pub const INVERT: u64 = 1 << 23;
    pub const CMASK: u64 = 0xFF << 24;
    pub const ADAPTIVE: u64 = 1 << 34;
    pub const EQUAL: u64 = 1 << 36;
    pub const UMASK2: u64 = 0xFF << 40;
}

/// Fields of `IA32_FIXED_CTR_CTRL` for fixed counter 0. Those of counter `j` are `4 * j` bits higher.
pub mod fixed {
    pub const OS: u64 = 1 << 0;
    pub const USR: u64 = 1 << 1;
    pub const ANY_THREAD: u64 = 1 << 2;
    pub const PMI: u64 = 1 << 3;
    pub const ADAPTIVE: u64 = 1 << 32;
}

/// Fields of `IA32_PERF_CAPABILITIES`.
pub mod capabilities {
    pub const LBR_FORMAT: u64 = 0x3F;
    pub const PEBS_FORMAT_SHIFT: u32 = 8;
    pub const FULL_WIDTH_WRITES: u64 = 1 << 13;
    pub const PEBS_BASELINE: u64 = 1 << 14;
    pub const PERF_METRICS: u64 = 1 << 15;
    pub const RETIRE_LATENCY: u64 = 1 << 17;
}

/// Fields of `IA32_DEBUGCTL`.
pub mod debug_control {
    pub const LBR: u64 = 1 << 0;
    /// TR, BTS and BTINT.
    pub const BRANCH_TRACE: u64 = 0b111 << 6;
    /// For branch records, and for counters.
    pub const FREEZE_ON_PMI: u64 = 0b11 << 11;
    pub const FREEZE_LBR_ON_PMI: u64 = 1 << 11;
}

/// Fields of `MSR_LBR_SELECT`. Each suppresses what it names.
pub mod lbr_select {
    pub const OS: u64 = 1 << 0;
    pub const USR: u64 = 1 << 1;
    pub const CONDITIONAL: u64 = 1 << 2;
    pub const RELATIVE_CALL: u64 = 1 << 3;
    pub const INDIRECT_CALL: u64 = 1 << 4;
    pub const RETURN: u64 = 1 << 5;
    pub const INDIRECT_JUMP: u64 = 1 << 6;
    pub const RELATIVE_JUMP: u64 = 1 << 7;
    pub const FAR: u64 = 1 << 8;
}

/// Fields of `IA32_LBR_CTL`. Each records what it names.
pub mod lbr_control {
    pub const ENABLE: u64 = 1 << 0;
    pub const OS: u64 = 1 << 1;
    pub const USR: u64 = 1 << 2;
    pub const CONDITIONAL: u64 = 1 << 16;
    pub const RELATIVE_JUMP: u64 = 1 << 17;
    pub const INDIRECT_JUMP: u64 = 1 << 18;
    pub const RELATIVE_CALL: u64 = 1 << 19;
    pub const INDIRECT_CALL: u64 = 1 << 20;
    pub const RETURN: u64 = 1 << 21;
    pub const OTHER: u64 = 1 << 22;
}

/// The optional groups of an adaptive record, as `MSR_PEBS_DATA_CFG` and the record's header name them.
pub mod group {
    pub const MEMORY: u64 = 1 << 0;
    pub const REGISTERS: u64 = 1 << 1;
    pub const BRANCHES: u64 = 1 << 3;
    /// The place of a byte that is one less than the number of branches.
    pub const DEPTH_SHIFT: u32 = 24;

    /// The number of branches, if `groups` has any.
    pub const fn depth(groups: u64) -> usize {
        1 + (groups >> DEPTH_SHIFT) as u8 as usize
    }
}

/// Fields of the registers of architectural PEBS.
pub mod architectural {
    /// In a counter's `CFG_C`, above its reload value. A record's header has the same bits for its groups.
    pub const BRANCHES: u64 = 0b11 << 40;
    pub const REGISTERS: u64 = 1 << 61;
    pub const MEMORY: u64 = 1 << 62;
    pub const ENABLE: u64 = 1 << 63;
    /// In `IA32_PEBS_INDEX`: the bytes written.
    pub const OFFSET: u64 = 0x7FF_FFF0;
    pub const FULL: u64 = 1 << 31;
    pub const THRESHOLD_ENABLE: u64 = 1 << 32;
    /// The place of the threshold, which is in units of 16 bytes.
    pub const THRESHOLD_SHIFT: u32 = 36;
}

/// AMD's registers, and the fields of its event select that are not as [Intel's](select).
pub mod amd {
    /// Each counter has two registers: the event select, then the count.
    pub const SELECT0: u32 = 0xC001_0200;
    /// These three come with PerfMonV2.
    pub const GLOBAL_STATUS: u32 = 0xC000_0300;
    pub const GLOBAL_CTRL: u32 = 0xC000_0301;
    pub const GLOBAL_STATUS_CLEAR: u32 = 0xC000_0302;
    /// Bits 11:8 of the event.
    pub const EVENT_HIGH: u64 = 0xF << 32;
    pub const EVENT: u64 = EVENT_HIGH | 0xFF;
    /// Event 0xFFF, which joins an odd counter to the one below it.
    pub const MERGE: u64 = EVENT;
}

/// In `IA32_PERF_GLOBAL_STATUS`: the PEBS index has reached the interrupt threshold, in the debug store or in
/// architectural PEBS.
pub const STATUS_PEBS_BUFFER: u64 = 1 << 62 | 1 << 54;
/// In `IA32_PERF_GLOBAL_CTRL`, starts `PERF_METRICS`. In the status, says that it has overflowed.
pub const GLOBAL_METRICS: u64 = 1 << 48;
/// In `IA32_MISC_ENABLE`: firmware has capped CPUID at leaf 2, for the sake of old systems.
pub const MISC_LIMIT_CPUID: u64 = 1 << 22;
/// In `IA32_MISC_ENABLE`.
pub const MISC_PEBS_UNAVAILABLE: u64 = 1 << 12;

/// One counter, by its bit in `IA32_PERF_GLOBAL_CTRL`: general-purpose counter `i` is `i`, and fixed counter
/// `j` is `32 + j`. In a plan, byte `k` of the top-down metrics register passes for counter `48 + k`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counter(u8);

impl Counter {
    /// The length of a table that has a place for every counter.
    pub(crate) const LIMIT: usize = 64;
    /// Fixed counter 3, which counts issue slots.
    pub(crate) const SLOTS: Self = Self(35);
    const FIRST_METRIC: u8 = 48;

    /// The byte of the metrics register that it stands for, if any.
    pub(crate) fn metric(self) -> Option<usize> {
        Counters::METRICS.contains(self).then(|| usize::from(self.0 - Self::FIRST_METRIC))
    }

    /// The number of this counter among those of its kind.
    #[inline]
    pub const fn number(self) -> u32 {
        self.0 as u32 % 32
    }

    /// Whether it is a fixed-function counter.
    #[inline]
    pub const fn is_fixed(self) -> bool {
        self.0 >= 32
    }

    /// The value of ECX with which `rdpmc` reads it.
    #[inline]
    pub const fn rdpmc_index(self) -> u32 {
        self.number() | (self.is_fixed() as u32) << 30
    }

    /// Its place in a table of [`Counter::LIMIT`].
    #[inline]
    pub(crate) const fn index(self) -> usize {
        self.0 as usize % Self::LIMIT
    }

    #[inline]
    pub(crate) const fn bit(self) -> u64 {
        1 << self.index()
    }
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.metric() {
            Some(byte) => write!(f, "byte {byte} of the metrics register"),
            None => {
                write!(f, "{} counter {}", if self.is_fixed() { "fixed" } else { "general" }, self.number())
            }
        }
    }
}

/// A set of counters, with the bits of `IA32_PERF_GLOBAL_CTRL`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters(pub u64);

impl Counters {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const GENERAL: Self = Self::general(0, 31);
    pub(crate) const ALL: Self = Self(u64::MAX);
    pub(crate) const SLOTS: Self = Self(Counter::SLOTS.bit());
    pub(crate) const METRICS: Self = Self(0xFF << Counter::FIRST_METRIC);

    /// General-purpose counters `first` to `last`, both included.
    pub(crate) const fn general(first: u32, last: u32) -> Self {
        Self((2 << last) - (1 << first))
    }

    pub(crate) const fn fixed(number: u32) -> Self {
        Self(1 << (32 + number))
    }

    pub(crate) const fn metric(byte: u32) -> Self {
        Self(1 << (Counter::FIRST_METRIC as u32 + byte))
    }

    /// How many counters the set holds.
    #[inline]
    pub const fn len(self) -> u32 {
        self.0.count_ones()
    }

    /// Whether the set holds no counter.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether the set holds `counter`.
    #[inline]
    pub const fn contains(self, counter: Counter) -> bool {
        self.0 & counter.bit() != 0
    }

    /// The counters of the set: the general-purpose ones in order, then the fixed ones.
    #[inline]
    pub fn iter(mut self) -> impl Iterator<Item = Counter> + Clone {
        core::iter::from_fn(move || {
            let counter = self.first()?;
            self.0 &= self.0 - 1;
            Some(counter)
        })
    }

    pub(crate) fn last(self) -> Option<Counter> {
        self.0.checked_ilog2().map(|bit| Counter(bit as u8))
    }

    #[inline]
    pub(crate) fn first(self) -> Option<Counter> {
        (self.0 != 0).then(|| Counter(self.0.trailing_zeros() as u8))
    }
}

impl core::ops::BitAnd for Counters {
    type Output = Self;
    #[inline]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl core::ops::BitOr for Counters {
    type Output = Self;
    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl core::ops::Sub for Counters {
    type Output = Self;
    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// As in "general counters 0-3,6 and fixed counter 1".
impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("no counter");
        }
        let mut joint = "";
        for (kind, mut bits) in [("general", self.0 & 0xFFFF_FFFF), ("fixed", self.0 >> 32)] {
            if bits == 0 {
                continue;
            }
            write!(f, "{joint}{kind} counter{}", if bits.is_power_of_two() { "" } else { "s" })?;
            joint = " and ";
            let mut separator = ' ';
            while bits != 0 {
                let first = bits.trailing_zeros();
                let last = first + (bits >> first).trailing_ones() - 1;
                write!(f, "{separator}{first}")?;
                if last > first {
                    write!(f, "-{last}")?;
                }
                separator = ',';
                bits &= !Self::general(first, last).0;
            }
        }
        Ok(())
    }
}
