// What a perf event's descriptor does. It uses software events alone, so that it runs on any Linux.
#include "check.h"
#include <linux/perf_event.h>
#include <sys/prctl.h>

static int open_faults(uint64_t period, uint64_t read_format, int group) {
    struct perf_event_attr attr = {
        .type = PERF_TYPE_SOFTWARE, .size = sizeof attr, .config = PERF_COUNT_SW_PAGE_FAULTS,
        .sample_period = period, .sample_type = PERF_SAMPLE_ADDR, .read_format = read_format,
        .disabled = group == -1, .exclude_kernel = 1, .wakeup_events = 1,
    };
    int fd = syscall(SYS_perf_event_open, &attr, 0, -1, group, PERF_FLAG_FD_CLOEXEC);
    CHECK(fd >= 0 && fcntl(fd, F_GETFD) == FD_CLOEXEC);
    return fd;
}

static char *fault(int pages) {
    volatile char *start = anonymous(pages * PAGE, MAP_PRIVATE);
    for (int page = 0; page < pages; page++)
        start[page * PAGE] = 1;
    return (char *)start;
}

static uint64_t count(int fd) {
    uint64_t value;
    CHECK(read(fd, &value, sizeof value) == sizeof value);
    return value;
}

static void refusals(void) {
    struct perf_event_attr attr = {.type = PERF_TYPE_SOFTWARE, .size = 8, .exclude_kernel = 1};
    FAILS(syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0), E2BIG);
    CHECK(attr.size >= PERF_ATTR_SIZE_VER7);
    attr.size = sizeof attr;
    FAILS(syscall(SYS_perf_event_open, WILD, 0, -1, -1, 0), EFAULT);
    FAILS(syscall(SYS_perf_event_open, &attr, 0, -1, -1, 1 << 20), EINVAL);
    FAILS(syscall(SYS_perf_event_open, &attr, 0, -1, 1, 0), EBADF);
    FAILS(syscall(SYS_perf_event_open, &attr, 0x7fffffff, -1, -1, 0), ESRCH);
    int fd = open_faults(0, 0, -1);
    FAILS(read(fd, &attr, 7), ENOSPC);
    FAILS(read(fd, WILD, 8), EFAULT);
    FAILS(write(fd, &attr, 8), EINVAL);
    FAILS(ioctl(fd, 0x24ff, 0), ENOTTY);
    FAILS(mmap(0, 4 * PAGE, PROT_READ, MAP_SHARED, fd, 0), EINVAL);
    FAILS(mmap(0, 2 * PAGE, PROT_READ, MAP_PRIVATE, fd, 0), EINVAL);
    CHECK(read(fd, anonymous(PAGE, MAP_PRIVATE), 8) == 8 && close(fd) == 0);
}

static void groups_and_prctl(void) {
    int leader = open_faults(0, PERF_FORMAT_GROUP | PERF_FORMAT_ID, -1), member = open_faults(0, 0, leader);
    uint64_t words[8], id;
    open_faults(0, 0, leader);
    CHECK(prctl(PR_TASK_PERF_EVENTS_ENABLE) == 0 && fault(10) && prctl(PR_TASK_PERF_EVENTS_DISABLE) == 0);
    uint64_t seen = count(member);
    CHECK(seen >= 10 && fault(10) && count(member) == seen && ioctl(member, PERF_EVENT_IOC_ID, &id) == 0);
    CHECK(read(leader, words, sizeof words) == 56 && words[0] == 3 && words[3] == seen && words[4] == id);
    CHECK(ioctl(leader, PERF_EVENT_IOC_RESET, PERF_IOC_FLAG_GROUP) == 0 && count(member) == 0);
}

static void ring_and_poll(void) {
    int fd = open_faults(1, 0, -1);
    struct perf_event_mmap_page *page = mmap(0, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    struct pollfd watch = {fd, POLLIN};
    CHECK(page != MAP_FAILED && poll(&watch, 1, 0) == 0 && ioctl(fd, PERF_EVENT_IOC_ENABLE, 0) == 0);
    char *touched = fault(1);
    CHECK(ioctl(fd, PERF_EVENT_IOC_DISABLE, 0) == 0 && poll(&watch, 1, -1) == 1 && watch.revents & POLLIN);
    CHECK(IN_CHILD((void)*(volatile uint32_t *)page) == SIGSEGV && close(fd) == 0);
    uint64_t *records = (uint64_t *)page + PAGE / 8, found = 0;
    for (uint64_t at = 0; at < page->data_head / 8; at += 2)
        found += (uint32_t)records[at] == PERF_RECORD_SAMPLE && records[at + 1] == (uint64_t)touched;
    page->data_tail = page->data_head;
    CHECK(found == 1 && munmap(page, 2 * PAGE) == 0);
}

static volatile int codes[8], signalled_fd;
static void overflowed(int signal, siginfo_t *info, void *context) {
    codes[info->si_code]++;
    signalled_fd = info->si_fd;
}

static void overflow_signals(void) {
    int fd = open_faults(10, 0, -1);
    sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = overflowed, .sa_flags = SA_SIGINFO}, 0);
    CHECK(fcntl(fd, F_SETFL, O_ASYNC) == 0 && fcntl(fd, F_SETSIG, SIGRTMIN) == 0);
    CHECK(fcntl(fd, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, gettid()}) == 0);
    CHECK(ioctl(fd, PERF_EVENT_IOC_REFRESH, 3) == 0 && fault(100));
    CHECK(codes[POLL_IN] == 2 && codes[POLL_HUP] == 1 && signalled_fd == fd && count(fd) < 100);
}

int main(void) {
    RUN(refusals);
    RUN(groups_and_prctl);
    RUN(ring_and_poll);
    RUN(overflow_signals);
}
