//! The performance interrupt (PMI).
//!
//! The handler gives counters their next period. For anything more (a throttle, a full buffer, a sample that
//! reads its group) it commits the live schedule again.

use perf::pmu::{Sink, Verdict};

use super::counter::period_has_ended;
use super::{Live, Prologue, State};
use crate::Event;
use crate::capabilities::Capabilities;
use crate::generation::Unmask;
use crate::hardware::Hardware;
use crate::plan::Plan;
use crate::registers::{Counters, STATUS_PEBS_BUFFER, msr};

impl State {
    /// Serves a PMI, and returns whether there was a cause.
    #[inline(always)]
    pub(crate) fn interrupt(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        live: Live<'_>,
        sink: &mut impl Sink,
    ) -> bool {
        if self.prologue != Prologue::None {
            if self.prologue != Prologue::Unmask {
                return self.divert(hardware, found, live.plan, live.events, sink);
            }
            hardware.unmask_pmi();
        }
        self.serve::<false>(hardware, found, live, sink)
    }

    /// `PRECISE` says whether any counter writes records.
    #[inline(always)]
    fn serve<const PRECISE: bool>(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        live: Live<'_>,
        sink: &mut impl Sink,
    ) -> bool {
        let stopped = PRECISE || self.must_stop;
        if stopped {
            hardware.wrmsr(msr::GLOBAL_CTRL, 0);
        }
        let status = acknowledge(hardware);
        let done = !self.recommits
            && (!PRECISE || self.take_records::<false>(hardware, status, live, sink))
            && self.next_periods::<false>(hardware, status, live, sink)
            && self.resume(hardware, stopped);
        if !done {
            // While the counters are stopped, no PMI can be missed.
            self.recommit(hardware, found, live.plan, live.events, sink, || hardware.unmask_pmi());
        }
        status != 0
    }

    #[inline(never)]
    fn divert(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        plan: &Plan,
        events: &[&Event],
        sink: &mut impl Sink,
    ) -> bool {
        if self.prologue != Prologue::Precise {
            return self.divert_further(hardware, found, plan, events, sink);
        }
        if self.unmask == Unmask::Early {
            hardware.unmask_pmi();
        }
        self.serve::<true>(hardware, found, Live { plan, events }, sink)
    }

    #[inline(never)]
    fn divert_further(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        plan: &Plan,
        events: &[&Event],
        sink: &mut impl Sink,
    ) -> bool {
        let live = Live { plan, events };
        if self.amd.is_some() {
            self.interrupt_amd(hardware, found, live, sink)
        } else {
            self.interrupt_keeping_status(hardware, found, live, sink)
        }
    }

    /// As [`interrupt`](Self::interrupt), but acknowledges last: the status keeps the branch records frozen, and
    /// says whether the slots have wrapped. A counter that runs meanwhile counts only ring 3, and cannot overflow.
    #[inline(always)]
    fn interrupt_keeping_status(
        &mut self,
        hardware: &impl Hardware,
        found: &Capabilities,
        live: Live<'_>,
        sink: &mut impl Sink,
    ) -> bool {
        let mut status = 0;
        if !self.recommits {
            if self.unmask == Unmask::Early {
                hardware.unmask_pmi();
            }
            let stopped = self.must_stop;
            if stopped {
                hardware.wrmsr(msr::GLOBAL_CTRL, 0);
            }
            status = hardware.rdmsr(msr::GLOBAL_STATUS);
            let is_off = self.recorder.as_ref().is_some_and(|recorder| recorder.drop_if_stale(hardware));
            if self.take_records::<true>(hardware, status, live, sink)
                && self.next_periods::<true>(hardware, status, live, sink)
            {
                if status != 0 {
                    hardware.wrmsr(msr::GLOBAL_STATUS_RESET, status);
                }
                if let Some(recorder) = self.recorder.as_mut().filter(|_| is_off) {
                    recorder.restart(hardware);
                }
                if self.resume(hardware, stopped) {
                    return status != 0;
                }
            }
        }
        self.recommit(hardware, found, live.plan, live.events, sink, || {
            status |= acknowledge(hardware);
            hardware.unmask_pmi();
        });
        status != 0
    }

    /// Drains the buffer, if `status` points to it. Returns false if some counter must not simply go on.
    #[inline(always)]
    fn take_records<const BRANCHES: bool>(
        &mut self,
        hardware: &impl Hardware,
        status: u64,
        live: Live<'_>,
        sink: &mut impl Sink,
    ) -> bool {
        if status & STATUS_PEBS_BUFFER == 0 {
            return true;
        }
        let undisturbed = self.drain::<BRANCHES>(hardware, live.plan, live.events, sink);
        if undisturbed && self.retunes {
            self.program_pebs(hardware, live.plan, live.events);
        }
        undisturbed
    }

    /// The same for the plain counters that `status` points to: takes their samples, and loads them again.
    #[inline(always)]
    pub(super) fn next_periods<const BRANCHES: bool>(
        &mut self,
        hardware: &impl Hardware,
        status: u64,
        live: Live<'_>,
        sink: &mut impl Sink,
    ) -> bool {
        for (counter, index, event) in live.on(Counters(status) & self.plain) {
            self.counters[counter.index()].fold(hardware, event);
            if period_has_ended(event)
                && self.overflow::<BRANCHES>(hardware, index, event, sink) == Verdict::Stop
            {
                return false;
            }
            let held = &mut self.counters[counter.index()];
            held.load(hardware, event);
            held.publish(event);
        }
        true
    }

    /// Restarts the counters and unmasks, in this core's order. Returns false if that lost an interrupt.
    #[inline]
    fn resume(&self, hardware: &impl Hardware, stopped: bool) -> bool {
        if self.unmask == Unmask::Mid {
            hardware.unmask_pmi();
        }
        if stopped {
            hardware.wrmsr(msr::GLOBAL_CTRL, self.enabled);
        }
        if self.unmask == Unmask::Late {
            hardware.unmask_pmi();
            // The counters ran for a moment with LVTPC masked, and an interrupt raised then is gone.
            if stopped && hardware.rdmsr(msr::GLOBAL_STATUS) & (self.plain.0 | STATUS_PEBS_BUFFER) != 0 {
                acknowledge(hardware);
                return false;
            }
        }
        true
    }
}

/// Reads and clears the causes of an interrupt.
fn acknowledge(hardware: &impl Hardware) -> u64 {
    let status = hardware.rdmsr(msr::GLOBAL_STATUS);
    if status != 0 {
        hardware.wrmsr(msr::GLOBAL_STATUS_RESET, status);
    }
    status
}
