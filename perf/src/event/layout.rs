//! The layout of an event's samples, as far as it can be worked out at open.

use crate::abi::{Attr, AttrFlags, BRANCH_HW_INDEX, MAX_STACK, SampleType as S};
use crate::pmu::Payload;

/// Calls `push` with the word of each field that is among `fields`. The other words are not computed.
macro_rules! push_fields {
    ($push:expr, $fields:expr, { $($field:expr => $word:expr,)* }) => {
        $(if $fields.intersects($field) { $push($word) })*
    };
}
pub(crate) use push_fields;

/// The fields before `READ`.
pub(crate) const LEADING: S = S::ID_FIELDS.union(S::IP).union(S::ADDR).union(S::PERIOD);
/// The fields of one word between `TIME` and `PERIOD`, and those after `CALLCHAIN`. One test passes over either lot.
pub(crate) const MIDDLE: S = S::ADDR.union(S::ID).union(S::STREAM_ID).union(S::CPU);
pub(crate) const TRAILING: S = LEADING.union(S::READ).union(S::CALLCHAIN).complement();
/// The fields that a sample's source has at hand.
const AT_HAND: S = LEADING.union(S::RAW).union(S::WEIGHT).union(S::WEIGHT_STRUCT).union(S::DATA_SRC);

pub(crate) struct SampleLayout {
    pub fields: S,
    /// Whether any field must be gathered, as a call chain must.
    pub gathers: bool,
    /// The words that every sample has: its header, the fields of one word, and the lengths of the others.
    fixed_words: u8,
    /// All ones if samples have raw data.
    raw_mask: usize,
    pub has_hw_index: bool,
    /// The most frames in a call chain.
    pub max_stack: usize,
    /// The reader is woken after this many samples, unless it is zero.
    pub wakeup_events: u64,
}

impl SampleLayout {
    pub fn new(attr: &Attr) -> Self {
        let fields = attr.sample_type;
        let has_hw_index = fields.contains(S::BRANCH_STACK) && attr.branch_sample_type & BRANCH_HW_INDEX != 0;
        let registers = if fields.contains(S::REGS_INTR) { attr.sample_regs_intr.count_ones() } else { 0 };
        let words = 1 + (fields - S::READ).bits().count_ones() + registers + u32::from(has_hw_index);
        Self {
            fields,
            gathers: !AT_HAND.contains(fields),
            fixed_words: words as u8,
            raw_mask: if fields.contains(S::RAW) { usize::MAX } else { 0 },
            has_hw_index,
            max_stack: if attr.sample_max_stack == 0 { MAX_STACK } else { attr.sample_max_stack }.into(),
            wakeup_events: if attr.has(AttrFlags::WATERMARK) { 0 } else { attr.wakeup_events.into() },
        }
    }

    /// The words of a sample with this `payload`, but for those that must be gathered.
    #[inline(always)]
    pub fn words(&self, payload: &Payload<'_>) -> usize {
        usize::from(self.fixed_words) + (payload.raw.1.len() & self.raw_mask)
    }
}
