//! The first page of an event's mapping.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

flags! {
    /// Which fields of a [`UserPage`] hold.
    Capabilities {
        /// Always set: the bits below have their own meanings.
        BIT0_IS_DEPRECATED = 1,
        /// `rdpmc` may read the counter.
        USER_RDPMC = 2,
        /// `time_shift`, `time_mult` and `time_offset` hold.
        USER_TIME = 3,
        /// `time_zero` holds.
        USER_TIME_ZERO = 4,
    }
}

/// `perf_event_mmap_page`, up to the ring's control words.
#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct UserPage {
    /// Zero.
    pub version: u32,
    /// Zero.
    pub compat_version: u32,
    /// Changes with every update, and is odd during one.
    pub lock: u32,
    /// One more than the argument of `rdpmc`, or zero if the event is not on a counter.
    pub index: u32,
    /// The count, less the sign-extended result of `rdpmc` if `index` is set.
    pub offset: i64,
    /// At the last update.
    pub time_enabled: u64,
    /// At the last update.
    pub time_running: u64,
    /// Which of the fields below hold.
    pub capabilities: Capabilities,
    /// The counter's bits.
    pub pmc_width: u16,
    /// See `time_offset`.
    pub time_shift: u16,
    /// See `time_offset`.
    pub time_mult: u32,
    /// The time since the last update is `time_offset + (ticks * time_mult >> time_shift)`.
    pub time_offset: u64,
    /// A sample's time is `time_zero + (ticks * time_mult >> time_shift)`.
    pub time_zero: u64,
    /// Where the reserved space starts.
    pub size: u32,
    reserved: [u32; 237],
    /// How far the kernel has written. It never wraps.
    pub data_head: u64,
    /// How far the reader has read.
    pub data_tail: u64,
    /// Where the data starts in the mapping.
    pub data_offset: u64,
    /// The data's bytes.
    pub data_size: u64,
}

impl UserPage {
    /// The enabled and running times at clock reading `ticks`, as perf_event_open(2) computes them.
    pub fn times_at(&self, ticks: u64) -> (u64, u64) {
        let scaled = (u128::from(ticks) * u128::from(self.time_mult)) >> (self.time_shift & 63);
        let timed = self.capabilities.contains(Capabilities::USER_TIME);
        let since = if timed { self.time_offset.wrapping_add(scaled as u64) } else { 0 };
        let counted = if self.index == 0 { 0 } else { since };
        (self.time_enabled.wrapping_add(since), self.time_running.wrapping_add(counted))
    }
}
