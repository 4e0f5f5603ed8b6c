//! The nuisances of `silicon=on`, as a program meets them.

use bareperf_tests::*;

/// For 1,000 overflows: the instructions counted too many, the interrupts of ring 3, and the PMIs.
fn nuisances(machine: &str) -> [u64; 3] {
    let text = bareperf(machine).arg("run").arg(compile("nuisances.c", &["-static"])).ok().text();
    Vec::from_iter(text.split_whitespace().map(|word| word.parse().unwrap())).try_into().expect(&text)
}

#[test]
fn each_interrupt_counts_as_an_instruction_and_a_seed_repeats() {
    for cpu in ["--cpu icelake", "--cpu zen4"] {
        assert_eq!(nuisances(cpu), [0, 0, 1000], "{cpu}");
        let with = |seed| nuisances(&format!("{cpu} --pmu-opt silicon=on --pmu-opt seed={seed}"));
        // Two seeds can give the same number by chance.
        let seen = [1, 2, 3].map(with);
        for [extra, interrupts, pmis] in seen {
            // Some of the spurious ones come while the handler still runs.
            assert!(extra == interrupts && (1001..=pmis).contains(&extra) && pmis < 1150, "{cpu}: {seen:?}");
        }
        assert!(with(1) == seen[0] && seen != [seen[0]; 3], "{cpu}: {seen:?}");
    }
}
