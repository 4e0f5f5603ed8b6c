//! Screen, keyboard and USB storage of a real PC.

#![no_std]
