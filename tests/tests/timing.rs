//! The timing model in the booted machine. `vpmu/tests/timing.rs` has its mechanisms one by one.

use bareperf_tests::{Run, bareperf, bareperf_path, compile, perf, scratch};

fn timed(command: &str, job: &str) -> Run {
    bareperf(command).arg("--").arg(compile("timed.c", &["-static", "-pthread"])).words(job)
}

fn counts<const N: usize>(machine: &str, events: [&str; N], run: impl Fn(&str) -> Run) -> [u64; N] {
    let output = run(&format!("{machine} stat --exact -x, -e {}", events.join(","))).ok();
    events.map(|event| output.count(event))
}

#[test]
fn kinds_of_branch_and_of_arithmetic_are_exact_with_and_without_the_timing() {
    // Taken and not, calls, returns, indirect, far, all taken; locked; scalar double and 256-bit single.
    let events = [
        "r01c4:u", "r10c4:u", "r02c4:u", "r08c4:u", "r80c4:u", "r40c4:u", "r20c4:u", "r21d0:u", "r01c7:u",
        "r20c7:u",
    ];
    for also in ["instructions:u", "cycles:u"] {
        let [few, many] = ["kinds 1000", "kinds 3000"]
            .map(|job| counts("", events, |stat| timed(&format!("{stat},{also}"), job)));
        let each = Vec::from_iter(many.iter().zip(few).map(|(many, few)| (many - few) as f64 / 2000.0));
        assert_eq!(each, [2.0, 1.0, 2.0, 2.0, 2.0, 1.0, 7.0, 1.0, 1.0, 2.0], "with {also}");
    }
}

#[test]
fn the_kinds_of_branch_add_up_in_both_rings() {
    let [all, taken, not_taken, far] = counts("", ["branches", "r20c4", "r10c4", "r40c4"], |stat| {
        timed(&stat.replace("-e ", "-e {").replace("r40c4", "r40c4}"), "processes 3")
    });
    assert_eq!(taken + not_taken + far, all);
}

#[test]
fn top_down_adds_up_and_names_the_bottleneck_of_each_workload() {
    // Slots; retiring, bad speculation, front end, back end; memory bound.
    let events = ["slots:u", "r02c2:u", "r04a4:u", "r019c:u", "r02a4:u", "r10a4:u"];
    for (workload, largest) in [("chase 4M 4K 100000", 4), ("branchy 100000 50", 2)] {
        let slots = counts("--cpu sapphirerapids", events, |stat| bareperf(stat).arg("--").words(workload));
        assert_eq!(slots[1..5].iter().sum::<u64>(), slots[0], "{workload}: {slots:?}");
        assert!(slots[largest] > slots[0] / 2, "{workload}: {slots:?}");
        assert_eq!(slots[5] > slots[0] / 2, largest == 4, "{workload}: {slots:?}");
    }
}

#[test]
fn cycle_samples_land_on_the_instruction_that_holds_up_retirement() {
    let dir = scratch();
    for profile in ["skylake", "icelake"] {
        let division =
            timed(&format!("--cpu {profile} record -c 10007"), "divide 800000").dir(&dir).ok().text();
        let samples = perf("script -i perf.data -F ip").dir(&dir).ok().text();
        let in_ring_3 = Vec::from_iter(samples.split_whitespace().filter(|ip| ip.len() < 16));
        let there = in_ring_3.iter().filter(|ip| format!("0x{ip}\n") == division).count();
        assert!(there > 600 && there > in_ring_3.len() * 3 / 4, "{profile}: {there} of {}", in_ring_3.len());
    }
}

#[test]
fn a_process_does_not_hit_on_the_lines_of_the_one_before() {
    let [one, five] =
        ["processes 1", "processes 5"].map(|job| counts("", ["r20d1:u"], |stat| timed(stat, job))[0]);
    assert!((4000..4200).contains(&(five - one)), "{one} and {five}");
}

#[test]
fn two_threads_on_one_line_cost_several_times_what_padded_ones_do() {
    for kind in ["", "locked-"] {
        let run = |job| {
            counts("--smp 2", ["cycles:u", "r04d2:u"], |stat| timed(stat, &format!("{kind}{job} 300000")))
        };
        // Where a CPU's turn ends depends on the host, and one that ends inside the loops changes the contention.
        let mut boots = ["one-line"; 5].map(run);
        boots.sort_unstable();
        let (shared, padded) = (boots[2], run("padded"));
        assert!(shared[0] > 3 * padded[0] && shared[1] > 10_000 && padded[1] < 100, "{boots:?} {padded:?}");
    }
}

#[test]
fn a_load_from_another_cores_cache_has_that_source_and_latency() {
    let dir = scratch();
    let line = timed("--smp 2 record -d -W -e mem-loads:upp:ldlat=100 -c 101", "one-line 100000")
        .dir(&dir)
        .ok()
        .text();
    let line = u64::from_str_radix(line.trim().trim_start_matches("0x"), 16).unwrap();
    let samples = perf("script -i perf.data -F addr,data_src,weight").dir(&dir).ok().text();
    let contended = Vec::from_iter(samples.lines().filter(|sample| sample.contains("HitM")));
    assert!(contended.len() > 50, "{samples}");
    for sample in contended {
        let words = Vec::from_iter(sample.split_whitespace());
        let (address, latency) =
            (u64::from_str_radix(words[0], 16).unwrap(), words.last().unwrap().parse::<u64>().unwrap());
        assert!(address & !63 == line && latency >= 144, "{sample}");
    }
}

#[test]
fn a_line_that_is_handed_over_is_not_contended() {
    let [transfers] = counts("--smp 2", ["r04d2:u"], |stat| timed(stat, "hand-over 100000"));
    assert!((2..100).contains(&transfers), "{transfers}");
}

#[test]
fn perf_c2c_names_the_contended_line() {
    let dir = scratch();
    let line = timed("--smp 2 c2c record -c 101", "one-line 100000").dir(&dir).ok().text();
    let report = perf("c2c report --stdio -i perf.data").dir(&dir).ok().text();
    let (_, table) = report.split_once("Shared Data Cache Line Table").expect(&report);
    let first = table.lines().find(|row| row.trim_start().starts_with("0 ")).expect(&report);
    assert_eq!(first.split_whitespace().nth(1), Some(line.trim()), "{report}");
}

#[test]
fn counts_are_the_same_whichever_thread_runs_the_model_and_however_late() {
    let events = ["cycles:u", "branch-misses:u", "r01d1:u", "r20d1:u", "dTLB-load-misses:u"];
    let stat = format!("stat -x, -e {}", events.join(","));
    let counts = |run: Run| {
        let output = run.ok();
        events.map(|event| output.count(event))
    };
    // Counters of 31 bits are always too near an overflow for the model to lag.
    let in_step = format!("--pmu-opt full-width=off {stat}");
    assert_eq!(counts(timed(&stat, "processes 8")), counts(timed(&in_step, "processes 8")));

    let chase = "-- chase 4M 2M 300000";
    let late = counts(bareperf(&stat).words(chase));
    assert_eq!(late, counts(bareperf(&in_step).words(chase)));
    assert!(late[4] < 100, "large pages take few walks: {late:?}");
    let allowed = std::fs::read_to_string("/proc/self/status").unwrap();
    let (_, allowed) = allowed.split_once("Cpus_allowed_list:").unwrap();
    let core = allowed.trim_start().split(|letter: char| !letter.is_ascii_digit()).next().unwrap();
    let on_one_core = Run::new("taskset").args(["-c", core]).arg(bareperf_path());
    assert_eq!(late, counts(on_one_core.words(&format!("--cpu icelake {stat} {chase}"))));
}
