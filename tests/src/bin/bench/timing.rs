//! Host times. The host's speed drifts, so commands take turns, and a figure comes from the turn with the median ratio.

use std::fs;
use std::time::Instant;

/// The seconds that a run took.
#[derive(Clone, Copy)]
pub struct Time {
    /// With the processes that it waited for.
    pub cpu: f64,
    pub elapsed: f64,
}

/// The seconds of user and of system time of all the processes that this one has waited for.
pub fn children() -> [f64; 2] {
    let status = fs::read_to_string("/proc/self/stat").unwrap();
    let after_name = Vec::from_iter(status.rsplit_once(") ").unwrap().1.split(' '));
    [13, 14].map(|field| after_name[field].parse::<f64>().unwrap() / 100.0)
}

pub fn timed(run: impl FnOnce()) -> Time {
    let cpu = || children().iter().sum::<f64>();
    let (before, start) = (cpu(), Instant::now());
    run();
    Time { cpu: cpu() - before, elapsed: start.elapsed().as_secs_f64() }
}

/// Of several pairs of runs, the one with the median ratio of `by`.
pub fn median(pairs: impl IntoIterator<Item = [Time; 2]>, by: fn(Time) -> f64) -> [Time; 2] {
    let (mut pairs, ratio) = (Vec::from_iter(pairs), |&[one, other]: &[Time; 2]| by(one) / by(other));
    pairs.sort_by(|one, other| ratio(one).total_cmp(&ratio(other)));
    pairs[pairs.len() / 2]
}

/// Makes `count` pairs of runs, and returns the median one by the clock.
pub fn paired(count: usize, runs: [&dyn Fn(); 2]) -> [Time; 2] {
    median((0..count).map(|_| runs.map(timed)), |time| time.elapsed)
}

/// Two figures and their ratio.
pub fn cells([one, other]: [f64; 2], decimals: usize) -> [String; 3] {
    [one, other, one / other].map(|figure| format!("{figure:.decimals$}"))
}
