//! The PMU model as a QEMU plugin.
