/* What the programs that test the perf ABI share. They use nothing but Linux's ABI, and print only what
 * must be the same on every kernel. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

typedef uint64_t u64;
typedef struct perf_event_attr attr_t;
typedef volatile struct perf_event_mmap_page page_t;

#define PAGE 4096
#define TIMES (PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING)
#define FORMAT_LOST 16

/* An attribute for ring 3 only, disabled, with further fields given by name. */
#define EVENT(type_, config_, ...) \
    (&(attr_t){.size = sizeof(attr_t), .type = type_, .config = config_, .exclude_kernel = 1, .disabled = 1, __VA_ARGS__})
#define INSTRUCTIONS(...) EVENT(PERF_TYPE_HARDWARE, PERF_COUNT_HW_INSTRUCTIONS, __VA_ARGS__)
#define BRANCHES(...) EVENT(PERF_TYPE_HARDWARE, PERF_COUNT_HW_BRANCH_INSTRUCTIONS, __VA_ARGS__)
#define SOFTWARE(name, ...) EVENT(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_##name, __VA_ARGS__)

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

static inline void fail(int line, const char *condition) {
    printf("line %d: %s does not hold (errno %d)\n", line, condition, errno);
    exit(1);
}

static inline int try_open(attr_t *attr, int pid, int cpu, int leader) {
    return syscall(SYS_perf_event_open, attr, pid, cpu, leader, 0);
}

static inline int open_in(attr_t *attr, int leader) {
    int fd = try_open(attr, 0, -1, leader);
    CHECK(fd >= 0);
    return fd;
}

static inline int open_event(attr_t *attr) { return open_in(attr, -1); }

static inline u64 count_of(int fd) {
    u64 words[8];
    CHECK(read(fd, words, sizeof words) >= 8);
    return words[0];
}

static inline page_t *map_event(int fd, int data_pages) {
    void *page = mmap(0, (1 + data_pages) * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(page != MAP_FAILED);
    return page;
}

/* Two instructions a round, one of them a branch. */
static inline void spin(u64 rounds) { __asm__ volatile("1: dec %0; jnz 1b" : "+r"(rounds) : : "cc"); }

/* Spins between an ioctl of `request` and DISABLE. Four more instructions lie between the two calls. */
static inline void spin_after(int fd, u64 request, u64 argument, u64 rounds) {
    u64 call = SYS_ioctl;
    __asm__ volatile("syscall; 1: dec %0; jnz 1b; mov %4, %%eax; mov %5, %%esi; xor %%edx, %%edx; syscall"
                     : "+b"(rounds), "+a"(call), "+S"(request), "+d"(argument)
                     : "i"(SYS_ioctl), "i"(PERF_EVENT_IOC_DISABLE), "D"((u64)fd)
                     : "rcx", "r11", "cc", "memory");
}

static inline void measure(int fd, u64 rounds) { spin_after(fd, PERF_EVENT_IOC_ENABLE, 0, rounds); }

static inline void move_to(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    CHECK(sched_setaffinity(0, sizeof set, &set) == 0);
}

typedef struct {
    struct perf_event_header header;
    u64 words[1024];
} record_t;

/* Takes the next record out of a ring, if there is one. */
static inline int next_record(page_t *page, record_t *record) {
    u64 tail = page->data_tail, mask = page->data_size - 1;
    if (tail == __atomic_load_n(&page->data_head, __ATOMIC_ACQUIRE)) return 0;
    const char *data = (const char *)page + page->data_offset;
    memcpy(&record->header, data + (tail & mask), 8);
    CHECK(record->header.size >= 8 && record->header.size <= sizeof *record && record->header.size % 8 == 0);
    for (int at = 8; at < record->header.size; at += 8) memcpy((char *)record + at, data + ((tail + at) & mask), 8);
    __atomic_store_n(&page->data_tail, tail + record->header.size, __ATOMIC_RELEASE);
    return 1;
}

/* Empties a ring. Returns its samples, and adds what its LOST records report to `lost`. */
static inline u64 drain(page_t *page, u64 *lost) {
    u64 samples = 0;
    for (record_t record; next_record(page, &record);) {
        samples += record.header.type == PERF_RECORD_SAMPLE;
        if (record.header.type == PERF_RECORD_LOST && lost) *lost += record.words[1];
    }
    return samples;
}

typedef struct {
    u64 count, enabled, index;
} self_t;

/* Reads an event without a system call, as perf_event_open(2) describes. */
static inline self_t read_page(page_t *page) {
    self_t self;
    uint32_t lock;
    do {
        lock = page->lock;
        self = (self_t){page->offset, page->time_enabled, page->index};
        u64 ticks = __builtin_ia32_rdtsc();
        if (page->cap_user_time)
            self.enabled += page->time_offset + (u64)((unsigned __int128)ticks * page->time_mult >> page->time_shift);
        if (page->cap_user_rdpmc && self.index) {
            int unused = 64 - page->pmc_width;
            self.count += (int64_t)(__builtin_ia32_rdpmc(self.index - 1) << unused) >> unused;
        }
    } while (page->lock != lock);
    return self;
}
