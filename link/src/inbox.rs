//! Shared memory through which an emulated machine gets a command's standard input.
//!
//! A machine that finds the inbox asks with [`FillInbox`] where it would send [`NeedInput`]. The host puts at most
//! [`CAPACITY`] bytes at [`DATA`] and answers [`InboxFilled`]; the end of the input is still an empty [`Input`]. It
//! writes only between the question and the answer, and the machine asks only once it has read all. A program's read
//! ends with each [`CHUNK`], as it does when those come in messages.
//!
//! There the same bytes cost two more copies and a checksum, all emulated, a turn of QEMU's main loop for each page,
//! and a round trip for each chunk.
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
/// The most input that it holds.
pub const CAPACITY: usize = 16 * CHUNK;
/// Its size, which is one huge page.
pub const SIZE: usize = 2 << 20;

const _: () = assert!(DATA + CAPACITY <= SIZE);

/// How much to put in after `so_far` bytes of a file or a pipe: an eighth of those, in whole chunks. Round trips become
/// rare, yet a program never waits for much more than it has had. The writer's speed has no say in it.
pub fn next_fill(so_far: u64) -> usize {
    (so_far / 8).clamp(CHUNK as u64, CAPACITY as u64) as usize / CHUNK * CHUNK
}
