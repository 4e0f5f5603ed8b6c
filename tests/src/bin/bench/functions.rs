//! `stat --by-function` beside callgrind: whether they agree, and how long each takes.

use std::fs;

use bareperf_tests::{bareperf, bareperf_path, busybox, callgrind, compile, scratch};

use crate::Report;
use crate::host::QUERY;
use crate::timing::timed;

const RUNS: usize = 3;

pub fn compare(report: &mut Report) {
    let (folder, words) = (scratch(), compile("words.rs", &[]));
    fs::copy(busybox(), folder.path().join("input")).unwrap();
    fs::copy(words, folder.path().join("words")).unwrap();
    bareperf_path();
    let mut differences = Vec::new();
    let headings = ["Million instructions", "Functions above 1%", "Within 1%", "CPU seconds", "callgrind's"];
    report.table(&[&["Program"], &headings[..]].concat());
    for program in [&["gzip", "-c", "input"][..], &["sqlite3", ":memory:", QUERY], &["./words", "300000"]] {
        let stat = || bareperf("stat -j --by-function -e instructions:u --").args(program).dir(&folder).ok();
        let (ours, theirs) = (callgrind::ours(&stat()), callgrind::run(program, folder.path()));
        let mut seconds = [f64::MAX; 2];
        for _ in 0..RUNS {
            seconds[0] = seconds[0].min(timed(|| _ = stat()).cpu);
            seconds[1] = seconds[1].min(timed(|| _ = callgrind::run(program, folder.path())).cpu);
        }
        let busy = callgrind::busy(&ours, &theirs);
        let apart: Vec<_> =
            busy.iter().filter(|(_, [ours, theirs])| 100 * ours.abs_diff(*theirs) > *theirs).collect();
        let numbers = [ours.values().sum::<u64>() as usize / 1_000_000, busy.len(), busy.len() - apart.len()];
        let cells = [format!("`{}`", program[0])].into_iter().chain(numbers.map(|number| number.to_string()));
        report.row(
            &Vec::from_iter(cells.chain(seconds.map(|time| format!("{time:.2}")))),
            seconds[0] < seconds[1],
        );
        for ((file, name), [ours, theirs]) in apart {
            differences.push([
                format!("`{name}`"),
                format!("`{file}`"),
                ours.to_string(),
                theirs.to_string(),
            ]);
        }
    }
    report.table(&["Function that differs", "File", "Instructions", "callgrind's"]);
    differences.iter().for_each(|cells| report.row(cells, true));
}
