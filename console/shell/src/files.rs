//! Files on their way out: what commands write, and what the host asked to get.
//!
//! A file that the host expects is streamed to it, and kept only if something later may read it. A
//! kept file grows in small pieces, so that `record` never stalls on a large copy, and reaches the
//! tree and the results area only when it is whole.

use crate::channel::{Channel, Route};
use crate::job::Job;
use crate::platform::Node;
use crate::wanted::{Found, Walk};
use alloc::{borrow::Cow, string::String, sync::Arc, vec, vec::Vec};
use console::{Exit, Io, IoError, Machine, OutputFile, absolute_path, plain_path};
use core::task::{Poll, Waker, ready};
use link::bundle::Entry;
use link::message::{CHUNK, ExtraToHost, ToHost};

/// A kept file is full while this much is left for its ending, and a little more for putting it in the tree.
const ENDING: usize = 1 << 20;

/// Puts an entry in the tree, or tells the user why not.
pub fn install(channel: &Channel, entry: &Entry, contents: Cow<'static, [u8]>) {
    if let Err(error) = channel.kernel.install(entry, contents) {
        channel.complain(format_args!("cannot make {}: {error}", entry.path));
    }
}

/// An empty buffer with room for `length` bytes, if memory allows.
pub fn reserve(channel: &Channel, length: usize) -> Result<Vec<u8>, IoError> {
    let mut buffer = Vec::new();
    let fits = length <= channel.kernel.spare_memory() && buffer.try_reserve_exact(length).is_ok();
    fits.then_some(buffer).ok_or(IoError::Full)
}

/// A copy of an unsaved file for the tree, where a later command may replace it. It must leave as much free.
fn copy(channel: &Channel, pieces: &[Vec<u8>]) -> Result<Vec<Vec<u8>>, IoError> {
    let fits = 2 * pieces.len() * CHUNK + ENDING <= channel.kernel.spare_memory();
    fits.then(|| pieces.into()).ok_or(IoError::Full)
}

/// A file under way to the host.
struct Sent {
    channel: Arc<Channel>,
    file: u32,
    whole: bool,
}

impl Sent {
    fn create(channel: &Arc<Channel>, name: &str, below: &str, executable: bool) -> Self {
        let file = channel.update(|state| {
            state.files_created += 1;
            state.files_created
        });
        channel.send(ToHost::Create { file, name, below, executable });
        Self { channel: channel.clone(), file, whole: false }
    }

    /// Has the host add it to what it has for `path`.
    fn append_to(&self, path: &str) {
        self.channel.send_extra(ExtraToHost::Append(self.file), &[]);
        self.channel.lock().appended.insert(plain_path(path));
    }

    fn poll_write_at(&self, offset: u64, bytes: &[u8], waker: &Waker) -> Poll<Result<usize, IoError>> {
        self.channel.poll_send(ToHost::Write { file: self.file, offset }, bytes, waker)
    }
}

impl Drop for Sent {
    fn drop(&mut self) {
        self.channel.send(if self.whole { ToHost::Finish(self.file) } else { ToHost::Abandon(self.file) });
    }
}

/// A file that a command is writing.
pub struct ResultFile {
    channel: Arc<Channel>,
    name: String,
    path: String,
    sent: Option<Sent>,
    /// Every piece but the last is `CHUNK` long.
    kept: Option<Vec<Vec<u8>>>,
    /// Whether it has been told that memory is full, so that only its ending is left to come.
    was_full: bool,
    /// How much of `kept` was in the file before.
    start: usize,
    /// Whether it is added to a file that the tree lacks, or has only the end of.
    is_end: bool,
}

impl ResultFile {
    pub fn create(job: &Job, name: &str) -> Result<Self, IoError> {
        let (channel, orders, path) =
            (job.channel.clone(), &job.orders, absolute_path(job.directory(), name));
        let is_null = path == "/dev/null";
        let send = !is_null && channel.is_hosted() && orders.outputs.iter().any(|output| output == name);
        let is_last = orders.script.is_empty() && !orders.command.is_empty() && orders.get.is_empty();
        // These lead to a program's own streams, which the tree does not show to anyone else.
        let plain = plain_path(&path);
        let is_stream = ["/dev/std", "/dev/fd/", "/proc/"].iter().any(|start| plain.starts_with(start));
        let is_replaceable = !is_stream
            && matches!(channel.kernel.node(&path), Ok(Node::File { .. }) | Err(IoError::NotFound));
        if !(is_replaceable || is_null || send) {
            return Err(IoError::Other("it is not a regular file".into()));
        }
        let is_fetched = |get: &String| {
            let rest = path.strip_prefix(
                absolute_path(job.directory(), get).trim_end_matches("/.").trim_end_matches('/'),
            );
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        if channel.is_hosted() && !(is_null || send || orders.get.iter().any(is_fetched)) {
            channel.complain(format_args!("{name} stays in the machine; start with --get {name} to have it"));
        }
        Ok(Self {
            sent: send.then(|| Sent::create(&channel, name, "", false)),
            kept: (is_replaceable && !is_null && !(send && is_last)).then(Vec::new),
            was_full: false,
            start: 0,
            is_end: false,
            name: name.into(),
            channel,
            path,
        })
    }

    /// Makes it an addition to the file, both in the tree and on the host.
    pub fn after_what_is_there(mut self) -> Result<Self, IoError> {
        if self.channel.is_hosted() && !self.channel.knows_extras() {
            return Err(IoError::Other("the host's bareperf is too old to append".into()));
        }
        let is_missing = self.channel.kernel.node(&self.path) == Err(IoError::NotFound);
        self.is_end = is_missing || self.channel.lock().ends.contains(&plain_path(&self.path));
        if let Some(sent) = &self.sent {
            sent.append_to(&self.path);
        }
        if self.kept.is_some() && !is_missing {
            let kernel = self.channel.kernel.clone();
            let copied = kernel.read(&self.path).and_then(|old| {
                self.start = old.len();
                old.chunks(CHUNK).enumerate().try_for_each(|(index, piece)| self.keep(index * CHUNK, piece))
            });
            copied.or_else(|error| self.excuse(error, self.sent.is_some()))?;
        }
        Ok(self)
    }

    fn keep(&mut self, offset: usize, bytes: &[u8]) -> Result<(), IoError> {
        let Some(pieces) = &mut self.kept else { return Ok(()) };
        if offset / CHUNK == pieces.len() {
            let margin = ENDING + offset / 32;
            if !self.was_full && self.channel.kernel.spare_memory() < margin {
                self.was_full = true;
                return Err(IoError::Full);
            }
            pieces.try_reserve(1).map_err(|_| IoError::Full)?;
            pieces.push(reserve(&self.channel, CHUNK)?);
        }
        let (piece, start) = (pieces.get_mut(offset / CHUNK).ok_or(IoError::Full)?, offset % CHUNK);
        piece.resize(piece.len().max(start + bytes.len()), 0);
        piece[start..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    /// Failing to keep a copy is no failure if the file is safe elsewhere.
    fn excuse(&mut self, error: IoError, is_safe: bool) -> Result<(), IoError> {
        self.kept = None;
        is_safe.then_some(()).ok_or(error.clone())?;
        self.channel.complain(format_args!("later commands will not see the new {}: {error}", self.name));
        Ok(())
    }
}

impl OutputFile for ResultFile {
    fn poll_write_at(
        &mut self,
        offset: u64,
        mut bytes: &[u8],
        waker: &Waker,
    ) -> Poll<Result<usize, IoError>> {
        let kept_at = self.start + offset as usize;
        if self.kept.is_some() {
            bytes = &bytes[..bytes.len().min(CHUNK - kept_at % CHUNK)];
        }
        if let Some(sent) = &self.sent {
            bytes = &bytes[..ready!(sent.poll_write_at(offset, bytes, waker))?];
        }
        match self.keep(kept_at, bytes) {
            Err(error) if self.sent.is_some() => self.excuse(error, true)?,
            other => other?,
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_finish(&mut self, _: &Waker) -> Poll<Result<(), IoError>> {
        let mut is_safe = self.sent.take().map(|mut sent| sent.whole = true).is_some();
        let Some(pieces) = self.kept.take() else { return Poll::Ready(Ok(())) };
        let mut pieces = Ok(pieces);
        if let Route::Terminal(Some(results)) = &self.channel.route {
            let mut keeper = results.lock();
            let saved = keeper.save(&self.name, &self.path, pieces?);
            pieces = saved.or_else(|unsaved| copy(&self.channel, unsaved));
            is_safe = true;
        }
        let installed = pieces.and_then(|pieces| self.channel.kernel.install_pieces(&self.path, pieces));
        installed.or_else(|error| self.excuse(error, is_safe))?;
        let (ends, path) = (&mut self.channel.lock().ends, plain_path(&self.path));
        _ = if self.is_end { ends.insert(path) } else { ends.remove(&path) };
        Poll::Ready(Ok(()))
    }
}

/// The job that ends a host's run, by sending what it asked to get.
pub fn send_wanted(machine: &mut dyn Machine, job: Arc<Job>) -> Exit {
    let mut status = 0;
    for name in &job.orders.get {
        for Found { path, below, file } in
            Walk::new(&*job.channel.kernel, &absolute_path(job.directory(), name))
        {
            if job.channel.lock().appended.contains(&plain_path(&path)) {
                continue;
            }
            let sent = file.and_then(|(_, executable)| {
                let sent = Sent::create(&job.channel, name, &below, executable);
                if job.channel.lock().ends.contains(&plain_path(&path)) {
                    sent.append_to(&path);
                }
                send_file(machine, &path, sent)
            });
            if let Err(error) = sent {
                job.channel.complain(format_args!("cannot get {path}: {error}"));
                status = 1;
            }
        }
    }
    Exit::Status(status)
}

fn send_file(machine: &mut dyn Machine, path: &str, mut sent: Sent) -> Result<(), IoError> {
    let (mut buffer, mut offset, waker) = (vec![0; CHUNK], 0, machine.waker());
    let unwritten =
        |error| if error == IoError::NotFound { IoError::Other("nothing wrote to it".into()) } else { error };
    while let length @ 1.. = sent.channel.kernel.read_at(path, offset, &mut buffer).map_err(unwritten)? {
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            match sent.poll_write_at(offset, rest, &waker)? {
                Poll::Ready(taken) => (rest, offset) = (&rest[taken..], offset + taken as u64),
                Poll::Pending => machine.park(None),
            }
        }
    }
    sent.whole = true;
    Ok(())
}
