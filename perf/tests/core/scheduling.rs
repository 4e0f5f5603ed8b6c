//! Who gets a counter.

use bareperf_core::{
    ErrorKind, Placement, Scope, Service, Target,
    abi::{Attr, AttrFlags, event_type, software},
};

use crate::rig::*;

#[test]
fn sched_1_a_group_that_never_fits_starves_nobody() {
    let rig = Rig::new(4);
    let events = [pinned(cycles_on(1)), cycles_on(1), raw(CYCLES)].map(|attr| rig.open(attr));
    rig.run(100 * MS);
    assert_eq!(events.each_ref().map(|event| event.reading().running), [100 * MS, 0, 100 * MS]);
    assert_eq!(events[1].reading().scaled(), None);
}

#[test]
fn rotation_stops_when_it_cannot_help() {
    let rig = Rig::new(4);
    let _events = [pinned(cycles_on(1)), raw(CYCLES), cycles_on(1)].map(|attr| rig.open(attr));
    rig.run(100 * MS);
    assert_eq!((rig.perf.statistics().rotations, rig.machine.timer()), (1, None));
}

#[test]
fn sched_2_a_waiting_event_gets_a_freed_counter() {
    let rig = Rig::new(4);
    let (event, others) = (rig.open(raw(CYCLES)), rig.open_many(raw(CYCLES), 6));
    let page = event.clone().map(0, false).unwrap();
    rig.run(MS);
    assert_eq!(page.user_page().index, 0, "it has had its turn");
    drop(others);
    rig.run(100 * MS);
    assert_eq!(event.reading().running, 101 * MS);
}

#[test]
fn sched_3_the_timer_stops_with_the_need() {
    let rig = Rig::new(4);
    let (_pinned, flexible) = (rig.open(pinned(raw(CYCLES))), rig.open_many(raw(CYCLES), 5));
    rig.run(10 * MS);
    drop(flexible);
    assert_eq!(rig.machine.timer(), None);
    rig.run(100 * MS);
    assert_eq!(rig.perf.statistics().rotations, 10);
}

#[test]
fn sched_4_a_group_goes_on_whole_or_not_at_all() {
    let rig = Rig::new(4);
    let _pinned = rig.open_many(pinned(raw(CYCLES)), 2);
    let group = rig.open_group(&[raw(CYCLES).with(AttrFlags::DISABLED), raw(CYCLES), raw(CYCLES)]);
    let before = rig.hardware().reprogrammed;
    group[0].enable(Scope::Event);
    rig.run(10 * MS);
    assert_eq!(rig.hardware().reprogrammed, before);
    group.iter().for_each(|member| assert_eq!(totals(member), (0, 10 * MS, 0)));
}

#[test]
fn sched_8_each_higher_class_takes_the_counter() {
    let rig = Rig::new(1);
    let (task, cpu) = (Target::Task(&rig.task), Target::Cpu(0));
    let classes =
        [(raw(CYCLES), task), (raw(CYCLES), cpu), (pinned(raw(CYCLES)), task), (pinned(raw(CYCLES)), cpu)];
    let events = classes.map(|(attr, target)| {
        let event = rig.open_on(attr, target);
        rig.run(MS);
        event
    });
    let expected = [4, 3, 1, 1].map(|enabled| (MS, enabled * MS, MS));
    assert_eq!(events.each_ref().map(totals), expected);
    assert_eq!(events.each_ref().map(|event| read(event).len()), [1, 1, 0, 1]);
}

#[test]
fn enabling_clears_the_error_state() {
    let rig = Rig::new(1);
    let [first, second] = [(); 2].map(|()| rig.open(pinned(raw(CYCLES))));
    drop(first);
    rig.run(MS);
    assert_eq!(read(&second), []);
    second.enable(Scope::Event);
    rig.run(MS);
    assert_eq!(read(&second), [MS]);
}

#[test]
fn shares_differ_by_one_slice_at_most_even_across_sleeps() {
    for (counters, number) in [(4, 5), (4, 20), (8, 20), (3, 7)] {
        let rig = Rig::new(counters);
        let events = rig.open_many(raw(CYCLES), number);
        for step in 1..=200 {
            rig.run(370_000);
            rig.sleep(step * 10_000);
            let running: Vec<u64> = events.iter().map(|event| event.reading().running).collect();
            assert!(running.iter().max().unwrap() - running.iter().min().unwrap() <= MS, "{running:?}");
            assert_eq!(running.iter().sum::<u64>(), step * 370_000 * counters as u64);
        }
    }
}

#[test]
fn constrained_groups_share_their_counter_fairly_beside_free_ones() {
    let rig = Rig::new(4);
    let (narrow, wide) = (rig.open_many(cycles_on(1), 4), rig.open_many(cycles_on(0b1110), 4));
    rig.run(400 * MS);
    narrow.iter().for_each(|event| assert_eq!(event.reading().running, 100 * MS));
    wide.iter().for_each(|event| assert!(event.reading().running.abs_diff(300 * MS) < 30 * MS));
}

#[test]
fn a_cpus_next_events_start_with_a_whole_slice() {
    let rig = Rig::new(1);
    for _ in 0..2 {
        let events = [(); 2].map(|()| rig.open_on(raw(CYCLES), Target::Cpu(0)));
        rig.run(MS * 3 / 2);
        assert_eq!(events.map(|event| event.reading().running), [MS, MS / 2]);
        rig.run(10 * MS);
    }
}

#[test]
fn the_rotation_interval_can_be_set() {
    let rig = Rig::new(1);
    rig.configure(|settings| settings.rotation_ns = 4 * MS);
    let _events = rig.open_many(raw(CYCLES), 2);
    rig.run(100 * MS);
    assert_eq!(rig.perf.statistics().rotations, 25);
}

#[test]
fn adaptive_slices_grow_to_the_interval_and_begin_again_with_new_events() {
    let rig = Rig::new(4);
    rig.configure(|settings| settings.adaptive_slices = true);
    let rotations_in = |time| {
        let before = rig.perf.statistics().rotations;
        rig.run(time);
        rig.perf.statistics().rotations - before
    };
    let mut events = rig.open_many(raw(CYCLES), 7);
    // In the mean a slice is 0.1 ms and 1/4096 of the time so far, which makes 4096 ln(1 + 100 / 409.6) of them.
    assert!(rotations_in(100 * MS).abs_diff(895) < 40);
    let readings = Vec::from_iter(events.iter().map(|event| event.reading()));
    for reading in &readings {
        assert!(reading.slices.number().abs_diff(readings[0].slices.number()) <= 1);
        assert!(reading.running.abs_diff(readings[0].running) < MS / 2);
    }
    rig.run(2800 * MS);
    assert_eq!(rotations_in(100 * MS), 100);
    events.extend(rig.open_many(raw(CYCLES), 1));
    assert!(rotations_in(10 * MS) > 85);
}

#[test]
fn adaptive_slices_are_fair_to_groups_of_any_size_and_constraint() {
    let rig = Rig::new(4);
    rig.configure(|settings| settings.adaptive_slices = true);
    let (narrow, wide) = (rig.open_many(cycles_on(1), 4), rig.open_many(cycles_on(0b1110), 5));
    let group = rig.open_group(&[cycles_on(0b1110); 3]);
    rig.run(200 * MS);
    let running = |event: &std::sync::Arc<dyn bareperf_core::Event>| event.reading().running;
    narrow.iter().for_each(|event| assert!(running(event).abs_diff(50 * MS) < MS / 4));
    wide.iter().for_each(|event| assert!(running(event).abs_diff(running(&wide[0])) < MS / 4));
    assert!(running(&group[0]) > 50 * MS && running(&wide[0]) > 50 * MS);
}

#[test]
fn a_lone_event_is_scheduled_as_a_group_of_one_counter_is() {
    let [lone, grouped] = [1, 2].map(|members| {
        let rig = Rig::new(3);
        let group = |mask| rig.open_group(&[cycles_on(mask), soft(software::PAGE_FAULTS)][..members]);
        let groups = [0b111, 0b001, 0b011, 0b110, 0b001, 0b111, 0b100].map(group);
        rig.run(50 * MS);
        groups.each_ref().map(|group| group[0].reading())
    });
    assert!(lone == grouped && lone.iter().all(|reading| (1..50 * MS).contains(&reading.running)));
}

#[test]
fn switching_a_group_over_and_over_notices_other_changes() {
    let rig = Rig::new(3);
    let group = rig.open_group(&[raw(CYCLES).with(AttrFlags::DISABLED), soft(software::PAGE_FAULTS)]);
    let cycle = || {
        for _ in 0..3 {
            group[0].enable(Scope::Event);
            rig.run(10);
            rig.machine.page_fault(0);
            group[0].disable(Scope::Event);
            rig.run(1);
            rig.machine.page_fault(0);
        }
    };
    cycle();
    let late = rig.join(raw(CYCLES), &group[0]).unwrap();
    cycle();
    assert_eq!(totals(&late), (30, 30, 30));
    drop(late);
    let other = rig.open(raw(CYCLES));
    cycle();
    assert_eq!([&group[0], &group[1], &other].map(totals), [(90, 90, 90), (9, 90, 90), (33, 33, 33)]);
}

#[test]
fn an_exclusive_group_runs_alone() {
    let rig = Rig::new(4);
    let (alone, other) = (rig.open(raw(CYCLES).with(AttrFlags::EXCLUSIVE)), rig.open(raw(CYCLES)));
    let clock = rig.open(soft(software::TASK_CLOCK));
    rig.run(100 * MS);
    assert_eq!([&alone, &other, &clock].map(|event| event.reading().count), [50 * MS, 50 * MS, 100 * MS]);
}

#[test]
fn members_go_on_alone_when_their_leader_closes() {
    let rig = Rig::new(4);
    let mut group = rig.open_group(&[raw(CYCLES).with(AttrFlags::DISABLED), raw(CYCLES), raw(CYCLES)]);
    rig.run(MS);
    group.remove(0);
    rig.run(MS);
    group.iter().for_each(|member| assert_eq!(totals(member), (MS, MS, MS)));
}

#[test]
fn a_cpus_events_yield_to_one_task_and_return_for_the_next() {
    let rig = Rig::new(1);
    let other = rig.perf.new_task(200, 200, b"other");
    let (wide, own) = (rig.open_on(raw(CYCLES), Target::Cpu(0)), rig.open(pinned(raw(CYCLES))));
    for _ in 0..5 {
        rig.run(MS);
        rig.machine.switch(Some(&other));
        rig.run(2 * MS);
        rig.machine.switch(Some(&rig.task));
    }
    assert_eq!((totals(&own), totals(&wide)), ((5 * MS, 5 * MS, 5 * MS), (10 * MS, 15 * MS, 10 * MS)));
}

#[test]
fn an_event_of_a_hybrid_machine_runs_only_on_its_kind_of_core() {
    let rig = Rig::with_cpus(&[("cpu_atom", 2), ("cpu_core", 4), ("cpu_atom", 2)]);
    let pmus = rig.perf.pmus();
    let kinds: Vec<_> = pmus.iter().map(|pmu| (&*pmu.name, pmu.type_, pmu.cpus.clone())).collect();
    assert_eq!(kinds, [("cpu_core", 4, vec![1]), ("cpu_atom", 8, vec![0, 2])]);
    let generic_atom = Attr::new(event_type::HARDWARE, 8 << 32 | CYCLES);
    let events = [raw(CYCLES), Attr::new(8, CYCLES), pinned(generic_atom)].map(|attr| rig.open(attr));
    rig.run(MS);
    rig.machine.switch(None);
    rig.machine.go_to(1);
    rig.machine.switch(Some(&rig.task));
    rig.run(2 * MS);
    assert_eq!(events.each_ref().map(totals), [2, 1, 1].map(|ran| (ran * MS, 3 * MS, ran * MS)));
    assert_eq!(rig.join(generic_atom, &events[0]).err().unwrap().kind(), ErrorKind::Invalid);
    assert_eq!(
        rig.perf.open(&generic_atom, Target::Cpu(1), None).err().unwrap().kind(),
        ErrorKind::NoSuchEvent
    );
}

#[test]
fn explain_names_counters_and_reasons() {
    let rig = Rig::new(2);
    let groups: [&[Attr]; 4] =
        [&[raw(CYCLES), soft(software::DUMMY)], &[raw(CYCLES)], &[pinned(cycles_on(2))], &[raw(CYCLES); 3]];
    let [first, second, third, fourth] = rig.perf.explain(&groups).try_into().unwrap();
    assert_eq!(first, Placement::Runs(vec!["cpu0".into(), "software".into()]));
    assert_eq!(second, Placement::Waits("no counter is free".into()));
    assert_eq!(third, Placement::Runs(vec!["cpu1".into()]));
    assert!(
        matches!(fourth, Placement::Refused(error) if error.to_string().contains("never be counted at once"))
    );
    assert_eq!(rig.hardware().reprogrammed, 0);
}

#[test]
fn pack_finds_fewer_sets_than_first_fit() {
    let rig = Rig::new(2);
    let groups: [&[Attr]; 5] = [&[raw(CYCLES)], &[raw(CYCLES)], &[cycles_on(1)], &[cycles_on(1)], &[soft(0)]];
    assert_eq!(rig.perf.pack(&groups), [vec![0, 2, 4], vec![1, 3]]);
    assert_eq!(rig.perf.pack(&[&[raw(CYCLES)][..]; 41]).len(), 21);
    assert_eq!(rig.perf.pack(&[]), [Vec::<usize>::new()]);
}

#[test]
fn an_nmi_inside_the_driver_is_served_afterwards() {
    let rig = Rig::new(4);
    let attr = raw(LOADS).sampling(100, Default::default()).with(AttrFlags::DISABLED);
    let recorder = Recorder::new(rig.open(attr), 1);
    rig.hardware().nmi_in_commit = true;
    recorder.event.enable(Scope::Event);
    assert_eq!((recorder.samples().len(), rig.perf.statistics().postponed_nmis), (1, 1));
    assert!(!Machine::nmi());
    assert_eq!(rig.perf.statistics().unclaimed_nmis, 1);
}

#[test]
fn a_group_far_down_a_long_queue_is_found_by_the_next_rotation() {
    let rig = Rig::new(2);
    let _crowd = rig.open_many(cycles_on(0b01), 200);
    let free = rig.open(cycles_on(0b10));
    rig.run(10 * MS);
    assert_eq!(totals(&free), (9 * MS, 10 * MS, 9 * MS));
}

#[test]
fn a_long_queue_gets_an_interval_for_each_64_groups() {
    for (groups, rotations) in [(64, 97), (65, 49), (256, 25)] {
        let rig = Rig::new(1);
        let _events = rig.open_many(raw(CYCLES), groups);
        rig.run(97 * MS);
        assert_eq!(rig.perf.statistics().rotations, rotations);
    }
}
