//! `--image`: an emulated PC that boots an image from its USB stick, with its serial console on the terminal.
//!
//! There is no link. The machine does what it would do alone, and saves its results into the image.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use remote::KeysAsTyped;
use rustix::process::{Pid, Signal, kill_process_group};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use super::arguments::{Boot, arguments};
use super::cpu::Model;
use super::process::{self, CONSOLE_IS_UP, CRASH_BEGINS, CRASH_ENDS, Streams, lend};
use crate::cli::MachineOptions;
use crate::{Error, Payload, deadline, note};

/// What the firmware and the kernel need beside the image's files, in MiB.
const MEMORY: u64 = 120;
const FIRST_WORDS: &[u8] = b"boot: ";
const CTRL_C: u8 = 3;
/// Ends a program's input, and then the machine.
const AT_END_OF_INPUT: &[u8] = b"\x04poweroff\n";
/// How long a kernel that has crashed is given to save its report.
const AFTER_CRASH: Duration = Duration::from_secs(5);

enum Event {
    ConsoleIsUp,
    Typed,
    Crashed,
    Signal(i32),
    Gone,
}

pub fn rehearse(
    machine: &MachineOptions,
    image: &Path,
    timeout: Option<Duration>,
    payload: &Payload,
) -> Result<u8, Error> {
    let stick = open(image, machine.memory)?;
    let model = Model::choose_emulated(machine, Path::new("/"))?;
    let plugin = payload.unpack()?.plugin();
    let qemu = super::find(machine, matches!(model, Model::Virtual { .. }).then_some(&plugin))?;
    let firmware = machine.uefi.then(|| qemu.uefi_firmware()).transpose()?;
    let boot = Boot::Stick { firmware, image: lend(&stick).map_err(Error::Start)? };
    let (streams, paths) = Streams::new().map_err(Error::Start)?;
    let mut command = qemu.command();
    command.args(arguments(machine, &model, &plugin, &boot, &paths));
    if machine.verbose {
        note(format_args!("{command:?}"));
    }
    note(format_args!(
        "booting {} through the {}",
        image.display(),
        if machine.uefi { "UEFI" } else { "BIOS" }
    ));

    let (sender, events) = mpsc::channel();
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT]).map_err(Error::Start)?;
    let (signalled, watcher, verbose) = (sender.clone(), sender.clone(), machine.verbose);
    thread::spawn(move || signals.forever().try_for_each(|signal| signalled.send(Event::Signal(signal))));
    let (mut child, messages) = process::spawn(command).map_err(Error::Start)?;
    let violations = thread::spawn(move || process::relay_messages(messages, || ()));
    let (console, keys) = streams.into_console();
    let shown = thread::spawn(move || show(console, verbose, &watcher));

    let terminal = KeysAsTyped::start();
    let outcome = attend(&events, &sender, &keys, timeout);
    drop(terminal);
    if outcome.is_err() {
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
    }
    // What is left to do prints, and the reader may have stalled.
    match outcome {
        Err(Error::Remote(remote::Error::Timeout(after))) => {
            deadline::exit_after(deadline::LAST_WORDS, remote::Error::Timeout(after).into());
        }
        Err(Error::Remote(remote::Error::Interrupted)) => {
            deadline::exit_after(deadline::LAST_WORDS, remote::Error::Interrupted.into());
        }
        Err(Error::Signal(signal)) => deadline::exit_after(deadline::LAST_WORDS, Error::Signal(signal)),
        _ => {}
    }
    let status = child.wait().map_err(Error::Start)?;
    let (violations, shown) = (violations.join().unwrap_or(0), shown.join().unwrap_or_default());
    if let Some(words) = shown.firmwares_last_words() {
        note(format_args!("the kernel did not start; the firmware's last words are:\n{words}"));
    }
    match outcome? {
        _ if !status.success() => Err(Error::QemuFailed(status)),
        false => Err(Error::NoBoot(image.into())),
        true if violations > 0 => Err(Error::Violations(violations)),
        true => {
            note(format_args!(
                "the machine is off; `bareperf collect {}` gives what it saved",
                image.display()
            ));
            Ok(0)
        }
    }
}

fn open(image: &Path, memory: u64) -> Result<File, Error> {
    if !image.metadata().map_err(Error::reading(image))?.is_file() {
        return Err(Error::Usage("--image takes a plain file, such as `bareperf image -o FILE` writes"));
    }
    let files = media::loaded_bytes(image)?.div_ceil(1 << 20);
    if memory >> 20 < files + MEMORY {
        return Err(Error::Memory { files, needed: files + MEMORY });
    }
    File::options().read(true).write(true).open(image).map_err(Error::writing(image))
}

/// Waits until the machine is off, and says whether its console had come up.
fn attend(
    events: &Receiver<Event>,
    sender: &Sender<Event>,
    keys: &PipeWriter,
    timeout: Option<Duration>,
) -> Result<bool, Error> {
    let (start, mut is_up, mut presses) = (Instant::now(), false, 0);
    loop {
        let timeout = timeout.unwrap_or(Duration::MAX);
        match events.recv_timeout(timeout.saturating_sub(start.elapsed())) {
            // Until now the firmware would have taken the keys, and setting up the UART would have lost them.
            Ok(Event::ConsoleIsUp) => {
                let (keys, sender) = (keys.try_clone().map_err(Error::Start)?, sender.clone());
                thread::spawn(move || pass_keys(keys, &sender));
                is_up = true;
            }
            Ok(Event::Typed) => presses = 0,
            Ok(Event::Signal(SIGINT)) if is_up && presses < 2 => {
                presses += 1;
                // The pipe may be full of piped commands, and this thread must not wait.
                let mut keys = keys.try_clone().map_err(Error::Start)?;
                thread::spawn(move || keys.write_all(&[CTRL_C]));
            }
            Ok(Event::Signal(SIGINT)) => return Err(remote::Error::Interrupted.into()),
            Ok(Event::Signal(signal)) => return Err(Error::Signal(signal)),
            Ok(Event::Crashed) => {
                thread::sleep(AFTER_CRASH);
                return Err(Error::Crash);
            }
            Ok(Event::Gone) => return Ok(is_up),
            Err(_) => return Err(remote::Error::Timeout(timeout).into()),
        }
    }
}

fn pass_keys(mut keys: PipeWriter, events: &Sender<Event>) -> io::Result<()> {
    let (mut buffer, mut last) = ([0; 1024], b'\n');
    while let Ok(length @ 1..) = remote::read_input(&mut buffer).inspect_err(|error| note(error)) {
        let _ = events.send(Event::Typed);
        keys.write_all(&buffer[..length])?;
        last = buffer[length - 1];
    }
    keys.write_all(if matches!(last, b'\n' | b'\r') { b"" } else { b"\n" })?;
    keys.write_all(AT_END_OF_INPUT)
}

/// Copies the serial console to standard output until QEMU has gone.
fn show(mut console: PipeReader, verbose: bool, events: &Sender<Event>) -> Transcript {
    let (mut transcript, mut buffer) =
        (Transcript { has_begun: verbose, ..Transcript::default() }, [0; 4096]);
    while let Ok(length @ 1..) = console.read(&mut buffer) {
        let text = transcript.take(&buffer[..length], |event| _ = events.send(event));
        // The machine goes on without a reader, as a real one does.
        let _ = io::stdout().write_all(&text).and_then(|()| io::stdout().flush());
    }
    let _ = events.send(Event::Gone);
    transcript
}

/// Follows what comes out of the serial port. The firmware's part is held back, since it clears the terminal.
#[derive(Default)]
struct Transcript {
    has_begun: bool,
    is_up: bool,
    in_crash_report: bool,
    /// The end of the firmware's part, or else the start of the current line.
    kept: Vec<u8>,
    after_return: bool,
}

impl Transcript {
    const MOST_KEPT: usize = 1024;

    /// Returns what to show, with the host's line endings.
    fn take(&mut self, bytes: &[u8], mut tell: impl FnMut(Event)) -> Vec<u8> {
        let mut shown = Vec::new();
        for &byte in bytes {
            if !self.has_begun {
                self.kept.drain(..self.kept.len().saturating_sub(Self::MOST_KEPT));
                self.kept.push(byte);
                if self.kept.ends_with(FIRST_WORDS) {
                    (self.has_begun, self.kept) = (true, FIRST_WORDS.into());
                    shown.extend(FIRST_WORDS);
                }
                continue;
            }
            if std::mem::replace(&mut self.after_return, byte == b'\r') && byte != b'\n' {
                shown.push(b'\r');
            }
            match byte {
                b'\r' => continue,
                b'\n' => self.end_line().into_iter().for_each(&mut tell),
                _ => self.kept.extend((self.kept.len() < Self::MOST_KEPT).then_some(byte)),
            }
            shown.push(byte);
        }
        shown
    }

    fn end_line(&mut self) -> Option<Event> {
        let line = std::mem::take(&mut self.kept);
        self.in_crash_report |= line.starts_with(CRASH_BEGINS.as_bytes());
        if self.in_crash_report && line == CRASH_ENDS.as_bytes() {
            return Some(Event::Crashed);
        }
        let comes_up = line == CONSOLE_IS_UP.as_bytes() && !std::mem::replace(&mut self.is_up, true);
        comes_up.then_some(Event::ConsoleIsUp)
    }

    fn firmwares_last_words(&self) -> Option<String> {
        let words = String::from_utf8_lossy(&self.kept).replace('\r', "").replace('\x1b', "^[");
        (!self.has_begun && !words.trim().is_empty()).then(|| words.trim().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_words_are_shown_and_followed_however_they_are_split() {
        let stream = "\x1b[2JBdsDxe\r\n\x1b[0mboot: memory\r\nboot: console\r\nboot: console\r\n> ab\r> a\r\n\
                      END OF CRASH REPORT\r\nKERNEL CRASH: x\r\nEND OF CRASH REPORT\r\n";
        for size in 1..=stream.len() {
            let (mut transcript, mut shown, mut events) = (Transcript::default(), Vec::new(), Vec::new());
            for piece in stream.as_bytes().chunks(size) {
                shown.extend(transcript.take(piece, |event| events.push(event)));
            }
            assert_eq!(shown, stream[stream.find("boot").unwrap()..].replace("\r\n", "\n").as_bytes());
            assert!(matches!(events[..], [Event::ConsoleIsUp, Event::Crashed]));
            assert_eq!(transcript.firmwares_last_words(), None);
        }
        let mut transcript = Transcript::default();
        assert_eq!(transcript.take(b"\x1b[2Jpanicked\r\n", drop), b"");
        assert_eq!(transcript.firmwares_last_words().unwrap(), "^[[2Jpanicked");
    }
}
