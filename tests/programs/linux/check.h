// What the programs in this folder share. Each states facts that hold on Linux, prints "ok" and the name of
// each group of them that held, and stops at the first that did not.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(fact) \
    ((fact) ? (void)0 : (fprintf(stderr, "%s:%d: not %s (errno %d)\n", __FILE__, __LINE__, #fact, errno), _exit(1)))
#define FAILS(call, error) CHECK((errno = 0, (long)(call) == -1) && errno == (error))
#define RUN(group) (group(), puts("ok " #group), fflush(stdout))

#define PAGE 4096L
#define WILD ((void *)0x8000) // unmapped, though the compiler cannot tell

// The wait status of a child that runs `statements`.
#define IN_CHILD(statements) \
    ({ \
        pid_t child_ = fork(); \
        if (child_ == 0) { \
            statements; \
            _exit(0); \
        } \
        status_of(child_); \
    })

static inline int status_of(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    return status & ~0x80; // whether a core was dumped depends on the machine
}

static inline void *anonymous(size_t length, int flags) {
    return mmap(0, length, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
}

static inline int64_t nanoseconds(clockid_t clock) {
    struct timespec now;
    CHECK(clock_gettime(clock, &now) == 0);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}
