//! The table of system calls. Each old call is spelled as the newer one that covers it.
#![allow(non_upper_case_globals)]

mod descriptors;
mod io;
mod memory;
mod paths;
mod poll;
mod process;
mod signals;
mod stat;
mod system;
mod time;

use io::{Buffers, Direction};
use linux_raw_sys::general::*;

use crate::{Next, Regs, Status, errno::*, thread::Call};

/// The descriptor that stands for the working directory.
const CWD: u32 = AT_FDCWD as u32;

impl Call<'_> {
    #[inline(always)]
    pub fn syscall(&mut self) -> Next {
        match self.try_call() {
            Some(next) => next,
            None => self.lend().retry(),
        }
    }

    /// A loop in [`Self::syscall`] itself would have pieces of every arm lifted out of it, for each call to pay for.
    #[cold]
    #[inline(never)]
    fn retry(&mut self) -> Next {
        loop {
            if let Err(killed) = self.wait_for_host() {
                return self.fail(self.regs.rax as u32, killed).unwrap_or(Next::Return);
            } else if let Some(next) = self.try_call() {
                return next;
            }
        }
    }

    /// Gives `None` if the call has to wait for the host first.
    #[inline(always)]
    fn try_call(&mut self) -> Option<Next> {
        let call = self.regs.rax as u32;
        // Programs read their counters in the middle of what they measure, so this call waits for no table.
        if call == __NR_read {
            let Regs { rdi: fd, rsi: address, rdx: length, .. } = *self.regs;
            let result = self.read_call(fd as u32, address, length);
            return self.conclude(call, result);
        }
        self.lend().try_other(call)
    }

    #[inline(always)]
    fn try_other(&mut self, call: u32) -> Option<Next> {
        let code = self.regs.rdi as u8;
        let result = match call {
            __NR_exit => return Some(self.exit(Status::Exited(code))),
            __NR_exit_group => {
                self.process.end(Status::Exited(code));
                return Some(self.exit(Status::Exited(code)));
            }
            __NR_rt_sigreturn => {
                if self.leave_handler().is_err() {
                    self.own.crash =
                        Some((SIGSEGV, "it returned from a handler with a damaged frame".into()));
                    self.die(SIGSEGV);
                }
                return Some(Next::Restore);
            }
            __NR_execve => match self.execve(self.regs.rdi, self.regs.rsi, self.regs.rdx) {
                Ok(()) => return Some(Next::Restore),
                Err(errno) => Err(errno),
            },
            // C libraries try this in every thread, and do as well without it.
            __NR_rseq => Ok(ENOSYS.negated()),
            _ => self.dispatch(call),
        };
        self.conclude(call, result)
    }

    #[inline(always)]
    fn conclude(&mut self, call: u32, result: Result<u64>) -> Option<Next> {
        match result {
            Ok(value) => Some(self.give(value)),
            Err(errno) => self.lend().fail(call, errno),
        }
    }

    #[inline(always)]
    fn give(&mut self, value: u64) -> Next {
        self.regs.rax = value;
        if self.own.saved_mask.is_some() {
            self.lend().restore_mask();
        }
        Next::Return
    }

    #[cold]
    #[inline(never)]
    fn fail(&mut self, call: u32, errno: Errno) -> Option<Next> {
        match (errno, call) {
            (AWAITED, _) => return None,
            (RESTART | RESTART_UNLESS_HANDLED, _) => return Some(self.give_up(call, errno)),
            (ENOSYS, _) => self.run().note_missing(call.into()),
            (ENOMEM, __NR_mmap | __NR_mremap | __NR_execve) => self.run().note_refusal(),
            _ => {}
        }
        Some(self.give(errno.negated()))
    }

    /// Ends a call that a signal has cut short. Its result is Linux's restart code, which the exit's tracepoint
    /// sees and the program never does: the kick brings the thread to [`Call::deliver`] first.
    fn give_up(&mut self, call: u32, errno: Errno) -> Next {
        let is_timed = match call {
            __NR_nanosleep | __NR_poll | __NR_futex => errno == RESTART_UNLESS_HANDLED,
            __NR_clock_nanosleep => self.regs.rsi as u32 & TIMER_ABSTIME == 0,
            _ => false,
        };
        self.own.cut_short = Some(errno);
        self.regs.rax = if is_timed { RESTART_TIMED } else { errno }.negated();
        self.member(|own| own.handle.kick());
        Next::Return
    }

    #[inline(always)]
    #[rustfmt::skip]
    fn dispatch(&mut self, call: u32) -> Result<u64> {
        use Direction::{In, Out};
        // Each argument in full, and as the `int` that most of them are.
        let Regs { rdi: a, rsi: b, rdx: c, r10: d, r8: e, r9: f, .. } = *self.regs;
        let [a32, b32, c32, d32, e32] = [a, b, c, d, e].map(|argument| argument as u32);
        let offset = Some(d).filter(|&d| d != u64::MAX);
        match call {
            __NR_write => self.transfer(Out, a32, Buffers::One(b, c), None),
            __NR_pread64 => self.transfer(In, a32, Buffers::One(b, c), Some(d)),
            __NR_pwrite64 => self.transfer(Out, a32, Buffers::One(b, c), Some(d)),
            __NR_readv => self.transfer(In, a32, Buffers::Many(b, c), None),
            __NR_writev => self.transfer(Out, a32, Buffers::Many(b, c), None),
            __NR_preadv | __NR_preadv2 => self.transfer(In, a32, Buffers::Many(b, c), offset),
            __NR_pwritev | __NR_pwritev2 => self.transfer(Out, a32, Buffers::Many(b, c), offset),
            __NR_sendfile => self.copy_between((b32, c), (a32, 0), d),
            __NR_copy_file_range | __NR_splice => self.copy_between((a32, b), (c32, d), e),
            __NR_lseek => self.seek(a32, b as i64, c32),
            __NR_ftruncate => self.truncate(a32, b),
            __NR_fallocate => self.allocate(a32, b32, c, d),
            __NR_fsync | __NR_fdatasync | __NR_syncfs | __NR_fadvise64 | __NR_readahead | __NR_sync_file_range => {
                self.file(a32).map(|_| 0)
            }
            __NR_sync => Ok(0),

            __NR_close => self.close(a32),
            __NR_close_range => self.close_range(a32, b32, c32),
            __NR_dup => self.fcntl(a32, F_DUPFD, 0),
            __NR_dup2 if a32 == b32 => self.file(a32).map(|_| a32.into()),
            __NR_dup2 => self.duplicate(a32, b32, 0),
            __NR_dup3 => self.duplicate(a32, b32, c32),
            __NR_fcntl => self.fcntl(a32, b32, c),
            __NR_flock => self.flock(a32, b32),
            __NR_ioctl => self.ioctl(a32, b32, c),
            __NR_pipe => self.pipe(a, 0),
            __NR_pipe2 => self.pipe(a, b32),
            __NR_eventfd => self.eventfd(a32, 0),
            __NR_eventfd2 => self.eventfd(a32, b32),
            __NR_memfd_create => self.memfd(a, b32),
            __NR_socketpair => self.socketpair(a32, b32, d),
            __NR_sendto => self.message(Out, a32, Buffers::One(b, c), d32),
            __NR_recvfrom => self.message(In, a32, Buffers::One(b, c), d32),
            __NR_sendmsg => self.message_with_header(Out, a32, b, c32),
            __NR_recvmsg => self.message_with_header(In, a32, b, c32),
            __NR_shutdown => self.shutdown(a32, b32),
            __NR_socket => Err(EAFNOSUPPORT),
            __NR_getsockname | __NR_getpeername | __NR_getsockopt | __NR_setsockopt => self.socket_option(a32),

            __NR_poll => self.poll(a, b, poll::Timeout::Millis(c as i32), 0),
            __NR_ppoll => self.poll(a, b, poll::Timeout::Nanos(c), d),
            __NR_select => self.select(a32, [b, c, d], poll::Timeout::Micros(e), 0),
            __NR_pselect6 => self.select(a32, [b, c, d], poll::Timeout::Nanos(e), self.read_optional(f)?.unwrap_or(0)),
            __NR_epoll_create => self.epoll_create(0),
            __NR_epoll_create1 => self.epoll_create(a32),
            __NR_epoll_ctl => self.epoll_control(a32, b32, c32, d),
            __NR_epoll_wait => self.epoll_wait(a32, b, c as i32, poll::Timeout::Millis(d as i32), 0),
            __NR_epoll_pwait => self.epoll_wait(a32, b, c as i32, poll::Timeout::Millis(d as i32), e),

            __NR_open => self.open(CWD, a, b32, c32),
            __NR_creat => self.open(CWD, a, O_CREAT | O_WRONLY | O_TRUNC, b32),
            __NR_openat => self.open(a32, b, c32, d32),
            __NR_mkdir => self.make_directory(CWD, a, b32),
            __NR_mkdirat => self.make_directory(a32, b, c32),
            __NR_mknod => self.make_node(CWD, a, b32),
            __NR_mknodat => self.make_node(a32, b, c32),
            __NR_symlink => self.symlink(a, CWD, b),
            __NR_symlinkat => self.symlink(a, b32, c),
            __NR_link => self.link((CWD, a), (CWD, b), 0),
            __NR_linkat => self.link((a32, b), (c32, d), e32),
            __NR_unlink => self.unlink(CWD, a, 0),
            __NR_rmdir => self.unlink(CWD, a, AT_REMOVEDIR),
            __NR_unlinkat => self.unlink(a32, b, c32),
            __NR_rename => self.rename((CWD, a), (CWD, b), 0),
            __NR_renameat => self.rename((a32, b), (c32, d), 0),
            __NR_renameat2 => self.rename((a32, b), (c32, d), e32),
            __NR_readlink => self.read_link(CWD, a, b, c as i32),
            __NR_readlinkat => self.read_link(a32, b, c, d as i32),
            __NR_truncate => self.resize(&*self.node(CWD, a, 0)?, b),
            __NR_chdir => self.change_directory(self.node(CWD, a, 0)?),
            __NR_fchdir => self.change_directory(self.file(a32)?.node.clone()),
            __NR_getcwd => self.working_directory(a, b),
            __NR_getdents64 => self.read_directory(a32, b, c32),
            __NR_umask => Ok(core::mem::replace(&mut self.process.setting.lock().umask, a32 & 0o777).into()),

            __NR_stat => self.stat(&*self.node(CWD, a, 0)?, b),
            __NR_lstat => self.stat(&*self.node(CWD, a, AT_SYMLINK_NOFOLLOW)?, b),
            __NR_fstat => self.stat(&self.file(a32)?.node, b),
            __NR_newfstatat => self.stat(&*self.node(a32, b, d32)?, c),
            __NR_statx => self.statx(&*self.node(a32, b, c32)?, e),
            __NR_statfs => self.statfs(&*self.node(CWD, a, 0)?, b),
            __NR_fstatfs => self.statfs(&self.file(a32)?.node, b),
            __NR_access => stat::access(&*self.node(CWD, a, 0)?, b32),
            __NR_faccessat => stat::access(&*self.node(a32, b, 0)?, c32),
            __NR_faccessat2 => stat::access(&*self.node(a32, b, d32)?, c32),
            __NR_chmod => stat::change_mode(&*self.node(CWD, a, 0)?, b32),
            __NR_fchmod => stat::change_mode(&self.file(a32)?.node, b32),
            __NR_fchmodat => stat::change_mode(&*self.node(a32, b, 0)?, c32),
            __NR_chown => self.node(CWD, a, 0).map(|_| 0),
            __NR_lchown => self.node(CWD, a, AT_SYMLINK_NOFOLLOW).map(|_| 0),
            __NR_fchown => self.file(a32).map(|_| 0),
            __NR_fchownat => self.node(a32, b, e32).map(|_| 0),
            __NR_utimensat => self.set_times(a32, b, c, d32),
            __NR_getxattr | __NR_lgetxattr | __NR_fgetxattr | __NR_setxattr | __NR_lsetxattr | __NR_fsetxattr
            | __NR_listxattr | __NR_llistxattr | __NR_flistxattr
            | __NR_removexattr | __NR_lremovexattr | __NR_fremovexattr => Err(EOPNOTSUPP),

            __NR_brk => Ok(self.set_break(a)),
            __NR_mmap => self.mmap(a, b, c32, d32, e32, f),
            __NR_munmap => self.munmap(a, b),
            __NR_mprotect => self.mprotect(a, b, c32),
            __NR_mremap => self.mremap(a, b, c, d32, e),
            __NR_madvise => self.madvise(a, b, c32),
            __NR_msync | __NR_mlock | __NR_munlock => self.madvise(a & !0xfff, b, MADV_NORMAL),
            __NR_mlockall | __NR_munlockall => Ok(0),

            __NR_fork => self.clone(SIGCHLD.into(), 0, [0; 3]),
            __NR_vfork => self.clone((CLONE_VM | CLONE_VFORK | SIGCHLD).into(), 0, [0; 3]),
            __NR_clone => self.clone(a32.into(), b, [c, d, e]),
            __NR_clone3 => self.clone3(a, b),
            __NR_wait4 => self.wait4(a as i32, b, c32, d),
            __NR_waitid => self.waitid(a32, b32, c, d32),
            __NR_futex => self.futex(a, b32, c32, [d, e, f]),
            __NR_getpid => Ok(self.process.pid.into()),
            __NR_gettid => Ok(self.own.tid.into()),
            __NR_getppid => self.kin(0, |relative| relative.parent),
            __NR_getpgrp => self.kin(0, |relative| relative.group),
            __NR_getpgid => self.kin(a32, |relative| relative.group),
            __NR_getsid => self.kin(a32, |relative| relative.session),
            __NR_setpgid => self.set_group(a32, b as i32),
            __NR_setsid => self.new_session(),
            __NR_set_tid_address => { self.own.clear_tid = a; Ok(self.own.tid.into()) }
            __NR_set_robust_list => { self.own.robust_list = a; Ok(0) }

            __NR_rt_sigaction => self.sigaction(a32, b, c, d),
            __NR_rt_sigprocmask => self.sigprocmask(a32, b, c, d),
            __NR_rt_sigpending => self.sigpending(a),
            __NR_rt_sigsuspend => self.suspend(Some(self.read(a)?)),
            __NR_pause => self.suspend(None),
            __NR_rt_sigtimedwait => self.sigtimedwait(a, b, c),
            __NR_signalfd => self.signalfd(a as i32, b, c, 0),
            __NR_signalfd4 => self.signalfd(a as i32, b, c, d32),
            __NR_sigaltstack => self.sigaltstack(a, b),
            __NR_kill => self.kill(a as i32, b32),
            __NR_tkill => self.signal_one(None, Some(a32), b32, None),
            __NR_tgkill => self.signal_one(Some(a32), Some(b32), c32, None),
            __NR_rt_sigqueueinfo => self.signal_one(Some(a32), None, b32, Some(c)),
            __NR_rt_tgsigqueueinfo => self.signal_one(Some(a32), Some(b32), c32, Some(d)),

            __NR_clock_gettime => self.clock_time(a as i32, b),
            __NR_clock_getres => self.clock_resolution(a as i32, b),
            __NR_gettimeofday => self.time_of_day(a, b),
            __NR_time => self.seconds(a),
            __NR_nanosleep => self.sleep(CLOCK_MONOTONIC as i32, 0, a, b),
            __NR_clock_nanosleep => self.sleep(a as i32, b32, c, d),
            __NR_alarm => self.alarm(a32),
            __NR_getitimer => self.interval_timer(a32, 0, b),
            __NR_setitimer => self.interval_timer(a32, b, c),
            __NR_timer_create => self.create_timer(a as i32, b, c),
            __NR_timer_settime => self.posix_timer(a as i32, b32, c, d),
            __NR_timer_gettime => self.posix_timer(a as i32, 0, 0, b),
            __NR_timer_getoverrun => self.timer_overrun(a as i32),
            __NR_timer_delete => self.delete_timer(a as i32),
            __NR_timerfd_create => self.timerfd(a as i32, b32),
            __NR_timerfd_settime => self.set_timerfd(a32, b32, Some(c), d),
            __NR_timerfd_gettime => self.set_timerfd(a32, 0, None, b),
            __NR_times => self.times(a),
            __NR_getrusage => self.usage(a as i32, b),

            __NR_sched_yield => { self.current.yield_now(); Ok(0) }
            __NR_sched_getaffinity => self.affinity(a32, b32, c),
            __NR_sched_setaffinity => self.set_affinity(a32, b32, c),
            __NR_getcpu => self.which_cpu(a, b),
            __NR_getpriority => Ok(20),
            __NR_sched_getparam => self.write(b, &0u32).map(|()| 0),
            __NR_setpriority | __NR_sched_getscheduler => Ok(0),
            __NR_sched_get_priority_max | __NR_sched_get_priority_min => Ok(0),
            __NR_sched_setscheduler => require(b32 == SCHED_NORMAL, EPERM).map(|()| 0),
            __NR_arch_prctl => self.arch_prctl(a32, b),
            __NR_prctl => self.prctl(a32, b),
            __NR_getrlimit => self.resource_limit(0, a32, 0, b),
            __NR_setrlimit => self.resource_limit(0, a32, b, 0),
            __NR_prlimit64 => self.resource_limit(a32, b32, c, d),
            __NR_uname => self.uname(a),
            __NR_sysinfo => self.sysinfo(a),
            __NR_capget => self.capabilities(a, b),
            __NR_pkey_alloc => Err(ENOSPC),
            __NR_getrandom => self.random(a, b),
            __NR_getuid | __NR_geteuid | __NR_getgid | __NR_getegid | __NR_getgroups => Ok(0),
            __NR_getresuid | __NR_getresgid => [a, b, c].iter().try_for_each(|&id| self.write(id, &0u32)).map(|()| 0),
            __NR_setuid | __NR_setgid | __NR_setgroups => system::stay_root(&[a32]),
            __NR_setreuid | __NR_setregid => system::stay_root(&[a32, b32]),
            __NR_setresuid | __NR_setresgid => system::stay_root(&[a32, b32, c32]),
            __NR_perf_event_open => self.perf_event_open(a, b as i32, c as i32, d as i32, e),
            _ => Err(ENOSYS),
        }
    }
}
