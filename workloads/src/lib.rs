//! What the built-in workloads share: start-up, arguments, output and memory.
//!
//! A workload has known answers, so the loop that matters in each is written in assembly and no
//! compiler can change its counts. Every such function builds a frame, so that call chains work.
//!
//! Built for `x86_64-unknown-none`, a workload is a static Linux executable of a few kilobytes with no
//! C library, which runs both in bareperf and on Linux. Built for the host, the same source starts
//! through `std`, which is how this crate's tests run it.

#![no_std]
#![allow(unsafe_code)]

mod arguments;
pub mod system;

pub use arguments::{Arguments, Failure};

/// Steps Marsaglia's xorshift generator. Workloads seed it with [`SEED`], so every run is the same.
pub fn xorshift(state: &mut u64) -> u64 {
    *state ^= *state << 13;
    *state ^= *state >> 7;
    *state ^= *state << 17;
    *state
}

/// Where every workload's random sequence starts.
pub const SEED: u64 = 0x9E37_79B9_7F4A_7C15;

/// Prints a line on standard output, with one system call.
#[macro_export]
macro_rules! say {
    ($($text:tt)*) => { $crate::system::print_line(1, format_args!($($text)*)) };
}

/// Makes `$run: fn(Arguments) -> Result<(), Failure>` the program. `$usage` is shown for bad arguments.
#[macro_export]
macro_rules! program {
    ($run:path, $usage:expr) => {
        #[cfg(target_os = "none")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        extern "C" fn _start() -> ! {
            core::arch::naked_asm!("xor ebp, ebp", "mov rdi, [rsp]", "lea rsi, [rsp + 8]", "call main")
        }

        #[cfg(not(target_os = "none"))]
        extern crate std;

        #[unsafe(no_mangle)]
        extern "C" fn main(count: i32, words: *const *const u8) -> i32 {
            // SAFETY: these are the process's own `argc` and `argv`.
            let arguments = unsafe { $crate::Arguments::new(count as usize, words) };
            $crate::finish($run(arguments), $usage)
        }
    };
}

/// Reports the outcome and exits: 0 for success, 2 for bad arguments, 1 for anything else.
pub fn finish(outcome: Result<(), Failure>, usage: &str) -> ! {
    let Err(failure) = outcome else { system::exit(0) };
    system::print_line(2, format_args!("{failure}"));
    if let Failure::NoMemory { .. } = failure {
        system::exit(1)
    }
    system::print_line(2, format_args!("usage: {usage}"));
    system::exit(2)
}

#[cfg(target_os = "none")]
#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    system::print_line(2, format_args!("{}", info.message()));
    system::exit(101)
}
