//! A driver for Intel's core PMU and PEBS, for kernels that use `bareperf-core`.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod config;
mod describe;
mod driver;
mod generation;
mod hardware;
mod memory;
mod names;
mod pebs;
mod plan;
mod probe;
mod registers;
mod state;

pub use config::Config;
pub use driver::Driver;
pub use hardware::{Cpuid, GeneralProtection, Hardware};
pub use names::ListedEvent;
pub use plan::Plan;
pub use probe::{Capabilities, Identity, NoPebs, NoPmu, Pebs};
pub use registers::{Counter, Counters};
pub use state::State;

/// An event as the core hands it over. Here a *counter* is always the hardware's.
type Event = perf::pmu::Counter<Config>;
