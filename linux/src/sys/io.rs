//! Reading and writing.
//!
//! Bytes pass through the thread's own buffer, a piece at a time, so that no file is locked while the
//! program's memory is touched: that memory may be a mapping of the very same file.

use alloc::{sync::Arc, vec};
use core::{
    ops::Range,
    task::{Poll, Waker},
};

use linux_raw_sys::general::*;
use zerocopy::IntoBytes;

use crate::{
    errno::*,
    events::Event,
    fs::{End, File, Kind, Node},
    heap, limits,
    signal::Info,
    thread::{Call, try_write},
};

const PIECE: usize = limits::PIPE;
/// The most that one call moves, as on Linux.
const MOST: u64 = 0x7fff_f000;

/// The flags of `send` and `recv`.
const MSG_DONTWAIT: u32 = 0x40;
const MSG_NOSIGNAL: u32 = 0x4000;
const MSG_CMSG_CLOEXEC: u32 = 0x4000_0000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

pub enum Buffers {
    /// An address and a length.
    One(u64, u64),
    /// The address and length of an array of those.
    Many(u64, u64),
}

/// A program's buffers, each an address and a length, less what has been filled or emptied.
struct Cursor<'a>(&'a mut [[u64; 2]]);

impl Cursor<'_> {
    /// Moves on by `length` bytes, showing `visit` each run of them: its address and its place in the whole.
    fn advance(
        &mut self,
        length: usize,
        mut visit: impl FnMut(u64, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let mut done = 0;
        for [address, left] in self.0.iter_mut() {
            let part = (*left).min((length - done) as u64);
            visit(*address, done..done + part as usize)?;
            (*address, *left, done) = (*address + part, *left - part, done + part as usize);
        }
        Ok(())
    }
}

/// One end of a transfer.
struct Port {
    file: Arc<File>,
    offset: Option<u64>,
    /// `MSG_*` bits.
    flags: u32,
}

impl Call<'_> {
    /// `read` itself. All the other forms go through [`Self::transfer`].
    #[inline(always)]
    pub fn read_call(&mut self, fd: u32, address: u64, length: u64) -> Result<u64> {
        let Port { file, .. } = self.port(Direction::In, fd, None)?;
        if let Kind::Event(event) = &file.node.kind {
            return self.read_event(event, address, length);
        }
        let port = Port { file, offset: None, flags: 0 };
        self.lend().move_bytes(Direction::In, port, Buffers::One(address, length))
    }

    #[inline(always)]
    pub fn transfer(
        &mut self,
        direction: Direction,
        fd: u32,
        buffers: Buffers,
        offset: Option<u64>,
    ) -> Result<u64> {
        let port = self.port(direction, fd, offset)?;
        match (&port.file.node.kind, direction, buffers) {
            (Kind::Event(_), Direction::In, Buffers::Many(_, 0)) => Ok(0),
            // As on Linux, an event's counts must fit in the first buffer.
            (Kind::Event(event), Direction::In, Buffers::Many(first, _)) => {
                let [address, length] = self.read(first)?;
                self.read_event(event, address, length)
            }
            (.., buffers) => self.move_bytes(direction, port, buffers),
        }
    }

    /// An event's counts come all at once and never wait.
    #[inline(always)]
    fn read_event(&mut self, event: &Event, address: u64, length: u64) -> Result<u64> {
        let bytes = event.read(&mut self.own.read_out, length)?.as_bytes();
        let length = bytes.len();
        if !try_write(self.current, address, bytes) {
            core::hint::cold_path();
            let call = self.lend();
            call.write_bytes(address, &call.own.read_out.as_bytes()[..length])?;
        }
        Ok(length as u64)
    }

    pub fn message(&mut self, direction: Direction, fd: u32, buffers: Buffers, flags: u32) -> Result<u64> {
        require(matches!(self.file(fd)?.node.kind, Kind::Socket(_)), ENOTSOCK)?;
        require(flags & !(MSG_DONTWAIT | MSG_NOSIGNAL) == 0, EOPNOTSUPP)?;
        let port = Port { flags, ..self.port(direction, fd, None)? };
        self.move_bytes(direction, port, buffers)
    }

    /// `sendmsg` and `recvmsg`. Sockets here have no addresses, and pass no descriptors or other control data.
    pub fn message_with_header(
        &mut self,
        direction: Direction,
        fd: u32,
        address: u64,
        flags: u32,
    ) -> Result<u64> {
        let [name, _, parts, count, control, control_length, _] = self.read::<[u64; 7]>(address)?;
        require(direction == Direction::In || control_length == 0, EOPNOTSUPP)?;
        let length = self.message(direction, fd, Buffers::Many(parts, count), flags & !MSG_CMSG_CLOEXEC)?;
        if direction == Direction::In {
            self.write(address, &[name, 0, parts, count, control, 0, 0])?;
        }
        Ok(length)
    }

    /// `sendfile` and its kin. Each end is a descriptor and the address of an offset, or null.
    pub fn copy_between(&mut self, from: (u32, u64), to: (u32, u64), length: u64) -> Result<u64> {
        let mut source = self.port(Direction::In, from.0, self.read_optional(from.1)?)?;
        let mut sink = self.port(Direction::Out, to.0, self.read_optional(to.1)?)?;
        // Bytes taken from anything but a file could not be put back after a short write.
        require(matches!(source.file.node.kind, Kind::Regular(_)), EINVAL)?;
        let start = source.offset.unwrap_or_else(|| *source.file.position.lock());
        source.offset = Some(start);
        let moved = self.in_pieces(length.min(MOST), |call, piece| {
            let length = call.pull(&mut source, piece)?;
            call.push(&mut sink, &piece[..length]).map(|pushed| (pushed, pushed == piece.len()))
        })?;
        match from.1 {
            0 => *source.file.position.lock() = start + moved,
            address => self.write(address, &(start + moved))?,
        }
        self.write_optional(to.1, &sink.offset.unwrap_or(0))?;
        Ok(moved)
    }

    pub fn random(&mut self, mut address: u64, length: u64) -> Result<u64> {
        self.in_pieces(length.min(MOST), |call, piece| {
            call.run().fill_random(piece);
            call.write_bytes(address, piece)?;
            address += piece.len() as u64;
            Ok((piece.len(), true))
        })
    }

    pub fn seek(&mut self, fd: u32, offset: i64, whence: u32) -> Result<u64> {
        let file = self.file(fd)?;
        require(file.is_seekable(), ESPIPE)?;
        let (mut position, size) = (file.position.lock(), file.node.size());
        let target = match whence {
            SEEK_SET => 0u64.checked_add_signed(offset),
            SEEK_CUR => position.checked_add_signed(offset),
            SEEK_END => size.checked_add_signed(offset),
            SEEK_DATA | SEEK_HOLE if offset as u64 >= size => return Err(ENXIO),
            SEEK_DATA => Some(offset as u64),
            SEEK_HOLE => Some(size),
            _ => None,
        };
        let target = target.filter(|&target| target <= i64::MAX as u64).ok_or(EINVAL)?;
        if target != *position {
            file.last_name.lock().clear();
        }
        *position = target;
        Ok(target)
    }

    pub fn truncate(&mut self, fd: u32, size: u64) -> Result<u64> {
        let file = self.file(fd)?;
        require(file.is_writable(), EINVAL)?;
        self.resize(&file.node, size)
    }

    pub fn allocate(&mut self, fd: u32, mode: u32, offset: u64, length: u64) -> Result<u64> {
        require(mode == 0, EOPNOTSUPP)?;
        self.truncate(fd, offset.saturating_add(length).max(self.file(fd)?.node.size()))
    }

    pub fn resize(&self, node: &Node, size: u64) -> Result<u64> {
        require(size as i64 >= 0, EINVAL)?;
        require(!node.meta.lock().sealed, EROFS)?;
        self.run().linux.tree.copy_up(node, size > 0)?;
        node.data()?.resize(size)?;
        node.meta.lock().modified = self.run().clock.real();
        Ok(0)
    }

    pub fn shutdown(&mut self, fd: u32, how: u32) -> Result<u64> {
        let file = self.file(fd)?;
        let Kind::Socket(socket) = &file.node.kind else { return Err(ENOTSOCK) };
        require(how <= 2, EINVAL)?;
        if how != 1 {
            socket.incoming.close(End::Write);
        }
        if how != 0 {
            socket.outgoing.close(End::Write);
        }
        Ok(0)
    }

    #[inline(always)]
    fn port(&self, direction: Direction, fd: u32, offset: Option<u64>) -> Result<Port> {
        let file = self.file(fd)?;
        require(if direction == Direction::In { file.is_readable() } else { file.is_writable() }, EBADF)?;
        require(offset.is_none() || file.is_seekable(), ESPIPE)?;
        require(offset.is_none_or(|offset| offset as i64 >= 0), EINVAL)?;
        Ok(Port { file, offset, flags: 0 })
    }

    fn move_bytes(&mut self, direction: Direction, mut port: Port, buffers: Buffers) -> Result<u64> {
        let mut parts;
        let mut cursor = Cursor(match buffers {
            Buffers::One(address, length) => &mut [[address, length]],
            Buffers::Many(address, count) => {
                require(count <= UIO_MAXIOV.into(), EINVAL)?;
                if count > 64 {
                    self.afford()?;
                }
                parts = vec![[0; 2]; count as usize];
                self.read_bytes(address, parts.as_mut_bytes())?;
                &mut parts
            }
        });
        let total = cursor.0.iter().fold(0u64, |total, part| total.saturating_add(part[1]));
        require(total as i64 >= 0, EINVAL)?;
        self.in_pieces(total.min(MOST), |call, piece| {
            if direction == Direction::In {
                let length = call.pull(&mut port, piece)?;
                cursor.advance(length, |address, part| call.write_bytes(address, &piece[part]))?;
                // Only a file is sure to have more at once.
                Ok((length, length == piece.len() && port.file.is_seekable()))
            } else {
                cursor.advance(piece.len(), |address, part| call.read_bytes(address, &mut piece[part]))?;
                call.push(&mut port, piece).map(|length| (length, length == piece.len()))
            }
        })
    }

    /// Has `step` move `total` bytes, a piece at a time. It says how many it moved and whether to go on.
    /// An error counts only if nothing has moved.
    fn in_pieces(
        &mut self,
        total: u64,
        mut step: impl FnMut(&mut Self, &mut [u8]) -> Result<(usize, bool)>,
    ) -> Result<u64> {
        let (mut buffer, size) = (core::mem::take(&mut self.own.buffer), (total as usize).min(PIECE));
        if buffer.len() < size {
            let more = size - buffer.len();
            // A small write still works when memory is gone, so that the program can say so.
            if size > 1024 {
                self.afford()?;
            }
            heap::reserve(&mut buffer, more)?;
            buffer.resize(size, 0);
        }
        let (mut done, mut outcome) = (0, Ok((0, true)));
        while done < total && matches!(outcome, Ok((_, true))) {
            outcome = step(self, &mut buffer[..size.min((total - done) as usize)]);
            done += outcome.map_or(0, |(length, _)| length as u64);
        }
        self.own.buffer = buffer;
        if done == 0 { outcome.map(|_| 0) } else { Ok(done) }
    }

    fn pull(&mut self, port: &mut Port, piece: &mut [u8]) -> Result<usize> {
        let by = self.caller();
        self.attempt(port, End::Read, |file, offset, waker| file.read(piece, offset, by, waker))
    }

    /// Writes all of `piece`, unless the file cannot take it.
    fn push(&mut self, port: &mut Port, piece: &[u8]) -> Result<usize> {
        let (by, mut done) = (self.caller(), 0);
        while done < piece.len() {
            match self.attempt(port, End::Write, |file, offset, waker| {
                file.write(&piece[done..], offset, by, waker)
            }) {
                Ok(length) => done += length,
                Err(_) if done > 0 => break,
                Err(errno) => {
                    if errno == EPIPE && port.flags & MSG_NOSIGNAL == 0 {
                        _ = self
                            .process
                            .state
                            .lock()
                            .send(Some(self.own.tid), Info::user(SIGPIPE, self.process.pid));
                    }
                    return Err(errno);
                }
            }
        }
        Ok(done)
    }

    fn attempt(
        &mut self,
        port: &mut Port,
        end: End,
        mut once: impl FnMut(&File, Option<u64>, &Waker) -> Poll<Result<usize>>,
    ) -> Result<usize> {
        let impatient = port.file.flags() & O_NONBLOCK != 0 || port.flags & MSG_DONTWAIT != 0;
        let line = port.file.node.line(end).filter(|_| !impatient);
        let length =
            self.wait_in_line(line, None, |waker| match once(&port.file, port.offset, waker) {
                Poll::Pending if impatient => Poll::Ready(Err(EAGAIN)),
                other => other,
            })??;
        port.offset = port.offset.map(|offset| offset + length as u64);
        Ok(length)
    }
}
