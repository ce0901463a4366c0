/* Reads many values or files in one go. What the page cache holds is read at once. The rest is
 * announced to the kernel before any of it is waited for, so that the disk has a deep queue. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "native.h"

#define WIDEST_GAP (4096 + 128) /* copying a page and a header costs about one system call */
#define MOST_PIECES 512
#define LONGEST_RUN (1 << 20)    /* a run that is only partly cached is read twice */
#define ADVICE_STEP (128 * 1024) /* the kernel cuts longer advice down to its read-ahead size */
#define MOST_OPEN 16

/* Neighbouring entries that one system call reads. */
typedef struct {
    struct iovec pieces[MOST_PIECES];
    int count;
    int64_t start, end;
} Run;

static void add_piece(Run *run, void *into, int64_t size) {
    run->pieces[run->count++] = (struct iovec){into, (size_t)size};
    run->end += size;
}

/* Fills `run` from the first of the sorted entries, and returns how many it took. */
static Size plan_run(Run *run, const Entry *entries, Size count, uint8_t *discard) {
    Size taken = 0;
    run->count = 0;
    run->start = run->end = entries->place;
    do {
        int64_t gap = entries[taken].place - run->end;
        if (gap < 0 || gap > WIDEST_GAP)
            break;
        if (gap)
            add_piece(run, discard, gap);
        add_piece(run, entries[taken].into, entries[taken].size);
    } while (++taken < count && run->count + 2 <= MOST_PIECES &&
             run->end - run->start < LONGEST_RUN);
    return taken;
}

/* Whether the page cache held the whole run. Faults show again in the read that waits. */
static bool read_cached(int fd, const Run *run, bool *supported) {
#ifdef RWF_NOWAIT
    if (*supported) {
        ssize_t got = preadv2(fd, run->pieces, run->count, run->start, RWF_NOWAIT);
        *supported = got >= 0 || errno == EAGAIN;
        return got == run->end - run->start;
    }
#endif
    (void)fd, (void)run, (void)supported;
    return false;
}

static void announce(int fd, int64_t start, int64_t end) {
#ifdef POSIX_FADV_WILLNEED
    while (start < end) {
        int64_t size = end - start < ADVICE_STEP ? end - start : ADVICE_STEP;
        if (posix_fadvise(fd, start, size, POSIX_FADV_WILLNEED))
            return;
        start += size;
    }
#endif
    (void)fd, (void)start, (void)end;
}

/* Leaves `run->start` at the first byte that was not read. */
static int read_waiting(int fd, Run *run) {
    struct iovec *piece = run->pieces, *end = piece + run->count;
    while (run->start < run->end) {
        ssize_t got = preadv(fd, piece, (int)(end - piece), run->start);
        if (got < 0 && errno == EINTR)
            continue;
        if (got <= 0)
            return got ? errno : DIFFERENT;
        run->start += got;
        for (; piece < end && (size_t)got >= piece->iov_len; piece++)
            got -= (ssize_t)piece->iov_len;
        if (got)
            *piece = (struct iovec){(uint8_t *)piece->iov_base + got, piece->iov_len - got};
    }
    return 0;
}

static int by_place(const void *a, const void *b) {
    int64_t first = ((const Entry *)a)->place, second = ((const Entry *)b)->place;
    return (first > second) - (first < second);
}

/* Drops the empty entries and sorts the others. Returns how many there are. */
static Size sort_entries(Entry *entries, Size count) {
    Size kept = 0;
    bool sorted = true;
    for (Size i = 0; i < count; i++) {
        if (entries[i].size) {
            sorted &= !kept || entries[kept - 1].place <= entries[i].place;
            entries[kept++] = entries[i];
        }
    }
    if (!sorted)
        qsort(entries, kept, sizeof *entries, by_place);
    return kept;
}

static bool one_stretch(const Entry *entries, Size count) {
    for (Size i = 1; i < count; i++)
        if (entries[i].place - (entries[i - 1].place + entries[i - 1].size) > WIDEST_GAP)
            return false;
    return true;
}

/* Reads what the page cache holds of the sorted entries. Announces the others, moves them to the
 * front, and returns how many they are. */
static Size gather_cached(int fd, Entry *entries, Size count) {
    uint8_t discard[WIDEST_GAP];
    Run run;
    Size missed = 0;
    bool supported = true;
    for (Size i = 0, taken; i < count; i += taken) {
        taken = plan_run(&run, entries + i, count - i, discard);
        if (read_cached(fd, &run, &supported))
            continue;
        announce(fd, run.start, run.end);
        memmove(entries + missed, entries + i, taken * sizeof *entries);
        missed += taken;
    }
    return missed;
}

int gather_entries(int fd, Entry *entries, Size count, Size *culprit) {
    uint8_t discard[WIDEST_GAP];
    Run run;
    count = sort_entries(entries, count);
    /* One stretch is best left to the kernel's read-ahead, which also runs on between calls. */
    if (!one_stretch(entries, count))
        count = gather_cached(fd, entries, count);
    for (Size i = 0, taken; i < count; i += taken) {
        taken = plan_run(&run, entries + i, count - i, discard);
        int fault = read_waiting(fd, &run);
        if (fault) {
            for (*culprit = i; entries[*culprit].place + entries[*culprit].size <= run.start;)
                ++*culprit;
            return fault;
        }
    }
    return 0;
}

/* Files that are open and announced, oldest first. */
typedef struct {
    int fds[MOST_OPEN];
    Size indices[MOST_OPEN];
    Size opened, closed;
    const Entry *entries;
    const int64_t *times;
    int fault;
    Size culprit;
} Waiting;

static void note_fault(Waiting *waiting, Size index, int fault) {
    if (fault && (!waiting->fault || index < waiting->culprit)) {
        waiting->fault = fault;
        waiting->culprit = index;
    }
}

static void plan_file(Run *run, const Entry *entry) {
    run->count = 0;
    run->start = run->end = 0;
    add_piece(run, entry->into, entry->size);
}

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

static uint64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

/* After the read, so that a write in the middle of it shows too. */
static void close_file(Waiting *waiting, Size index, int fd, int fault) {
    struct stat status;
    if (fstat(fd, &status))
        fault = errno;
    else if (!S_ISREG(status.st_mode) || status.st_size != waiting->entries[index].size ||
             (waiting->times && nanoseconds(status.st_mtim) != (uint64_t)waiting->times[index]))
        fault = DIFFERENT;
    note_fault(waiting, index, fault);
    close(fd);
}

static void finish_oldest(Waiting *waiting) {
    Size slot = waiting->closed++ % MOST_OPEN, index = waiting->indices[slot];
    Run run;
    plan_file(&run, waiting->entries + index);
    close_file(waiting, index, waiting->fds[slot], read_waiting(waiting->fds[slot], &run));
}

static int open_file(Waiting *waiting, int directory, const char *name) {
    for (;;) {
        /* Without O_NONBLOCK, opening a FIFO would wait for a writer. */
        int fd = openat(directory, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
        if (fd < 0 && (errno == EMFILE || errno == ENFILE) && waiting->closed < waiting->opened)
            finish_oldest(waiting);
        else if (fd >= 0 || errno != EINTR)
            return fd;
    }
}

int read_whole_files(int directory, const char *names, const Entry *entries,
                     const int64_t *times, Size count, Size *culprit) {
    Waiting waiting = {.entries = entries, .times = times};
    bool supported = true;
    Run run;
    for (Size i = 0; i < count && !waiting.fault; i++) {
        if (waiting.opened - waiting.closed == MOST_OPEN)
            finish_oldest(&waiting);
        int fd = open_file(&waiting, directory, names + entries[i].place);
        if (fd < 0) {
            note_fault(&waiting, i, errno == ENOENT || errno == ENOTDIR ? DIFFERENT : errno);
            break;
        }
        plan_file(&run, entries + i);
        if (read_cached(fd, &run, &supported)) {
            close_file(&waiting, i, fd, 0);
            continue;
        }
        announce(fd, 0, entries[i].size);
        waiting.fds[waiting.opened % MOST_OPEN] = fd;
        waiting.indices[waiting.opened++ % MOST_OPEN] = i;
    }
    while (waiting.closed < waiting.opened)
        finish_oldest(&waiting);
    *culprit = waiting.culprit;
    return waiting.fault;
}

/* Empties the entries that it has read. Unless it `waits`, those are only the cached ones. */
static int gather_file(const char *name, const FileState *file, Entry *entries, Size count,
                       bool waits) {
    Size left = sort_entries(entries, count), culprit;
    int fd = -1, fault = 0;
    if (left) {
        do
            fd = open(name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
        while (fd < 0 && errno == EINTR);
        if (fd < 0)
            return errno == ENOENT || errno == ENOTDIR ? DIFFERENT : errno;
        if (waits)
            fault = gather_entries(fd, entries, left, &culprit);
        left = waits ? 0 : gather_cached(fd, entries, left);
        struct stat status; /* after the read, so that a write in the middle of it shows too */
        if (fstat(fd, &status))
            fault = errno;
        else if ((uint64_t)status.st_ino != file->inode || (uint64_t)status.st_size != file->size ||
                 nanoseconds(status.st_mtim) != file->modified)
            fault = DIFFERENT;
        close(fd);
    }
    while (left < count)
        entries[left++].size = 0;
    return fault;
}

int gather_from_files(const char *names, const FileState *files, Entry *entries, Size count,
                      Size *culprit) {
    /* One file is best left to the kernel's read-ahead. Several are all announced first. */
    for (int waits = !count || files[0].name == files[count - 1].name; waits < 2; waits++) {
        for (Size first = 0, end = 0; first < count; first = end) {
            while (end < count && files[end].name == files[first].name)
                end++;
            int fault = gather_file(names + files[first].name, files + first, entries + first,
                                    end - first, waits);
            if (fault) {
                *culprit = first;
                return fault;
            }
        }
    }
    return 0;
}

void stat_files(int directory, const char *names, const int64_t *starts, Size count, uint8_t *into) {
    for (Size i = 0; i < count; i++) {
        uint64_t state[3] = {UINT64_MAX, UINT64_MAX, UINT64_MAX};
        struct stat status;
        int failed;
        do
            failed = fstatat(directory, names + starts[i], &status, 0);
        while (failed && errno == EINTR);
        if (!failed) {
            state[0] = (uint64_t)status.st_size;
            state[1] = nanoseconds(status.st_mtim);
            state[2] = nanoseconds(status.st_ctim);
        }
        memcpy(into + i * sizeof state, state, sizeof state);
    }
}
