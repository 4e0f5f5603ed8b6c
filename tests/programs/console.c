/* What the console's tests run. The first argument chooses the behaviour. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	const char *mode = argc > 1 ? argv[1] : "";

	if (!strcmp(mode, "words")) {
		for (int i = 2; i < argc; i++)
			printf("<%s>", argv[i]);
		puts("");
	} else if (!strcmp(mode, "copy")) {
		static char buffer[10000];
		for (ssize_t got; (got = read(0, buffer, sizeof buffer)) > 0;)
			fwrite(buffer, 1, got, stdout), fflush(stdout);
	} else if (!strcmp(mode, "spin") || !strcmp(mode, "stubborn")) {
		if (!strcmp(mode, "stubborn"))
			signal(SIGINT, SIG_IGN);
		puts("spinning"), fflush(stdout);
		for (;;)
			__asm__ volatile("");
	} else if (!strcmp(mode, "flood")) {
		while (puts("flooding") != EOF) {
		}
	} else if (!strcmp(mode, "meet")) {
		/* Ends only if another that is given the two names in the other order runs at the same time. */
		fclose(fopen(argv[2], "w"));
		while (access(argv[3], F_OK))
			usleep(100);
	} else if (!strcmp(mode, "crash")) {
		*(volatile int *)8 = 0;
	} else {
		return atoi(mode);
	}
	return 0;
}
