//! `stat` in the machine: its options, multiplexing against the truth, and the regression gate.

use std::fs;

use bareperf_tests::*;
use serde_json::Value;

fn number(row: &Value, key: &str) -> f64 {
    row[key]
        .as_f64()
        .or_else(|| row[key].as_str()?.parse().ok())
        .unwrap_or_else(|| panic!("no {key} in {row}"))
}

fn count(row: &Value) -> f64 {
    number(row, "counter-value")
}

/// Runs console commands in one boot.
fn script(lines: impl IntoIterator<Item = String>) -> Output {
    let dir = scratch();
    fs::write(dir.path().join("script"), lines.into_iter().map(|line| line + "\n").collect::<String>())
        .unwrap();
    bareperf("--script script").dir(dir.path()).ok()
}

#[test]
fn twenty_events_scale_to_within_one_percent_and_are_equal_with_exact() {
    let stat = |options: &str, events| {
        let events = vec!["branches:u"; events].join(",");
        bareperf(&format!("stat -j {options} -e {events} -- loop 100000000")).ok().json()
    };
    let truth = count(&stat("", 1)[0]);
    assert!((1e8..1e8 + 1000.0).contains(&truth), "{truth}");
    let scaled = stat("", 20);
    for row in &scaled {
        assert!((count(row) / truth - 1.0).abs() < 0.01, "{row}");
        assert!((39.0..41.0).contains(&number(row, "pcnt-running")), "{row}");
    }
    let times = || scaled.iter().map(|row| number(row, "event-runtime") as u64);
    // They have the same number of slices, which differ a little in length.
    assert!(times().max().unwrap() - times().min().unwrap() <= 500_000, "{scaled:#?}");
    let exact = stat("--exact", 20);
    assert_eq!(
        exact.iter().map(|row| (count(row), number(row, "pcnt-running"))).collect::<Vec<_>>(),
        [(truth, 100.0); 20]
    );
}

#[test]
fn a_short_run_gets_many_slices_unless_their_length_is_given() {
    let stat = |options, events, rounds| {
        format!("stat -j {options} -e {} -- loop {rounds}", vec!["branches:u"; events].join(","))
    };
    // What the rotations of 250 events cost must not lengthen the next command's slices.
    let rows =
        script([stat("--mux-interval 1", 20, 300_000), stat("", 250, 3_000_000), stat("", 20, 300_000)])
            .json();
    let counted = |rows: &[Value]| rows.iter().filter(|row| row["counter-value"] != "<not counted>").count();
    // Those runs are shorter than a millisecond.
    assert_eq!((counted(&rows[..20]), counted(&rows[270..])), (8, 20));
}

/// Each case is a run of its own, and one of its 18 waiting events. Two pinned events give the truth.
#[test]
fn the_interval_holds_the_true_count_in_nine_of_ten_phased_cases() {
    const CASES: usize = 200;
    const SLICES: f64 = 120.0;
    let events = format!("branches:uD,r81d0:uD,{}", ["branches:u,r81d0:u"; 9].join(","));
    let stat = |program: String| format!("stat -j --mux-interval 0.1 -e task-clock,{events} -- {program}");
    // What is left of a slice for the program, so that phases can keep step with the rotation.
    let slice = 100_000.0 * 12e6 / (1e6 * count(&script([stat("loop 4000000".into())]).json()[0]));

    let mut random = fastrand::Rng::with_seed(1);
    let in_step = |case: usize| case % 5 < 2;
    let mut workload = |case: usize| {
        let lengths: Vec<f64> = match in_step(case) {
            true => (0..2)
                .map(|_| random.choice([0.5, 1.0, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 9.0]).unwrap())
                .collect(),
            false => (0..2 * random.usize(1..=3)).map(|_| 0.1 * 200f64.powf(random.f64())).collect(),
        };
        let repeats = (SLICES / lengths.iter().sum::<f64>()).ceil();
        format!(
            "phased {repeats} {}",
            lengths.iter().map(|slices| format!("{:.0} ", slices * slice)).collect::<String>()
        )
    };
    let rows = script((0..CASES).map(|case| stat(workload(case)))).json();
    assert_eq!(rows.len(), CASES * 21);

    let judge = |(case, run): (usize, &[Value])| {
        let (row, truth) = (&run[3 + case % 18], count(&run[1 + case % 2]));
        let (low, high) = (number(row, "ci95-low"), number(row, "ci95-high"));
        (case, (low..=high).contains(&truth), (count(row) / truth - 1.0).abs(), (high - low) / truth)
    };
    let cases: Vec<_> = rows.chunks(21).enumerate().map(judge).collect();
    for (name, wanted) in [("in step", Some(true)), ("not in step", Some(false)), ("all", None)] {
        let part: Vec<_> =
            cases.iter().filter(|case| wanted.is_none_or(|wanted| wanted == in_step(case.0))).collect();
        let (held, percent) = (part.iter().filter(|case| case.1).count(), 100.0 / part.len() as f64);
        let (error, width) =
            part.iter().fold((0.0, 0.0), |sum, case| (sum.0 + case.2 * percent, sum.1 + case.3 * percent));
        println!("{name}: held in {held} of {}, mean error {error:.2}%, mean width {width:.2}%", part.len());
        assert!(wanted.is_some() || held * 10 >= CASES * 9, "held in {held}");
    }
}

#[test]
fn intervals_cpus_and_repeats_agree_with_a_plain_count() {
    let stat = |options: &str| {
        bareperf(&format!("--smp 2 stat -j {options} -e branches:u -- loop 9000000")).ok().json()
    };
    let truth = count(&stat("")[0]);
    let sum = |rows: &[Value]| {
        rows.iter().filter(|row| row["counter-value"] != "<not counted>").map(count).sum::<f64>()
    };
    assert_eq!(sum(&stat("-I 5")), truth);
    // Emulated CPUs take turns, so only a single one keeps intervals on time.
    let intervals = bareperf("stat -j -I 5 -e branches:u -- loop 9000000").ok().json();
    let stamps: Vec<_> = intervals.iter().map(|row| (number(row, "interval") * 1e3) as u64).collect();
    assert_eq!((&stamps[..], sum(&intervals)), (&[5, 10, 15, 20, 25, 27][..], truth));
    let cpus = stat("-a -A");
    assert_eq!((cpus.len(), &cpus[1]["cpu"], sum(&cpus)), (2, &"1".into(), truth));
    let repeated = stat("-r 3");
    assert_eq!((count(&repeated[0]), number(&repeated[0], "variance")), (truth, 0.0));
    bareperf("--smp 2 stat -C 2 loop").fails("there is no CPU 2");
}

#[test]
fn children_are_counted_apart_together_or_not_at_all() {
    let stat = |options: &str| {
        let run = bareperf(&format!("stat -j {options} -e branches:u --")).arg(busybox());
        run.args(["sh", "-c", "/usr/bin/loop 1000000; /usr/bin/loop 2000000; true"]).ok().json()
    };
    let threads = stat("--per-thread");
    let millions: Vec<_> =
        threads.iter().map(|row| (row["thread"].as_str().unwrap(), (count(row) / 1e6) as u64)).collect();
    assert_eq!(millions, [("busybox-1000", 0), ("loop-1001", 1), ("loop-1002", 2)]);
    assert_eq!(threads.iter().map(count).sum::<f64>(), count(&stat("")[0]));
    assert_eq!(count(&threads[0]), count(&stat("-i")[0]));
}

#[test]
fn the_two_kinds_of_core_add_up_to_the_whole() {
    let line = "taskset 4 /usr/bin/loop 1000000; taskset 2 /usr/bin/loop 3000000; true";
    let run =
        bareperf("--cpu meteorlake --smp 4 stat -j -e branches:u --").arg(busybox()).args(["sh", "-c", line]);
    let rows = run.ok().json();
    let found: Vec<_> =
        rows.iter().map(|row| ((count(row) / 1e6) as u64, number(row, "pcnt-running"))).collect();
    assert_eq!(found, [(1, 100.0), (3, 100.0)], "{rows:#?}");
}

#[test]
fn a_group_too_large_is_refused_unless_it_is_weak() {
    let group = format!("{{{}}}", ["r81d0:u"; 5].join(","));
    bareperf(&format!("stat -e {group} loop")).fails("general counters 0-3");
    let weak = bareperf(&format!("stat -j --explain -e {group}:W -- loop 10000000")).ok();
    assert!(weak.stderr.contains("is split") && weak.stderr.matches("waits: ").count() == 1, "{weak}");
    assert!(
        weak.json().iter().all(|row| (count(row) / 1e7 - 1.0).abs() < 0.02) && weak.json().len() == 5,
        "{weak}"
    );
}

#[test]
fn simulated_and_missing_events_are_marked() {
    let text = bareperf("stat -e cycles,instructions,r01a1 -- loop 1000").ok().stderr;
    for mark in [
        "PMU: icelake (virtual)",
        "cycles (simulated)",
        "insn per cycle (simulated)",
        "<not supported>      r01a1",
    ] {
        assert!(text.contains(mark), "{mark}: {text}");
    }
    assert!(text.contains("Not supported (r01a1): ") && !text.contains("instructions (simulated)"), "{text}");
}

#[test]
fn a_crash_or_ctrl_c_keeps_the_counts() {
    let shell = |line| bareperf("stat -x, -e instructions:u --").arg(busybox()).args(["sh", "-c", line]);
    let crashed = shell("kill -SEGV $$").run();
    assert!(
        crashed.status == 139 && crashed.stderr.contains("SIGSEGV") && crashed.count("instructions:u") > 0,
        "{crashed}"
    );
    assert_eq!(shell("kill -TERM $$").fails("ended by signal 15").status, 143);
    let mut looping = shell("echo started; while :; do :; done").spawn();
    looping.expect("started");
    looping.interrupt();
    let stopped = looping.finish();
    assert!(stopped.status == 130 && stopped.count("instructions:u") > 0, "{stopped}");
}

#[test]
fn the_gate_passes_the_same_program_and_fails_a_slower_one() {
    let dir = scratch();
    let run = |words: &str| bareperf(words).dir(dir.path());
    run("stat -j -o base.json -e instructions:u,branches:u -- loop 1000000").ok();
    let same = run("stat --baseline base.json -- loop 1000000").ok();
    assert_eq!(same.stderr.matches("(+0.000%)").count(), 2, "{same}");
    assert_eq!(run("stat --baseline base.json -- loop 1000001").fails("a regression").status, 1);
    run("stat --baseline base.json --tolerance 2 -- loop 1019000").ok();
    run("stat --baseline base.json --tolerance 2 -- loop 1021000").fails("a regression");
    run("stat --baseline base.json -e instructions:u -- loop 1000000").fails("this run does not");
    run("--cpu skylake stat --baseline base.json -- loop 1000000")
        .fails("counted on the PMU icelake (virtual)");
    let crowd = ["branches:u"; 9].join(",");
    run(&format!("stat -j -o crowd.json --exact -e {crowd} -- loop 2000000")).ok();
    run("stat --baseline crowd.json --tolerance 50 -- loop 2000000").fails("use --exact");
    run("stat --baseline crowd.json --exact -- loop 2000000").ok();
}
