//! Alder Lake, Panther Lake and Zen in the booted machine, each also with what silicon adds.

use std::fs;
use std::path::Path;

use bareperf_tests::*;

const SILICON: &str = "--pmu-opt silicon=on";

/// Runs console commands in one boot. The files that they write land in `dir`.
fn script(machine: &str, dir: &Path, lines: &str) -> Output {
    fs::write(dir.join("script"), format!("{lines}\npoweroff\n")).unwrap();
    bareperf("--cpu").words(machine).words("--script script").dir(dir).ok()
}

/// The two counts are of the same loop, which a profile interrupts. `loop` has three instructions a round.
const EVERY_PROCESSOR: &str = "selftest -o report
stat -x, -o short -e instructions:u -- loop 1000000
info interrupts
record -a -e branches:u -c 10007 -o /dev/null -- loop 3000000 &
stat -x, -o long -e instructions:u -- loop 2000000
wait
info interrupts
record -g -e branches:u -c 10007 -o chains -- loop 1005000
record -o usual -- loop 2000000
";

/// The sum of the counts in a file of `stat -x,`, which has a line for each kind of core.
fn count(file: &Path) -> u64 {
    let text = fs::read_to_string(file).unwrap();
    text.lines().filter_map(|line| line.split(',').next()?.parse::<u64>().ok()).sum()
}

/// The interrupts and NMIs between the two times that `info` was asked.
fn interrupts(output: &Output) -> u64 {
    let text = output.text();
    let rows =
        text.lines().filter_map(|line| line.strip_prefix("interrupts:").or(line.strip_prefix("NMIs:")));
    let rows: Vec<u64> = rows.map(|number| number.trim().parse().unwrap()).collect();
    rows[2] + rows[3] - rows[0] - rows[1]
}

/// The tests of the PMU that did not pass in a report of `selftest`, where none may have failed.
fn skipped(report: &str) -> Vec<&str> {
    assert!(report.contains(" passed, 0 failed, "), "{report}");
    let tests =
        "counters pmi pebs stale-pebs page-size-walk topdown branches inactive-time nmi-fault-recursion";
    let has_passed = |test| report.lines().any(|line| line.split_whitespace().take(2).eq([test, "ok"]));
    tests.split(' ').filter(|&test| !has_passed(test)).collect()
}

/// Boots `machine` without and with what silicon adds. Each boot also runs `more`, for `check` to look at.
fn counts_and_samples(machine: &str, lacks: &[&str], more: &str, check: impl Fn(&Path, &Output)) {
    let mut exact = None;
    for options in ["", SILICON] {
        let dir = scratch();
        let output = script(&format!("{machine} {options}"), dir.path(), &format!("{EVERY_PROCESSOR}{more}"));
        assert_eq!(skipped(&fs::read_to_string(dir.path().join("report")).unwrap()), lacks);

        let [short, long] = ["short", "long"].map(|file| count(&dir.path().join(file)));
        match exact.replace(long) {
            None => assert_eq!(long - short, 3_000_000, "{output}"),
            Some(exact) => assert!(
                (exact + 1..=exact + interrupts(&output)).contains(&long),
                "{long} for {exact}: {output}"
            ),
        }

        let chains = perf("script -i chains -F ip,sym").dir(&dir).ok().text();
        let chains = Vec::from_iter(chains.split("\n\n").filter(|chain| !chain.trim().is_empty()));
        let whole = chains.iter().filter(|chain| {
            chain.contains("loop_rounds") && chain.contains("loop::run") && chain.contains("main")
        });
        assert!(chains.len() == 100 && whole.count() >= 98, "{chains:?}");

        let report = perf("report --stdio --sort sym -i usual").dir(&dir).ok().text();
        let heaviest = report.lines().find(|line| line.contains('%') && !line.starts_with('#'));
        assert!(heaviest.is_some_and(|line| line.contains("loop_rounds")), "{report}");
        check(dir.path(), &output);
    }
}

/// On both kinds of core, the load of `chase` gives its IP and its addresses, and `perf mem report` their level.
fn hybrid(profile: &str, model: &str) {
    const PMUS: [&str; 2] = ["cpu_core", "cpu_atom"];
    let record =
        |pmu| format!("record -d -W -e {pmu}/mem-loads/upp -c 4999 -o {pmu} -- chase 256K 2M 100000\n");
    counts_and_samples(profile, &[], &PMUS.map(record).concat(), |dir, output| {
        let hex = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok();
        let text = output.text();
        let told = Vec::from_iter(text.lines().filter(|line| line.contains("chase: ")));
        assert_eq!(told.len(), 2, "{output}");
        for (pmu, told) in PMUS.into_iter().zip(told) {
            let told =
                Vec::from_iter(told.split([' ', ',']).filter(|word| word.starts_with("0x")).filter_map(hex));
            let samples = perf("script -F addr,ip -i").arg(pmu).dir(dir).ok().text();
            let samples = samples.lines().map(|line| Vec::from_iter(line.split_whitespace().filter_map(hex)));
            let in_loop =
                Vec::from_iter(samples.filter(|sample| (told[0]..told[0] + 8).contains(&sample[1])));
            let is_right =
                |sample: &Vec<u64>| sample[1] == told[0] && (told[1]..told[2]).contains(&sample[0]);
            assert!(
                in_loop.len().abs_diff(20) <= 1 && in_loop.iter().all(is_right),
                "{pmu}: {in_loop:x?}, {told:x?}"
            );

            let report = perf("mem report --stdio --sort mem -i").arg(pmu).dir(dir).ok().text();
            assert!(
                report.lines().any(|line| line.contains('%') && line.contains("L2 hit")),
                "{pmu}: {report}"
            );
        }

        // The report has the leaves, the probes, and records that hold the known load's address and mark.
        let report = fs::read_to_string(dir.join("report")).unwrap();
        let kinds = Vec::from_iter(report.split("CPUID of CPU").skip(1));
        assert_eq!(kinds.len(), 2, "{report}");
        for kind in kinds {
            let load = kind.split_once("in a loop at 0x").unwrap().1.split(' ').next().unwrap();
            for part in
                [model, "0x0000001a 0x00: eax=", "rdmsr 0x00000345", &format!(" {load}"), " 000000005eed0000"]
            {
                assert!(kind.contains(part), "no {part} in {kind}");
            }
        }
    });
}

#[test]
fn alder_lake_counts_and_samples() {
    hybrid("alderlake", "0x00000001 0x00: eax=0x0009067");
}

#[test]
fn panther_lake_counts_and_samples() {
    hybrid("pantherlake", "0x00000001 0x00: eax=0x000c06c");
}

fn zen(machine: &str, note: &str) {
    let lacks = ["pebs", "stale-pebs", "page-size-walk", "topdown", "branches"];
    let more = "stat -x, -o flops -e fp_ret_sse_avx_ops.all:u -- loop 1000
stat -x, -o raw -e cpu/event=0xc2/u,rc2:u,branches:u -- loop 1000";
    counts_and_samples(machine, &lacks, more, |dir, _| {
        let [report, flops, raw] =
            ["report", "flops", "raw"].map(|file| fs::read_to_string(dir.join(file)).unwrap());
        assert!(report.contains(note) && report.contains("wrmsr 0xc0010201"), "{report}");
        assert!(flops.lines().any(|line| line.starts_with("0,,fp_ret")), "{flops}");
        let counts =
            Vec::from_iter(raw.lines().filter_map(|line| line.split(',').next()?.parse::<u64>().ok()));
        assert!(counts == [counts[0]; 3] && (1000..1200).contains(&counts[0]), "{raw}");
    });
}

#[test]
fn zen_counts_and_samples() {
    zen("zen4", "and PerfMonV2");
}

#[test]
fn zen_counts_and_samples_without_perfmon_v2() {
    zen("zen4 --pmu-opt perfmon-v2=off", "without PerfMonV2");
}

#[test]
fn zen_refuses_what_it_lacks_with_the_reason() {
    bareperf("--cpu zen4 record -o /dev/null -e cycles:p -- loop 1").fails("(IBS)");
    bareperf("--cpu zen4 mem record -o /dev/null -- loop 1").fails("needs PEBS");
    bareperf("--cpu zen4 stat -e nothing -- loop 1").fails("`list` shows this machine's events.");
    bareperf("--cpu zen4 stat --topdown -- loop 1").fails("do not fit this processor");
}

#[test]
fn counters_whose_writes_are_dropped_are_not_supported() {
    let dir = scratch();
    let output = script(
        "zen4 --pmu-opt writes=off",
        dir.path(),
        "stat -e instructions -- loop 1\nselftest -o report pmi",
    );
    assert!(output.stderr.contains("<not supported>") && output.stderr.contains("holds a value"), "{output}");
    let report = fs::read_to_string(dir.path().join("report")).unwrap();
    assert!(report.contains("rdmsr 0xc0010201 0x0000000000000000"), "{report}");
}

#[test]
fn a_report_is_saved_when_a_test_fails_and_a_bad_request_is_refused() {
    let dir = scratch();
    let output = bareperf("--pmu-opt break=gp5 selftest -o report counters").dir(&dir).run();
    let report = fs::read_to_string(dir.path().join("report")).unwrap();
    assert!(output.status == 1 && report.contains("general counter 5 counted 0"), "{report}");
    assert!(report.contains("PEBS buffer of CPU 0") && !output.text().contains("eax="), "{output}");
    bareperf("selftest -o report --list").dir(&dir).fails("cannot be used with --list");
    bareperf("selftest -o no/such/report").dir(&dir).fails("cannot write");
}

#[test]
#[ignore = "takes several minutes"]
fn soak_selftest_passes_with_what_silicon_adds_on_every_profile_and_for_other_seeds() {
    let profiles = "skylake icelake sapphirerapids alderlake meteorlake lunarlake pantherlake kvm-guest zen4";
    for (profile, seed) in profiles.split(' ').flat_map(|profile| (2..5).map(move |seed| (profile, seed))) {
        bareperf(&format!("--cpu {profile} {SILICON} --pmu-opt seed={seed} selftest")).ok();
    }
}
