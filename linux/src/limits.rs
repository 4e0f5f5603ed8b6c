//! Every fixed limit on programs. The manual lists the same figures.

/// Threads and unreaped processes in one run.
pub const THREADS: usize = 1024;
/// Runs at one time.
pub const RUNS: u32 = 60;
/// Open descriptors in one process, as it starts and at most.
pub const DESCRIPTORS: (u64, u64) = (1024, 16_384);
/// The main thread's stack in bytes, as it starts and at most.
pub const STACK: (u64, u64) = (8 << 20, 1 << 30);
/// Mappings in one process.
pub const MAPPINGS: usize = 65_530;
/// The bytes of all arguments and environment strings, with their pointers.
pub const ARGUMENTS: usize = 2 << 20;
/// The bytes of a path, with its terminator.
pub const PATH: usize = 4096;
/// The bytes of one component of a path.
pub const NAME: usize = 255;
/// Symbolic links followed in one path.
pub const LINKS: usize = 40;
/// Scripts that name another script as their interpreter.
pub const SCRIPTS: usize = 4;
/// The length of a file.
pub const FILE: u64 = 1 << 40;
/// The bytes that a pipe holds.
pub const PIPE: usize = 64 << 10;
/// Signals queued for one thread or process.
pub const SIGNALS: usize = 1024;
/// Interval timers in one process.
pub const TIMERS: usize = 64;
/// The bytes of one argument or environment string, with its terminator.
pub const ARGUMENT: usize = 128 << 10;
