//! The shell: its devices, and the threads, memory and file tree that it asks for.

use crate::arch::time;
use crate::drivers::{ivshmem, power, screen, uart, usb, virtio};
use crate::glue::console::ConsoleMachine;
use crate::glue::files::{self, FileTree};
use crate::mm;
use crate::sched::{self, Running};
use alloc::{borrow::Cow, string::String, sync::Arc, vec::Vec};
use console::IoError;
use core::task::{Poll, Waker};
use link::bundle::{Bundle, Entry};
use linux::{Errno, Linux};
use shell::{Devices, Node, Power, Questions, Work};

/// Makes the calling thread the shell's, until the machine is switched off or restarted.
pub fn run(running: &mut Running, linux: Arc<Linux>, bundle: Bundle<'static>) -> ! {
    let waker = running.waker();
    let mut devices = Devices { bulk: virtio::find(waker.clone()), ..Devices::default() };
    if devices.bulk.is_none() {
        // USB first: until the firmware has given it up, it may be posing as a PS/2 keyboard.
        devices.results = usb::start(bundle.manifest.settings.results, &waker);
        devices.screen = screen::with_keyboard(waker.clone());
        devices.serial = uart::start(waker);
    }
    let (window, inbox) = devices.bulk.as_ref().map(|_| ivshmem::find()).unwrap_or_default();
    let linux = window.and_then(|window| linux.with_host(Arc::new(window)).ok()).unwrap_or(linux);
    let request = shell::run(running, Arc::new(ShellKernel(linux, inbox)), devices, bundle);
    usb::stop();
    match request {
        Power::Off => power::off(),
        Power::Restart => power::restart(),
    }
}

struct ShellKernel(Arc<Linux>, Option<ivshmem::Inbox>);

impl linux::Host for ivshmem::Window {
    fn ask(&self, question: &[u8]) -> Poll<Result<Cow<'static, [u8]>, Errno>> {
        Poll::Ready(ivshmem::Window::ask(self, question).map(Cow::Borrowed).map_err(Errno))
    }

    fn poll_answers(&self, _: &Waker) -> Poll<()> {
        Poll::Ready(())
    }
}

/// A host that serves its files over the serial line.
struct SerialHost(Arc<Questions>);

impl linux::Host for SerialHost {
    fn ask(&self, question: &[u8]) -> Poll<Result<Cow<'static, [u8]>, Errno>> {
        self.0.ask(question).map_ok(Cow::Owned).map_err(Errno)
    }

    fn poll_answers(&self, waker: &Waker) -> Poll<()> {
        self.0.poll_answers(waker)
    }
}

impl shell::Thread for Running {
    fn waker(&self) -> Waker {
        Running::waker(self)
    }

    fn rest(&mut self, at_most_ns: Option<u64>) {
        self.yield_now();
        self.park(at_most_ns.map(|wait| time::now() + wait));
    }

    fn now_ns(&self) -> u64 {
        time::now()
    }
}

impl shell::Kernel for ShellKernel {
    fn spawn(&self, work: Work) -> Result<(), IoError> {
        let linux = self.0.clone();
        sched::spawn(move |running| work(&mut ConsoleMachine::new(running, &linux)))
            .map_err(|_| IoError::Other("there is no memory for its thread".into()))
    }

    fn spare_memory(&self) -> usize {
        (mm::frames::spare() * mm::PAGE) as usize
    }

    fn install(&self, entry: &Entry, contents: Cow<'static, [u8]>) -> Result<(), IoError> {
        FileTree(&self.0).install(entry, contents)
    }

    fn install_pieces(&self, path: &str, pieces: Vec<Vec<u8>>) -> Result<(), IoError> {
        FileTree(&self.0).install_pieces(path, pieces)
    }

    fn discard(&self, path: &str) {
        let _ = self.0.remove_file(path.as_bytes());
    }

    fn event_names(&self) -> Vec<String> {
        console::event_names(&super::perf::PERF)
    }

    fn node(&self, path: &str) -> Result<Node, IoError> {
        Ok(FileTree(&self.0).stat(path)?.node)
    }

    fn list(&self, path: &str) -> Result<Vec<(String, Node)>, IoError> {
        Ok(FileTree(&self.0).list(path)?.into_iter().map(|file| (file.name, file.node)).collect())
    }

    fn list_written(&self, path: &str) -> Result<Vec<(String, Node)>, IoError> {
        Ok(FileTree(&self.0).list_written(path)?.into_iter().map(|file| (file.name, file.node)).collect())
    }

    fn read_at(&self, path: &str, offset: u64, buffer: &mut [u8]) -> Result<usize, IoError> {
        FileTree(&self.0).read_at(path, offset, buffer)
    }

    fn stamp(&self, path: &str) -> Option<u64> {
        self.0.stamp(path.as_bytes())
    }

    fn read(&self, path: &str) -> Result<Cow<'static, [u8]>, IoError> {
        FileTree(&self.0).read(path)
    }

    fn with_host_files(&self, questions: Arc<Questions>) -> Result<Arc<dyn shell::Kernel>, IoError> {
        let linux = self.0.with_host(Arc::new(SerialHost(questions))).map_err(files::error)?;
        Ok(Arc::new(ShellKernel(linux, None)))
    }

    fn take_missed(&self) -> Vec<Vec<u8>> {
        self.0.take_missed()
    }

    fn inbox(&self) -> Option<&dyn shell::Inbox> {
        self.1.as_ref().map(|inbox| inbox as _)
    }
}
