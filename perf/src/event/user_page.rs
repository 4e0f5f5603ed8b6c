//! Writing an event's user page.
//!
//! A reader extends the page's times by the time stamp counter, so the page is rewritten whenever they
//! [stop or start](super::time). While they are stopped the page's clock rate is zero, and a reader's sum
//! stays where `read` would have it.
//!
//! `perf record` maps an inherited event for each CPU, and a context switch should not pay for them all. So while
//! its task is on another CPU, the page of such an event is *parked*: it says that it cannot be extended, and the
//! task's clock passes it by. It leaves out the children's times anyway.

use core::{mem::offset_of, sync::atomic::Ordering::Relaxed};

use super::{Event, context::ContextGuard};
use crate::abi::{Capabilities, UserPage};
use crate::{platform::Platform, ring::Buffer, sync::OnCpu};

impl ContextGuard {
    /// Has the page of `event` rewritten whenever the clock stops or starts, unless it has none or that is parked.
    /// The set must have room.
    pub fn follow_page<P: Platform>(&mut self, on: &OnCpu, event: &Event) {
        let is_parked = event.shared.inherits && self.cpu.is_some_and(|cpu| !event.may_run_on(cpu.id));
        event.page_is_parked.set(is_parked);
        self.mapped.set(event, !is_parked && event.counter.page.get(on).is_some());
        event.refresh_page::<P>(on);
    }

    /// Follows a move to another CPU.
    pub(super) fn park_pages<P: Platform>(&mut self, on: &OnCpu) {
        for index in 0..self.events.len() {
            let event = &self.events[index];
            if event.shared.inherits && event.counter.page.get(on).is_some() {
                let event = event.clone();
                self.follow_page::<P>(on, &event);
            }
        }
    }
}

impl Event {
    /// Rewrites its page, if it has one. The caller holds its context.
    #[inline]
    pub fn refresh_page<P: Platform>(&self, on: &OnCpu) {
        if let Some(page) = self.counter.page.get(on) {
            self.write_page::<P>(page);
        }
    }

    #[inline(never)]
    fn write_page<P: Platform>(&self, page: &Buffer) {
        let (counter, now) = (&self.counter, P::now());
        let going = self.context.clock.is_going() && self.times.enabled.is_going();
        let loaded = going && self.times.running.is_going() && !counter.is_stopped();
        let index = if loaded { counter.rdpmc_index.get() } else { 0 };
        let total = if index == 0 { self.total(now) } else { counter.bias.get() };
        let (enabled, running) = self.times_at(now);

        let mut capabilities = Capabilities::BIT0_IS_DEPRECATED;
        capabilities.set(Capabilities::USER_RDPMC, self.pmu().is_some());
        let mut widths = self.pmu().map_or(0, |kind| kind.width.into());
        let (mut time_offset, mut time_zero) = (0, 0);
        if let Some(scale) = P::clock_scale().filter(|_| !self.page_is_parked.get()) {
            capabilities |= Capabilities::USER_TIME;
            if going {
                capabilities |= Capabilities::USER_TIME_ZERO;
                widths |= u64::from(scale.shift) << 16 | u64::from(scale.mult) << 32;
                (time_offset, time_zero) = (scale.zero.wrapping_sub(now), self.stamp(scale.zero));
            }
        }
        page.update_page(index, |ring| {
            ring.page::<{ offset_of!(UserPage, offset) }>()
                .store(total.wrapping_sub(counter.zero.get()), Relaxed);
            ring.page::<{ offset_of!(UserPage, time_enabled) }>().store(enabled, Relaxed);
            ring.page::<{ offset_of!(UserPage, time_running) }>().store(running, Relaxed);
            ring.page::<{ offset_of!(UserPage, capabilities) }>().store(capabilities.bits(), Relaxed);
            ring.page::<{ offset_of!(UserPage, pmc_width) }>().store(widths, Relaxed);
            ring.page::<{ offset_of!(UserPage, time_offset) }>().store(time_offset, Relaxed);
            ring.page::<{ offset_of!(UserPage, time_zero) }>().store(time_zero, Relaxed);
        });
    }
}
