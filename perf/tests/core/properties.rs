//! What must hold under any sequence of requests, and for any bytes.

use std::sync::Arc;

use bareperf_core::{
    Event, Mapping, Scope, Service, Target, Task,
    abi::{Attr, AttrFlags as F, ReadFormat, Record, SampleId, SampleType, records, software},
};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use crate::rig::*;

struct Open {
    event: Arc<dyn Event>,
    task: Option<Task>,
    cpu: Option<u32>,
    mapping: Option<Mapping>,
    times: (u64, u64),
}

struct World {
    rig: Rig,
    tasks: Vec<Task>,
    running: [Option<u32>; 2],
    events: Vec<Open>,
}

impl World {
    fn open(&mut self, bits: u64, task: &Task, beside: Option<usize>) {
        let pick = |bit: u32, flags| if bits >> bit & 3 == 0 { flags } else { F::empty() };
        let flags =
            pick(0, F::DISABLED) | pick(2, F::PINNED) | pick(4, F::INHERIT) | pick(6, F::REMOVE_ON_EXEC);
        let flags = flags | pick(8, pick(10, F::EXCLUSIVE)) | F::COMM | F::SAMPLE_ID_ALL;
        let attr = if bits >> 12 & 3 == 0 { soft(software::TASK_CLOCK) } else { cycles_on(bits >> 14 & 7) };
        let attr = attr.with(flags).sampling((bits >> 17 & 1) * 200_000, SampleType::TID | SampleType::READ);
        let attr =
            Attr { read_format: ReadFormat::from_bits_truncate((bits >> 18) * (bits >> 27 & 1)), ..attr };
        let leader = beside.map(|index| &self.events[index]);
        let alone = (
            Some(task.clone()).filter(|_| bits >> 23 & 3 != 0),
            Some((bits >> 25 & 1) as u32).filter(|_| bits >> 26 & 1 != 0),
        );
        let (task, cpu) = leader.map_or(alone, |leader| (leader.task.clone(), leader.cpu));
        let target = match (&task, cpu) {
            (Some(task), None) => Target::Task(task),
            (Some(task), Some(cpu)) => Target::TaskOnCpu(task, cpu),
            (None, cpu) => Target::Cpu(cpu.unwrap_or(0)),
        };
        if let Ok(event) = self.rig.perf.open(&attr, target, leader.map(|leader| &*leader.event)) {
            self.events.push(Open { event, task, cpu, mapping: None, times: (0, 0) });
        }
    }

    fn step(&mut self, kind: u8, bits: u64) {
        let (cpu, scope) = ((bits >> 63) as usize, if bits & 1 == 0 { Scope::Event } else { Scope::Group });
        let task = self.tasks[(bits >> 40) as usize % self.tasks.len()].clone();
        let chosen = ((bits >> 32) as usize).checked_rem(self.events.len());
        self.rig.machine.go_to(cpu as u32);
        match (kind, chosen) {
            (0..=3, _) => self.open(bits, &task, None),
            (4..=5, _) => self.open(bits, &task, chosen),
            (6..=9, _) => self.rig.run(bits % (3 * MS)),
            (10..=12, _) => {
                let next = Some(&task).filter(|task| self.running[1 - cpu] != Some(task.tid()));
                self.rig.machine.switch(next);
                self.running[cpu] = next.map(Task::tid);
            }
            (13, _) => {
                self.tasks.push(self.rig.perf.fork(&task, task.pid(), 101 + self.tasks.len() as u32).unwrap())
            }
            (14, _) if bits & 3 == 0 => self.rig.perf.exit(&task),
            (14, _) => self.rig.perf.exec(&task, b"next"),
            (15, Some(index)) => drop(self.events.swap_remove(index)),
            (16, Some(index)) => self.events[index].event.enable(scope),
            (17, Some(index)) => self.events[index].event.disable(scope),
            (22, Some(index)) => {
                for _ in 0..3 {
                    self.events[index].event.disable(scope);
                    self.rig.run(bits % 1000);
                    self.check();
                    self.events[index].event.enable(scope);
                    self.rig.run(bits % 3000);
                    self.check();
                }
            }
            (18, Some(index)) => {
                self.events[index].mapping = self.events[index].event.clone().map(2, false).ok()
            }
            (19, Some(index)) => self.events[index].mapping = None,
            (20, Some(index)) => _ = self.events[index].event.set_output(Some(&*self.events[0].event)),
            (21, Some(index)) => _ = self.events[index].event.set_period(100_000 + bits % MS),
            _ => {}
        }
    }

    fn check(&mut self) {
        for open in &mut self.events {
            let page = open.mapping.as_ref().map(|mapping| mapping.user_page().times_at(self.rig.perf.now()));
            let plain = Some(read(&open.event)).filter(|_| open.event.attr().read_format.is_empty());
            let (count, enabled, running) = totals(&open.event);
            assert!(plain.is_none_or(|words| words.is_empty() || words == [count]));
            assert!(running <= enabled && enabled >= open.times.0 && running >= open.times.1);
            assert_eq!(count, running, "it counts one event in each nanosecond that it runs");
            open.times = (enabled, running);
            if let Some(mapping) = &open.mapping {
                let mut bytes = Vec::new();
                mapping.drain(&mut bytes);
                assert!(records(&bytes).all(|record| record.is_ok()) && mapping.depth() == 0);
                // A redirected event's mapping shows the page of the ring's owner.
                let own = open.event.set_output(None).is_err();
                assert!(!own || page.is_some_and(|page| page.0 <= enabled && page.1 <= running));
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The ideal PMU itself checks that no counter is given twice.
    #[test]
    fn times_and_counts_stay_true_under_any_requests(steps in vec((0..23u8, any::<u64>()), 0..120)) {
        let rig = Rig::with_cpus(&[("cpu", 3); 2]);
        let mut world = World { tasks: vec![rig.task.clone()], rig, running: [Some(100), None], events: Vec::new() };
        for (kind, bits) in steps {
            world.step(kind, bits);
            world.check();
        }
        world.events.clear();
        world.rig.run(MS);
        for cpu in 0..2 {
            world.rig.machine.go_to(cpu);
            prop_assert_eq!(world.rig.machine.timer(), None);
        }
    }

    #[test]
    fn no_bytes_make_the_parser_panic(
        fields: u32,
        format: u8,
        type_ in 0..14u64,
        misc: u16,
        body in vec(prop_oneof![0..4u64, Just(u64::MAX), any::<u64>()], 0..40),
    ) {
        let mut attr = raw(1).sampling(1, SampleType::from_bits_retain(fields.into())).with(F::SAMPLE_ID_ALL);
        (attr.read_format, attr.sample_regs_user) = (ReadFormat::from_bits_retain(format.into()), 7);
        let header = type_ | u64::from(misc) << 32 | (8 + 8 * body.len() as u64) << 48;
        let bytes: Vec<u8> = [header].iter().chain(&body).flat_map(|word| word.to_le_bytes()).collect();
        prop_assert_eq!(records(&bytes).flatten().count(), 1);
        prop_assert!(records(&bytes[..bytes.len() - 1]).all(|record| record.is_err()));
        let _ = (Record::parse(&attr, &bytes), SampleId::parse(&attr, &bytes), records(&bytes[8..]).count());
    }

    #[test]
    fn any_choice_of_fields_is_read_back(fields: u32, in_kernel: bool) {
        let rig = Rig::new(1);
        rig.machine.set_regs(bareperf_core::sim::Regs::at(0x1234, !in_kernel), None);
        rig.machine.map_page(0x1000, 4096, &[]);
        let unsupported = SampleType::BRANCH_STACK | SampleType::TRANSACTION | SampleType::AUX | SampleType::CGROUP;
        let fields = (SampleType::from_bits_truncate(fields.into()) - unsupported - SampleType::WEIGHT) | SampleType::CODE_PAGE_SIZE;
        let attr = Attr { sample_regs_user: 5, sample_regs_intr: 3, sample_stack_user: 64, ..raw(LOADS).sampling(7, fields) };
        let recorder = Recorder::new(rig.open(attr), 1);
        rig.count(LOADS, 14);
        // The last field is right only if every one before it had its right length.
        prop_assert_eq!(recorder.samples().iter().map(|sample| sample.code_page_size).collect::<Vec<_>>(), [4096; 2]);
    }
}
