/* The time on the mapped page of an event that waits for a counter, while its thread sleeps and wakes. */
#include "abi.h"

#define EVENTS 20
#define MS 1000000

static int fds[EVENTS];
static page_t *pages[EVENTS];
static u64 latest[EVENTS], ahead, backward, waiting;

static u64 enabled(int fd) {
    u64 words[3];
    CHECK(read(fd, words, sizeof words) == sizeof words && words[2] <= words[1]);
    return words[1];
}

static void compare_until(u64 end) {
    while (enabled(fds[0]) < end)
        for (int at = 0; at < EVENTS; at++) {
            if (!pages[at]) continue;
            self_t self = read_page(pages[at]);
            backward += self.enabled < latest[at];
            latest[at] = enabled(fds[at]);
            ahead += self.enabled > latest[at];
            waiting += self.index == 0;
            spin(5000);
        }
}

/* With groups of two, only the siblings are mapped. */
static void replay(const char *what, int group_size, u64 map_after) {
    ahead = backward = waiting = 0;
    for (int at = 0; at < EVENTS; at++) {
        fds[at] = open_in(BRANCHES(.read_format = TIMES, .disabled = 0), at % group_size ? fds[at - 1] : -1);
        pages[at] = 0, latest[at] = 0;
    }
    while (enabled(fds[0]) < map_after) spin(5000);
    for (int at = group_size - 1; at < EVENTS; at += group_size) pages[at] = map_event(fds[at], 0);
    compare_until(10 * MS);
    usleep(50000);
    compare_until(20 * MS);
    printf("%s: saw waiting events %d, left out the sleep %d, page ahead of read %d, behind it %d\n", what, waiting > 0,
           enabled(fds[0]) < 30 * MS, ahead > 0, backward > 0);
    for (int at = 0; at < EVENTS; at++) {
        if (pages[at]) munmap((void *)pages[at], PAGE);
        close(fds[at]);
    }
}

int main(void) {
    replay("20 events", 1, 0);
    replay("differs: siblings", 2, 0);
    replay("mapped late", 1, 5 * MS);
}
