//! Keeping an event's user page true.
//!
//! A reader extends the page's times by the time stamp counter, so the page is rewritten whenever they stop
//! or start, whether or not the event has a counter. While they are stopped the page's clock rate is zero,
//! and a reader's sum stays where `read` would have it.

use core::{
    mem::offset_of,
    sync::atomic::{
        Ordering::{Relaxed, Release},
        fence,
    },
};

use crate::{
    Cpu, OnCpu, Platform,
    abi::{Capabilities, UserPage},
    event::Event,
    link::Link,
    output::Buffer,
    pmu::Pmu,
    ring::Ring,
    word::Word,
};

/// The word that holds `lock` and `index`.
const LOCK: usize = offset_of!(UserPage, lock);
/// Kept clear, so that the lock never carries into the index.
const LOCK_CARRY: u64 = 1 << 31;
const OFFSET: usize = offset_of!(UserPage, offset);

/// Rewrites the page of `event`, if it has one. The caller holds its context.
#[inline(always)]
pub(crate) fn refresh<P: Platform>(cpu: &Cpu<P>, on: &OnCpu, event: &Event<P::Pmu>, now: u64) {
    if let Some(buffer) = event.counter.page.get(on) {
        write(cpu, &buffer.ring, event, now);
    }
}

#[inline(never)]
fn write<P: Platform>(cpu: &Cpu<P>, ring: &Ring, event: &Event<P::Pmu>, now: u64) {
    let (counter, hardware) = (&event.counter, event.source.pmu() != 0);
    let going = event.context.clock.is_going() && event.enabled.is_going();
    let loaded = hardware && going && event.running.is_going() && !counter.is_stopped();
    let index = if loaded { counter.rdpmc_index.get() } else { 0 };
    let total = if index == 0 { event.total(now) } else { counter.bias.get() };
    let (enabled, running) = event.times(now);

    let mut capabilities = Capabilities::BIT0_IS_DEPRECATED;
    capabilities.set(Capabilities::USER_RDPMC, hardware);
    let mut widths = cpu.pmu.as_ref().map_or(0, |pmu| pmu.width().into());
    let (mut time_offset, mut time_zero) = (0, 0);
    if let Some(scale) = P::clock_scale() {
        capabilities |= Capabilities::USER_TIME;
        if going {
            capabilities |= Capabilities::USER_TIME_ZERO;
            widths |= u64::from(scale.shift) << 16 | u64::from(scale.mult) << 32;
            (time_offset, time_zero) = (scale.zero.wrapping_sub(now), scale.zero);
        }
    }

    let lock = ring.page::<LOCK>().load(Relaxed) as u32 | 1;
    ring.page::<LOCK>().store(lock.into(), Relaxed);
    fence(Release);
    ring.page::<OFFSET>().store(total.wrapping_sub(counter.zero.get()), Relaxed);
    ring.page::<{ offset_of!(UserPage, time_enabled) }>().store(enabled, Relaxed);
    ring.page::<{ offset_of!(UserPage, time_running) }>().store(running, Relaxed);
    ring.page::<{ offset_of!(UserPage, capabilities) }>().store(capabilities.bits(), Relaxed);
    ring.page::<{ offset_of!(UserPage, pmc_width) }>().store(widths, Relaxed);
    ring.page::<{ offset_of!(UserPage, time_offset) }>().store(time_offset, Relaxed);
    ring.page::<{ offset_of!(UserPage, time_zero) }>().store(time_zero, Relaxed);
    ring.page::<LOCK>().store(u64::from(lock.wrapping_add(1)) & !LOCK_CARRY | index << 32, Release);
}

/// Follows a reload of the counter. Only a reader on this CPU can use `rdpmc`, and it cannot run between
/// the two stores, so the lock need not be odd.
#[inline(always)]
pub(crate) fn refresh_offset(page: &Link<Buffer>, bias: u64, zero: &Word) {
    if let Some(buffer) = page.get_for_driver() {
        let (offset, lock) = (buffer.ring.page::<OFFSET>(), buffer.ring.page::<LOCK>());
        offset.store(bias.wrapping_sub(zero.get()), Relaxed);
        lock.store(lock.load(Relaxed).wrapping_add(2) & !LOCK_CARRY, Release);
    }
}
