//! The protocol between a bareperf machine and its host.

#![no_std]
