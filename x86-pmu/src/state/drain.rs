//! Draining the PEBS buffer: the counts of precise events, and then their samples.

use core::hint::cold_path;

use perf::abi::reg;
use perf::pmu::{Precise, Sink, Verdict};

use super::branches::WithBranches;
use super::counter::CounterState;
use super::{Live, Placed, State};
use crate::Event;
use crate::branches::Recorder;
use crate::hardware::Hardware;
use crate::pebs::{Contents, Record, Records};
use crate::plan::Plan;
use crate::registers::{Counter, Counters};

impl State {
    /// With the counters stopped: folds in the counts of precise events, then delivers their records.
    /// Returns whether the counters can go on as they are. `BRANCHES` says whether any event records them.
    #[inline(never)]
    pub(super) fn drain<const BRANCHES: bool>(
        &mut self,
        hardware: &impl Hardware,
        plan: &Plan,
        events: &[&Event],
        sink: &mut impl Sink,
    ) -> bool {
        if let Self { store: Some(store), counters, precise, recorder, regs, .. } = self
            && let Some(only) = (Live { plan, events }).only(*precise)
        {
            return Drain { counters, precise, recorder, regs }.run::<BRANCHES>(
                hardware,
                store.take(),
                only,
                sink,
            );
        }
        self.drain_any::<BRANCHES>(hardware, plan, events, sink)
    }

    /// The same, for several counters or for architectural PEBS.
    #[inline(never)]
    fn drain_any<const BRANCHES: bool>(
        &mut self,
        hardware: &impl Hardware,
        plan: &Plan,
        events: &[&Event],
        sink: &mut impl Sink,
    ) -> bool {
        let Self { store, buffer, counters, precise, recorder, regs, .. } = self;
        let (writers, drain) =
            (Live { plan, events }.on(*precise), Drain { counters, precise, recorder, regs });
        match (store, buffer) {
            (Some(store), _) => drain.run::<BRANCHES>(hardware, store.take(), writers, sink),
            (_, Some(buffer)) => drain.run::<BRANCHES>(hardware, buffer.take(hardware), writers, sink),
            _ => true,
        }
    }
}

/// The parts of the state that a drain works on, which are the same for both kinds of buffer.
struct Drain<'a> {
    counters: &'a mut [CounterState; Counter::LIMIT],
    precise: &'a Counters,
    recorder: &'a Option<Recorder>,
    regs: &'a mut [u64; reg::COUNT],
}

impl Drain<'_> {
    #[inline(always)]
    fn run<'a, const BRANCHES: bool>(
        self,
        hardware: &impl Hardware,
        Contents { records, full, dropped, wild }: Contents<impl Records>,
        writers: impl Iterator<Item = Placed<'a>> + Clone,
        sink: &mut impl Sink,
    ) -> bool {
        let mut undisturbed = true;
        // Every count comes before any sample, as a sample may hold the counts of its group.
        for (counter, index, event) in writers.clone() {
            let held = &mut self.counters[counter.index()];
            held.records = records.written_by(counter);
            if let Some(missed) = held.fold_reloading(hardware, event, full) {
                cold_path();
                undisturbed = false;
                if missed != 0 {
                    sink.lost(index, missed);
                }
            }
        }
        // That is what a context switch usually finds.
        if records.is_empty() && !wild && !dropped {
            return undisturbed;
        }
        // If no counter shows what was dropped, nothing says how many records that was.
        let wild = wild || dropped && undisturbed;
        for (counter, index, event) in writers {
            let Some(wanted) = &event.config().pebs else { continue };
            let held = &mut self.counters[counter.index()];
            let (mut rest, place, due) = (records.clone(), (counter, index), held.records);
            undisturbed &= match self.recorder.as_ref().zip(event.config().branches).filter(|_| BRANCHES) {
                Some((recorder, filter)) => {
                    let mut sink = WithBranches { hardware, recorder, filter, wanted, sink };
                    deliver(&mut rest, place, due, event, self.regs, &mut sink)
                }
                None => deliver(&mut rest, place, due, event, self.regs, sink),
            };
            if wild || !rest.is_empty() {
                cold_path();
                // Nothing says whose the unread records were, so the first event is told.
                if self.precise.first() == Some(counter) {
                    sink.lost(index, rest.at_least().max(1).into());
                    undisturbed = false;
                }
            }
            // One that has overflowed again is reloaded with its next record.
            if !wanted.is_fixed && held.records != 0 && held.value < 0 {
                held.load(hardware, event);
            }
        }
        undisturbed
    }
}

/// Where one event's records go: to the core as they are, or by way of what adds their branches.
pub(super) trait RecordSink {
    fn take(&mut self, index: usize, record: impl Record, sample: &Precise<'_>, last: bool) -> Verdict;
    fn lose(&mut self, index: usize);
}

impl<S: Sink> RecordSink for S {
    #[inline(always)]
    fn take(&mut self, index: usize, _: impl Record, sample: &Precise<'_>, last: bool) -> Verdict {
        self.record(index, sample, last)
    }

    #[inline(always)]
    fn lose(&mut self, index: usize) {
        self.lost(index, 1);
    }
}

/// Hands over the `due` records of one event, all of them even if it is throttled meanwhile. What is left of
/// `records` is malformed. Returns whether every counter may go on.
#[inline(never)]
fn deliver<R: Records>(
    records: &mut R,
    (counter, index): (Counter, usize),
    mut due: u32,
    event: &Event,
    regs: &mut [u64; reg::COUNT],
    sink: &mut impl RecordSink,
) -> bool {
    let mut go_on = true;
    while !records.is_empty()
        && let Some(record) = records.next_of(counter)
    {
        due = due.wrapping_sub(1);
        let mut sample = Precise::default();
        if let Some(wanted) = &event.config().pebs
            && record.fill(wanted, regs, &mut sample).is_some()
        {
            if sink.take(index, record, &sample, due == 0) == Verdict::Stop {
                cold_path();
                go_on = false;
            }
        } else {
            cold_path();
            sink.lose(index);
        }
    }
    go_on
}
