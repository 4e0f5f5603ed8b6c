//! The timing model beside the host's own processor, and what it costs. `docs/simulation.md` has the figures.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use bareperf_tests::{Run, bareperf, bareperf_path, busybox, compile, scratch, skip};

use crate::Report;
use crate::host::QUERY;
use crate::timing::{cells, children, paired};

/// From this gain on the host, the model must show one.
const CLEAR_GAIN: f64 = 1.5;
const CLOSE: f64 = 2.5;

/// Our own pairs, and those of each C file in `further`. Such a program prints a name and a ratio on each line: by
/// the clock if its argument is `time`, and by `cycles:u` if it has none.
pub fn pairs(report: &mut Report, further: &[&str]) {
    let whole = |path: &&str| fs::canonicalize(path).unwrap_or_else(|cause| panic!("{path}: {cause}"));
    let further = Vec::from_iter(further.iter().map(whole));
    for source in ["choices.c"].into_iter().chain(further.iter().map(|path| path.to_str().unwrap())) {
        let folder = scratch();
        let program = folder.path().join("pairs");
        let sources = bareperf_tests::checkout().join("tests/programs");
        Run::new("gcc")
            .words("-O2 -mavx2 -fno-tree-vectorize -static -o")
            .arg(&program)
            .arg(sources.join(source))
            .ok();
        let ratios = |run: Run| -> Vec<(String, f64)> {
            let parse = |line: &str| {
                line.split_once(' ').and_then(|(name, ratio)| Some((name.into(), ratio.parse().ok()?)))
            };
            run.deadline(900).ok().text().lines().filter_map(parse).collect()
        };
        let on_host = [(); 3].map(|()| ratios(Run::new(&program).arg("time")));
        let simulated = ratios(bareperf("run").arg(&program));
        report.table(&["Slow way/fast way", "Host", "Simulated"]);
        let mut close = 0;
        for (index, (name, ours)) in simulated.iter().enumerate() {
            let mut hosts = on_host.each_ref().map(|run| run[index].1);
            hosts.sort_by(f64::total_cmp);
            let host = hosts[1];
            close += usize::from((1.0 / CLOSE..=CLOSE).contains(&(ours / host)));
            let cells = [format!("`{name}`"), format!("{host:.2}"), format!("{ours:.2}")];
            report.row(&cells, host < CLEAR_GAIN || *ours > 1.05);
        }
        let cells =
            [format!("within {CLOSE} times"), String::new(), format!("{close} of {}", simulated.len())];
        report.row(&cells, close > 0 && 4 * close >= 3 * simulated.len());
    }
}

/// What each program does, and its command line in the folder of [`inputs`].
const PROGRAMS: [(&str, &[&str]); 6] = [
    ("compresses 2 MB", &["gzip", "-c", "binary"]),
    ("runs a query", &["sqlite3", ":memory:", QUERY]),
    ("interprets a loop", &["perl", "-e", "$h{$_ % 1000} += length($_ * 7) for 1..400000"]),
    ("chases pointers through a graph", &["tsort", "edges"]),
    ("streams through 64 MB", &["perl", "-e", "$s = 'x'; $s x= 64e6; index($s, 'y') for 1..20"]),
    (
        "encrypts 48 MB with AVX2",
        &["openssl", "enc", "-chacha20", "-K", KEY, "-iv", NONCE, "-in", "zeros", "-out", "/dev/null"],
    ),
];
const KEY: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
const NONCE: &str = "0123456789abcdef0123456789abcdef";

/// Makes the programs' files, and returns those programs that the host has.
fn inputs(folder: &Path) -> Vec<(&'static str, &'static [&'static str])> {
    fs::copy(busybox(), folder.join("binary")).unwrap();
    fs::write(folder.join("zeros"), vec![0; 48_000_000]).unwrap();
    let name = |node: u64| node.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
    let edge = |number: u64| {
        let from = name(number + (1 << 32)) % 100_000;
        format!("{:x} {:x}\n", name(from), name(from + 1 + name(number) % 20_000))
    };
    fs::write(folder.join("edges"), String::from_iter((0..120_000).map(edge))).unwrap();
    bareperf_path();
    let is_there = |(_, words): &(&str, &[&str])| {
        let found = Run::new("sh").args(["-c", "command -v \"$0\"", words[0]]).run().status == 0;
        if !found {
            skip(&format!("the host has no {}", words[0]));
        }
        found
    };
    PROGRAMS.into_iter().filter(is_there).collect()
}

/// The shortest of several runs on the host, less the kernel's share of them all.
fn user_seconds(words: &[&str], folder: &Path) -> f64 {
    let run = |_| {
        let mut command = Command::new("timeout");
        command.arg("60").args(words).current_dir(folder).env("LC_ALL", "C").stdout(Stdio::null());
        let start = Instant::now();
        assert!(command.status().unwrap().success(), "{words:?}");
        start.elapsed().as_secs_f64()
    };
    let before = children();
    let least = (0..25).map(run).fold(f64::MAX, f64::min);
    let [user, system] = [0, 1].map(|kind| children()[kind] - before[kind]);
    least * user / (user + system)
}

pub fn programs(report: &mut Report) {
    let folder = scratch();
    report.table(&[
        "Program",
        "Job",
        "Million instructions",
        "Million cycles",
        "Host, ms",
        "Cycles in a host ns",
    ]);
    let mut rates = Vec::new();
    for (job, words) in inputs(folder.path()) {
        let stat =
            bareperf("stat -x, -e instructions:u,cycles:u --").args(words).dir(&folder).deadline(900).ok();
        let [instructions, cycles] =
            ["instructions:u", "cycles:u"].map(|event| stat.count(event) as f64 / 1e6);
        let milliseconds = user_seconds(words, folder.path()) * 1e3;
        let figures = [instructions, cycles, milliseconds].map(|figure| format!("{figure:.0}"));
        rates.push(cycles / milliseconds);
        let cells = [format!("`{}`", words[0]), job.into()].into_iter().chain(figures);
        report.row(&Vec::from_iter(cells.chain([format!("{:.2}", cycles / milliseconds)])), true);
    }
    let spread = rates.iter().copied().fold(0.0, f64::max) / rates.iter().copied().fold(f64::MAX, f64::min);
    report.row(
        &["highest over lowest", "", "", "", "", &format!("{spread:.2}")].map(String::from),
        spread < 2.0,
    );
}

pub fn sharing(report: &mut Report) {
    let program = compile("timed.c", &["-static", "-pthread"]);
    report.table(&["Increments", "By each thread", "Million cycles on one line", "Padded", "Ratio"]);
    let lengths = |kind| ["100000", "1000000", "10000000", "30000000"].map(|rounds| (kind, rounds));
    for ((kind, prefix), rounds) in [("plain", ""), ("locked", "locked-")].into_iter().flat_map(lengths) {
        let [shared, padded] = ["one-line", "padded"].map(|job| {
            let stat = bareperf("--smp 2 stat -x, -e cycles:u --")
                .arg(&program)
                .args([&format!("{prefix}{job}"), rounds]);
            stat.deadline(900).ok().count("cycles:u") as f64 / 1e6
        });
        let cells = [shared, padded, shared / padded].map(|figure| format!("{figure:.1}"));
        report.row(&[&[kind.into(), rounds.into()], &cells[..]].concat(), shared > 3.0 * padded);
    }
}

pub fn speed(report: &mut Report) {
    const MOST: f64 = 3.0;
    let folder = scratch();
    report.table(&[
        "Program",
        "`stat`, seconds",
        "cachegrind",
        "Ratio",
        "At most",
        "CPU seconds",
        "cachegrind",
        "Ratio",
    ]);
    for (_, words) in inputs(folder.path()) {
        let cachegrind = "--tool=cachegrind --cache-sim=yes --branch-sim=yes --cachegrind-out-file=/dev/null";
        let run = |tool: Run| _ = tool.args(words).env("LC_ALL", "C").dir(&folder).deadline(900).ok();
        let times =
            paired(3, [&|| run(bareperf("stat --")), &|| run(Run::new("valgrind").words(cachegrind))]);
        let (cpu, elapsed) = (times.map(|time| time.cpu), times.map(|time| time.elapsed));
        report.row(
            &[&[format!("`{}`", words[0])], &cells(elapsed, 1)[..], &[MOST.to_string()], &cells(cpu, 1)]
                .concat(),
            elapsed[0] <= MOST * elapsed[1],
        );
    }
}
