//! A perf event core for kernels: scheduling, multiplexing, rings and tracepoints.

#![no_std]
