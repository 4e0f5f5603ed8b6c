//! What can be wrong with a list of events, and how it is shown.

use alloc::{format, string::String, vec::Vec};
use core::fmt;

/// A problem, and the slice of the text at which it starts.
pub(crate) type Fault<'a> = (&'a str, Problem);

/// The cause of an [`Error`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    /// Something else had to come here.
    #[error("expected {0}")]
    Expected(&'static str),
    /// No event, PMU or term has this name.
    #[error("unknown {what} '{name}'{}", suggest(nearest))]
    Unknown {
        /// What kind of name it is.
        what: &'static str,
        /// As it was typed.
        name: String,
        /// The closest names that exist.
        nearest: Vec<String>,
    },
    /// The letter is not a modifier.
    #[error("'{0}' is not a modifier; those are u k h I G H p P S D W e, and letter case matters")]
    Modifier(char),
    /// The modifier was given already.
    #[error("modifier '{0}' is repeated; only p may be, up to ppp")]
    Repeated(char),
    /// The value is not a number in the term's range.
    #[error("expected a number from {least} to {most} for '{term}'")]
    Range {
        /// The term.
        term: String,
        /// Its lowest value.
        least: u64,
        /// Its highest value.
        most: u64,
    },
    /// It is valid for perf, but cannot be done here.
    #[error("{0} not supported")]
    Unsupported(&'static str),
    /// The pieces contradict each other.
    #[error("{0}")]
    Conflict(&'static str),
    /// The list is too long.
    #[error("a list can have at most {0} events")]
    TooMany(usize),
}

fn suggest(nearest: &[String]) -> String {
    if nearest.is_empty() { String::new() } else { format!("; did you mean {}?", nearest.join(", ")) }
}

impl Problem {
    pub(crate) fn unknown(what: &'static str, name: &str, names: &[String]) -> Self {
        let nearest = crate::nearest(name, names.iter().map(String::as_str)).into_iter().map(String::from);
        Self::Unknown { what, name: name[..name.floor_char_boundary(80)].into(), nearest: nearest.collect() }
    }
}

/// A list of events that was refused. It displays as several lines that point at the column.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    /// The character at which the problem starts, from 1.
    pub column: usize,
    /// What is wrong there.
    pub problem: Problem,
    text: String,
    lists_fit: bool,
}

impl Error {
    pub(crate) fn new(text: &str, (at, problem): Fault) -> Self {
        let before = text.get(..at.as_ptr().addr().wrapping_sub(text.as_ptr().addr())).unwrap_or(text);
        let text = text.replace(char::is_control, " ");
        Self { column: before.chars().count() + 1, problem, text, lists_fit: true }
    }

    /// The same for another maker's processor, where an unknown event cannot be in Intel's lists.
    #[must_use]
    pub fn without_intels_lists(self) -> Self {
        Self { lists_fit: false, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const WINDOW: usize = 72;
        let length = self.text.chars().count();
        let skipped = (self.column - 1).saturating_sub(WINDOW / 2).min(length.saturating_sub(WINDOW));
        let shown: String = self.text.chars().skip(skipped).take(WINDOW).collect();
        let [open, close] = [skipped > 0, skipped + WINDOW < length].map(|cut| if cut { ".." } else { "" });
        let indent = open.len() + self.column - 1 - skipped;
        // The text has a line of its own, so that whatever the caller prints first cannot shift it.
        writeln!(f, "event syntax error at column {}: {}", self.column, self.problem)?;
        write!(f, "  {open}{shown}{close}\n  {:indent$}^", "")?;
        if let Problem::Unknown { what: "event", .. } = self.problem {
            let lists = if self.lists_fit { ", and `--event-data DIR` adds all of Intel's" } else { "" };
            write!(f, "\n`list` shows this machine's events{lists}.")?;
        }
        Ok(())
    }
}

impl core::error::Error for Error {}
