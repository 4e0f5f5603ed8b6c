//! Keeps a result from replacing a file that its command reads.

use alloc::{format, string::String};

use crate::command::Command;
use crate::error::Error;
use crate::io::Files;
use crate::job::Job;

/// `path` as seen from the absolute `directory`.
pub fn absolute_path(directory: &str, path: &str) -> String {
    if path.starts_with('/') { path.into() } else { format!("{}/{path}", directory.trim_end_matches('/')) }
}

/// An absolute path without `.`, `..`, or doubled or trailing slashes. The root is empty.
pub fn plain_path(path: &str) -> String {
    path.split('/').fold(String::new(), |plain, name| match name {
        "" | "." => plain,
        ".." => plain.rsplit_once('/').map_or("", |(parent, _)| parent).into(),
        name => plain + "/" + name,
    })
}

/// Refuses a command whose output is its own input, its program, or a file that an argument names.
pub(crate) fn protect(job: &Job, command: &Command) -> Result<(), Error> {
    command.outputs().try_for_each(|output| protect_from(job, command, output))
}

fn protect_from(job: &Job, command: &Command, output: &str) -> Result<(), Error> {
    let program = command.program().first().map(String::as_str).filter(|program| program.contains('/'));
    let arguments = command
        .program()
        .iter()
        .skip(1)
        .flat_map(|word| [&**word].into_iter().chain(word.split_once('=').map(|(_, value)| value)));
    protect_files(job, command.input().into_iter().chain(program).chain(arguments), Some(output))
}

/// Refuses an output that is one of `inputs`.
pub(crate) fn protect_files<'a>(
    job: &Job,
    mut inputs: impl Iterator<Item = &'a str>,
    output: Option<&str>,
) -> Result<(), Error> {
    let Some(output) = output else { return Ok(()) };
    let target = plain_path(&job.absolute(output));
    if inputs.any(|input| plain_path(&job.absolute(input)) == target) && job.open(output).is_ok() {
        return Err(Error::OwnInput(output.into()));
    }
    Ok(())
}
