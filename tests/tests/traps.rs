//! Faults inside NMIs, stack overflows and the crash report, in the booted kernel.

use bareperf_tests::*;

/// The report from its first line to its last. There must be exactly one.
fn crash_report(test: &str) -> String {
    let output = bareperf("--smp 2 selftest").arg(test).fails("END OF CRASH REPORT");
    assert_eq!(output.stderr.matches("KERNEL CRASH: ").count(), 1, "{output}");
    output.stderr[output.stderr.find("KERNEL CRASH: ").unwrap()..].to_owned()
}

#[test]
fn nmi_fault_recursion_recovers_one_fault_and_drops_one_hit() {
    let text = bareperf("selftest nmi-fault-recursion").ok().text();
    for step in ["1 THROTTLE record", "1 whole sample", "1 #PF recovered", "1 dropped as recursion"] {
        assert!(text.contains(step), "{text}");
    }
    assert!(text.ends_with("1 passed, 0 failed, 0 skipped\n"), "{text}");
}

#[test]
fn chain_2_crosses_the_exception_stack_and_ends_at_bad_links() {
    for test in ["chain-across-stacks", "chain-bad-links"] {
        let text = bareperf("selftest").arg(test).ok().text();
        assert!(text.ends_with("1 passed, 0 failed, 0 skipped\n"), "{text}");
    }
}

#[test]
fn each_stack_overflow_is_reported_by_name() {
    for (test, name) in [
        ("thread", "thread"),
        ("console", "console"),
        ("interrupt", "interrupt"),
        ("nmi", "NMI"),
        ("page-fault", "#PF"),
        ("double-fault", "#DF"),
        ("debug", "#DB"),
    ] {
        let report = crash_report(&format!("overflow-{test}-stack"));
        assert!(report.starts_with(&format!("KERNEL CRASH: the {name} stack overflowed")), "{report}");
        assert!(report.contains("rip ffffffff8") && report.contains("stacks::recurse+0x"), "{report}");
    }
}

#[test]
fn a_crash_on_a_full_nmi_stack_with_a_wild_frame_pointer_gives_one_whole_report() {
    let report = crash_report("crash-on-full-nmi-stack");
    assert!(report.contains("on the NMI stack") && report.contains("backtrace:"), "{report}");
}

#[test]
fn allocating_printing_or_locking_in_an_nmi_stops_the_kernel_by_name() {
    for (test, action) in
        [("allocate", "allocating memory"), ("print", "printing"), ("lock", "taking a lock")]
    {
        let report = crash_report(&format!("{test}-in-nmi"));
        assert!(report.starts_with(&format!("KERNEL CRASH: {action} in an NMI")), "{report}");
        assert!(report.contains("nmi_entry+0x"), "{report}");
    }
}

#[test]
fn a_crash_stops_a_cpu_whose_pmu_claims_the_nmi_and_needs_no_lock() {
    let report = crash_report("crash-with-pmi-pending");
    assert!(report.starts_with("KERNEL CRASH: a crash on purpose"), "{report}");
    assert!(report.contains("other CPUs stopped: 1 of 1"), "{report}");
}

#[test]
fn migrating_inside_a_tracepoint_is_stopped_by_name() {
    let report = crash_report("migrate-in-tracepoint");
    assert!(report.starts_with("KERNEL CRASH: the tracepoint selftest:sleepy tried to"), "{report}");
}

/// This covers nmi-1 too: the #PF paths check the address that their handler saw.
#[test]
fn nmi_1_and_every_other_position_of_the_sweep_keep_the_invariants() {
    let text = bareperf("--pmu-opt step=on selftest nmi-sweep").deadline(900).ok().text();
    assert_eq!(text.matches(" positions\n").count(), 10, "{text}");
    assert!(text.ends_with("1 passed, 0 failed, 0 skipped\n"), "{text}");
}

/// The second sweep finds a counter that the first has left set up for sampling.
#[test]
fn an_nmi_anywhere_in_the_life_of_an_event_or_in_a_read_of_the_top_down_metrics_keeps_the_invariants() {
    let run = bareperf("--pmu-opt step=on selftest nmi-sweep-events nmi-sweep-topdown");
    let text = run.deadline(900).ok().text();
    assert_eq!(text.matches(" positions\n").count(), 8 + 2, "{text}");
    assert!(text.ends_with("2 passed, 0 failed, 0 skipped\n"), "{text}");
}

#[test]
#[ignore = "takes over a minute"]
fn soak_an_nmi_anywhere_in_a_switch_leaves_branch_records_with_their_task() {
    let text = bareperf("--pmu-opt step=on selftest nmi-sweep-branches").deadline(900).ok().text();
    assert!(text.ends_with("1 passed, 0 failed, 0 skipped\n"), "{text}");
}

#[test]
fn the_sweep_refuses_to_claim_positions_that_it_cannot_reach() {
    let text = bareperf("selftest nmi-sweep").ok().text();
    assert!(text.contains("step=on") && text.ends_with("0 passed, 0 failed, 1 skipped\n"), "{text}");
}
