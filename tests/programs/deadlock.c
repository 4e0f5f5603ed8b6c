/* Waits for a signal that nothing will send. */
#include <unistd.h>

int main(void) { return pause(); }
