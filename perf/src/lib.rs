//! A perf event core for kernels.
#![no_std]

extern crate alloc;

pub mod abi;
mod error;
mod info;
pub mod pmu;
mod reading;
pub mod ring;
mod service;
mod token;
pub mod trace;
mod word;

pub use error::{Error, ErrorKind, Result};
pub use info::{ConfigWord, Fidelity, FormatField, NamedEvent, PmuInfo};
pub use reading::{Interval, Reading, Slices};
pub use service::{
    Event, MappedFile, Mapping, Overflowed, Placement, Readiness, Scope, Service, Settings, SignalHandler,
    Statistics, Target, Task, TaskReading,
};
pub use token::{InNmi, IrqsOff, Level, OnCpu};
