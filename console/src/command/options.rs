//! What the options of the measuring commands mean.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use super::scan::{Given, ParseError, Scanned};

const MAX_CPUS: usize = 4096;
const MAX_RING_PAGES: u64 = 1 << 18;
const DEFAULT_STACK_BYTES: u32 = 8192;
const MAX_STACK_BYTES: u32 = 65528;

/// perf's register names, each with its bit in a register mask. The data segment registers,
/// bits 12 to 15, are not sampled in 64-bit mode.
const REGISTERS: [&str; 24] = [
    "AX", "BX", "CX", "DX", "SI", "DI", "BP", "SP", "IP", "FLAGS", "CS", "SS", "", "", "", "", "R8", "R9",
    "R10", "R11", "R12", "R13", "R14", "R15",
];
pub(crate) const ALL_REGISTERS: u64 = 0xff_0fff;

/// What to measure: the part that `stat`, `record` and `trace` share.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Target {
    pub program: Vec<String>,
    pub events: Vec<String>,
    pub all_cpus: bool,
    pub cpus: Option<Vec<usize>>,
    pub no_inherit: bool,
    pub all_user: bool,
    pub all_kernel: bool,
    pub rotation_ns: Option<u64>,
    pub ring_pages: Option<usize>,
    pub output: Option<String>,
}

impl Target {
    fn parse(scanned: &Scanned, program: Vec<String>) -> Result<Self, ParseError> {
        let mut target = Self { program, ..Self::default() };
        for given in &scanned.options {
            match given.long {
                "event" => target.events.push(given.value.into()),
                "all-cpus" => target.all_cpus = true,
                "cpu" => target.cpus = Some(given.read("CPU numbers such as 0,2-3", cpu_list)?),
                "no-inherit" => target.no_inherit = true,
                "all-user" => target.all_user = true,
                "all-kernel" => target.all_kernel = true,
                "mux-interval" => target.rotation_ns = Some(milliseconds(given)?),
                "mmap-pages" => target.ring_pages = Some(given.read("a size from 1 page to 1G", pages)?),
                "output" => target.output = Some(path(given)?),
                _ => {}
            }
        }
        scanned.exclude("all-user", &["all-kernel"])?;
        Ok(target)
    }

    /// Whether CPUs are measured, rather than the program. As in perf, no program means all CPUs.
    pub fn system_wide(&self) -> bool {
        self.all_cpus || self.cpus.is_some() || self.program.is_empty()
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) enum Format {
    #[default]
    Text,
    Csv(String),
    Json,
}

/// The options of `stat`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Stat {
    pub(crate) target: Target,
    pub(crate) format: Format,
    pub(crate) per_cpu: bool,
    pub(crate) per_thread: bool,
    pub(crate) detail: usize,
    pub(crate) null: bool,
    pub(crate) repeat: u64,
    pub(crate) interval_ns: Option<u64>,
    pub(crate) plain_numbers: bool,
    pub(crate) no_scale: bool,
    pub(crate) exact: bool,
    pub(crate) explain: bool,
    pub(crate) interrupts: bool,
    pub(crate) baseline: Option<String>,
    pub(crate) tolerance: f64,
}

impl Stat {
    pub(super) fn parse(scanned: &Scanned, program: Vec<String>) -> Result<Self, ParseError> {
        let mut stat = Self { target: Target::parse(scanned, program)?, repeat: 1, ..Self::default() };
        for given in &scanned.options {
            match given.long {
                "no-aggr" => stat.per_cpu = true,
                "per-thread" => stat.per_thread = true,
                "detailed" => stat.detail += 1,
                "null" => stat.null = true,
                "repeat" => stat.repeat = positive(given)?,
                "interval-print" => stat.interval_ns = Some(milliseconds(given)?),
                "field-separator" if given.value.is_empty() => return Err(given.error("needs SEP")),
                "field-separator" => stat.format = Format::Csv(given.value.replace("\\t", "\t")),
                "json-output" => stat.format = Format::Json,
                "no-big-num" => stat.plain_numbers = true,
                "no-scale" => stat.no_scale = true,
                "exact" => stat.exact = true,
                "explain" => stat.explain = true,
                "interrupts" => stat.interrupts = true,
                "baseline" => stat.baseline = Some(path(given)?),
                "tolerance" => stat.tolerance = percent(given)?,
                _ => {}
            }
        }
        scanned.exclude("json-output", &["field-separator"])?;
        scanned
            .exclude("per-thread", &["all-cpus", "cpu", "no-aggr", "interval-print", "repeat", "exact"])?;
        scanned.exclude("interval-print", &["repeat", "exact"])?;
        scanned.exclude("baseline", &["interval-print", "no-aggr", "per-thread", "null"])?;
        scanned.exclude("null", &["event", "detailed"])?;
        scanned.require("tolerance", &["baseline"])?;
        if !stat.target.program.is_empty() {
            scanned.require("no-aggr", &["all-cpus", "cpu"])?;
        } else if let Some(given) =
            ["repeat", "exact", "per-thread"].iter().find_map(|long| scanned.find(long))
        {
            return Err(given.error("needs a program to run"));
        }
        Ok(stat)
    }
}

/// The options of `record`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Record {
    pub(crate) target: Target,
    /// The whole command line, which the profile keeps.
    pub(crate) words: Vec<String>,
    pub(crate) period: Option<u64>,
    /// `u64::MAX` stands for `max`.
    pub(crate) frequency: Option<u64>,
    pub(crate) max_sample_rate: Option<u64>,
    pub(crate) callchain: bool,
    pub(crate) dwarf_stack_bytes: Option<u32>,
    pub(crate) data: bool,
    pub(crate) weight: bool,
    pub(crate) phys_data: bool,
    pub(crate) data_page_size: bool,
    pub(crate) code_page_size: bool,
    pub(crate) intr_regs: u64,
    pub(crate) user_regs: u64,
    pub(crate) sample_period: bool,
    pub(crate) raw: bool,
    pub(crate) sample_cpu: bool,
    pub(crate) identifier: bool,
    pub(crate) overwrite: bool,
    pub(crate) no_build_ids: bool,
    pub(crate) quiet: bool,
}

impl Record {
    pub(super) fn parse(
        scanned: &Scanned,
        program: Vec<String>,
        words: &[String],
    ) -> Result<Self, ParseError> {
        let mut record =
            Self { target: Target::parse(scanned, program)?, words: words.into(), ..Self::default() };
        record.target.output.get_or_insert_with(|| "perf.data".into());
        for given in &scanned.options {
            match given.long {
                "output" if given.value == "-" => {
                    return Err(given.error("needs a file; pipes are not supported"));
                }
                "count" => record.period = Some(positive(given)?),
                "freq" if given.value.eq_ignore_ascii_case("max") => record.frequency = Some(u64::MAX),
                "freq" => record.frequency = Some(positive(given)?),
                "max-sample-rate" => record.max_sample_rate = Some(positive(given)?),
                "callchain" => record.callchain = true,
                "call-graph" => {
                    let wanted = format!("fp, dwarf, or dwarf,BYTES with at most {MAX_STACK_BYTES} bytes");
                    (record.callchain, record.dwarf_stack_bytes) = (true, given.read(&wanted, call_graph)?);
                }
                "data" => record.data = true,
                "weight" => record.weight = true,
                "phys-data" => record.phys_data = true,
                "data-page-size" => record.data_page_size = true,
                "code-page-size" => record.code_page_size = true,
                "intr-regs" => record.intr_regs = registers(given)?,
                "user-regs" => record.user_regs = registers(given)?,
                "period" => record.sample_period = true,
                "raw-samples" => record.raw = true,
                "sample-cpu" => record.sample_cpu = true,
                "sample-identifier" => record.identifier = true,
                "overwrite" => record.overwrite = true,
                "no-buildid" => record.no_build_ids = true,
                "quiet" => record.quiet = true,
                _ => {}
            }
        }
        scanned.exclude("count", &["freq"])?;
        Ok(record)
    }
}

/// The options of `trace`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Trace {
    pub(crate) target: Target,
    pub(crate) max_events: Option<u64>,
}

impl Trace {
    pub(super) fn parse(scanned: &Scanned, program: Vec<String>) -> Result<Self, ParseError> {
        let max_events = scanned.find("max-events").map(positive).transpose()?;
        Ok(Self { target: Target::parse(scanned, program)?, max_events })
    }
}

/// A column of the flat report.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SortKey {
    Comm,
    Pid,
    Cpu,
    Dso,
    Symbol,
}

/// The options of `report`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Report {
    /// The profile to read.
    pub input: String,
    /// Where the flame graph goes.
    pub flamegraph: Option<String>,
    pub(crate) sort: Vec<SortKey>,
    pub(crate) percent_limit: f64,
    pub(crate) no_demangle: bool,
    pub(crate) mem: bool,
    pub(crate) folded: bool,
    pub(crate) event: Option<String>,
}

impl Report {
    pub(super) fn parse(scanned: &Scanned) -> Result<Self, ParseError> {
        let sort = [SortKey::Comm, SortKey::Dso, SortKey::Symbol].into();
        let mut report = Self { input: "perf.data".into(), sort, ..Self::default() };
        for given in &scanned.options {
            match given.long {
                "input" => report.input = path(given)?,
                "flamegraph" => report.flamegraph = Some(path(given)?),
                "sort" => {
                    report.sort = given.read("keys out of comm, pid, cpu, dso and symbol", sort_keys)?
                }
                "percent-limit" => report.percent_limit = percent(given)?,
                "no-demangle" => report.no_demangle = true,
                "mem" => report.mem = true,
                "folded" => report.folded = true,
                "event" => report.event = Some(given.value.trim().into()),
                _ => {}
            }
        }
        scanned.exclude("mem", &["folded", "flamegraph", "sort"])?;
        scanned.exclude("sort", &["folded", "flamegraph"])?;
        Ok(report)
    }
}

fn path(given: &Given) -> Result<String, ParseError> {
    given.read("a file name", |name| (!name.is_empty()).then(|| given.value.to_string()))
}

fn positive(given: &Given) -> Result<u64, ParseError> {
    given.read("a whole number from 1 to 2^63 - 1", |text| {
        let hex = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
        let number = hex.map_or_else(|| text.parse(), |digits| i64::from_str_radix(digits, 16)).ok()?;
        u64::try_from(number).ok().filter(|&number| number > 0)
    })
}

fn milliseconds(given: &Given) -> Result<u64, ParseError> {
    given.read("a time from 0.01 to 3600000 milliseconds", |text| {
        let ms: f64 = text.parse().ok().filter(|ms| (0.01..=3.6e6).contains(ms))?;
        Some((ms * 1e6 + 0.5) as u64)
    })
}

fn percent(given: &Given) -> Result<f64, ParseError> {
    given.read("a percentage such as 2.5", |text| {
        text.trim_end_matches('%')
            .trim_end()
            .parse()
            .ok()
            .filter(|value: &f64| value.is_finite() && *value >= 0.0)
    })
}

fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = alloc::collections::BTreeSet::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        if first > last || last >= MAX_CPUS {
            return None;
        }
        cpus.extend(first..=last);
    }
    Some(cpus.into_iter().collect())
}

/// A number of pages, or of bytes with a unit. perf rounds both up to a power of two.
fn pages(text: &str) -> Option<usize> {
    let digits = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let unit = match text[digits.len()..].to_ascii_uppercase().as_str() {
        "" => 4096,
        "B" => 1,
        "K" | "KB" | "KIB" => 1 << 10,
        "M" | "MB" | "MIB" => 1 << 20,
        "G" | "GB" | "GIB" => 1 << 30,
        _ => return None,
    };
    let pages = digits.trim().parse::<u64>().ok()?.checked_mul(unit)?.div_ceil(4096);
    (1..=MAX_RING_PAGES).contains(&pages).then(|| pages.next_power_of_two() as usize)
}

/// The bytes of stack to copy, which only `dwarf` asks for.
fn call_graph(text: &str) -> Option<Option<u32>> {
    let text = text.to_ascii_lowercase();
    match text.split_once(',').map(|(mode, size)| (mode.trim(), size.trim())) {
        None if text == "fp" => Some(None),
        None if text == "dwarf" => Some(Some(DEFAULT_STACK_BYTES)),
        Some(("dwarf", size)) => {
            let size: u32 = size.parse().ok().filter(|size| (1..=MAX_STACK_BYTES).contains(size))?;
            Some(Some(size.next_multiple_of(8)))
        }
        _ => None,
    }
}

fn registers(given: &Given) -> Result<u64, ParseError> {
    given.read("registers out of AX, BX, CX, DX, SI, DI, BP, SP, IP, FLAGS, CS, SS and R8 to R15", |text| {
        if text.is_empty() {
            return Some(ALL_REGISTERS);
        }
        text.split(',').map(str::trim).try_fold(0, |mask, name| {
            let bit =
                REGISTERS.iter().position(|known| !name.is_empty() && known.eq_ignore_ascii_case(name))?;
            Some(mask | 1 << bit)
        })
    })
}

fn sort_keys(text: &str) -> Option<Vec<SortKey>> {
    let key = |name: &str| match name.trim().to_ascii_lowercase().as_str() {
        "comm" => Some(SortKey::Comm),
        "pid" | "tid" => Some(SortKey::Pid),
        "cpu" => Some(SortKey::Cpu),
        "dso" => Some(SortKey::Dso),
        "sym" | "symbol" => Some(SortKey::Symbol),
        _ => None,
    };
    text.split(',').map(key).collect()
}
