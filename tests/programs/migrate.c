/* Prints instructions:u for 10,000 calls of sched_setaffinity that stay put, and for as many that move,
 * and then how many migrations that made. */
#include "abi.h"

static u64 count_calls(int fd, u64 cpus) {
    ioctl(fd, PERF_EVENT_IOC_RESET, 0);
    ioctl(fd, PERF_EVENT_IOC_ENABLE, 0);
    for (u64 call = 1; call <= 10000; call++) {
        syscall(SYS_sched_setaffinity, 0, 8, &(u64){1ul << call % cpus});
        spin(100);
    }
    ioctl(fd, PERF_EVENT_IOC_DISABLE, 0);
    return count_of(fd);
}

int main(void) {
    u64 (*volatile same_code)(int, u64) = count_calls;
    u64 cpus = sysconf(_SC_NPROCESSORS_ONLN);
    move_to(0);
    int fd = open_event(INSTRUCTIONS()), moves = open_event(SOFTWARE(CPU_MIGRATIONS, .exclude_kernel = 0, .disabled = 0));
    u64 staying = same_code(fd, 1), moving = same_code(fd, cpus);
    printf("%lu %lu %lu\n", staying, moving, count_of(moves));
}
