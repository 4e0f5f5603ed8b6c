// Files, directories, pipes and the ways of waiting for them. It works in the current directory.
#include "check.h"
#include <dirent.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>

static char buffer[200000];

static void bytes_and_holes(void) {
    struct stat facts;
    int fd = open("a file é", O_RDWR | O_CREAT | O_EXCL, 0666);
    CHECK(fd == 3 && write(fd, "hello", 5) == 5 && pwrite(fd, "end", 3, 9000) == 3);
    CHECK(lseek(fd, 0, SEEK_CUR) == 5 && fstat(fd, &facts) == 0 && facts.st_size == 9003);
    CHECK(facts.st_mode == (S_IFREG | 0644) && facts.st_nlink == 1);
    CHECK(pread(fd, buffer, sizeof buffer, 0) == 9003 && !buffer[5] && !memcmp(buffer + 9000, "end", 3));
    CHECK(ftruncate(fd, 2) == 0 && ftruncate(fd, 6) == 0);
    CHECK(pread(fd, buffer, 9, 0) == 6 && !memcmp(buffer, "he\0\0\0\0", 6));
    int appending = open("a file é", O_WRONLY | O_APPEND);
    struct iovec parts[] = {{"", 0}, {"ab", 2}, {"", 0}, {"c", 1}};
    CHECK(writev(appending, parts, 4) == 3 && lseek(fd, 0, SEEK_END) == 9);
    off_t from = 6;
    int copy = creat("copy", 0600);
    CHECK(sendfile(copy, fd, &from, 100) == 3 && from == 9);
    CHECK(unlink("a file é") == 0 && pread(fd, buffer, 3, 6) == 3 && !memcmp(buffer, "abc", 3));
    FAILS(read(appending, buffer, 1), EBADF);
    FAILS(lseek(fd, -1, SEEK_SET), EINVAL);
    FAILS(pread(fd, WILD, 1, 0), EFAULT);
    FAILS(write(fd, WILD, 1), EFAULT);
    FAILS(open(WILD, O_RDONLY), EFAULT);
    FAILS(fstat(fd, WILD), EFAULT);
    CHECK(close(fd) == 0 && close(appending) == 0 && close(copy) == 0);
    FAILS(close(fd), EBADF);
}

static void names(void) {
    struct stat facts;
    CHECK(mkdir("d", 0777) == 0 && mkdir("d/e/", 0777) == 0 && close(creat("d/e/f", 0600)) == 0);
    CHECK(symlink("d/e", "link") == 0 && symlink("loop", "loop") == 0 && symlink("made", "dangling") == 0);
    CHECK(stat("link/../e//./f", &facts) == 0 && lstat("link", &facts) == 0 && S_ISLNK(facts.st_mode));
    CHECK(readlink("link", buffer, 99) == 3 && close(creat("dangling", 0600)) == 0 && access("made", F_OK) == 0);
    CHECK(link("d/e/f", "g") == 0 && stat("g", &facts) == 0 && facts.st_nlink == 2);
    FAILS(open("loop", O_RDONLY), ELOOP);
    FAILS(open("link", O_RDONLY | O_NOFOLLOW), ELOOP);
    FAILS(open("g/", O_RDONLY), ENOTDIR);
    FAILS(open("g/x", O_RDONLY), ENOTDIR);
    FAILS(open("d", O_WRONLY), EISDIR);
    FAILS(open("", O_RDONLY), ENOENT);
    FAILS(open("none/x", O_CREAT | O_WRONLY, 0600), ENOENT);
    FAILS(open(memset(memset(buffer, 0, 300), 'x', 256), O_RDONLY), ENAMETOOLONG);
    FAILS(mkdir("d", 0777), EEXIST);
    FAILS(rmdir("d"), ENOTEMPTY);
    FAILS(rmdir("g"), ENOTDIR);
    FAILS(unlink("d"), EISDIR);
    FAILS(rename("d", "d/e/inside"), EINVAL);
    FAILS(rename("g", "d"), EISDIR);
    FAILS(access("g", X_OK), EACCES);
    int top = open(".", O_RDONLY | O_DIRECTORY);
    CHECK(chdir("link") == 0 && renameat(top, "d", top, "moved") == 0 && getcwd(buffer, 999));
    CHECK(!strcmp(buffer + strlen(buffer) - 8, "/moved/e") && fchdir(top) == 0 && close(top) == 0);
}

static void removing_while_listing(void) {
    CHECK(mkdir("many", 0777) == 0);
    for (int i = 0; i < 1500; i++) {
        sprintf(buffer, "many/a rather long name, number %d", i);
        CHECK(close(creat(buffer, 0600)) == 0);
    }
    DIR *directory = opendir("many");
    int removed = 0;
    for (struct dirent *entry; (entry = readdir(directory));)
        removed += unlinkat(dirfd(directory), entry->d_name, 0) == 0;
    CHECK(removed == 1500 && closedir(directory) == 0 && rmdir("many") == 0);
}

static void pipes(void) {
    int ends[2], queued;
    CHECK(pipe2(ends, O_NONBLOCK) == 0);
    FAILS(read(ends[0], buffer, 1), EAGAIN);
    FAILS(lseek(ends[0], 0, SEEK_SET), ESPIPE);
    CHECK(write(ends[1], buffer, sizeof buffer) == 65536 && ioctl(ends[0], FIONREAD, &queued) == 0 && queued == 65536);
    FAILS(write(ends[1], buffer, 1), EAGAIN);
    CHECK(close(ends[0]) == 0 && IN_CHILD(CHECK(write(ends[1], "x", 1))) == SIGPIPE && close(ends[1]) == 0);

    CHECK(mkfifo("fifo", 0600) == 0);
    FAILS(open("fifo", O_WRONLY | O_NONBLOCK), ENXIO);
    pid_t child = fork();
    if (child == 0)
        _exit(write(open("fifo", O_WRONLY), buffer, sizeof buffer) != sizeof buffer);
    long total = 0;
    int fd = open("fifo", O_RDONLY);
    for (long length; (length = read(fd, buffer, 7777)) > 0;)
        total += length;
    CHECK(total == sizeof buffer && status_of(child) == 0 && close(fd) == 0);
}

static void waiting(void) {
    int pair[2], counter = eventfd(0, 0), set = epoll_create1(0);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    struct pollfd watches[] = {{pair[0], POLLIN}, {counter, POLLIN}, {-1, POLLIN}, {99, POLLIN}};
    int64_t start = nanoseconds(CLOCK_MONOTONIC);
    CHECK(poll(watches, 3, 5) == 0 && nanoseconds(CLOCK_MONOTONIC) - start >= 5000000);
    CHECK(poll(watches, 4, -1) == 1 && watches[3].revents == POLLNVAL);

    struct epoll_event event = {EPOLLIN | EPOLLET, {.u64 = 7}};
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, counter, &event) == 0);
    FAILS(epoll_ctl(set, EPOLL_CTL_ADD, counter, &event), EEXIST);
    pid_t child = fork();
    if (child == 0)
        _exit(usleep(2000) || eventfd_write(counter, 3) || send(pair[1], "hi", 2, 0) != 2);
    CHECK(epoll_wait(set, &event, 1, -1) == 1 && event.data.u64 == 7 && epoll_wait(set, &event, 1, 0) == 0);
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(pair[0], &readable);
    CHECK(select(pair[0] + 1, &readable, 0, 0, 0) == 1 && recv(pair[0], buffer, 9, 0) == 2 && status_of(child) == 0);
    eventfd_t value;
    CHECK(eventfd_read(counter, &value) == 0 && value == 3);
    CHECK(close(pair[1]) == 0 && poll(watches, 1, -1) == 1 && watches[0].revents == (POLLIN | POLLHUP));
}

static void locks(void) {
    int fd = open("locked", O_RDWR | O_CREAT, 0600), again = open("locked", O_RDWR);
    struct flock wide = {F_WRLCK, SEEK_SET, 0, 30}, middle = {F_UNLCK, SEEK_SET, 10, 10};
    CHECK(fcntl(fd, F_SETLK, &wide) == 0 && fcntl(fd, F_SETLK, &middle) == 0);
    middle.l_type = F_WRLCK;
    CHECK(IN_CHILD({
        CHECK(fcntl(fd, F_SETLK, &middle) == 0);
        FAILS(fcntl(fd, F_SETLK, &wide), EAGAIN);
        CHECK(fcntl(fd, F_GETLK, &wide) == 0 && wide.l_pid == getppid() && wide.l_len == 10);
    }) == 0);
    CHECK(close(dup(fd)) == 0 && IN_CHILD(CHECK(fcntl(fd, F_SETLK, &wide) == 0)) == 0);
    CHECK(flock(fd, LOCK_EX) == 0);
    FAILS(flock(again, LOCK_SH | LOCK_NB), EAGAIN);
    CHECK(close(fd) == 0 && flock(again, LOCK_SH | LOCK_NB) == 0);
}

static void special_files(void) {
    int zero = open("/dev/zero", O_RDONLY), maps = open("/proc/self/maps", O_RDONLY);
    CHECK(read(zero, memset(buffer, 1, 9), 9) == 9 && !buffer[8] && read(open("/dev/null", O_RDONLY), buffer, 1) == 0);
    FAILS(write(open("/dev/full", O_WRONLY), "x", 1), ENOSPC);
    sprintf(buffer, "/proc/%d/fd/%d", getpid(), zero);
    CHECK(readlink(buffer, buffer + 99, 99) == 9 && !memcmp(buffer + 99, "/dev/zero", 9));
    long length = readlink("/proc/self/exe", buffer, 999);
    CHECK(length > 6 && !memcmp(buffer + length - 6, "/files", 6));
    CHECK(read(maps, memset(buffer, 0, 9999), 9998) > 0 && strstr(buffer, " r-xp "));
    CHECK(sysconf(_SC_NPROCESSORS_ONLN) >= 1 && creat("/proc/new", 0600) == -1);
}

static void too_many(void) {
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}) == 0);
    while (dup(0) != -1) {}
    CHECK(errno == EMFILE && fcntl(63, F_GETFD) == 0);
    FAILS(dup2(0, 64), EBADF);
}

int main(void) {
    umask(022);
    syscall(SYS_close_range, 3, ~0u, 0);
    RUN(bytes_and_holes);
    RUN(names);
    RUN(removing_while_listing);
    RUN(pipes);
    RUN(waiting);
    RUN(locks);
    RUN(special_files);
    RUN(too_many);
}
