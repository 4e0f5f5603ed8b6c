//! Every command and option, once. The parser, `help` and shell completions all read this table.

/// A command.
#[derive(Debug)]
pub struct CommandSpec {
    /// The word that names it.
    pub name: &'static str,
    /// What follows its options.
    pub operands: &'static str,
    /// What it does.
    pub summary: &'static str,
    /// Its options.
    pub options: &'static [OptionSpec],
}

/// An option of a command.
#[derive(Debug)]
pub struct OptionSpec {
    /// Its letter.
    pub short: Option<char>,
    /// Its name, without the dashes.
    pub long: &'static str,
    /// Whether it takes a value.
    pub value: Value,
    /// What it does.
    pub help: &'static str,
}

/// The value of an option, with the word that stands for it in `help`. A path is `FILE`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Value {
    /// It takes none.
    None,
    /// It needs one.
    Required(&'static str),
    /// It may have one, in the same word.
    Optional(&'static str),
}

/// `short` is `'-'` for an option with no letter.
const fn option(short: char, long: &'static str, value: Value, help: &'static str) -> OptionSpec {
    OptionSpec { short: if short == '-' { None } else { Some(short) }, long, value, help }
}

pub(super) const fn flag(short: char, long: &'static str, help: &'static str) -> OptionSpec {
    option(short, long, Value::None, help)
}

pub(super) const fn valued(
    short: char,
    long: &'static str,
    value: &'static str,
    help: &'static str,
) -> OptionSpec {
    option(short, long, Value::Required(value), help)
}

/// How the help of an option ends if that asks for what is done anyway.
const ALWAYS_ON: &str = "(always on)";

impl OptionSpec {
    pub(super) fn is_always_on(&self) -> bool {
        self.help.ends_with(ALWAYS_ON)
    }
}

impl CommandSpec {
    pub(super) fn has(&self, long: &str) -> bool {
        self.options.iter().any(|option| option.long == long)
    }

    /// Whether its long names are spelled as nanoBench's are, with underscores and after one dash.
    pub(super) fn is_nanobench(&self) -> bool {
        self.name == "micro"
    }

    /// The options of the first release. What was short for one of them stays so.
    pub(super) fn oldest_options(&self) -> &'static [OptionSpec] {
        let first_newer = ["append", "switch-events", "comms"];
        self.options.split(|option| first_newer.contains(&option.long)).next().unwrap_or_default()
    }
}

const VERBOSE: OptionSpec = flag('v', "verbose", "say why an event is refused (always on)");
const EVENT: OptionSpec = valued('e', "event", "EVENTS", "events, as `list` names them; may be repeated");
const ALL_CPUS: OptionSpec = flag('a', "all-cpus", "measure everything on every CPU");
const CPU: OptionSpec = valued('C', "cpu", "CPUS", "measure everything on these CPUs, such as 0,2-3");
const NO_INHERIT: OptionSpec = flag('i', "no-inherit", "leave out the program's other threads and children");
const ALL_USER: OptionSpec = flag('-', "all-user", "measure user code only");
const ALL_KERNEL: OptionSpec = flag('-', "all-kernel", "measure kernel code only");
const MUX: OptionSpec = valued('-', "mux-interval", "MS", "a fixed time slice for events that take turns");
const CONTROL: OptionSpec =
    valued('-', "control", "CHANNELS", "take enable and disable from fifo:CTL[,ACK] or fd:CTL[,ACK]");
const INSIDE: OptionSpec =
    valued('-', "inside", "FUNCTION", "measure only in this function or glob, with callees; may be repeated");
const PAGES: OptionSpec =
    valued('m', "mmap-pages", "PAGES", "size of each CPU's ring, in pages or as 512K, 4M");

const POWER: &[OptionSpec] = &[flag('f', "force", "do not wait for results that are not saved yet")];

const STAT: &[OptionSpec] = &[
    EVENT,
    ALL_CPUS,
    CPU,
    NO_INHERIT,
    ALL_USER,
    ALL_KERNEL,
    MUX,
    flag('A', "no-aggr", "with -a or -C, one line for each CPU"),
    flag('-', "per-thread", "one line for each thread"),
    flag('d', "detailed", "add cache events; twice for more, three times for all"),
    flag('n', "null", "count nothing, only time the program"),
    valued('r', "repeat", "N", "run N times, and show the mean and its error"),
    valued('I', "interval-print", "MS", "show the counts of every MS milliseconds"),
    valued('x', "field-separator", "SEP", "print fields with SEP between them"),
    flag('j', "json-output", "print one JSON object a line"),
    valued('o', "output", "FILE", "print to FILE instead of standard error"),
    flag('-', "no-big-num", "print no commas in numbers"),
    flag('-', "no-scale", "do not scale the counts of events that had to wait"),
    flag('-', "exact", "run once for each set of events that fits, and scale nothing"),
    flag('-', "explain", "show which counter each event gets, and why one has to wait"),
    flag('-', "interrupts", "show the interrupts and SMIs that fell in the run"),
    valued('-', "baseline", "FILE", "fail if a count has grown since this saved -j result"),
    valued('-', "tolerance", "PCT", "growth that --baseline allows, in percent (default 0)"),
    flag('-', "append", "add to the file of -o, and do not replace it"),
    valued('-', "log-fd", "N", "print to standard output (1) or error (2)"),
    valued('-', "timeout", "MS", "stop counting after MS milliseconds, and send SIGTERM"),
    valued('-', "interval-count", "N", "with -I, do the same after N intervals"),
    flag('-', "summary", "with -I, show the totals too"),
    flag('-', "no-csv-summary", "with -x, start those totals with no `summary` field"),
    flag('-', "table", "with -r, show the time of each run"),
    flag('-', "per-core", "with -a or -C, one line for each core"),
    flag('-', "per-socket", "with -a or -C, one line for each socket"),
    valued('-', "cputype", "TYPE", "on a hybrid machine, count only on core or atom"),
    flag('-', "hide-zero-events", "leave out the lines whose count is 0"),
    flag('-', "quiet", "print no counts"),
    flag('B', "big-num", "print commas in numbers (the default)"),
    flag('-', "by-function", "also show each function's instructions (on the host)"),
    valued('-', "markdown", "FILE", "with --baseline, add a summary for a pull request to FILE"),
    valued('-', "profile", "FILE", "also sample the program's instructions into FILE, for `report`"),
    flag('-', "no-samples", "with --profile, record only mappings and context switches"),
    valued('D', "delay", "MS", "start counting after MS milliseconds; -1 waits for --control"),
    CONTROL,
    INSIDE,
    flag('-', "topdown", "show where the pipeline's slots went, and how to find the largest part"),
    valued('-', "td-level", "N", "the same, N levels deep; past 2 it needs --event-data"),
    valued('M', "metrics", "NAMES", "metrics or groups of them, as `list metric` names them"),
    flag('-', "metric-only", "show the metrics without the counts"),
    flag('-', "metric-no-group", "let the events of a formula count apart"),
    flag('-', "metric-no-merge", "let no two formulas share a count"),
    flag('-', "metric-no-threshold", "with --td-level, also go under nodes that are small"),
    flag('S', "sync", "start with no file waiting to be written (always on)"),
    VERBOSE,
];

const RECORD: &[OptionSpec] = &[
    EVENT,
    ALL_CPUS,
    CPU,
    NO_INHERIT,
    ALL_USER,
    ALL_KERNEL,
    MUX,
    PAGES,
    valued('c', "count", "N", "take a sample every N events"),
    valued('F', "freq", "HZ", "take about HZ samples a second (default 4000), or `max`"),
    valued('-', "max-sample-rate", "HZ", "throttle above HZ samples a second (default 100000)"),
    valued('o', "output", "FILE", "write the profile to FILE (default perf.data)"),
    flag('g', "callchain", "record call chains through frame pointers"),
    valued('-', "call-graph", "MODE", "record call chains: fp[,FRAMES] or dwarf[,STACK BYTES]"),
    flag('b', "branch-any", "record the last branches taken"),
    valued('j', "branch-filter", "FILTER", "record only some of them, such as any_call,u"),
    flag('d', "data", "record data addresses and sources"),
    flag('W', "weight", "record latencies"),
    flag('-', "phys-data", "record physical data addresses"),
    flag('-', "data-page-size", "record the page size of data addresses"),
    flag('-', "code-page-size", "record the page size of code addresses"),
    option('I', "intr-regs", Value::Optional("REGS"), "record the interrupted registers, such as AX,BX"),
    option('-', "user-regs", Value::Optional("REGS"), "record the program's registers"),
    flag('T', "timestamp", "record times (always on)"),
    flag('P', "period", "record the period in every sample"),
    flag('R', "raw-samples", "record raw data"),
    flag('-', "sample-cpu", "record the CPU"),
    flag('-', "sample-identifier", "record the event's identifier"),
    flag('-', "overwrite", "keep only the last ring-full of samples"),
    flag('B', "no-buildid", "leave out the table of build ids"),
    flag('N', "no-buildid-cache", "leave perf's build-id cache alone (always on)"),
    flag('q', "quiet", "print no summary"),
    flag('-', "switch-events", "record context switches"),
    valued('k', "clockid", "CLOCK", "take times from this clock, such as monotonic"),
    flag('-', "user-callchains", "keep only the program's part of call chains"),
    flag('-', "kernel-callchains", "keep only the kernel's part of call chains"),
    flag('-', "sample-mem-info", "record data sources"),
    flag('-', "data-mmap", "record the mappings of data too"),
    flag('-', "running-time", "with :S, record the times enabled and running"),
    flag('-', "strict-freq", "fail if -F is above the cap"),
    flag('-', "dry-run", "check the options and events, and run nothing"),
    valued(
        'D',
        "delay",
        "MS",
        "start after MS milliseconds, or sample in 10-20,30-40; -1 waits for --control",
    ),
    CONTROL,
    INSIDE,
    flag('-', "buildid-all", "record the build id of every mapped file (always on)"),
    flag('-', "buildid-mmap", "put build ids in the records of mappings (always on)"),
    flag('-', "no-bpf-event", "record no BPF events (always on)"),
    VERBOSE,
];

const MEMORY_EVENT: OptionSpec =
    valued('e', "event", "NAMES", "ldlat-loads, ldlat-stores or both (the default)");
const LATENCY: &str = "sample only loads that take more than this (default 30)";

const MEM: &[OptionSpec] = &[
    valued('t', "type", "TYPES", "load, store or both (the default)"),
    MEMORY_EVENT,
    valued('-', "ldlat", "CYCLES", LATENCY),
    flag('U', "all-user", ALL_USER.help),
    flag('K', "all-kernel", ALL_KERNEL.help),
    flag('p', "phys-data", "record physical data addresses"),
    flag('f', "force", "read a profile whoever owns it (always on)"),
];

const C2C: &[OptionSpec] = &[
    MEMORY_EVENT,
    valued('l', "ldlat", "CYCLES", LATENCY),
    flag('u', "all-user", ALL_USER.help),
    flag('k', "all-kernel", ALL_KERNEL.help),
];

const TRACE: &[OptionSpec] = &[
    EVENT,
    ALL_CPUS,
    CPU,
    NO_INHERIT,
    PAGES,
    valued('o', "output", "FILE", "print to FILE instead of standard error"),
    valued('-', "max-events", "N", "print only the first N events"),
];

const REPORT: &[OptionSpec] = &[
    valued('i', "input", "FILE", "the profile (default perf.data)"),
    valued('s', "sort", "KEYS", "columns, out of comm, pid, cpu, dso and symbol"),
    valued('-', "percent-limit", "PCT", "hide rows below PCT percent"),
    flag('n', "show-nr-samples", "show the number of samples (always on)"),
    flag('-', "stdio", "print text (always on)"),
    flag('-', "no-demangle", "show symbols as the linker spells them"),
    flag('-', "mem", "show samples by memory level, latency, data symbol and page size"),
    flag('-', "folded", "print one line for each call stack"),
    valued('-', "flamegraph", "FILE", "draw a flame graph in FILE, as SVG"),
    valued('e', "event", "NAME", "report on this event only"),
    valued('c', "comms", "NAMES", "show only the threads with these names"),
    valued('d', "dsos", "NAMES", "show only these programs and libraries"),
    valued('S', "symbols", "NAMES", "show only these functions"),
    valued('-', "symbol-filter", "TEXT", "show only the functions with TEXT in their names"),
    flag('U', "hide-unresolved", "read only the samples that have a function"),
    valued('-', "pid", "IDS", "show only these processes"),
    valued('-', "tid", "IDS", "show only these threads"),
    valued('-', "percentage", "OF", "shares are of all samples (absolute) or those shown (relative)"),
    valued('C', "cpu", "CPUS", "read only the samples of these CPUs"),
    valued('-', "time", "START,STOP", "read only the samples between these times, in seconds"),
    valued('t', "field-separator", "SEP", "print columns with SEP between them"),
    flag('-', "show-total-period", "show the number of events too"),
    valued('-', "max-stack", "N", "keep the innermost N frames of each call stack"),
    flag('-', "header", "first show where and how the profile was recorded"),
    flag('q', "quiet", "print only the rows, and no warnings"),
    flag('-', "no-children", "count a sample only for its own function (always on)"),
    flag('-', "no-inline", "show no inlined functions (always on)"),
    flag('-', "demangle-kernel", "demangle the kernel's names like the rest (always on)"),
    flag('-', "skip-empty", "leave out events without samples (always on)"),
    flag('f', "force", "read a profile whoever owns it (always on)"),
];

const fn command(
    name: &'static str,
    operands: &'static str,
    summary: &'static str,
    options: &'static [OptionSpec],
) -> CommandSpec {
    CommandSpec { name, operands, summary, options }
}

/// Every console command, in the order of `help`.
pub const COMMANDS: &[CommandSpec] = &[
    command("stat", "[--] [PROGRAM [ARG...]]", "count events while a program runs", STAT),
    command("record", "[--] [PROGRAM [ARG...]]", "sample a program into perf.data", RECORD),
    command("report", "", "show where the samples of a profile fell", REPORT),
    command(
        "mem",
        "record [--] [PROGRAM [ARG...]]",
        "`record` of loads and stores, with its options too",
        MEM,
    ),
    command(
        "c2c",
        "record [--] [PROGRAM [ARG...]]",
        "`record` for finding shared cache lines, with its options too",
        C2C,
    ),
    command("trace", "[--] [PROGRAM [ARG...]]", "print tracepoints in time order", TRACE),
    command(
        "micro",
        "",
        "measure a few instructions, as nanoBench does; one dash will do",
        super::micro::OPTIONS,
    ),
    command("list", "[PATTERN...]", "list the events of this machine, or with `metric` its metrics", &[]),
    command("info", "[machine|pmu|memory|stacks|interrupts]", "describe this machine", &[]),
    command(
        "tune",
        "[frequency=base|max] [prefetch=on|off] [cpus=CPUS|all]...",
        "set the CPUs' frequency and prefetchers, and where programs run; or show that",
        &[],
    ),
    command(
        "selftest",
        "[NAME...]",
        "check the counters, interrupts and PEBS",
        &[
            flag('l', "list", "name the tests, and run none"),
            valued(
                'o',
                "output",
                "FILE",
                "also save a report for the maintainers, with CPUID and raw PEBS records",
            ),
        ],
    ),
    command("run", "[--] PROGRAM [ARG...]", "run a program, and measure nothing", &[]),
    command("ls", "[PATH...]", "list this machine's files", &[]),
    command("help", "[COMMAND]", "describe the commands, or the options of one", &[]),
    command("reboot", "", "restart the machine", POWER),
    command("poweroff", "", "turn the machine off", POWER),
];
