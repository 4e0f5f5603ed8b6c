//! Records written under one PEBS configuration must never be read under the next.
//!
//! The model reports a violation if `PEBS_DATA_CFG` changes while the buffer holds a record.

use perf::abi::{Attr, AttrFlags, SampleType as S, reg};
use perf::{Scope, Service, Target, Task};
use vpmu::Profile;

use crate::rig::*;

const PEBS_ENABLE: u32 = 0x3F1;

/// The ways in which B comes and goes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Enable,
    Exec,
    Switch,
    Rotation,
}

const WAYS: [Way; 4] = [Way::Enable, Way::Exec, Way::Switch, Way::Rotation];

/// A is CPU-wide, wants registers and uses large PEBS. B is a task's, and wants address and latency.
struct Scene {
    a: Recorder,
    b: Recorder,
    way: Way,
    /// B's task, when it is not the running one.
    sleeper: Task,
    /// Fill the counters that A and B leave, and more.
    _others: Vec<std::sync::Arc<dyn perf::Event>>,
    rig: Rig,
}

impl Scene {
    fn new(way: Way, more_for_b: S) -> Self {
        let rig = Rig::new(Profile::SapphireRapids, FOUR_COUNTERS);
        let perf = rig.machine.perf();
        let a = Attr { sample_regs_intr: 1 << reg::AX, ..precise(LOADS, 200, S::REGS_INTR | S::TID) };
        let a = Recorder::new(perf.open(&a, Target::Cpu(0), None).unwrap());
        // With A on one counter, this group and B with its auxiliary event must take turns.
        let mut others = Vec::new();
        if way == Way::Rotation {
            others.push(rig.open(&raw(BRANCHES)));
            others.push(rig.try_open(&raw(BRANCHES), others.first()).unwrap());
        }
        let sleeper = perf.new_task(200, 200, b"sleeper");
        let b = Attr { config1: 4, ..precise(LOAD_LATENCY, 10, S::ADDR | S::WEIGHT | more_for_b) };
        let (flags, task) = match way {
            Way::Enable => (AttrFlags::DISABLED, &rig.task),
            Way::Exec => (AttrFlags::DISABLED | AttrFlags::ENABLE_ON_EXEC, &rig.task),
            Way::Switch => (AttrFlags::empty(), &sleeper),
            Way::Rotation => (AttrFlags::empty(), &rig.task),
        };
        let b = Recorder::new(perf.open(&b.with(flags), Target::Task(task), None).unwrap());
        Self { a, b, way, sleeper, _others: others, rig }
    }

    fn bring_in_b(&self) {
        match self.way {
            Way::Enable => self.b.event.enable(Scope::Event),
            Way::Exec => self.rig.machine.perf().exec(&self.rig.task, b"next"),
            Way::Switch => self.rig.machine.switch(Some(&self.sleeper)),
            Way::Rotation => self.rig.machine.advance(MS, |_| {}),
        }
    }

    fn take_out_b(&self) {
        match self.way {
            Way::Enable | Way::Exec => self.b.event.disable(Scope::Event),
            Way::Switch => self.rig.machine.switch(Some(&self.rig.task)),
            Way::Rotation => {
                let has_left = (0..3).any(|_| {
                    self.rig.machine.advance(MS, |_| {});
                    chip(|chip| chip.rdmsr(PEBS_ENABLE)).count_ones() == 1
                });
                assert!(has_left);
            }
        }
    }

    /// The AX of each sample that A has been given. It must not drain.
    fn given_to_a(&self) -> Vec<u64> {
        self.a.samples().iter().map(|sample| sample.regs_intr[0].get()).collect()
    }
}

/// Loads until A has written one record for each of `values`, with that in AX.
fn record_for_a(values: impl IntoIterator<Item = u64>) {
    for ax in values {
        chip(|chip| {
            chip.memory.at.registers[0] = ax;
            let before = chip.buffered().len();
            while chip.buffered().len() == before {
                chip.count(LOADS, 1);
            }
        });
    }
}

fn record_for_b() {
    chip(|chip| {
        chip.memory.at.load =
            vpmu::sim::Access { address: 0x7000, level: vpmu::sim::Level::L2, walked: false };
        chip.pmu.count(vpmu::Event::LoadL2, 11, &mut chip.memory);
    });
}

#[test]
fn stale_pebs_records_are_drained_before_any_change() {
    for way in WAYS {
        let scene = Scene::new(way, S::empty());
        record_for_a(1..=5);
        assert_eq!(chip(Chip::buffered), [176; 5], "{way:?}");
        scene.bring_in_b();
        assert_eq!((scene.given_to_a(), scene.b.samples().len()), (vec![1, 2, 3, 4, 5], 0), "{way:?}");

        record_for_a([6]);
        record_for_b();
        assert_eq!(chip(Chip::buffered), [208; 2], "{way:?}");
        scene.take_out_b();
        assert_eq!(scene.given_to_a(), [6]);
        assert_eq!(scene.b.samples().iter().map(|sample| sample.addr).collect::<Vec<_>>(), [0x7000]);
    }
}

#[test]
fn stale_pebs_only_defined_bits_reach_the_data_configuration() {
    for way in WAYS {
        let scene = Scene::new(way, S::empty());
        scene.bring_in_b();
        scene.take_out_b();
        let writes = chip(|chip| std::mem::take(&mut chip.writes));
        let written: Vec<_> =
            writes.iter().filter(|write| write.0 == PEBS_DATA_CFG).map(|write| write.1).collect();
        assert_eq!(written, [0, 0b10, 0b11, 0b10], "{way:?}");
    }
}

#[test]
fn stale_pebs_the_survivor_keeps_its_fields() {
    for way in WAYS {
        let scene = Scene::new(way, S::empty());
        scene.bring_in_b();
        scene.take_out_b();
        record_for_a([7, 8]);
        assert_eq!(chip(Chip::buffered), [176; 2]);
        scene.a.count();
        assert_eq!(scene.given_to_a(), [7, 8], "{way:?}");
    }
}

#[test]
fn stale_pebs_a_one_record_event_joining_large_pebs_drains_it() {
    for way in WAYS {
        let scene = Scene::new(way, S::CALLCHAIN);
        record_for_a(1..=5);
        assert_eq!(interrupts(), 0);
        scene.bring_in_b();
        assert_eq!((scene.given_to_a(), chip(Chip::buffered).len()), (vec![1, 2, 3, 4, 5], 0), "{way:?}");
        record_for_b();
        assert_eq!((interrupts(), scene.b.samples().len()), (1, 1));
    }
}

#[test]
fn stale_pebs_a_pmi_at_every_step_of_the_drain_delivers_each_record_once() {
    for way in [Way::Enable, Way::Exec, Way::Switch] {
        let mut steps = 0;
        loop {
            let scene = Scene::new(way, S::empty());
            let attr = raw(STORES).sampling(50, S::IP);
            let other = Recorder::new(scene.rig.machine.perf().open(&attr, Target::Cpu(0), None).unwrap());
            record_for_a(1..=5);
            chip(|chip| {
                chip.count(STORES, 50);
                assert!(chip.pmu.take_pmi());
                (chip.fuse, chip.trap) = (Some(steps), || _ = Machine::nmi());
            });
            scene.bring_in_b();
            if chip(|chip| chip.fuse.take()).is_some() {
                break;
            }
            assert_eq!(
                (scene.given_to_a(), scene.b.samples().len()),
                (vec![1, 2, 3, 4, 5], 0),
                "{way:?} {steps}"
            );
            assert_eq!(other.samples().len(), 1, "{way:?}, step {steps}");
            assert!(!chip(|chip| chip.pmu.lvtpc_masked()));
            steps += 1;
        }
        assert!(steps >= 8, "{way:?} took only {steps} accesses");
    }
}

#[test]
fn stale_pebs_records_of_a_cpu_wide_event_go_to_the_task_that_caused_them() {
    let scene = Scene::new(Way::Enable, S::empty());
    record_for_a([1, 2]);
    scene.rig.machine.switch(Some(&scene.sleeper));
    record_for_a([3]);
    scene.rig.machine.switch(None);
    assert_eq!(scene.a.samples().iter().map(|sample| sample.id.tid).collect::<Vec<_>>(), [100, 100, 200]);
}
