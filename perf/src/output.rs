//! Getting records into an event's ring: reporting losses, marking wake-ups, and the records that are
//! not samples.

use alloc::sync::{Arc, Weak};
use core::sync::atomic::Ordering::Relaxed;

use spin::Once;

use crate::{
    Cpu, OnCpu, Platform, Result,
    abi::{Attr, AttrFlags, PAGE_SIZE, SampleType, record_type},
    event::Event,
    notify::Notifier,
    ring::{MAX_RECORD_WORDS, Push, Reservation, Ring},
    trace,
    trace::{Function, Hex},
    word::Word,
};

/// A ring, and when to wake its reader.
pub(crate) struct Buffer {
    pub ring: Ring,
    pub notifier: Arc<Notifier>,
    /// What its mappings share.
    pub attachment: Once<Weak<dyn Send + Sync>>,
    /// Bytes between wake-ups, and the bytes written at the last.
    watermark: u64,
    woken_at: Word,
    /// Samples since the last wake-up, for events that wake by number.
    pub samples: Word,
}

impl Buffer {
    pub fn new(attr: &Attr, data_pages: usize, overwrite: bool) -> Result<Self> {
        let ring = Ring::new(data_pages, overwrite, attr.has(AttrFlags::WRITE_BACKWARD))?;
        let size = (data_pages * PAGE_SIZE) as u64;
        let asked = if attr.has(AttrFlags::WATERMARK) { u64::from(attr.wakeup_events) } else { 0 };
        let watermark = if asked == 0 { size / 2 } else { asked.min(size) };
        let (woken_at, samples) = Default::default();
        Ok(Self { ring, notifier: Arc::default(), attachment: Once::new(), watermark, woken_at, samples })
    }

    pub fn is_mapped(&self) -> bool {
        self.attachment.get().is_some_and(|attachment| attachment.strong_count() > 0)
    }
}

/// An event's way to its ring, on the CPU that may write there.
pub(crate) struct Output<'a, P: Platform> {
    pub cpu: &'a Cpu<P>,
    pub on: &'a OnCpu,
    pub event: &'a Event<P::Pmu>,
    pub buffer: &'a Buffer,
    /// The process and thread that the record is about.
    pub ids: u64,
    pub now: u64,
}

impl<P: Platform> Clone for Output<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Copy for Output<'_, P> {}

impl<'a, P: Platform> Output<'a, P> {
    /// The output of an event that may run on this CPU, about the running task.
    #[inline(always)]
    pub fn of(cpu: &'a Cpu<P>, on: &'a OnCpu, event: &'a Event<P::Pmu>, now: u64) -> Option<Self> {
        let buffer = event.family.output.get(on)?;
        Some(Self { cpu, on, event, buffer, ids: cpu.current_ids.get(), now })
    }

    /// Writes a record of `words`, its header included, after a LOST record if one is owed.
    #[inline(always)]
    pub fn write(self, type_: u32, misc: u16, words: usize, body: impl FnOnce(&mut Reservation<'_>)) {
        let ring = &self.buffer.ring;
        let lost_words = if ring.lost.load(Relaxed) == 0 { 0 } else { 3 + self.id_words() };
        if let Some(mut record) = ring.reserve_raw(self.on, lost_words + words) {
            if lost_words != 0 {
                record.header(record_type::LOST, 0, lost_words);
                record.push(self.event.family.id);
                record.push(ring.lost.swap(0, Relaxed));
                self.push_id(&mut record);
            }
            record.header(type_, misc, words);
            body(&mut record);
            record.commit();
        } else if ring.has_data() && self.buffer.is_mapped() {
            ring.lost.fetch_add(1, Relaxed);
            self.event.family.lost.add_atomic(1);
        }
        after_write(self.cpu, self.buffer);
    }

    /// Writes a record that is not a sample: a header, `words` from `body`, and the event's identity.
    #[inline(never)]
    pub fn record(self, type_: u32, misc: u16, words: usize, body: &mut dyn FnMut(&mut Reservation<'_>)) {
        trace!(Function { ip: Hex(Self::record as *const () as u64), parent_ip: Hex(0) });
        let words = 1 + words + self.id_words();
        debug_assert!(words <= MAX_RECORD_WORDS);
        self.write(type_, misc, words, |record| {
            body(record);
            self.push_id(record);
        });
    }

    /// Writes a record that is only `words`.
    pub fn record_words(self, type_: u32, words: &[u64]) {
        self.record(type_, 0, words.len(), &mut |record| record.push_all(words));
    }

    fn id_fields(self) -> SampleType {
        let attr = &self.event.attr;
        if attr.has(AttrFlags::SAMPLE_ID_ALL) {
            attr.sample_type & SampleType::ID_FIELDS
        } else {
            SampleType::empty()
        }
    }

    fn id_words(self) -> usize {
        self.id_fields().bits().count_ones() as usize
    }

    fn push_id(self, record: &mut Reservation<'_>) {
        let (fields, id) = (self.id_fields(), self.event.family.id);
        let words = [
            (SampleType::TID, self.ids),
            (SampleType::TIME, self.now),
            (SampleType::ID, id),
            (SampleType::STREAM_ID, self.event.stream_id),
            (SampleType::CPU, self.cpu.id.into()),
            (SampleType::IDENTIFIER, id),
        ];
        words.iter().filter(|(field, _)| fields.contains(*field)).for_each(|&(_, word)| record.push(word));
    }
}

/// Wakes the reader if a mark has been passed, and lets samples go the short way up to the next.
#[inline(never)]
fn after_write<P: Platform>(cpu: &Cpu<P>, buffer: &Buffer) {
    let since = buffer.ring.written().saturating_sub(buffer.woken_at.get());
    if since > buffer.watermark {
        buffer.woken_at.add(since - (since - 1) % buffer.watermark.max(1) - 1);
        wake_reader(cpu, buffer);
    }
    buffer.ring.open_quick(buffer.woken_at.get() + buffer.watermark);
}

pub(crate) fn wake_reader<P: Platform>(cpu: &Cpu<P>, buffer: &Buffer) {
    buffer.notifier.readable.set(true);
    notify(cpu, &buffer.notifier);
}

pub(crate) fn notify<P: Platform>(cpu: &Cpu<P>, notifier: &Arc<Notifier>) {
    if cpu.wake_ups.push(notifier) {
        P::raise_deferred();
    }
}
