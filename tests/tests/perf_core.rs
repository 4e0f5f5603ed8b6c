//! Multiplexing, migration and sampling under stress, in the booted kernel.

use bareperf_tests::*;

fn program(source: &str) -> std::path::PathBuf {
    compile(source, &["-static", "-pthread"])
}

fn numbers(text: &str) -> Vec<u64> {
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// One row of `stat -j`.
struct Estimate {
    value: f64,
    running: f64,
    interval: Option<(f64, f64)>,
}

/// Counts twenty `branches:u` events. `arguments` come after them.
fn twenty(arguments: &str) -> Vec<Estimate> {
    let output = bareperf("stat -j -e").arg(["branches:u"; 20].join(",")).words(arguments).ok();
    let estimate = |row: &serde_json::Value| Estimate {
        value: row["counter-value"].as_str().unwrap().parse().unwrap(),
        running: row["event-runtime"].as_f64().unwrap(),
        interval: row["ci95-low"].as_f64().zip(row["ci95-high"].as_f64()),
    };
    let rows: Vec<_> = output.json().iter().map(estimate).collect();
    assert_eq!(rows.len(), 20, "{output}");
    rows
}

/// A count that has a counter to itself, and so is exact.
fn true_branches(program: &str) -> f64 {
    bareperf("stat -x, -e branches:u --").words(program).ok().count("branches:u") as f64
}

#[test]
fn inactive_time_and_commit_migration_pass_in_the_kernel() {
    for (test, step) in
        [("inactive-time", "12 are waiting"), ("commit-migration", "CPU 1's ring then took 10")]
    {
        let text = bareperf("--smp 2 selftest").arg(test).ok().text();
        assert!(text.contains(step) && text.ends_with("1 passed, 0 failed, 0 skipped\n"), "{text}");
    }
}

#[test]
fn commit_migration_that_gets_round_the_types_is_stopped_by_name() {
    bareperf("selftest sleep-in-tracepoint").fails("the tracepoint selftest:sleepy tried to sleep");
}

#[test]
fn inactive_time_holds_for_a_program_that_uses_only_linuxs_abi() {
    let text = bareperf("run").arg(program("abi_inactive_time.c")).ok().text();
    let good = "saw waiting events 1, left out the sleep 1, page ahead of read 0, behind it 0";
    assert_eq!(text.matches(good).count(), 3, "{text}");
}

#[test]
fn twenty_events_on_a_steady_loop_scale_to_within_one_percent() {
    const LOOP: &str = "loop 100000000";
    let (truth, rows) = (true_branches(LOOP), twenty(&format!("-- {LOOP}")));
    let worst = rows.iter().map(|row| (row.value / truth - 1.0).abs()).fold(0.0, f64::max);
    let times = || rows.iter().map(|row| row.running);
    let spread = times().fold(0.0, f64::max) - times().fold(f64::MAX, f64::min);
    println!("worst error {:.4}%, running times within {spread} ns", 100.0 * worst);
    // A slice is a millisecond and the rotation that ends it.
    assert!(truth > 1e8 && worst < 0.01 && spread < 1.01e6);
    assert!(twenty(&format!("--exact -- {LOOP}")).iter().all(|row| row.value == truth));
}

#[test]
fn the_interval_holds_the_truth_on_phased_workloads() {
    // Repeats, then lengths in instructions. A slice is a million, and 20 events come round in 2.5 slices.
    let workloads = [
        "50 1000000",
        "40 1250000",
        "25 2000000",
        "20 2500000",
        "10 5000000",
        "5 10000000",
        "20 1000000 4000000",
        "50 700000 1300000",
        "3 17000000 3000000 6000000 9000000",
        "1 50000000",
    ];
    let (mut held, mut error, mut width) = (0, 0.0, 0.0);
    for workload in workloads {
        let truth = true_branches(&format!("phased {workload}"));
        for row in twenty(&format!("-- phased {workload}")) {
            let (low, high) = row.interval.expect("a scaled count has an interval");
            held += usize::from((low..=high).contains(&truth));
            error += 100.0 * (row.value - truth).abs() / truth / 200.0;
            width += 100.0 * (high - low) / truth / 200.0;
        }
    }
    println!("held in {held} of 200; mean error {error:.1}%, mean width {width:.1}%");
    assert!(held >= 180 && error < 10.0);
}

#[test]
fn ten_thousand_migrations_keep_a_count_exact() {
    let text = bareperf("--smp 2 --parallel run").arg(program("migrate.c")).ok().text();
    let [staying, moving, migrations] = numbers(&text)[..] else { panic!("{text}") };
    assert!(staying > 2_000_000 && moving == staying && migrations == 10_000, "{text}");
}

#[test]
fn a_one_second_loop_on_a_quiet_core_sees_no_interrupt() {
    let output = bareperf("--smp 2 stat -x, --interrupts -e instructions:u -- loop 340000000").ok();
    assert!(output.count("instructions:u") > 1_000_000_000);
    assert_eq!(output.count("interrupts"), 0, "{output}");
}

/// The program itself checks each event's samples against its count, and a violation fails any run.
fn sample_under_stress(samples: u64) {
    let run = bareperf("--smp 4 --parallel run").arg(program("soak.c")).arg(samples.to_string());
    let text = run.deadline(300 + samples / 300).ok().text();
    print!("{text}");
    let [kept, lost, migrations, others] = numbers(&text)[..] else { panic!("{text}") };
    assert!(kept + lost >= samples && kept > 0 && lost > 0 && migrations > 0 && others > 0, "{text}");
}

#[test]
fn samples_and_losses_add_up_while_events_open_close_and_migrate() {
    sample_under_stress(20_000);
}

#[test]
#[ignore = "a million NMIs take minutes"]
fn soak_a_million_nmis() {
    sample_under_stress(1_000_000);
}
