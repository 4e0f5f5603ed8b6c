//! A driver for Intel's core PMU and PEBS.

#![no_std]
