//! Decides when the timing model sees what has retired. The figures are the same whenever that is.
//!
//! This runs for every block and every access, so both are only noted in a trace. How long they wait there depends on
//! the counters:
//! - Near the end of a counter of time, each block is timed as the next is entered.
//! - Otherwise a few wait, and are timed together before anything is asked.
//! - While no counter can overflow, nothing needs the figures until the PMU is next accessed. The timer is then *lent*
//!   to the worker and lags behind, until [`Simulation::settle`]. That is only for a machine with one CPU, since the
//!   order in which several use a line must not depend on the host.

use std::sync::Arc;

use vpmu::timing::{Directory, Met, Outcome, Touch};
use vpmu::{Event, NoMemory, Pmu, Power, Ring, Tally};

use crate::block::Block;
use crate::page_sizes::Survey;
use crate::spaces;
use crate::timer::Timer;
use crate::trace::{Step, Trace};
use crate::worker::Worker;

/// How many steps may wait, and the slots that must be left for that: more than they are likely to take.
const BATCH: usize = 64;
const BATCH_SLOTS: u64 = 1 << 18;
/// A trace goes to the worker when it has this many steps, or this many touches.
const LONG_BATCH: usize = 4096;
const MOST_TOUCHES: usize = 8192;
/// The timer is lent with this much of [`Pmu::headroom`], for this many calls of [`Simulation::take`]. There is one
/// for every 2^14 instructions or string elements at least, so each of those would have to take 2^14 cycles.
const LOAN_HEADROOM: u64 = 1 << 40;
const LOAN_TERM: u32 = 1 << 12;

const RINGS: [Ring; 2] = [Ring::Kernel, Ring::User];

pub struct Simulation {
    trace: Trace,
    most_steps: usize,
    /// None while it is lent.
    timer: Option<Box<Timer>>,
    worker: Worker,
    is_alone: bool,
    /// What is left of [`LOAN_TERM`], or 0 if the timer may not be lent.
    term: u32,
    /// CR3, which the callbacks for accesses may not read.
    root: u64,
    survey: Survey,
    /// The string elements that have been loaded and stored, other than those that the scoreboard counts.
    pub elements: [u64; 2],
    /// The lines of the latest such load and store in the trace, since [`Simulation::take`].
    string_lines: [u64; 2],
}

impl Default for Simulation {
    fn default() -> Simulation {
        Simulation {
            trace: Trace::default(),
            most_steps: 0,
            timer: Some(Box::default()),
            worker: Worker::default(),
            is_alone: false,
            term: 0,
            root: 0,
            survey: Survey::default(),
            elements: [0; 2],
            string_lines: [u64::MAX; 2],
        }
    }
}

impl Simulation {
    /// After a write to the PMU of CPU number `cpu`.
    pub fn serve(&mut self, pmu: &mut Pmu, power: &Power, cpu: usize, directory: Option<&Arc<Directory>>) {
        let root = self.root;
        self.settle(pmu).serve(pmu, power, cpu, directory, || spaces::number(root));
        self.is_alone = directory.is_none();
        self.renew_term(pmu);
    }

    /// Leaves the core to start cold when it is next needed. Were it to run on, the code in between would warm it
    /// for every run but the first.
    pub fn stop(&mut self, pmu: &mut Pmu) {
        self.settle(pmu).stop();
        self.term = 0;
    }

    /// Tells the PMU of all that [`Simulation::take`] has held back. That must come before any access to it.
    pub fn settle(&mut self, pmu: &mut Pmu) -> &mut Timer {
        if self.timer.is_none() {
            self.timer = Some(self.worker.reclaim());
            let owed = std::mem::take(&mut self.catch_up().expect("it is back").0.owed);
            let ring = pmu.ring();
            for ring in RINGS {
                pmu.set_ring(ring);
                pmu.retire(&owed[ring as usize], &mut NoMemory);
            }
            pmu.set_ring(ring);
            self.renew_term(pmu);
        }
        self.catch_up().expect("it is not lent").0
    }

    /// After each [`Simulation::take`].
    #[inline]
    pub fn settle_if_due(&mut self, pmu: &mut Pmu) {
        if self.timer.is_none() && self.term == 0 {
            self.settle(pmu);
        }
    }

    fn renew_term(&mut self, pmu: &mut Pmu) {
        let (ring, is_timing) = (pmu.ring(), self.timer.as_ref().is_some_and(|timer| timer.core.is_some()));
        let may_lend = is_timing && self.is_alone && !pmu.writes_records() && !pmu.records_branches();
        let is_far = |ring| {
            pmu.set_ring(ring);
            pmu.headroom() >= LOAN_HEADROOM
        };
        self.term = if may_lend && RINGS.into_iter().all(is_far) { LOAN_TERM } else { 0 };
        pmu.set_ring(ring);
    }

    /// Unless it is lent: the timer, whose current block is then the one that was entered last, and the touches.
    #[inline(always)]
    fn catch_up(&mut self) -> Option<(&mut Timer, &[Touch])> {
        let timer = self.timer.as_deref_mut()?;
        self.most_steps = 0;
        if !self.trace.steps.is_empty() {
            timer.play(&mut self.trace);
        }
        Some((timer, &self.trace.touches))
    }

    pub fn switch_space(&mut self, root: u64) {
        self.root = root;
        self.survey.forget();
        if self.timer.as_ref().is_none_or(|timer| timer.core.is_some()) {
            self.trace.steps.push(Step::SwitchSpace(spaces::number(root)));
        }
    }

    /// After any other flush of translations.
    pub fn flush_pages(&mut self) {
        self.survey.forget();
    }

    pub fn enter_ring(&mut self, ring: Ring) {
        self.survey.forget_gaps();
        if let (Ring::Kernel, Some(Timer { core: Some(core), .. })) = (ring, self.timer.as_deref()) {
            core.enter_kernel();
        }
    }

    /// Before each address is given to the timer.
    #[inline(always)]
    fn survey(&mut self, address: u64) {
        if !self.survey.knows(address) {
            self.look_up(address);
        }
    }

    #[cold]
    #[inline(never)]
    fn look_up(&mut self, address: u64) {
        if let Some((region, shift)) = self.survey.look_up(self.root, address) {
            self.trace.steps.push(Step::PageSize { region, shift });
        }
    }

    /// Notes that a block has been entered after one that ran to its end, if that can be dealt with later. If not,
    /// [`Simulation::finish`] and [`Simulation::begin`] follow.
    #[inline(always)]
    pub fn postpone(&mut self, block: &'static Block) -> bool {
        let steps = &self.trace.steps;
        let may_wait = steps.len() < self.most_steps
            && steps.len() < steps.capacity()
            && self.trace.touches.len() < MOST_TOUCHES
            && self.survey.knows(block.address);
        if may_wait {
            self.trace.push(|touches| Step::Block { block, touches });
        }
        may_wait
    }

    /// Deals with the current block, which has run to its end, before the one at `next`. Returns whether at most
    /// `margin` slots are left of [`Simulation::allow`]; if none is, it may have stopped early.
    #[inline(always)]
    pub fn finish(&mut self, next: u64, margin: u64) -> bool {
        self.catch_up().is_some_and(|(timer, touches)| timer.finish(next, margin, touches))
    }

    #[inline]
    pub fn begin(&mut self, block: &'static Block) {
        if let Some((timer, _)) = self.catch_up() {
            timer.begin(block, 0);
            self.most_steps = if timer.slots_left() > BATCH_SLOTS { BATCH } else { 0 };
            self.trace.touches.clear();
            if let Some(timer) = self.timer.take_if(|_| self.term > 0) {
                self.worker.lend(timer);
                self.most_steps = LONG_BATCH;
            }
        } else {
            self.trace.push(|touches| Step::Block { block, touches });
            if self.trace.steps.len() >= LONG_BATCH || self.trace.touches.len() >= MOST_TOUCHES {
                self.worker.send(&mut self.trace);
            }
        }
        self.survey(block.address);
        self.trace.steps.reserve(self.most_steps);
    }

    /// What is left of the block has not retired.
    pub fn end(&mut self) {
        match self.catch_up() {
            Some((timer, _)) => timer.end(),
            None => self.trace.steps.push(Step::End),
        }
    }

    #[inline(always)]
    pub fn touch(&mut self, touch: Touch) {
        let touches = &mut self.trace.touches;
        if touches.len() < touches.capacity() && self.survey.knows(touch.address) {
            touches.push(touch);
        } else {
            self.touch_slowly(touch.address, touch.op, touch.bytes, touch.is_store);
        }
    }

    /// It takes the fields in registers and cannot unwind, so that the callback needs no stack frame.
    #[cold]
    #[inline(never)]
    extern "C" fn touch_slowly(&mut self, address: u64, op: u16, bytes: u8, is_store: bool) {
        self.survey(address);
        self.trace.touches.push(Touch { address, op, bytes, is_store });
    }

    #[inline]
    pub fn note_kernel_store(&self, touch: Touch) {
        spaces::note_store(self.root, touch);
    }

    /// Deals with the current block up to `end`, or to the instruction that uses up the time, and returns how far it
    /// has got. `next` is where the block's last instruction has gone.
    #[inline]
    pub fn advance(&mut self, end: usize, next: u64) -> usize {
        if let Some((timer, touches)) = self.catch_up() {
            return timer.advance(end, next, touches);
        }
        self.trace.push(|touches| Step::Advance { end: end as u16, next, touches });
        end
    }

    /// Deals with all that comes before the string instruction that ends the block, which is to go round again.
    #[inline]
    pub fn end_round(&mut self) {
        if let Some((timer, touches)) = self.catch_up() {
            return timer.end_round(touches);
        }
        match self.trace.steps[..] {
            // The round has left nothing to time.
            [.., Step::EndRound { .. }, Step::Block { block, .. }] if block.ops.len() == 1 => {
                self.trace.steps.pop();
            }
            _ => self.trace.push(|touches| Step::EndRound { touches }),
        }
    }

    /// A repeated string instruction can make any number of accesses, so each is timed at once, unless the timer is
    /// lent. One that `writes` is timed by the line. Returns whether the time is used up.
    #[inline]
    pub fn string_access(&mut self, touch: Touch, writes: bool) -> bool {
        let (latest, line) = (&mut self.string_lines[usize::from(touch.is_store)], touch.address >> 6);
        if self.timer.is_none() && std::mem::replace(latest, line) == line && writes {
            return false;
        }
        self.survey(touch.address);
        if let Some((timer, touches)) = self.catch_up() {
            timer.string_access(touch, touches);
            return timer.slots_left() == 0;
        }
        self.trace.touches.push(touch);
        self.trace.push(|touches| Step::StringAccess { touches });
        false
    }

    /// Lets this many slots pass, counted from the last [`Simulation::take`].
    pub fn allow(&mut self, slots: impl FnOnce() -> u64) {
        if let Some(Timer { core: Some(core), .. }) = self.timer.as_deref_mut() {
            core.allow(slots());
        }
    }

    /// What is left of them for the latest block.
    #[inline(always)]
    pub fn slots_left(&self) -> u64 {
        self.timer.as_ref().map_or(u64::MAX, |timer| timer.slots_left())
    }

    /// See [`Core::take_branches`](vpmu::timing::Core::take_branches).
    pub fn take_branches(&mut self, logs: &mut [Vec<Outcome>; 2]) {
        if let Some((Timer { core: Some(core), .. }, _)) = self.catch_up() {
            core.take_branches(logs);
        }
    }

    /// Completes `tally`, which has what the scoreboard has counted in `ring` since the last call. Returns the latest
    /// load and store. While the timer is lent, its part is held back.
    pub fn take(&mut self, tally: &mut Tally, ring: Ring) -> [Met; 2] {
        let [loads, stores] = std::mem::take(&mut self.elements);
        tally[Event::Loads] += loads;
        tally[Event::Stores] += stores;
        if let Some((timer, _)) = self.catch_up() {
            return timer.take(tally);
        }
        self.term -= 1;
        self.string_lines = [u64::MAX; 2];
        self.trace.steps.push(Step::Owe { ring, loads: tally[Event::Loads] });
        Default::default()
    }
}
