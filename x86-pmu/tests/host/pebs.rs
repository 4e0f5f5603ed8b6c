//! Precise samples: their fields, their counts, and what happens when the buffer is full or damaged.

use std::sync::atomic::Ordering::Relaxed;

use perf::abi::{Attr, AttrFlags, CONTEXT_MAX, Record, SampleType as S, misc, reg};
use perf::sim::Regs;
use perf::{ErrorKind, Scope, Service};
use vpmu::sim::{Access, Level};
use vpmu::{Event, Profile};

use crate::rig::*;

const IP: u64 = 0x40_1234;
const FIXED_0: u32 = 1 << 30;

fn at_a_load(address: u64, level: Level, walked: bool) {
    chip(|chip| {
        let at = &mut chip.memory.at;
        (at.ip, at.next_ip, at.flags) = (IP, IP + 3, 0x246);
        at.load = Access { address, level, walked };
        at.store = Access { address: address + 8, level, walked };
        at.registers = std::array::from_fn(|n| 100 + n as u64);
    });
}

#[test]
fn every_core_gives_the_exact_ip_and_what_else_it_records() {
    for (profile, cpu) in CORES {
        let rig = Rig::on(Wires::new(profile, cpu, &[]).probe());
        rig.machine.map_page(1 << 30, 2 << 20, &[]);
        rig.machine.map_page(0x40_1000, 4096, &[]);
        let details = S::ADDR | S::PHYS_ADDR | S::DATA_PAGE_SIZE | S::CODE_PAGE_SIZE | S::REGS_INTR;
        let mut attr = precise(LOADS, 200, if profile == Profile::KvmGuest { S::empty() } else { details });
        attr.sample_regs_intr = if profile == Profile::KvmGuest { 0 } else { 0xFF_03FF };
        let event = rig.record(&attr);
        at_a_load((1 << 30) + 64, Level::L1, false);
        run(LOADS, 2100);
        event.event.disable(Scope::Event);
        let samples = event.samples();
        assert_eq!(samples.len(), 10, "{profile} CPU {cpu}");
        for sample in samples {
            assert_eq!((sample.ip, sample.misc), (IP, misc::USER | misc::EXACT_IP));
            if profile != Profile::KvmGuest {
                assert_eq!((sample.addr, sample.phys_addr), ((1 << 30) + 64, (1 << 30) + 64));
                assert_eq!((sample.data_page_size, sample.code_page_size), (2 << 20, 4096));
                let regs: Vec<_> = sample.regs_intr.iter().map(|word| word.get()).collect();
                // AX, BX, CX, DX, SI, DI, BP, SP, IP, FLAGS, then R8 to R15.
                assert_eq!(regs[..10], [100, 103, 101, 102, 106, 107, 105, 104, IP, 0x246]);
                assert_eq!(regs[10..], [108, 109, 110, 111, 112, 113, 114, 115]);
            }
        }
    }
}

#[test]
fn the_only_precise_event_has_the_records_that_it_would_have_beside_another() {
    for fields in [S::empty(), S::ADDR | S::DATA_SRC, S::REGS_INTR, S::CALLCHAIN] {
        let [only, beside] = [false, true].map(|has_other| {
            let rig = Rig::new(Profile::Icelake, &[]);
            let registers = if fields == S::REGS_INTR { 0xFF_03FF } else { 0 };
            let event = rig.record(&Attr { sample_regs_intr: registers, ..precise(LOADS, 200, fields) });
            let _other = has_other.then(|| rig.open(&precise(STORES, 200, S::empty())));
            at_a_load(0x5000, Level::L2, false);
            run(LOADS, 2100);
            event.event.disable(Scope::Event);
            (event.count(), event.samples())
        });
        assert_eq!((only.1.len(), &only), (10, &beside), "{fields:?}");
    }
}

#[test]
fn load_latency_gives_the_level_the_tlb_and_the_weight() {
    for (profile, cpu) in &CORES[..11] {
        let driver = Wires::new(*profile, *cpu, &[]).probe();
        let code = if driver.0.capabilities().identity.is_atom() { 0x05D0 } else { LOAD_LATENCY };
        let rig = Rig::on(driver);
        let event = rig.record(&Attr { config1: 3, ..precise(code, 10, S::DATA_SRC | S::WEIGHT | S::ADDR) });
        let mut weights = Vec::new();
        for (level, load, number, walked) in [
            (Level::L1, Event::LoadL1, 1, false),
            (Level::L2, Event::LoadL2, 2, false),
            (Level::L3, Event::LoadL3, 3, false),
            (Level::Memory, Event::LoadMemory, 0xD, true),
        ] {
            at_a_load(0x5000, level, walked);
            chip(|chip| chip.pmu.count(load, 22, &mut chip.memory));
            event.count();
            let sample = event.samples()[0];
            let source = sample.data_src;
            let (is_load, hit, tlb_miss) = (source & 0x1F == 2, source >> 6 & 1 == 1, source >> 28 & 1 == 1);
            assert_eq!(
                (is_load, hit, source >> 33 & 0xF, tlb_miss),
                (true, true, number, walked),
                "{profile} {cpu}"
            );
            assert_eq!(sample.addr, 0x5000);
            weights.push(sample.weight);
        }
        assert!(weights[0] > 3 && weights.is_sorted_by(|a, b| a < b) && weights[3] < 1000, "{weights:?}");
    }
}

#[test]
fn weight_struct_has_the_cache_latency_then_the_instructions() {
    let rig = Rig::new(Profile::SapphireRapids, &[]);
    let events = [S::WEIGHT, S::WEIGHT_STRUCT].map(|field| rig.record(&precise(LOAD_LATENCY, 10, field)));
    at_a_load(0x5000, Level::L2, true);
    chip(|chip| chip.pmu.count(Event::LoadL2, 11, &mut chip.memory));
    rig.sleep();
    let [plain, parts] = events.map(|event| event.samples()[0].weight);
    assert_eq!(parts & 0xFFFF_FFFF, plain);
    assert!(parts >> 32 > plain && parts >> 48 == 0, "{parts:#x}");
}

#[test]
fn an_event_that_cannot_be_exact_is_sampled_without_the_flag_or_an_address() {
    const CACHE_MISSES: u64 = 0x412E;
    for &(profile, cpu) in &CORES[1..11] {
        let rig = Rig::on(Wires::new(profile, cpu, &[]).probe());
        let is_offcore = |event: &&perf::NamedEvent| event.name.starts_with("ocr.");
        let offcore = rig.machine.perf().pmus()[0].events.iter().find(is_offcore).unwrap().config;
        for (config, exact) in [
            (CYCLES, 0),
            (CACHE_MISSES, 0),
            (offcore, 0),
            (1 << 24 | BRANCHES, 0),
            (BRANCHES, misc::EXACT_IP),
        ] {
            let config1 = if config == offcore { 0x1_0001 } else { 0 };
            let event = rig.record(&Attr { config1, ..precise(config, 200, S::ADDR) });
            at_a_load(0x5000, Level::L1, false);
            for _ in 0..500 {
                chip(|chip| chip.pmu.count_code(config as u16, 1, &mut chip.memory));
                // A fixed counter answers to another code.
                chip(|chip| chip.pmu.count_code(0x0200, 1, &mut chip.memory));
                interrupts();
            }
            rig.sleep();
            let samples = Vec::from_iter(event.samples().iter().map(|s| (s.misc & misc::EXACT_IP, s.addr)));
            assert_eq!(samples, [(exact, 0); 2], "{profile} CPU {cpu}: {config:#x}");
        }
    }
}

#[test]
fn retire_latency_never_comes_from_fixed_counter_0() {
    for profile in [Profile::MeteorLake, Profile::LunarLake] {
        for (level, latency) in [(2, 1), (3, 0)] {
            let rig = Rig::new(profile, &[]);
            let event = rig.record(&at_level(precise(INSTRUCTIONS, 200, S::WEIGHT_STRUCT), level));
            run(INSTRUCTIONS, 201);
            rig.sleep();
            assert_eq!(event.samples()[0].weight >> 48, latency, "{profile} at precision {level}");
        }
    }
}

#[test]
fn a_fixed_counter_reloads_in_every_format() {
    for format in ["pebs-format=4", "pebs-format=5", "pebs-format=6"] {
        let rig = Rig::new(Profile::MeteorLake, &[format]);
        let event = rig.record(&precise(INSTRUCTIONS, 100, S::empty()));
        run(INSTRUCTIONS, 330);
        assert_eq!((counter_value(FIXED_0), event.count(), event.samples().len()), (-70, 330, 3), "{format}");
    }
}

#[test]
fn a_frequency_keeps_precise_distribution_to_periods_of_256() {
    let rig = Rig::new(Profile::SapphireRapids, &[]);
    let _event = rig.record(&at_level(precise(INSTRUCTIONS, 1000, S::PERIOD), 3).with(AttrFlags::FREQ));
    assert_eq!(counter_value(FIXED_0), -256);
}

#[test]
fn a_basic_record_that_an_adaptive_counter_shares_spoils_no_other() {
    let rig = Rig::new(Profile::Icelake, &[]);
    let a = rig.record(&precise(LOADS, 99, S::ADDR | S::DATA_SRC));
    let b = rig.record(&precise(BRANCHES, 99, S::empty()));
    at_a_load(0x5000, Level::L1, false);
    for code in [BRANCHES, LOADS, BRANCHES] {
        run(code, 100);
    }
    chip(|chip| {
        let base = chip.area(0x20).load(Relaxed);
        chip.memory.word(base + 16).unwrap().store(0b11, Relaxed);
    });
    rig.sleep();
    let (samples, lost) = a.samples_and_lost();
    assert_eq!((samples.len(), samples[0].addr, lost, b.samples().len()), (1, 0x5000, 1, 2));
}

#[test]
fn stores_are_stores_on_every_core() {
    for (profile, cpu, code, level) in [
        (Profile::Skylake, 0, STORES, 1),
        (Profile::SapphireRapids, 0, 0x02CD, 2),
        (Profile::MeteorLake, 1, 0x06D0, 2),
        (Profile::LunarLake, 0, 0x02CD, 2),
    ] {
        let rig = Rig::on(Wires::new(profile, cpu, &[]).probe());
        let event = rig.record(&precise(code, 10, S::DATA_SRC | S::ADDR));
        at_a_load(0x5000, Level::L2, false);
        run(STORES, 11);
        rig.sleep();
        let sample = event.samples()[0];
        // Skylake says only that the store missed the first level.
        let outcome = if code == STORES { 4 } else { 2 };
        let source = sample.data_src;
        assert_eq!(
            (sample.addr, source & 0x1F, source >> 5 & 6, source >> 33 & 0xF),
            (0x5008, 4, outcome, level)
        );
    }
}

#[test]
fn pebs_1_counts_are_right_under_auto_reload_and_across_a_switch() {
    let rig = Rig::new(Profile::Icelake, &[]);
    let event = rig.record(&precise(INSTRUCTIONS, 100, S::empty()));
    run(INSTRUCTIONS, 70);
    assert_eq!((event.count(), counter_value(FIXED_0)), (70, -30));
    assert_eq!(run(INSTRUCTIONS, 250), 0);
    assert_eq!((chip(Chip::buffered).len(), counter_value(FIXED_0)), (3, -80));
    assert_eq!(event.count(), 70 + 250);

    // Another task uses the counter meanwhile.
    let other = rig.machine.run_new_task(200);
    let _theirs =
        perf::Service::open(rig.machine.perf(), &raw(INSTRUCTIONS), perf::Target::Task(&other), None);
    assert!(counter_value(FIXED_0) < -1000);
    rig.machine.switch(Some(&rig.task));
    assert_eq!(counter_value(FIXED_0), -80);
    run(INSTRUCTIONS, 50);
    assert_eq!((event.count(), event.samples().len()), (70 + 250 + 50, 3));
}

#[test]
fn pebs_2_a_basic_event_gets_basic_records() {
    let rig = Rig::new(Profile::Icelake, &[]);
    let detailed =
        |code| Attr { sample_regs_intr: 1 << reg::AX, ..precise(code, 100, S::ADDR | S::REGS_INTR) };
    let (a, b) = (rig.record(&detailed(LOADS)), rig.record(&precise(BRANCHES, 100, S::empty())));
    at_a_load(0x5000, Level::L1, false);
    for code in [LOADS, BRANCHES, LOADS] {
        run(code, 101);
    }
    assert_eq!(chip(Chip::buffered), [208, 32, 208]);
    rig.sleep();
    assert_eq!(a.samples().iter().map(|sample| sample.addr).collect::<Vec<_>>(), [0x5000; 2]);
    assert_eq!(b.samples().iter().map(|sample| (sample.ip, sample.addr)).collect::<Vec<_>>(), [(IP, 0)]);

    let leaver = rig.record(&detailed(INSTRUCTIONS));
    run(INSTRUCTIONS, 101);
    assert_eq!((chip(Chip::buffered), counter_value(FIXED_0)), (vec![208], -99));
    drop(leaver);
    let _b = rig.record(&precise(INSTRUCTIONS, 200, S::empty()));
    run(INSTRUCTIONS, 201);
    assert_eq!((chip(Chip::buffered), counter_value(FIXED_0)), (vec![32], -199));
}

#[test]
fn large_pebs_is_used_wherever_the_sample_allows_it() {
    let waits =
        [precise(LOADS, 99, S::TID | S::TIME | S::ADDR | S::DATA_SRC | S::WEIGHT | S::PERIOD | S::CPU)];
    let urgent = [
        precise(LOADS, 99, S::CALLCHAIN),
        precise(LOADS, 99, S::DATA_PAGE_SIZE),
        precise(LOADS, 99, S::READ),
        Attr { wakeup_events: 1, ..precise(LOADS, 99, S::empty()) },
    ];
    for (profile, large_interrupts) in [(Profile::Skylake, 6), (Profile::Icelake, 2)] {
        for (attrs, expected) in [(&waits[..], large_interrupts), (&urgent, 2050)] {
            for attr in attrs {
                let rig = Rig::new(profile, &[]);
                let event = rig.record(attr);
                assert_eq!(run(LOADS, 205_000), expected, "{profile} {:?}", attr.sample_type);
                assert_eq!((event.count(), event.samples().len()), (2050 * 99, 2050));
            }
        }
    }
}

#[test]
fn a_frequency_settles_and_the_count_stays_true() {
    let rig = Rig::new(Profile::Icelake, &[]);
    let event = rig.record(&precise(INSTRUCTIONS, 1000, S::PERIOD).with(AttrFlags::FREQ));
    for _ in 0..2000 {
        rig.machine.advance(MS / 20, |_| {});
        run(INSTRUCTIONS, 250);
    }
    assert_eq!(event.count(), 500_000);
    let period = event.samples().last().unwrap().period;
    assert!((4700..5300).contains(&period), "{period}");
}

#[test]
fn the_records_of_a_steady_frequency_wait_and_their_periods_add_up() {
    for profile in [Profile::Skylake, Profile::Icelake, Profile::LunarLake, Profile::PantherLake] {
        let rig = Rig::new(profile, &[]);
        let event = rig.record(&precise(INSTRUCTIONS, 4000, S::PERIOD).with(AttrFlags::FREQ));
        let (mut total, mut sampled) = (0, 0);
        // The rate rises, falls, and returns. Each phase lasts 200 ms, so 800 samples are wanted.
        for rate in [100, 1000, 50, 100] {
            let before = interrupts();
            for _ in 0..4000 {
                rig.machine.advance(MS / 20, |_| {});
                run(INSTRUCTIONS, rate);
            }
            total += 4000 * rate;
            let interrupts = interrupts() - before;
            assert_eq!(event.count(), total, "{profile}");
            let periods = Vec::from_iter(event.samples().iter().map(|sample| sample.period));
            sampled += periods.iter().sum::<u64>();
            let last = *periods.last().unwrap();
            assert!(
                last.abs_diff(5 * rate) <= rate / 2 && total.abs_diff(sampled) <= 2 * last,
                "{profile}: {periods:?}"
            );
            assert!(
                (400..900).contains(&periods.len()) && interrupts < 80,
                "{profile}: {interrupts}, {periods:?}"
            );
        }
    }
}

#[test]
fn a_batch_survives_commits_and_a_second_event_and_does_not_spend_a_new_limit() {
    for profile in [Profile::Icelake, Profile::PantherLake] {
        let rig = Rig::new(profile, &[]);
        let codes = [(INSTRUCTIONS, 200), (LOADS, 60)];
        let events = codes.map(|(code, _)| rig.record(&precise(code, 4000, S::PERIOD).with(AttrFlags::FREQ)));
        let pass = |steps: u64| {
            for step in 0..steps {
                rig.machine.advance(MS / 20, |_| {});
                codes.iter().for_each(|&(code, rate)| _ = run(code, rate));
                if step % 137 == 0 {
                    rig.sleep();
                }
            }
        };
        pass(2000);
        for (event, (code, rate)) in events.iter().zip(codes) {
            let count = event.count();
            let periods = Vec::from_iter(event.samples().iter().map(|sample| sample.period));
            // Without precise distribution, the counter misses the event that it records.
            let recorded = if code == LOADS { periods.len() as u64 + 20 } else { 0 };
            assert!((2000 * rate - recorded..=2000 * rate).contains(&count), "{profile}: {count}");
            assert!(periods.iter().sum::<u64>().abs_diff(count) <= 10 * rate, "{profile}: {periods:?}");
            assert!((380..420).contains(&periods.len()), "{profile}: {periods:?}");
        }
        pass(30);
        events[0].event.refresh(3).unwrap();
        events[0].samples();
        pass(100);
        assert_eq!(events[0].samples().len(), 3, "{profile}");
    }
}

/// A frequency starts from period 1, and the first interrupt can be a long time coming.
#[test]
fn a_late_interrupt_finds_one_record_of_a_frequency() {
    let rig = Rig::new(Profile::Icelake, &[]);
    let event = rig.record(&precise(INSTRUCTIONS, 1000, S::PERIOD).with(AttrFlags::FREQ));
    // An overflow any sooner would only find the event's rate.
    rig.machine.advance(MS, |_| {});
    chip(|chip| chip.count(INSTRUCTIONS, 1000));
    assert_eq!(interrupts(), 1);
    assert_eq!(event.samples().iter().map(|sample| sample.period).collect::<Vec<_>>(), [1]);
    assert_eq!(event.count(), 1000);
}

#[test]
fn a_new_period_takes_effect_at_once() {
    let rig = Rig::new(Profile::Icelake, &[]);
    let event = rig.record(&precise(INSTRUCTIONS, 1000, S::PERIOD));
    run(INSTRUCTIONS, 2010);
    event.event.set_period(100).unwrap();
    run(INSTRUCTIONS, 1000);
    assert_eq!(event.count(), 3010);
    let periods: Vec<_> = event.samples().iter().map(|sample| sample.period).collect();
    assert_eq!(periods, [&[1000; 2][..], &[100; 10]].concat());
}

#[test]
fn a_counter_that_is_armed_at_a_switch_writes_nothing_for_the_next_owner() {
    let rig = Rig::new(Profile::Icelake, FOUR_COUNTERS);
    let mine = rig.record(&precise(LOADS, 100, S::empty()));
    run(LOADS, 100);
    assert_eq!((counter_value(0), chip(Chip::buffered).len()), (0, 0));
    let other = rig.machine.run_new_task(200);
    let attr = precise(LOADS, 100, S::empty());
    let theirs = perf::Service::open(rig.machine.perf(), &attr, perf::Target::Task(&other), None).unwrap();
    let theirs = Recorder::new(theirs);
    run(LOADS, 50);
    rig.machine.switch(Some(&rig.task));
    run(LOADS, 5);
    assert_eq!((theirs.count(), theirs.samples().len()), (50, 0));
    mine.count();
    assert_eq!(mine.samples().len(), 1);
}

#[test]
fn a_full_buffer_is_reported_as_loss_and_sampling_goes_on() {
    for profile in [Profile::Skylake, Profile::Icelake] {
        let rig = Rig::new(profile, &[]);
        let event = rig.record(&precise(LOADS, 1000, S::empty()));
        chip(|chip| chip.count(LOADS, 3_000_000));
        assert_eq!(interrupts(), 1);
        let (samples, lost) = event.samples_and_lost();
        // The event that writes a record is not counted, nor is the one that finds no room for it.
        let written = samples.len() as u64;
        assert_eq!(event.count(), 3_000_000 - written - 1);
        assert!(lost > 900 && written + lost == event.count() / 1000, "{written} and {lost}");
        assert_eq!(event.event.reading().lost, lost);
        run(LOADS, 5005);
        rig.sleep();
        assert_eq!(event.samples().len(), 5);
    }
}

#[test]
fn a_malformed_record_is_counted_and_ends_that_drain() {
    // The word of the third record to change, and its new value.
    for (word, value) in
        [(0, 0), (0, 8 << 48), (0, 0xFFF8 << 48 | 1), (0, 32 << 48), (0, 64 << 48 | 2), (2, 1 << 5)]
    {
        let rig = Rig::new(Profile::Icelake, &[]);
        let event = rig.record(&precise(LOADS, 99, S::ADDR));
        run(LOADS, 500);
        chip(|chip| {
            let base = chip.area(0x20).load(Relaxed);
            chip.memory.word(base + 2 * 64 + 8 * word).unwrap().store(value, Relaxed);
        });
        assert_eq!(event.count(), 5 * 99);
        let (samples, lost) = event.samples_and_lost();
        assert_eq!((samples.len(), lost, chip(Chip::buffered).len()), (2, 3, 0), "{value:#x}");
        run(LOADS, 200);
        rig.sleep();
        assert_eq!(event.samples().len(), 2);
    }
}

#[test]
fn no_damage_to_the_buffer_upsets_the_driver() {
    let mut random = fastrand::Rng::with_seed(5);
    for profile in [Profile::Skylake, Profile::Icelake, Profile::KvmGuest] {
        let rig = Rig::new(profile, &[]);
        let events = [LOADS, STORES].map(|code| rig.record(&precise(code, 10, S::TIME)));
        let mut counts = [0, 0];
        for _ in 0..500 {
            run(LOADS, random.u64(..100));
            run(STORES, random.u64(..100));
            chip(|chip| {
                let (base, end) = (chip.area(0x20).load(Relaxed), chip.area(0x28).load(Relaxed));
                match random.u8(..3) {
                    0 => chip
                        .area(0x28)
                        .store([random.u64(..), base + random.u64(..70_000)][random.usize(..2)], Relaxed),
                    _ => {
                        chip.memory.word(random.u64(base..=end) & !7).unwrap().store(random.u64(..), Relaxed)
                    }
                }
            });
            rig.sleep();
            for (event, count) in events.iter().zip(&mut counts) {
                assert!(event.count() >= std::mem::replace(count, event.count()));
                event.records();
            }
        }
        assert!(events[0].event.reading().lost > 100);
        run(LOADS, 110);
        rig.sleep();
        assert!((9..=10).contains(&events[0].samples().len()));
    }
}

#[test]
fn throttle_4_a_throttle_in_mid_drain_loses_no_record() {
    let rig = Rig::new(Profile::Icelake, FOUR_COUNTERS);
    rig.cap(1000);
    let a = rig.record(&precise(LOADS, 99, S::CALLCHAIN));
    let b = Recorder::new(rig.try_open(&precise(STORES, 99, S::CALLCHAIN), Some(&a.event)).unwrap());
    for code in [LOADS, STORES, LOADS, STORES] {
        chip(|chip| chip.count(code, 100));
    }
    assert_eq!(chip(Chip::buffered).len(), 4);
    interrupts();
    let records = a.records();
    assert!(
        matches!(records[..], [Record::Sample(_), Record::Throttle { .. }, Record::Sample(_)]),
        "{records:?}"
    );
    assert_eq!((b.samples().len(), chip(Chip::buffered).len()), (2, 0));

    run(LOADS, 1000);
    run(STORES, 1000);
    assert_eq!((a.count(), b.count()), (198, 198));
    rig.machine.advance(MS, |_| {});
    run(STORES, 100);
    assert_eq!(b.samples().len(), 1);
}

#[test]
fn chain_1_the_ip_is_the_records_and_the_chain_the_interrupts() {
    const IN_G: u64 = 0x40_3004;
    const RETURN_TO_MAIN: u64 = 0x40_0020;
    let rig = Rig::new(Profile::Icelake, &[]);
    let event = rig.record(&precise(BRANCHES, 99, S::CALLCHAIN));
    at_a_load(0, Level::L1, false);
    rig.machine.set_regs(Regs { callers: vec![IP + 5, RETURN_TO_MAIN], ..Regs::at(IN_G, true) }, None);
    run(BRANCHES, 100);
    let sample = event.samples()[0];
    assert_eq!((sample.ip, sample.misc & misc::EXACT_IP), (IP, misc::EXACT_IP));
    let chain = sample.callchain.iter().map(|word| word.get()).filter(|&word| word < CONTEXT_MAX);
    assert_eq!(chain.collect::<Vec<_>>(), [IN_G, IP + 5, RETURN_TO_MAIN]);
}

#[test]
fn report_1_a_short_period_is_refused_with_the_minimum() {
    let rig = Rig::new(Profile::SapphireRapids, &[]);
    let attr = |period| at_level(precise(INSTRUCTIONS, period, S::empty()), 3);
    let event = rig.record(&attr(128));
    for error in [rig.refusal(&attr(100)), event.event.set_period(100).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.to_string().contains("minimum period with :ppp on Golden Cove is 128"), "{error}");
    }
    run(INSTRUCTIONS, 1280);
    assert_eq!((event.count(), event.samples().len()), (1280, 10));
}

#[test]
fn what_cannot_be_precise_is_refused_with_the_reason_and_a_remedy() {
    let loads = |fields| precise(LOADS, 1000, fields);
    let highest = |code| at_level(precise(code, 1000, S::empty()), 3);
    let registers = Attr { sample_regs_intr: 1, ..loads(S::REGS_INTR) };
    for (profile, option, attr, reason, remedy) in [
        (Profile::Icelake, "pebs-format=0", loads(S::empty()), "does not offer PEBS", "drop :p"),
        (Profile::Icelake, "pebs-format=15", loads(S::empty()), "format 15", "drop :p"),
        (Profile::Icelake, "pebs-format=2", loads(S::empty()), "format 2", "drop :p"),
        (Profile::Icelake, "skid=0", precise(LOADS, 0, S::empty()), "only samples", "drop :p"),
        (Profile::Icelake, "skid=0", precise(LOADS, 1 << 50, S::empty()), "maximum period", "shorter"),
        (Profile::Icelake, "skid=0", raw(LOAD_LATENCY), "only by precise sampling", ":pp"),
        (
            Profile::Icelake,
            "skid=0",
            Attr { config1: 2, ..precise(LOAD_LATENCY, 9, S::IP) },
            "least ldlat",
            "3",
        ),
        (Profile::Skylake, "skid=0", precise(0x412E, 1000, S::empty()), "0x412e is not one", "drop :p"),
        (Profile::Skylake, "skid=0", precise(1 << 24 | LOADS, 1000, S::empty()), "cmask", "drop :p"),
        (
            Profile::SapphireRapids,
            "skid=0",
            highest(LOAD_LATENCY),
            "only general counter 0 and fixed",
            "use :pp",
        ),
        (Profile::KvmGuest, "skid=0", highest(INSTRUCTIONS), "on a fixed counter", "drop :p"),
        (Profile::SapphireRapids, "fixed=0", highest(INSTRUCTIONS), "fixed counter 0", "use :pp"),
        (
            Profile::SapphireRapids,
            "skid=0",
            highest(1 << 24 | LOADS),
            "switch off the precise distribution",
            "use :pp",
        ),
        (
            Profile::KvmGuest,
            "skid=0",
            loads(S::ADDR),
            "only the instruction pointer",
            "must not ask for a data address",
        ),
        (Profile::KvmGuest, "skid=0", registers, "only the instruction pointer", "must not have REGS_INTR"),
        (
            Profile::KvmGuest,
            "skid=0",
            precise(LOAD_LATENCY, 9, S::IP),
            "hypervisor withholds",
            "L1-dcache-loads:pp",
        ),
    ] {
        let error = Rig::new(profile, &[option]).refusal(&attr).to_string();
        assert!(error.contains(reason) && error.contains(remedy), "{profile}: {error}");
    }
}
