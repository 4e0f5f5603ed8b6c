//! Empty: what is wanted is the output of the build script of `bootloader`.
