//! The host's standard input, read only when the machine asks for it.

use crate::connection::{Controls, Event};
use crate::{Error, transport::Transport};
use link::inbox;
use link::message::{CHUNK, ExtraToMachine, ToMachine};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Sender};

/// Answers each request with one [`Event::Input`], and puts the terminal back when dropped.
pub(crate) struct Input<'a> {
    requests: Sender<()>,
    /// Where the machine wants the bytes that it has asked for, unless that is in a message.
    inbox: Option<&'a File>,
    _terminal: Option<KeysAsTyped>,
}

/// While this lives, a terminal on standard input hands over each key at once, and does not echo it.
pub struct KeysAsTyped(Termios);

/// Reads standard input. It waits even if whoever shares that has set `O_NONBLOCK`. One that is closed or not
/// open for reading, as under `nohup`, is empty.
pub fn read_input(buffer: &mut [u8]) -> Result<usize, Error> {
    loop {
        match io::stdin().read(buffer) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], None))
                    .map_err(|cause| Error::Input(cause.into()))?;
            }
            read => return read.map_err(Error::Input),
        }
    }
}

impl<'a> Input<'a> {
    /// For a prompt, keys go as they are typed. A command gets a file or a pipe in whole chunks, so
    /// that how its writer happened to be scheduled does not change what a program's reads return.
    pub fn start(controls: Controls, for_prompt: bool) -> Self {
        let (requests, queue) = mpsc::channel();
        let promptly = for_prompt || io::stdin().is_terminal();
        std::thread::spawn(move || {
            let mut has_failed = false;
            for () in queue {
                let (mut chunk, mut length) = (vec![0; CHUNK], 0);
                while !has_failed && length < CHUNK && (length == 0 || !promptly) {
                    match read_input(&mut chunk[length..]) {
                        Ok(0) => break,
                        Ok(more) => length += more,
                        Err(error) => {
                            let _ = controls.events.send(Event::InputFailed(error));
                            has_failed = true;
                        }
                    }
                }
                chunk.truncate(length);
                let _ = controls.events.send(Event::Input(chunk));
            }
        });
        Self { requests, inbox: None, _terminal: for_prompt.then(KeysAsTyped::start).flatten() }
    }

    /// Asks for a chunk, which is to go in `inbox` or else in a message. Less comes only from a terminal, for a prompt or at the end.
    pub fn ask(&mut self, inbox: Option<&'a File>) {
        self.inbox = inbox;
        let _ = self.requests.send(());
    }

    /// Gives the machine the bytes of an [`Event::Input`].
    pub fn send(&self, bytes: &[u8], transport: &mut Transport<'_>) -> Result<(), Error> {
        match self.inbox.filter(|_| !bytes.is_empty()) {
            Some(memory) => {
                let written = memory.write_all_at(bytes, inbox::DATA as u64);
                written.map_err(|cause| Error::Write("the machine's standard input".into(), cause))?;
                transport.send_extra(ExtraToMachine::InboxFilled(bytes.len() as u32), &[]);
            }
            None => transport.send(ToMachine::Input, bytes),
        }
        Ok(())
    }
}

impl KeysAsTyped {
    /// Gives `None` if standard input is no terminal.
    pub fn start() -> Option<Self> {
        let saved = termios::tcgetattr(io::stdin()).ok()?;
        let mut modes = saved.clone();
        // The machine edits and echoes. Ctrl-C stays a signal, so it works on a hung machine too.
        modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::IEXTEN;
        modes.input_modes -= InputModes::ICRNL;
        modes.special_codes[SpecialCodeIndex::VMIN] = 1;
        modes.special_codes[SpecialCodeIndex::VTIME] = 0;
        modes.special_codes[SpecialCodeIndex::VQUIT] = 0;
        modes.special_codes[SpecialCodeIndex::VSUSP] = 0;
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes);
        Some(Self(saved))
    }
}

impl Drop for KeysAsTyped {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
