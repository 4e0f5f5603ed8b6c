//! The host's standard input, read only when the machine asks for it.

use crate::connection::{Controls, Event};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::sync::mpsc::{self, Sender};

/// Answers each request with one [`Event::Input`], and puts the terminal back when dropped.
pub(crate) struct Input {
    requests: Sender<usize>,
    _terminal: Option<KeysAsTyped>,
}

/// While this lives, a terminal on standard input hands over each key at once, and does not echo it.
pub struct KeysAsTyped(Termios);

/// Reads standard input. It waits even if whoever shares that has set `O_NONBLOCK`. One that is closed or not
/// open for reading, as under `nohup`, is empty.
pub fn read_input(buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match io::stdin().read(buffer) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], None))?;
            }
            read => return read,
        }
    }
}

impl Input {
    /// For a prompt, keys go as they are typed. A command gets a file or a pipe in whole chunks, so
    /// that how its writer happened to be scheduled does not change what a program's reads return.
    pub fn start(controls: Controls, for_prompt: bool) -> Self {
        let (requests, queue) = mpsc::channel();
        let promptly = for_prompt || io::stdin().is_terminal();
        std::thread::spawn(move || {
            let mut has_failed = false;
            for wanted in queue {
                let (mut chunk, mut length) = (vec![0; wanted], 0);
                while !has_failed && length < wanted && (length == 0 || !promptly) {
                    match read_input(&mut chunk[length..]) {
                        Ok(0) => break,
                        Ok(more) => length += more,
                        Err(cause) => {
                            let _ = controls.events.send(Event::InputFailed(cause));
                            has_failed = true;
                        }
                    }
                }
                chunk.truncate(length);
                let _ = controls.events.send(Event::Input(chunk));
            }
        });
        Self { requests, _terminal: for_prompt.then(KeysAsTyped::start).flatten() }
    }

    /// Asks for `wanted` bytes. Fewer come only from a terminal, for a prompt or at the end.
    pub fn ask(&self, wanted: usize) {
        let _ = self.requests.send(wanted);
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
