//! The built-in workloads count what the manual says they do.

use std::fs;

use bareperf_tests::{bareperf, scratch};

const EVENTS: [&str; 4] = ["instructions:u", "branches:u", "r81d0:u", "r82d0:u"];

#[test]
fn each_loop_has_its_documented_instructions_branches_loads_and_stores() {
    // The second run of a pair does 100,000 more of what the manual's table counts.
    let pairs = [
        ("loop 100000", "loop 200000", [3, 1, 1, 0]),
        ("triad 10000 10", "triad 10000 20", [6, 1, 2, 1]),
        ("chase 4K 4K 100000", "chase 4K 4K 200000", [3, 1, 1, 0]),
        ("branchy 100000 10", "branchy 200000 90", [7, 2, 0, 0]),
        ("phased 1 1000000 10", "phased 1 2000000 10", [10, 5, 0, 0]),
        ("phased 1 10 1000000", "phased 1 10 2000000", [10, 1, 8, 0]),
    ];
    let stat = format!("stat -x, -e {}", EVENTS.join(" -e "));
    let script = pairs.map(|(short, long, _)| format!("{stat} {short}\n{stat} {long}\n")).concat();
    let folder = scratch();
    fs::write(folder.path().join("script"), script).unwrap();
    let output = bareperf("--script script run loop 0").dir(&folder).ok();
    for (column, event) in EVENTS.into_iter().enumerate() {
        let counts = output.counts(event);
        assert_eq!(counts.len(), 2 * pairs.len(), "{output}");
        for (counts, (name, _, each)) in counts.chunks(2).zip(pairs) {
            // Printing other numbers, and calling the loop more often, add a few.
            let slack = if name.starts_with("loop") { 0 } else { 300 };
            assert!(
                counts[1].abs_diff(counts[0] + 100_000 * each[column]) <= slack,
                "{name}, {event}: {counts:?}"
            );
        }
    }
}
