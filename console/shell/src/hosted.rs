//! One run for a host: its request, the files that it uploads, and then its session.

use crate::Questions;
use crate::channel::{Channel, Route};
use crate::files;
use crate::platform::Node;
use crate::session::{End, Session};
use crate::switch::Switch;
use alloc::{
    borrow::Cow, collections::VecDeque, format, string::String, string::ToString, sync::Arc, vec::Vec,
};
use link::bundle::{self, Entry, Kind, Manifest};
use link::message::{CHUNK, Decoder, ExtraToHost, ExtraToMachine, KNOWS_MISSED, ToHost, ToMachine};

/// The status of a run that the link itself could not carry out.
const FAILED: u8 = 125;
const NO_ROOM: &str = "the machine has no memory for the script and the list of files";

enum Stage {
    Listening,
    /// The orders, and for each file still to come its index and what has come of it.
    Receiving(Manifest, VecDeque<(usize, Vec<u8>)>),
    Running(Session),
}

pub struct Hosted {
    pub channel: Arc<Channel>,
    pub decoder: Decoder,
    /// Set once the exit status has been sent.
    pub end: Option<End>,
    stage: Stage,
    /// For a run that reads the files of a host on the serial line.
    questions: Option<Arc<Questions>>,
}

impl Hosted {
    /// For a host that has yet to say what it wants.
    pub fn listening(channel: Arc<Channel>) -> Self {
        Self { channel, decoder: Decoder::default(), end: None, stage: Stage::Listening, questions: None }
    }

    /// For the host that booted the machine with `orders`.
    pub fn running(channel: Arc<Channel>, orders: Manifest) -> Self {
        let mut hosted = Self::listening(channel);
        hosted.stage = Stage::start(&hosted.channel, orders);
        hosted
    }

    /// Acts on the messages in the decoder, and moves the session on. The host is told if `switch` will not obey.
    pub fn advance(&mut self, switch: Option<&Switch>) {
        if self.end.is_some() {
            self.decoder = Decoder::default();
            return;
        }
        self.end = match (self.digest(), &mut self.stage) {
            (Err(reason), _) => {
                self.channel.complain(format_args!("{reason}"));
                Some(End { status: FAILED, power: None })
            }
            (Ok(()), Stage::Running(session)) => session.advance(),
            _ => None,
        };
        if let Some(questions) = self.questions.as_ref().filter(|_| self.end.is_none()) {
            questions.send(&self.channel);
        }
        if let Some(end) = self.end {
            if let Some(reason) = end.power.and_then(|request| switch?.why_wait(request)) {
                self.channel.complain(format_args!("{reason}"));
            }
            self.channel.send(ToHost::Exit(end.status));
        }
    }

    fn digest(&mut self) -> Result<(), String> {
        while self.digest_extras()?
            && let Some((message, data)) = self.decoder.take().map_err(|error| error.to_string())?
        {
            let channel = &self.channel;
            match (message, &mut self.stage) {
                (ToMachine::Request, Stage::Listening) => self.stage = Stage::request(channel, data)?,
                (ToMachine::Upload, Stage::Receiving(orders, wanted)) => {
                    let Some((index, contents)) = wanted.front_mut() else { continue };
                    let entry = &orders.entries[*index];
                    if (contents.len() + data.len()) as u64 > entry.size() {
                        return Err(format!("the host sent too much of {}", entry.path));
                    }
                    contents.extend_from_slice(data);
                    if contents.len() as u64 == entry.size() {
                        if !is_described(entry, contents) {
                            return Err(format!("{} changed while it was being sent", entry.path));
                        }
                        files::install(channel, entry, core::mem::take(contents).into());
                        wanted.pop_front();
                    }
                    if wanted.is_empty() {
                        self.stage = Stage::start(channel, core::mem::take(orders));
                    }
                }
                (ToMachine::Input, Stage::Running(session)) => session.input(data),
                (ToMachine::Interrupt, Stage::Running(session)) => session.interrupt_now(),
                (ToMachine::OutputClosed, _) => channel.update(|state| state.stdout_closed = true),
                _ => return Err(format!("the host sent {message:?} out of turn")),
            }
        }
        // The decoder's buffer doubles, and is there twice while it does.
        let awaited = self.decoder.awaited();
        if awaited > 2 * CHUNK && 3 * awaited > self.channel.kernel.spare_memory() {
            return Err(NO_ROOM.into());
        }
        Ok(())
    }

    /// Acts on the extra messages that come next, and says whether none is only partly here.
    fn digest_extras(&mut self) -> Result<bool, String> {
        while self.decoder.has_extra() {
            let Some((message, data)) = self.decoder.take_extra().map_err(|error| error.to_string())? else {
                return Ok(false);
            };
            match (message, &mut self.stage, &self.questions) {
                (ExtraToMachine::HostFiles, Stage::Listening, None) => {
                    let (old, questions) = (&self.channel, Questions::new(self.channel.shell.clone()));
                    let kernel = old.kernel.with_host_files(questions.clone());
                    if let Ok(kernel) = &kernel {
                        self.channel = Channel::new(kernel.clone(), old.shell.clone(), Route::Line);
                    }
                    // A failure comes after this, or it would pass for that of an older machine.
                    self.channel.send_extra(ExtraToHost::HostFiles, &[]);
                    kernel.map_err(|error| format!("cannot read the host's files: {error}"))?;
                    self.questions = Some(questions);
                }
                (ExtraToMachine::InboxFilled(length), Stage::Running(session), _) => {
                    session.inbox_filled(length as usize);
                }
                (ExtraToMachine::Answer { errno, size }, _, Some(questions)) => {
                    questions.receive(&self.channel, errno, size, data);
                }
                _ => return Err(format!("the host sent {message:?} out of turn")),
            }
        }
        Ok(true)
    }
}

impl Drop for Hosted {
    /// Jobs that are left see their user gone, and end.
    fn drop(&mut self) {
        self.channel.update(|state| state.closed = true);
        // The tree outlives this run, and another's --get would take the end of a file for the whole.
        let ends =
            self.channel.update(|state| Vec::from_iter(state.ends.intersection(&state.appended).cloned()));
        ends.iter().for_each(|path| self.channel.kernel.discard(path));
        self.questions.iter().for_each(|questions| questions.close());
        while self.channel.pop().is_some() {}
    }
}

impl Stage {
    fn start(channel: &Arc<Channel>, orders: Manifest) -> Self {
        channel.send(ToHost::Started);
        let columns = orders.columns.map(usize::from);
        Self::Running(Session::new(channel.clone(), orders, columns))
    }

    /// Installs what needs no upload, and asks for the rest once there is room for all of it.
    fn request(channel: &Arc<Channel>, header: &[u8]) -> Result<Self, String> {
        if Manifest::memory_needed(header) > channel.kernel.spare_memory() {
            return Err(NO_ROOM.into());
        }
        let (orders, length) = Manifest::parse(header).map_err(|error| error.to_string())?;
        channel.lock().knows_missed = header[length..].starts_with(KNOWS_MISSED);
        let mut wanted = VecDeque::new();
        for (index, entry) in orders.entries.iter().enumerate() {
            match already_here(channel, entry) {
                Some(contents) => files::install(channel, entry, contents),
                None => {
                    let room = files::reserve(channel, entry.size() as usize).map_err(|_| {
                        format!("the machine has no room for {}, of {} bytes", entry.path, entry.size())
                    })?;
                    wanted.push_back((index, room));
                }
            }
        }
        if wanted.is_empty() {
            return Ok(Self::start(channel, orders));
        }
        channel.send(ToHost::Want(wanted.iter().map(|(index, _)| *index as u32).collect()));
        Ok(Self::Receiving(orders, wanted))
    }
}

fn is_described(entry: &Entry, contents: &[u8]) -> bool {
    matches!(entry.kind, Kind::File { digest: Some(digest), .. } if digest == bundle::digest(contents))
}

/// The contents of `entry`, if it has none or the tree has them. The tree's own bytes are checked,
/// because a program may have changed them since they came.
fn already_here(channel: &Channel, entry: &Entry) -> Option<Cow<'static, [u8]>> {
    match (entry.size(), channel.kernel.node(&entry.path)) {
        (0, _) => Some(Cow::default()),
        (wanted, Ok(Node::File { size, .. })) if size == wanted => {
            channel.kernel.read(&entry.path).ok().filter(|contents| is_described(entry, contents))
        }
        _ => None,
    }
}
