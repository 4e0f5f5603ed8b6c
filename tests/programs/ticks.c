/* Spins while it is sampled, and prints the samples, and the TSC ticks less the instructions retired in all rings.
 * Under -icount a tick is an instruction, so a miscount in the kernel's interrupt handlers shows here. */
#include <cpuid.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <x86intrin.h>

static long private_leaf(int leaf, int both_halves) {
    unsigned a, b, c, d;
    __cpuid_count(0x42500000 + leaf, 0, a, b, c, d);
    return ((long)d << 32 | c) + (both_halves ? (long)b << 32 | a : 0);
}

static __attribute__((noipa)) long unexplained(void) { return __rdtsc() - private_leaf(3, 1); }

int main(void) {
    struct perf_event_attr attr = {.size = sizeof attr, .type = PERF_TYPE_RAW, .config = 0xC4, .exclude_kernel = 1, .sample_period = 10007};
    if (syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0) < 0) return perror("perf_event_open"), 1;
    long pmis = private_leaf(4, 0), before = unexplained(), rounds = 1000 * 10007 + 5000;
    __asm__ volatile("1: dec %0; jnz 1b" : "+r"(rounds));
    long after = unexplained();
    printf("%ld PMIs, %ld ticks unexplained\n", private_leaf(4, 0) - pmis, after - before);
    return 0;
}
