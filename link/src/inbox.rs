//! Shared memory through which an emulated machine gets a command's standard input.
//!
//! A machine that finds the inbox asks with [`FillInbox`] where it would send [`NeedInput`]. The host puts at most a
//! [`CHUNK`] at [`DATA`] and answers [`InboxFilled`]; the end of the input is still an empty [`Input`]. It
//! writes only between the question and the answer, and the machine asks only once it has read all.
//!
//! In a message the same bytes cost two more copies and a checksum, all emulated, and a turn of QEMU's main loop for
//! each page.
//!
//! Several chunks at once would save round trips. But to wait for them all stalls a writer that waits for an answer to
//! the first, and to take those that happen to be there makes counts depend on the writer's speed.
//!
//! [`FillInbox`]: crate::message::ExtraToHost::FillInbox
//! [`NeedInput`]: crate::message::ToHost::NeedInput
//! [`InboxFilled`]: crate::message::ExtraToMachine::InboxFilled
//! [`Input`]: crate::message::ToMachine::Input

use crate::message::CHUNK;

/// Its first word.
pub const MAGIC: u64 = u64::from_le_bytes(*b"bpinbox1");
/// Where the input lies.
pub const DATA: usize = 4096;
/// Its size, which is one huge page.
pub const SIZE: usize = 2 << 20;

const _: () = assert!(DATA + CHUNK <= SIZE);
