//! Command lines. Parsing needs no machine, so the host does it too: to refuse a bad line before
//! it boots, and to learn which files go in and which come back.

mod memory;
mod metric;
mod micro;
mod options;
mod refused;
mod region;
mod scan;
mod selftest;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod tune;
mod values;

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::Write;

pub(crate) use metric::Metrics;
pub(crate) use micro::Aggregate;
pub use micro::{Micro, Snippet};
pub(crate) use options::{Filter, Split, Target};
pub use options::{Format, Record, Report, SortKey, Stat, Trace};
pub(crate) use region::{Channel, Region};
pub(crate) use scan::suggestion;
pub use scan::{Given, ParseError, Scanned};
pub use selftest::SelftestReport;
pub use table::{COMMANDS, CommandSpec, OptionSpec, Value};
pub(crate) use values::ALL_REGISTERS;

use crate::Exit;
use crate::machine::Topic;

pub(crate) const TOPICS: [(&str, Topic); 5] = [
    ("machine", Topic::Machine),
    ("pmu", Topic::Pmu),
    ("memory", Topic::Memory),
    ("stacks", Topic::Stacks),
    ("interrupts", Topic::Interrupts),
];

/// The commands that need the host's files, and that the host parses by itself.
const HOST_COMMANDS: &[&str] = &["diff", "script", "annotate", "evlist", "archive"];

/// A parsed command line.
#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    /// `stat`.
    Stat(Stat),
    /// `record`.
    Record(Record),
    /// `report`. The host can run it with [`report`](crate::report()).
    Report(Report),
    /// `trace`.
    Trace(Trace),
    /// `list`, with its patterns.
    List(Vec<String>),
    /// `info`, with its topic.
    Info(Option<Topic>),
    /// `selftest`.
    Selftest {
        /// The tests to run; none means all.
        names: Vec<String>,
        /// Only name them.
        list: bool,
    },
    /// `run`, with the program and its arguments.
    Run(Vec<String>),
    /// `ls`, with its paths.
    Ls(Vec<String>),
    /// `help`, or any command with `--help`. The host can print it with [`help`].
    Help(Option<&'static str>),
    /// `reboot`.
    Reboot,
    /// `poweroff`.
    Poweroff,
}

/// A parsed command line, of this release's commands or a later one's.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant)]
pub enum AnyCommand {
    /// One of those that [`Command`] has, to which none can be added.
    Basic(Command),
    /// `micro`.
    Micro(Micro),
    /// `tune`.
    Tune(tune::Tune),
    /// `selftest -o FILE`.
    SelftestReport(SelftestReport),
    /// `reboot` or `poweroff` with `--force`, as what it leaves for its caller to do.
    Forced(Exit),
}

impl AnyCommand {
    /// Like [`Command::parse`].
    ///
    /// # Errors
    /// The command, an option or a value is wrong.
    pub fn parse(words: &[impl AsRef<str>]) -> Result<Self, ParseError> {
        let words: Vec<String> = words.iter().map(|word| word.as_ref().into()).collect();
        let first = command_index(&words);
        let spec = words.get(first).and_then(|_| find_command(&words, first).ok());
        if let Some(spec) = spec.filter(|spec| spec.name == "selftest")
            && let scanned = spec.scan(&words, first + 1)?
            && !scanned.wants_help
            && let Some(report) = SelftestReport::parse(&scanned, &words)?
        {
            return Ok(Self::SelftestReport(report));
        }
        let Some(spec) = spec.filter(|spec| matches!(spec.name, "micro" | "tune")) else {
            let is_forced = || {
                spec.and_then(|spec| spec.scan(&words, first + 1).ok())
                    .is_some_and(|it| it.find("force").is_some())
            };
            return Ok(match Command::parse(&words)? {
                Command::Reboot if is_forced() => Self::Forced(Exit::Reboot),
                Command::Poweroff if is_forced() => Self::Forced(Exit::Poweroff),
                command => Self::Basic(command),
            });
        };
        let scanned = spec.scan(&words, first + 1)?;
        let fail = |at, cause| Err(ParseError::new(&words, at, cause));
        match scanned.operands.first() {
            _ if scanned.wants_help => Ok(Self::Basic(Command::Help(Some(spec.name)))),
            _ if spec.name == "tune" => tune::Tune::parse(&words, scanned.operands).map(Self::Tune),
            Some(&extra) => fail(extra, "micro does not take this word; give code in quotes, after -asm"),
            None if scanned.find("asm").or(scanned.find("code")).is_none() => {
                fail(first, "micro needs -asm or -code")
            }
            None => Micro::parse(&scanned).map(Self::Micro),
        }
    }
}

/// A leading `perf` is skipped.
fn command_index(words: &[String]) -> usize {
    words.first().is_some_and(|word| word.eq_ignore_ascii_case("perf")).into()
}

impl Command {
    /// Parses a command's words. A leading `perf` is skipped, and no words at all mean `help`.
    ///
    /// # Errors
    /// The command, an option or a value is wrong. Events are checked later, by the machine.
    pub fn parse(words: &[impl AsRef<str>]) -> Result<Self, ParseError> {
        let words: Vec<String> = words.iter().map(|word| word.as_ref().into()).collect();
        let first = command_index(&words);
        if words.get(first).is_none_or(|word| word == "-h" || word == "--help") {
            return Ok(Self::Help(None));
        }
        let spec = find_command(&words, first)?;
        if matches!(spec.name, "mem" | "c2c") {
            return Self::parse(&memory::spelled_out(spec, &words, first)?);
        }
        let scanned = spec.scan(&words, first + 1)?;
        if scanned.wants_help {
            return Ok(Self::Help(Some(spec.name)));
        }
        let most =
            if spec.operands.contains("...") { usize::MAX } else { usize::from(!spec.operands.is_empty()) };
        if let Some(&extra) = scanned.operands.get(most) {
            let hint = if spec.name == "report" { "; name the profile with -i" } else { "" };
            return Err(ParseError::new(
                &words,
                extra,
                format!("{} does not take this word{hint}", spec.name),
            ));
        }
        let operand = scanned.operands.first().copied();
        let operands: Vec<String> = scanned.operands.iter().map(|&at| words[at].clone()).collect();
        let lacks = |what: &str| ParseError::new(&words, first, format!("{} needs {what}", spec.name));
        Ok(match spec.name {
            "stat" => Self::Stat(Stat::parse(&scanned, operands)?),
            "record" => Self::Record(Record::parse(&scanned, operands, &words[first..])?),
            "report" => Self::Report(Report::parse(&scanned)?.without_source_lines(&scanned)?),
            "trace" if scanned.find("event").is_none() => {
                return Err(lacks("-e with the tracepoints to print; `list tracepoint` names them"));
            }
            "trace" => Self::Trace(Trace::parse(&scanned, operands)?),
            "list" => Self::List(operands),
            "info" => Self::Info(operand.map(|at| find_topic(&words, at)).transpose()?),
            "selftest" if scanned.find("output").is_some() => {
                return Err(lacks("`AnyCommand::parse` for -o"));
            }
            "selftest" => Self::Selftest { names: operands, list: scanned.find("list").is_some() },
            "run" if operands.is_empty() => return Err(lacks("a program")),
            "run" => Self::Run(operands),
            "ls" => Self::Ls(operands),
            "micro" | "tune" => return Err(lacks("`AnyCommand::parse`")),
            "reboot" => Self::Reboot,
            "poweroff" => Self::Poweroff,
            _ => Self::Help(operand.map(|at| find_command(&words, at)).transpose()?.map(|spec| spec.name)),
        })
    }

    fn target(&self) -> Option<&Target> {
        match self {
            Self::Stat(Stat { target, .. })
            | Self::Record(Record { target, .. })
            | Self::Trace(Trace { target, .. }) => Some(target),
            _ => None,
        }
    }

    /// The program and its arguments, which are always the last words of the line. May be empty.
    pub fn program(&self) -> &[String] {
        match self {
            Self::Run(program) => program,
            _ => self.target().map_or(&[], |target| &target.program),
        }
    }

    /// The names and globs of `--inside`.
    pub fn inside(&self) -> &[String] {
        self.target().map_or(&[], |target| &target.region.inside)
    }

    /// The names that its breakpoints are set on.
    pub fn symbols(&self) -> impl Iterator<Item = &str> {
        self.target().into_iter().flat_map(|target| &target.events).flat_map(|list| events::symbols(list))
    }

    /// Whether it may read the metrics of `--event-data`.
    pub fn reads_metrics(&self) -> bool {
        matches!(self, Self::List(_)) || matches!(self, Self::Stat(stat) if !stat.metrics.is_empty())
    }

    /// The FIFO that `--control` reads commands from, as it was typed.
    pub fn control_fifo(&self) -> Option<&str> {
        if let Channel::Fifo(path) = self.target()?.region.control.first()? { Some(path) } else { None }
    }

    /// The file that the command itself reads, as it was typed.
    pub fn input(&self) -> Option<&str> {
        match self {
            Self::Stat(stat) => stat.baseline.as_deref(),
            Self::Report(report) => Some(&report.input),
            _ => None,
        }
    }

    /// The file that the command itself writes, as it will be given to [`Io::create`](crate::Io::create).
    pub fn output(&self) -> Option<&str> {
        match self {
            Self::Report(report) => report.flamegraph.as_deref(),
            _ => self.target()?.output.as_deref(),
        }
    }

    /// That file, and any others that it writes.
    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        let others = if let Self::Stat(stat) = self { [&stat.markdown, &stat.profile] } else { [&None; 2] };
        self.output().into_iter().chain(others.into_iter().flatten().map(String::as_str))
    }
}

fn find_command(words: &[String], at: usize) -> Result<&'static CommandSpec, ParseError> {
    let name = words[at].to_ascii_lowercase();
    COMMANDS.iter().find(|spec| spec.name == name).ok_or_else(|| {
        if HOST_COMMANDS.contains(&&*name) {
            return ParseError::new(
                words,
                at,
                format!("`{name}` runs only on the host, as `bareperf {name}`"),
            );
        }
        let names = COMMANDS.iter().map(|spec| spec.name);
        let hint = suggestion(&name, names, "", "`help` lists the commands, and `run` starts a program");
        ParseError::new(words, at, format!("there is no command `{}`; {hint}", words[at]))
    })
}

fn find_topic(words: &[String], at: usize) -> Result<Topic, ParseError> {
    let found = TOPICS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&words[at]));
    found.map(|&(_, topic)| topic).ok_or_else(|| {
        ParseError::new(words, at, format!("info knows {}", TOPICS.map(|(name, _)| name).join(", ")))
    })
}

/// The text of `help`, or of `help COMMAND`.
pub fn help(command: Option<&str>) -> String {
    let mut text = String::new();
    let Some(spec) = COMMANDS.iter().find(|spec| Some(spec.name) == command) else {
        text.push_str("Commands:\n");
        for spec in COMMANDS {
            let _ = writeln!(text, "  {:10}{}", spec.name, spec.summary);
        }
        text.push_str("At the prompt and in scripts, `&` after a command runs it in the background. Also:\n");
        text.push_str("  jobs      list the background commands\n  wait      wait until they have ended\n");
        text.push_str("  exit      leave the prompt\n");
        return text + "\nTry `stat -- triad`, or `help stat` for its options.\n";
    };
    spec.help()
}

impl CommandSpec {
    /// Splits `words`, from index `first` on, into this command's options and operands.
    ///
    /// # Errors
    /// An option is unknown or refused, or lacks its value.
    pub fn scan<'a>(&self, words: &'a [String], first: usize) -> Result<Scanned<'a>, ParseError> {
        scan::scan(self, words, first)
    }

    /// Its usage and options.
    pub fn help(&self) -> String {
        let mut text = String::new();
        let options = if self.options.is_empty() { "" } else { " [OPTION...]" };
        let usage = format!("{}{options} {}", self.name, self.operands);
        let _ = writeln!(text, "Usage: {}\n  {}", usage.trim_end(), self.summary);
        if !self.options.is_empty() {
            text.push('\n');
        }
        for option in self.options {
            let short = option.short.map(|letter| format!("-{letter},")).unwrap_or_default();
            let long = match option.value {
                Value::None => option.long.into(),
                Value::Required(name) => format!("{} {name}", option.long),
                Value::Optional(name) => format!("{}[={name}]", option.long),
            };
            let _ = writeln!(text, "  {short:4}--{long:22} {}", option.help);
        }
        text
    }
}
