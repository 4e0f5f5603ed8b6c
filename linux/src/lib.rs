//! As much of Linux as ordinary programs need.

#![no_std]
