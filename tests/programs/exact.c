/* Counts pieces of code whose instructions, branches, loads and stores are known, and that QEMU attempts more or
 * less often than they retire. Prints one line for each, with the cost of an empty piece taken off. */
#define _GNU_SOURCE
#include <linux/perf_event.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

typedef void piece(void *memory, long n);
#define PIECE(name, code) piece name; __asm__(".text\n" #name ": " code "\nret\n")

PIECE(empty, "");
PIECE(loop, "1: mov (%rdi),%eax; dec %rsi; jnz 1b");
PIECE(rep_movs, "mov %rsi,%rcx; lea 64(%rdi),%rsi; rep movsb");
PIECE(rep_stos, "mov %rsi,%rcx; rep stosq");
/* No fault cuts the second one short, so QEMU may run it in its longest rounds. */
PIECE(rep_warm, "mov %rsi,%rcx; mov %rdi,%rdx; rep stosb; mov %rsi,%rcx; mov %rdx,%rsi; mov %rdx,%rdi; rep movsb");
PIECE(rep_cmps, "mov %rsi,%rcx; lea 64(%rdi),%rsi; repe cmpsb");
PIECE(rep_scas, "mov %rsi,%rcx; mov $1,%al; movb $1,9(%rdi); repne scasb");
PIECE(touch, "1: nop; incl (%rdi); add $4096,%rdi; dec %rsi; jnz 1b");
PIECE(locked, "1: nop; lock incq 63(%rdi); dec %rsi; jnz 1b");
PIECE(wide, "vmovdqu 48(%rdi),%ymm0; vmovdqu %ymm0,112(%rdi); vzeroupper");
PIECE(save, "mov $7,%eax; xor %edx,%edx; xsave (%rdi)");
PIECE(prefetch, "prefetcht0 (%rdi); lea (%rdi),%rax; nopl (%rdi)");
PIECE(calls, "push %rbx; call 1f; pop %rbx; jmp 2f; 1: ret; 2:");
PIECE(system_call, "1: mov $110,%eax; syscall; dec %rsi; jnz 1b");
PIECE(identify, "mov %rbx,%r8; 1: xor %eax,%eax; cpuid; dec %rsi; jnz 1b; mov %r8,%rbx");
PIECE(read_counter, "1: xor %ecx,%ecx; dec %rsi; rdpmc; jnz 1b");
PIECE(bad_counter, "mov $99,%ecx; rdpmc; nop");
PIECE(divide, "xor %ecx,%ecx; div %ecx; nop");
PIECE(undefined, "nop; ud2; nop");
PIECE(breakpoint, "int3; nop; nop; nop");
/* These are copied to fresh pages. */
PIECE(rewrite, "1: movb $0x90,2f(%rip); 2: nop; dec %rsi; jnz 1b");
PIECE(leap, "1: .byte 0xE9; .long 1b + 4096 - (. + 4)");

/* Skips two bytes, in 2 instructions, 1 branch, 2 loads and 1 store. Returning takes 2 and 1 more. */
PIECE(skip, "addq $2,168(%rdx)");
PIECE(restore, "mov $15,%eax; syscall");

static int leader = -1;

static void check(int ok, const char *what) {
    if (!ok) {
        perror(what);
        exit(1);
    }
}

static char *fresh(size_t bytes) {
    char *pages = mmap(0, bytes, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(pages != MAP_FAILED, "mmap");
    return pages;
}

static __attribute__((noipa)) void count(piece *code, void *memory, long n, uint64_t counts[4]) {
    uint64_t before[5], after[5];
    long got = syscall(SYS_read, leader, before, sizeof before);
    code(memory, n);
    got += syscall(SYS_read, leader, after, sizeof after);
    check(got == 2 * sizeof before, "read");
    for (int i = 0; i < 4; i++) counts[i] = after[i + 1] - before[i + 1];
}

static void show(const char *name, piece *code, long n) {
    uint64_t counts[4], base[4];
    count(empty, 0, 0, base);
    count(code, fresh(1 << 20), n, counts);
    printf("%s %ld:", name, n);
    for (int i = 0; i < 4; i++) printf(" %ld", counts[i] - base[i]);
    printf("\n");
}

/* The page that `leap` goes to becomes executable only after the fetch has faulted. */
PIECE(allow, "mov landing(%rip),%rdi; mov $4096,%esi; mov $7,%edx; mov $10,%eax; syscall");
char *landing;

static void handle(int signal, piece *handler) {
    struct { void *handler; unsigned long flags; void *restorer; uint64_t mask; } action = {
        handler, SA_SIGINFO | 0x04000000 /* SA_RESTORER */, restore, 0};
    check(syscall(SYS_rt_sigaction, signal, &action, 0, 8) == 0, "sigaction");
}

int main(void) {
    uint64_t events[] = {0x00C0, 0x00C4, 0x81D0, 0x82D0};
    for (int i = 0; i < 4; i++) {
        struct perf_event_attr attr = {.size = sizeof attr, .type = PERF_TYPE_RAW, .config = events[i],
                                       .exclude_kernel = 1, .read_format = PERF_FORMAT_GROUP};
        int fd = syscall(SYS_perf_event_open, &attr, 0, -1, leader, 0);
        check(fd >= 0, "perf_event_open");
        if (leader < 0) leader = fd;
    }
    check(mmap(0, 4096, PROT_READ, MAP_SHARED, leader, 0) != MAP_FAILED, "mmap, which allows rdpmc");

    long rounds[] = {1, 2, 5461, 5462, 1000003};
    for (int i = 0; i < 5; i++) show("loop", loop, rounds[i]);
    long lengths[] = {0, 1, 100000};
    for (int i = 0; i < 3; i++) show("rep_movs", rep_movs, lengths[i]);
    show("rep_stos", rep_stos, 100000);
    show("rep_warm", rep_warm, 70000);
    show("rep_cmps", rep_cmps, 10000);
    show("rep_scas", rep_scas, 100);
    show("touch", touch, 200);
    show("locked", locked, 100);
    show("wide", wide, 0);
    show("save", save, 0);
    show("prefetch", prefetch, 0);
    show("calls", calls, 0);
    show("system_call", system_call, 100);
    show("identify", identify, 100);
    show("read_counter", read_counter, 100000);

    handle(SIGSEGV, skip), handle(SIGFPE, skip), handle(SIGILL, skip), handle(SIGTRAP, skip);
    show("bad_counter", bad_counter, 0);
    show("divide", divide, 0);
    show("undefined", undefined, 0);
    show("breakpoint", breakpoint, 0);

    show("rewrite", memcpy(fresh(4096), rewrite, 32), 100);

    landing = fresh(8192) + 4096;
    *landing = 0xC3; /* ret */
    check(mprotect(landing, 4096, PROT_READ) == 0, "mprotect");
    handle(SIGSEGV, allow);
    show("leap", memcpy(landing - 4096, leap, 5), 0);
    return 0;
}
