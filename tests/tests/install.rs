//! Each way to install gives a `bareperf` that measures a real program from an empty folder.

use std::fs;
use std::path::Path;

use bareperf_tests::{Run, checkout, scratch};

fn assert_measures(bareperf: &Path) {
    let empty = scratch();
    let installed = || Run::new(bareperf).dir(&empty).env("PATH", "/usr/bin:/bin");
    assert_eq!(installed().arg("--version").ok().text(), format!("bareperf {}\n", env!("CARGO_PKG_VERSION")));
    let output = installed().words("--cpu icelake stat -x, -e instructions:u -- sort").stdin("b\na\n").ok();
    assert_eq!(output.text(), "a\nb\n");
    assert!(output.count("instructions:u") > 0);
}

#[test]
fn the_release_archive_runs_by_itself() {
    let archive = Run::new(checkout().join("boot/release.sh")).deadline(3600).ok().text();
    let prefix = scratch();
    Run::new("tar").args(["-xf", archive.trim_end(), "--strip-components=1"]).dir(&prefix).ok();
    assert!(prefix.path().join("share/bash-completion/completions/bareperf").is_file());
    assert_measures(&prefix.path().join("bin/bareperf"));
}

#[test]
#[ignore = "builds the last commit from nothing, which takes several minutes"]
fn soak_cargo_install_runs_with_its_sources_gone() {
    let dir = scratch();
    let clone = dir.path().join("clone");
    Run::new("git").words("clone -q").arg(checkout()).arg(&clone).ok();
    Run::new("cargo")
        .words("install --locked bareperf --root prefix --git")
        .arg(format!("file://{}", clone.display()))
        .env("CARGO_HOME", dir.path().join("cargo"))
        .dir(&dir)
        .deadline(3600)
        .ok();
    for sources in [clone, dir.path().join("cargo")] {
        fs::remove_dir_all(sources).unwrap();
    }
    assert_measures(&dir.path().join("prefix/bin/bareperf"));
}
