//! A ring as events use it: with its reader's wake-up mark, and the count on its user page.

use alloc::sync::{Arc, Weak};
use core::mem::offset_of;
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::sync::atomic::fence;

use spin::Once;

use super::{Ring, wakeup::Notifier};
use crate::abi::{Attr, AttrFlags, PAGE_SIZE, UserPage};
use crate::{Result, sync::RelaxedU64};

/// The word of the user page that holds `lock` and `index`.
const LOCK: usize = offset_of!(UserPage, lock);
/// Kept clear, so that the lock never carries into the index.
const LOCK_CARRY: u64 = 1 << 31;

pub(crate) struct Buffer {
    pub ring: Ring,
    pub notifier: Arc<Notifier>,
    /// What its mappings share.
    pub attachment: Once<Weak<dyn Send + Sync>>,
    /// Bytes between wake-ups, and the bytes written beyond which the next is due.
    watermark: u64,
    wake_beyond: RelaxedU64,
    /// Samples since the last wake-up, for `wakeup_events`.
    pub samples: RelaxedU64,
}

impl Buffer {
    pub fn new(attr: &Attr, data_pages: usize, overwrite: bool) -> Result<Self> {
        let ring = Ring::new(data_pages, overwrite, attr.has(AttrFlags::WRITE_BACKWARD))?;
        let size = (data_pages * PAGE_SIZE) as u64;
        let asked = if attr.has(AttrFlags::WATERMARK) { u64::from(attr.wakeup_events) } else { 0 };
        let watermark = if asked == 0 { size / 2 } else { asked.min(size) }.max(1);
        let (notifier, attachment, samples) = Default::default();
        Ok(Self { ring, notifier, attachment, watermark, wake_beyond: RelaxedU64::new(watermark), samples })
    }

    pub fn is_mapped(&self) -> bool {
        self.attachment.get().is_some_and(|attachment| attachment.strong_count() > 0)
    }

    /// Whether the records since the last call have passed a watermark.
    #[inline(always)]
    pub fn passed_watermark(&self) -> bool {
        let written = self.ring.written();
        let passed = written > self.wake_beyond.get();
        if passed {
            core::hint::cold_path();
            self.wake_beyond.set(written.next_multiple_of(self.watermark));
        }
        passed
    }

    /// Has `write` change the user page under its sequence lock, and sets its `index`.
    pub fn update_page(&self, index: u64, write: impl FnOnce(&Ring)) {
        let word = self.ring.page::<LOCK>();
        let lock = word.load(Relaxed) as u32 | 1;
        word.store(lock.into(), Relaxed);
        fence(Release);
        write(&self.ring);
        word.store(u64::from(lock.wrapping_add(1)) & !LOCK_CARRY | index << 32, Release);
    }

    /// Follows a reload of the counter. Only a reader on this CPU can use `rdpmc`, and it cannot run between
    /// the two stores, so the lock need not be odd.
    #[inline]
    pub fn set_offset(&self, offset: u64) {
        let (word, lock) = (self.ring.page::<{ offset_of!(UserPage, offset) }>(), self.ring.page::<LOCK>());
        word.store(offset, Relaxed);
        lock.store(lock.load(Relaxed).wrapping_add(2) & !LOCK_CARRY, Release);
    }
}
