//! A driver for Intel's core PMU and PEBS.

#![no_std]

mod hardware;

pub use hardware::{Cpuid, GeneralProtection, Hardware};
