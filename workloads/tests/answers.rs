//! The workloads compute what they claim. Their event counts are checked by the whole-machine tests.

use std::process::Command;

const BRANCHY: &str = env!("CARGO_BIN_EXE_branchy");
const CHASE: &str = env!("CARGO_BIN_EXE_chase");
const LOOP: &str = env!("CARGO_BIN_EXE_loop");
const PHASED: &str = env!("CARGO_BIN_EXE_phased");
const TRIAD: &str = env!("CARGO_BIN_EXE_triad");

/// The exit status, and standard output followed by standard error.
fn run(program: &str, arguments: &str) -> (i32, String) {
    let output = Command::new(program).args(arguments.split_whitespace()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn triad_sums_index_plus_six() {
    assert_eq!(
        run(TRIAD, "1000 3"),
        (0, format!("triad: 1000 elements, 3 rounds, sum {}\n", 499_500 + 6000))
    );
}

#[test]
fn chase_visits_every_line_before_it_returns() {
    let home = |steps: u32| run(CHASE, &format!("1kib 4k {steps}")).1.ends_with("line 0\n");
    assert_eq!((1..=32).filter(|&steps| home(steps)).collect::<Vec<_>>(), [16, 32]);
}

#[test]
fn branchy_takes_its_share() {
    let taken = |percent: u32| -> u32 {
        run(BRANCHY, &format!("100000 {percent}")).1.split(' ').nth(3).unwrap().parse().unwrap()
    };
    assert_eq!((taken(0), taken(100)), (0, 100_000));
    assert!(taken(30).abs_diff(30_000) < 500);
}

#[test]
fn phased_adds_up_its_phases() {
    assert_eq!(run(PHASED, "2 100 1005 10").1, "phased: 310 branches and 1600 loads in the phases\n");
    assert_eq!(run(PHASED, "1 100").1, "phased: 60 branches and 80 loads in the phases\n");
}

#[test]
fn loop_is_silent_even_with_no_rounds() {
    assert_eq!(run(LOOP, "0"), (0, String::new()));
}

#[test]
fn bad_arguments_are_named() {
    for (program, arguments, cause) in [
        (LOOP, "1e6", "'1e6' is not a whole number"),
        (TRIAD, "0", "from 1 to 2097152"),
        (CHASE, "1M 8K", "'8K' is not a page size"),
        (BRANCHY, "1 2 3", "unexpected argument '3'"),
    ] {
        let (status, text) = run(program, arguments);
        assert!(status == 2 && text.contains(cause) && text.contains("usage: "), "{text}");
    }
}
