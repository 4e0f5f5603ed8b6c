//! Getting records into an event's ring: reporting losses, waking the reader, and the records that are not
//! samples.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::Relaxed;

use super::{Here, PerCpu};
use crate::abi::{AttrFlags, SampleType, record_type};
use crate::event::{Event, layout::push_fields};
use crate::ring::{Buffer, Reservation, wakeup::Notifier};
use crate::trace::{Function, Hex};
use crate::{platform::Platform, trace};

type Body<'a> = &'a dyn Fn(&mut Reservation<'_>);

/// An event's way to its ring, on the CPU that may write there.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a> {
    pub here: Here<'a>,
    pub event: &'a Event,
    pub buffer: &'a Buffer,
    /// The process and thread that the record is about.
    pub ids: u64,
    /// The system time. A record holds its [`stamp`](Self::stamp).
    pub time: u64,
}

impl<'a> Output<'a> {
    /// The output of an event that may run on this CPU, about the running task.
    pub fn of(here: Here<'a>, event: &'a Event, time: u64) -> Option<Self> {
        Some(Self::to(event.shared.output.get(here.on())?, here, event, time))
    }

    /// The same, where that is known to be `buffer`.
    #[inline(always)]
    pub fn to(buffer: &'a Buffer, here: Here<'a>, event: &'a Event, time: u64) -> Self {
        Self { here, event, buffer, ids: here.cpu.current_ids.get(), time }
    }

    /// The time on the event's own clock.
    #[inline(always)]
    pub fn stamp(self) -> u64 {
        self.event.stamp(self.time)
    }

    /// Reserves `words` for a record with its header, after a LOST record if one is owed.
    #[inline(always)]
    pub fn begin(self, words: usize) -> Option<Reservation<'a>> {
        if self.buffer.ring.unreported_lost() == 0 {
            return self.reserve(words);
        }
        Self::begin_with_lost(self.here, self.event, self.buffer, self.ids, self.time, words)
    }

    /// The same, whether or not one is owed. If there is no room, a record is counted as lost.
    #[inline(always)]
    pub fn reserve(self, words: usize) -> Option<Reservation<'a>> {
        let record = self.buffer.ring.reserve_raw(self.here.on(), words);
        if record.is_none() {
            count_lost(self.event, self.buffer, 1);
        }
        record
    }

    /// Writes a LOST record, with room for `words` after it. The parts of the output come in registers.
    #[cold]
    #[inline(never)]
    fn begin_with_lost(
        here: Here<'a>,
        event: &'a Event,
        buffer: &'a Buffer,
        ids: u64,
        time: u64,
        words: usize,
    ) -> Option<Reservation<'a>> {
        let out = Self { here, event, buffer, ids, time };
        let lost_words = 3 + out.id_words();
        let mut record = out.reserve(lost_words + words)?;
        record.header(record_type::LOST, 0, lost_words);
        record.push_all(&[event.shared.id, buffer.ring.lost.swap(0, Relaxed)]);
        out.push_id(&mut record);
        Some(record)
    }

    /// Commits a record, and wakes the reader if the ring has passed its watermark.
    #[inline(always)]
    pub fn end<P: Platform>(self, record: Reservation<'_>) {
        record.commit();
        if self.buffer.passed_watermark() {
            wake_reader::<P>(self.here.cpu, self.buffer);
        }
    }

    /// Writes a record that is not a sample: a header, `words` from `body`, and the event's identity. Returns
    /// whether there was room.
    pub fn record<P: Platform>(self, type_: u32, misc: u16, words: usize, body: Body<'_>) -> bool {
        trace!(Function { ip: Hex(Self::record::<P> as *const () as u64), parent_ip: Hex(0) });
        let words = 1 + words + self.id_words();
        let Some(mut record) = self.begin(words) else { return false };
        record.header(type_, misc, words);
        body(&mut record);
        self.push_id(&mut record);
        self.end::<P>(record);
        true
    }

    /// Writes a record that is only `words`.
    pub fn record_words<P: Platform>(self, type_: u32, words: &[u64]) -> bool {
        self.record::<P>(type_, 0, words.len(), &|record| record.push_all(words))
    }

    #[inline(always)]
    fn id_fields(self) -> SampleType {
        let attr = &self.event.attr;
        let wanted = attr.has(AttrFlags::SAMPLE_ID_ALL);
        if wanted { attr.sample_type & SampleType::ID_FIELDS } else { SampleType::empty() }
    }

    #[inline(always)]
    fn id_words(self) -> usize {
        self.id_fields().bits().count_ones() as usize
    }

    #[inline(always)]
    fn push_id(self, record: &mut Reservation<'_>) {
        push_fields!(|word| record.push(word), self.id_fields(), {
            SampleType::TID => self.ids,
            SampleType::TIME => self.stamp(),
            SampleType::ID => self.event.shared.id,
            SampleType::STREAM_ID => self.event.stream_id,
            SampleType::CPU => self.here.cpu.id.into(),
            SampleType::IDENTIFIER => self.event.shared.id,
        });
    }
}

/// Counts records that could not be written, if anyone could have read them.
#[cold]
pub(crate) fn count_lost(event: &Event, buffer: &Buffer, records: u64) {
    if buffer.ring.has_data() && buffer.is_mapped() {
        buffer.ring.lost.fetch_add(records, Relaxed);
        event.shared.lost.add_atomic(records);
    }
}

/// Reports `samples` that were due and were not taken. If the ring is full, they go into its next LOST record.
#[cold]
pub(crate) fn lose_samples<P: Platform>(here: Here<'_>, event: &Event, samples: u64) {
    match Output::of(here, event, P::now()).filter(|_| samples != 0) {
        Some(out) if !out.record_words::<P>(record_type::LOST_SAMPLES, &[samples]) => {
            count_lost(event, out.buffer, samples - 1);
        }
        _ => _ = event.shared.lost.add_atomic(samples),
    }
}

#[cold]
pub(crate) fn wake_reader<P: Platform>(cpu: &PerCpu, buffer: &Buffer) {
    buffer.notifier.readable.set(true);
    notify::<P>(cpu, &buffer.notifier);
}

pub(crate) fn notify<P: Platform>(cpu: &PerCpu, notifier: &Arc<Notifier>) {
    if cpu.wakeups.push(notifier) {
        let level = P::level() as usize;
        if cpu.echoes.nmi_in_kernel.take() || cpu.counting[level].get() || cpu.tracing[level].get().is_some()
        {
            cpu.echoes.by_hit.set(true);
        }
        P::raise_deferred();
    }
}
