//! One user's script, prompt and jobs.
//!
//! Commands come from the script, then from the host's command or else the prompt. A failed line
//! does not stop a script, since nobody may be there to start it again, but the first failure is
//! the session's status. Nothing ends while a job is running, so no result is lost to `poweroff`.

use crate::Power;
use crate::channel::Channel;
use crate::complete::{Completion, Sources, complete};
use crate::editor::{Editor, Entered, MAX_LINE};
use crate::files;
use crate::job::{Input, Job};
use alloc::{collections::VecDeque, format, string::String, sync::Arc, vec::Vec};
use console::{AnyCommand, Command, Exit, Stream, USAGE_STATUS};
use link::bundle::Manifest;
use link::message::{CHUNK, ExtraToHost, ToHost};
use link::words::{self, Line};

const PROMPT: &str = "bareperf> ";
const CTRL_C: u8 = 3;
const MAX_BACKGROUND: usize = 16;
/// A line that needs no more than this is run however little memory is left.
const SHORT_LINE_BYTES: usize = 256 << 10;
/// The status of a script that Ctrl-C cut short, as in a shell.
const INTERRUPTED: u8 = 130;

/// A `poweroff` or a `reboot`.
#[derive(Clone, Copy)]
pub struct Request {
    pub power: Power,
    /// Whether it is to happen even with a result unsaved.
    pub force: bool,
}

/// How a session ended.
#[derive(Clone, Copy)]
pub struct End {
    pub status: u8,
    pub power: Option<Request>,
}

enum State {
    /// About to take the next command.
    Ready,
    Editing,
    Running(Arc<Job>),
    /// In `wait`.
    Waiting,
    /// Waiting for background jobs, with nothing to follow.
    Leaving,
    /// Sending the files that the host asked to get.
    Sending(Arc<Job>),
    Ended,
}

pub struct Session {
    channel: Arc<Channel>,
    orders: Arc<Manifest>,
    state: State,
    /// How many lines of the script have been taken, and where the rest begins.
    script: (usize, usize),
    command: Option<Vec<String>>,
    /// The number of the script's line that is being run.
    line: Option<usize>,
    editor: Editor,
    /// Whether the editor holds a line for a program.
    typing_input: bool,
    keys: VecDeque<u8>,
    keys_ended: bool,
    /// Whether the host owes an answer to `NeedInput` or `FillInbox`.
    asked: bool,
    /// Each background job, with its number and command.
    background: Vec<(usize, String, Arc<Job>)>,
    /// The first failure among them since the last `wait`.
    background_status: u8,
    script_status: u8,
    status: u8,
    power: Option<Request>,
    orders_taken: u64,
    /// Set when a command ends at the machine's own terminal. The next waits until the output has
    /// been shown and saved, so that neither disturbs it, and a hang in it loses nothing.
    held: bool,
}

fn first_failure(first: u8, second: u8) -> u8 {
    if first != 0 { first } else { second }
}

impl Session {
    pub fn new(channel: Arc<Channel>, mut orders: Manifest, columns: Option<usize>) -> Self {
        orders.entries = Vec::new();
        Self {
            state: State::Ready,
            script: (0, 0),
            command: Some(orders.command.clone()).filter(|command| !command.is_empty()),
            line: None,
            editor: Editor::new(columns.unwrap_or(80)),
            typing_input: false,
            keys: VecDeque::new(),
            keys_ended: false,
            asked: false,
            background: Vec::new(),
            background_status: 0,
            script_status: 0,
            status: 0,
            power: None,
            orders_taken: 0,
            held: false,
            channel,
            orders: Arc::new(orders),
        }
    }

    fn has_prompt(&self) -> bool {
        self.orders.command.is_empty() || !self.channel.is_hosted()
    }

    /// Takes a key from the machine's own terminal, which cannot be told to wait.
    pub fn key(&mut self, key: u8) {
        if self.keys.len() < CHUNK || key == CTRL_C {
            self.keys.push_back(key);
        }
    }

    /// Takes the host's answer to `NeedInput`.
    pub fn input(&mut self, bytes: &[u8]) {
        self.asked = false;
        if self.has_prompt() {
            self.keys.extend(bytes);
            self.keys_ended = bytes.is_empty();
        } else {
            self.channel.update(|state| {
                state.input.extend(bytes);
                (state.input_ended, state.input_wanted) = (bytes.is_empty(), false);
            });
        }
    }

    /// Takes the host's answer to `FillInbox`.
    pub fn inbox_filled(&mut self, length: usize) {
        self.asked = false;
        let filled = 0..length.min(CHUNK);
        self.channel.update(|state| (state.in_inbox, state.input_wanted) = (filled, false));
    }

    /// Takes a Ctrl-C that has overtaken the keys, and drops them as a terminal does.
    pub fn interrupt_now(&mut self) {
        self.keys.clear();
        self.interrupt();
    }

    /// Ctrl-C: for the command in the foreground, or for the jobs that are being waited for.
    fn interrupt(&mut self) {
        self.orders_taken += 1;
        self.channel.discard_text();
        if self.has_prompt() {
            self.channel.print(Stream::Out, "^C\n");
        }
        if self.script.1 < self.orders.script.len() || self.command.is_some() {
            self.script.1 = self.orders.script.len();
            self.command = None;
            self.script_status = first_failure(self.script_status, INTERRUPTED);
            self.interrupt_background();
        } else if matches!(self.state, State::Waiting | State::Leaving) {
            self.interrupt_background();
        }
        match &self.state {
            State::Running(job) => job.interrupt(),
            State::Editing => self.state = State::Ready,
            _ => {}
        }
        self.typing_input = false;
    }

    fn interrupt_background(&self) {
        self.background.iter().for_each(|(_, _, job)| job.interrupt());
    }

    pub fn is_held(&self) -> bool {
        self.held
    }

    pub fn release(&mut self) {
        if core::mem::take(&mut self.held) {
            self.wake();
        }
    }

    pub fn wake(&self) {
        self.channel.shell.wake_by_ref();
    }

    /// Whether no command runs, and the script has none left to start.
    pub fn is_at_rest(&self) -> bool {
        let mut lines = self.orders.script[self.script.1..].split(['\r', '\n']).map(str::trim);
        let has_more = lines.any(|line| !line.is_empty() && !line.starts_with('#')) || self.command.is_some();
        self.background.is_empty()
            && !matches!(self.state, State::Running(_))
            && (!has_more || self.power.is_some())
    }

    /// How many commands and Ctrl-Cs there have been.
    pub fn orders_taken(&self) -> u64 {
        self.orders_taken
    }

    /// Goes on with the prompt, if the session had ended.
    pub fn stay(&mut self) {
        if matches!(self.state, State::Ended) {
            (self.script.1, self.command) = (self.orders.script.len(), None);
            (self.state, self.power) = (State::Ready, None);
        }
    }

    /// Prints the shell's own words, above the line that is being typed.
    pub fn announce(&mut self, text: &str) {
        let fresh_line = if self.channel.lock().mid_line { "\n" } else { "" };
        self.channel.print(Stream::Err, &format!("{fresh_line}bareperf: {text}\n"));
        if matches!(self.state, State::Editing) {
            let mut echo = String::new();
            self.editor.show_again(&mut echo);
            self.channel.print(Stream::Out, &echo);
        }
    }

    /// Does all that can be done without waiting.
    pub fn advance(&mut self) -> Option<End> {
        while self.step() {}
        if matches!(self.state, State::Ended) {
            return Some(End { status: first_failure(self.script_status, self.status), power: self.power });
        }
        let has_room = match self.has_prompt() {
            true => self.keys.len() < CHUNK && !self.keys_ended,
            false => self.channel.lock().input_wanted,
        };
        if has_room && self.channel.is_hosted() && !core::mem::replace(&mut self.asked, true) {
            match self.channel.kernel.inbox().filter(|_| !self.has_prompt()) {
                Some(_) => self.channel.send_extra(ExtraToHost::FillInbox, &[]),
                None => self.channel.send(ToHost::NeedInput),
            }
        }
        None
    }

    /// Takes one step, if it can.
    fn step(&mut self) -> bool {
        self.reap();
        match &self.state {
            State::Ready if !self.held => self.take_command(),
            State::Editing => return self.edit_command(),
            State::Running(job) if let Some(exit) = job.exit() => self.finish(exit),
            State::Waiting if self.background.is_empty() => {
                let status = core::mem::take(&mut self.background_status);
                self.finish(Exit::Status(status));
            }
            State::Leaving if self.background.is_empty() => self.leave(),
            State::Sending(job) if let Some(exit) = job.exit() => {
                self.status = first_failure(self.status, u8::from(exit != Exit::Status(0)));
                self.state = State::Ended;
            }
            // A Ctrl-C behind other keys is meant for the command that they spell.
            State::Ready if self.keys.front() != Some(&CTRL_C) => return false,
            State::Ended => return false,
            _ => return self.serve_job(),
        }
        true
    }

    fn take_command(&mut self) {
        let (orders, (taken, start)) = (self.orders.clone(), self.script);
        if let Some((text, rest)) = words::first_line(&orders.script[start..]) {
            (self.line, self.script) = (Some(taken + 1), (taken + 1, orders.script.len() - rest.len()));
            let bytes = words::memory_needed(text.split_whitespace());
            if bytes > SHORT_LINE_BYTES && bytes > self.channel.kernel.spare_memory() {
                return self.refuse(&"there is no memory for so long a line");
            }
            if words::split(text) != Ok(Line::default()) {
                self.channel.print(Stream::Err, &format!("{PROMPT}{}\n", text.trim()));
            }
            return self.run_text(text, Input::Nothing);
        }
        self.line = None;
        if let Some(words) = self.command.take() {
            let input = if self.has_prompt() { Input::Nothing } else { Input::Host };
            self.run(Line { words, background: false }, input);
        } else if self.has_prompt() {
            let mut echo = String::from(if self.channel.lock().mid_line { "\n" } else { "" });
            self.editor.begin(PROMPT, &mut echo);
            self.channel.print(Stream::Out, &echo);
            self.state = State::Editing;
        } else {
            self.state = State::Leaving;
        }
    }

    /// Gives the editor the keys before the next Ctrl-C, until one completes something.
    fn edit(&mut self) -> Option<Entered> {
        let (mut echo, mut entered) = (String::new(), None);
        while let (None, Some(&key)) = (&entered, self.keys.front().filter(|&&key| key != CTRL_C)) {
            self.keys.pop_front();
            match self.state {
                State::Editing if key == b'\t' => self.tab(&mut echo),
                _ => entered = self.editor.feed(key, &mut echo),
            }
        }
        if entered.is_none() && self.keys.is_empty() && self.keys_ended {
            // The last line of a file may lack its line feed.
            entered = self.editor.finish(&mut echo);
        }
        self.channel.print(Stream::Out, &echo);
        if entered == Some(Entered::TooLong) {
            self.channel.complain(format_args!("a typed line may have at most {MAX_LINE} characters"));
        }
        entered
    }

    /// Nobody types as fast as the keys come, so text that is waiting already was pasted or piped.
    fn tab(&mut self, echo: &mut String) {
        let next = self.keys.iter().take(MAX_LINE).find(|&&key| key != b'\t');
        let pasted = next.copied().filter(|&key| key == b'\n' || key >= b' ' && key != 0x7f);
        let (kernel, orders) = (&*self.channel.kernel, &self.orders);
        let sources = Sources { kernel, directory: &orders.cwd, environment: &orders.env };
        let completion = complete(&self.editor.before_cursor(), pasted, &sources);
        // Tabs that have piled up would only repeat a listing.
        while pasted.is_none()
            && matches!(completion, Completion::Choices(_))
            && self.keys.pop_front_if(|key| *key == b'\t').is_some()
        {}
        self.editor.complete(completion, echo);
    }

    /// Acts on a Ctrl-C among the keys, which also drops what was typed ahead of it.
    fn take_ctrl_c(&mut self) -> bool {
        let Some(position) = self.keys.iter().position(|&key| key == CTRL_C) else { return false };
        self.keys.drain(..=position);
        self.interrupt();
        true
    }

    fn edit_command(&mut self) -> bool {
        match self.edit() {
            Some(Entered::Line(text)) => self.run_text(&text, Input::Typed),
            Some(Entered::TooLong) => self.finish(Exit::Status(USAGE_STATUS)),
            Some(Entered::End) if self.channel.is_hosted() => {
                self.channel.print(Stream::Out, "\n");
                self.state = State::Leaving;
            }
            Some(Entered::End) => {}
            None => return self.take_ctrl_c(),
        }
        true
    }

    /// Keys wait for the next prompt, unless the program in the foreground reads them first.
    fn serve_job(&mut self) -> bool {
        if !matches!(&self.state, State::Running(job) if job.input == Input::Typed && self.channel.lock().input_wanted)
        {
            return self.take_ctrl_c();
        }
        if !core::mem::replace(&mut self.typing_input, true) {
            self.editor.begin("", &mut String::new());
        }
        let Some(entered) = self.edit() else { return self.take_ctrl_c() };
        self.typing_input = false;
        self.channel.update(|state| {
            state.input_wanted = entered == Entered::TooLong;
            state.input_ended = entered == Entered::End;
            if let Entered::Line(text) = entered {
                state.input.extend(text.bytes().chain([b'\n']));
            }
        });
        true
    }

    fn refuse(&mut self, reason: &dyn core::fmt::Display) {
        let place = self.line.map(|number| format!("line {number} of the script: ")).unwrap_or_default();
        self.channel.complain(format_args!("{place}{}", format!("{reason}").trim_end()));
        self.finish(Exit::Status(USAGE_STATUS));
    }

    fn run_text(&mut self, text: &str, input: Input) {
        match words::split(text) {
            Ok(line) => self.run(line, input),
            Err(error) => self.refuse(&error),
        }
    }

    fn run(&mut self, Line { words, background }: Line, input: Input) {
        self.state = State::Ready;
        let Some(name) = words.first().map(|name| name.to_ascii_lowercase()) else { return };
        self.orders_taken += 1;
        match name.as_str() {
            "wait" | "jobs" | "exit" if words.len() > 1 || background => {
                self.refuse(&format_args!("nothing may follow `{name}`"));
            }
            "wait" => self.state = State::Waiting,
            "jobs" => {
                for (number, text, _) in &self.background {
                    self.channel.print(Stream::Out, &format!("[{number}] {text}\n"));
                }
                self.finish(Exit::Status(0));
            }
            "exit" if self.channel.is_hosted() => self.state = State::Leaving,
            "exit" => self.refuse(&"this is the machine's own console; try `poweroff` or `reboot`"),
            _ if background && self.background.len() == MAX_BACKGROUND => {
                self.refuse(&format_args!(
                    "at most {MAX_BACKGROUND} jobs may run in the background; try `wait`"
                ));
            }
            _ => match AnyCommand::parse(&words) {
                Ok(AnyCommand::Basic(Command::Reboot)) => self.finish(Exit::Reboot),
                Ok(AnyCommand::Basic(Command::Poweroff)) => self.finish(Exit::Poweroff),
                Ok(AnyCommand::Forced(exit)) => {
                    self.finish(exit);
                    self.power = self.power.map(|request| Request { force: true, ..request });
                }
                Ok(command) => self.start(command, background.then(|| words.join(" ")), input),
                Err(error) => self.refuse(&error),
            },
        }
    }

    fn start(&mut self, command: AnyCommand, background: Option<String>, input: Input) {
        let input = if background.is_some() { Input::Nothing } else { input };
        let work = move |machine: &mut dyn console::Machine, job: Arc<Job>| {
            console::execute_any(&command, machine, job)
        };
        match (Job::start(&self.channel, &self.orders, input, work), background) {
            (Err(error), _) => self.refuse(&format_args!("cannot start the command: {error}")),
            (Ok(job), None) => self.state = State::Running(job),
            (Ok(job), Some(text)) => {
                let number = self.background.last().map_or(1, |(last, ..)| last + 1);
                self.background.push((number, text, job));
                self.status = 0;
            }
        }
    }

    /// Notes the background jobs that have ended.
    fn reap(&mut self) {
        self.background.retain(|(number, text, job)| {
            let Some(exit) = job.exit() else { return true };
            let status = if let Exit::Status(status) = exit { status } else { 0 };
            self.background_status = first_failure(self.background_status, status);
            let fresh_line = if self.channel.lock().mid_line { "\n" } else { "" };
            let outcome = if status == 0 { "done".into() } else { format!("status {status}") };
            self.channel.print(Stream::Err, &format!("{fresh_line}[{number}] {outcome}: {text}\n"));
            if matches!(self.state, State::Editing) {
                self.held = !self.channel.is_hosted();
                let mut echo = String::new();
                self.editor.show_again(&mut echo);
                self.channel.print(Stream::Out, &echo);
            }
            false
        });
    }

    fn finish(&mut self, exit: Exit) {
        (self.status, self.power) = match exit {
            Exit::Status(status) => (status, None),
            Exit::Poweroff => (0, Some(Request { power: Power::Off, force: false })),
            Exit::Reboot => (0, Some(Request { power: Power::Restart, force: false })),
        };
        if self.line.is_some() {
            self.script_status = first_failure(self.script_status, self.status);
        }
        self.state = if self.power.is_some() { State::Leaving } else { State::Ready };
        (self.held, self.typing_input) = (!self.channel.is_hosted(), false);
        let mut state = self.channel.lock();
        (state.input, state.in_inbox, state.input_ended, state.input_wanted) = Default::default();
    }

    fn leave(&mut self) {
        self.status = first_failure(self.status, self.background_status);
        self.state = State::Ended;
        if self.channel.is_hosted() && !self.orders.get.is_empty() {
            match Job::start(&self.channel, &self.orders, Input::Nothing, files::send_wanted) {
                Ok(job) => self.state = State::Sending(job),
                Err(error) => {
                    self.channel.complain(format_args!("cannot send the files back: {error}"));
                    self.status = first_failure(self.status, 1);
                }
            }
        }
    }
}
