//! The prompt, boot scripts, jobs and the machine's end of the link.

#![no_std]
