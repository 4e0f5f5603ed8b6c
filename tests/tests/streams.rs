//! The host command among pipes, limits and files that it must not harm.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use bareperf_tests::{Output, Run, bareperf, bareperf_path, busybox, compile, scratch};
use rustix::pty::OpenptFlags;

/// Runs bash code in `dir`, where `bareperf` is the command under test and `$BUSYBOX` a static program.
fn shell(dir: &Path, code: &str) -> Output {
    let code = format!("bareperf() {{ \"$0\" --cpu icelake \"$@\"; }}\n{code}");
    Run::new("bash").args(["-c", &code]).arg(bareperf_path()).env("BUSYBOX", busybox()).dir(dir).run()
}

fn names(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        dir.read_dir().unwrap().map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
fn assert_has_samples(profile: &Path) {
    let report = bareperf("report -s comm -i").arg(profile).ok();
    assert!(report.text().contains("busybox") && !report.stderr.contains("cut short"), "{report}");
}

/// The reader ends only after `bareperf` has.
#[test]
fn a_timeout_keeps_the_profile_though_nobody_reads_and_the_program_ignores_ctrl_c() {
    let dir = scratch();
    let output = shell(
        dir.path(),
        r#"mkfifo ended
        { bareperf --timeout 6 record -e branches:u -c 10000 -- $BUSYBOX sh -c 'trap "" INT; exec $0 yes' $BUSYBOX
          echo $? >ended; } 2>&1 | cat ended"#,
    );
    assert_eq!(output.text(), "124\n", "{output}");
    assert_has_samples(&dir.path().join("perf.data"));
}

#[test]
fn a_timeout_keeps_the_profile_though_nobody_reads_the_terminal() {
    let dir = scratch();
    let terminal = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    rustix::pty::unlockpt(&terminal).unwrap();
    let name = rustix::pty::ptsname(&terminal, []).unwrap().into_string().unwrap();
    let code = format!("bareperf --timeout 6 record -e branches:u -c 10000 -- $BUSYBOX yes >{name}");
    let output = shell(dir.path(), &code);
    assert!(output.status == 124 && output.stderr.contains("standard output was not being read"), "{output}");
    assert_has_samples(&dir.path().join("perf.data"));
}

#[test]
fn the_second_ctrl_c_keeps_the_profile_though_nobody_reads() {
    let dir = scratch();
    let output = shell(
        dir.path(),
        r#"mkfifo out; set -m
        "$0" --cpu icelake record -e branches:u -c 10000 -- $BUSYBOX sh -c 'trap "" INT; exec $0 yes' $BUSYBOX >out &
        exec 3<out; read -r <&3; sleep 2; kill -INT $!; sleep 1; kill -INT $!; wait $!"#,
    );
    assert_eq!(output.status, 130, "{output}");
    assert_has_samples(&dir.path().join("perf.data"));
}

#[test]
fn a_count_that_a_closed_standard_error_cut_short_never_has_status_0() {
    let code = r#"bareperf stat -o counts -- $BUSYBOX sh -c 'trap "exit 0" INT; while :; do echo >&2; done' 2>&1 | head -1
        echo ${PIPESTATUS[0]}"#;
    assert_eq!(shell(scratch().path(), code).text(), "PMU: icelake (virtual)\n141\n");
}

#[test]
fn a_timeout_at_the_prompt_still_brings_files_back() {
    let dir = scratch();
    let mut prompt = bareperf("--timeout 6 --get perf.data --add").arg(busybox()).dir(&dir).spawn();
    prompt.send(format!("record -e branches:u -c 100 -- {} sh -c 'read line'\n", busybox().display()));
    prompt.expect("timed out after 6 s");
    assert_eq!(prompt.finish().status, 124);
    assert_has_samples(&dir.path().join("perf.data"));
}

#[test]
fn a_closed_standard_error_ends_the_run() {
    let code =
        "bareperf trace -e 'raw_syscalls:*' -- $BUSYBOX yes 2>&1 >/dev/null | head -1; echo ${PIPESTATUS[0]}";
    assert_eq!(shell(scratch().path(), code).text(), "PMU: icelake (virtual)\n141\n");
}

#[test]
fn a_result_on_standard_output_keeps_its_place() {
    let dir = scratch();
    let stat = |path| format!("stat -x, -o {path} -e branches:u -- loop 10\n");
    let echo = format!("run {} echo between\n", busybox().display());
    fs::write(dir.path().join("script"), [stat("/dev/stdout"), stat("out")].join(&echo) + &echo).unwrap();
    let output = shell(dir.path(), "bareperf --script script poweroff >out; cat out");
    let text = output.text();
    let lines: Vec<_> = text.lines().map(|line| line.split(',').nth(2).unwrap_or(line)).collect();
    assert_eq!(lines, ["branches:u", "between", "branches:u", "between"], "{output}");
}

#[test]
fn a_file_that_cannot_be_written_whole_leaves_the_old_one() {
    let dir = scratch();
    bareperf("record -g -e branches:u -c 100 -- loop 5000").dir(&dir).ok();
    fs::write(dir.path().join("old"), "old").unwrap();
    for (command, cause) in [
        ("ulimit -f 1; bareperf report --flamegraph old", "cannot write"),
        ("ulimit -f 500; bareperf image -o old", "cannot write"),
        (
            "ulimit -f 2000; bareperf record -c 3000 --call-graph dwarf -e instructions:u -o old loop",
            "ulimit -f",
        ),
    ] {
        let output = shell(dir.path(), command);
        assert!(output.status == 125 && output.stderr.contains(cause), "{output}");
        assert_eq!(fs::read_to_string(dir.path().join("old")).unwrap(), "old");
        assert_eq!(names(dir.path()), ["old", "perf.data"]);
    }
}

/// The last machine has no inbox. `dd` counts the reads that fall short, which end with each chunk.
#[test]
fn a_pipe_gives_the_same_bytes_and_reads_by_either_way_in() {
    let input = Vec::from_iter((0..40 * 16384u32).flat_map(u32::to_le_bytes).chain([1]));
    for machine in ["", "--host-files", "--uefi", "--smp 2 --parallel", "--cpu none"] {
        let output = bareperf(machine).arg("run").arg(busybox()).words("dd bs=40000").stdin(&*input).ok();
        assert!(
            output.stdout == input && output.stderr.contains("40+41 records in"),
            "{machine}: {}",
            output.stderr
        );
    }
}

/// Each request is so many chunks, and is sent once the last is answered.
#[test]
fn a_writer_may_wait_for_the_answer_to_each_request() {
    let chunks = [1, 1, 17, 1, 33, 48, 145, 1];
    let code = "for n; do dd bs=64k count=$n of=/dev/null 2>/dev/null; echo got $n; done";
    let words = chunks.iter().map(usize::to_string);
    let mut session = bareperf("run").arg(busybox()).args(["sh", "-c", code, "sh"]).args(words).spawn();
    for count in &chunks {
        session.send(vec![0; count << 16]);
        session.expect(&format!("got {count}\n"));
    }
    assert_eq!(session.finish().status, 0);
}

#[test]
fn input_arrives_where_a_limit_on_file_size_leaves_no_room_for_an_inbox() {
    let program = compile("console.c", &["-static"]);
    // The kernel is larger than the limit, so it must be in the cache already.
    bareperf("run loop 1").ok();
    let output = shell(
        scratch().path(),
        &format!("ulimit -f 2047; echo in | bareperf run {} copy", program.display()),
    );
    assert_eq!(output.text(), "in\n", "{output}");
}

/// `dd` sets `O_NONBLOCK` on the pipe that it shares.
#[test]
fn an_empty_pipe_that_does_not_block_is_not_the_end_of_the_input() {
    let code =
        r#"dd iflag=nonblock count=0 && exec "$0" run "$1" sh -c 'echo up; read line; echo "<$line>"'"#;
    let mut session = Run::new("bash").args(["-c", code]).arg(bareperf_path()).arg(busybox()).spawn();
    session.expect("up\n");
    std::thread::sleep(std::time::Duration::from_millis(500));
    session.send("late\n");
    let output = session.finish();
    assert!(output.text().ends_with("<late>\n"), "{output}");
}

#[test]
fn input_that_cannot_be_read_ends_with_the_reason() {
    let output = shell(scratch().path(), "bareperf run $BUSYBOX wc -c <.");
    let reason = "standard input ends here, since it cannot be read: Is a directory";
    assert!(output.text() == "0\n" && output.stderr.matches(reason).count() == 1, "{output}");
    let output = shell(scratch().path(), "bareperf image -o image --results 0 && bareperf --image image <.");
    assert!(output.status == 0 && output.stderr.matches(reason).count() == 1, "{output}");
    // Past the end of its stack, every read of a process's memory fails.
    let code = r#"end=$(sed -n 's/^[0-9a-f]*-\([0-9a-f]*\) .*\[stack]$/\1/p' /proc/$$/maps)
        { dd bs=1 skip=$((16#$end - 1000)) count=0 && bareperf run $BUSYBOX wc -c; } </proc/$$/mem"#;
    let output = shell(scratch().path(), code);
    assert!(output.text() == "1000\n" && output.stderr.matches("cannot be read").count() == 1, "{output}");
    // This is what `nohup` gives.
    let output = shell(scratch().path(), "bareperf run $BUSYBOX wc -c 0>/dev/null");
    assert!(output.text() == "0\n" && !output.stderr.contains("cannot be read"), "{output}");
}

/// The pauses fall within a chunk, and between two.
#[test]
fn the_kernels_counts_do_not_depend_on_how_fast_a_pipe_is_written() {
    let counts = ["0", "1"].map(|pause| {
        let zeros =
            ["100000", "1997152", "65536", "1000000"].map(|bytes| format!("head -c {bytes} /dev/zero"));
        let writer = zeros.join(&format!("; sleep {pause}; "));
        let command =
            format!("({writer}) | bareperf stat -x, -e instructions,context-switches -- $BUSYBOX wc -c");
        let output = shell(scratch().path(), &command);
        assert_eq!(output.text(), "3162688\n", "{output}");
        ["instructions", "context-switches"].map(|event| output.count(event))
    });
    assert_eq!(counts[0], counts[1]);
}

/// Messages take the machine about two instructions for each byte. The inbox takes 10,000 for each chunk, a 13th of that.
#[test]
fn piped_input_comes_through_the_inbox() {
    let stat = bareperf("stat -x, -a -e instructions:k --").arg(busybox());
    let output = stat.words("dd bs=64k of=/dev/null").stdin(vec![0; 16 << 20]).ok();
    assert!(
        output.stderr.contains("256+0 records in") && output.count("instructions:k") < 4 << 20,
        "{output}"
    );
}

#[test]
fn no_result_replaces_its_commands_input() {
    let dir = scratch();
    let text = "run loop 1\n";
    fs::write(dir.path().join("in"), text).unwrap();
    fs::write(dir.path().join("script"), "stat -o in -- cat ./in\n").unwrap();
    fs::write(dir.path().join("blind"), "stat -o in -- loop\n").unwrap();
    fs::copy(busybox(), dir.path().join("program")).unwrap();
    bareperf("record -e instructions:u -c 101 -o program.data -- ./program").dir(&dir).run();
    symlink("in", dir.path().join("link")).unwrap();
    for command in [
        "report -i in --flamegraph link",
        "stat -j --baseline link -o in -- loop",
        "record -o in -- ./in",
        "stat -o link -- dd if=in",
        "stat -o in -- sh -c 'wc <in'",
        "stat -o in -- wc <in",
        "--add in stat -o in -- loop",
        "--script in stat -o in -- loop",
        "--script script",
        "--add in --script blind",
        "stat -o program.data -- sh -c 'wc program.data'",
        "record -o program.data -- sh -c 'wc <program.data'",
        "report -i program.data --flamegraph program",
        "image --script in -o in",
        "flash --yes --add in in",
    ] {
        let output = shell(dir.path(), &format!("bareperf {command}"));
        assert!(output.status == 129 && output.stderr.contains("is an input of this command"), "{output}");
    }
    let typed = bareperf("--add in --get in").stdin("stat -o ./in -- loop in\n").dir(&dir);
    assert_eq!(typed.fails("./in is an input of this command").status, 129);
    assert_eq!(fs::read_to_string(dir.path().join("in")).unwrap(), text);
    // An earlier result in an added folder is no input.
    bareperf("--add . stat -o in -- loop 1").dir(&dir).ok();
    // Nor is an earlier profile that some shell code speaks of.
    bareperf("record -o program.data -- sh -c").arg("echo see program.data").dir(&dir).ok();
}

#[test]
fn a_cache_folder_may_have_a_colon_in_its_name() {
    let dir = scratch();
    let cache = dir.path().join("a:b;c");
    fs::create_dir(&cache).unwrap();
    for entry in setup::cache::folder().unwrap().read_dir().unwrap().map(Result::unwrap) {
        symlink(entry.path(), cache.join(entry.file_name())).unwrap();
    }
    bareperf("run loop 1").env("BAREPERF_CACHE", cache).ok();
}

#[test]
fn messages_name_the_real_cause() {
    let dir = scratch();
    let without_folder = |words| bareperf(words).env("TMPDIR", "/nonexistent").dir(&dir);
    without_folder("record -o /dev/null -- loop 1").ok();
    without_folder("record -o /dev/stdout -- loop 1").fails("a temporary file in /nonexistent");

    let code = r#"mkdir o; echo 1 >o/plain; echo 1 >"$(printf 'o/\377')""#;
    bareperf("--get o run").arg(busybox()).args(["sh", "-c", code]).dir(&dir).fails("its name is not UTF-8");
    assert_eq!(names(&dir.path().join("o")), ["plain"]);
}
