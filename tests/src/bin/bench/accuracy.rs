//! The error of multiplexed counts beside Linux's, and their 95% intervals. The figures are repeatable.

use std::ops::Range;

use bareperf_tests::bareperf;
use serde_json::Value;

use crate::Report;
use crate::costs::{column, on_linux, program};

/// Arguments of `phased`, each about 60 ms long. The first five are in step with Linux's rotation.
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

/// By how many points one case may be worse than Linux's, and how many times better the mean must be.
const MOST_POINTS_WORSE: f64 = 1.5;
const TIMES_BETTER: f64 = 5.0;
const RANDOM_CASES: usize = 30;

pub fn run(report: &mut Report) {
    errors(report);
    intervals(report);
}

fn mean(figures: &[f64]) -> f64 {
    figures.iter().sum::<f64>() / figures.len() as f64
}

/// More arguments of `phased`, also for about 60 ms: two or four phases, of 0.1 to 20 ms each.
fn random_phases() -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(1);
    let case = |case: usize| {
        let lengths = Vec::from_iter((0..2 + case % 2 * 2).map(|_| (1e5 * 200f64.powf(random.f64())) as u64));
        let repeats = 60_000_000_u64.div_ceil(lengths.iter().sum());
        lengths.iter().fold(repeats.to_string(), |words, length| format!("{words} {length}"))
    };
    (0..RANDOM_CASES).map(case).collect()
}

fn errors(report: &mut Report) {
    let cases = [PHASES.map(String::from).to_vec(), random_phases()].concat();
    let linux =
        on_linux(1, &String::from_iter(cases.iter().map(|phases| format!("bench error phased {phases}\n"))));
    let run = |phases: &String| {
        bareperf("--cpu icelake run").arg(program()).words("error phased").words(phases).ok().text()
    };
    let ours = String::from_iter(cases.iter().map(run));
    let columns = [column(&ours, 1), column(&linux, 1), column(&ours, 2), column(&linux, 2)];
    let is_worse = |&case: &usize| columns[0][case] > columns[1][case] + MOST_POINTS_WORSE;
    report.table(&["`phased`", "Error", "Linux's", "Overhead", "Linux's"]);
    let mut row = |name: &str, cases: Range<usize>| {
        let figures @ [error, linuxs_error, overhead, linuxs] =
            columns.each_ref().map(|all| mean(&all[cases.clone()]));
        let holds = match cases.len() {
            1 => !is_worse(&cases.start),
            _ => error * TIMES_BETTER <= linuxs_error,
        };
        let cells = [name.into()].into_iter().chain(figures.map(|percent| format!("{percent:.1}%")));
        report.row(&Vec::from_iter(cells), holds && overhead <= linuxs);
    };
    PHASES.into_iter().enumerate().for_each(|(case, phases)| row(phases, case..case + 1));
    row("mean", 0..PHASES.len());
    let others = PHASES.len()..cases.len();
    row(&format!("mean of {RANDOM_CASES} random ones"), others.clone());
    report.table(&["Of the random ones", "Cases", "Goal"]);
    let worse = others.filter(is_worse).count();
    report.row(
        &[format!("more than {MOST_POINTS_WORSE} points worse than Linux"), worse.to_string(), "0".into()],
        worse == 0,
    );
}

fn intervals(report: &mut Report) {
    let stat = |options: &str, pairs, phases| {
        let events = vec!["branches:u,r81d0:u"; pairs].join(",");
        bareperf(&format!("--cpu icelake stat -j {options} -e {events} -- phased {phases}")).ok().json()
    };
    let number = |row: &Value, key| row[key].as_f64().or_else(|| row[key].as_str()?.parse().ok()).expect(key);
    let truths = PHASES
        .map(|phases| Vec::from_iter(stat("", 1, phases).iter().map(|row| number(row, "counter-value"))));
    report.table(&["Slices", "Mean error", "The interval held the true count", "Mean width"]);
    let mut narrowest = f64::INFINITY;
    for (name, options) in [("`--mux-interval 1`", "--mux-interval 1"), ("The default", "")] {
        let (mut held, mut errors, mut widths) = (0, Vec::new(), Vec::new());
        for (phases, truths) in PHASES.into_iter().zip(&truths) {
            for (row, truth) in stat(options, 10, phases).iter().zip(truths.iter().cycle()) {
                let [count, low, high] =
                    ["counter-value", "ci95-low", "ci95-high"].map(|key| number(row, key));
                held += usize::from((low..=high).contains(truth));
                errors.push(100.0 * (count / truth - 1.0).abs());
                widths.push(100.0 * (high - low) / truth);
            }
        }
        let (error, width, cases) = (mean(&errors), mean(&widths), widths.len());
        let cells =
            [name.into(), format!("{error:.1}%"), format!("{held} of {cases}"), format!("{width:.0}%")];
        report.row(&cells, held * 100 >= cases * 95 && width < narrowest);
        narrowest = width;
    }
}
