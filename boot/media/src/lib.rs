//! Bootable images and USB sticks.
