//! What happens when a period ends: frequency mode, the limit, signals and wake-ups, then the sample.

use core::hint::cold_path;

use super::Here;
use super::output::{lose_samples, notify, wake_reader};
use super::throttle::{self, count_interrupt};
use super::write::{NO_PAYLOAD, SampleData, place, write_sample};
use crate::event::{Event, Events, period::Allowed, sigtrap::Sigtrap};
use crate::pmu::{Payload, Precise, Sink, Verdict};
use crate::{abi::AttrFlags, platform::Platform};

/// Takes a sample of `event`, from any source. It is the `last` unless more of its records follow at once.
#[inline(always)]
pub(crate) fn take_sample<P: Platform>(
    here: Here<'_>,
    event: &Event,
    data: &SampleData<'_, P>,
    last: bool,
) -> Verdict {
    if event.frequency.ends_batch(data.time) {
        return end_batch(here, event, data, last);
    }
    write_sample(here, event, data);
    Verdict::Continue
}

#[cold]
#[inline(never)]
fn end_batch<P: Platform>(here: Here<'_>, event: &Event, data: &SampleData<'_, P>, last: bool) -> Verdict {
    if event.frequency.interval_ns.get() != 0 && !event.retune(P::now(), last) {
        return Verdict::Continue;
    }
    let allowed = if event.has_side_effects.get() {
        side_effects::<P>(here, event, data.at.addr)
    } else {
        Allowed::Yes
    };
    if allowed != Allowed::No {
        write_sample(here, event, data);
    }
    if allowed == Allowed::Yes { Verdict::Continue } else { Verdict::Stop }
}

/// Begins the next period of `event`, and returns the length of the one that has ended. Later ones that have
/// ended too are reported as lost, unless a frequency is about to put that right.
#[inline(always)]
pub(crate) fn next_period<P: Platform>(here: Here<'_>, event: &Event) -> u64 {
    let (period, skipped) = event.next_period();
    if skipped != 0 && event.frequency.interval_ns.get() == 0 {
        lose_samples::<P>(here, event, skipped);
    }
    period
}

/// The signal and the wake-up are only queued, so the sample is in the ring by the time that they arrive.
fn side_effects<P: Platform>(here: Here<'_>, event: &Event, address: u64) -> Allowed {
    let (cpu, shared, allowed) = (here.cpu, &event.shared, event.limit.spend());
    match allowed {
        Allowed::Yes => {}
        Allowed::Last => throttle::stop::<P>(event),
        Allowed::No => return allowed,
    }
    if event.attr.has(AttrFlags::SIGTRAP) {
        raise_sigtrap::<P>(here, event, address);
    }
    if shared.has_signal_handler.get() {
        let notifier = &shared.notifier;
        if allowed == Allowed::Last { &notifier.limit_reached } else { &notifier.period_ended }.set(true);
        notify::<P>(cpu, notifier);
    }
    if let Some(buffer) = shared.output.get(here.on()).filter(|_| event.layout.wakeup_events != 0)
        && buffer.samples.add(1) >= event.layout.wakeup_events
    {
        buffer.samples.set(0);
        wake_reader::<P>(cpu, buffer);
    }
    allowed
}

/// A wake-up can overflow a sleeping task's event. As on Linux, that raises nothing.
#[cold]
fn raise_sigtrap<P: Platform>(here: Here<'_>, event: &Event, address: u64) {
    let trap = Sigtrap { address, data: event.shared.sig_data.get(), type_: event.attr.type_ };
    if core::ptr::eq(here.cpu.current(here.on()), &*event.context) && event.context.sigtrap.raise(trap) {
        P::notice_sigtrap();
        P::raise_deferred();
    }
}

/// Takes a driver's samples: in an interrupt, which has `regs`, or as the driver commits or reads.
pub(crate) struct SampleSink<'a, P: Platform> {
    pub here: Here<'a>,
    /// Those of the live schedule.
    pub events: &'a Events,
    pub regs: Option<&'a P::Regs>,
}

/// Where to place a sample if there was no interrupt, or it has landed in the kernel. For an event of ring 3, the
/// nearest true place is where the thread came in.
#[inline(never)]
fn nearest_regs<P: Platform>(event: &Event, regs: Option<&P::Regs>) -> P::Regs {
    let entry = event.attr.has(AttrFlags::EXCLUDE_KERNEL).then(P::user_regs).flatten();
    entry.or_else(|| regs.cloned()).unwrap_or_else(P::current_regs)
}

#[cold]
#[inline(never)]
fn take_before_throttling<P: Platform>(here: Here<'_>, event: &Event, data: &SampleData<'_, P>) -> Verdict {
    _ = take_sample(here, event, data, true);
    Verdict::Stop
}

impl<P: Platform> SampleSink<'_, P> {
    #[inline(always)]
    fn take_overflow(&self, index: usize, payload: &Payload<'_>) -> Verdict {
        let Some(event) = self.events.get(index) else { return Verdict::Continue };
        let elsewhere;
        let regs = match self.regs {
            Some(regs) if P::is_user(regs) => regs,
            regs => {
                cold_path();
                elsewhere = nearest_regs::<P>(event, regs);
                &elsewhere
            }
        };
        let period = next_period::<P>(self.here, event);
        let data =
            SampleData::<P> { at: &place::<P>(regs), regs: Some(regs), time: P::now(), period, payload };
        self.take_last(event, &data, data.time)
    }

    #[inline(always)]
    fn take_record(&self, index: usize, at: &Precise<'_>, last: bool, payload: &Payload<'_>) -> Verdict {
        let Some(event) = self.events.get(index) else { return Verdict::Continue };
        let time =
            at.ticks.zip(P::clock_scale()).map_or_else(P::now, |(ticks, scale)| scale.nanoseconds(ticks));
        let data = SampleData::<P> { at, regs: self.regs, time, period: event.counter.period(), payload };
        if last {
            self.take_last(event, &data, P::now())
        } else {
            take_sample(self.here, event, &data, false)
        }
    }

    /// Takes the last sample of an interrupt, which counts towards the cap.
    #[inline(always)]
    fn take_last(&self, event: &Event, data: &SampleData<'_, P>, now: u64) -> Verdict {
        match count_interrupt::<P>(self.here, event, now) {
            Verdict::Continue => take_sample(self.here, event, data, true),
            Verdict::Stop => take_before_throttling(self.here, event, data),
        }
    }
}

impl<P: Platform> Sink for SampleSink<'_, P> {
    #[inline(always)]
    fn overflow(&mut self, index: usize) -> Verdict {
        self.take_overflow(index, NO_PAYLOAD)
    }

    #[inline(always)]
    fn record(&mut self, index: usize, record: &Precise<'_>, last: bool) -> Verdict {
        self.take_record(index, record, last, NO_PAYLOAD)
    }

    fn overflow_with(&mut self, index: usize, payload: Payload<'_>) -> Verdict {
        self.take_overflow(index, &payload)
    }

    #[inline(always)]
    fn record_with(
        &mut self,
        index: usize,
        record: &Precise<'_>,
        last: bool,
        payload: Payload<'_>,
    ) -> Verdict {
        self.take_record(index, record, last, &payload)
    }

    fn lost(&mut self, index: usize, samples: u64) {
        self.events.get(index).inspect(|event| lose_samples::<P>(self.here, event, samples));
    }
}
