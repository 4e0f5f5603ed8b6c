/* A known call tree: main calls outer, which spends three parts in hot and one in cold. The kernel
 * then clears pages for touch. */
#include <stdlib.h>
#include <sys/mman.h>

#define FUNCTION __attribute__((noipa))

/* gcc gives no frame to a function that calls nothing, so hot and cold call this. */
FUNCTION static void nothing(void) {}

FUNCTION static void hot(long rounds) {
    for (volatile long i = 0; i < rounds; i++) {}
    nothing();
    __asm__ volatile(""); /* no tail call */
}

FUNCTION static void cold(long rounds) {
    for (volatile long i = 0; i < rounds; i++) {}
    nothing();
    __asm__ volatile("");
}

FUNCTION static void outer(long rounds) {
    hot(3 * rounds);
    cold(rounds);
    __asm__ volatile("");
}

FUNCTION static void touch(long pages) {
    volatile char *memory = mmap(0, pages << 12, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (long page = 0; page < pages; page++) memory[page << 12] = 1;
}

int main(int count, char **words) {
    outer(count > 1 ? atol(words[1]) : 500000);
    touch(1000);
    return 0;
}
