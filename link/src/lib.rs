//! Every format that a bareperf machine and its host share.
//!
//! | Module | Job |
//! |---|---|
//! | [`bundle`] | What a machine is asked to do, and the files that it needs |
//! | [`message`] | What the two ends say while it does so, as a stream of checksummed frames |
//! | [`host_files`] | How a machine reads the host's files on demand |
//! | [`inbox`] | How an emulated machine gets standard input through shared memory |
//! | [`functions`] | Where the functions of `--inside` are |
//! | [`snippets`] | The code of `micro`, assembled |
//! | [`places`] | Where the names of breakpoints are |
//! | [`line`](mod@line) | That stream on a serial line: compressed, and repaired when bytes are damaged |
//! | [`packet`] | The line's packets, and how they are told from a person's typing |
//! | [`words`] | How a line of text becomes a command, which both ends must agree on |
//! | [`attached`] | The files that a profile brings along from the machine |
//! | [`disk`] | A boot stick's blocks and partition table |
//! | [`results`] | The area of that stick where a machine with no host leaves its results |
//!
//! Nothing here touches a device or a clock. Each end feeds bytes in and takes bytes out, and only
//! the host keeps time, so an idle machine has no timer running.

#![no_std]

extern crate alloc;

pub mod attached;
pub mod bundle;
pub mod disk;
pub mod functions;
pub mod host_files;
pub mod inbox;
pub mod line;
pub mod message;
pub mod packet;
pub mod places;
pub mod results;
pub mod snippets;
pub mod words;
