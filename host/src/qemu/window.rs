//! The host's end of [`link::host_files::window`].

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::{fs::FileExt, net::UnixStream};
use std::thread;

use link::host_files::window::{ANSWERS, DOORBELL, MAGIC, QUESTION, Word};
use remote::HostFiles;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};

use super::process::{lend, shared_memory, unnamed_file};

/// The most that one run can read. Only what it does read takes memory.
const SIZE: u64 = 16 << 30;

pub struct Window {
    memory: File,
    doorbell: UnixStream,
    qemus_doorbell: UnixStream,
    rings: usize,
}

impl Window {
    pub fn new() -> io::Result<Self> {
        let (memory, (doorbell, qemus_doorbell)) = (unnamed_file("host-files")?, UnixStream::pair()?);
        memory.set_len(SIZE)?;
        let mut window = Self { memory, doorbell, qemus_doorbell, rings: 0 };
        window.rings = window.capacity()? + 1;
        window.set(Word::Magic, MAGIC)?;
        window.set(Word::Rings, window.rings as u64)?;
        Ok(window)
    }

    /// QEMU's options for it.
    pub fn arguments(&self) -> io::Result<Vec<String>> {
        lend(&self.qemus_doorbell)?;
        let doorbell = [
            "-chardev".into(),
            format!("socket,id=doorbell,fd={}", self.qemus_doorbell.as_raw_fd()),
            "-device".into(),
            format!("isa-debugcon,chardev=doorbell,iobase={DOORBELL}"),
        ];
        Ok([shared_memory("files", &self.memory)?, doorbell].concat())
    }

    /// Answers until this process ends. `failed` hears why, if it cannot go on.
    pub fn serve(self, files: HostFiles, failed: impl FnOnce(io::Error) + Send + 'static) {
        thread::spawn(move || self.answer_all(&files).map_err(failed));
    }

    /// Shrinks the doorbell's socket, and finds how many single bytes it then holds.
    fn capacity(&mut self) -> io::Result<usize> {
        rustix::net::sockopt::set_socket_send_buffer_size(&self.qemus_doorbell, 1)?;
        self.qemus_doorbell.set_nonblocking(true)?;
        let mut held = 0;
        loop {
            match self.qemus_doorbell.write(&[0]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                written => held += written?,
            }
        }
        self.doorbell.read_exact(&mut vec![0; held]).map(|()| held)
    }

    fn answer_all(mut self, files: &HostFiles) -> io::Result<()> {
        let mut end = ANSWERS as u64;
        for answered in 1.. {
            retry_on_intr(|| poll(&mut [PollFd::new(&self.doorbell, PollFlags::IN)], None))?;
            let mut length = [0; 8];
            self.memory.read_exact_at(&mut length, 8 * Word::QuestionLength as u64)?;
            let mut question = vec![0; (ANSWERS - QUESTION).min(u64::from_le_bytes(length) as usize)];
            self.memory.read_exact_at(&mut question, QUESTION as u64)?;
            let (errno, length) = match self.answer(files, &question, end) {
                Ok(length) => (0, length),
                Err(error) => (remote::errno(&error).into(), 0),
            };
            for (word, value) in [
                (Word::Errno, errno),
                (Word::Offset, end),
                (Word::Length, length),
                (Word::Answered, answered),
            ] {
                self.set(word, value)?;
            }
            end = (end + length).next_multiple_of(64);
            self.doorbell.read_exact(&mut vec![0; self.rings])?;
        }
        Ok(())
    }

    /// Writes an answer at `offset`, and returns its length.
    fn answer(&self, files: &HostFiles, question: &[u8], offset: u64) -> io::Result<u64> {
        let mut answer = files.answer(question)?;
        let end = offset.checked_add(answer.size()).filter(|&end| end <= SIZE).ok_or(Errno::NOMEM)?;
        while answer.left() > 0 {
            let at = end - answer.left();
            self.memory.write_all_at(&answer.piece(1 << 20)?, at)?;
        }
        Ok(answer.size())
    }

    fn set(&self, word: Word, value: u64) -> io::Result<()> {
        self.memory.write_all_at(&value.to_le_bytes(), 8 * word as u64)
    }
}
