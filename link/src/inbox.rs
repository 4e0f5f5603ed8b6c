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

/// How much to put in when `unanswered` bytes of a file or a pipe have gone since the machine's last output.
///
/// That is a chunk or at most an eighth of those, so round trips become rare, yet a program never waits for much more
/// than it has had. It is a power of two, so a fill ends with each MiB, where a writer may stop and wait for an answer.
/// The writer's speed has no say in it.
pub fn next_fill(unanswered: u64) -> usize {
    1 << (unanswered / 8).clamp(CHUNK as u64, CAPACITY as u64).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fills_end_with_each_chunk_of_the_first_mib_and_then_with_each_mib() {
        let ends = core::iter::successors(Some(0), |&end| Some(end + next_fill(end) as u64));
        let ends: alloc::vec::Vec<_> = ends.take_while(|&end| end <= 100 << 20).collect();
        let mut wanted = (0..1 << 20).step_by(CHUNK).chain((1..=100).map(|mib| mib << 20));
        assert!(wanted.all(|end| ends.contains(&end)), "{ends:?}");
        assert_eq!(ends.len(), 1 + 16 + 3 * 8 + 92);
    }
}
