//! An emulated PC with no host link: a USB stick, a screen, a keyboard and perhaps a serial port.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use bareperf_tests::{Output, Run, Session, bareperf, plugin, qemu, scratch};
use devices::screen::{Framebuffer, Screen};
use tempfile::TempDir;
use vpmu::Profile;

const DEADLINE: u64 = 240;

/// A folder that holds `stick`, and whatever comes of booting it.
pub struct Stick(TempDir);

impl Stick {
    /// An image that runs `script`. `options` are those of `bareperf image`.
    pub fn new(script: &str, options: &str) -> Self {
        let stick = Self(scratch());
        fs::write(stick.path("script"), script).unwrap();
        stick.bareperf(&format!("image -o stick --script script {options}")).ok();
        stick
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn bareperf(&self, words: &str) -> Run {
        bareperf(words).dir(self.0.path())
    }

    /// Collects into `results`, and gives the log of that boot.
    pub fn log(&self, boot: u32) -> String {
        self.bareperf("collect stick -o results").ok();
        fs::read_to_string(self.path(&format!("results/boot-{boot}/console.log"))).unwrap()
    }

    pub fn pc(&self) -> Pc<'_> {
        let (machine, cpu, pmu) = Default::default();
        Pc { stick: self, uefi: false, machine, cpu, pmu, memory: "256M", usb: USB, more: "-serial stdio" }
    }
}

const USB: &str = "-device qemu-xhci -device usb-storage,drive=stick,bootindex=0";

/// `machine`, `cpu` and `pmu` are added to the QEMU options of those names; `usb` and `more` are options.
#[derive(Clone, Copy)]
pub struct Pc<'a> {
    pub stick: &'a Stick,
    pub uefi: bool,
    pub machine: &'a str,
    pub cpu: &'a str,
    pub pmu: &'a str,
    pub memory: &'a str,
    pub usb: &'a str,
    pub more: &'a str,
}

impl<'a> Pc<'a> {
    pub fn qemu(&self) -> Run {
        let Self { machine, cpu, pmu, memory, .. } = self;
        let mut run = Run::from(qemu().command())
            .words("-nodefaults -no-reboot -vga std -display none -accel tcg")
            .words(&format!("-machine q35,sata=off,smm=off,memory-backend=ram{machine} -m {memory}"))
            .words(&format!("-object memory-backend-ram,id=ram,reserve=off,size={memory}"))
            .args(["-cpu", &(Profile::Icelake.qemu_cpu() + cpu)])
            .args(["-plugin", &format!("{},profile=icelake{pmu}", escaped(&plugin()))])
            .words("-blockdev driver=file,node-name=stick,filename=stick,auto-read-only=on")
            .words(self.usb)
            .words(self.more);
        if self.uefi {
            let firmware = escaped(&qemu().uefi_firmware().unwrap());
            run = run.args(["-drive", &format!("if=pflash,format=raw,readonly=on,file={firmware}")]);
        }
        run.dir(self.stick.0.path()).deadline(DEADLINE)
    }

    /// Boots, and waits for the script to switch the machine off.
    #[track_caller]
    pub fn boot(&self) -> Output {
        let output = self.qemu().ok();
        assert!(!output.stderr.contains("vpmu: violation"), "{output}");
        output
    }

    /// Boots with no serial port, and QEMU's monitor in its place.
    pub fn sit_down(&self) -> Laptop<'a> {
        let mut monitor = Self { more: "-monitor stdio", ..*self }.qemu().spawn();
        monitor.expect("(qemu)");
        Laptop { stick: self.stick, monitor, glyphs: glyphs() }
    }
}

fn escaped(path: &Path) -> String {
    path.to_str().unwrap().replace(',', ",,")
}

/// A running PC, seen only through its screen and keyboard.
pub struct Laptop<'a> {
    stick: &'a Stick,
    monitor: Session,
    glyphs: HashMap<Vec<u8>, char>,
}

impl Laptop<'_> {
    /// Runs a command of QEMU's monitor.
    pub fn monitor(&mut self, command: &str) {
        self.monitor.send(format!("{command}\n"));
        let answer = self.monitor.expect("(qemu)");
        assert!(!answer.contains("Error"), "{answer}");
    }

    /// Runs one last such command, and waits for the machine to switch itself off.
    pub fn leave_after(mut self, command: &str) {
        self.monitor.send(format!("{command}\n"));
        let output = self.monitor.finish();
        assert!(output.status == 0 && !output.stderr.contains("vpmu: violation"), "{output}");
    }

    /// Presses a key, given by QEMU's name for it.
    pub fn press(&mut self, key: &str) {
        self.monitor(&format!("sendkey {key} 1"));
    }

    /// Types a line at the prompt, and waits for each character to show. QEMU's keyboards hold 16 bytes of scan codes,
    /// which three shifted keys can overfill, and drop the rest: on a busy host Shift would stay down.
    pub fn enter(&mut self, line: &str) {
        for (index, character) in line.char_indices() {
            let named = [
                (' ', "spc"),
                ('-', "minus"),
                (':', "shift-semicolon"),
                (',', "comma"),
                ('.', "dot"),
                ('_', "shift-minus"),
            ];
            let name = named.iter().find(|(key, _)| *key == character);
            self.press(&name.map_or(character.into(), |(_, name)| String::from(*name)));
            if character != ' ' {
                self.wait_until(|screen| screen.trim_end().ends_with(&line[..=index]));
            }
        }
        self.press("ret");
    }

    /// Reads screenshots until one satisfies `done`, and gives its text.
    #[track_caller]
    pub fn wait_until(&mut self, done: impl Fn(&str) -> bool) -> String {
        let start = Instant::now();
        loop {
            self.monitor("screendump screen.ppm");
            let screen = self.read(&fs::read(self.stick.path("screen.ppm")).unwrap());
            if done(&screen) {
                return screen;
            }
            assert!(start.elapsed().as_secs() < DEADLINE / 2, "the screen stayed at:\n{screen}");
            thread::sleep(start.elapsed().min(Duration::from_millis(200)));
        }
    }

    fn read(&self, ppm: &[u8]) -> String {
        let [_, size, _, pixels] = ppm.splitn(4, |&byte| byte == b'\n').collect::<Vec<_>>()[..] else {
            panic!()
        };
        let width: usize = str::from_utf8(size).unwrap().split(' ').next().unwrap().parse().unwrap();
        let rows = pixels.chunks_exact(width * 3 * CELL.1).map(|row| {
            let character = |column| *self.glyphs.get(&cell(row, width, column)).unwrap_or(&'\u{fffd}');
            let blank = row.iter().all(|&level| level == 0);
            (0..if blank { 0 } else { width / CELL.0 })
                .map(character)
                .collect::<String>()
                .trim_end()
                .to_owned()
        });
        rows.collect::<Vec<_>>().join("\n")
    }
}

/// The width and height of a character.
const CELL: (usize, usize) = (7, 16);

/// One character's pixels, out of a row of RGB text.
fn cell(row: &[u8], width: usize, column: usize) -> Vec<u8> {
    row.chunks(width * 3).map(|line| &line[column * CELL.0 * 3..][..CELL.0 * 3]).collect::<Vec<_>>().concat()
}

/// What each character looks like. The cursor reads as a space.
fn glyphs() -> HashMap<Vec<u8>, char> {
    let (width, height, ascii) = (100 * CELL.0, 2 * CELL.1, (b' '..=b'~').collect::<Vec<_>>());
    let (mut bytes, mut lines) = (vec![0; width * height * 3], [[0; 200]; 4]);
    let framebuffer = Framebuffer { bytes: &mut bytes, width, height, stride: width, pixel_bytes: 3 };
    Screen::new(framebuffer, &mut lines).unwrap().write(&ascii);
    let row = &bytes[..width * 3 * CELL.1];
    let plain = ascii.iter().enumerate().map(|(column, &byte)| (cell(row, width, column), char::from(byte)));
    let inverse =
        plain.clone().map(|(pixels, character)| (pixels.iter().map(|level| !level).collect(), character));
    plain.chain(inverse).collect()
}
