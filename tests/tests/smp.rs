//! Starting CPUs.

use bareperf_tests::*;

/// `topology` is QEMU's `-smp` value. Returns what `info machine` says, once every CPU has counted.
fn boot(cpus: usize, topology: &str) -> String {
    let folder = scratch();
    let script = folder.path().join("script");
    std::fs::write(&script, "info machine\n").unwrap();
    let machine = bareperf(&format!("--smp {cpus} --qemu-arg -smp --qemu-arg {cpus},{topology} --script"));
    let output = machine.arg(script).words("stat -a -A -x, -e instructions:u -- loop 1000").ok();
    let lines: Vec<&str> = output.stderr.lines().filter(|line| line.starts_with("CPU")).collect();
    assert_eq!(lines.len(), cpus, "{output}");
    assert_eq!(lines.iter().filter(|line| line.split(',').nth(1) != Some("0")).count(), 1, "{output}");
    output.text().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn cpus_with_sparse_apic_ids_start() {
    let info = boot(6, "sockets=2,cores=3");
    assert!(info.contains("CPUs: 6, with APIC ids up to 6 APIC: xAPIC"), "{info}");
}

#[test]
fn apic_ids_past_254_switch_to_x2apic() {
    let info = boot(4, "sockets=2,cores=129,maxcpus=258");
    assert!(info.contains("CPUs: 4, with APIC ids up to 3 APIC: x2APIC"), "{info}");
}

#[test]
#[ignore = "QEMU is slow to run this many CPUs in turn"]
fn soak_288_cpus_start() {
    let info = boot(288, "sockets=2,cores=144");
    assert!(info.contains("CPUs: 288, with APIC ids up to 399 APIC: x2APIC"), "{info}");
}
