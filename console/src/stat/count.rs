//! One run of the program, with a set of groups counting.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use perf::{Event, Reading, Scope, Target};

use super::Place;
use super::tally::Tally;
use crate::command::Stat;
use crate::error::Error;
use crate::job::Job;
use crate::machine::{Activity, Outcome};
use crate::select::{self, Selection};
use crate::text::printable;

/// Counts by the index of their event and by place.
pub(super) type Tallies = BTreeMap<(usize, Place), Tally>;

struct Counter {
    index: usize,
    place: Place,
    scale: bool,
    event: Arc<dyn Event>,
    last: Reading,
}

pub(super) struct Run {
    pub outcome: Outcome,
    pub tallies: Tallies,
    pub elapsed_ns: u64,
    /// How much the totals of the measured CPUs grew.
    pub activity: Activity,
}

/// What to do with the counts of an interval, given its length and the time since the start.
pub(super) type EachInterval<'a> = &'a mut dyn FnMut(&mut Job, Tallies, u64, u64) -> Result<(), Error>;

pub(super) fn run(
    job: &mut Job,
    options: &Stat,
    selection: &Selection,
    groups: &[&[usize]],
    each_interval: EachInterval,
) -> Result<Run, Error> {
    let mut cpus = select::cpus(job.perf, &options.target)?;
    let program = job.spawn(&options.target.program)?.filter(|_| !options.target.system_wide());
    let places: Vec<(Target, Place)> = match &program {
        Some((task, cpu)) => {
            cpus = alloc::vec![*cpu as u32];
            alloc::vec![(Target::Task(task), Place::All)]
        }
        None => cpus
            .iter()
            .map(|&cpu| (Target::Cpu(cpu), if options.per_cpu { Place::Cpu(cpu) } else { Place::All }))
            .collect(),
    };
    let (mut counters, mut leaders) = (Vec::new(), Vec::new());
    for (target, place) in places {
        for &group in groups {
            let events = selection.open(job.perf, group, target)?;
            leaders.extend(events.first().filter(|_| program.is_none()).cloned());
            let scale = !options.no_scale && !options.exact;
            let counter = |(&index, event)| Counter {
                index,
                place: place.clone(),
                scale,
                event,
                last: Reading::default(),
            };
            counters.extend(group.iter().zip(events).map(counter));
        }
    }

    let before: Vec<Activity> = cpus.iter().map(|&cpu| job.machine.activity(cpu as usize)).collect();
    leaders.iter().for_each(|leader| leader.enable(Scope::Event));
    let start = job.machine.now_ns();
    job.release();
    let (mut since, mut due) = (start, options.interval_ns.map(|interval| start + interval));
    let outcome = loop {
        if let Some(outcome) = job.poll_end() {
            break outcome;
        }
        job.park(due);
        let now = job.machine.now_ns();
        if let Some(interval) = options.interval_ns.filter(|_| due.is_some_and(|due| now >= due)) {
            each_interval(job, read(&mut counters), now - since, now - start)?;
            // Skip the intervals that printing used up, or a short one would starve the program.
            (since, due) = (now, Some(start + (job.machine.now_ns() - start + 1).next_multiple_of(interval)));
        }
    };
    leaders.iter().for_each(|leader| leader.disable(Scope::Event));
    let now = job.machine.now_ns();
    let after = cpus.iter().map(|&cpu| job.machine.activity(cpu as usize));
    let mut activity = before
        .into_iter()
        .zip(after)
        .map(|(before, after)| growth(before, after))
        .reduce(merge)
        .unwrap_or_default();
    if program.is_some() {
        activity.interrupts = outcome.interrupts;
    }
    if options.interval_ns.is_some() {
        each_interval(job, read(&mut counters), now - since, now - start)?;
    }
    let tallies = if options.per_thread { read_threads(&counters) } else { read(&mut counters) };
    let elapsed_ns = if program.is_some() { outcome.elapsed_ns } else { now - start };
    Ok(Run { outcome, tallies, elapsed_ns, activity })
}

/// The counts since the last call.
fn read(counters: &mut [Counter]) -> Tallies {
    let mut tallies = Tallies::new();
    for counter in counters {
        let reading = counter.event.reading();
        let last = counter.last;
        let (count, enabled, running) =
            (reading.count - last.count, reading.enabled - last.enabled, reading.running - last.running);
        let slices = if last.enabled == 0 { reading.slices } else { Default::default() };
        let tally = Tally::of(&Reading { count, enabled, running, slices, ..reading }, counter.scale);
        tallies.entry((counter.index, counter.place.clone())).or_default().add(&tally);
        counter.last = reading;
    }
    tallies
}

fn read_threads(counters: &[Counter]) -> Tallies {
    let mut tallies = Tallies::new();
    for counter in counters {
        for thread in counter.event.readings_by_task() {
            let place = Place::Thread(thread.tid, printable(&thread.name));
            tallies
                .entry((counter.index, place))
                .or_default()
                .add(&Tally::of(&thread.reading, counter.scale));
        }
    }
    tallies
}

fn growth(before: Activity, after: Activity) -> Activity {
    let clocks = before.aperf_and_mperf.zip(after.aperf_and_mperf);
    Activity {
        interrupts: after.interrupts.wrapping_sub(before.interrupts),
        smis: before
            .smis
            .zip(after.smis)
            .map(|(before, after)| after.wrapping_sub(before) & u64::from(u32::MAX)),
        aperf_and_mperf: clocks
            .map(|(before, after)| (after.0.wrapping_sub(before.0), after.1.wrapping_sub(before.1))),
    }
}

/// An SMI stops every CPU, so theirs are the same ones.
fn merge(one: Activity, other: Activity) -> Activity {
    let clocks = one.aperf_and_mperf.zip(other.aperf_and_mperf);
    Activity {
        interrupts: one.interrupts.wrapping_add(other.interrupts),
        smis: one.smis.max(other.smis),
        aperf_and_mperf: clocks
            .map(|(one, other)| (one.0.wrapping_add(other.0), one.1.wrapping_add(other.1))),
    }
}
