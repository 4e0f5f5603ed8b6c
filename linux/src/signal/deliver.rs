//! What a thread does with its signals on the way back to ring 3.

use alloc::{format, string::String};
use core::task::Poll;

use linux_raw_sys::general::*;

use super::{Action, STOPS, bit};
use crate::{
    Next, Status,
    errno::{EINTR, RESTART},
    process::Change,
    thread::Call,
};

/// The signals that mean a crash, for which Linux would dump core.
const CRASHES: [(u32, &str); 8] = [
    (SIGQUIT, "SIGQUIT"),
    (SIGILL, "SIGILL"),
    (SIGTRAP, "SIGTRAP"),
    (SIGABRT, "SIGABRT"),
    (SIGBUS, "SIGBUS"),
    (SIGFPE, "SIGFPE"),
    (SIGSEGV, "SIGSEGV"),
    (SIGSYS, "SIGSYS"),
];

impl Call<'_> {
    /// Whether the thread should give up waiting and come to [`Call::deliver`].
    pub fn is_interrupted(&self) -> bool {
        let (mut state, tid) = (self.process.state.lock(), self.own.tid);
        state.gather(self.run());
        state.must_exit(tid) || state.stopped || state.pending(tid) & !state.blocked(tid) != 0
    }

    /// Acts on all that is pending, and settles a system call that gave up for that.
    pub fn deliver(&mut self) -> Next {
        let mut cut_short = self.own.cut_short.take();
        let (process, tid) = (self.process, self.own.tid);
        self.own.task.take_sigtrap().into_iter().for_each(|trap| self.send_sigtrap(trap));
        process.state.lock().gather(self.run());
        loop {
            let mut state = process.state.lock();
            if state.must_exit(tid) {
                drop(state);
                return self.exit(Status::Exited(0));
            } else if state.stopped {
                drop(state);
                self.stay_stopped();
                continue;
            }
            let blocked = state.blocked(tid);
            let Some(info) = state.take(tid, !blocked) else { break };
            let (signal, action) = (info.signal, state.signals.action(info.signal));
            if action.does_nothing(signal) {
                continue;
            } else if action.is_default() {
                drop(state);
                if bit(signal) & STOPS != 0 {
                    self.stop(signal)
                } else {
                    self.die(signal)
                }
                continue;
            }
            state.set_blocked(
                tid,
                blocked | action.mask | if action.has(SA_NODEFER) { 0 } else { bit(signal) },
            );
            if action.has(SA_RESETHAND) {
                state.set_action(signal, Action::default());
            }
            drop(state);
            match cut_short.take() {
                Some(RESTART) if action.has(SA_RESTART) => self.rewind(),
                Some(_) => self.regs.rax = EINTR.negated(),
                None => {}
            }
            self.follow_signal();
            let mask = self.own.saved_mask.take().unwrap_or(blocked);
            if self.enter_handler(&info, &action, mask).is_err() {
                let cause = format!("its stack had no room for the handler of signal {signal}");
                self.own.crash.get_or_insert((SIGSEGV, cause));
                self.die(SIGSEGV);
            }
        }
        if cut_short.is_some() {
            self.rewind();
        }
        self.restore_mask();
        Next::Restore
    }

    /// Waits under another signal mask until the end of this system call.
    pub fn borrow_mask(&mut self, mask: u64) {
        let mut state = self.process.state.lock();
        self.own.saved_mask = Some(state.blocked(self.own.tid));
        state.set_blocked(self.own.tid, mask);
    }

    #[cold]
    pub fn restore_mask(&mut self) {
        if let Some(mask) = self.own.saved_mask.take() {
            self.process.state.lock().set_blocked(self.own.tid, mask);
        }
    }

    /// Ends the process by `signal`, and if that is a crash, notes it for the user.
    pub fn die(&mut self, signal: u32) {
        let first = self.process.state.lock().ending.is_none();
        if let Some((_, name)) = CRASHES.iter().find(|crash| first && crash.0 == signal) {
            let who = self.member(|member| String::from_utf8_lossy(&member.name).into_owned());
            let cause = self.own.crash.take().filter(|crash| crash.0 == signal);
            let cause = cause.map_or(String::new(), |(_, cause)| format!(": {cause}"));
            self.run()
                .note_crash(format!("{who} (process {}) was killed by {name}{cause}", self.process.pid));
        }
        self.process.end(Status::Killed(signal as u8));
    }

    /// Steps back over the `syscall` instruction, and puts back the call's number.
    fn rewind(&mut self) {
        self.regs.rax = self.regs.orig_rax;
        self.regs.rip = self.regs.rip.saturating_sub(2);
    }

    fn stop(&mut self, signal: u32) {
        {
            let mut state = self.process.state.lock();
            state.stopped = true;
            state.kick_all();
        }
        self.run().report(self.process, Change::Stopped(signal as u8));
        if self.stay_stopped() {
            self.run().report(self.process, Change::Continued);
        }
    }

    /// Sleeps while the process is stopped, and says whether it was continued rather than killed.
    fn stay_stopped(&mut self) -> bool {
        let state = &self.process.state;
        self.wait_unless_killed(|_| if state.lock().stopped { Poll::Pending } else { Poll::Ready(()) })
            .is_ok()
    }
}
