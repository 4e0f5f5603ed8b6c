//! Linux's perf without Linux.
