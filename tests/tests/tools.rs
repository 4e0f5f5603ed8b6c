//! The tools that judge bareperf can be fetched and run.

use bareperf_tests::{Run, busybox, linux_kernel, perf, qemu};

#[test]
fn debians_tools_run_without_being_installed() {
    assert!(Run::from(qemu().command()).arg("--version").ok().text().starts_with("QEMU"));
    assert!(qemu().uefi_firmware().unwrap().is_file());
    assert_eq!(Run::new(busybox()).words("echo hello").ok().text(), "hello\n");
    assert!(perf("--version").ok().text().starts_with("perf version"));
    assert_eq!(&std::fs::read(linux_kernel()).unwrap()[0x202..0x206], b"HdrS");
}
