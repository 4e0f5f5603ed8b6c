//! `tune`, throttling, NUMA nodes and the CPUs' time stamp counters.

use bareperf_tests::*;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

/// Runs console commands in one boot, in `folder`.
fn script(options: &str, folder: &Path, commands: &str) -> Output {
    fs::write(folder.join("script"), commands).unwrap();
    bareperf(options).words("--script script").dir(folder).run()
}

fn words(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// The effective clock speed of each `stat`, in tenths of a GHz.
fn speeds(output: &Output) -> Vec<u32> {
    let figures =
        output.stderr.lines().filter_map(|line| line.strip_suffix("GHz effective clock speed (emulated)"));
    figures.map(|figure| (figure.trim().parse::<f64>().unwrap() * 10.0).round() as u32).collect()
}

#[test]
fn every_cpu_holds_the_base_frequency_until_it_is_tuned() {
    let each_cpu = "tune cpus=0\nstat -n loop 99999\ntune cpus=1\nstat -n loop 99999\n";
    let commands =
        format!("{each_cpu}tune frequency=max\n{each_cpu}TUNE Frequency=Base\n{each_cpu}info machine\n");
    for (machine, base) in [
        ("--smp 2", "base (HWP level 10) prefetch: on"),
        ("--smp 2 --pmu-opt hwp=off", "base (PERF_CTL ratio 10) prefetch: on"),
        ("--cpu meteorlake", "base (HWP level 10) on CPU 1"),
        ("--smp 2 --cpu zen4", "base (P-state 0) prefetch: on"),
    ] {
        let output = script(machine, scratch().path(), &commands);
        assert_eq!((output.status, speeds(&output)), (0, vec![10, 10, 15, 15, 10, 10]), "{output}");
        assert!(output.stderr.contains("Settings: frequency=max prefetch=on cpus=1\n"), "{output}");
        assert!(words(&output.text()).contains(base), "{output}");
    }
}

#[test]
fn the_firmwares_frequency_can_be_left_alone_but_not_brought_back() {
    let commands = "stat -n loop\ntune\ntune frequency=base\nstat -n loop\ntune frequency=firmware\ntune\n";
    let output = script("--tune frequency=firmware", scratch().path(), commands);
    assert_eq!((output.status, speeds(&output)), (1, vec![4, 10]), "{output}");
    assert!(output.stderr.contains("only a reset brings back the firmware's frequency"), "{output}");
    let shown = "frequency=firmware prefetch=on cpus=all\nfrequency=base prefetch=on cpus=all\n";
    assert!(output.text().starts_with(shown), "{output}");
}

#[test]
fn stopping_the_prefetchers_slows_a_stream_and_is_recorded() {
    let stat = "stat -x, -e cycles:u,instructions:u -- triad 262144 2\n";
    let record = |name| format!("record -e instructions:u -c 10007 -o {name} -- loop\n");
    let commands = format!(
        "{stat}{}tune prefetch=off\n{stat}{}tune prefetch=on\n{stat}",
        record("usual"),
        record("off")
    );
    let folder = scratch();
    let output = script("", folder.path(), &commands);
    let [usual, off, on] = output.counts("cycles:u")[..] else { panic!("{output}") };
    assert!(off > usual + usual / 10 && on.abs_diff(usual) < usual / 50, "{output}");
    assert_eq!(BTreeSet::from_iter(output.counts("instructions:u")).len(), 1, "{output}");

    let remarks = Vec::from_iter(output.stderr.lines().filter(|line| line.contains("Settings")));
    let expected = ["off", "on"].map(|state| format!("# Settings: frequency=base prefetch={state} cpus=all"));
    assert_eq!(remarks, expected, "an untuned machine says nothing: {output}");
    let recorded = "(virtual); frequency=base prefetch=off cpus=all\n";
    assert!(perf("report --header-only -i off").dir(&folder).ok().text().contains(recorded));
    assert!(bareperf("report -i off").dir(&folder).ok().text().contains(recorded));
    bareperf("diff usual off").dir(&folder).ok().stderr.find("the settings, CPUs or PMUs differ").unwrap();
}

#[test]
fn throttling_is_warned_of_and_recorded() {
    for (option, cause) in [("thermal", "heat"), ("power", "a power limit")] {
        let folder = scratch();
        let commands =
            "stat -o counts -- loop\nstat -j -e instructions:u -- loop\nrecord -o profile -- loop\n";
        let output = script(&format!("--pmu-opt throttle={option}"), folder.path(), commands);
        let warning = format!("Warning: the processor was throttled by {cause} during");
        assert_eq!((output.status, output.stderr.matches(&warning).count()), (0, 3), "{output}");
        assert!(output.stderr.contains(&format!("# {warning}")) && output.json().len() == 1, "{output}");
        let mark = format!("cpus=all; throttled by {cause}\n");
        assert!(fs::read_to_string(folder.path().join("counts")).unwrap().contains(&mark));
        assert!(bareperf("report -i profile").dir(&folder).ok().text().contains(&mark));
    }
}

#[test]
fn a_setting_that_cannot_be_made_is_refused_with_its_cause() {
    let output = bareperf("--cpu kvm-guest --tune prefetch=off stat -- loop")
        .fails("--tune: cannot set the prefetchers");
    assert!(!output.stderr.contains("seconds time elapsed"), "{output}");
    let folder = scratch();
    let selftest = bareperf("--cpu kvm-guest --tune prefetch=off selftest -o report").dir(&folder);
    selftest.fails("--tune: cannot set the prefetchers");
    assert!(!folder.path().join("report").exists());
    assert_eq!(bareperf("--tune frequency=3GHz run loop").fails("base, max or firmware").status, 129);

    let commands = "run loop\ntune frequency=max\ntune cpus=1\nrun loop 9999999 &\ntune cpus=0\n";
    let output = script("--cpu none --tune cpus=3", scratch().path(), commands);
    for message in [
        "Warning: --tune: there is no CPU 3",
        "cannot set the frequency: the processor, or its hypervisor, offers no control",
        "bareperf: there is no CPU 1: this machine has 1",
        "under another command",
    ] {
        assert_eq!(output.stderr.matches(message).count(), 1, "{message} in {output}");
    }
}

/// Four sockets that alternate between two nodes, each of `mib`.
fn two_nodes(mib: u64) -> String {
    let node = |node: u32| {
        let cpus = format!("cpus={node},cpus={}", node + 2);
        format!(
            "-object memory-backend-ram,id=m{node},size={mib}M -numa node,nodeid={node},{cpus},memdev=m{node}"
        )
    };
    let arguments = format!("-smp 4,sockets=4 {} {}", node(0), node(1));
    let arguments = String::from_iter(arguments.split(' ').map(|word| format!(" --qemu-arg {word}")));
    format!("--smp 4 --memory {}M{arguments}", 2 * mib)
}

#[test]
fn a_programs_pages_are_on_its_own_node() {
    let folder = scratch();
    // Its loads are from its stack, its heap and each part of its file.
    fs::copy(compile("hello.c", &["-static"]), folder.path().join("hello")).unwrap();
    let record = "record -e mem-loads:upp -d --phys-data --sample-cpu --max-sample-rate 100000000";
    let both =
        |name| format!("{record} -c 3 -o {name} ./hello\n{record} -c 997 -o {name}-huge chase 4M 2M 20000\n");
    let commands = format!(
        "info machine\n{}{record} -c 3 -o moved taskset -c 3 ./hello\ntune cpus=1\n{}run lscpu -p=CPU,SOCKET,NODE\n",
        both("usual"),
        both("pinned")
    );
    let output = script(&two_nodes(128), folder.path(), &commands);
    assert_eq!(output.status, 0, "{output}");
    assert!(words(&output.text()).contains("node 1: CPU 1,3, 12"), "{output}");
    assert!(output.text().contains("0,0,0\n1,1,1\n2,2,0\n3,3,1\n"), "{output}");

    for (name, cpu) in [("usual", 2), ("usual-huge", 2), ("moved", 3), ("pinned", 1), ("pinned-huge", 1)] {
        let text = perf("script --comms hello,chase -F cpu,phys_addr -i").arg(name).dir(&folder).ok().text();
        let sample = |line: &str| {
            let (cpu, address) = line.trim().strip_prefix('[')?.split_once(']')?;
            Some((cpu.parse::<u64>().ok()?, u64::from_str_radix(address.trim(), 16).ok()?))
        };
        let samples = Vec::from_iter(text.lines().map(|line| sample(line).expect(line)));
        let places = BTreeSet::from_iter(samples.iter().map(|(cpu, address)| (*cpu, address / (128 << 20))));
        assert!(samples.len() > 15 && samples.iter().all(|&(_, address)| address != 0), "{name}: {text}");
        assert_eq!(places, [(cpu, cpu % 2)].into(), "{name}: the CPU and the node of each sample");
    }
    let header = words(&perf("report --header-only -I -i pinned").dir(&folder).ok().text());
    for part in ["node0 cpu list : 0,2", "node1 cpu list : 1,3", "# 1 [128M]: 1"] {
        assert!(header.contains(part), "{part} in {header}");
    }
}

#[test]
fn a_program_that_outgrows_its_node_gets_the_other() {
    let output = bareperf(&two_nodes(64)).words("--tune cpus=3 run chase 72M 2M 1").ok();
    assert!(output.text().starts_with("chase: 1 steps"), "{output}");
}

#[test]
fn skewed_time_stamp_counters_are_brought_into_step() {
    for skew in [5_000_000, -5_000_000] {
        let output = bareperf(&format!("--smp 3 --pmu-opt tsc-skew={skew} selftest tsc")).ok();
        assert!(output.text().contains("3 CPUs in step"), "{output}");
    }
}

#[test]
fn a_skew_that_cannot_be_corrected_is_reported() {
    let machine = "--cpu zen4 --smp 2 --pmu-opt tsc-skew=5000000";
    let output = script(machine, scratch().path(), "info machine\nstat -e task-clock loop\nselftest tsc\n");
    let text = output.text();
    let ticks = |rest: &str| rest.split(' ').next().unwrap().parse::<i64>().unwrap();
    let told = Vec::from_iter(text.split("the TSC of CPU 1 is ").skip(1).map(ticks));
    assert_eq!(output.stderr.matches("Warning: the TSC of CPU 1 is").count(), 2, "each command: {output}");
    assert!(output.status == 1 && text.contains("0 passed, 1 failed"), "{output}");
    assert!(told.len() == 2 && told.iter().all(|ticks| ticks.abs_diff(5_000_000) < 1000), "{output}");
}
