//! The error of scaled counts, and the interval that comes with them.

use bareperf_core::{Interval, Reading, Slices};

use crate::rig::*;

/// Runs 20 events on 4 counters, over phases that alternate between 5 events and 1 per 10 ns. Returns each
/// event's reading, and the truth.
fn phased(lengths: &[u64], total: u64) -> (Vec<Reading>, u64) {
    let rig = Rig::new(4);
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
        assert!(low <= truth && truth <= high && high - low < truth / 10_000);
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

#[test]
fn the_interval_is_the_textbook_one() {
    let mut slices = Slices::default();
    [8000, 10_000, 12_000].into_iter().for_each(|count| slices.push(count, 100));
    let reading = Reading { count: 30_000, enabled: 1200, running: 300, lost: 0, slices };
    // 12 slices of mean 10,000 and deviation 2000, 3 of them seen: 4.303 * 12 * 2000 * sqrt((1 - 3/12) / 3).
    let Interval { low, high } = reading.interval().unwrap();
    assert!((120_000 - low).abs_diff(51_636) < 10 && high - 120_000 == 120_000 - low, "{low} to {high}");
    assert_eq!(Reading { slices: Slices::default(), ..reading }.interval(), None);
    let mut later = Reading { count: 5, enabled: 40, running: 10, ..Reading::default() };
    later.slices.push(5, 10);
    let earlier = later;
    later += reading;
    assert_eq!(later.since(&earlier), reading);
    assert_eq!(Reading { running: 1200, ..reading }.interval(), Some(Interval { low: 30_000, high: 30_000 }));
}
