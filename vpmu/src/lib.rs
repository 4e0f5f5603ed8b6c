//! A register-level model of Intel's core PMU.
