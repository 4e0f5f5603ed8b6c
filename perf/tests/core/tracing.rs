//! Tracepoints, and what keeps them from recursing or leaving their CPU.

use std::cell::Cell;

use bareperf_core::{
    Level, Service, Target,
    abi::{Attr, AttrFlags, Record, SampleType, event_type, software},
    hooks, trace,
    trace::{Function, Hex, Syscall, Text, Trace, Tracepoint, WriteSample},
    tracepoint,
};

use crate::rig::*;

tracepoint! {
    struct Kinds("test", "kinds") { small: u8, signed: i32, name: Text<6>, address: Hex, args: [u64; 2], long: i64 }
    struct Nested("test", "nested") { depth: u32 }
    struct Sleepy("ib", "sleepy") { value: u32 }
    struct Gate("test", "gate") {}
    struct Woken("test", "woken") { value: u32 }
    struct Held("test", "held") {}
    struct Unwatched("test", "unwatched") { value: u32 }
}

fn watch<T: Trace>(rig: &Rig) -> Attr {
    rig.perf.register(&[T::TRACEPOINT]);
    Attr::new(event_type::TRACEPOINT, T::TRACEPOINT.id()).sampling(1, SampleType::RAW | SampleType::TIME)
}

fn rendered<T: Trace>(recorder: &Recorder) -> Vec<String> {
    recorder.samples().iter().map(|sample| T::TRACEPOINT.render(sample.raw).unwrap()).collect()
}

#[test]
fn one_declaration_gives_the_data_and_its_format() {
    let rig = Rig::new(4);
    let recorder = Recorder::new(rig.open(watch::<Kinds>(&rig)), 1);
    trace!(Kinds {
        small: 200,
        signed: -2,
        name: Text::new("too long"),
        address: Hex(0xabc),
        args: [1, 255],
        long: -3
    });
    let (raw, tracepoint) = (recorder.samples()[0].raw, Kinds::TRACEPOINT);
    assert_eq!(raw[..8], [tracepoint.id() as u8, 0, 0, 0, 100, 0, 0, 0]);
    assert_eq!(
        tracepoint.render(raw).unwrap(),
        "small=200 signed=-2 name=too l address=0xabc args=0x1,0xff long=-3"
    );
    assert_eq!(tracepoint.render(&raw[..50]), None);
    let format = tracepoint.format();
    assert!(format.starts_with(&format!("name: kinds\nID: {}\nformat:\n", tracepoint.id())));
    for line in [
        "\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;",
        "\tfield:char name[6];\toffset:16;\tsize:6;\tsigned:0;",
        "\tfield:unsigned long args[2];\toffset:32;\tsize:16;\tsigned:0;",
        "print fmt: \"small=%u signed=%d name=%s address=0x%lx args=0x%lx,0x%lx long=%ld\", REC->small, \
         REC->signed, REC->name, REC->address, REC->args[0], REC->args[1], REC->long",
    ] {
        assert!(format.lines().any(|found| found == line), "{line} is not in {format}");
    }
}

#[test]
fn fields_are_computed_only_for_a_watcher() {
    let (rig, computed) = (Rig::new(4), Cell::new(0));
    let hit = || trace!(Unwatched { value: computed.replace(computed.get() + 1) });
    let counting = Attr { sample_period: 0, ..watch::<Unwatched>(&rig) };
    hit();
    let event = rig.open(counting);
    hit();
    rig.machine.switch(None);
    hit();
    assert_eq!((computed.get(), read(&event)), (1, vec![1]));
    drop(event);
    assert!(!Unwatched::is_on());
}

#[test]
fn each_level_has_one_slot() {
    /// Hits the tracepoint, and from inside it once more at the same level and once at the next.
    fn hit(levels: &[Level]) -> u32 {
        if let Some((&level, deeper)) = levels.split_first() {
            Machine::trap(level, |_, _| {
                trace!(Nested {
                    depth: {
                        trace!(Nested { depth: 99 });
                        hit(deeper) + 1
                    }
                });
            });
        }
        levels.len() as u32
    }
    let rig = Rig::new(4);
    let recorder = Recorder::new(rig.open(watch::<Nested>(&rig)), 1);
    // The last is a fault inside the NMI, which has no slot of its own.
    hit(&[Level::Thread, Level::Interrupt, Level::Exception, Level::Nmi, Level::Exception]);
    assert_eq!(rendered::<Nested>(&recorder), ["depth=2", "depth=3", "depth=4", "depth=5"]);
    assert_eq!((rig.perf.statistics().recursion, Nested::TRACEPOINT.dropped()), ([1, 1, 1, 2], 5));
}

#[test]
fn tracing_the_sample_path_into_its_own_ring_does_not_recurse() {
    let rig = Rig::new(4);
    let tracer = Recorder::new(rig.open(watch::<WriteSample>(&rig)), 1);
    let sampler = rig.open(raw(LOADS).sampling(1, tracer.event.attr().sample_type));
    sampler.set_output(Some(&*tracer.event)).unwrap();
    rig.count(LOADS, 1);
    let [traced, sampled] = tracer.samples().try_into().unwrap();
    assert_eq!(WriteSample::TRACEPOINT.render(traced.raw), Some(format!("id={}", sampler.id())));
    assert_eq!((sampled.raw.len(), rig.perf.statistics().recursion), (4, [0, 0, 0, 1]));
}

#[test]
fn a_sample_has_the_same_bytes_whether_or_not_it_is_gathered() {
    use SampleType as S;
    let at_hand = S::ID_FIELDS | S::IP | S::ADDR | S::PERIOD | S::RAW | S::WEIGHT | S::DATA_SRC;
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let fields = at_hand & S::from_bits_retain(random.u64(..));
        // While the tracepoint is on, every sample takes the way of those that have fields to gather.
        let [direct, gathered] = [false, true].map(|is_watched| {
            let rig = Rig::new(1);
            let recorder = Recorder::new(rig.open(raw(CYCLES).sampling(100_000, fields)), 1);
            let _watcher = is_watched.then(|| rig.open(watch::<WriteSample>(&rig)));
            let mut bytes = Vec::new();
            for _ in 0..30 {
                rig.run(MS);
                recorder.ring.drain(&mut bytes);
            }
            bytes
        });
        assert!(direct.len() >= 300 * 8 && direct == gathered, "{fields:?}");
    }
}

#[test]
fn the_throttle_record_passes_the_function_tracepoint() {
    let rig = Rig::new(4);
    rig.configure(|settings| settings.max_sample_rate = 1000);
    let tracer = Recorder::new(rig.open(watch::<Function>(&rig)), 1);
    let sampler = Recorder::new(rig.open(raw(LOADS).sampling(1, SampleType::IP)), 1);
    rig.count(LOADS, 1);
    assert!(matches!(sampler.drain()[..], [Record::Throttle { .. }, Record::Sample(_)]));
    assert_eq!(tracer.samples().len(), 1);
}

#[test]
fn commit_migration_is_refused_by_name_and_spoils_no_ring() {
    let rig = Rig::with_cpus(&[("cpu", 4); 2]);
    let attr = watch::<Sleepy>(&rig);
    let recorders = [0, 1].map(|cpu| Recorder::new(rig.open_on(attr, Target::Cpu(cpu)), 1));
    rig.machine.go_to(1);
    let refusal = Cell::new(None);
    let try_to_sleep = || u32::from(refusal.replace(hooks::may_sleep::<Machine>().err()).is_some());
    trace!(Sleepy { value: try_to_sleep() });
    assert_eq!(
        refusal.get().unwrap().to_string(),
        "the tracepoint ib:sleepy tried to sleep, yield or migrate"
    );
    assert!(hooks::may_sleep::<Machine>().is_ok());
    assert_eq!(recorders[1].samples().len(), 1);
    for (cpu, recorder) in (0..).zip(&recorders) {
        rig.machine.go_to(cpu);
        (0..10).for_each(|value| trace!(Sleepy { value }));
        assert_eq!(
            rendered::<Sleepy>(recorder),
            (0..10).map(|value| format!("value={value}")).collect::<Vec<_>>()
        );
        assert_eq!(recorder.ring.depth(), 0);
    }
}

#[test]
fn exclude_idle_leaves_the_idle_task_out_of_a_clocks_samples() {
    let rig = Rig::new(4);
    let attr = soft(software::CPU_CLOCK).sampling(MS, SampleType::TID).with(AttrFlags::EXCLUDE_IDLE);
    let recorder = Recorder::new(rig.open_on(attr, Target::Cpu(0)), 1);
    rig.sleep(5 * MS);
    rig.run(2 * MS);
    assert_eq!(recorder.samples().iter().map(|sample| sample.id.tid).collect::<Vec<_>>(), [100, 100]);
}

#[test]
fn a_system_calls_tracepoint_holds_its_gate_open_and_keeps_whole_registers() {
    const GATES: &[&Tracepoint] = &[Gate::TRACEPOINT];
    static CALL: Syscall =
        Syscall::new(8, ["enter", "exit"], &Syscall::arguments(["fd", "offset"]), [GATES, &[]]);
    let rig = Rig::new(4);
    rig.perf.register(&CALL.tracepoints());
    let open = |tracepoint: &Tracepoint| {
        let attr = Attr::new(event_type::TRACEPOINT, tracepoint.id()).sampling(1, SampleType::RAW);
        Recorder::new(rig.open(attr.with(AttrFlags::EXCLUDE_KERNEL)), 1)
    };
    let [enter, exit] = CALL.tracepoints();
    let exits = open(exit);
    assert!(!Gate::is_on());
    let entries = open(enter);
    assert!(Gate::is_on());
    CALL.enter(0, &[3, 0x1234_5678_9abc_def0, 7, 7, 7, 7]);
    CALL.exit(0, -22);
    let raw = entries.samples()[0].raw;
    assert_eq!(raw[4..16], [100, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(enter.render(raw).unwrap(), "fd: 0x00000003, offset: 0x123456789abcdef0");
    assert_eq!(exit.render(exits.samples()[0].raw).unwrap(), "0xffffffffffffffea");
    drop(entries);
    assert!(!Gate::is_on());
}

#[test]
fn a_hit_about_a_sleeping_task_reaches_its_enabled_events_of_this_cpu() {
    let rig = Rig::with_cpus(&[("cpu", 4); 2]);
    let (attr, task) = (watch::<Woken>(&rig), &rig.task);
    let events = [
        rig.open_on(attr, Target::TaskOnCpu(task, 1)),
        rig.open_on(attr, Target::Cpu(1)),
        rig.open_on(attr.with(AttrFlags::DISABLED), Target::TaskOnCpu(task, 1)),
        rig.open_on(attr, Target::TaskOnCpu(task, 0)),
        rig.open(attr),
    ];
    let recorder = Recorder::new(events[0].clone(), 1);
    rig.machine.switch(None);
    rig.machine.go_to(1);
    hooks::trace_about::<Machine, _>(Some(task), 0, || Woken { value: 5 });
    assert_eq!(rendered::<Woken>(&recorder), ["value=5"]);
    assert_eq!(events.each_ref().map(|event| read(event)[0]), [1, 1, 0, 0, 0]);
}

#[test]
fn a_hit_about_a_task_that_stays_held_is_missed_only_if_an_event_wanted_it() {
    let rig = Rig::with_cpus(&[("cpu", 4); 2]);
    let (attr, task) = (watch::<Held>(&rig), &rig.task);
    // The task is left running, so CPU 0 holds it.
    let hit = || {
        rig.machine.go_to(1);
        hooks::trace_about::<Machine, _>(Some(task), 0, || Held {});
        rig.machine.go_to(0);
        (Held::TRACEPOINT.missed(), Held::TRACEPOINT.dropped())
    };
    let _others = [rig.open_on(attr, Target::Cpu(1)), rig.open(attr)];
    assert_eq!(hit(), (0, 0));
    let event = rig.open_on(attr, Target::TaskOnCpu(task, 1));
    assert_eq!(hit(), (1, 0));
    drop(event);
    assert_eq!(hit(), (1, 0));
}
