/* `sampled ROUNDS`: a loop of three instructions. Prints the address that it loads from, and that of the load. */
#include <stdio.h>
#include <stdlib.h>

extern char the_load[];
static long word;

int main(int argc, char **argv) {
    long rounds = atol(argv[1]);
    __asm__ volatile("the_load: mov %1,%%rax; dec %0; jnz the_load" : "+r"(rounds) : "m"(word) : "rax");
    printf("%lx %lx\n", (long)&word, (long)the_load);
    return 0;
}
