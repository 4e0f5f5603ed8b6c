//! The measuring commands and their output.

#![no_std]
