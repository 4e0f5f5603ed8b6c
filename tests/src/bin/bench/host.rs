//! The parts that time whole commands on the host.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bareperf_tests::linux::Linux;
use bareperf_tests::{Run, bareperf, bareperf_path, busybox, checkout, qemu, scratch};
use vpmu::Profile;

use crate::Report;
use crate::timing::{Time, cells, median, paired, timed};

pub const QUERY: &str = "with recursive n(i) as (select 1 union all select i + 1 from n where i < 150000) \
    select count(distinct i * 7919 % 10007) from n";

/// The same QEMU, which drops `-plugin` and its value from its arguments.
fn qemu_without_plugin(folder: &Path) -> PathBuf {
    let (path, real) = (folder.join("qemu"), qemu().command());
    let quote = |word: &std::ffi::OsStr| format!("'{}'", word.to_str().unwrap().replace('\'', r"'\''"));
    let settings =
        real.get_envs().filter_map(|(name, value)| Some(format!("{}={}", name.to_str()?, quote(value?))));
    let words: Vec<String> =
        settings.chain([real.get_program()].into_iter().chain(real.get_args()).map(quote)).collect();
    let script = format!(
        "#!/bin/sh\nfor word; do\n shift\n [ \"$word\" = -plugin ] || [ \"$last\" = -plugin ] || set -- \"$@\" \"$word\"\n \
         last=$word\ndone\nexec env {} \"$@\"\n",
        words.join(" ")
    );
    fs::write(&path, script).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

pub fn emulator(report: &mut Report) {
    /// Each with its bound.
    const COMMANDS: [(&str, f64); 5] = [
        ("stat -e instructions,branches", 2.0),
        ("record -e instructions -c 100003", 2.0),
        ("record -e instructions:pp -c 100003", 2.0),
        ("stat -e cycles,cache-misses,branch-misses", 8.0),
        ("record -d -e mem-loads:pp -c 10007", 8.0),
    ];
    let folder = scratch();
    let bare = qemu_without_plugin(folder.path());
    fs::copy(busybox(), folder.path().join("input")).unwrap();
    bareperf_path();
    report.table(&[
        "Program",
        "Command",
        "CPU seconds",
        "Without the plugin",
        "Slowdown",
        "In elapsed time",
        "At most",
    ]);
    for program in [&["gzip", "-c", "input"], &["sqlite3", ":memory:", QUERY]] {
        let time = |machine: Run, command: &str| {
            timed(|| _ = machine.words(command).arg("--").args(program).dir(&folder).deadline(900).ok())
        };
        // The commands of a round share its run without the plugin.
        let rounds = [(); 5].map(|()| {
            let base = time(bareperf("--qemu").arg(&bare), "run");
            COMMANDS.map(|(command, _)| [time(bareperf(""), command), base])
        });
        for (index, (command, most)) in COMMANDS.into_iter().enumerate() {
            let pairs = rounds.map(|round| round[index]);
            let cpu = median(pairs, |time| time.cpu).map(|time| time.cpu);
            let [with, without] = median(pairs, |time| time.elapsed).map(|time| time.elapsed);
            let names = [format!("`{}`", program[0]), format!("`{command}`")];
            let rest = [format!("{:.2}", with / without), most.to_string()];
            report.row(&[&names[..], &cells(cpu, 2), &rest].concat(), cpu[0] <= cpu[1] * most);
        }
    }
}

pub fn whole_runs(report: &mut Report) {
    let folder = scratch();
    bareperf_path();
    beside_others(report, folder.path());
    piped(report, folder.path());
    long_recording(report, folder.path());
}

/// The elapsed seconds of a pair and their ratio, then the same for its CPU seconds.
fn both_times(times: [Time; 2]) -> Vec<String> {
    [cells(times.map(|time| time.elapsed), 2), cells(times.map(|time| time.cpu), 2)].concat()
}

fn counting(folder: &Path) -> Run {
    bareperf("stat -e instructions:u --").dir(folder)
}

fn beside_others(report: &mut Report, folder: &Path) {
    let (busybox, small) = (busybox(), checkout().join("Cargo.toml"));
    let binary = fs::read(&busybox).unwrap();
    fs::write(folder.join("whole"), &binary).unwrap();
    fs::write(folder.join("part"), &binary[..1_000_000]).unwrap();
    let linux = Linux::new(Profile::Icelake).with_perf().program(&small);
    Linux::prepare();
    let headings = ["Seconds", "Its", "Ratio", "CPU seconds", "Its", "Ratio"];
    report.table(&[&["Counting the instructions of", "Beside"], &headings[..]].concat());
    let mut row = |job: &str, other: &str, times| {
        report.row(&[vec![job.into(), other.into()], both_times(times)].concat(), true);
    };
    for (job, words) in [
        ("`gzip` on 2 MB", &["gzip", "-c", "whole"][..]),
        ("`sqlite3` on its query", &["sqlite3", ":memory:", QUERY]),
        ("`xz` on 1 MB", &["xz", "-c", "part"]),
    ] {
        let cachegrind = "--tool=cachegrind --cache-sim=no --cachegrind-out-file=/dev/null";
        let run = |tool: Run| _ = tool.args(words).env("LC_ALL", "C").dir(folder).ok();
        let times = paired(5, [&|| run(counting(folder)), &|| run(Run::new("valgrind").words(cachegrind))]);
        row(job, "cachegrind", times);
    }
    let ours = || _ = counting(folder).arg(&busybox).arg("sha256sum").arg(&small).ok();
    let theirs = || _ = linux.run("perf stat -e instructions:u sha256sum /bin/Cargo.toml");
    row("`busybox sha256sum` on a small file", "Linux, booted for `perf stat`", paired(3, [&ours, &theirs]));
}

/// A pipe adds the same time for each chunk, so it shows most in programs that do little with their input.
fn piped(report: &mut Report, folder: &Path) {
    const MOST: f64 = 1.25;
    let input = fs::read(busybox()).unwrap().repeat(16);
    fs::write(folder.join("lines"), &input).unwrap();
    let headings = ["Seconds from a pipe", "From a file", "Ratio", "CPU seconds", "From a file", "Ratio"];
    report.table(
        &[&["Counting the instructions of"], &headings[..], &["More ms for each MB", "Ratio at most"]]
            .concat(),
    );
    for program in ["wc -l", "md5sum", "cat"] {
        let counted = |words: &str| counting(folder).words(program).words(words);
        // Given a file, some print its name last.
        let answer = |run: Run| {
            let output = run.ok().stdout;
            let name = [&b"lines\n"[..], b"-\n"].into_iter().find_map(|name| output.strip_suffix(name));
            name.unwrap_or(&output).trim_ascii_end().to_vec()
        };
        let expected = answer(Run::new(busybox()).words(program).arg("lines").dir(folder));
        let run = |run: Run| assert!(answer(run) == expected, "{program}");
        let times = paired(5, [&|| run(counted("").stdin(&*input)), &|| run(counted("lines"))]);
        let (megabytes, [piped, filed]) = (input.len() as f64 / 1e6, times.map(|time| time.elapsed));
        let job = format!("`{program}` on {megabytes:.0} MB");
        let rest = vec![format!("{:.0}", 1e3 * (piped - filed) / megabytes), MOST.to_string()];
        report.row(&[vec![job], both_times(times), rest].concat(), piped <= MOST * filed);
    }
}

fn long_recording(report: &mut Report, folder: &Path) {
    report.table(&["Samples recorded", "perf.data, MB", "Peak memory of `bareperf`, MB", "Of QEMU, MB"]);
    let mut shorter = None;
    for samples in [100_000, 1_000_000] {
        let peaks = recording(samples, folder);
        let bytes = fs::metadata(folder.join("perf.data")).unwrap().len();
        assert!(bytes >= samples * 32, "{bytes} bytes cannot hold {samples} samples");
        let [file, own, emulator] =
            [bytes as f64 / 1e6, peaks[0], peaks[1]].map(|megabytes| format!("{megabytes:.0}"));
        let total = peaks[0] + peaks[1];
        report.row(&[samples.to_string(), file, own, emulator], total <= *shorter.get_or_insert(total) * 1.1);
    }
}

/// The peak resident megabytes of `bareperf` and of its QEMU, while it records that many samples. Afterwards it maps
/// the profile to keep its symbols, and then the pages of files are left out.
fn recording(samples: u64, folder: &Path) -> [f64; 2] {
    let command = format!(
        "--cpu icelake record --max-sample-rate 1000000 -e branches:u -c 500 -- loop {}",
        samples * 500
    );
    let session = bareperf(&command).dir(folder).deadline(3600).spawn();
    let peak = |process: &str, field: &str| -> Option<f64> {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        Some(status.split_once(field)?.1.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0 / 1e6)
    };
    let (id, deadline, mut peaks) =
        (session.id().to_string(), Instant::now() + Duration::from_secs(3600), [0f64; 2]);
    while let Some((own, heap)) = peak(&id, "VmHWM:").zip(peak(&id, "RssAnon:"))
        && Instant::now() < deadline
    {
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap_or_default();
        let emulator = children.split_whitespace().filter_map(|child| peak(child, "VmHWM:")).reduce(f64::max);
        peaks = [peaks[0].max(emulator.map_or(heap, |_| own)), peaks[1].max(emulator.unwrap_or(0.0))];
        std::thread::sleep(Duration::from_millis(20));
    }
    let output = session.finish();
    assert_eq!(output.status, 0, "{output}");
    peaks
}
