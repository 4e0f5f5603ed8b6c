/* Exact counts, through every way of starting, stopping and reading them. */
#include "abi.h"

static void formats(void) {
    for (int format = 0; format < 32; format++) {
        int leader = open_event(INSTRUCTIONS(.read_format = format)), sibling = open_in(BRANCHES(.disabled = 0), leader);
        u64 words[16], ids[2];
        ioctl(leader, PERF_EVENT_IOC_ID, &ids[0]);
        ioctl(sibling, PERF_EVENT_IOC_ID, &ids[1]);
        measure(leader, 500000);
        int length = read(leader, words, sizeof words) / 8, times = !!(format & 1) + !!(format & 2);
        printf("format %d:", format);
        for (int at = 0; at < length; at++) {
            /* The ids' places are told by their values, which no count here can have. */
            if (at >= 1 && at <= times) printf(words[at] == words[1] && words[at] > 0 ? " time" : " bad-time");
            else if (at > 0 && (words[at] == ids[0] || words[at] == ids[1])) printf(" id%d", words[at] == ids[1]);
            else printf(" %lu", words[at]);
        }
        printf("\n");
        close(sibling);
        close(leader);
    }
}

static void resets(void) {
    int leader = open_event(INSTRUCTIONS()), sibling = open_in(BRANCHES(.disabled = 0), leader);
    int off = open_in(BRANCHES(), leader);
    measure(leader, 1000);
    ioctl(leader, PERF_EVENT_IOC_RESET, 0);
    printf("reset of the leader: %lu %lu %lu\n", count_of(leader), count_of(sibling), count_of(off));
    ioctl(off, PERF_EVENT_IOC_ENABLE, 0);
    measure(leader, 200);
    printf("with the third enabled: %lu %lu %lu\n", count_of(leader), count_of(sibling), count_of(off));
    ioctl(sibling, PERF_EVENT_IOC_RESET, PERF_IOC_FLAG_GROUP);
    printf("reset of the group: %lu %lu %lu\n", count_of(leader), count_of(sibling), count_of(off));
    close(off), close(sibling), close(leader);
}

static void by_prctl(void) {
    int fd = open_event(BRANCHES());
    spin(1000000);
    prctl(PR_TASK_PERF_EVENTS_ENABLE);
    spin(2000000);
    prctl(PR_TASK_PERF_EVENTS_DISABLE);
    spin(4000000);
    printf("prctl: %lu thousand\n", count_of(fd) / 1000);
    close(fd);
}

static void *spin_a_million(void *unused) {
    spin(1000000);
    return unused;
}

/* A thread spins 1 million rounds; a child 2 million before exec, and 4 million after. */
static void family(const char *what, attr_t *attr, char *self) {
    int fd = open_event(attr);
    pthread_t thread;
    CHECK(pthread_create(&thread, 0, spin_a_million, 0) == 0 && pthread_join(thread, 0) == 0);
    if (fork() == 0) {
        spin(2000000);
        execl(self, self, "spin", NULL);
        _exit(1);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    printf("%s: %lu million\n", what, count_of(fd) / 1000000);
    close(fd);
}

static void too_many_pinned(void) {
    int fds[16], running = 0;
    u64 count;
    for (int at = 0; at < 16; at++) fds[at] = open_event(BRANCHES(.pinned = 1, .disabled = 0));
    for (int at = 0; at < 16; at++) running += read(fds[at], &count, 8) == 8;
    printf("pinned: %d run, and the last reads %ld bytes\n", running, read(fds[15], &count, 8));
    for (int at = 0; at < 15; at++) close(fds[at]);
    measure(fds[15], 1000);
    printf("enabled again: %lu\n", count_of(fds[15]));
    close(fds[15]);
}

static void by_rdpmc(const char *what, attr_t *attr) {
    int fd = open_event(attr), between = 0;
    page_t *page = map_event(fd, 0);
    ioctl(fd, PERF_EVENT_IOC_ENABLE, 0);
    for (int round = 0; round < 100; round++) {
        spin(30000);
        u64 before = count_of(fd);
        self_t self = read_page(page);
        between += self.index && before < self.count && self.count < count_of(fd);
    }
    ioctl(fd, PERF_EVENT_IOC_DISABLE, 0);
    self_t self = read_page(page);
    printf("rdpmc while %s: %d between reads, width %d; then index %lu, same as read %d\n", what, between,
           page->pmc_width, self.index, self.count == count_of(fd));
    munmap((void *)page, PAGE);
    close(fd);
}

static void software(void) {
    int faults = open_event(SOFTWARE(PAGE_FAULTS)), switches = open_event(SOFTWARE(CONTEXT_SWITCHES, .exclude_kernel = 0));
    int clock = open_event(SOFTWARE(TASK_CLOCK)), dummy = open_event(SOFTWARE(DUMMY));
    volatile char *fresh = mmap(0, 64 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ioctl(faults, PERF_EVENT_IOC_ENABLE, 0);
    for (int page = 0; page < 64; page++) fresh[page * PAGE] = 1;
    ioctl(faults, PERF_EVENT_IOC_DISABLE, 0);
    printf("page faults: %lu\n", count_of(faults));
    prctl(PR_TASK_PERF_EVENTS_ENABLE);
    for (int round = 0; round < 5; round++) usleep(20000);
    printf("sleeps switch: %d, are not task time: %d, dummy: %lu\n", count_of(switches) >= 5, count_of(clock) < 50000000, count_of(dummy));
}

int main(int argc, char **argv) {
    if (argc > 1) return spin(4000000), 0;
    char self[4096] = "";
    CHECK(readlink("/proc/self/exe", self, sizeof self - 1) > 0);
    setvbuf(stdout, 0, _IOLBF, 0);
    /* Ids start from 1, and must not be taken for a small count. */
    for (int round = 0; round < 3; round++) close(open_event(SOFTWARE(DUMMY)));
    formats();
    resets();
    by_prctl();
    family("alone", BRANCHES(.disabled = 0), self);
    family("inherit", BRANCHES(.disabled = 0, .inherit = 1), self);
    family("inherit_thread", BRANCHES(.disabled = 0, .inherit = 1, .inherit_thread = 1), self);
    family("enable_on_exec", BRANCHES(.inherit = 1, .enable_on_exec = 1), self);
    family("differs: remove_on_exec", BRANCHES(.disabled = 0, .inherit = 1, .remove_on_exec = 1), self);
    too_many_pinned();
    by_rdpmc("counting", INSTRUCTIONS());
    by_rdpmc("sampling", INSTRUCTIONS(.sample_period = 100003));
    software();
}
