//! Enabled and running times, by `read`, in samples and on the user page.

use std::sync::Arc;

use bareperf_core::{
    Event, Mapping, Scope, Service, Target,
    abi::{Attr, AttrFlags, Capabilities, ReadFormat, SampleType, software},
};

use crate::rig::*;

const TIMES: ReadFormat = ReadFormat::TOTAL_TIME_ENABLED.union(ReadFormat::TOTAL_TIME_RUNNING);

fn map_all<'a>(events: impl IntoIterator<Item = &'a Arc<dyn Event>>) -> Vec<(&'a Arc<dyn Event>, Mapping)> {
    events.into_iter().map(|event| (event, event.clone().map(0, false).unwrap())).collect()
}

/// Runs in short steps. At each, every page must give the times that `read` gives.
fn run_and_compare(rig: &Rig, nanoseconds: u64, mapped: &[(&Arc<dyn Event>, Mapping)]) {
    for _ in 0..nanoseconds / 250_000 {
        rig.run(250_000);
        for (event, page) in mapped {
            let (from_page, reading) = (page.user_page().times_at(rig.perf.now()), event.reading());
            assert_eq!(from_page, (reading.enabled, reading.running));
        }
    }
}

/// Runs `first`, sleeps 50 ms, and runs 10 ms.
fn run_sleep_run(rig: &Rig, first: u64, all: &[Arc<dyn Event>], mapped: &[(&Arc<dyn Event>, Mapping)]) {
    run_and_compare(rig, first, mapped);
    rig.machine.switch(None);
    run_and_compare(rig, 50 * MS, mapped);
    rig.machine.switch(Some(&rig.task));
    run_and_compare(rig, 10 * MS, mapped);
    all.iter().for_each(|event| assert_eq!(event.reading().enabled, 20 * MS));
    assert_eq!(all.iter().map(|event| event.reading().running).sum::<u64>(), 80 * MS);
}

#[test]
fn inactive_time_of_twenty_mapped_events() {
    let rig = Rig::new(4);
    let events = rig.open_many(raw(CYCLES), 20);
    let mapped = map_all(&events);
    run_sleep_run(&rig, 10 * MS, &events, &mapped);
    assert_eq!(mapped.iter().filter(|(_, page)| page.user_page().index == 0).count(), 16);
}

#[test]
fn inactive_time_with_only_siblings_mapped() {
    let rig = Rig::new(4);
    let events: Vec<_> = (0..10).flat_map(|_| rig.open_group(&[raw(CYCLES); 2])).collect();
    run_sleep_run(&rig, 10 * MS, &events, &map_all(events.iter().skip(1).step_by(2)));
}

#[test]
fn inactive_time_of_a_late_mapping() {
    let rig = Rig::new(4);
    let events = rig.open_many(raw(CYCLES), 20);
    rig.run(5 * MS);
    let mapped = map_all(&events);
    mapped.iter().for_each(|(_, page)| assert_eq!(page.user_page().time_enabled, 5 * MS));
    run_sleep_run(&rig, 5 * MS, &events, &mapped);
}

#[test]
fn inactive_time_of_a_fifth_pinned_event() {
    let rig = Rig::new(4);
    let events = rig.open_many(Attr { read_format: TIMES, ..pinned(raw(CYCLES)) }, 5);
    assert_eq!(rig.machine.timer(), None);
    run_and_compare(&rig, 20 * MS, &map_all(&events));
    events[..4].iter().for_each(|event| assert_eq!(read(event), [20 * MS; 3]));
    assert_eq!(read(&events[4]), []);
}

#[test]
fn the_page_of_a_disabled_or_orphaned_event_stands_still() {
    let rig = Rig::new(4);
    let events = rig.open_many(raw(CYCLES), 2);
    let mapped = map_all(&events);
    run_and_compare(&rig, MS, &mapped);
    events[0].disable(Scope::Event);
    run_and_compare(&rig, MS, &mapped);
    rig.perf.exit(&rig.task);
    run_and_compare(&rig, MS, &mapped);
    let pages: Vec<_> =
        mapped.iter().map(|(_, page)| (page.user_page().index, page.user_page().offset as u64)).collect();
    assert_eq!(pages, [(0, MS), (0, 2 * MS)]);
}

#[test]
fn the_page_of_an_inherited_event_is_parked_while_its_task_is_on_another_cpu() {
    let rig = Rig::with_cpus(&[("cpu", 4), ("cpu", 4)]);
    let open = |attr, cpu| rig.open_on(attr, Target::TaskOnCpu(&rig.task, cpu));
    let inherited = [0, 1].map(|cpu| open(raw(CYCLES).with(AttrFlags::INHERIT), cpu));
    let own = [0, 1].map(|cpu| open(raw(CYCLES), cpu));
    let (mut inherited, own) = (map_all(&inherited), map_all(&own));
    for next in [1, 0, 1] {
        let parked = inherited[1].1.user_page();
        assert!(!parked.capabilities.contains(Capabilities::USER_TIME));
        assert_eq!((parked.index, parked.times_at(u64::MAX >> 2).0), (0, parked.time_enabled));
        for task in [Some(&rig.task), None, Some(&rig.task)] {
            rig.machine.switch(task);
            run_and_compare(&rig, MS, &inherited[..1]);
            run_and_compare(&rig, MS, &own);
        }
        assert_eq!(inherited[1].1.user_page().lock, parked.lock);
        rig.machine.switch(None);
        rig.machine.go_to(next);
        rig.machine.switch(Some(&rig.task));
        inherited.reverse();
    }
    // Whatever stops it still brings it up to date.
    let (event, page) = &inherited[1];
    rig.run(MS);
    event.disable(Scope::Event);
    assert_eq!(page.user_page().time_enabled, 13 * MS);
}

#[test]
fn the_page_follows_reloads_and_resets() {
    let rig = Rig::new(4);
    let event = rig.open(raw(LOADS).sampling(100, SampleType::IP));
    let page = event.clone().map(0, false).unwrap();
    let lock = page.user_page().lock;
    rig.count(LOADS, 230);
    // The ideal counter starts from zero at each reload, so `rdpmc` would give 30.
    let now = page.user_page();
    assert_eq!((now.index, now.offset, now.pmc_width, now.lock), (1, 200, 48, lock + 4));
    event.reset(Scope::Event);
    assert_eq!(page.user_page().offset, -30);
}

#[test]
fn time_1_a_waiting_group_is_still_enabled() {
    let rig = Rig::new(4);
    let groups = [(); 2].map(|()| rig.open_group(&[raw(LOADS); 3]));
    let run = |nanoseconds| rig.machine.advance(nanoseconds, |passed| rig.count(LOADS, passed / 10_000));
    run(MS / 4);
    assert_eq!(totals(&groups[1][2]), (0, MS / 4, 0));
    run(MS / 2);
    assert_eq!(totals(&groups[1][2]), (0, MS * 3 / 4, 0));
    run(100 * MS - MS * 3 / 4);
    for member in groups.iter().flatten() {
        assert_eq!((totals(member), member.reading().scaled()), ((5000, 100 * MS, 50 * MS), Some(10_000)));
    }
}

#[test]
fn time_2_a_sample_holds_current_times() {
    let rig = Rig::new(1);
    let blocker = rig.open(pinned(raw(CYCLES)));
    let recorder = Recorder::new(
        rig.open(Attr { read_format: TIMES, ..raw(CYCLES).sampling(3 * MS, SampleType::READ) }),
        1,
    );
    rig.run(2 * MS);
    drop(blocker);
    rig.run(3 * MS);
    assert_eq!(words(recorder.samples()[0].read), [3 * MS, 5 * MS, 3 * MS]);
}

#[test]
fn time_3_reset_reaches_one_event_or_the_whole_group() {
    let rig = Rig::new(4);
    let group = rig.open_group(&[Attr { read_format: TIMES | ReadFormat::GROUP, ..raw(1) }, raw(2), raw(3)]);
    (1..=3).for_each(|code| rig.count(code, 100 * code));
    rig.run(MS);
    group[0].reset(Scope::Event);
    assert_eq!(read(&group[0]), [3, MS, MS, 0, 200, 300]);
    group[1].reset(Scope::Group);
    assert_eq!(read(&group[0]), [3, MS, MS, 0, 0, 0]);
}

#[test]
fn every_read_format_has_linuxs_layout() {
    for bits in 0..32 {
        let (rig, read_format) = (Rig::new(1), ReadFormat::from_bits(bits).unwrap());
        let blocker = rig.open(pinned(raw(CYCLES)));
        let group = rig.open_group(&[Attr { read_format, ..raw(LOADS) }, soft(software::TASK_CLOCK)]);
        rig.run(5);
        drop(blocker);
        rig.run(3);
        rig.count(LOADS, 7);
        let only = |flag, word| Some(word).filter(|_| read_format.contains(flag));
        let times = [only(ReadFormat::TOTAL_TIME_ENABLED, 8), only(ReadFormat::TOTAL_TIME_RUNNING, 3)];
        let tail = |member: usize| [only(ReadFormat::ID, group[member].id()), only(ReadFormat::LOST, 0)];
        let expected = if read_format.contains(ReadFormat::GROUP) {
            [&[Some(2)][..], &times, &[Some(7)], &tail(0), &[Some(3)], &tail(1)].concat()
        } else {
            [&[Some(7)][..], &times, &tail(0)].concat()
        };
        let expected: Vec<u64> = expected.into_iter().flatten().collect();
        assert_eq!(read(&group[0]), expected, "{read_format:?}");
        rig.machine.switch(None);
        assert_eq!(read(&group[0]), expected, "{read_format:?} of a sleeping task");
        assert_eq!(group[0].read(&mut vec![0; expected.len() - 1]).unwrap_err().errno(), 28);
    }
}

#[test]
fn a_sibling_is_not_enabled_while_its_leader_is_off() {
    let rig = Rig::new(4);
    let group = rig.open_group(&[raw(CYCLES).with(AttrFlags::DISABLED), raw(CYCLES)]);
    rig.run(MS);
    group[0].enable(Scope::Event);
    rig.run(MS);
    group[1].disable(Scope::Group);
    rig.run(MS);
    group[0].enable(Scope::Event);
    rig.run(MS);
    assert_eq!((totals(&group[0]), totals(&group[1])), ((2 * MS, 2 * MS, 2 * MS), (MS, MS, MS)));
}
