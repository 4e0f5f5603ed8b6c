// Threads and processes: starting, meeting, moving, replacing and ending them.
#include "check.h"
#include <semaphore.h>
#include <spawn.h>

enum { THREADS = 8, ROUNDS = 200 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static long turn;
static __thread long own;
static atomic_int flag;
static char *self;

static pthread_t start(void *(*body)(void *), long argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, 0, body, (void *)argument) == 0);
    return thread;
}

static void *take_turns(void *index) {
    for (int round = 0; round < ROUNDS / THREADS; round++) {
        pthread_mutex_lock(&mutex);
        while (turn % THREADS != (long)index)
            pthread_cond_wait(&changed, &mutex);
        turn++, own++;
        pthread_cond_broadcast(&changed);
        pthread_mutex_unlock(&mutex);
    }
    return (void *)own;
}

static void threads_take_turns(void) {
    pthread_t threads[THREADS];
    void *result;
    for (long i = 0; i < THREADS; i++)
        threads[i] = start(take_turns, i);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], &result) == 0 && (long)result == ROUNDS / THREADS);
    CHECK(turn == ROUNDS && own == 0);
}

static void *spin(void *unused) {
    for (flag = 1; flag == 1;)
        asm volatile("pause");
    return 0;
}

static pthread_t start_spinning(void) {
    flag = 0;
    pthread_t thread = start(spin, 0);
    while (!flag)
        sched_yield();
    return thread;
}

static void end_spin(int signal) {
    flag = gettid();
}

static void a_spinning_thread_is_preempted_and_signalled(void) {
    signal(SIGUSR1, end_spin);
    pthread_t thread = start_spinning();
    CHECK(pthread_kill(thread, SIGUSR1) == 0 && pthread_join(thread, 0) == 0 && flag != gettid());
}

static sigjmp_buf escape;
static void jump(int signal) {
    siglongjmp(escape, 1);
}

static void *store_until_fault(void *page) {
    if (!sigsetjmp(escape, 1))
        for (;; flag = 1)
            asm volatile("incq %0; pause" : "+m"(*(long *)page));
    return 0;
}

static void protection_reaches_other_cpus(void) {
    signal(SIGSEGV, jump);
    for (int round = 0; round < 5; round++) {
        volatile long *page = anonymous(PAGE, MAP_PRIVATE);
        flag = 0;
        pthread_t thread = start(store_until_fault, (long)page);
        while (!flag)
            sched_yield();
        CHECK(mprotect((void *)page, PAGE, PROT_READ) == 0);
        long frozen = *page;
        CHECK(pthread_join(thread, 0) == 0 && *page == frozen);
    }
    signal(SIGSEGV, SIG_DFL);
}

static void affinity(void) {
    cpu_set_t all, one;
    CHECK(sched_getaffinity(0, sizeof all, &all) == 0);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        CHECK(!CPU_ISSET(cpu, &all) || (sched_setaffinity(0, sizeof one, &one) == 0 && sched_getcpu() == cpu));
    }
    FAILS(sched_setaffinity(0, sizeof one, &one), EINVAL);
    CHECK(sched_setaffinity(0, sizeof all, &all) == 0);
}

static void *lock_and_end(void *robust) {
    return (void *)(long)pthread_mutex_lock(robust);
}

static void futexes(void) {
    sem_t *shared = anonymous(PAGE, MAP_SHARED);
    CHECK(sem_init(shared, 1, 0) == 0);
    int64_t due = nanoseconds(CLOCK_REALTIME) + 2000000;
    FAILS(sem_timedwait(shared, &(struct timespec){due / 1000000000, due % 1000000000}), ETIMEDOUT);
    CHECK(nanoseconds(CLOCK_REALTIME) >= due);
    pid_t child = fork();
    if (child == 0)
        _exit(usleep(2000) || sem_post(shared));
    CHECK(sem_wait(shared) == 0 && status_of(child) == 0);

    pthread_mutexattr_t kind;
    pthread_mutex_t robust;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    CHECK(pthread_mutex_init(&robust, &kind) == 0 && pthread_join(start(lock_and_end, (long)&robust), 0) == 0);
    CHECK(pthread_mutex_lock(&robust) == EOWNERDEAD && pthread_mutex_consistent(&robust) == 0);
    pthread_mutex_unlock(&robust);
}

static void children(void) {
    int status;
    pid_t child = fork();
    if (child == 0)
        for (;;)
            pause();
    CHECK(waitpid(-1, &status, WNOHANG) == 0);
    CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    CHECK(kill(child, SIGCONT) == 0 && waitpid(child, &status, WCONTINUED) == child && WIFCONTINUED(status));
    CHECK(setpgid(child, 0) == 0 && kill(-child, SIGTERM) == 0 && status_of(child) == SIGTERM);
    FAILS(wait(0), ECHILD);
    FAILS(kill(child, 0), ESRCH);

    volatile int borrowed = 0;
    if ((child = vfork()) == 0)
        _exit(borrowed = 9);
    CHECK(borrowed == 9 && status_of(child) == 9 << 8);
    for (int i = 0; i < 20; i++)
        if (fork() == 0)
            _exit(i);
    int sum = 0;
    while (wait(&status) > 0)
        sum += WEXITSTATUS(status);
    CHECK(sum == 190);
}

static void *replace(void *unused) {
    execl(self, "renamed", "exit", "5", NULL);
    return 0;
}

static void *outlive(void *first) {
    exit(pthread_join((pthread_t)first, 0) + 6);
}

static void ending_with_threads(void) {
    CHECK(IN_CHILD(start_spinning(); exit(4)) == 4 << 8);
    CHECK(IN_CHILD(start_spinning(); pthread_join(start(replace, 0), 0)) == 5 << 8);
    CHECK(IN_CHILD(start(outlive, pthread_self()); syscall(SYS_exit, 0)) == 6 << 8);
}

static int script(const char *name, const char *text, int mode) {
    int fd = creat(name, mode);
    return dprintf(fd, text, self) > 0 && close(fd) == 0;
}

static void programs(void) {
    pid_t child;
    char *arguments[] = {"name", "7", 0};
    CHECK(script("script", "#! %s  exit \n", 0755) && script("plain", "#!%s\n", 0644) && script("text", "%s", 0755));
    CHECK(posix_spawn(&child, "./script", 0, 0, arguments, environ) == 0 && status_of(child) == 7 << 8);
    CHECK(posix_spawn(&child, "./missing", 0, 0, arguments, environ) == ENOENT);
    FAILS(execv("./plain", arguments), EACCES);
    FAILS(execv("./text", arguments), ENOEXEC);
    arguments[1] = WILD;
    FAILS(execv(self, arguments), EFAULT);
    arguments[1] = memset(calloc(1, 200001), 'x', 200000);
    FAILS(execv(self, arguments), E2BIG);
    CHECK(dup3(0, 40, O_CLOEXEC) == 40 && dup2(0, 41) == 41);
    signal(SIGUSR2, SIG_IGN);
    CHECK(IN_CHILD(execl("/proc/self/exe", self, "inherited", NULL); _exit(1)) == 0);
}

int main(int argc, char **argv) {
    if (argc > 1 && !strcmp(argv[1], "exit"))
        return atoi(argv[argc - 1]);
    if (argc > 1)
        return fcntl(40, F_GETFD) != -1 || fcntl(41, F_GETFD) || signal(SIGUSR1, 0) || signal(SIGUSR2, 0) != SIG_IGN;
    self = realpath("/proc/self/exe", 0);
    RUN(threads_take_turns);
    RUN(a_spinning_thread_is_preempted_and_signalled);
    RUN(protection_reaches_other_cpus);
    RUN(affinity);
    RUN(futexes);
    RUN(children);
    RUN(ending_with_threads);
    RUN(programs);
}
