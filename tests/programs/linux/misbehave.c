// Goes wrong in the way that its argument names.
#include "check.h"

static int recurse(volatile char *outer) {
    volatile char local[999] = {*outer};
    return recurse(local) + local[1];
}

static void *deep(void *unused) {
    return (void *)(long)recurse("");
}

static void *idle(void *unused) {
    return (void *)(long)pause();
}

int main(int argc, char **argv) {
    pthread_t thread;
#define IF(name) if (!strcmp(argv[1], name))
    IF("wild") *(volatile char *)WILD = 1;
    IF("abort") abort();
    IF("avx512") asm volatile("vpxord %zmm0, %zmm0, %zmm0");
    IF("int80") asm volatile("int $0x80");
    IF("stack") deep(0);
    IF("thread-stack") pthread_create(&thread, 0, deep, 0), pthread_join(thread, 0);
    IF("missing") for (int i = 0; i < 3; i++) {
        FAILS(syscall(SYS_reboot, 0), ENOSYS);
        FAILS(syscall(999), ENOSYS);
    }
    IF("memory") for (char *page = anonymous(1L << 40, MAP_PRIVATE | MAP_NORESERVE);; page += PAGE) *page = 1;
    IF("vast") CHECK(anonymous(1L << 40, MAP_PRIVATE) != MAP_FAILED);
    IF("forks") for (;;) fork();
    IF("pipes") for (int ends[2];;) {
        static char block[1 << 16];
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){16384, 16384});
        if (pipe(ends) || write(ends[1], block, sizeof block) < 0)
            *(char *)anonymous(PAGE, MAP_PRIVATE) = 1;
    }
    IF("threads") for (;;) pthread_create(&thread, 0, idle, 0);
    IF("orphan") if (fork() == 0) for (;;) {}
    IF("files") {
        static char block[1 << 16];
        int fd = creat("/tmp/endless", 0600);
        while (write(fd, block, sizeof block) > 0) {}
        CHECK(errno == ENOSPC);
    }
}
