//! The prompt, boot scripts, jobs and the machine's end of the link.
//!
//! One thread runs the shell and never waits for anything but its next wake-up, so Ctrl-C and the
//! link stay alive whatever a command does. Each command is a job on a thread of its own.
//!
//! A session is one user's script, prompt and jobs. The machine's own terminal has one, for as
//! long as the machine is up, and a host has one for each of its runs. Jobs reach their session's
//! user through a channel, which is the only state that threads share.

#![no_std]

extern crate alloc;

mod channel;
mod complete;
mod editor;
mod files;
mod hosted;
mod job;
mod keeper;
mod made;
mod platform;
mod questions;
mod serial;
mod session;
mod switch;
mod terminal;
mod wanted;

pub use platform::{Devices, Inbox, Kernel, Node, Port, Results, Screen, Thread, Work};
pub use questions::Questions;

use alloc::{sync::Arc, vec, vec::Vec};
use channel::{Channel, Route};
use hosted::Hosted;
use keeper::Keeper;
use link::bundle::Bundle;
use serial::Serial;
use session::Session;
use switch::Switch;
use terminal::Terminal;

/// The memory that a bundle's files leave, so that a command can start.
const LEFT_BY_FILES: usize = 2 << 20;

/// What the shell leaves for the kernel to do, with all output delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    /// Turn the machine off.
    Off,
    /// Restart it.
    Restart,
}

/// Fills the file tree from `bundle`, follows its orders, and serves the console until someone
/// asks for the power to be cut. Needs a stack of 256 KiB.
pub fn run(
    thread: &mut dyn Thread,
    kernel: Arc<dyn Kernel>,
    devices: Devices,
    bundle: Bundle<'static>,
) -> Power {
    if let Some(port) = &devices.bulk {
        port.write(&Vec::from(link::message::GREETING));
    }
    let keeper = devices.results.map(|results| Keeper::new(results, kernel.clone(), &bundle));
    let results = keeper.map(|keeper| Arc::new(spin::Mutex::new(keeper)));
    let route = devices.bulk.clone().map_or(Route::Terminal(results.clone()), Route::Bulk);
    let channel = Channel::new(kernel.clone(), thread.waker(), route);
    for (entry, contents) in bundle.entries() {
        if kernel.spare_memory() < LEFT_BY_FILES {
            channel
                .complain(format_args!("out of memory: {} and the files after it are left out", entry.path));
            break;
        }
        files::install(&channel, entry, contents.into());
    }
    if let Some(port) = devices.bulk {
        return serve_bulk(thread, &*port, Hosted::running(channel, bundle.manifest));
    }
    let columns = devices.screen.as_ref().filter(|_| devices.serial.is_none()).map(|screen| screen.size().0);
    let session = Session::new(channel.clone(), bundle.manifest, columns);
    let serial = devices.serial.map(|port| Serial::new(port, kernel, thread.waker()));
    let terminal = Terminal::new(channel, devices.screen, results.clone());
    serve_terminal(thread, session, terminal, serial, Switch::new(results))
}

fn serve_bulk(thread: &mut dyn Thread, port: &dyn Port, mut hosted: Hosted) -> Power {
    let mut buffer = vec![0; 16 << 10];
    loop {
        while let length @ 1.. = port.read(&mut buffer) {
            hosted.decoder.feed(&buffer[..length]);
        }
        hosted.advance(None);
        if let Some(end) = hosted.end {
            return end.power.map_or(Power::Off, |request| request.power);
        }
        thread.rest(None);
    }
}

fn serve_terminal(
    thread: &mut dyn Thread,
    mut session: Session,
    mut terminal: Terminal,
    mut serial: Option<Serial>,
    mut switch: Switch,
) -> Power {
    loop {
        terminal.read_keyboard(&mut session);
        if let Some(serial) = &mut serial {
            let sessions = serial.sessions;
            serial.receive(&mut |key| {
                terminal.stop_paging();
                session.key(key);
            });
            if serial.sessions != sessions {
                switch.end_wait();
            }
            switch.ask(serial.advance(&switch), &session);
        }
        switch.ask(session.advance().and_then(|end| end.power), &session);
        let is_busy = !session.is_at_rest() || serial.as_ref().is_some_and(Serial::has_host);
        terminal.set_busy(is_busy);
        if terminal.show(serial.as_mut())
            && let Some(power) = switch.advance(&mut session, terminal.log(), is_busy, || thread.now_ns())
            && serial.as_ref().is_none_or(Serial::is_idle)
        {
            return power;
        }
        let retry = switch.poll_after_ns(&session, is_busy, || thread.now_ns());
        let polls = [serial.as_ref().and_then(Serial::poll_after_ns), terminal.poll_after_ns(), retry];
        thread.rest(polls.into_iter().flatten().min());
    }
}
