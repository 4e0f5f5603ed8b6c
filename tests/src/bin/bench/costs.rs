//! The parts that count guest instructions, by running `tests/programs/bench.c`. They are repeatable.

use std::fs;
use std::path::PathBuf;

use bareperf_tests::linux::Linux;
use bareperf_tests::{Run, bareperf, bareperf_path, checkout, compile, target_dir};
use vpmu::Profile;

use crate::Report;

/// Each row's name, what it measures, and by how many times we must beat Linux.
const ROWS: [(&str, &str, f64); 8] = [
    ("overflow", "one overflow sample (IP, TID, TIME)", 8.0),
    ("pebs", "one PEBS sample with its own interrupt, address and call chain", 6.0),
    ("large-pebs", "one record of large PEBS", 8.0),
    ("read", "`read` of a running counter", 8.0),
    ("toggle", "disable, then enable", 6.0),
    ("switch", "four events added to a switch out and back in", 8.0),
    ("rotation", "one rotation among 20 events", 5.0),
    ("tracepoint", "one recorded tracepoint", 5.0),
];

/// Linux rotates once a tick unless it is told our interval.
const SAME_ROTATION: &str = "echo 1 > /sys/bus/event_source/devices/cpu/perf_event_mux_interval_ms";

/// Arguments of `phased`, each about 60 rotations long. The first five are in step with a rotation.
const PHASES: [&str; 10] = [
    "30 1000000",
    "15 2000000",
    "12 2500000",
    "6 5000000",
    "3 10000000",
    "100 300000",
    "20 700000 2300000",
    "8 6100000 1400000",
    "4 1300000 3700000 8900000 1100000",
    "1 41000000 19000000",
];

#[derive(Clone, Copy)]
struct Cost {
    instructions: f64,
    accesses: f64,
}

fn program() -> PathBuf {
    compile("bench.c", &["-static", "-pthread", "-fno-omit-frame-pointer"])
}

/// A file that the build of `bareperf` made for the guest.
fn guest_file(name: &str) -> PathBuf {
    bareperf_path();
    target_dir().join("release/guest/x86_64-unknown-none/guest").join(name)
}

fn column(text: &str, index: usize) -> Vec<f64> {
    text.lines()
        .map(|line| line.split(' ').nth(index).and_then(|word| word.parse().ok()).expect(line))
        .collect()
}

fn costs(text: &str) -> Vec<Cost> {
    let pairs = column(text, 1).into_iter().zip(column(text, 2));
    pairs.map(|(instructions, accesses)| Cost { instructions, accesses }).collect()
}

fn ours(cpus: usize, rows: &[&str]) -> Vec<Cost> {
    costs(
        &bareperf(&format!("--cpu icelake --smp {cpus} run"))
            .arg(program())
            .args(rows)
            .deadline(900)
            .ok()
            .text(),
    )
}

fn on_linux(script: &str) -> String {
    let linux = Linux::new(Profile::Icelake).program(&program()).program(&guest_file("phased"));
    linux.run(&format!("{SAME_ROTATION}\n{script}")).output.text()
}

pub fn compare(report: &mut Report) {
    let names = ROWS.map(|(name, ..)| name);
    let (ours, linux) = (ours(1, &names), costs(&on_linux(&format!("bench {}", names.join(" ")))));
    report.table(&["Row", "Operation", "bareperf", "Linux", "PMU accesses", "Linux's", "Ratio", "Goal"]);
    for (((name, operation, goal), ours), linux) in ROWS.into_iter().zip(ours).zip(linux) {
        let ratio = linux.instructions / ours.instructions;
        let [our_accesses, linux_accesses] = [ours, linux].map(|cost| (cost.accesses * 10.0).round() / 10.0);
        let cells = [
            format!("`{name}`"),
            operation.into(),
            format!("{:.0}", ours.instructions),
            format!("{:.0}", linux.instructions),
            our_accesses.to_string(),
            linux_accesses.to_string(),
            format!("1/{ratio:.1}"),
            format!("1/{goal}"),
        ];
        report.row(&cells, ratio >= goal && our_accesses <= linux_accesses);
    }
    idle_tracepoints(report);
}

/// Reads off the kernel's code what a tracepoint costs when it is off: all from its test to its branch.
fn idle_tracepoints(report: &mut Report) {
    let code =
        Run::new("objdump").words("-d --no-show-raw-insn").arg(guest_file("bareperf-kernel")).ok().text();
    let lines: Vec<&str> = code.lines().collect();
    let is_test = |line: &str| line.contains("\tcmp") && line.contains("TRACEPOINT") && !line.contains("+0x");
    let cost = |at: usize| 1 + lines[at..].iter().position(|line| line.contains("\tj")).expect("a branch");
    let sites: Vec<usize> = (0..lines.len()).filter(|&at| is_test(lines[at])).map(cost).collect();
    let worst = *sites.iter().max().expect("the kernel has tracepoints");
    report.table(&["A tracepoint that is off", "Instructions", "Goal"]);
    report.row(&[format!("the worst of {} places", sites.len()), worst.to_string(), "2".into()], worst <= 2);
}

pub fn against_published(report: &mut Report, rows: &[&str]) {
    let page = fs::read_to_string(checkout().join("docs/performance.md")).unwrap();
    let all = ROWS.map(|(name, ..)| name);
    let names = if rows.is_empty() { &all[..] } else { rows };
    report.table(&["Row", "Instructions", "Published", "Linux", "PMU accesses", "Published", "Linux's"]);
    for (name, cost) in names.iter().zip(ours(1, names)) {
        let line = page.lines().find(|line| line.starts_with(&format!("| `{name}` |")));
        let figures =
            line.into_iter().flat_map(|line| line.split('|').filter_map(|cell| cell.trim().parse().ok()));
        let [instructions, linux, accesses, linux_accesses] =
            figures.collect::<Vec<f64>>().try_into().unwrap_or([f64::NAN; 4]);
        let figures = [cost.instructions, instructions, linux, cost.accesses, accesses, linux_accesses];
        let cells: Vec<String> =
            [name.to_string()].into_iter().chain(figures.map(|figure| figure.to_string())).collect();
        // Accesses are published to one place.
        let holds = cost.instructions < instructions * 1.1 && cost.accesses < accesses * 1.1 + 0.1;
        report.row(&cells, holds || !all.contains(name));
    }
    if rows.is_empty() {
        idle_tracepoints(report);
    }
}

pub fn scale(report: &mut Report) {
    let one = ours(1, &["switch-10", "switch-1000", "rotation", "rotation-160", "overflow"]);
    let sixteen = ours(16, &["overflow"]);
    report.table(&["Instructions for", "Small", "Large", "Growth", "At most"]);
    for (what, small, large, most) in [
        ("a whole round trip between two threads, with 10 and 1,000 events on a third", one[0], one[1], 1.01),
        ("a rotation among 20 and 160 events", one[2], one[3], 8.0),
        ("an overflow sample on 1 CPU and on 16", one[4], sixteen[0], 1.01),
    ] {
        let (small, large) = (small.instructions, large.instructions);
        let cells = [
            what.into(),
            format!("{small:.0}"),
            format!("{large:.0}"),
            format!("{:.2}", large / small),
            most.to_string(),
        ];
        report.row(&cells, large <= small * most);
    }
}

pub fn accuracy(report: &mut Report) {
    let linux = column(&on_linux(&PHASES.map(|phases| format!("bench error phased {phases}\n")).concat()), 1);
    let ours = PHASES.map(|phases| {
        column(
            &bareperf("--cpu icelake run").arg(program()).words("error phased").words(phases).ok().text(),
            1,
        )[0]
    });
    report.table(&["`phased`", "bareperf", "Linux"]);
    let cells =
        |name: &str, ours: f64, linux: f64| [name.into(), format!("{ours:.1}%"), format!("{linux:.1}%")];
    for ((phases, ours), &linux) in PHASES.into_iter().zip(ours).zip(&linux) {
        report.row(&cells(phases, ours, linux), true);
    }
    let [ours, linux] = [&ours[..], &linux].map(|errors| errors.iter().sum::<f64>() / errors.len() as f64);
    report.row(&cells("mean", ours, linux), ours <= linux);
}
