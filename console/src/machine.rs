//! What the commands need from the kernel.
//!
//! A [`Machine`] is one kernel thread's view of it. Waiting takes `&mut self`, so the value is also
//! that thread's right to sleep.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::task::Waker;

use crate::io::{Files, Io, IoError};
use crate::micro::bench::{Bench, BenchSetup};
use crate::tune::{Settings, Throttles, Tune};

/// The kernel, as seen by the thread that runs a command. Paths given to it are absolute.
pub trait Machine: Files {
    /// The perf core.
    fn perf(&self) -> &'static dyn perf::Service;
    /// Nanoseconds since boot, on the clock that stamps samples.
    fn now_ns(&self) -> u64;
    /// How that clock follows from the TSC, if it does.
    fn clock_scale(&self) -> Option<perf::ClockScale> {
        None
    }
    /// What its times are.
    fn clock(&self) -> Clock {
        Clock::Real
    }
    /// The time from programs' first reading of a clock to their last, since this was last asked, where that is seen.
    fn take_self_timed_ns(&mut self) -> u64 {
        0
    }
    /// The version of the simulation, if the PMU is virtual.
    fn simulation_version(&self) -> Option<u32> {
        None
    }
    /// The handle that ends this thread's [`park`](Self::park).
    fn waker(&self) -> Waker;
    /// Sleeps until woken, or until `deadline_ns`. May return early.
    fn park(&mut self, deadline_ns: Option<u64>);
    /// Sleeps until `deadline_ns`, but only for as long as other threads want this CPU.
    fn give_way(&mut self, _deadline_ns: u64) {}
    /// This thread's id, as samples carry it.
    fn thread_id(&self) -> Option<u32> {
        None
    }

    /// Prepares `argv` to run, held just before its exec, with the streams, directory and environment of `io`.
    /// `argv[0]` is a path, or a name to look for in `PATH`.
    ///
    /// # Errors
    /// The program is missing or cannot be loaded, or memory is short.
    fn spawn(&mut self, argv: &[String], io: Arc<dyn Io>) -> Result<Box<dyn Process>, SpawnError>;

    /// Like [`spawn`](Self::spawn), with wishes that a machine may ignore.
    ///
    /// # Errors
    /// As for `spawn`.
    fn launch(
        &mut self,
        argv: &[String],
        io: Arc<dyn Io>,
        _how: Launch,
    ) -> Result<Box<dyn Process>, SpawnError> {
        self.spawn(argv, io)
    }

    /// The entries of a folder, or the one entry that `path` names if it is a file.
    ///
    /// # Errors
    /// There is no such path.
    fn list(&self, path: &str) -> Result<Vec<Entry>, IoError>;

    /// Opens a named pipe for programs to talk to this command through, and makes it if need be.
    ///
    /// # Errors
    /// Something else has that name, or the machine has no pipes.
    fn fifo(&mut self, _path: &str) -> Result<Box<dyn Fifo>, IoError> {
        Err(IoError::Other("this machine has no named pipes".into()))
    }

    /// Gives `each` the process id, thread id and name of every thread, and with one thread of each
    /// process its mappings. A system-wide profile needs them for what began before it.
    fn describe_tasks(&self, _each: &mut EachTask) {}

    /// Calls `work` with an empty bench, on that bench's CPU.
    ///
    /// # Errors
    /// Memory is short, or the machine has no bench.
    fn with_bench(
        &mut self,
        _setup: BenchSetup,
        _work: &mut dyn FnMut(&mut dyn Bench),
    ) -> Result<(), IoError> {
        Err(IoError::Other("this machine cannot run bare code".into()))
    }

    /// Empties every CPU's caches and branch predictors, as far as the hardware can.
    fn flush_caches(&mut self) {}

    /// Changes the settings of `tune`, in the order of [`Tune`]'s fields.
    ///
    /// # Errors
    /// The machine cannot make one. Those before it have been made.
    fn tune(&mut self, _wishes: &Tune) -> Result<(), IoError> {
        Err(IoError::Other("this machine has nothing to tune".into()))
    }
    /// Those in force.
    fn settings(&self) -> Settings {
        Settings::default()
    }
    /// Adds what this CPU has logged to the machine's totals, and returns them. With `everywhere` it interrupts the
    /// other CPUs for theirs.
    fn throttles(&mut self, _everywhere: bool) -> Throttles {
        Throttles::default()
    }
    /// Its NUMA nodes, if it has several.
    fn nodes(&self) -> Vec<Node> {
        Vec::new()
    }

    /// What does not change while the machine is up.
    fn facts(&self) -> Facts;
    /// The rows of `info TOPIC`, as label and text. Rows labelled `warning` are shown last.
    fn info(&mut self, topic: Topic) -> Vec<(String, String)>;
    /// The number of a CPU's socket, and of its core in that socket.
    fn socket_and_core(&self, _cpu: usize) -> Option<(u32, u32)> {
        None
    }
    /// The running totals of one CPU. May interrupt that CPU.
    fn activity(&mut self, cpu: usize) -> Activity;

    /// The name of every self-test, in order, and whether a plain `selftest` runs it.
    fn selftests(&self) -> Vec<(&'static str, bool)>;
    /// Runs one self-test. It tells what happened at each step, one line a step, in `steps`.
    fn selftest(&mut self, name: &str, steps: &mut String) -> Verdict;
}

/// What a machine's times are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clock {
    /// Those of a processor.
    Real,
    /// A nanosecond for each instruction.
    Instructions,
    /// What an emulator took.
    Emulator,
}

impl Clock {
    pub(crate) fn caveat(self) -> Option<&'static str> {
        match self {
            Self::Real => None,
            Self::Instructions => Some("1 ns for each instruction"),
            Self::Emulator => Some("QEMU's own time"),
        }
    }
}

/// How a command wants its program run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// On a hybrid machine: give it efficiency cores first, not performance cores.
    pub efficiency_core: bool,
    /// Keep [`Process::ring_times`], although that slows its system calls.
    pub ring_times: bool,
}

/// What [`Machine::describe_tasks`] calls.
pub type EachTask<'a> = dyn FnMut(u32, u32, &[u8], &[perf::MappedFile]) + 'a;

/// A program, with the threads and processes that it starts. Dropping it kills what is left of them.
pub trait Process {
    /// Its first thread.
    fn task(&self) -> perf::Task;
    /// The CPU on which it will start.
    fn cpu(&self) -> usize;
    /// How many threads it has had, in all its processes.
    fn threads(&self) -> u64 {
        1
    }
    /// The nanoseconds that its threads have run in ring 3 and in the kernel, if those are kept. They are whole
    /// only once it has ended.
    fn ring_times(&self) -> Option<[u64; 2]> {
        None
    }
    /// How far its clock `id` is ahead of the perf core's, if it has one of its own. Asking starts its clocks, so
    /// this comes just before its release.
    fn clock_lead(&mut self, _id: i32) -> Option<i64> {
        None
    }
    /// Before its release: gives it a pipe from this command as descriptor `fd`, if it can have that.
    fn pipe(&mut self, _fd: u32) -> Option<Box<dyn Fifo>> {
        None
    }
    /// Before its release: has it measured only inside some functions, if the machine can do that.
    fn follow(&mut self, _follow: Follow) -> Option<Following> {
        None
    }
    /// Before its release: has `observer` told of the code that it maps. Returns whether the machine can do that.
    fn observe_code(&mut self, _observer: CodeObserver) -> bool {
        false
    }
    /// Lets it exec.
    fn release(&mut self);
    /// Sends a Linux signal to it and to its descendants, as a terminal does.
    fn signal(&mut self, signal: u8);
    /// How it ended, given once, after its last thread has left its events. Until then this
    /// returns `None`, and `waker` is woken at the end.
    fn poll_end(&mut self, waker: &Waker) -> Option<Outcome>;
}

/// Is called for each thread of a process that has mapped code from a file, and with no code for one that has begun a
/// new program.
pub type CodeObserver = Box<dyn Fn(&perf::Task, Option<&link::places::MappedCode>) + Send + Sync>;

/// A pipe that never ends, and is never waited for.
pub trait Fifo {
    /// Takes what has been written. If that is nothing, `waker` is woken when there is more.
    fn read(&self, buffer: &mut [u8], waker: &Waker) -> usize;
    /// Writes a few bytes, unless the pipe is full.
    fn write(&self, bytes: &[u8]);
}

/// Which functions to follow, and what to measure in them. Events are given by their ids, in ascending order.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Follow {
    /// Where the functions are.
    pub files: Vec<link::functions::File>,
    /// How many there are.
    pub functions: usize,
    /// The events to switch on in a thread while it is inside any.
    pub switched: Vec<u64>,
    /// The events to keep each function's totals of.
    pub read: Vec<u64>,
    /// Whether later threads and processes count too.
    pub inherit: bool,
}

/// To be called when the program has ended.
pub type Following = Box<dyn FnOnce() -> Vec<Followed>>;

/// What became of a function.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Followed {
    /// How often it was entered.
    pub calls: u64,
    /// The totals inside it of the events that were to be read.
    pub readings: Vec<perf::Reading>,
    /// Why those cannot be trusted, if they cannot.
    pub lost: Option<&'static str>,
}

/// Why a program could not be started.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SpawnError {
    /// The whole message.
    pub message: String,
    /// 127 if there is no such program, and otherwise 126.
    pub status: u8,
}

/// How a program ended.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Outcome {
    /// Its exit code, if no signal ended it.
    pub code: u8,
    /// The signal that ended it.
    pub signal: Option<u8>,
    /// Lines for the user: each crash with its signal and cause, a limit that was reached, the
    /// system calls that are missing.
    pub notes: Vec<String>,
    /// Nanoseconds from its release to its end.
    pub elapsed_ns: u64,
    /// Interrupts, NMIs aside, that arrived while one of its threads was running.
    pub interrupts: u64,
}

/// A file or folder, for `ls`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// Its name within its folder.
    pub name: String,
    /// Its size in bytes, or `None` for a folder.
    pub size: Option<u64>,
}

/// What a result file says of the machine that made it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Facts {
    /// The PMU, in words that differ whenever counts cannot be compared: `icelake (virtual)`,
    /// `Meteor Lake (hardware)`, `none`.
    pub pmu: String,
    /// Why there is no PMU, and what to do about it.
    pub no_pmu_reason: Option<String>,
    /// The CPU's brand string.
    pub cpu_brand: String,
    /// Vendor, family, model and stepping, as perf writes them: `GenuineIntel,6,106,0`.
    pub cpuid: String,
    /// How many CPUs run. They are numbered from 0.
    pub cpus: usize,
    /// The TSC's rate.
    pub tsc_hz: u64,
    /// Usable memory.
    pub memory_bytes: u64,
    /// The kernel's own code.
    pub kernel: KernelImage,
}

impl Facts {
    /// Whether the processor is AMD's, which Intel's lists of events and metrics do not fit.
    pub(crate) fn is_amd(&self) -> bool {
        self.cpuid.starts_with("AuthenticAMD,")
    }
}

/// A NUMA node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Node {
    /// Its CPUs, in order.
    pub cpus: Vec<usize>,
    /// Its physical addresses.
    pub memory: Vec<Range<u64>>,
}

/// Where the kernel's code is, in memory and on the host.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KernelImage {
    /// The addresses of its `.text` section, which holds all of its code.
    pub text: Range<u64>,
    /// The absolute path, on the host, of its ELF file with symbols. Profiles name that file.
    pub host_path: Option<String>,
    /// Its GNU build id. May be empty.
    pub build_id: Vec<u8>,
}

/// Running totals of one CPU, of which `stat` shows the growth.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Activity {
    /// Interrupts taken, NMIs aside.
    pub interrupts: u64,
    /// `MSR_SMI_COUNT`, where it exists.
    pub smis: Option<u64>,
    /// `IA32_APERF` and `IA32_MPERF`, where they exist.
    pub aperf_and_mperf: Option<(u64, u64)>,
}

/// What `info` can describe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    /// CPUs, clock, firmware, hypervisor and devices.
    Machine,
    /// Counters, PEBS, and what a hypervisor withholds.
    Pmu,
    /// Free and used memory.
    Memory,
    /// Each stack's high-water mark.
    Stacks,
    /// Interrupts, NMIs, unclaimed NMIs and dropped recursion.
    Interrupts,
}

/// The result of a self-test.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    /// It passed; the text is a few words on what was seen, and may be empty.
    Passed(String),
    /// It failed, for this reason.
    Failed(String),
    /// The machine lacks this, which the test needs.
    Skipped(String),
}
