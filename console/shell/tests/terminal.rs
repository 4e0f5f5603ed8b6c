//! The machine's own terminal, with a screen and a results area in memory.
//!
//! Only the shell's own commands are used, so no job needs a machine.

use bareperf_shell::{Devices, Kernel, Node, Power, Results, Screen, Thread, Work};
use console::IoError;
use link::bundle::{Bundle, Entry};
use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

const ROWS: usize = 5;

#[derive(Default)]
struct World {
    woken: AtomicBool,
    keys: Mutex<Vec<u8>>,
    shown: Mutex<Vec<u8>>,
    /// Each piece of the log that was saved, until the area has `room` for no more.
    log: Mutex<Vec<String>>,
    room: usize,
}

struct Device(Arc<World>);

impl Wake for World {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Relaxed);
    }
}

impl Screen for Device {
    fn size(&self) -> (usize, usize) {
        (200, ROWS)
    }

    fn write(&mut self, text: &[u8]) {
        self.0.shown.lock().unwrap().extend(text);
    }

    fn read(&mut self, keys: &mut [u8]) -> usize {
        let pressed = std::mem::take(&mut *self.0.keys.lock().unwrap());
        keys[..pressed.len()].copy_from_slice(&pressed);
        pressed.len()
    }
}

impl Results for Device {
    fn log(&mut self, text: &[u8]) -> Result<(), String> {
        let mut log = self.0.log.lock().unwrap();
        (log.len() < self.0.room)
            .then(|| log.push(String::from_utf8_lossy(text).into()))
            .ok_or("it is full".into())
    }

    fn save(&mut self, name: &str, _: &[Vec<u8>]) -> Result<(), String> {
        panic!("nothing here writes {name}")
    }
}

struct Empty;

impl Kernel for Empty {
    fn spawn(&self, _: Work) -> Result<(), IoError> {
        Err(IoError::Full)
    }

    fn spare_memory(&self) -> usize {
        0
    }

    fn install(&self, _: &Entry, _: Cow<'static, [u8]>) -> Result<(), IoError> {
        Err(IoError::Full)
    }

    fn node(&self, _: &str) -> Result<Node, IoError> {
        Err(IoError::NotFound)
    }

    fn list(&self, _: &str) -> Result<Vec<(String, Node)>, IoError> {
        Err(IoError::NotFound)
    }

    fn read_at(&self, _: &str, _: u64, _: &mut [u8]) -> Result<usize, IoError> {
        Err(IoError::NotFound)
    }

    fn read(&self, _: &str) -> Result<Cow<'static, [u8]>, IoError> {
        Err(IoError::NotFound)
    }
}

/// Types the next thing whenever the shell would sleep, and notes what had appeared by then.
struct User {
    world: Arc<World>,
    typing: VecDeque<&'static str>,
    seen: Vec<String>,
}

impl User {
    fn look(&mut self) {
        self.seen.push(String::from_utf8(std::mem::take(&mut self.world.shown.lock().unwrap())).unwrap());
    }
}

impl Thread for User {
    fn waker(&self) -> Waker {
        self.world.clone().into()
    }

    fn rest(&mut self, at_most_ns: Option<u64>) {
        assert_eq!(at_most_ns, None, "the shell set a timer");
        if !self.world.woken.swap(false, Relaxed) {
            self.look();
            let keys =
                self.typing.pop_front().unwrap_or_else(|| panic!("still waiting after {:?}", self.seen));
            self.world.keys.lock().unwrap().extend(keys.bytes());
        }
    }
}

/// What the screen showed before each of `typing` and at the end, and the saved log.
fn boot(script: &str, typing: &[&'static str], room: usize) -> (Vec<String>, Vec<String>) {
    let world = Arc::new(World { room, ..World::default() });
    let device = || Box::new(Device(world.clone()));
    let devices = Devices { screen: Some(device()), results: Some(device()), ..Devices::default() };
    let mut bundle = Bundle::default();
    bundle.manifest.script = script.into();
    let mut user = User { world: world.clone(), typing: typing.iter().copied().collect(), seen: Vec::new() };
    assert_eq!(bareperf_shell::run(&mut user, Arc::new(Empty), devices, bundle), Power::Off);
    user.look();
    let log = world.log.lock().unwrap().clone();
    (user.seen, log)
}

#[test]
fn a_script_never_waits_and_its_log_is_saved_after_each_command() {
    let (seen, log) = boot(&("jobs\n".repeat(20) + "poweroff"), &[], 100);
    assert_eq!(log, [vec!["bareperf> jobs\n"; 20], vec!["bareperf> poweroff\n"]].concat());
    assert_eq!(seen, [log.concat()]);
}

#[test]
fn a_full_results_area_says_so_before_the_power_goes() {
    let (seen, _) = boot("jobs\npoweroff", &[], 1);
    assert!(seen[0].ends_with("no longer being saved: it is full\n"), "{seen:?}");
}

#[test]
fn a_bad_line_is_named_and_the_script_goes_on() {
    let (seen, _) = boot("# start\n\nrun 'a\nls\nPOWEROFF", &[], 100);
    assert!(seen[0].contains("line 3 of the script: the quote at column 5 is not closed"), "{seen:?}");
    assert!(seen[0].contains("line 4 of the script: cannot start the command"), "{seen:?}");
}

#[test]
fn output_pauses_at_each_screenful_for_someone_at_the_keyboard() {
    let (seen, log) = boot("", &["\r\r\r\r\r\r\r\r\r\r\r\r", " ", "\r", "q", "poweroff\r"], 100);
    let rows: Vec<_> =
        seen.iter().map(|text| (text.lines().count() - 1, text.ends_with("q: stop --"))).collect();
    assert_eq!(rows[1..5], [(ROWS - 1, true), (ROWS - 1, true), (1, true), (1, false)], "{seen:?}");
    assert!(!log.concat().contains("q: stop"));
}
