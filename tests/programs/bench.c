/* What profiling costs, measured from inside a program that uses only Linux's ABI.
 *
 *   bench ROW...             prints "ROW INSTRUCTIONS ACCESSES" for one operation of each row
 *   bench error PROGRAM...   prints "error PERCENT OVERHEAD": the mean error of 20 multiplexed counts of PROGRAM, and
 *                            by what percentage they make it take longer than two counts that fit
 *
 * Under -icount the TSC advances by one for each instruction, and the virtual PMU counts the accesses to its own
 * registers. Most rows time the same work with and without the operation, and divide the difference. */
#define _GNU_SOURCE
#include <cpuid.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include <x86intrin.h>

enum { INSTRUCTIONS = 0x00C0, BRANCHES = 0x00C4, LOADS = 0x81D0, STORES = 0x82D0, LOAD_LATENCY = 0x01CD };
enum { BASIC = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME };
/* Rings are never half full, so nobody is woken. */
enum { RING_BYTES = 4096 + (1 << 23), SMALL_RING_BYTES = 4096 + (1 << 16), ROUNDS = 2000 };
/* What `perf record` asks for: its frequency, and with --call-graph dwarf its registers and stack. */
enum { FREQUENCY = 4000, REGISTERS = 0xFF0FFF, STACK_BYTES = 8192 };
enum { TIMES = PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING };

struct cost { double ticks, accesses; };

static void check(int ok, const char *what) {
    if (!ok) {
        perror(what);
        exit(1);
    }
}

static struct cost now(void) {
    unsigned low, high, unused;
    __cpuid_count(0x42500004, 0, low, high, unused, unused);
    return (struct cost){__rdtsc(), (uint64_t)high << 32 | low};
}

static struct cost minus(struct cost a, struct cost b) { return (struct cost){a.ticks - b.ticks, a.accesses - b.accesses}; }
static struct cost per(struct cost a, double n) { return (struct cost){a.ticks / n, a.accesses / n}; }

static inline long call(long number, long a, long b, long c) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}

/* Three instructions, one branch and one load a round, two calls below `sampled`. */
static __attribute__((noipa)) void spin(long rounds) {
    long word = 0;
    __asm__ volatile("1: mov %1,%%rax; dec %0; jnz 1b" : "+r"(rounds) : "m"(word) : "rax");
}

static __attribute__((noipa)) void work(long rounds) {
    char frame[STACK_BYTES] = {0};
    spin(rounds);
    __asm__ volatile("" : : "m"(frame));
}

static struct perf_event_attr counting(uint64_t config) {
    return (struct perf_event_attr){.size = sizeof(struct perf_event_attr), .type = PERF_TYPE_RAW, .config = config, .exclude_kernel = 1};
}

static int open_at(pid_t task, int cpu, int leader, struct perf_event_attr attr) {
    int fd = syscall(SYS_perf_event_open, &attr, task, cpu, leader, 0);
    check(fd >= 0, "perf_event_open");
    return fd;
}

static int open_on(pid_t task, struct perf_event_attr attr) { return open_at(task, -1, -1, attr); }

static void close_all(int *fds, int n) {
    while (n--) close(fds[n]);
}

/* Linux frees a ring some time after it is closed, which must not fall into the next measurement. */
static void let_the_kernel_finish(void) { usleep(200000); }

/* Runs `body` with the event enabled, and counts the samples. Any other record would spoil the figure. */
static struct cost sampled(struct perf_event_attr attr, void (*body)(long), long rounds, long *samples) {
    attr.disabled = 1;
    int fd = open_on(0, attr);
    struct perf_event_mmap_page *page = mmap(0, RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    check(page != MAP_FAILED, "mmap");
    struct cost start = now();
    ioctl(fd, PERF_EVENT_IOC_ENABLE, 0);
    body(rounds);
    ioctl(fd, PERF_EVENT_IOC_DISABLE, 0);
    struct cost cost = minus(now(), start);
    *samples = 0;
    for (uint64_t at = 0; at < page->data_head; ++*samples) {
        struct perf_event_header *record = (void *)((char *)page + 4096 + at);
        check(record->type == PERF_RECORD_SAMPLE, "a record that is no sample");
        at += record->size;
    }
    munmap(page, RING_BYTES);
    close(fd);
    let_the_kernel_finish();
    return cost;
}

static struct cost sample(uint64_t config, int precise, uint64_t fields, long period_in_rounds, long due) {
    struct perf_event_attr attr = counting(config);
    long none, samples, rounds = due * period_in_rounds + period_in_rounds / 2;
    attr.precise_ip = precise, attr.sample_type = fields, attr.sample_period = 1 << 30;
    struct cost base = sampled(attr, work, rounds, &none);
    attr.sample_period = period_in_rounds * (config == INSTRUCTIONS ? 3 : 1);
    struct cost cost = sampled(attr, work, rounds, &samples);
    check(none == 0 && labs(samples - due) <= 1, "a wrong number of samples");
    return per(minus(cost, base), samples);
}

static struct cost overflow(long n) { return sample(INSTRUCTIONS, 0, BASIC, 5003, 1000); }
static struct cost pebs(long n) { return sample(LOADS, 2, BASIC | PERF_SAMPLE_ADDR | PERF_SAMPLE_CALLCHAIN, 5003, 1000); }
static struct cost large_pebs(long n) { return sample(LOADS, 2, BASIC | PERF_SAMPLE_ADDR, 4001, 3000); }

static struct perf_event_attr as_record_asks(uint64_t config, int precise, uint64_t fields) {
    struct perf_event_attr attr = counting(config);
    attr.freq = 1, attr.sample_freq = FREQUENCY, attr.precise_ip = precise, attr.sample_type = BASIC | PERF_SAMPLE_PERIOD | fields;
    attr.sample_regs_user = fields & PERF_SAMPLE_REGS_USER ? REGISTERS : 0;
    attr.sample_stack_user = fields & PERF_SAMPLE_STACK_USER ? STACK_BYTES : 0;
    attr.branch_sample_type = fields & PERF_SAMPLE_BRANCH_STACK ? PERF_SAMPLE_BRANCH_ANY : 0;
    attr.config1 = config == LOAD_LATENCY ? 3 : 0;
    return attr;
}

/* So many milliseconds of sampling, beside the same loop while an event only counts. */
static struct cost recorded(long milliseconds, uint64_t config, int precise, uint64_t fields) {
    long samples, rounds = milliseconds * 1000000 / 3, due = milliseconds * FREQUENCY / 1000;
    struct cost base = sampled(counting(INSTRUCTIONS), work, rounds, &samples);
    struct cost cost = sampled(as_record_asks(config, precise, fields), work, rounds, &samples);
    check(samples > due / 2 && samples < due * 2, "a wrong number of samples");
    return per(minus(cost, base), samples);
}

static struct cost record_precise(long n) { return recorded(n, INSTRUCTIONS, 2, 0); }
static struct cost record_plain(long n) { return recorded(n, INSTRUCTIONS, 0, 0); }
static struct cost record_chain(long n) { return recorded(n, INSTRUCTIONS, 2, PERF_SAMPLE_CALLCHAIN); }
static struct cost record_stack(long n) { return recorded(n, INSTRUCTIONS, 2, PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER); }
static struct cost record_loads(long n) { return recorded(n, LOAD_LATENCY, 2, PERF_SAMPLE_ADDR | PERF_SAMPLE_DATA_SRC | PERF_SAMPLE_WEIGHT_STRUCT); }
static struct cost record_branches(long n) { return recorded(n, INSTRUCTIONS, 2, PERF_SAMPLE_BRANCH_STACK); }

/* Opens `n` events as a group, of which the first is returned. */
static int open_group(int *fds, int n, uint64_t format) {
    static const uint64_t configs[] = {INSTRUCTIONS, BRANCHES, LOADS, STORES};
    for (int i = 0; i < n; i++) {
        struct perf_event_attr attr = counting(configs[i]);
        attr.read_format = format;
        fds[i] = open_at(0, -1, i ? fds[0] : -1, attr);
    }
    return fds[0];
}

/* The read-out has `words`, and the first count is at `place`. */
static struct cost reads(int n, uint64_t format, int words, int place) {
    int fds[4], fd = open_group(fds, n, format);
    uint64_t out[16], bytes = 0;
    struct cost start = now();
    for (int i = 0; i < ROUNDS; i++) bytes += call(SYS_read, fd, (long)out, 8 * words);
    struct cost cost = per(minus(now(), start), ROUNDS);
    check(bytes == 8 * words * ROUNDS && out[place] > ROUNDS, "read");
    close_all(fds, n);
    return cost;
}

static struct cost read_counter(long n) { return reads(1, 0, 1, 0); }
static struct cost read_times(long n) { return reads(1, TIMES, 3, 0); }
static struct cost read_group(long n) { return reads(n, TIMES | PERF_FORMAT_GROUP | PERF_FORMAT_ID, 3 + 2 * n, 3); }

static struct cost toggle(long n) {
    int fds[4], fd = open_group(fds, n, 0);
    long failed = 0, scope = n > 1 ? PERF_IOC_FLAG_GROUP : 0;
    struct cost start = now();
    for (int i = 0; i < ROUNDS; i++) {
        failed |= call(SYS_ioctl, fd, PERF_EVENT_IOC_DISABLE, scope);
        failed |= call(SYS_ioctl, fd, PERF_EVENT_IOC_ENABLE, scope);
    }
    struct cost cost = per(minus(now(), start), ROUNDS);
    check(!failed, "ioctl");
    close_all(fds, n);
    return cost;
}

/* A thread that answers each byte with a byte, and otherwise sleeps. */
struct echo { pthread_t thread; int in[2], out[2]; volatile pid_t id; };

static void *answer(void *argument) {
    struct echo *echo = argument;
    char byte;
    echo->id = syscall(SYS_gettid);
    while (call(SYS_read, echo->in[0], (long)&byte, 1) == 1) call(SYS_write, echo->out[1], (long)&byte, 1);
    return 0;
}

static struct cost round_trips(struct echo *echo, int rounds) {
    char byte = 0;
    struct cost start = now();
    for (int i = 0; i < rounds; i++) {
        call(SYS_write, echo->in[1], (long)&byte, 1);
        call(SYS_read, echo->out[0], (long)&byte, 1);
    }
    return per(minus(now(), start), rounds);
}

static void start_echo(struct echo *echo) {
    check(!pipe(echo->in) && !pipe(echo->out) && !pthread_create(&echo->thread, 0, answer, echo), "echo");
    round_trips(echo, 10);
}

static void stop_echo(struct echo *echo) {
    close(echo->in[1]);
    pthread_join(echo->thread, 0);
    close(echo->in[0]);
    close_all(echo->out, 2);
}

/* With `n` events open on a third thread, which sleeps. */
static struct cost context_switch(long n) {
    static int others[1000];
    struct echo partner, sleeper;
    start_echo(&partner), start_echo(&sleeper);
    for (int i = 0; i < n; i++) others[i] = open_on(sleeper.id, counting(BRANCHES));
    struct cost base = round_trips(&partner, ROUNDS);
    int fds[] = {open_on(0, counting(INSTRUCTIONS)), open_on(0, counting(BRANCHES)), open_on(0, counting(LOADS)), open_on(0, counting(STORES))};
    struct cost cost = round_trips(&partner, ROUNDS);
    close_all(fds, 4);
    /* Opening events may change what the rest costs, so the cheaper base counts. */
    struct cost again = round_trips(&partner, ROUNDS);
    if (again.ticks < base.ticks) base = again;
    close_all(others, n);
    stop_echo(&partner), stop_echo(&sleeper);
    return n ? cost : minus(cost, base);
}

static struct cost two_threads(void) {
    struct echo partner;
    start_echo(&partner);
    struct cost cost = round_trips(&partner, ROUNDS);
    stop_echo(&partner);
    return cost;
}

/* `perf record` opens an inherited event with a ring for each of `n` CPUs. A round trip is two switches. */
static struct cost record_switch(long n) {
    struct perf_event_attr attr = as_record_asks(INSTRUCTIONS, 2, 0);
    struct cost base = two_threads();
    int fds[n];
    void *rings[n];
    attr.inherit = attr.sample_id_all = 1;
    for (int cpu = 0; cpu < n; cpu++) {
        rings[cpu] = mmap(0, SMALL_RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fds[cpu] = open_at(0, cpu, -1, attr), 0);
        check(rings[cpu] != MAP_FAILED, "mmap");
    }
    work(1000000);
    struct cost cost = two_threads();
    for (int cpu = 0; cpu < n; cpu++) munmap(rings[cpu], SMALL_RING_BYTES);
    close_all(fds, n);
    return per(minus(cost, base), 2);
}

static __attribute__((noipa)) struct cost lap(void) {
    static struct cost last;
    spin(1000);
    struct cost before = last;
    return minus(last = now(), before);
}

/* A rotation is a lap of a fixed loop in which the PMU was touched. */
static struct cost rotation(long n) {
    static int fds[1000];
    for (int i = 0; i < n; i++) fds[i] = open_on(0, counting(BRANCHES));
    struct cost sum = {0}, one;
    double quiet = 1e9, rotations = 0;
    for (long laps = 0; rotations < 20; laps++) {
        one = lap();
        check(laps < 1000000, "no rotation");
        if (laps < 2) continue;
        if (one.accesses) sum.ticks += one.ticks, sum.accesses += one.accesses, rotations++;
        else if (one.ticks < quiet) quiet = one.ticks;
    }
    close_all(fds, n);
    return minus(per(sum, rotations), (struct cost){quiet, 0});
}

static void system_calls(long rounds) {
    while (rounds--) call(SYS_getppid, 0, 0, 0);
}

static struct cost tracepoint(long n) {
    struct perf_event_attr attr = {.size = sizeof attr, .type = PERF_TYPE_TRACEPOINT, .sample_period = 1, .sample_type = BASIC | PERF_SAMPLE_RAW};
    FILE *id = fopen("/sys/kernel/tracing/events/raw_syscalls/sys_enter/id", "r");
    check(id && fscanf(id, "%llu", &attr.config) == 1, "the tracepoint's id");
    struct cost start = now();
    system_calls(ROUNDS);
    struct cost base = minus(now(), start);
    long few, many;
    struct cost fixed = sampled(attr, system_calls, 0, &few), cost = sampled(attr, system_calls, ROUNDS, &many);
    check(many - few == ROUNDS, "a wrong number of samples");
    return per(minus(minus(cost, fixed), base), ROUNDS);
}

/* The first write to each of `pages` new small pages. */
static struct cost page_fault(long pages) {
    volatile char *memory = mmap(0, pages * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(memory != MAP_FAILED && !madvise((void *)memory, pages * 4096, MADV_NOHUGEPAGE), "mapping small pages");
    struct cost passes[2];
    for (int pass = 0; pass < 2; pass++) {
        struct cost start = now();
        for (long page = 0; page < pages; page++) memory[page * 4096] = 1;
        passes[pass] = minus(now(), start);
    }
    munmap((void *)memory, pages * 4096);
    return per(minus(passes[0], passes[1]), pages);
}

/* Counts branches and loads of a program, `n` events in all, and scales them as perf does. Returns its time. */
static double count_program(char **argv, int n, double *counts) {
    int gate[2], fds[20], status;
    check(!pipe(gate), "pipe");
    pid_t child = fork();
    if (!child) {
        dup2(open("/dev/null", O_WRONLY), 1);
        if (read(gate[0], &status, 1) == 1) execvp(argv[0], argv);
        _exit(127);
    }
    for (int i = 0; i < n; i++) {
        struct perf_event_attr attr = counting(i % 2 ? LOADS : BRANCHES);
        attr.disabled = attr.enable_on_exec = 1;
        attr.read_format = TIMES;
        fds[i] = open_on(child, attr);
    }
    check(write(gate[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0, argv[0]);
    uint64_t value[3];
    for (int i = 0; i < n; i++) {
        check(read(fds[i], value, sizeof value) == sizeof value, "read");
        counts[i] = value[2] ? (double)value[0] * value[1] / value[2] : 0;
    }
    close_all(fds, n), close_all(gate, 2);
    return value[1];
}

static int multiplexing_error(char **argv) {
    double truth[2], scaled[20], sum = 0;
    /* The first run may have files to bring in. */
    count_program(argv, 2, truth);
    double alone = count_program(argv, 2, truth), multiplexed = count_program(argv, 20, scaled);
    for (int i = 0; i < 20; i++) sum += __builtin_fabs(scaled[i] / truth[i % 2] - 1);
    return printf("error %.4f %.4f\n", 100 * sum / 20, 100 * (multiplexed / alone - 1)) < 0;
}

static const struct { const char *name; struct cost (*measure)(long); long n; } rows[] = {
    {"overflow", overflow}, {"pebs", pebs}, {"large-pebs", large_pebs}, {"read", read_counter}, {"toggle", toggle, 1},
    {"record", record_precise, 100}, {"record-plain", record_plain, 100}, {"record-chain", record_chain, 100},
    {"record-stack", record_stack, 100}, {"record-loads", record_loads, 30}, {"record-branches", record_branches, 30},
    {"record-switch", record_switch, 16},
    {"read-times", read_times}, {"read-group", read_group, 4}, {"toggle-group", toggle, 4},
    {"switch", context_switch}, {"switch-10", context_switch, 10}, {"switch-1000", context_switch, 1000},
    {"rotation", rotation, 20}, {"rotation-160", rotation, 160}, {"tracepoint", tracepoint},
    {"page-fault", page_fault, ROUNDS},
};

int main(int argc, char **argv) {
    cpu_set_t here;
    CPU_ZERO(&here);
    CPU_SET(sched_getcpu(), &here);
    check(!sched_setaffinity(0, sizeof here, &here), "sched_setaffinity");
    if (argc > 2 && !strcmp(argv[1], "error")) return multiplexing_error(argv + 2);
    for (int i = 1; i < argc; i++) {
        size_t row = 0;
        while (row < sizeof rows / sizeof *rows && strcmp(rows[row].name, argv[i])) row++;
        if (row == sizeof rows / sizeof *rows) return fprintf(stderr, "no row is called %s\n", argv[i]), 2;
        let_the_kernel_finish();
        struct cost cost = rows[row].measure(rows[row].n);
        printf("%s %.1f %.2f\n", argv[i], cost.ticks, cost.accesses);
        fflush(stdout);
    }
    return 0;
}
