// Mappings: their protection, their sharing and their moves. With an argument it also needs large pages.
#include "check.h"

static void protection(void) {
    volatile char *pages = anonymous(3 * PAGE, MAP_PRIVATE);
    pages[0] = pages[PAGE] = pages[2 * PAGE] = 1;
    CHECK(mprotect((char *)pages + PAGE, PAGE, PROT_READ) == 0 && pages[PAGE] == 1);
    CHECK(IN_CHILD(pages[PAGE] = 2) == SIGSEGV && IN_CHILD(pages[2 * PAGE] = 2) == 0);
    CHECK(IN_CHILD(((void (*)(void))pages)()) == SIGSEGV);
    FAILS(syscall(SYS_getcwd, pages + PAGE, 999), EFAULT);
    CHECK(mprotect((char *)pages + PAGE, PAGE, PROT_NONE) == 0 && IN_CHILD((void)pages[PAGE]) == SIGSEGV);
    CHECK(mprotect((char *)pages, 3 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC) == 0 && pages[PAGE] == 1);
    pages[0] = 0xc3; // ret
    ((void (*)(void))pages)();
    CHECK(munmap((char *)pages + PAGE, PAGE) == 0 && IN_CHILD((void)pages[PAGE]) == SIGSEGV);
    FAILS(mprotect((char *)pages, 3 * PAGE, PROT_READ), ENOMEM);
    FAILS(munmap((char *)pages + 1, PAGE), EINVAL);
    FAILS(mmap((char *)pages, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0), EEXIST);
    FAILS(anonymous(0, MAP_PRIVATE), EINVAL);
    FAILS(anonymous(1L << 60, MAP_PRIVATE), ENOMEM);
}

static void fork_copies_or_shares(void) {
    volatile char *own = anonymous(PAGE, MAP_PRIVATE), *shared = anonymous(2 * PAGE, MAP_SHARED);
    *own = *shared = 1;
    int ends[2];
    CHECK(pipe(ends) == 0 && write(ends[1], "x", 1) == 1);
    CHECK(IN_CHILD(CHECK(read(ends[0], (char *)own, 1) == 1); shared[0] = shared[PAGE] = *own) == 0);
    CHECK(*own == 1 && shared[0] == 'x' && shared[PAGE] == 'x');
    CHECK(madvise((char *)own, PAGE, MADV_DONTNEED) == 0 && *own == 0);
    CHECK(madvise((char *)shared, PAGE, MADV_DONTNEED) == 0 && *shared == 'x');
}

static void files(void) {
    char byte;
    int fd = open("mapped", O_RDWR | O_CREAT, 0600);
    CHECK(write(fd, "abc", 3) == 3);
    volatile char *shared = mmap(0, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    volatile char *own = mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    shared[0] = 'S';
    own[1] = 'P';
    CHECK(pread(fd, &byte, 1, 0) == 1 && byte == 'S' && own[0] == 'S' && shared[1] == 'b' && shared[3] == 0);
    CHECK(pwrite(fd, (char *)shared, 1, 2) == 1 && shared[2] == 'S' && own[2] == 'c');
    CHECK(IN_CHILD((void)shared[PAGE]) == SIGBUS);
    CHECK(ftruncate(fd, 2 * PAGE) == 0 && shared[PAGE] == 0);
    int reading = open("mapped", O_RDONLY);
    FAILS(mmap(0, PAGE, PROT_WRITE, MAP_SHARED, reading, 0), EACCES);
    FAILS(mprotect(mmap(0, PAGE, PROT_READ, MAP_SHARED, reading, 0), PAGE, PROT_WRITE), EACCES);
}

static void moving(void) {
    char *old = anonymous(3 * PAGE, MAP_PRIVATE);
    old[PAGE] = 7;
    FAILS(mremap(old, 2 * PAGE, 4 * PAGE, 0), ENOMEM);
    char *new = mremap(old, 2 * PAGE, 400 * PAGE, MREMAP_MAYMOVE);
    CHECK(new != MAP_FAILED && new != old && new[PAGE] == 7 && new[399 * PAGE] == 0);
    CHECK(IN_CHILD((void)*(volatile char *)old) == SIGSEGV);
    new[2 * PAGE] = 8;
    CHECK(mremap(new, 400 * PAGE, 2 * PAGE, 0) == new && mremap(new, 2 * PAGE, 3 * PAGE, 0) == new);
    CHECK(new[PAGE] == 7 && new[2 * PAGE] == 0);
    char *start = sbrk(10 * PAGE);
    start[9 * PAGE] = 1;
    CHECK(brk(start) == 0 && sbrk(10 * PAGE) == start && start[9 * PAGE] == 0);
}

static void vast_reservation(void) {
    char *range = mmap(0, 1L << 44, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(range != MAP_FAILED && mprotect(range + (1L << 43), PAGE, PROT_READ | PROT_WRITE) == 0);
    range[1L << 43] = 1;
    CHECK(IN_CHILD(CHECK(range[1L << 43])) == 0 && munmap(range, 1L << 44) == 0);
}

static void large_pages(void) {
    for (long shift = 21; shift <= 30; shift += 9) {
        long size = 1L << shift;
        char *page = anonymous(size, MAP_PRIVATE | MAP_HUGETLB | shift << MAP_HUGE_SHIFT);
        CHECK(page != MAP_FAILED && (long)page % size == 0 && page[size - 1] == 0);
        page[size - 1] = 1;
        CHECK(shift == 30 || (IN_CHILD(page[size - 1] = 2) == 0 && page[size - 1] == 1));
        FAILS(munmap(page, PAGE), EINVAL);
        CHECK(munmap(page, size) == 0);
    }
    FAILS(anonymous(1L << 40, MAP_PRIVATE | MAP_HUGETLB), ENOMEM);
}

int main(int argc, char **argv) {
    RUN(protection);
    RUN(fork_copies_or_shares);
    RUN(files);
    RUN(moving);
    RUN(vast_reservation);
    if (argc > 1)
        RUN(large_pages);
}
