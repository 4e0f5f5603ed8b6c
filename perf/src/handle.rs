//! An open event: the requests that reach it and its inherited copies.

use alloc::{sync::Arc, vec::Vec};
use core::{
    any::Any,
    iter,
    sync::atomic::{Ordering::SeqCst, compiler_fence},
    task::Waker,
};

use spin::Mutex;

use crate::{
    ErrorKind::{Invalid, NoSpace},
    Mapping, OnCpu, Perf, Platform, Readiness, Reading, Result, Scope, SignalHandler, TaskReading,
    abi::{Attr, ReadFormat},
    cpu::{masked, this_cpu},
    event::{Event, State, Value, format_read_out},
    output::Buffer,
    overflow::{SECOND_NS, switch_off_spent},
    pmu::Pmu,
    service,
    visit::{Visit, visit},
};

type Work<'a, P> = dyn FnMut(&mut Visit<'_, '_, P>, &Event<<P as Platform>::Pmu>) + Send + 'a;

pub(crate) struct Handle<P: Platform> {
    pub perf: &'static Perf<P>,
    pub event: Arc<Event<P::Pmu>>,
    /// Whether a read-out is this event's own count and nothing else.
    pub reads_count_only: bool,
    /// Owns the target of the family's output link.
    pub output: Mutex<Option<Arc<Buffer>>>,
}

impl<P: Platform> Handle<P> {
    pub fn of(event: &dyn service::Event) -> Result<&Self> {
        (event as &dyn Any).downcast_ref().ok_or_else(|| Invalid.because("the event belongs to another core"))
    }

    /// Visits the event, then each of its copies.
    #[inline(never)]
    fn for_copies(&self, mut work: impl FnMut(&mut Visit<'_, '_, P>, &Event<P::Pmu>) + Send) {
        if self.event.family.inherits {
            let _families = self.perf.families.lock();
            self.for_copies_locked(&mut work);
        } else {
            visit::<P, _>(&self.event.context, |visit| work(visit, &self.event));
        }
    }

    /// The same, for a caller that holds the lock on families.
    fn for_copies_locked(&self, work: &mut Work<'_, P>) {
        let copies = self.event.family.copies.lock().live.clone();
        for event in iter::once(&self.event).chain(&copies) {
            visit::<P, _>(&event.context, |visit| work(visit, event));
        }
    }

    /// Switches the leader of one of the caller's own groups, if that is all there is to do.
    #[inline(always)]
    fn toggle_here(&self, scope: Scope, on: bool) -> bool {
        let event = &*self.event;
        !event.family.inherits
            && masked::<P, _>(
                #[inline(always)]
                |irqs| {
                    let cpu = P::cpu().filter(|cpu| core::ptr::eq(cpu.current(irqs), &*event.context))?;
                    let alone = scope == Scope::Event || event.next_member.get(irqs).is_none();
                    let flips = event.is(if on { State::Off } else { State::On });
                    if !(alone && flips && event.leader.get(irqs).is_none()) {
                        return None;
                    }
                    cpu.try_enter(
                        irqs,
                        #[inline(always)]
                        |busy| busy.toggle(irqs, event, on),
                    )
                },
            )
            .is_some()
    }

    #[inline(never)]
    fn set_state(&self, scope: Scope, state: State) {
        self.for_copies(|visit, event| {
            let mut changed = false;
            for member in in_scope(visit.irqs, event, scope) {
                // Switching off leaves the error state as it is.
                if !member.is(state) && (state == State::On || member.is(State::On)) {
                    member.set_state(state);
                    changed = true;
                }
            }
            if changed {
                visit.reschedule();
            }
        });
    }

    /// The count of one of the caller's own events that is on a counter, read as through the user page.
    #[inline(always)]
    fn count_here(&self) -> Option<u64> {
        let (event, counter) = (&*self.event, &self.event.counter);
        masked::<P, _>(
            #[inline(always)]
            |_| {
                let cpu = P::cpu().filter(|cpu| event.context.is_held_by(cpu.id))?;
                let (bias, index) = (counter.bias.get(), counter.rdpmc_index.get());
                if index == 0 || !event.running.is_going() {
                    return None;
                }
                compiler_fence(SeqCst);
                let value = cpu.pmu.as_ref().ok()?.peek(index as u32)?;
                compiler_fence(SeqCst);
                // An NMI may have reloaded the counter meanwhile, or stopped it.
                let undisturbed = bias == counter.bias.get() && !counter.is_stopped();
                undisturbed.then(|| bias.wrapping_add_signed(value).wrapping_sub(counter.zero.get()))
            },
        )
    }

    /// The read-out of a thread's own event, alone and not inherited, without leaving this CPU.
    #[inline(always)]
    fn read_here(&self, out: &mut [u64; 5]) -> Option<usize> {
        let (event, format) = (&*self.event, self.event.attr.read_format);
        if event.family.inherits || format.contains(ReadFormat::GROUP) {
            return None;
        }
        masked::<P, _>(|irqs| {
            let cpu = this_cpu::<P>();
            if !event.context.is_held_by(cpu.id) || event.is(State::Error) {
                return None;
            }
            cpu.try_enter(irqs, |busy| busy.fold(event))?;

            let (now, mut words) = (P::now(), 0);
            format_read_out(format, event.times(now), 1, iter::once(event.value(now)), |word| {
                out[words] = word;
                words += 1;
            });
            Some(words)
        })
    }

    #[inline(never)]
    fn read_anywhere(&self, out: &mut [u64]) -> Result<usize> {
        if let Some(words) = out.first_chunk_mut().and_then(|out| self.read_here(out)) {
            return Ok(words);
        }
        if self.event.is(State::Error) {
            return Ok(0);
        }
        let format = self.event.attr.read_format;
        let readings = self.sum(if format.contains(ReadFormat::GROUP) { Scope::Group } else { Scope::Event });
        let words = format.words(readings.len());
        NoSpace.when(out.len() < words, "the buffer is too small for the read format")?;
        let times = readings.first().map_or((0, 0), |(_, first)| (first.enabled, first.running));
        let values =
            readings.iter().map(|&(id, reading)| Value { count: reading.count, id, lost: reading.lost });
        let mut out = out.iter_mut();
        format_read_out(format, times, readings.len(), values, |word| {
            out.next().map_or((), |slot| *slot = word)
        });
        Ok(words)
    }

    /// The id and the totals of each event in `scope`, copies included.
    fn sum(&self, scope: Scope) -> Vec<(u64, Reading)> {
        let mut sums: Vec<(u64, Reading)> = Vec::new();
        self.for_copies(|visit, event| {
            for member in in_scope(visit.irqs, event, scope) {
                visit.fold(member);
                let family = &member.family;
                if !event.is_copy() {
                    let ended = if family.inherits { family.copies.lock().ended } else { Reading::default() };
                    sums.push((family.id, Reading { lost: family.lost.get(), ..ended }));
                }
                // A group's members are in the order of their ids.
                if let Ok(index) = sums.binary_search_by_key(&family.id, |&(id, _)| id) {
                    sums[index].1 += member.reading(visit.now);
                }
            }
        });
        sums
    }
}

#[inline(always)]
fn in_scope<'a, M: Pmu>(
    on: &'a OnCpu,
    event: &'a Event<M>,
    scope: Scope,
) -> impl Iterator<Item = &'a Event<M>> {
    let whole = scope == Scope::Group;
    let mut next = Some(if whole { event.leader(on) } else { event });
    iter::from_fn(move || next.inspect(|member| next = if whole { member.next_member.get(on) } else { None }))
}

impl<P: Platform> service::Event for Handle<P> {
    fn attr(&self) -> &Attr {
        &self.event.attr
    }

    fn id(&self) -> u64 {
        self.event.family.id
    }

    fn read(&self, out: &mut [u64]) -> Result<usize> {
        if self.reads_count_only
            && let [first, ..] = out
            && let Some(count) = self.count_here()
        {
            *first = count;
            return Ok(1);
        }
        self.read_anywhere(out)
    }

    fn reading(&self) -> Reading {
        self.sum(Scope::Event).first().map_or_else(Reading::default, |&(_, reading)| reading)
    }

    fn readings_by_task(&self) -> Vec<TaskReading> {
        let _families = self.perf.families.lock();
        let mut readings = Vec::new();
        self.for_copies_locked(&mut |visit, event| readings.push(visit.task_reading(event)));
        readings.extend_from_slice(&self.event.family.copies.lock().ended_by_task);
        readings
    }

    fn enable(&self, scope: Scope) {
        if !self.toggle_here(scope, true) {
            self.set_state(scope, State::On);
        }
    }

    fn disable(&self, scope: Scope) {
        if !self.toggle_here(scope, false) {
            self.set_state(scope, State::Off);
        }
    }

    fn reset(&self, scope: Scope) {
        self.for_copies(|visit, event| {
            for member in in_scope(visit.irqs, event, scope) {
                visit.fold(member);
                member.reset(visit.now);
                visit.refresh_page(member);
                if member.family.inherits {
                    let copies = &mut *member.family.copies.lock();
                    let by_task = copies.ended_by_task.iter_mut().map(|task| &mut task.reading);
                    for ended in by_task.chain([&mut copies.ended]) {
                        (ended.count, ended.slices) = Default::default();
                    }
                }
            }
        });
    }

    fn refresh(&self, overflows: u32) -> Result<()> {
        Invalid
            .when(self.event.family.inherits, "an inherited event cannot have a limit on its overflows")?;
        Invalid.when(!self.event.attr.is_sampling(), "an event that only counts never overflows")?;
        self.for_copies(|visit, event| {
            switch_off_spent(visit.hold());
            event.pace.limit.add(overflows.into());
            event.pace.has_duties.set(true);
            event.set_state(State::On);
            visit.reschedule();
        });
        Ok(())
    }

    fn set_period(&self, value: u64) -> Result<()> {
        let event = &self.event;
        Invalid.when(!event.attr.is_sampling(), "an event that only counts has no period")?;
        let period = self.perf.first_period(&event.attr, event.source, &event.counter.config, value)?;
        self.for_copies(|visit, event| {
            let (counter, now) = (&event.counter, visit.now);
            visit.unloaded(|| {
                if event.pace.interval.get() == 0 {
                    counter.period.set(period);
                } else {
                    event.pace.interval.set(SECOND_NS / value);
                }
                counter.due.set(event.total(now).wrapping_add(counter.period()));
            });
        });
        Ok(())
    }

    fn map(self: Arc<Self>, data_pages: usize, overwrite: bool) -> Result<Mapping> {
        self.map_ring(data_pages, overwrite)
    }

    fn set_output(&self, other: Option<&dyn service::Event>) -> Result<()> {
        self.redirect(other.map(Self::of).transpose()?)
    }

    fn pause_output(&self, paused: bool) -> Result<()> {
        let buffer = self.buffer().filter(|buffer| buffer.ring.has_data());
        buffer.ok_or_else(|| Invalid.because("the event has no ring"))?.ring.pause(paused);
        Ok(())
    }

    fn poll(&self, waker: Option<&Waker>) -> Readiness {
        let (buffer, family) = (self.buffer(), &self.event.family);
        if let Some(waker) = waker {
            let notifiers = buffer.iter().map(|buffer| &buffer.notifier).chain([&family.notifier]);
            masked::<P, _>(|irqs| notifiers.for_each(|notifier| notifier.register(irqs, waker)));
        }
        let ended = self.event.is(State::Removed) && {
            let _families = self.perf.families.lock();
            family.copies.lock().live.is_empty()
        };
        let readable = buffer.as_ref().is_some_and(|buffer| buffer.notifier.readable.take());
        Readiness { readable, hung_up: ended || buffer.is_none() }
    }

    fn set_signal_handler(&self, handler: Option<SignalHandler>) {
        let family = &self.event.family;
        family.has_signal_handler.set(handler.is_some());
        drop(masked::<P, _>(|irqs| family.notifier.replace_handler(irqs, handler)));
        self.for_copies(|_, event| event.pace.has_duties.set(true));
    }
}

impl<P: Platform> Drop for Handle<P> {
    fn drop(&mut self) {
        let _families = self.perf.families.lock();
        // The last samples are written here, so the output goes only afterwards.
        self.for_copies_locked(&mut |visit, event| drop(visit.remove(|other| core::ptr::eq(other, event))));
        self.event.family.copies.lock().live.clear();
        self.event.family.output.clear();
        drop(masked::<P, _>(|irqs| self.event.family.notifier.replace_handler(irqs, None)));
    }
}
