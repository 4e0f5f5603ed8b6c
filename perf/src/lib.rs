//! A perf event core for kernels: what Linux's `perf_event_open` provides, with Linux's ABI at the edges,
//! and with no knowledge of any register. It needs only `core` and `alloc`.
//!
//! | To | See |
//! |---|---|
//! | put it in a kernel | [`Platform`], [`Perf`] and the [`hooks`] |
//! | write a PMU driver | [`pmu`], and the `sim` feature for testing one on a host |
//! | open and read events | [`Service`], [`Event`] and [`abi`] |
//! | add tracepoints | [`mod@trace`] |
//!
//! # Rules that the structure keeps
//!
//! 1. **Plan, then commit.** Every change hands the driver a whole new set of events. No path has a hook
//!    of its own for draining buffered samples, so none can forget one.
//! 2. **Time is derived.** An event's times are computed from its context's clock, by one function. An
//!    event that waits for a counter has no copy to go stale.
//! 3. **A reservation cannot move.** It borrows the token that sleeping needs, and remembers its ring.
//! 4. **Context is a type.** An NMI gets a token that opens one hook. That hook never waits, allocates or
//!    re-enters the driver. Each CPU owns its PMU and its rings, and other CPUs send it messages.
//! 5. **There is no tick.** The timer is set only while something must rotate, resume or be sampled.
//!
//! # Embedding
//!
//! ```
#![doc = include_str!("../examples/embed.rs")]
//! ```
#![no_std]

extern crate alloc;
#[cfg(any(test, feature = "sim"))]
extern crate std;

pub mod abi;
mod context;
mod cpu;
mod error;
mod event;
mod fit;
mod handle;
pub mod hooks;
mod info;
mod link;
mod mapping;
mod notify;
mod output;
mod overflow;
mod page;
mod perf;
mod platform;
pub mod pmu;
mod program;
mod reading;
pub mod ring;
mod rotation;
mod sample;
mod schedule;
mod service;
#[cfg(feature = "sim")]
pub mod sim;
mod software;
mod stopwatch;
mod task;
mod token;
pub mod trace;
mod validate;
mod visit;
mod word;

pub use cpu::Cpu;
pub use error::{Error, ErrorKind, Result};
pub use info::{ConfigWord, Fidelity, FormatField, NamedEvent, PmuInfo};
pub use perf::Perf;
pub use platform::{ClockScale, Platform};
pub use reading::{Interval, Reading, Slices};
pub use service::{
    Event, MappedFile, Mapping, Overflowed, Placement, Readiness, Scope, Service, Settings, SignalHandler,
    Statistics, Target, Task, TaskReading,
};
pub use token::{InNmi, IrqsOff, Level, OnCpu};
