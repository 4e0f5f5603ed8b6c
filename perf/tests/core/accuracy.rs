//! The error of scaled counts, and the interval that comes with them.

use bareperf_core::{Interval, Reading, Settings, Slices};

use crate::rig::*;

/// Runs 20 events on 4 counters, over phases that alternate between 5 events and 1 per 10 ns. Returns each
/// event's reading, and the truth.
fn phased(lengths: &[u64], total: u64) -> (Vec<Reading>, u64) {
    phased_under(Settings::DEFAULT, lengths, total)
}

fn phased_under(settings: Settings, lengths: &[u64], total: u64) -> (Vec<Reading>, u64) {
    let rig = Rig::new(4);
    rig.configure(|own| *own = settings);
    let events = rig.open_many(raw(LOADS), 20);
    let (mut truth, mut left) = (0, total);
    for (&length, rate) in lengths.iter().cycle().zip([5, 1].into_iter().cycle()) {
        rig.machine.advance(length.min(left), |passed| {
            truth += passed / 10 * rate;
            rig.count(LOADS, passed / 10 * rate);
        });
        left = left.saturating_sub(length);
        if left == 0 {
            break;
        }
    }
    (events.iter().map(|event| event.reading()).collect(), truth)
}

#[test]
fn a_steady_workload_scales_exactly() {
    let (readings, truth) = phased(&[100 * MS], 100 * MS);
    for reading in readings {
        let Interval { low, high } = reading.interval().unwrap();
        assert_eq!(reading.scaled(), Some(truth));
        // Its 20 slices cannot rule out an empty one: 2.093 * sqrt((1 - 0.2) / (20 * 19)) is 9.6%.
        assert_eq!(((truth - low) * 1000 / truth, high - truth), (96, truth - low));
    }
}

#[test]
fn phases_in_step_with_the_rotation_do_not_bias_it_and_the_interval_holds() {
    // With a fixed order, a cycle of 5 or 20 slices would show each event a single phase.
    let workloads: [&[u64]; 10] =
        [&[10], &[20], &[25], &[50], &[100], &[10, 40], &[40, 160], &[7, 13], &[330], &[170, 30, 60, 90]];
    let mut held = 0;
    for tenths in workloads {
        let (readings, truth) =
            phased(&tenths.iter().map(|tenth| tenth * MS / 10).collect::<Vec<_>>(), 300 * MS);
        let error = |reading: &Reading| reading.scaled().unwrap().abs_diff(truth) as f64 / truth as f64;
        let mean_error = readings.iter().map(error).sum::<f64>() / 20.0;
        assert!(mean_error < 0.12, "{tenths:?}: {mean_error}");
        held += readings
            .iter()
            .filter(|r| r.interval().is_some_and(|i| (i.low..=i.high).contains(&truth)))
            .count();
    }
    assert!(held >= 180, "the interval held in {held} of 200 cases");
}

/// The mean error and the mean width of the interval, as parts of the truth, and the share of intervals that hold it.
fn judge(settings: Settings, workloads: &[Vec<u64>], total: u64) -> [f64; 3] {
    let mut sums = [0.0; 3];
    for lengths in workloads {
        let (readings, truth) = phased_under(settings, lengths, total);
        for reading in readings {
            let Interval { low, high } = reading.interval().unwrap();
            sums[0] += reading.scaled().unwrap().abs_diff(truth) as f64 / truth as f64;
            sums[1] += (high - low) as f64 / truth as f64;
            sums[2] += f64::from((low..=high).contains(&truth));
        }
    }
    sums.map(|sum| sum / (20 * workloads.len()) as f64)
}

#[test]
fn adaptive_slices_give_a_short_run_a_smaller_error_and_a_narrower_interval_that_holds() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut length = || (2e4 * 100f64.powf(random.f64())) as u64 * 10;
    let workloads =
        Vec::from_iter((0..30).map(|case| Vec::from_iter((0..2 + case % 2 * 2).map(|_| length()))));
    let [error, width, held] = judge(Settings::ADAPTIVE, &workloads, 60 * MS);
    let [fixed_error, fixed_width, _] = judge(Settings::DEFAULT, &workloads, 60 * MS);
    assert!(error < fixed_error / 3.0, "{error} against {fixed_error}");
    assert!(width < 0.8 * fixed_width && held >= 0.95, "{width} against {fixed_width}, held in {held}");
}

#[test]
fn no_workload_stays_in_step_with_adaptive_slices() {
    // The first slices are 0.1 ms, and a round is five. Each of these repeats about once in a round.
    let workloads = Vec::from_iter((230_000..330_000).step_by(5000).map(|half| vec![half]));
    for total in [20 * MS, 60 * MS] {
        let [error, _, held] = judge(Settings::ADAPTIVE, &workloads, total);
        // In step for the whole run, the mean error would be over a half.
        assert!(error < 0.2 && held >= 0.9, "{error}, held in {held}");
    }
}

#[test]
fn the_interval_is_students_and_never_below_the_count() {
    let mut slices = Slices::default();
    [8000, 10_000, 12_000].into_iter().for_each(|count| slices.push(count, 100));
    let reading = Reading { count: 30_000, enabled: 1200, running: 300, lost: 0, slices };
    // 3 of 12 slices, with a mean of 10,000. The squares of 2000, 0, 2000 and the empty slice's 10,000 add
    // up to 108e6, so the margin is 4.303 * 12 * sqrt(108e6 / 2 / 3 * (1 - 3 / 12)).
    let Interval { low, high } = reading.interval().unwrap();
    assert!(low == 30_000 && (high - 120_000).abs_diff(189_722) < 10, "{low} to {high}");
    assert_eq!(Reading { slices: Slices::default(), ..reading }.interval(), None);
    let mut later = Reading { count: 5, enabled: 40, running: 10, ..Reading::default() };
    later.slices.push(5, 10);
    let earlier = later;
    later += reading;
    assert_eq!(later.since(&earlier), reading);
    assert_eq!(Reading { running: 1200, ..reading }.interval(), Some(Interval { low: 30_000, high: 30_000 }));
}
