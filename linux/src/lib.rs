//! As much of Linux as ordinary programs need.

#![no_std]

extern crate alloc;

pub mod kernel;
mod regs;
mod stream;

use alloc::{string::String, sync::Arc, vec::Vec};
use core::task::{Poll, Waker};

use kernel::{CpuSet, Current, Kernel};
pub use regs::Regs;
pub use stream::{Closed, Stream};

/// What the kernel does with a thread next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Next {
    /// Go back to ring 3 from a system call that changed only `rax`: `sysret` will do.
    Return,
    /// Go back to ring 3 with every register as given, which takes `iretq`.
    Restore,
    /// The thread has ended: drop its [`Thread`] and never return to ring 3.
    Exit,
}

/// The Linux side of one thread. The kernel owns it and passes it every trap from ring 3, with interrupts
/// on and on the thread's own stack.
pub struct Thread(());

impl Thread {
    /// Runs the system call in `regs`, whose number is still in `rax`.
    #[inline]
    pub fn syscall(&mut self, _regs: &mut Regs, _current: &mut impl Current) -> Next {
        Next::Exit
    }

    /// Handles exception `vector`. For a page fault `address` is CR2.
    pub fn exception(
        &mut self,
        _regs: &mut Regs,
        _current: &mut dyn Current,
        _vector: u8,
        _error_code: u64,
        _address: u64,
    ) -> Next {
        Next::Exit
    }

    /// Does what a kick asked for. The kernel clears its note of the kick first, and looks again afterwards.
    pub fn resume(&mut self, _regs: &mut Regs, _current: &mut dyn Current) -> Next {
        Next::Exit
    }
}

/// The file tree and the programs that run in it.
pub struct Linux(());

/// What to run.
pub struct Command<'a> {
    /// The program and its arguments. A name without a slash is looked for in the environment's `PATH`.
    pub arguments: &'a [&'a [u8]],
    /// `NAME=value` strings.
    pub environment: &'a [&'a [u8]],
    /// The working directory, which is made if it is missing.
    pub directory: &'a [u8],
    /// Standard input, output and error.
    pub streams: [Arc<dyn Stream>; 3],
    /// The CPUs that the program may use.
    pub affinity: CpuSet,
}

/// A file for [`Linux::add_file`].
pub struct NewFile<'a> {
    /// What it holds.
    pub contents: Contents,
    /// Its permission bits.
    pub mode: u32,
    /// The name that MMAP2 records give it, if not its own path.
    pub host_path: Option<&'a [u8]>,
}

/// A file's bytes. Neither form is copied.
pub enum Contents {
    /// Part of the boot bundle.
    Static(&'static [u8]),
    /// Received later.
    Owned(Vec<u8>),
}

/// One entry of the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its last component.
    pub name: Vec<u8>,
    /// Its type and permissions, as in `st_mode`.
    pub mode: u32,
    /// Its length in bytes.
    pub size: u64,
}

/// A Linux error number. It displays as `strerror` would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub u16);

/// Why a program could not be started. It displays as a whole message.
#[derive(Debug)]
pub struct SpawnError(());

impl SpawnError {
    /// 127 if the program was not found and otherwise 126, as in a shell.
    pub fn exit_code(&self) -> u8 {
        126
    }
}

impl Linux {
    /// Makes the tree with `/tmp`, `/dev`, `/proc` and `/sys`.
    pub fn new(_kernel: &'static dyn Kernel) -> Arc<Linux> {
        Arc::new(Linux(()))
    }

    /// Adds or replaces a file, making its directories. Paths here are taken from the root.
    pub fn add_file(&self, _path: &[u8], _file: NewFile<'_>) -> Result<(), Errno> {
        Err(Errno(38))
    }

    /// Makes a directory and its parents.
    pub fn add_directory(&self, _path: &[u8]) -> Result<(), Errno> {
        Err(Errno(38))
    }

    /// Adds or replaces a symbolic link.
    pub fn add_symlink(&self, _path: &[u8], _target: &[u8]) -> Result<(), Errno> {
        Err(Errno(38))
    }

    /// Describes `path`, following links.
    pub fn entry(&self, _path: &[u8]) -> Result<Entry, Errno> {
        Err(Errno(38))
    }

    /// The entries of a directory, by name.
    pub fn list(&self, _path: &[u8]) -> Result<Vec<Entry>, Errno> {
        Err(Errno(38))
    }

    /// Reads from a file at `offset`, and returns fewer bytes than asked only at its end.
    pub fn read_at(&self, _path: &[u8], _offset: u64, _buffer: &mut [u8]) -> Result<usize, Errno> {
        Err(Errno(38))
    }

    /// Writes to a file at `offset`.
    pub fn write_at(&self, _path: &[u8], _offset: u64, _bytes: &[u8]) -> Result<(), Errno> {
        Err(Errno(38))
    }

    /// A whole file, by its path or by the name that MMAP2 records give it. Borrowed where it can be.
    pub fn read(&self, _path: &[u8]) -> Result<alloc::borrow::Cow<'static, [u8]>, Errno> {
        Err(Errno(38))
    }

    /// Loads a program and holds it just before its `exec`, so that events can be opened on it.
    pub fn spawn(self: &Arc<Self>, _command: Command<'_>) -> Result<Program, SpawnError> {
        Err(SpawnError(()))
    }
}

/// A program and all that it starts. Dropping it kills them.
pub struct Program(());

impl Program {
    /// The id of its first process.
    pub fn pid(&self) -> u32 {
        1000
    }

    /// Lets it run.
    pub fn release(&self) {}

    /// Sends a signal to all its processes, as a terminal would.
    pub fn signal(&self, _signal: u8) {}

    /// How it ended, once every one of its threads has. The first process's exit kills the others.
    pub fn poll(&self, _waker: &Waker) -> Poll<Outcome> {
        Poll::Pending
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It exited with this code.
    Exited(u8),
    /// This signal killed it.
    Killed(u8),
}

/// How a run ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The status of the first process.
    pub status: Status,
    /// Nanoseconds from the release to the first process's end.
    pub elapsed: u64,
    /// Nanoseconds that all its threads spent on a CPU.
    pub cpu_time: u64,
    /// Lines for the user: each crash with its signal and cause, a limit that was reached, the missing
    /// system calls.
    pub notes: Vec<String>,
}

impl core::fmt::Display for Errno {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "error {}", self.0)
    }
}

impl core::fmt::Display for SpawnError {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str("cannot run programs")
    }
}
