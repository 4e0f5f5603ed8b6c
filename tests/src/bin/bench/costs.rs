//! The parts that count guest instructions, by running `tests/programs/bench.c`. They are repeatable.

use std::fs;
use std::path::PathBuf;

use bareperf_tests::linux::Linux;
use bareperf_tests::{Run, bareperf, bareperf_path, checkout, compile, target_dir};
use vpmu::Profile;

use crate::Report;

/// An operation whose cost is measured.
#[derive(Clone, Copy)]
struct Row {
    name: &'static str,
    operation: &'static str,
    /// By how many times we must beat Linux.
    goal: f64,
    cpus: usize,
}

const fn row(name: &'static str, operation: &'static str, goal: f64) -> Row {
    Row { name, operation, goal, cpus: 1 }
}

/// Those that need the timing simulation come last, since it slows all that follows them in a boot.
const ROWS: [Row; 19] = [
    row("record", "a precise sample, as default `record` asks", 10.0),
    row("record-plain", "a plain sample", 7.0),
    row("record-chain", "a precise sample with a call chain", 4.0),
    row("record-stack", "the same with registers and 8 KiB of stack", 5.0),
    row("read-times", "`read` with both times", 5.0),
    row("read-group", "`read` of a group of four, with times and ids", 5.0),
    row("toggle-group", "disable, then enable, of that group", 10.0),
    row("overflow", "one overflow sample (IP, TID, TIME)", 8.0),
    row("pebs", "one PEBS sample with its own interrupt, address and call chain", 6.0),
    row("large-pebs", "one record of large PEBS", 8.0),
    row("read", "`read` of a running counter", 8.0),
    row("toggle", "disable, then enable", 6.0),
    row("switch", "four events added to a switch out and back in", 8.0),
    row("rotation", "one rotation among 20 events", 5.0),
    row("tracepoint", "one recorded tracepoint", 5.0),
    row("page-fault", "a fault on a new anonymous page", 1.0),
    row("record-loads", "a record of `record -d -W -e mem-loads:pp`", 5.0),
    row("record-branches", "a precise sample with 32 branch records", 5.0),
    Row { cpus: 16, ..row("record-switch", "a switch under `record` on 16 CPUs", 5.0) },
];

/// Linux rotates once a tick. This is a tick of a millisecond, which is also our longest slice.
const SAME_ROTATION: &str = "echo 1 > /sys/bus/event_source/devices/cpu/perf_event_mux_interval_ms";

#[derive(Clone, Copy)]
struct Cost {
    instructions: f64,
    accesses: f64,
}

pub fn program() -> PathBuf {
    compile("bench.c", &["-static", "-pthread", "-fno-omit-frame-pointer"])
}

/// A file that the build of `bareperf` made for the guest.
fn guest_file(name: &str) -> PathBuf {
    bareperf_path();
    target_dir().join("release/guest/x86_64-unknown-none/guest").join(name)
}

pub fn column(text: &str, index: usize) -> Vec<f64> {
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

pub fn on_linux(cpus: usize, script: &str) -> String {
    let linux = Linux::new(Profile::Icelake).cpus(cpus).program(&program()).program(&guest_file("phased"));
    linux.run(&format!("{SAME_ROTATION}\n{script}")).output.text()
}

fn linuxs(cpus: usize, rows: &[&str]) -> Vec<Cost> {
    costs(&on_linux(cpus, &format!("bench {}", rows.join(" "))))
}

/// The costs of `rows` on `kernel`, which is booted once for each number of CPUs.
fn measure(rows: &[Row], kernel: fn(usize, &[&str]) -> Vec<Cost>) -> Vec<Cost> {
    let boots = rows.chunk_by(|one, next| one.cpus == next.cpus);
    boots.flat_map(|rows| kernel(rows[0].cpus, &Vec::from_iter(rows.iter().map(|row| row.name)))).collect()
}

/// A line of the table of costs, and whether it meets its goals.
fn judged(Row { name, operation, goal, .. }: Row, ours: Cost, linux: Cost) -> (Vec<String>, bool) {
    let [our_cost, linux_cost] = [ours, linux].map(|cost| cost.instructions.round());
    let [our_accesses, linux_accesses] =
        [ours, linux].map(|cost| (cost.accesses * 10.0).round().abs() / 10.0);
    let ratio = linux_cost / our_cost;
    let mut cells = vec![format!("`{name}`"), operation.into()];
    cells.extend([our_cost, linux_cost, our_accesses, linux_accesses].map(|figure| figure.to_string()));
    cells.extend([format!("1/{ratio:.2}"), format!("1/{goal}")]);
    (cells, ratio >= goal && our_accesses <= linux_accesses)
}

pub fn compare(report: &mut Report) {
    let (ours, linux) = (measure(&ROWS, ours), measure(&ROWS, linuxs));
    report.table(&["Row", "Operation", "bareperf", "Linux", "PMU accesses", "Linux's", "Ratio", "Goal"]);
    for ((row, ours), linux) in ROWS.into_iter().zip(ours).zip(linux) {
        let (cells, holds) = judged(row, ours, linux);
        report.row(&cells, holds);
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

const PAGE: &str = "docs/performance.md";
/// The figures that the page shows, and that the tests hold us to.
const DATA: &str = "tests/costs.csv";
const HEADINGS: &str = "row,instructions,accesses,linux instructions,linux accesses\n";

/// Our cost and Linux's.
fn published(Row { name, .. }: Row) -> [Cost; 2] {
    let data = fs::read_to_string(checkout().join(DATA)).unwrap();
    let line = data.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(','));
    let line = line.unwrap_or_else(|| panic!("{DATA} has no row called {name}"));
    let figures: Vec<f64> = line.split(',').map(|figure| figure.parse().expect(line)).collect();
    [0, 2].map(|at| Cost { instructions: figures[at], accesses: figures[at + 1] })
}

pub fn against_published(report: &mut Report, names: &[&str]) {
    let find = |name: &&str| {
        *ROWS.iter().find(|row| row.name == *name).unwrap_or_else(|| panic!("no row is called {name}"))
    };
    let rows = if names.is_empty() { ROWS.to_vec() } else { names.iter().map(find).collect() };
    report.table(&["Row", "Instructions", "Published", "PMU accesses", "Published"]);
    for (&row, now) in rows.iter().zip(measure(&rows, ours)) {
        let [before, _] = published(row);
        let mut cells = vec![row.name.to_string()];
        cells.extend(
            [now.instructions, before.instructions, now.accesses, before.accesses]
                .map(|figure| figure.to_string()),
        );
        // A row that has next to no accesses may have one more now and then.
        report.row(
            &cells,
            now.instructions < before.instructions * 1.1 && now.accesses < before.accesses * 1.1 + 0.1,
        );
    }
    if names.is_empty() {
        idle_tracepoints(report);
    }
}

pub fn publish(boots_linux: bool) {
    let linux = if boots_linux { measure(&ROWS, linuxs) } else { ROWS.map(|row| published(row)[1]).into() };
    let (mut page, mut data) = (fs::read_to_string(checkout().join(PAGE)).unwrap(), String::from(HEADINGS));
    for ((row, ours), linux) in ROWS.into_iter().zip(measure(&ROWS, ours)).zip(linux) {
        let figures = [ours, linux].map(|cost| format!("{},{}", cost.instructions, cost.accesses));
        data += &format!("{},{}\n", row.name, figures.join(","));
        let (cells, holds) = judged(row, ours, linux);
        let new = crate::line(&cells, holds);
        println!("{new}");
        let old = page.lines().find(|line| line.starts_with(&format!("| `{}` |", row.name)));
        page = page.replacen(old.unwrap_or_else(|| panic!("{PAGE} has no row called {}", row.name)), &new, 1);
    }
    fs::write(checkout().join(PAGE), page).unwrap();
    fs::write(checkout().join(DATA), data).unwrap();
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
