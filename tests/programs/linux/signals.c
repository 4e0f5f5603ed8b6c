// Signals, their frames, and the clocks and timers that send them.
#include "check.h"
#include <ucontext.h>

static volatile int calls;
static siginfo_t last;
static char *volatile handler_stack;
static int ends[2];

static void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    CHECK(sigaction(signal, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags}, 0) == 0);
    calls = 0;
}

static void note(int signal, siginfo_t *info, void *context) {
    last = *info;
    handler_stack = __builtin_frame_address(0);
    calls++;
}

static sigset_t only(int signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    return set;
}

static void every(int which, long microseconds) {
    CHECK(setitimer(which, &(struct itimerval){{0, microseconds}, {0, microseconds}}, 0) == 0);
}

static void masks_and_queues(void) {
    sigset_t plain = only(SIGUSR1), queued = only(SIGRTMIN), none = only(SIGHUP), pending;
    handle(SIGUSR1, note, 0);
    CHECK(raise(SIGUSR1) == 0 && calls == 1 && last.si_pid == getpid() && last.si_code == SI_TKILL);
    sigprocmask(SIG_BLOCK, &plain, 0);
    CHECK(kill(getpid(), SIGUSR1) == 0 && kill(getpid(), SIGUSR1) == 0 && calls == 1);
    CHECK(sigpending(&pending) == 0 && sigismember(&pending, SIGUSR1));
    FAILS(sigsuspend(&none), EINTR);
    CHECK(calls == 2 && raise(SIGUSR1) == 0 && calls == 2);
    CHECK(sigprocmask(SIG_UNBLOCK, &plain, 0) == 0 && calls == 3);

    sigprocmask(SIG_BLOCK, &queued, 0);
    for (int i = 0; i < 3; i++)
        CHECK(sigqueue(getpid(), SIGRTMIN, (union sigval){i}) == 0);
    for (int i = 0; i < 3; i++)
        CHECK(sigwaitinfo(&queued, &last) == SIGRTMIN && last.si_int == i);
    FAILS(sigtimedwait(&queued, 0, &(struct timespec){0, 1000}), EAGAIN);
    FAILS(sigaction(SIGKILL, &(struct sigaction){.sa_handler = SIG_IGN}, 0), EINVAL);
    handle(SIGUSR1, note, SA_RESETHAND);
    CHECK(IN_CHILD(raise(SIGUSR1); raise(SIGUSR1)) == SIGUSR1);
}

static void feed(int signal, siginfo_t *info, void *context) {
    if (++calls == 3)
        CHECK(write(ends[1], "x", 1) == 1);
}

static void interrupted_calls(void) {
    char byte;
    struct timespec left;
    CHECK(pipe(ends) == 0);
    handle(SIGALRM, note, 0);
    every(ITIMER_REAL, 2000);
    FAILS(read(ends[0], &byte, 1), EINTR);
    handle(SIGALRM, feed, SA_RESTART);
    CHECK(read(ends[0], &byte, 1) == 1 && calls >= 3);
    FAILS(nanosleep(&(struct timespec){100, 0}, &left), EINTR);
    CHECK(left.tv_sec > 0 && left.tv_sec <= 100);
    every(ITIMER_REAL, 0);
}

static void step_over(int signal, siginfo_t *info, void *context) {
    note(signal, info, context);
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] += 2;
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RCX] = 42;
}

static void faults(void) {
    static char spare[1 << 16];
    long rcx = 0;
    CHECK(sigaltstack(&(stack_t){spare, 0, sizeof spare}, 0) == 0);
    handle(SIGSEGV, step_over, SA_ONSTACK);
    asm volatile("movb %%al, (%%rax)" : "+c"(rcx) : "a"(WILD) : "memory");
    CHECK(rcx == 42 && last.si_addr == WILD && last.si_code == SEGV_MAPERR);
    CHECK(handler_stack > spare && handler_stack < spare + sizeof spare);
    handle(SIGILL, step_over, 0);
    asm volatile("ud2" ::: "rcx", "memory");
    CHECK(calls == 1 && last.si_signo == SIGILL);
    signal(SIGSEGV, SIG_IGN);
    CHECK(IN_CHILD(asm volatile("hlt")) == SIGSEGV && IN_CHILD(asm volatile("int3")) == SIGTRAP);
    CHECK(IN_CHILD(asm volatile("div %0" ::"c"(0) : "rax", "rdx")) == SIGFPE);
    CHECK(IN_CHILD(asm volatile("mov $16, %%rsp; syscall" ::"a"(SYS_rt_sigreturn))) == SIGSEGV);
}

static void spoil(int signal, siginfo_t *info, void *context) {
    CHECK(__builtin_ia32_stmxcsr() == 0x1f80);
    asm volatile("vzeroall; xor %%r11, %%r11" ::: "r11");
    calls++;
}

static void registers_survive(void) {
    const uint64_t pattern[4] = {1, 2, 3, 4};
    uint64_t after[5];
    handle(SIGALRM, spoil, 0);
    __builtin_ia32_ldmxcsr(0x7f80);
    every(ITIMER_REAL, 200);
    asm volatile("vmovdqu %1, %%ymm9; mov $77, %%r11; 1: pause; cmpl $10, %2; jl 1b;"
                 "vmovdqu %%ymm9, (%0); mov %%r11, 32(%0)" ::"r"(after),
                 "m"(pattern), "m"(calls)
                 : "r11", "xmm9", "memory");
    every(ITIMER_REAL, 0);
    CHECK(!memcmp(after, pattern, sizeof pattern) && after[4] == 77 && __builtin_ia32_stmxcsr() == 0x7f80);
    __builtin_ia32_ldmxcsr(0x1f80);
}

static void timers(void) {
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR2, .sigev_value = {5}};
    sigset_t set = only(SIGUSR2);
    sigprocmask(SIG_BLOCK, &set, 0);
    int64_t due = nanoseconds(CLOCK_REALTIME) + 3000000;
    CHECK(timer_create(CLOCK_REALTIME, &event, &timer) == 0);
    CHECK(timer_settime(timer, TIMER_ABSTIME, &(struct itimerspec){{0}, {due / 1000000000, due % 1000000000}}, 0) == 0);
    CHECK(sigwaitinfo(&set, &last) == SIGUSR2 && last.si_int == 5 && nanoseconds(CLOCK_REALTIME) >= due);
    CHECK(timer_delete(timer) == 0 && alarm(100) == 0 && alarm(0) > 0);

    handle(SIGPROF, note, 0);
    int64_t start = nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
    every(ITIMER_PROF, 1000);
    while (calls < 3)
        asm volatile("pause");
    every(ITIMER_PROF, 0);
    CHECK(nanoseconds(CLOCK_PROCESS_CPUTIME_ID) - start >= 1000000);
}

static void the_vdso_agrees_with_the_kernel(void) {
    for (int clock = CLOCK_REALTIME; clock <= CLOCK_MONOTONIC; clock++) {
        struct timespec call;
        int64_t before = nanoseconds(clock);
        CHECK(syscall(SYS_clock_gettime, clock, &call) == 0);
        int64_t between = call.tv_sec * 1000000000L + call.tv_nsec;
        CHECK(before <= between && between <= nanoseconds(clock));
    }
    struct timeval now;
    int64_t before = nanoseconds(CLOCK_REALTIME) / 1000;
    CHECK(gettimeofday(&now, 0) == 0 && now.tv_sec * 1000000L + now.tv_usec >= before);
    CHECK(now.tv_sec * 1000000L + now.tv_usec <= nanoseconds(CLOCK_REALTIME) / 1000 && time(0) >= now.tv_sec - 1);
}

int main(void) {
    RUN(masks_and_queues);
    RUN(interrupted_calls);
    RUN(faults);
    RUN(registers_survive);
    RUN(timers);
    RUN(the_vdso_agrees_with_the_kernel);
}
