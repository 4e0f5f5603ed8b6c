/* How many samples there are, what is in them, and how their reader is told. */
#include "abi.h"

#define PERIOD 100003
#define SAMPLING(...) BRANCHES(.sample_period = PERIOD, .sample_type = PERF_SAMPLE_IP, __VA_ARGS__)
/* The rounds that end so many periods, with half of one to spare. */
#define PERIODS(n) ((n) * PERIOD + PERIOD / 2)

static void finish(int fd, page_t *page) {
    munmap((void *)page, PAGE + page->data_size);
    close(fd);
}

static void numbers(void) {
    int fd = open_event(SAMPLING());
    page_t *page = map_event(fd, 8);
    printf("page: data at %llu, %llu bytes\n", page->data_offset, page->data_size);
    measure(fd, PERIODS(40));
    printf("samples: %lu of %lu\n", drain(page, 0), count_of(fd));
    ioctl(fd, PERF_EVENT_IOC_PERIOD, &(u64){30011});
    measure(fd, 1000000);
    printf("after a new period: %lu\n", drain(page, 0));
    finish(fd, page);
}

static void layout(void) {
    u64 fields = PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ADDR |
                 PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID | PERF_SAMPLE_CPU | PERF_SAMPLE_PERIOD | PERF_SAMPLE_READ |
                 PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_RAW | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER |
                 PERF_SAMPLE_WEIGHT | PERF_SAMPLE_DATA_SRC | PERF_SAMPLE_REGS_INTR | PERF_SAMPLE_PHYS_ADDR |
                 PERF_SAMPLE_DATA_PAGE_SIZE | PERF_SAMPLE_CODE_PAGE_SIZE;
    /* The registers are DI and IP. */
    int fd = open_event(SAMPLING(.sample_type = fields, .sample_max_stack = 1, .sample_regs_user = 0x120,
                                 .sample_regs_intr = 0x120, .sample_stack_user = 64, .use_clockid = 1, .clockid = CLOCK_MONOTONIC_RAW));
    page_t *page = map_event(fd, 8);
    u64 id;
    struct timespec before, after;
    ioctl(fd, PERF_EVENT_IOC_ID, &id);
    clock_gettime(CLOCK_MONOTONIC_RAW, &before);
    measure(fd, PERIODS(1));
    clock_gettime(CLOCK_MONOTONIC_RAW, &after);
    record_t record;
    CHECK(next_record(page, &record));
    u64 *w = record.words, ip = w[1], pid = getpid();
    printf("sample: type %d, misc %d, size %d\n", record.header.type, record.header.misc, record.header.size);
    printf("ids %d, task %d, addr %lu, cpu %d, period %lu, count %d\n", w[0] == id && w[5] == id && w[6] == id,
           w[2] == (pid << 32 | pid), w[4], w[7] == (u64)sched_getcpu(), w[8], w[9] - PERIOD < 100);
    printf("time %d\n", w[3] > before.tv_sec * 1000000000ul + before.tv_nsec && w[3] < after.tv_sec * 1000000000ul + after.tv_nsec);
    printf("chain: %lu, %ld, ip %d; raw %lu\n", w[10], w[11], w[12] == ip, w[13]);
    printf("user registers: abi %lu, %d %d; stack %lu of %lu\n", w[14], w[15] == (u64)fd, w[16] == ip, w[26], w[17]);
    printf("weight %lu, source %#lx; registers: abi %lu, %d %d\n", w[27], w[28], w[29], w[30] == (u64)fd, w[31] == ip);
    printf("physical %lu, page sizes %lu and %lu\n", w[32], w[33], w[34]);
    finish(fd, page);
}

static void losses(void) {
    /* Samples of 1000 bytes, in a ring that holds four. */
    int fd = open_event(SAMPLING(.sample_type = PERF_SAMPLE_STACK_USER, .sample_stack_user = 976, .read_format = FORMAT_LOST));
    page_t *page = map_event(fd, 1);
    u64 lost = 0, words[2];
    measure(fd, PERIODS(10));
    printf("a full ring: %lu samples", drain(page, &lost));
    measure(fd, PERIOD);
    u64 more = drain(page, &lost);
    CHECK(read(fd, words, 16) == 16);
    printf(", then %lu; lost %lu and by read %lu; head %llu\n", more, lost, words[1], page->data_head);
    lost = 0;
    for (int paused = 1; paused >= 0; paused--) {
        ioctl(fd, PERF_EVENT_IOC_PAUSE_OUTPUT, paused);
        measure(fd, 3 * PERIOD);
    }
    more = drain(page, &lost);
    printf("after a pause: %lu samples, %lu lost\n", more, lost);
    finish(fd, page);

    fd = open_event(SAMPLING(.sample_type = PERF_SAMPLE_STACK_USER, .sample_stack_user = 976, .write_backward = 1));
    page = mmap(0, 2 * PAGE, PROT_READ, MAP_SHARED, fd, 0);
    measure(fd, PERIODS(10));
    struct perf_event_header *newest = (void *)((char *)page + PAGE + page->data_head % PAGE);
    printf("backward: head %lld, newest type %d of %d bytes\n", page->data_head, newest->type, newest->size);
    finish(fd, page);
}

static void redirection(void) {
    int fd = open_event(SAMPLING()), other = open_event(SAMPLING());
    page_t *page = map_event(fd, 1);
    for (long target = fd;; target = -1) {
        CHECK(ioctl(other, PERF_EVENT_IOC_SET_OUTPUT, target) == 0);
        measure(other, PERIODS(3));
        printf("redirected %d: %lu samples\n", target >= 0, drain(page, 0));
        if (target < 0) break;
    }
    close(other);
    finish(fd, page);
}

static int ready(int fd) {
    struct pollfd waiting = {fd, POLLIN, 0};
    poll(&waiting, 1, 0);
    return waiting.revents;
}

static void polling(void) {
    int fd = open_event(SAMPLING(.wakeup_events = 3));
    printf("poll: unmapped %d", ready(fd));
    page_t *page = map_event(fd, 1);
    measure(fd, PERIODS(2));
    printf(", after 2 samples %d", ready(fd));
    measure(fd, PERIOD);
    printf(", after 3 %d", ready(fd));
    printf(", again %d\n", ready(fd));
    finish(fd, page);
}

static volatile int signals[2], signal_fd;

static void on_signal(int number, siginfo_t *info, void *context) {
    signals[info->si_code == POLL_HUP] += info->si_fd == signal_fd && (info->si_code == POLL_IN || info->si_code == POLL_HUP);
}

static void signalling(void) {
    signal_fd = open_event(SAMPLING());
    sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO}, 0);
    CHECK(!fcntl(signal_fd, F_SETFL, O_ASYNC) && !fcntl(signal_fd, F_SETSIG, SIGRTMIN) && !fcntl(signal_fd, F_SETOWN, getpid()));
    spin_after(signal_fd, PERF_EVENT_IOC_REFRESH, 4, PERIODS(10));
    printf("refresh: %d POLL_IN, %d POLL_HUP, %lu periods counted\n", signals[0], signals[1], count_of(signal_fd) / PERIOD);
    close(signal_fd);
}

static void side_band(void) {
    move_to(0);
    int fd = try_open(SOFTWARE(DUMMY, .disabled = 0, .inherit = 1, .comm = 1, .task = 1, .mmap = 1, .mmap2 = 1, .sample_id_all = 1,
                               .sample_period = 1, .sample_type = PERF_SAMPLE_TID | PERF_SAMPLE_TIME), 0, 0, -1);
    page_t *page = map_event(fd, 1);
    u64 parent = getpid(), child = fork();
    if (child == 0) {
        prctl(PR_SET_NAME, "renamed");
        mmap((void *)0x10000000, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        _exit(0);
    }
    wait(0);
    for (record_t record; next_record(page, &record);) {
        u64 *w = record.words, by = (uint32_t)w[record.header.size / 8 - 3];
        int type = record.header.type;
        printf("record %d: misc %d, size %d, about the child %d, by the child %d", type, record.header.misc, record.header.size,
               (uint32_t)w[0] == child, by == child);
        if (type == PERF_RECORD_COMM) printf(", %s", (char *)&w[1]);
        if (type == PERF_RECORD_MMAP2) printf(", %#lx+%lu, prot %d, %s", w[1], w[2], (int)w[7], (char *)&w[8]);
        if (type == PERF_RECORD_FORK || type == PERF_RECORD_EXIT) printf(", parent %d", w[0] >> 32 == parent && w[1] >> 32 == parent);
        printf("\n");
    }
    finish(fd, page);
}

static void software(void) {
    volatile char *fresh = mmap(0, 16 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int with_period = 0; with_period < 2; with_period++, fresh += 8 * PAGE) {
        int fd = open_event(SOFTWARE(PAGE_FAULTS, .sample_period = 4, .sample_type = PERF_SAMPLE_ADDR | with_period * PERF_SAMPLE_PERIOD));
        page_t *page = map_event(fd, 1);
        ioctl(fd, PERF_EVENT_IOC_ENABLE, 0);
        for (int at = 0; at < 8; at++) fresh[at * PAGE + 5] = 1;
        ioctl(fd, PERF_EVENT_IOC_DISABLE, 0);
        printf(with_period ? "differs: faults sampled with PERIOD at" : "faults sampled at");
        for (record_t record; next_record(page, &record);) printf(" %ld", record.words[0] - (u64)fresh);
        printf("\n");
        finish(fd, page);
    }
    int fd = open_event(SOFTWARE(TASK_CLOCK, .exclude_kernel = 0, .sample_period = 1000000, .sample_type = PERF_SAMPLE_IP));
    page_t *page = map_event(fd, 1);
    measure(fd, 10000000);
    printf("a clock samples each millisecond: %d\n", labs(drain(page, 0) - count_of(fd) / 1000000) <= 1);
    finish(fd, page);
}

int main(void) {
    setvbuf(stdout, 0, _IOLBF, 0);
    numbers();
    layout();
    losses();
    redirection();
    polling();
    signalling();
    side_band();
    software();
}
