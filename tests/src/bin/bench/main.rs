//! The benchmark: bareperf beside Linux, on the same virtual machine. `docs/performance.md` has the method.
//!
//! It prints tables in Markdown, and exits with status 1 if a figure misses its bound.

mod accuracy;
mod costs;
mod functions;
mod host;
mod simulation;
mod timing;

use std::process::ExitCode;

const USAGE: &str = "usage: cargo run -p bareperf-tests --bin bench [PART]

With no PART, all of these:
  costs          instructions and PMU accesses for each operation, on both kernels
  scale          how those costs grow with events and CPUs
  accuracy       the error of multiplexed counts, on both kernels
  emulator       how much the virtual PMU slows QEMU down
  functions      stat --by-function beside callgrind
  host           whole runs beside Linux and cachegrind, piped input, and the memory of a long recording
  pairs [FILE.c...]  what a faster way gains in simulated cycles and on the host: ours, and those of each file
  programs       simulated cycles of real programs beside their time on the host
  sharing        two threads on one line beside padded ones
  speed          a default stat beside cachegrind with its simulations

For tuning and CI:
  ours [ROW...]  our costs beside those in tests/costs.csv; fails if one is 10% worse
  publish [linux]  writes our costs, and Linux's too if asked, into that file and docs/performance.md";

/// Prints a table, and remembers whether every row kept its bound.
struct Report {
    missed: bool,
}

impl Report {
    fn table(&self, headings: &[&str]) {
        println!("\n| {} |\n|{}", headings.join(" | "), "---|".repeat(headings.len()));
    }

    fn row(&mut self, cells: &[String], holds: bool) {
        println!("{}", line(cells, holds));
        self.missed |= !holds;
    }
}

fn line(cells: &[String], holds: bool) -> String {
    format!("| {}{} |", cells.join(" | "), if holds { "" } else { " **missed**" })
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let parts = [
        ("costs", costs::compare as fn(&mut Report)),
        ("scale", costs::scale),
        ("accuracy", accuracy::run),
        ("emulator", host::emulator),
        ("functions", functions::compare),
        ("host", host::whole_runs),
        ("pairs", |report| simulation::pairs(report, &[])),
        ("programs", simulation::programs),
        ("sharing", simulation::sharing),
        ("speed", simulation::speed),
    ];
    let report = &mut Report { missed: false };
    match (&arguments[..], parts.iter().find(|(name, _)| arguments == [*name])) {
        ([], _) => parts.iter().for_each(|(_, part)| part(report)),
        (["publish"], _) => costs::publish(false),
        (["publish", "linux"], _) => costs::publish(true),
        (["ours", rows @ ..], _) => costs::against_published(report, rows),
        (["pairs", files @ ..], _) => simulation::pairs(report, files),
        (_, Some((_, part))) => part(report),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::from(u8::from(report.missed))
}
