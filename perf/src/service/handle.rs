//! An open event: the requests that reach it and its inherited copies.

use alloc::{sync::Arc, vec::Vec};
use core::{any::Any, hint::cold_path, task::Waker};

use spin::{Mutex, MutexGuard};

use super::api::{self, Mapping, Readiness, Scope, Task};
use super::{Perf, Serial};
use crate::ErrorKind::{Invalid, NoSpace};
use crate::Result;
use crate::abi::{Attr, ReadFormat};
use crate::event::reading::{Reading, TaskReading};
use crate::event::{Event, State, period::SECOND_NS};
use crate::platform::{Platform, masked};
use crate::ring::{Buffer, wakeup::SignalHandler};
use crate::sched::access::{Access, with_context};

pub(super) struct Handle<P: Platform> {
    pub perf: &'static Perf<P>,
    pub event: Arc<Event>,
    /// Owns the target of the shared output pointer.
    pub output: Mutex<Option<Arc<Buffer>>>,
}

impl<P: Platform> Handle<P> {
    pub fn of(event: &dyn api::Event) -> Result<&Self> {
        (event as &dyn Any).downcast_ref().ok_or_else(|| Invalid.because("the event belongs to another core"))
    }

    /// Its inherited copies. The caller holds the lock that keeps them from coming and going.
    fn children(&self) -> impl Iterator<Item = Arc<Event>> {
        (0..).map_while(|index| self.event.shared.children.lock().live.get(index).cloned())
    }

    /// Runs `work` on each inherited copy, then on the event.
    #[inline(always)]
    pub(super) fn for_all(&self, work: impl Fn(&mut Access<'_, '_, P>, &Event) + Copy + Send) {
        let event = &*self.event;
        if event.shared.inherits {
            return self.for_family(&mut { work });
        }
        with_context::<P, _>(
            &event.context,
            #[inline(always)]
            move |access| work(access, event),
        );
    }

    #[inline(never)]
    fn for_family(&self, work: &mut (dyn FnMut(&mut Access<'_, '_, P>, &Event) + Send)) {
        let _serial = self.perf.serial.lock();
        self.for_children(work);
        with_context::<P, _>(&self.event.context, |access| work(access, &self.event));
    }

    fn for_children(&self, work: &mut (dyn FnMut(&mut Access<'_, '_, P>, &Event) + Send)) {
        self.children().for_each(|copy| with_context::<P, _>(&copy.context, |access| work(access, &copy)));
    }

    /// Sums the children of the event, or of each member of its `whole` group. The sums
    /// hold for as long as the result does.
    fn sum_children(&self, whole: bool) -> MutexGuard<'_, Serial> {
        let mut serial = self.perf.serial.lock();
        serial.read += 1;
        let read = serial.read;
        self.for_children(&mut |access, copy| {
            for member in copy.group_if(access.irqs, whole) {
                access.cpu.fold(member);
                *member.shared.children.lock().sum(read) += member.reading(access.now);
            }
        });
        serial
    }

    #[inline(never)]
    fn read_with_children(&self, out: &mut [u64]) -> usize {
        let serial = self.sum_children(self.event.attr.read_format.contains(ReadFormat::GROUP));
        self.read_adding(|member| *member.shared.children.lock().sum(serial.read), out)
    }

    /// Fills `out` with as much of the read-out as fits, and returns its whole length.
    #[inline(always)]
    fn read_adding(&self, children: impl Fn(&Event) -> Reading + Copy + Send, out: &mut [u64]) -> usize {
        let event = &*self.event;
        with_context::<P, _>(
            &event.context,
            #[inline(always)]
            move |access| {
                // Folding one count can move the others, as with top-down metrics, so all come before any is read.
                if event.attr.read_format.contains(ReadFormat::GROUP) {
                    for member in event.leader(access.irqs).members(access.irqs) {
                        access.cpu.fold(member);
                    }
                } else {
                    access.cpu.fold(event);
                }
                let (size, mut words) = (|leader: &Event| 1 + leader.siblings.get(), 0);
                let push = |word| {
                    out.get_mut(words).map_or_else(cold_path, |slot| *slot = word);
                    words += 1;
                };
                event.read_out(access.irqs, access.now, size, children, push);
                words
            },
        )
    }

    /// Takes the samples of a frequency that are waiting, before a limit or a signal that is not meant for them.
    fn end_batch(access: &mut Access<'_, '_, P>, event: &Event) {
        if event.has_long_batch() {
            access.unload();
        }
    }

    fn set_state(&self, scope: Scope, state: State) {
        self.for_all(
            #[inline(always)]
            move |access, event| {
                let mut changed = false;
                let first = if scope == Scope::Group { event.leader(access.irqs) } else { event };
                for member in first.members(access.irqs) {
                    // Switching off leaves the error state as it is.
                    if member.is(State::On) != (state == State::On) {
                        member.set_state(state);
                        changed = true;
                    }
                    if scope != Scope::Group {
                        break;
                    }
                }
                if changed {
                    access.update_group(first);
                }
            },
        );
    }
}

impl<P: Platform> api::Event for Handle<P> {
    fn attr(&self) -> &Attr {
        &self.event.attr
    }

    fn id(&self) -> u64 {
        self.event.shared.id
    }

    fn read(&self, out: &mut [u64]) -> Result<usize> {
        let words = match &*self.event {
            event if event.is(State::Error) => 0,
            event if event.shared.inherits => self.read_with_children(out),
            _ => self.read_adding(|_| Reading::default(), out),
        };
        NoSpace.when(words > out.len(), "the buffer is too small for the read format").map(|()| words)
    }

    fn reading(&self) -> Reading {
        let (event, serial) = (&*self.event, self.sum_children(false));
        let children = *event.shared.children.lock().sum(serial.read);
        let mut reading = Reading { lost: event.shared.lost.get(), ..children };
        reading += with_context::<P, _>(&event.context, |access| {
            access.cpu.fold(event);
            event.reading(access.now)
        });
        reading
    }

    fn readings_by_task(&self) -> Vec<TaskReading> {
        let _serial = self.perf.serial.lock();
        let mut readings =
            Vec::from_iter([self.event.clone()].into_iter().chain(self.children()).map(|event| {
                with_context::<P, _>(&event.context, |access| {
                    access.cpu.fold(&event);
                    event.task_reading(access.now)
                })
            }));
        readings.extend_from_slice(&self.event.shared.children.lock().exited_by_task);
        readings
    }

    fn enable(&self, scope: Scope) {
        self.set_state(scope, State::On);
    }

    fn disable(&self, scope: Scope) {
        self.set_state(scope, State::Off);
    }

    fn reset(&self, scope: Scope) {
        self.for_all(|access, event| {
            for member in event.group_if(access.irqs, scope == Scope::Group) {
                access.cpu.fold(member);
                member.reset(access.now);
                member.refresh_page::<P>(access.irqs);
                if member.shared.inherits && !member.is_copy() {
                    let children = &mut *member.shared.children.lock();
                    let by_task = children.exited_by_task.iter_mut().map(|task| &mut task.reading);
                    for exited in by_task.chain([&mut children.exited]) {
                        (exited.count, exited.slices) = Default::default();
                    }
                }
            }
        });
    }

    fn refresh(&self, overflows: u32) -> Result<()> {
        Invalid
            .when(self.event.shared.inherits, "an inherited event cannot have a limit on its overflows")?;
        Invalid.when(!self.event.attr.is_sampling(), "an event that only counts never overflows")?;
        self.for_all(|access, event| {
            Self::end_batch(access, event);
            event.rearm(overflows.into());
            event.set_state(State::On);
            access.update_group(event);
        });
        Ok(())
    }

    fn set_period(&self, value: u64) -> Result<()> {
        let event = &self.event;
        Invalid.when(!event.attr.is_sampling(), "an event that only counts has no period")?;
        let period = self.perf.first_period(&event.attr, event.source, &event.counter, value)?;
        self.for_all(|access, event| {
            let Event { counter, frequency, .. } = event;
            access.unload();
            if frequency.interval_ns.get() == 0 {
                counter.period.set(period);
            } else {
                frequency.interval_ns.set(SECOND_NS / value);
                event.begin_batch(1);
            }
            counter.due.set(event.total(access.now).wrapping_add(counter.period()));
        });
        Ok(())
    }

    fn modify(&self, attr: &Attr) -> Result<()> {
        self.modify_breakpoint(attr)
    }

    fn move_breakpoint(&self, task: &Task, address: Option<u64>) -> Result<()> {
        self.move_for(task, address)
    }

    fn map(self: Arc<Self>, data_pages: usize, overwrite: bool) -> Result<Mapping> {
        self.map_ring(data_pages, overwrite)
    }

    fn set_output(&self, other: Option<&dyn api::Event>) -> Result<()> {
        self.redirect(other.map(Self::of).transpose()?)
    }

    fn pause_output(&self, paused: bool) -> Result<()> {
        let buffer = self.buffer().filter(|buffer| buffer.ring.has_data());
        buffer.ok_or_else(|| Invalid.because("the event has no ring"))?.ring.pause(paused);
        Ok(())
    }

    fn poll(&self, waker: Option<&Waker>) -> Readiness {
        let (buffer, shared) = (self.buffer(), &self.event.shared);
        if let Some(waker) = waker {
            let notifiers = buffer.iter().map(|buffer| &buffer.notifier).chain([&shared.notifier]);
            masked::<P, _>(|irqs| {
                notifiers.for_each(|notifier| notifier.register(irqs, waker, P::live_wakers()))
            });
        }
        let ended = self.event.is(State::Exited) && {
            let _serial = self.perf.serial.lock();
            shared.children.lock().live.is_empty()
        };
        let readable = buffer.as_ref().is_some_and(|buffer| buffer.notifier.readable.take());
        Readiness { readable, hung_up: ended || buffer.is_none() }
    }

    fn set_signal_handler(&self, handler: Option<SignalHandler>) {
        let shared = &self.event.shared;
        shared.has_signal_handler.set(handler.is_some());
        drop(masked::<P, _>(|irqs| shared.notifier.replace_handler(irqs, handler)));
        self.for_all(|access, event| {
            Self::end_batch(access, event);
            event.note_side_effects();
        });
    }

    fn set_clock_offset(&self, nanoseconds: i64) -> Result<()> {
        let event = &self.event;
        Invalid.when(event.attr.clock().is_none(), "the event is on the default clock")?;
        event.shared.clock_offset.set(nanoseconds as u64);
        with_context::<P, _>(&event.context, |access| {
            access.cpu.fold(event);
            event.refresh_page::<P>(access.irqs);
        });
        Ok(())
    }
}

impl<P: Platform> Drop for Handle<P> {
    fn drop(&mut self) {
        let (mut serial, shared) = (self.perf.serial.lock(), &self.event.shared);
        // The last samples are written here, so the output goes only afterwards.
        for event in self.children().chain([self.event.clone()]) {
            with_context::<P, _>(&event.context, |access| access.remove(&event));
        }
        if self.event.is_breakpoint() {
            serial.breakpoints.release(&self.event);
        }
        *shared.children.lock() = Default::default();
        shared.output.clear();
        drop(masked::<P, _>(|irqs| shared.notifier.replace_handler(irqs, None)));
    }
}
