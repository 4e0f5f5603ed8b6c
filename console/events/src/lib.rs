//! Event syntax and names, as perf spells them.

#![no_std]
