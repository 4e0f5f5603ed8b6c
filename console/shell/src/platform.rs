//! What the shell needs from the kernel and its devices.
//!
//! Only [`Thread::rest`] may sleep. A device that has something new wakes the shell's thread, whose waker
//! the kernel gave it.

use crate::Questions;
use alloc::{borrow::Cow, boxed::Box, string::String, sync::Arc, vec::Vec};
use console::{IoError, Machine};
use core::task::Waker;
use link::bundle::{Entry, Kind};

/// The shell's own thread.
pub trait Thread {
    /// The handle that ends [`rest`](Self::rest).
    fn waker(&self) -> Waker;
    /// Lets other threads run, even if woken already, then sleeps until woken or for `at_most_ns`.
    fn rest(&mut self, at_most_ns: Option<u64>);
    /// A monotonic clock. It is read only when a result is unsaved, or has just been saved.
    fn now_ns(&self) -> u64 {
        0
    }
}

/// What a job's thread runs.
pub type Work = Box<dyn FnOnce(&mut dyn Machine) + Send>;

/// Threads, memory and the file tree. Paths are absolute.
pub trait Kernel: Send + Sync {
    /// Runs `work` on a new thread.
    fn spawn(&self, work: Work) -> Result<(), IoError>;
    /// How many bytes could be allocated without touching what the kernel keeps for itself.
    fn spare_memory(&self) -> usize;
    /// Adds or replaces `entry` in the tree, making its directories. Only a file has `contents`.
    fn install(&self, entry: &Entry, contents: Cow<'static, [u8]>) -> Result<(), IoError>;
    /// Adds or replaces a file that is `pieces` end to end. A kernel should do so without holding them twice.
    fn install_pieces(&self, path: &str, pieces: Vec<Vec<u8>>) -> Result<(), IoError> {
        let contents = pieces.concat();
        let kind =
            Kind::File { size: contents.len() as u64, executable: false, host_path: None, digest: None };
        self.install(&Entry { path: path.into(), kind }, contents.into())
    }
    /// Takes a file out of the tree, if that can be done.
    fn discard(&self, _path: &str) {}
    /// The names of the machine's events, as [`console::event_names`] gives them.
    fn event_names(&self) -> Vec<String> {
        Vec::new()
    }
    /// Describes `path`, following links.
    fn node(&self, path: &str) -> Result<Node, IoError>;
    /// The names in a directory, without following links.
    fn list(&self, path: &str) -> Result<Vec<(String, Node)>, IoError>;
    /// Those of them that `--get` takes: all, unless the tree lies over the host's.
    fn list_written(&self, path: &str) -> Result<Vec<(String, Node)>, IoError> {
        self.list(path)
    }
    /// Reads from a file, and returns fewer bytes than asked only at its end.
    fn read_at(&self, path: &str, offset: u64, buffer: &mut [u8]) -> Result<usize, IoError>;
    /// A number that `path` keeps only while its contents stay the same, if that can be told without reading them.
    fn stamp(&self, _path: &str) -> Option<u64> {
        None
    }
    /// A whole file.
    fn read(&self, path: &str) -> Result<Cow<'static, [u8]>, IoError>;
    /// The same machine with a new tree that lies over the host's, which it reads through these questions.
    fn with_host_files(&self, _: Arc<Questions>) -> Result<Arc<dyn Kernel>, IoError> {
        Err(IoError::Other("this kernel does not do that".into()))
    }
    /// The paths that programs have looked for in vain since the last call, the last first.
    fn take_missed(&self) -> Vec<Vec<u8>> {
        Vec::new()
    }
    /// The machine's [inbox](link::inbox), if its host gave it one.
    fn inbox(&self) -> Option<&dyn Inbox> {
        None
    }
}

/// Memory that the host fills with standard input.
pub trait Inbox {
    /// Fills `buffer` with the input from `offset` on. It ends within a [chunk](link::message::CHUNK).
    fn read(&self, offset: usize, buffer: &mut [u8]);
}

/// What a name in the tree is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    /// A regular file.
    File {
        /// Its length in bytes.
        size: u64,
        /// Whether it may be run.
        executable: bool,
    },
    /// A directory.
    Directory,
    /// A link, a device or a pipe.
    Other,
}

/// A stream of bytes to and from the outside.
pub trait Port: Send + Sync {
    /// Takes bytes that have arrived, and says how many. A bulk device is given several pages.
    fn read(&self, buffer: &mut [u8]) -> usize;
    /// Accepts what it has room for, and says how much. A bulk device accepts everything, and is
    /// given only heap memory, so it need not copy.
    fn write(&self, bytes: &[u8]) -> usize;
    /// Whether all that it accepted has left the machine, or never will.
    fn is_idle(&self) -> bool {
        true
    }
    /// In how many nanoseconds it must be read again, if no interrupt can be relied on to say so.
    fn poll_after_ns(&self) -> Option<u64> {
        None
    }
}

/// The machine's own screen and keyboard.
pub trait Screen: Send {
    /// Its columns and rows.
    fn size(&self) -> (usize, usize);
    /// Shows UTF-8 text, which may be split anywhere. A line feed also returns the cursor. The
    /// shell moves it otherwise only by carriage return and backspace, which erase nothing.
    fn write(&mut self, text: &[u8]);
    /// Takes the keys that have been pressed, as a VT100 would send them, and says how many bytes.
    fn read(&mut self, keys: &mut [u8]) -> usize;
    /// In how many nanoseconds it must be read again, if no interrupt can be relied on to say so.
    fn poll_after_ns(&self) -> Option<u64> {
        None
    }
    /// Is told whether a command may be measuring, so that it can put off what would disturb that.
    fn set_busy(&mut self, _is_busy: bool) {}
}

/// The results area on the machine's own USB stick. An error is a sentence for the user.
/// What fails is offered again later.
pub trait Results: Send {
    /// Adds to the console's log. Called between commands, unless a great deal is printed.
    fn log(&mut self, text: &[u8]) -> Result<(), String>;
    /// Saves a whole file, which is `pieces` end to end, under the name that the user typed.
    fn save(&mut self, name: &str, pieces: &[Vec<u8>]) -> Result<(), String>;
    /// The same for `size` bytes that `read` gives from any offset. It should not hold them all at once.
    fn save_from(
        &mut self,
        name: &str,
        size: u64,
        read: &mut dyn FnMut(u64, &mut [u8]),
    ) -> Result<(), String> {
        let mut contents = alloc::vec![0; size as usize];
        read(0, &mut contents);
        self.save(name, &[contents])
    }
    /// What the user should know although saving works.
    fn take_warning(&mut self) -> Option<String> {
        None
    }
    /// For how many nanoseconds `poweroff` and `reboot` wait for an unsaved result; `None` is for ever.
    fn patience_ns(&self) -> Option<u64> {
        Some(0)
    }
}

/// The ways in and out that a machine has.
#[derive(Default)]
pub struct Devices {
    /// A lossless stream to the host that booted it. With one, the rest are not used.
    pub bulk: Option<Arc<dyn Port>>,
    /// A serial console, for a terminal or a host.
    pub serial: Option<Arc<dyn Port>>,
    /// A screen.
    pub screen: Option<Box<dyn Screen>>,
    /// A results area.
    pub results: Option<Box<dyn Results>>,
}
