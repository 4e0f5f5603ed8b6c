//! What the host and the machine say to each other.
//!
//! Each direction is a stream of frames. A frame is its body's length and checksum, four bytes
//! each, then the body: a message in postcard's encoding, followed by the message's data, as it
//! is. Data is never searched for a delimiter, so a program's output cannot pass for a message, and
//! sending it costs the machine one copy and one XXH64, under an instruction a byte.

use alloc::vec::Vec;
use serde::{Deserialize, Serialize};

/// The most data that either end puts in a message, [`ToMachine::Request`] apart.
pub const CHUNK: usize = 64 << 10;

/// The longest frame, and so the longest manifest that a running machine takes.
pub const MAX_FRAME: usize = 16 << 20;

/// What the machine sends first on a bulk device. UEFI firmware prints on that device before it.
pub const GREETING: &[u8] = b"\0bareperf\0";

const HEADER: usize = 8;

/// A message from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToMachine {
    /// The data is a bundle's header. Not sent to a machine that booted with its request.
    Request,
    /// The data is the next part of the files that the machine asked for.
    Upload,
    /// The data answers [`ToHost::NeedInput`]. None means that standard input has ended.
    Input,
    /// Ctrl-C.
    Interrupt,
    /// Nobody reads standard output any more.
    OutputClosed,
}

/// A message from the machine. The first three keep their encoding in every version, so that a
/// machine can tell a host of another release why it will not go on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToHost<'a> {
    /// The data is for standard output.
    Stdout,
    /// The data is for standard error.
    Stderr,
    /// Everything has been done and sent. This is the exit status.
    Exit(u8),
    /// The machine lacks the contents of these entries of the manifest.
    Want(Vec<u32>),
    /// The machine has its files and is carrying out the request.
    Started,
    /// A program or the prompt has room for more of the host's standard input.
    NeedInput,
    /// A file begins.
    Create {
        /// Names the file in later messages.
        file: u32,
        /// One of the manifest's `outputs` or `get` paths.
        name: &'a str,
        /// If `name` is a directory, the file's path below it; otherwise empty.
        below: &'a str,
        /// Whether the file may be run.
        executable: bool,
    },
    /// The data belongs in a file.
    Write {
        /// Which file.
        file: u32,
        /// Where in it.
        offset: u64,
    },
    /// This file is whole.
    Finish(u32),
    /// This file will never be whole.
    Abandon(u32),
}

/// The byte that begins an [`ExtraToMachine`] or an [`ExtraToHost`]. It begins no other message.
const EXTRA: u8 = 64;

/// What follows the header in a [`ToMachine::Request`] from a host that knows [`ExtraToHost::Missed`].
pub const KNOWS_MISSED: &[u8] = b"M";

/// A message that a machine of the first release answers with [`Error::Unknown`] and its exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ExtraToMachine {
    /// Before [`ToMachine::Request`]: this run is to see the host's files.
    HostFiles,
    /// The data is the next part of the answer to the oldest [`ExtraToHost::Question`].
    Answer {
        /// If not 0, this Linux error number takes the answer's place and ends it.
        errno: u16,
        /// The whole answer's length.
        size: u64,
    },
    /// The answer to [`ExtraToHost::FillInbox`]: the inbox holds this many bytes, and at least one.
    InboxFilled(u32),
}

/// A message that is sent only to a host that is known to expect it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ExtraToHost {
    /// The machine agrees to [`ExtraToMachine::HostFiles`].
    HostFiles,
    /// The data is a [`Question`](crate::host_files::Question).
    Question,
    /// A command has failed. The data is the paths that it did not find, the last first, each ending in NUL.
    Missed,
    /// This file, which has just been created, goes after what its path holds. Only for a host that knows
    /// [`Missed`](Self::Missed).
    Append(u32),
    /// As [`ToHost::NeedInput`], from a machine that was given an [inbox](crate::inbox).
    FillInbox,
}

/// How [`encode`] takes an [`ExtraToMachine`] or an [`ExtraToHost`].
pub fn extra(message: impl Serialize) -> impl Serialize {
    (EXTRA, message)
}

/// Why a stream of frames cannot be followed any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A frame has an impossible length or the wrong checksum.
    #[error("a message on the link is damaged")]
    Damaged,
    /// A frame is intact, but holds no message of this version.
    #[error("the other end of the link sent a message that this release does not know")]
    Unknown,
}

pub(crate) fn checksum(body: &[u8]) -> [u8; 4] {
    (crate::bundle::digest(body) as u32).to_le_bytes()
}

/// Appends the frame for `message` and its `data` to `out`.
pub fn encode(message: &impl Serialize, data: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER]);
    *out = postcard::to_extend(message, core::mem::take(out)).expect("postcard encodes every message");
    out.extend_from_slice(data);
    let (header, body) = out[start..].split_at_mut(HEADER);
    header[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    header[4..].copy_from_slice(&checksum(body));
}

/// Cuts a stream into messages, however it was split on the way.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    consumed: usize,
}

impl Decoder {
    /// Adds the next bytes of the stream.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..core::mem::take(&mut self.consumed));
        self.buffer.extend_from_slice(bytes);
    }

    /// The length of the message that has begun to come, or 0.
    pub fn awaited(&self) -> usize {
        self.buffer[self.consumed..].first_chunk().map_or(0, |&length| u32::from_le_bytes(length) as usize)
    }

    /// Whether the message that has begun to come is one for [`take_extra`](Self::take_extra).
    pub fn has_extra(&self) -> bool {
        self.awaited() > 0 && self.buffer.get(self.consumed + HEADER) == Some(&EXTRA)
    }

    /// Like [`take`](Self::take), for an [`ExtraToMachine`] or an [`ExtraToHost`].
    pub fn take_extra<'a, M: Deserialize<'a>>(&'a mut self) -> Result<Option<(M, &'a [u8])>, Error> {
        Ok(self.take::<(u8, M)>()?.map(|((_, message), data)| (message, data)))
    }

    /// Takes the next message and its data, if all of it has come.
    pub fn take<'a, M: Deserialize<'a>>(&'a mut self) -> Result<Option<(M, &'a [u8])>, Error> {
        let Some((&[a, b, c, d, ref sum @ ..], rest)) =
            self.buffer[self.consumed..].split_first_chunk::<HEADER>()
        else {
            return Ok(None);
        };
        let length = u32::from_le_bytes([a, b, c, d]) as usize;
        if length > MAX_FRAME {
            return Err(Error::Damaged);
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        if checksum(body) != *sum {
            return Err(Error::Damaged);
        }
        self.consumed += HEADER + length;
        postcard::take_from_bytes(body).map(Some).map_err(|_| Error::Unknown)
    }
}
