//! Command lines as users type them.

use alloc::string::ToString;

use super::*;

fn parse(line: &str) -> Result<Command, ParseError> {
    Command::parse(&line.split_whitespace().collect::<Vec<_>>())
}

fn record(line: &str) -> Record {
    let Ok(Command::Record(record)) = parse(line) else { panic!("{line}: {:?}", parse(line)) };
    Record { words: Vec::new(), ..record }
}

#[test]
fn stale_pebs_commands_are_accepted_with_or_without_the_word_perf() {
    let first =
        "record --no-buildid -a --intr-regs=AX -e cpu/event=0xd0,umask=0x81/pp -c 10003 -o /dev/null triad";
    let second =
        "record -o OUT -W -d -e {ld_blocks.store_forward:period=1000000,X:u:precise=2:ldlat=4} -c 1037 triad";
    for line in [first, second] {
        assert_eq!(record(&format!("perf {line}")), record(line));
    }
    let (first, second) = (record(first), record(second));
    assert_eq!(
        (first.intr_regs, first.period, first.no_build_ids, first.target.all_cpus),
        (1, Some(10003), true, true)
    );
    assert_eq!((second.weight, second.data, second.target.output.as_deref()), (true, true, Some("OUT")));
}

#[test]
fn every_spelling_of_an_option_means_the_same() {
    let plain = record("record -a -g -c 4096 -m 128 -C 0,1,2,5 -- p -a");
    for line in [
        "RECORD -agc4096 -m512K -C5,0-2 p -a",
        "record --all-cpus --call-graph=FP --count=0x1000 --mmap 100 --CPU 0-2,1,5 p -a",
    ] {
        assert_eq!(record(line), plain, "{line}");
    }
    assert_eq!(
        (plain.target.program, plain.target.ring_pages),
        (["p", "-a"].map(String::from).into(), Some(128))
    );
    assert_eq!(record("record -I p").intr_regs, ALL_REGISTERS);
    assert_eq!(record("record -Iax,r15 p").intr_regs, 1 | 1 << 23);
    assert_eq!(record("record --call-graph dwarf,1001 p").dwarf_stack_bytes, Some(1008));
}

#[test]
fn an_error_names_its_cause_and_marks_its_word() {
    assert_eq!(
        parse("stat -r many p").unwrap_err().to_string(),
        "--repeat needs a whole number from 1 to 2^63 - 1, not `many`\n  stat -r many\n          ^^^^"
    );
    for (line, word, cause) in [
        ("perf stta p", 1, "did you mean `stat`?"),
        ("stat --exct p", 1, "did you mean `--exact`?"),
        ("stat --ex p", 1, "could be --exact or --explain"),
        ("stat -aZ p", 1, "no option -Z"),
        ("stat -e -- p", 1, "--event needs EVENTS"),
        ("stat --exact=1 p", 1, "takes no value"),
        ("stat -A p", 1, "needs --all-cpus or --cpu"),
        ("stat -j -x, p", 1, "cannot be used with --field-separator"),
        ("stat -r 3", 2, "needs a program"),
        ("stat --baseline b --tolerance 1,5 p", 4, "a percentage"),
        ("stat --baseline b --tolerance NaN p", 4, "a percentage"),
        ("stat -C 0-99999999999 p", 2, "CPU numbers"),
        ("record -c 0 p", 2, "from 1"),
        ("record -c 1 -F 1 p", 2, "cannot be used with --freq"),
        ("record -m 99999999999999999G p", 2, "1 page to 1G"),
        ("record --call-graph lbr p", 2, "fp, dwarf"),
        ("record -j any,calls p", 2, "any_call"),
        ("record -j any -j cond p", 4, "second branch filter"),
        ("record -j any -b p", 3, "cannot be used with --branch-filter"),
        ("record -Iax, p", 1, "registers"),
        ("record --no-timestamp p", 1, "--timestamp is always on"),
        ("record -k sundial p", 2, "monotonic"),
        ("record --call-graph fp,128 p", 2, "at most 127"),
        ("stat --smi p", 1, "--smi-cost is not supported"),
        ("stat -M , p", 2, "out of `list metric`"),
        ("stat -M cpi:p p", 2, ":u or :k"),
        ("stat --td-level two p", 2, "a level from 1"),
        ("stat --metric-only p", 1, "needs --metrics"),
        ("stat --topd --no-scale p", 1, "cannot be used with --no-scale"),
        ("stat --no-null=1 p", 1, "takes no value"),
        ("stat --log-fd 3 p", 2, "1 or 2"),
        ("stat --interval-count 3 p", 2, "needs --interval-print"),
        ("stat --baseline f --timeout 1 p", 2, "cannot be used with --timeout"),
        ("stat --per-core p", 1, "needs --all-cpus"),
        ("report --time 10%/2", 2, "in seconds"),
        ("report --time 2,1", 2, "in seconds"),
        ("report -s sym,srcline", 2, "only the host's"),
        ("diff a b", 0, "only on the host"),
        ("report -g", 1, "only the host's"),
        ("report -t .", 2, "no dot"),
        ("report perf.data", 1, "name the profile with -i"),
        ("trace p", 0, "needs -e"),
        ("info stack", 1, "stacks"),
    ] {
        let error = parse(line).unwrap_err();
        assert!(error.word == word && error.cause.contains(cause), "{line}: {error:?}");
    }
}

#[test]
fn only_force_forces_the_power_off() {
    let any = |line: &str| AnyCommand::parse(&Vec::from_iter(line.split(' '))).unwrap();
    assert_eq!(any("poweroff -f"), AnyCommand::Forced(crate::Exit::Poweroff));
    assert_eq!(any("perf Reboot --force"), AnyCommand::Forced(crate::Exit::Reboot));
    assert_eq!(any("poweroff --"), AnyCommand::Basic(Command::Poweroff));
    assert_eq!(any("reboot -f --help"), AnyCommand::Basic(Command::Help(Some("reboot"))));
}

#[test]
fn no_option_in_the_table_is_ignored_or_given_twice() {
    const ALWAYS_ON: &str = "timestamp no-buildid-cache show-nr-samples stdio big-num sync verbose buildid-all \
        buildid-mmap no-bpf-event no-children no-inline demangle-kernel skip-empty force";
    let without_words = |line: &str| match parse(line) {
        Ok(Command::Record(_)) => Ok(AnyCommand::Basic(Command::Record(record(line)))),
        _ => AnyCommand::parse(&line.split(' ').collect::<Vec<_>>()),
    };
    for spec in COMMANDS {
        let name = match spec.name {
            "trace" => "trace -e x",
            "micro" => "micro -asm x -max -median",
            "mem" => "mem record",
            "c2c" => "c2c record",
            name => name,
        };
        for option in spec.options {
            let value = if matches!(option.value, Value::Required(_)) { "=7" } else { "" };
            let ignored = without_words(&format!("{name} --{}{value}", option.long)) == without_words(name);
            let is_power = matches!(name, "reboot" | "poweroff");
            assert_eq!(
                ignored,
                !is_power && ALWAYS_ON.split(' ').any(|long| long == option.long) || option.long == "median",
                "{name} --{}",
                option.long
            );
            let alike = |other: &&OptionSpec| {
                other.long == option.long || other.short.is_some() && other.short == option.short
            };
            assert_eq!(spec.options.iter().filter(alike).count(), 1, "{name} --{}", option.long);
        }
    }
}

#[test]
fn the_manual_names_every_option() {
    let manual = concat!(
        include_str!("../../../docs/commands.md"),
        include_str!("../../../docs/report.md"),
        include_str!("../../../docs/micro.md")
    );
    for option in COMMANDS.iter().flat_map(|spec| spec.options) {
        let letter = option.short.is_some_and(|letter| manual.contains(&format!("`-{letter}")));
        assert!(letter || manual.contains(&format!("`--{}", option.long)), "--{}", option.long);
    }
}

#[test]
fn an_option_of_perf_that_is_not_here_is_refused_by_name_with_a_reason() {
    let manual = concat!(
        include_str!("../../../docs/commands.md"),
        include_str!("../../../docs/report.md"),
        include_str!("../../../docs/micro.md")
    );
    for spec in COMMANDS {
        for refused in refused::by(spec.name) {
            let long = format!("--{}", refused.long);
            let spellings = [long.clone(), format!("{long}=1")].into_iter();
            for word in spellings.chain(refused.short.map(|letter| format!("-{letter}1"))) {
                let error = AnyCommand::parse(&[spec.name, &word]).unwrap_err();
                let reason =
                    error.cause.strip_prefix(&long).and_then(|rest| rest.split_once(" is not supported: "));
                assert!(error.word == 1 && reason.is_some_and(|(_, reason)| reason.len() > 20), "{error}");
            }
            assert!(manual.contains(&format!("`{long}`")), "{long}");
        }
    }
}

#[test]
fn no_takes_an_option_back_and_old_abbreviations_stay() {
    for (line, same) in [
        ("stat -i --inherit --no-scale --scale -d --no-detailed p", "stat p"),
        ("stat --no-big-num -B p", "stat p"),
        ("stat -a --no-merge p", "stat -aA p"),
        ("report -g none -q --call-graph=none --no-call-graph", "report -q"),
        ("stat --interval 5", "stat -I 5"),
        ("stat --per p", "stat --per-thread p"),
        ("stat --b f --t 1 p", "stat --baseline f --tolerance 1 p"),
        ("report --no-demangle --demangle --per 1 -s overhead,sym", "report --percent-limit 1 -s sym"),
    ] {
        assert_eq!(parse(line).unwrap(), parse(same).unwrap(), "{line}");
    }
    assert_eq!(
        record("record -B --no-no-buildid -g --no-callchain --user p"),
        record("record --user-regs p")
    );
    assert_eq!(record("record -k CLOCK_MONOTONIC_RAW p"), record("record -k4 p"));
}

#[test]
fn in_any_line_the_program_is_the_last_words() {
    let pieces =
        ["-", "--", "-é", "--=", "-e", "-aI", "-x", "", "é", "p", "-m", "0", "1k", "-C", "--s", "-h", "-r2"];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let mut words = alloc::vec![random.choice(COMMANDS).unwrap().name];
        words.extend((0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()));
        match Command::parse(&words) {
            Ok(command) => assert_eq!(command.program(), &words[words.len() - command.program().len()..]),
            Err(error) => assert!(error.to_string().ends_with('^'), "{words:?}"),
        }
    }
}
