//! The clock, and each CPU's one-shot timer.
//!
//! Time is the TSC, scaled. There is no tick: a CPU's timer is set for the earliest thing that it
//! is waiting for, and is stopped when there is nothing.

use crate::arch::apic;
use crate::arch::context::{self, OutsideNmi};
use crate::arch::cpu::{self, Cpu};
use crate::sync::IrqLock;
use alloc::collections::BTreeMap;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use core::task::Waker;
use core::time::Duration;
use perf::{ClockScale, IrqsOff};

pub const SECOND: u64 = 1_000_000_000;
const NEVER: u64 = u64::MAX;
const SHORT_SLICE_NS: u64 = 100_000;

/// The user page has 32 bits for the multiplier. This shift leaves room for a TSC down to 125 MHz.
const TSC_SHIFT: u16 = 29;

/// Nanoseconds per TSC tick, shifted left.
static TSC_MULT: AtomicU32 = AtomicU32::new(0);
/// Timer ticks per nanosecond, times 2³².
static TIMER_MULT: AtomicU64 = AtomicU64::new(0);

/// Starts the clock, given the rates of the TSC and of the APIC timer.
pub fn init(tsc_hz: u64, timer_hz: u64) {
    TSC_MULT.store(((SECOND << TSC_SHIFT) / tsc_hz).try_into().unwrap_or(u32::MAX), Relaxed);
    TIMER_MULT.store(((u128::from(timer_hz) << 32) / u128::from(SECOND)) as u64, Relaxed);
}

#[inline]
pub fn tsc() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it has no side effect.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// How [`now`] follows from the TSC.
#[inline(always)]
pub fn clock_scale() -> ClockScale {
    ClockScale { mult: TSC_MULT.load(Relaxed), shift: TSC_SHIFT, zero: 0 }
}

/// Nanoseconds per TSC tick, times 2³².
pub fn tsc_mult() -> u64 {
    u64::from(TSC_MULT.load(Relaxed)) << (32 - TSC_SHIFT)
}

#[inline]
fn scale(value: u64, mult: u64) -> u64 {
    ((u128::from(value) * u128::from(mult)) >> 32) as u64
}

/// Nanoseconds since the machine was reset. Any context may call this.
#[inline]
pub fn now() -> u64 {
    clock_scale().nanoseconds(tsc())
}

/// Lets time pass without sleeping, for callers that may not sleep.
pub fn spin_for(duration: Duration) {
    let deadline = now() + duration.as_nanos() as u64;
    while now() < deadline {
        // An emulator runs plain instructions far faster than it reads the clock.
        (0..10_000).for_each(|round| _ = core::hint::black_box(round));
    }
}

/// What a CPU waits for on its own behalf.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// The end of a time slice, while another thread is waiting.
    Slice,
    /// The perf core's next rotation, unthrottling or timer sample.
    Perf,
}

/// One CPU's deadlines. Only that CPU sets them, with interrupts off.
pub struct Timer {
    deadlines: [AtomicU64; 2],
    /// By deadline and a number that makes each key unique.
    alarms: IrqLock<BTreeMap<(u64, u64), Waker>>,
    /// No later than the first alarm.
    first_alarm: AtomicU64,
    /// What the APIC is counting down to.
    armed: AtomicU64,
    /// The earliest that it may go off again.
    rest_until: AtomicU64,
}

impl Timer {
    pub fn new() -> Self {
        let never = || AtomicU64::new(NEVER);
        Self {
            deadlines: [never(), never()],
            alarms: IrqLock::new("alarms", BTreeMap::new()),
            first_alarm: never(),
            armed: never(),
            rest_until: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn deadline(&self, purpose: Purpose) -> Option<u64> {
        Some(self.deadlines[purpose as usize].load(Relaxed)).filter(|&deadline| deadline != NEVER)
    }

    #[inline]
    pub fn set(&self, purpose: Purpose, deadline: Option<u64>, irqs: &IrqsOff) {
        let (slot, deadline) = (&self.deadlines[purpose as usize], deadline.unwrap_or(NEVER));
        if slot.load(Relaxed) != deadline {
            slot.store(deadline, Relaxed);
            self.arm(irqs);
        }
    }

    pub fn end_slice_soon(&self, irqs: &IrqsOff) {
        let end = self.deadlines[Purpose::Slice as usize].load(Relaxed).min(now() + SHORT_SLICE_NS);
        self.set(Purpose::Slice, Some(end), irqs);
    }

    fn arm(&self, _: &IrqsOff) {
        let next =
            self.deadlines.iter().fold(self.first_alarm.load(Relaxed), |next, d| next.min(d.load(Relaxed)));
        let next = next.max(self.rest_until.load(Relaxed));
        if self.armed.load(Relaxed) != next {
            self.armed.store(next, Relaxed);
            // A wait that is too long for the counter ends early, and is then set again.
            let ticks = || scale(next.saturating_sub(now()).min(1000 * SECOND), TIMER_MULT.load(Relaxed)) + 1;
            apic::set_timer(if next == NEVER { 0 } else { ticks().try_into().unwrap_or(u32::MAX) });
        }
    }

    fn note_first(&self, alarms: &BTreeMap<(u64, u64), Waker>) {
        self.first_alarm.store(alarms.first_key_value().map_or(NEVER, |(key, _)| key.0), Relaxed);
    }

    /// Serves the timer's interrupt: rings the alarms, and calls `due` for each deadline that passed.
    /// [`rest`](Self::rest) must follow.
    pub fn expire(&self, irqs: &IrqsOff, now: u64, mut due: impl FnMut(Purpose)) {
        self.armed.store(NEVER, Relaxed);
        self.rest_until.store(NEVER, Relaxed);
        while self.first_alarm.load(Relaxed) <= now {
            let waker = self.alarms.with(irqs, |alarms| {
                let waker =
                    alarms.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove());
                self.note_first(alarms);
                waker
            });
            waker.into_iter().for_each(Waker::wake);
        }
        let mut check = |purpose: Purpose| {
            if self.deadlines[purpose as usize].load(Relaxed) <= now {
                self.deadlines[purpose as usize].store(NEVER, Relaxed);
                due(purpose);
            }
        };
        check(Purpose::Slice);
        check(Purpose::Perf);
    }

    /// Ends an interrupt that began at `start`. However much fell due, and whatever watched it, the next is twice
    /// as long away: time for the IPI that this one may have raised, and then for the interrupted code.
    pub fn rest(&self, irqs: &IrqsOff, start: u64) {
        self.rest_until.store(start + 3 * (now() - start), Relaxed);
        self.arm(irqs);
    }
}

/// A wake-up at a set time. Dropping it cancels it.
pub struct Alarm {
    cpu: &'static Cpu,
    key: (u64, u64),
}

impl Alarm {
    pub fn new(deadline: u64, waker: Waker) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let alarm = Self { cpu: cpu::this(), key: (deadline, SERIAL.fetch_add(1, Relaxed)) };
        alarm.change(|alarms| alarms.insert(alarm.key, waker));
        alarm
    }

    fn change(&self, edit: impl FnOnce(&mut BTreeMap<(u64, u64), Waker>) -> Option<Waker> + Send) {
        let timer = &self.cpu.timer;
        let _removed = context::irqs_off(&OutsideNmi::check("setting or cancelling an alarm"), |irqs| {
            let removed = timer.alarms.with(irqs, |alarms| {
                let removed = edit(alarms);
                timer.note_first(alarms);
                removed
            });
            // From elsewhere, the other CPU's timer is left to go off once for nothing.
            if core::ptr::eq(self.cpu, cpu::this()) {
                timer.arm(irqs);
            }
            removed
        });
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.change(|alarms| alarms.remove(&self.key));
    }
}
