//! Making, copying, controlling and closing descriptors.

use alloc::sync::Arc;
use core::task::{Poll, Waker};

use linux_raw_sys::{general::*, ioctl::*};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    errno::*,
    fs::{Counter, File, Kind, Lock, Node, Owner, Pipe, Slot, Socket, when},
    limits,
    thread::Call,
};

const AF_UNIX: u32 = 1;
const SOCK_STREAM: u32 = 1;
const SOCK_SEQPACKET: u32 = 5;
const EFD_SEMAPHORE: u32 = 1;
const CLOSE_RANGE_CLOEXEC: u32 = 4;
/// The flags that every call which makes a descriptor takes.
pub(super) const USUAL: u32 = O_CLOEXEC | O_NONBLOCK;

/// `struct flock`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Flock {
    kind: u16,
    whence: u16,
    padding: u32,
    start: i64,
    length: i64,
    pid: i64,
}

impl Call<'_> {
    #[inline(always)]
    pub fn file(&self, fd: u32) -> Result<Arc<File>> {
        self.process.files.lock().get(fd).cloned()
    }

    /// Gives `file` the lowest free descriptor from `lowest` on. Of `flags` only `O_CLOEXEC` counts.
    pub fn install(&self, file: Arc<File>, flags: u32, lowest: u32) -> Result<u64> {
        self.afford()?;
        let (slot, limit) =
            (Slot { file, close_on_exec: flags & O_CLOEXEC != 0 }, self.process.limit(RLIMIT_NOFILE));
        Ok(self.process.files.lock().add(slot, lowest, limit)?.into())
    }

    /// Opens something new that has a label in place of a path.
    pub fn open_unnamed(&self, kind: Kind, label: &str, flags: u32) -> Result<u64> {
        self.install(File::new(self.run().linux.tree.node(kind, 0o600).labelled(label), flags), flags, 0)
    }

    pub fn close(&self, fd: u32) -> Result<u64> {
        let slot = self.process.files.lock().close(fd)?;
        self.process.closed(slot);
        Ok(0)
    }

    pub fn close_range(&self, first: u32, last: u32, flags: u32) -> Result<u64> {
        require(first <= last && flags & !CLOSE_RANGE_CLOEXEC == 0, EINVAL)?;
        let mut files = self.process.files.lock();
        let closed = files.close_where(first..=last, |slot| {
            slot.close_on_exec = true;
            flags == 0
        });
        closed.for_each(|slot| self.process.closed(slot));
        Ok(0)
    }

    pub fn duplicate(&self, old: u32, new: u32, flags: u32) -> Result<u64> {
        require(old != new && flags & !O_CLOEXEC == 0, EINVAL)?;
        require(u64::from(new) < self.process.limit(RLIMIT_NOFILE), EBADF)?;
        let slot = Slot { file: self.file(old)?, close_on_exec: flags != 0 };
        self.afford()?;
        let replaced = self.process.files.lock().put(new, slot)?;
        replaced.into_iter().for_each(|slot| self.process.closed(slot));
        Ok(new.into())
    }

    pub fn fcntl(&mut self, fd: u32, command: u32, argument: u64) -> Result<u64> {
        let (file, value) = (self.file(fd)?, argument as u32);
        if command == F_SETFL {
            file.set_flags(value);
        }
        match (command, &file.node.kind) {
            (F_SETFL | F_SETOWN..=F_GETSIG | F_SETOWN_EX | F_GETOWN_EX, Kind::Event(event)) => {
                self.event_fcntl(event, fd, command, argument, file.flags() & FASYNC != 0)
            }
            (F_SETFL, _) => Ok(0),
            (F_GETFL, _) => Ok(file.flags().into()),
            (F_GETFD, _) => Ok(self.process.files.lock().slot(fd)?.close_on_exec.into()),
            (F_SETFD, _) => {
                self.process.files.lock().slot(fd).map(|slot| slot.close_on_exec = value & 1 != 0).map(|()| 0)
            }
            (F_DUPFD | F_DUPFD_CLOEXEC, _) => {
                require(u64::from(value) < self.process.limit(RLIMIT_NOFILE), EINVAL)?;
                self.install(file, when(command != F_DUPFD, O_CLOEXEC), value)
            }
            (F_GETLK..=F_SETLKW, _) => {
                self.lock_range(&file, Owner::Process(self.process.pid), command, argument)
            }
            (F_OFD_GETLK..=F_OFD_SETLKW, _) => {
                self.lock_range(&file, Owner::file(&file), command - F_OFD_GETLK + F_GETLK, argument)
            }
            (F_SETPIPE_SZ, Kind::Pipe(_)) if value as usize > limits::PIPE => Err(EPERM),
            (F_GETPIPE_SZ | F_SETPIPE_SZ, Kind::Pipe(_)) => Ok(limits::PIPE as u64),
            _ => Err(EINVAL),
        }
    }

    pub fn flock(&mut self, fd: u32, operation: u32) -> Result<u64> {
        let (file, kind) = (self.file(fd)?, operation & !LOCK_NB);
        require(matches!(kind, LOCK_SH | LOCK_EX | LOCK_UN), EINVAL)?;
        let lock = Lock { owner: Owner::file(&file), range: 0..u64::MAX, exclusive: kind == LOCK_EX };
        self.set_lock(&file.node, &lock, kind != LOCK_UN, operation & LOCK_NB == 0)
    }

    #[inline(always)]
    pub fn ioctl(&mut self, fd: u32, request: u32, argument: u64) -> Result<u64> {
        let file = self.file(fd)?;
        if let Kind::Event(event) = &file.node.kind
            && !matches!(request, FIOCLEX | FIONCLEX | FIONBIO)
        {
            return self.event_ioctl(event, request, argument);
        }
        match (request, &file.node.kind) {
            (FIOCLEX | FIONCLEX, _) => return self.fcntl(fd, F_SETFD, (request == FIOCLEX).into()),
            (FIONBIO, _) => file
                .set_flags(file.flags() & !O_NONBLOCK | when(self.read::<u32>(argument)? != 0, O_NONBLOCK)),
            (FIONREAD, Kind::Pipe(pipe)) => self.write(argument, &(pipe.queued() as u32))?,
            (FIONREAD, Kind::Socket(socket)) => self.write(argument, &(socket.incoming.queued() as u32))?,
            (FIONREAD, Kind::Regular(_)) => {
                let position = *file.position.lock();
                self.write(argument, &(file.node.size().saturating_sub(position) as u32))?;
            }
            // The console edits and echoes whole lines, and programs cannot change that.
            (TCGETS, Kind::Stream(standard)) if standard.stream.is_terminal() => {
                let local = ISIG | ICANON | ECHO;
                self.write(
                    argument,
                    &[ICRNL, OPOST | ONLCR, B38400 | CS8 | CREAD, local, 0x7f1c_0300, 0x0100_0415, 0, 0, 0],
                )?;
            }
            (TIOCGWINSZ, Kind::Stream(standard)) if standard.stream.is_terminal() => {
                self.write(argument, &[24u16, 80, 0, 0])?
            }
            _ => return Err(ENOTTY),
        }
        Ok(0)
    }

    pub fn pipe(&self, address: u64, flags: u32) -> Result<u64> {
        require(flags & !USUAL == 0, EINVAL)?;
        let node = self.run().linux.tree.node(Kind::Pipe(Pipe::default()), 0o600).labelled("pipe:[]");
        self.install_pair(
            [O_RDONLY, O_WRONLY].map(|mode| File::new(node.clone(), mode | flags)),
            flags,
            address,
        )
    }

    pub fn socketpair(&self, family: u32, kind: u32, address: u64) -> Result<u64> {
        require(family == AF_UNIX, EAFNOSUPPORT)?;
        require(matches!(kind & !USUAL, SOCK_STREAM | SOCK_SEQPACKET), EOPNOTSUPP)?;
        let node = |socket| self.run().linux.tree.node(Kind::Socket(socket), 0o777).labelled("socket:[]");
        self.install_pair(
            Socket::pair().map(|socket| File::new(node(socket), O_RDWR | kind & USUAL)),
            kind,
            address,
        )
    }

    /// Sockets here have no names and no options.
    pub fn socket_option(&self, fd: u32) -> Result<u64> {
        Err(if matches!(self.file(fd)?.node.kind, Kind::Socket(_)) { EOPNOTSUPP } else { ENOTSOCK })
    }

    pub fn eventfd(&self, value: u32, flags: u32) -> Result<u64> {
        require(flags & !(USUAL | EFD_SEMAPHORE) == 0, EINVAL)?;
        let counter = Counter::new(value.into(), flags & EFD_SEMAPHORE != 0);
        self.open_unnamed(Kind::Counter(counter), "anon_inode:[eventfd]", O_RDWR | flags & USUAL)
    }

    pub fn memfd(&self, name: u64, flags: u32) -> Result<u64> {
        require(flags & MFD_HUGETLB == 0, EINVAL)?;
        let node = self.run().linux.tree.regular(alloc::borrow::Cow::Borrowed(&[]), 0o777);
        let node = node.labelled([&b"/memfd:"[..], &self.read_string(name, limits::NAME)?].concat());
        self.install(File::new(node, O_RDWR), when(flags & MFD_CLOEXEC != 0, O_CLOEXEC), 0)
    }

    fn install_pair(&self, [first, second]: [Arc<File>; 2], flags: u32, address: u64) -> Result<u64> {
        self.write(address, &[u32::MAX; 2])?;
        let first = self.install(first, flags, 0)? as u32;
        let second = self.install(second, flags, 0).inspect_err(|_| _ = self.close(first))? as u32;
        self.write(address, &[first, second]).map(|()| 0)
    }

    fn lock_range(&mut self, file: &File, owner: Owner, command: u32, address: u64) -> Result<u64> {
        let mut request: Flock = self.read(address)?;
        let base = match request.whence.into() {
            SEEK_SET => 0,
            SEEK_CUR => *file.position.lock(),
            SEEK_END => file.node.size(),
            _ => return Err(EINVAL),
        };
        let start = base.checked_add_signed(request.start).ok_or(EINVAL)?;
        let end = if request.length == 0 {
            u64::MAX
        } else {
            start.checked_add_signed(request.length).ok_or(EINVAL)?
        };
        let kind = u32::from(request.kind);
        require(kind <= F_UNLCK, EINVAL)?;
        let lock = Lock { owner, range: start.min(end)..start.max(end), exclusive: kind == F_WRLCK };
        if command != F_GETLK {
            return self.set_lock(&file.node, &lock, kind != F_UNLCK, command == F_SETLKW);
        }
        request.kind = F_UNLCK as u16;
        if let Some(Lock { owner, range, exclusive }) = file.node.locks(|locks| locks.obstacle(&lock)) {
            let length = if range.end == u64::MAX { 0 } else { (range.end - range.start) as i64 };
            let pid = if let Owner::Process(pid) = owner { pid.into() } else { -1 };
            request = Flock {
                kind: exclusive.into(),
                whence: 0,
                padding: 0,
                start: range.start as i64,
                length,
                pid,
            };
        }
        self.write(address, &request).map(|()| 0)
    }

    fn set_lock(&mut self, node: &Node, lock: &Lock, take: bool, patient: bool) -> Result<u64> {
        self.afford()?;
        if !take {
            node.locks(|locks| locks.release(lock.owner, &lock.range));
            return Ok(0);
        }
        if node.locks(|locks| locks.acquire(lock)) {
            return Ok(0);
        }
        require(patient, EAGAIN)?;
        let (tid, own_waker) = (self.own.tid, self.current.waker());
        let line = node.locks(|locks| locks.join(lock, tid, &own_waker));
        let attempt = |waker: &Waker| {
            node.locks(|locks| {
                if locks.acquire(lock) {
                    return Poll::Ready(0);
                }
                // Its owner's lock may be all that holds up the line, and would not hold up this thread.
                let is_holder = locks.last_of(lock.owner, &lock.range).is_some();
                locks.watch(lock, if is_holder { &own_waker } else { waker });
                Poll::Pending
            })
        };
        let result = self.wait_in_line(lock.exclusive.then_some(&line), None, attempt);
        node.locks(|locks| locks.leave(lock, tid, line));
        result
    }
}
