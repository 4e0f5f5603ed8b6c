//! The memory of [`link::inbox`].

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::process::Command;

use link::inbox::{MAGIC, SIZE};
use rustix::process::{Resource, getrlimit};

use super::process::{shared_memory, unnamed_file};

/// Gives the machine an inbox, unless `ulimit -f` forbids a file of that size. The input then goes in messages.
pub fn attach(qemu: &mut Command) -> io::Result<Option<File>> {
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < SIZE as u64) {
        return Ok(None);
    }
    let memory = unnamed_file("inbox")?;
    memory.set_len(SIZE as u64)?;
    memory.write_all_at(&MAGIC.to_le_bytes(), 0)?;
    qemu.args(shared_memory("inbox", &memory)?);
    Ok(Some(memory))
}
