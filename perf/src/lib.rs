//! A perf event core for kernels.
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
