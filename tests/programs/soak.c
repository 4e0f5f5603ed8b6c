/* soak SAMPLES STRIDE: four threads sample themselves and migrate, while a fifth opens, maps, reads and closes
 * events on them and on their CPUs. Every sample that is due must be in the ring or counted as lost.
 * STRIDE, a power of two, scales the rings and the work between migrations. */
#include "abi.h"

#define WORKERS 4
#define PERIOD 5003

static u64 wanted, stride, cpus, total_samples, total_lost, total_events;
static volatile int tids[WORKERS], finished;

static u64 pick(u64 *state, u64 choices) {
    *state = *state * 6364136223846793005 + 1;
    return (*state >> 33) % choices;
}

static void *work(void *number) {
    u64 random = (u64)number;
    tids[random] = gettid();
    while (__atomic_load_n(&total_samples, __ATOMIC_RELAXED) + __atomic_load_n(&total_lost, __ATOMIC_RELAXED) < wanted) {
        int fd = open_event(INSTRUCTIONS(.sample_period = PERIOD, .read_format = FORMAT_LOST,
                                         .sample_type = PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_CALLCHAIN));
        page_t *page = map_event(fd, stride);
        u64 samples = 0, reported = 0, words[2];
        for (int leg = 0; leg < 4; leg++) {
            ioctl(fd, PERF_EVENT_IOC_ENABLE, 0);
            spin(1 + pick(&random, 50 * stride * PERIOD));
            move_to(pick(&random, cpus));
            spin(1 + pick(&random, 10 * stride * PERIOD));
            ioctl(fd, PERF_EVENT_IOC_DISABLE, 0);
            for (record_t record; next_record(page, &record);) {
                if (record.header.type == PERF_RECORD_LOST) reported += record.words[1];
                if (record.header.type != PERF_RECORD_SAMPLE) continue;
                CHECK(record.words[0] >> 32 == (u64)gettid() && record.header.size == 32 + 8 * record.words[2]);
                samples++;
            }
        }
        CHECK(read(fd, words, sizeof words) == sizeof words && reported <= words[1]);
        if (samples + words[1] != words[0] / PERIOD) {
            printf("%lu samples and %lu lost, but %lu due\n", samples, words[1], words[0] / PERIOD);
            exit(1);
        }
        __atomic_add_fetch(&total_samples, samples, __ATOMIC_RELAXED);
        __atomic_add_fetch(&total_lost, words[1], __ATOMIC_RELAXED);
        /* Either of the two keeps the event open. */
        if (pick(&random, 2)) close(fd), fd = -1;
        munmap((void *)page, (1 + stride) * PAGE);
        close(fd);
    }
    __atomic_add_fetch(&finished, 1, __ATOMIC_RELAXED);
    return 0;
}

int main(int argc, char **argv) {
    wanted = strtoul(argv[1], 0, 10), stride = strtoul(argv[2], 0, 10), cpus = sysconf(_SC_NPROCESSORS_ONLN);
    int moves = open_event(SOFTWARE(CPU_MIGRATIONS, .exclude_kernel = 0, .disabled = 0, .inherit = 1));
    pthread_t threads[WORKERS];
    for (u64 at = 0; at < WORKERS; at++) CHECK(pthread_create(&threads[at], 0, work, (void *)at) == 0);

    struct { int fd; page_t *page; } slots[48] = {0};
    for (u64 random = 99; finished < WORKERS; usleep(200 * stride)) {
        typeof(*slots) *slot = &slots[pick(&random, 48)];
        u64 words[3];
        if (slot->page) {
            CHECK(read(slot->fd, words, sizeof words) == sizeof words && words[2] <= words[1]);
            drain(slot->page, 0);
            munmap((void *)slot->page, 2 * PAGE);
            close(slot->fd);
        }
        attr_t *attr = BRANCHES(.disabled = 0, .read_format = TIMES, .sample_period = pick(&random, 2) * 100003);
        int on_cpu = pick(&random, 6) == 0;
        slot->fd = on_cpu ? try_open(attr, -1, pick(&random, cpus), -1) : try_open(attr, tids[pick(&random, WORKERS)], -1, -1);
        CHECK(slot->fd >= 0 || errno == ESRCH);
        slot->page = slot->fd < 0 ? 0 : map_event(slot->fd, 1);
        total_events++;
    }
    for (int at = 0; at < WORKERS; at++) pthread_join(threads[at], 0);
    printf("%lu samples, %lu lost, %lu migrations, %lu other events\n", total_samples, total_lost, count_of(moves), total_events);
}
